"""Changes the graph of a Sequential or Functional model by replacing its calls."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import keras

from kerasreg._core.graph import Graph, Node, fresh_inputs, lookup, replay
from kerasreg._core.keras_internals import take_graph


@dataclasses.dataclass
class Replacement:
    """`operation` takes the call's arguments, or is None to pass its input through.

    Each of `before` is applied to the first input, and each of `after` to the first output.
    """

    operation: Any
    before: Sequence[keras.Layer] = ()
    after: Sequence[keras.Layer] = ()
    kwargs: dict[str, Any] | None = None


def rewire(
    model: keras.Model,
    graph: Graph,
    replace: Callable[[Node], Replacement],
    in_front: Mapping[int, Sequence[keras.Layer]] | None = None,
) -> None:
    """Gives `model` this graph with its calls replaced. The model keeps its class and attributes.

    `in_front` holds the layers to put on an input, by its place among the flattened inputs.
    """
    inputs, in_front = fresh_inputs(graph.inputs), in_front or {}
    if isinstance(model, keras.Sequential):
        chain = [inputs, *in_front.get(0, ())]
        # Some Keras releases put mask operations in the graph; a Sequential makes its own.
        for step in (replace(n) for n in graph.nodes if isinstance(n.operation, keras.Layer)):
            chain += [x for x in (*step.before, step.operation, *step.after) if x is not None]
        take_graph(model, keras.Sequential(chain, name=model.name))
        return

    def call(node: Node, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        step = replace(node)
        if step.kwargs is not None:
            kwargs = {name: kwargs.get(name, value) for name, value in step.kwargs.items()}
        args = _through(step.before, args)
        return _through(
            step.after, args[0] if step.operation is None else step.operation(*args, **kwargs)
        )

    starts = [_through(in_front.get(i, ()), x) for i, x in enumerate(keras.tree.flatten(inputs))]
    outputs = lookup(graph.outputs, replay(graph.nodes, graph.bind(starts), call))
    take_graph(model, keras.Model(inputs, outputs, name=model.name))


def _through(layers: Sequence[keras.Layer], tensors: Any) -> Any:
    if not layers:
        return tensors
    first, *rest = keras.tree.flatten(tensors)
    for layer in layers:
        first = layer(first)
    return keras.tree.pack_sequence_as(tensors, [first, *rest])
