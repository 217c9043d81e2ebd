"""A Sequential or Functional model as a plain list of calls that can be replayed."""

import dataclasses
from collections.abc import Callable, Iterable
from typing import Any

import keras

from kerasreg._core.anatomy import has_graph, has_recorded_graph
from kerasreg._core.keras_internals import is_optional
from kerasreg._core.tensors import Tensor

Values = dict[int, Tensor]


def _symbols(structure: Any) -> list[keras.KerasTensor]:
    return [x for x in keras.tree.flatten(structure) if isinstance(x, keras.KerasTensor)]


def lookup(structure: Any, values: Values) -> Any:
    """Replaces each symbolic tensor in a structure by its value."""
    if isinstance(structure, keras.KerasTensor):  # The usual case, and `keras.tree` is slow.
        return values[id(structure)]
    return keras.tree.map_structure(
        lambda x: values[id(x)] if isinstance(x, keras.KerasTensor) else x, structure
    )


@dataclasses.dataclass(eq=False)
class Node:
    """One call of a layer or of a `keras.ops` operation."""

    operation: Any
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    result: Any

    @property
    def inputs(self) -> list[keras.KerasTensor]:
        return _symbols((self.args, self.kwargs))

    @property
    def outputs(self) -> list[keras.KerasTensor]:
        return _symbols(self.result)


@dataclasses.dataclass
class Graph:
    inputs: Any
    nodes: list[Node]
    outputs: Any

    def bind(self, inputs: Any) -> Values:
        return dict(zip(map(id, keras.tree.flatten(self.inputs)), keras.tree.flatten(inputs)))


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
    """The model's calls in the order they run. `inline` opens up nested models, or picks some."""
    nodes: list[Node] = []

    def record(operation: Any, *args: Any, **kwargs: Any) -> Any:
        can_inline = inline and _can_inline(operation, args, kwargs)
        if can_inline and (not callable(inline) or inline(operation)):
            inner = trace(operation, inline)
            values = replay(
                inner.nodes, inner.bind(args[0]), lambda n, a, k: record(n.operation, *a, **k)
            )
            return lookup(inner.outputs, values)
        result = operation(*args, **kwargs)
        nodes.append(Node(operation, args, kwargs, result))
        return result

    # A bare view of the graph: `clone_model` would compile a copy, and refuses a Sequential.
    if isinstance(model, keras.Sequential):
        outputs = model.outputs
        view = keras.Model(model.inputs[0], outputs if len(outputs) > 1 else outputs[0])
    else:
        view = keras.Model(model.input, model.output)
    inputs = fresh_inputs(view.input)
    clone = keras.models.clone_model(view, inputs, lambda layer: layer, record)
    return Graph(inputs, nodes, clone.output)


def _can_inline(operation: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
    """Only where the nested model would take its one input as it comes."""
    if not (isinstance(operation, keras.Model) and has_graph(operation)):
        return False
    if len(args) != 1 or len(operation.inputs) != 1 or not isinstance(args[0], keras.KerasTensor):
        return False
    given, expected = args[0], operation.inputs[0]
    is_same = (len(given.shape), given.dtype) == (len(expected.shape), expected.dtype)
    return is_same and kwargs.get("mask") is None
