"""Follows the data through any model: into nested models, users' blocks and subclassed code."""

import contextlib
import dataclasses
from collections.abc import Callable
from typing import Any

import keras

from kerasreg._core.anatomy import children, has_call, has_graph, is_keras_subclass, kernels, walk
from kerasreg._core.graph import input_specs
from kerasreg._core.keras_internals import (
    forgotten_calls,
    own_call_context,
    producer,
    rerouted_symbolic_calls,
    values_at_hand,
)
from kerasreg._core.scopes import intercepted, preserved_generators
from kerasreg.layers._parts.wrapper import Wrapper


class Untraceable(ValueError):
    """The model does not run on shapes alone."""


@dataclasses.dataclass(eq=False, repr=False)
class Step:
    """One call of a layer or of a `keras.ops` operation. An input has no operation."""

    operation: Any
    sources: list[Step]
    consumers: list[Step] = dataclasses.field(default_factory=list)
    is_output: bool = False
    # The blocks whose only output is this step's, innermost first.
    ends: list[keras.Layer] = dataclasses.field(default_factory=list)

    @property
    def is_guessed(self) -> bool:
        """Whether it stands for unseen operations of the backend."""
        return type(self.operation) is keras.Operation

    @property
    def kernels(self) -> list[keras.Variable]:
        return kernels(self.operation) if isinstance(self.operation, keras.Layer) else []


@dataclasses.dataclass
class Flow:
    """`steps` are in the order they run, and start with those of the flattened `inputs`."""

    steps: list[Step]
    inputs: list[Any]
    outputs: list[Any]


def is_block(layer: keras.Layer) -> bool:
    """Whether the layer is a model or a user's group of layers, rather than one computation."""
    if isinstance(layer, keras.Model):
        return True
    if is_keras_subclass(layer) or isinstance(layer, Wrapper):
        return False
    return any(kernels(child) or not child.built for child in children(layer))


def units(model: keras.Model, opens: Callable[[keras.Layer], bool]) -> list[keras.Layer]:
    """The layers in the model, and in those of its parts that `opens` accepts, each once."""
    found: dict[int, keras.Layer] = {}
    for layer in children(model):
        inside = units(layer, opens) if opens(layer) else []
        found.update((id(part), part) for part in (layer, *inside))
    return list(found.values())


def follow(model: keras.Model, inputs: Any, opens: Callable[[keras.Layer], bool]) -> Flow:
    """Traces a training pass on symbolic `inputs`. Nothing is computed, and no state changes."""
    if not has_call(model):
        # Its `train_step` calls its parts, as a VAE's or a GAN's does.
        parts = [part for part in children(model) if isinstance(part, keras.Model)]
        flows = [follow(part, input_specs(part), opens) for part in parts]
        return Flow([step for flow in flows for step in flow.steps], [], [])
    if inputs is None:
        raise Untraceable(f"The inputs of '{model.name}' are not known: call it on a batch first.")
    inputs = keras.tree.map_structure(_fresh, inputs)
    tracer = _Tracer(lambda layer: layer is model or opens(layer))
    flat_inputs = keras.tree.flatten(inputs)
    starts = [tracer.add(None, [], x) for x in flat_inputs]
    with contextlib.ExitStack() as stack:
        for scope in (own_call_context(), preserved_generators(), forgotten_calls(walk(model))):
            stack.enter_context(scope)
        stack.enter_context(values_at_hand(model.variables))
        stack.enter_context(keras.StatelessScope())
        stack.enter_context(rerouted_symbolic_calls([model, *units(model, opens)], tracer.record))
        try:
            outputs = _symbols(model(inputs, training=True))
        except Exception as error:
            raise Untraceable(f"'{model.name}' cannot be traced from shapes: {error}") from error
        needed = {tracer.step_of(x) for x in outputs}
    for step in needed:
        step.is_output = True
    for step in reversed(tracer.steps):
        if step in needed:
            needed.update(step.sources)
            for source in step.sources:
                source.consumers.append(step)
    return Flow([s for s in tracer.steps if s in needed or s in starts], flat_inputs, outputs)


