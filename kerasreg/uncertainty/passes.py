"""Random passes through a model: its noise is on, and all else is in inference mode.

Whatever no random layer affects is computed once, and shared by the passes.
"""

import contextlib
import inspect
import math
import threading
from collections.abc import Callable, Iterator
from typing import Any

import keras
from keras import layers as kl
from keras import ops

from kerasreg._core.anatomy import takes_training, walk
from kerasreg._core.graph import Graph, Node, lookup, replay
from kerasreg._core.scopes import all_variables, discarding_updates, intercepted
from kerasreg._core.tensors import Tensor
from kerasreg.layers._parts.kinds import is_random
from kerasreg.techniques.hooks import Hooks

# These treat each row on its own, and draw its noise independently of the other rows'.
_BY_ROW = (
    *(kl.Dense, kl.Activation, kl.ReLU, kl.LeakyReLU, kl.Flatten, kl.Add, kl.Conv1D, kl.Conv2D),
    *(kl.MaxPooling2D, kl.GlobalAveragePooling2D, kl.BatchNormalization, kl.LayerNormalization),
    *(kl.Dropout, kl.GaussianDropout, kl.GaussianNoise),
)
_ELEMENTS_AT_ONCE = 2**18


class Noise:
    """The model's own noise, and that of the `recipe` block that it is in."""

    def __init__(self, model: keras.Model) -> None:
        self._model, self._hooks = model, Hooks.of(model)
        parts = walk(model)
        by_recipe = {} if self._hooks is None else self._hooks.noisy
        self.has_recipe = bool(by_recipe)
        silenced = {id(p) for part in parts if by_recipe.get(id(part)) is False for p in walk(part)}
        self._own = {id(part) for part in parts if is_random(part)} - silenced
        self._random = self._own | {key for key, adds_noise in by_recipe.items() if adds_noise}
        self._takes_training = {id(part) for part in parts if takes_training(part)}
        watched = self._takes_training | self._own
        self._watched = [part for part in parts if id(part) in watched]
        self._has_drawn = self._random != self._own

    def is_in(self, operation: Any) -> bool:
        inside = walk(operation) if isinstance(operation, keras.Layer) else []
        return any(id(part) in self._random for part in inside)

    @contextlib.contextmanager
    def switched_on(self) -> Iterator[None]:
        recipe = contextlib.nullcontext() if self._hooks is None else self._hooks.sampling()
        thread = threading.get_ident()

        def in_this_thread(layer: keras.Layer, call: Any, *args: Any, **kwargs: Any) -> Tensor:
            # Another thread may be making plain predictions with the same layers.
            if threading.get_ident() != thread:
                return call(*args, **kwargs)
            return self._set_mode(layer, call, *args, **kwargs)

        with recipe, intercepted(self._watched, in_this_thread):
            yield

    def check_drawn(self) -> None:
        if not self._has_drawn:
            raise ValueError(
                f"Model '{self._model.name}' skips its random layers outside training. Call "
                "them unconditionally, not under `if training:`."
            )

    def _set_mode(self, layer: keras.Layer, call: Any, *args: Any, **kwargs: Any) -> Tensor:
        """Calls a layer with its own `training` flag, so that none leaks to the next layer."""
        is_noisy = id(layer) in self._own
        self._has_drawn |= is_noisy
        if id(layer) not in self._takes_training:  # As in a `Dropout` subclass that is always on.
            return call(*args, **kwargs)
        if len(args) <= 1:  # Then `training` is not among them, and binding is slow.
            return call(*args, **{**kwargs, "training": is_noisy})
        bound = inspect.signature(call).bind(*args, **kwargs)
        bound.arguments["training"] = is_noisy
        return call(*bound.args, **bound.kwargs)


class Passes:
    """Runs the passes over a batch. Without a `graph`, each pass runs the whole model."""

    def __init__(self, model: keras.Model, graph: Graph | None, noise: Noise) -> None:
        self._model, self._graph = model, graph
        self._copy = _CopyWithMask()
        if graph is not None:
            # Converts and orders the inputs just as the model would.
            self._entry = keras.Model(graph.inputs, keras.tree.flatten(graph.inputs))
            self._once, self._repeated = graph.split(lambda node: noise.is_in(node.operation))
            self._can_stack = not noise.has_recipe and _goes_by_row(graph, self._repeated)

    def prepare(self, x: Any) -> tuple[Callable[[int], Any], int]:
        """Runs the fixed part on `x`. Returns `run(copies)`, and the most copies that it takes.

        `run` makes one pass over that many copies of the batch, stacked one after another.
        """
        graph = self._graph
        if graph is None:
            return lambda _: self._model(x, training=False), 1
        with discarding_updates(all_variables(self._model)):
            shared = replay(self._once, graph.bind(self._entry(x)))
            used = {id(t) for node in self._repeated for t in node.inputs} & shared.keys()
            masked = [key for key in used if self._copy.is_needed(shared[key])]

        def run(copies: int) -> Any:
            # Attention removes the mask from its query, and the next pass needs it.
            values = shared | {key: self._copy(shared[key]) for key in masked}
            if copies > 1:
                values |= {key: stacked(shared[key], copies) for key in used}
            return lookup(graph.outputs, replay(self._repeated, values))

        # Only PyTorch's loop runs in Python, where a pass costs more to start than to compute.
        if keras.backend.backend() != "torch" or masked or not self._can_stack:
            return run, 1
        elements = sum(math.prod(shared[key].shape) for key in used)
        return run, max(_ELEMENTS_AT_ONCE // max(elements, 1), 1)


def stacked(batch: Tensor, copies: int) -> Tensor:
    return batch if copies == 1 else ops.concatenate([batch] * copies)


def _goes_by_row(graph: Graph, repeated: list[Node]) -> bool:
    """Whether one pass over stacked copies of a batch equals a pass over each."""
    made = {id(tensor) for node in repeated for tensor in node.outputs}
    tensors = [tensor for node in repeated for tensor in node.inputs]
    return (
        made >= set(map(id, keras.tree.flatten(graph.outputs)))
        and all(tensor.shape[:1] == (None,) for tensor in tensors)
        and all(type(node.operation) in _BY_ROW for node in repeated)
        and not any(getattr(node.operation, "noise_shape", None) for node in repeated)
    )


class _CopyWithMask(keras.Layer):
    """Copies a tensor with its Keras mask, which only a layer is shown."""

    def __init__(self) -> None:
        super().__init__(dtype="float32", autocast=False)
        self.supports_masking = self.built = True
        self._saw_mask = False

    def call(self, x: Tensor, mask: Tensor = None) -> Tensor:
        self._saw_mask = mask is not None
        return ops.copy(x)

    def is_needed(self, x: Any) -> bool:
        """Whether `x` is a tensor that carries a mask."""
        if not ops.is_tensor(x):
            return False
        self(x)
        return self._saw_mask
