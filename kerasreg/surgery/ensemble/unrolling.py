"""Writes an ensemble as one branch of ordinary layers for each member."""

from typing import Any

import keras

from kerasreg._core.graph import (
    Names,
    Node,
    Values,
    downstream,
    fresh_inputs,
    lookup,
    replay,
    trace,
)
from kerasreg.layers._parts.wrapper import nesting
from kerasreg.layers.member_dense import MemberDense
from kerasreg.layers.member_rows import MemberMean, MemberRows
from kerasreg.surgery.ensemble.model import Ensemble


def unrolled(model: Ensemble) -> keras.Model:
    """A model with the same predictions. It shares all but the members' layers with `model`."""
    graph = trace(model)
    inputs = fresh_inputs(graph.inputs)
    common = graph.bind(inputs)
    branches = [_Branch(index) for index in range(model.means()[0].members)]
    names = Names(layer.name for layer in model.layers)
    partings = [node for node in graph.nodes if isinstance(node.operation, MemberRows)]
    per_member = {*partings, *downstream(partings, lambda n: isinstance(n.operation, MemberMean))}
    for node in graph.nodes:
        if isinstance(node.operation, MemberMean):
            outputs = [lookup(node.inputs[0], branch.values) for branch in branches]
            common[id(node.outputs[0])] = _mean(node.operation, outputs, names)
        elif node in per_member:
            for branch in branches:
                branch.run(node, common, names)
        else:
            common = replay([node], common)
    return keras.Model(inputs, lookup(graph.outputs, common), name=model.name)


class _Branch:
    """One member's layers, and the tensors that they have made so far."""

    def __init__(self, member: int) -> None:
        self.member = member
        self.values: Values = {}
        self._layers: dict[int, keras.Layer] = {}

    def run(self, node: Node, common: Values, names: Names) -> None:
        def call(node: Node, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
            operation = node.operation
            if isinstance(operation, MemberRows):
                return args[0][self.member] if isinstance(args[0], list | tuple) else args[0]
            core = nesting(operation)[-1] if isinstance(operation, keras.Layer) else operation
            if isinstance(core, MemberDense):
                return self._dense(core, names)(args[0])
            return operation(*args, **kwargs)

        values = replay([node], common | self.values, call)
        self.values.update({id(output): values[id(output)] for output in node.outputs})

    def _dense(self, layer: MemberDense, names: Names) -> keras.Layer:
        if id(layer) not in self._layers:
            dense = keras.layers.Dense(
                layer.units,
                layer.activation,
                layer.use_bias,
                name=names.claim(f"{layer.name}_{self.member}"),
                dtype=layer.dtype_policy,
            )
            dense.build((None, layer.kernel.shape[0]))
            for weight, value in zip([dense.kernel, dense.bias], layer.weights_of(self.member)):
                weight.assign(value)
            self._layers[id(layer)] = dense
        return self._layers[id(layer)]


def _mean(layer: MemberMean, outputs: list[keras.KerasTensor], names: Names) -> keras.KerasTensor:
    def options(role: str) -> dict[str, Any]:
        return {"name": names.claim(f"{layer.name}_{role}"), "dtype": layer.dtype_policy}

    if layer.pools_logits:
        mean = layer.pool(keras.ops.cast(keras.ops.stack(outputs, axis=1), layer.variable_dtype))
    else:
        mean = keras.layers.Average(**options("mean"))(outputs)
    scale = float(layer.inverse_temperature.numpy())
    activation = None
    if scale != 1:
        mean = keras.layers.Rescaling(scale, **options("temperature"))(layer.logits_of(mean))
        activation = layer.member_activation
    return keras.layers.Activation(activation, name=layer.name, dtype=layer.dtype_policy)(mean)
