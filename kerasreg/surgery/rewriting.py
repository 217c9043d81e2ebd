"""Builds a new Sequential or Functional model by replacing the calls of an old one."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import keras

from kerasreg._core import checks
from kerasreg._core.anatomy import has_graph, is_stock, walk
from kerasreg._core.graph import Graph, Node, fresh_inputs, lookup, replay


@dataclasses.dataclass
class Replacement:
    """`operation` takes the call's arguments, or is None to pass its input through.

    Each of `after` is then applied to the first output.
    """

    operation: Any
    after: Sequence[keras.Layer] = ()
    kwargs: dict[str, Any] | None = None


def require_graph(model: Any, tool: str) -> None:
    if not isinstance(model, keras.Model):
        raise checks.invalid("model", "a Keras model", model)
    if isinstance(model, keras.Sequential) and not model.built:
        raise ValueError(f"`{tool}` needs a built model: start '{model.name}' with `keras.Input`.")
    if not has_graph(model):
        raise ValueError(
            f"`{tool}` cannot rewrite the subclassed model '{model.name}', which has no graph of "
            f"layers. Apply it to the Sequential or Functional parts, or edit the model's code."
        )


def class_to_keep(model: keras.Model) -> Any:
    """The model's own class, where a plain copy would train differently."""
    cls = type(model)
    steps = ("train_step", "test_step", "predict_step", "compute_loss", "compute_metrics")
    own = [name for name in steps if not is_stock(getattr(cls, name))]
    if own and not is_stock(cls.__init__):
        raise ValueError(
            f"The subclassed model '{model.name}' has its own `{own[0]}` and `__init__`, so it "
            "cannot be rebuilt. Regularise the Functional model inside it instead."
        )
    return cls if own else None


def rewrite(
    model: keras.Model,
    graph: Graph,
    replace: Callable[[Node], Replacement],
    before: Callable[[keras.KerasTensor], Sequence[keras.Layer]] = lambda _: (),
    cls: Any = None,
) -> keras.Model:
    """`before` gives the layers to put in front of an input. `cls` is by default Keras's own."""
    inputs = fresh_inputs(graph.inputs)
    if isinstance(model, keras.Sequential):
        chain = [inputs, *before(inputs)]
        # Some Keras releases put mask operations in the graph; a Sequential makes its own.
        for step in (replace(n) for n in graph.nodes if isinstance(n.operation, keras.Layer)):
            chain += [layer for layer in (step.operation, *step.after) if layer is not None]
        new = (cls or keras.Sequential)(chain, name=model.name)
    else:

        def call(node: Node, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
            step = replace(node)
            kwargs = kwargs if step.kwargs is None else step.kwargs
            result = args[0] if step.operation is None else step.operation(*args, **kwargs)
            first, *rest = keras.tree.flatten(result)
            return keras.tree.pack_sequence_as(result, [_through(step.after, first), *rest])

        starts = keras.tree.map_structure(lambda x: _through(before(x), x), inputs)
        outputs = lookup(graph.outputs, replay(graph.nodes, graph.bind(starts), call))
        new = (cls or keras.Model)(inputs, outputs, name=model.name)
    new.dtype_policy = model.dtype_policy
    if not model.trainable:
        flags = [(layer, layer.trainable) for layer in walk(new)[1:]]
        new.trainable = False
        for layer, trainable in flags:
            layer.trainable = trainable
    return new


def _through(layers: Sequence[keras.Layer], x: Any) -> Any:
    for layer in layers:
        x = layer(x)
    return x
