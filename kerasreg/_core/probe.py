"""Ways to look at a model on any backend: in a compiled pass, on shapes, or call by call."""

import contextlib
import dataclasses
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import keras

from kerasreg._core.scopes import intercepted


class Probe(keras.Model):
    """A model that computes `function(inputs)` and shares the variables of `model`."""

    def __init__(self, model: keras.Model, function: Callable[[Any], Any]) -> None:
        super().__init__(dtype="float32", autocast=False, name="probe")
        self.model = model
        self.function = function
        self.run_eagerly = model.run_eagerly
        backend = keras.backend.backend()
        # `torch.compile` would recompile around every intercepted layer.
        if backend != "torch":
            self.jit_compile = model.jit_compile
        self.built = True

    def call(self, inputs: Any) -> Any:
        return self.function(inputs)


class _Function(keras.Layer):
    def __init__(self, function: Callable[[Any], Any]) -> None:
        super().__init__(autocast=False, name="function")
        self.function = function

    def call(self, inputs: Any) -> Any:
        return self.function(inputs)


def abstract_call(function: Callable[[Any], Any], inputs: Any) -> Any:
    """Runs the function on the shapes of `inputs`, which computes and changes nothing."""
    specs = keras.tree.map_structure(
        lambda x: None if x is None else keras.KerasTensor(tuple(x.shape), x.dtype), inputs
    )
    return _Function(function).compute_output_spec(specs)


@dataclasses.dataclass
class LayerCall:
    layer: keras.Layer
    training: bool | None
    first_input: Any
    result: Any = None


@contextlib.contextmanager
def recorded_calls(layers: Iterable[keras.Layer]) -> Iterator[list[LayerCall]]:
    """Yields a list that gains each call of these layers, in the order they start."""
    calls: list[LayerCall] = []

    def record(layer: keras.Layer, call: Any, /, *args: Any, **kwargs: Any) -> Any:
        noted = LayerCall(layer, kwargs.get("training"), args[0] if args else None)
        calls.append(noted)
        noted.result = call(*args, **kwargs)
        return noted.result

    with intercepted(layers, record):
        yield calls


def gathered(x: Any) -> Any:
    """The tensor, whole on every device of a `keras.distribution`, so each process can read it."""
    distribution = keras.distribution.distribution()
    if distribution is None:
        # `tf.distribute` joins its replicas' outputs, but not an input that they all hand back.
        return keras.ops.copy(x)
    layout = keras.distribution.TensorLayout([None] * len(x.shape), distribution.device_mesh)
    return keras.distribution.distribute_tensor(x, layout)
