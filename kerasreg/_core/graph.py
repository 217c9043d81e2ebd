"""A model as a graph of calls: how to record it, walk it, run it and change it."""

import dataclasses
import itertools
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import keras

from kerasreg._core.anatomy import has_graph, has_recorded_graph, kernels
from kerasreg._core.keras_internals import is_optional, take_graph
from kerasreg._core.tensors import Tensor

Values = dict[int, Tensor]


def symbols(structure: Any) -> list[keras.KerasTensor]:
    return [x for x in keras.tree.flatten(structure) if isinstance(x, keras.KerasTensor)]


def lookup(structure: Any, values: Values) -> Any:
    """Replaces each symbolic tensor in a structure by its value."""
    if isinstance(structure, keras.KerasTensor):  # The usual case, and `keras.tree` is slow.
        return values[id(structure)]
    return keras.tree.map_structure(
        lambda x: values[id(x)] if isinstance(x, keras.KerasTensor) else x, structure
    )


@dataclasses.dataclass(eq=False, repr=False)
class Node:
    """One call of a layer or of a `keras.ops` operation. A model's input has no operation."""

    operation: Any
    # The calls whose results this one takes, and those that take its results.
    sources: list[Node]
    consumers: list[Node] = dataclasses.field(default_factory=list)
    is_output: bool = False
    # The blocks whose only output is this call's, innermost first.
    ends: list[keras.Layer] = dataclasses.field(default_factory=list)
    result: Any = None
    # What `replay` needs. Only `trace` records them.
    args: tuple[Any, ...] = ()
    kwargs: dict[str, Any] = dataclasses.field(default_factory=dict)

    @property
    def inputs(self) -> list[keras.KerasTensor]:
        return symbols((self.args, self.kwargs))

    @property
    def outputs(self) -> list[keras.KerasTensor]:
        return symbols(self.result)

    @property
    def kernels(self) -> list[keras.Variable]:
        return kernels(self.operation) if isinstance(self.operation, keras.Layer) else []


@dataclasses.dataclass
class Graph:
    """`nodes` are in the order they run. `entries` stand for the flattened `inputs`."""

    inputs: Any
    entries: list[Node]
    nodes: list[Node]
    outputs: Any

    def bind(self, inputs: Any) -> Values:
        return dict(zip(map(id, keras.tree.flatten(self.inputs)), keras.tree.flatten(inputs)))

    def split(self, is_cause: Callable[[Node], bool]) -> tuple[list[Node], list[Node]]:
        """The calls that no cause affects, and the causes with all that depends on them."""
        causes = list(filter(is_cause, self.nodes))
        affected = {*causes, *downstream(causes)}
        unaffected = [node for node in self.nodes if node not in affected]
        return unaffected, [node for node in self.nodes if node in affected]


def downstream(starts: Iterable[Node], until: Callable[[Node], Any] | None = None) -> list[Node]:
    """The calls that depend on these. Each path ends with the first that `until` accepts."""
    return _reach(starts, lambda node: node.consumers, until)


def upstream(starts: Iterable[Node], until: Callable[[Node], Any] | None = None) -> list[Node]:
    """The calls that these depend on. Each path ends with the first that `until` accepts."""
    return _reach(starts, lambda node: node.sources, until)


def _reach(
    starts: Iterable[Node],
    neighbours: Callable[[Node], list[Node]],
    until: Callable[[Node], Any] | None,
) -> list[Node]:
    found: dict[Node, None] = {}
    pending = [near for start in starts for near in neighbours(start)]
    while pending:
        node = pending.pop()
        if node not in found:
            found[node] = None
            if not (until and until(node)):
                pending += neighbours(node)
    return list(found)


class GraphBuilder:
    """Links calls into a `Graph`, by remembering which call made each tensor."""

    def __init__(self, inputs: Any) -> None:
        self._inputs = inputs
        self._nodes: list[Node] = []
        # The tensor is kept too, or Python could give its id to another.
        self._makers: dict[int, tuple[Any, Node]] = {}
        self._entries = [Node(None, []) for _ in keras.tree.flatten(inputs)]
        self.credit(keras.tree.flatten(inputs), self._entries)

    def add(self, operation: Any, sources: Iterable[Node], outputs: Any) -> Node:
        node = Node(operation, list(dict.fromkeys(sources)), result=outputs)
        self._nodes.append(node)
        self.credit(keras.tree.flatten(outputs), itertools.repeat(node))
        return node

    def credit(self, tensors: Iterable[Any], makers: Iterable[Node]) -> None:
        """Notes that each tensor is the result of the call at its place in `makers`."""
        self._makers.update((id(x), (x, node)) for x, node in zip(tensors, makers))

    def knows(self, tensor: Any) -> bool:
        return id(tensor) in self._makers

    def maker(self, tensor: Any) -> Node:
        return self._makers[id(tensor)][1]

    def graph(self, outputs: Any) -> Graph:
        """The graph of the calls that these outputs depend on."""
        last = [self.maker(x) for x in symbols(outputs)]
        for node in last:
            node.is_output = True
        needed = {*last, *upstream(last)}
        nodes = [node for node in self._nodes if node in needed]
        for node in reversed(nodes):
            for source in node.sources:
                source.consumers.append(node)
        return Graph(self._inputs, self._entries, nodes, outputs)