def _symbols(structure: Any) -> list[keras.KerasTensor]:
    return [x for x in keras.tree.flatten(structure) if isinstance(x, keras.KerasTensor)]


def _fresh(x: Any) -> Any:
    return keras.KerasTensor(x.shape, x.dtype) if isinstance(x, keras.KerasTensor) else x


class _Tracer:
    def __init__(self, opens: Callable[[keras.Layer], bool]) -> None:
        self.steps: list[Step] = []
        self._opens = opens
        # The tensor is kept with its step, so that its id stays its own.
        self._origins: dict[int, tuple[Any, Step]] = {}

    def add(self, operation: Any, sources: list[Step], outputs: Any) -> Step:
        step = Step(operation, list(dict.fromkeys(sources)))
        self.steps.append(step)
        self._origins.update((id(x), (x, step)) for x in keras.tree.flatten(outputs))
        return step

    def step_of(self, tensor: keras.KerasTensor) -> Step:
        if id(tensor) not in self._origins:
            operation, inputs = producer(tensor)
            self.add(operation, self._sources(inputs), tensor)
        return self._origins[id(tensor)][1]

    def _sources(self, arguments: Any) -> list[Step]:
        """Masks are left out, or each would look like a skip connection."""
        return [self.step_of(x) for x in _symbols(arguments) if x.dtype != "bool"]

    def record(self, layer: keras.Layer, stock: Any, /, *args: Any, **kwargs: Any) -> Any:
        if not self._opens(layer):
            outputs = stock(*args, **kwargs)
            self.add(layer, self._sources((args, kwargs)), outputs)
            return outputs
        try:
            outputs = layer.call(*args, **kwargs)
            ends = [self.step_of(x) for x in _symbols(outputs)]
        except Exception:
            if has_graph(layer):
                raise
            outputs, ends = self._follow_native_code(layer, args, kwargs)
        outputs = keras.tree.map_structure(_fresh, outputs)
        self._origins.update((id(x), (x, step)) for x, step in zip(_symbols(outputs), ends))
        if len(ends) == 1:
            ends[0].ends.append(layer)
        return outputs

    def _follow_native_code(
        self, block: keras.Layer, args: Any, kwargs: Any
    ) -> tuple[Any, list[Step]]:
        """For code that needs the backend's own tensors, whose operations leave no record.

        A tensor that no layer made is taken to come from all results that are not yet used.
        """
        given = self._sources((args, kwargs))
        unused, latest = list(given), list(given)
        ends: list[Step] = []

        def step_of(x: Any) -> Step:
            if id(x) not in self._origins:
                latest[:] = [self.add(keras.Operation(), unused or latest, x)]
                unused.clear()
            step = self._origins[id(x)][1]
            unused[:] = [other for other in unused if other is not step]
            return step

        def record(layer: keras.Layer, call: Any, *inner_args: Any, **inner_kwargs: Any) -> Any:
            tensors = list(filter(keras.ops.is_tensor, keras.tree.flatten(inner_args)))
            if layer is block:
                unused[:] = latest[:] = given
                self._origins.update((id(x), (x, s)) for x, s in zip(tensors, self._sources(args)))
                outputs = call(*inner_args, **inner_kwargs)
                ends[:] = map(step_of, filter(keras.ops.is_tensor, keras.tree.flatten(outputs)))
                return outputs
            sources = list(map(step_of, tensors))
            outputs = call(*inner_args, **inner_kwargs)
            latest[:] = [self.add(layer, sources, outputs)]
            unused.extend(latest)
            return outputs

        inside = [layer for layer in units(block, self._opens) if not self._opens(layer)]
        with intercepted([block, *inside], record):
            return keras.Operation.compute_output_spec(block, *args, **kwargs), ends
