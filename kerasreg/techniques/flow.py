"""Follows the data through any model: into nested models, users' blocks and subclassed code."""

from collections.abc import Callable
from typing import Any

import keras

from kerasreg._core.anatomy import children, has_call, has_graph, is_keras_subclass, kernels, walk
from kerasreg._core.graph import Graph, GraphBuilder, Node, input_specs, symbols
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


def is_guessed(node: Node) -> bool:
    """Whether the node stands for operations of the backend, which leave no record."""
    return type(node.operation) is keras.Operation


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


def follow(model: keras.Model, inputs: Any, opens: Callable[[keras.Layer], bool]) -> Graph:
    """The graph of a training pass on symbolic `inputs`, inside each block that `opens` accepts.

    Nothing is computed, and no state changes. The graph's inputs and outputs are flat lists.
    """
    if not has_call(model):
        # Its `train_step` calls its parts, as a VAE's or a GAN's does.
        parts = [part for part in children(model) if isinstance(part, keras.Model)]
        graphs = [follow(part, input_specs(part), opens) for part in parts]
        entries = [entry for graph in graphs for entry in graph.entries]
        return Graph([], entries, [node for graph in graphs for node in graph.nodes], [])
    if inputs is None:
        raise Untraceable(f"The inputs of '{model.name}' are not known: call it on a batch first.")
    inputs = keras.tree.map_structure(_fresh, inputs)
    tracer = _Tracer(keras.tree.flatten(inputs), lambda layer: layer is model or opens(layer))
    with (
        own_call_context(),
        preserved_generators(),
        forgotten_calls(walk(model)),
        values_at_hand(model.variables),
        keras.StatelessScope(),
        rerouted_symbolic_calls([model, *units(model, opens)], tracer.record),
    ):
        try:
            outputs = symbols(model(inputs, training=True))
        except Exception as error:
            raise Untraceable(f"'{model.name}' cannot be traced from shapes: {error}") from error
        return tracer.graph(outputs)


def _fresh(x: Any) -> Any:
    return keras.KerasTensor(x.shape, x.dtype) if isinstance(x, keras.KerasTensor) else x


class _Tracer(GraphBuilder):
    """Is told of each layer's call, and asks Keras for the operations between the layers."""

    def __init__(self, inputs: list[Any], opens: Callable[[keras.Layer], bool]) -> None:
        super().__init__(inputs)
        self._opens = opens

    def maker(self, tensor: Any) -> Node:
        if not self.knows(tensor):
            operation, inputs = producer(tensor)
            self.add(operation, self._sources(inputs), tensor)
        return super().maker(tensor)

    def _sources(self, arguments: Any) -> list[Node]:
        """The calls that made these arguments, except masks: each would look like a shortcut."""
        return [self.maker(x) for x in symbols(arguments) if x.dtype != "bool"]

    def record(self, layer: keras.Layer, stock: Any, /, *args: Any, **kwargs: Any) -> Any:
        if not self._opens(layer):
            outputs = stock(*args, **kwargs)
            self.add(layer, self._sources((args, kwargs)), outputs)
            return outputs
        try:
            outputs = layer.call(*args, **kwargs)
            ends = [self.maker(x) for x in symbols(outputs)]
        except Exception:
            if has_graph(layer):
                raise
            outputs, ends = self._follow_native_code(layer, args, kwargs)
        outputs = keras.tree.map_structure(_fresh, outputs)
        self.credit(symbols(outputs), ends)
        if len(ends) == 1:
            ends[0].ends.append(layer)
        return outputs

    def _follow_native_code(
        self, block: keras.Layer, args: Any, kwargs: Any
    ) -> tuple[Any, list[Node]]:
        """Runs a block that uses the backend's own operations. Returns its outputs and their nodes.

        Those operations leave no record, so a tensor that no layer made is taken to come from all
        results that are not yet used.
        """
        given = self._sources((args, kwargs))
        unused, latest = list(given), list(given)
        ends: list[Node] = []

        def node_of(x: Any) -> Node:
            if not self.knows(x):
                latest[:] = [self.add(keras.Operation(), unused or latest, x)]
                unused.clear()
            node = self.maker(x)
            unused[:] = [other for other in unused if other is not node]
            return node

        def record(layer: keras.Layer, call: Any, *inner_args: Any, **inner_kwargs: Any) -> Any:
            tensors = list(filter(keras.ops.is_tensor, keras.tree.flatten(inner_args)))
            if layer is block:
                unused[:] = latest[:] = given
                self.credit(tensors, self._sources(args))
                outputs = call(*inner_args, **inner_kwargs)
                ends[:] = map(node_of, filter(keras.ops.is_tensor, keras.tree.flatten(outputs)))
                return outputs
            sources = list(map(node_of, tensors))
            outputs = call(*inner_args, **inner_kwargs)
            latest[:] = [self.add(layer, sources, outputs)]
            unused.extend(latest)
            return outputs

        inside = [layer for layer in units(block, self._opens) if not self._opens(layer)]
        with intercepted([block, *inside], record):
            return keras.Operation.compute_output_spec(block, *args, **kwargs), ends