def _call(node: Node, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    return node.operation(*args, **kwargs)


def replay(nodes: Iterable[Node], values: Values, call: Callable[..., Any] = _call) -> Values:
    """Runs each node as `call(node, args, kwargs)`, and returns `values` with the results added."""
    values = dict(values)
    for node in nodes:
        args = tuple(lookup(arg, values) for arg in node.args)
        result = call(node, args, {k: lookup(v, values) for k, v in node.kwargs.items()})
        values.update(zip(map(id, keras.tree.flatten(node.result)), keras.tree.flatten(result)))
    return values


def fresh_inputs(inputs: Any) -> Any:
    return keras.tree.map_structure(
        lambda x: keras.Input(
            batch_shape=x.shape,
            dtype=x.dtype,
            sparse=x.sparse,
            ragged=x.ragged,
            name=x.name,
            optional=is_optional(x),
        ),
        inputs,
    )


def input_specs(model: keras.Model, example: Any = None) -> Any:
    """Symbolic inputs: those declared, or like the `example` batch, or as the model was built.

    None if there is no telling. The batch size is 2 where the model leaves it open.
    """
    if has_recorded_graph(model):
        example = model.inputs[0] if isinstance(model, keras.Sequential) else model.input
    if example is None:
        shapes = (model.get_build_config() or {}).get("input_shape")
        if shapes is None:
            return None
        example = keras.tree.map_shape_structure(keras.KerasTensor, shapes)

    def spec(x: Any) -> Any:
        if not hasattr(x, "shape"):
            return x
        shape = tuple(size if isinstance(size, int) else None for size in x.shape)
        dtype = keras.backend.standardize_dtype(x.dtype)
        return keras.KerasTensor(shape and (shape[0] or 2, *shape[1:]), dtype)

    return keras.tree.map_structure(spec, example)


def trace(model: keras.Model, inline: bool | Callable[[keras.Model], bool] = False) -> Graph:
    """The graph of a Sequential or Functional model, which `replay` can run.

    `inline` replaces each nested model by its own calls, or says which nested models to replace.
    """

    def record(operation: Any, *args: Any, **kwargs: Any) -> Any:
        can_inline = inline and _can_inline(operation, args, kwargs)
        if can_inline and (not callable(inline) or inline(operation)):
            inner = trace(operation, inline)
            values = replay(
                inner.nodes, inner.bind(args[0]), lambda n, a, k: record(n.operation, *a, **k)
            )
            return lookup(inner.outputs, values)
        result = operation(*args, **kwargs)
        node = builder.add(operation, map(builder.maker, symbols((args, kwargs))), result)
        node.args, node.kwargs = args, kwargs
        return result

    # A bare view of the graph: `clone_model` would compile a copy, and refuses a Sequential.
    if isinstance(model, keras.Sequential):
        outputs = model.outputs
        view = keras.Model(model.inputs[0], outputs if len(outputs) > 1 else outputs[0])
    else:
        view = keras.Model(model.input, model.output)
    inputs = fresh_inputs(view.input)
    builder = GraphBuilder(inputs)
    clone = keras.models.clone_model(view, inputs, lambda layer: layer, record)
    return builder.graph(clone.output)


def _can_inline(operation: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
    """Whether this is a nested model that would pass its one input on without converting it."""
    if not (isinstance(operation, keras.Model) and has_graph(operation)):
        return False
    if len(args) != 1 or len(operation.inputs) != 1 or not isinstance(args[0], keras.KerasTensor):
        return False
    given, expected = args[0], operation.inputs[0]
    is_same = (len(given.shape), given.dtype) == (len(expected.shape), expected.dtype)
    return is_same and kwargs.get("mask") is None


@dataclasses.dataclass
class Replacement:
    """What stands in for one call of a graph.

    `operation` takes the call's arguments, or is None to pass its input through. Each of
    `before` is applied to the first input, and each of `after` to the first output.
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


class Names:
    """Hands out layer names that differ from each other, as those of one graph must."""

    def __init__(self, taken: Iterable[str] = ()) -> None:
        self._taken = set(taken)

    def claim(self, wanted: str) -> str:
        name, count = wanted, 1
        while name in self._taken:
            count += 1
            name = f"{wanted}_{count}"
        self._taken.add(name)
        return name
