"""Makes an ensemble whose members share kernels, from a model's last `Dense` layers."""

import collections
import contextlib
import dataclasses
import functools
from typing import Any

import keras
import numpy as np

from kerasreg._core.anatomy import has_plain_kernel, is_kernel, is_stock, kernels, walk
from kerasreg._core.graph import Graph, Names, Node, fresh_inputs, lookup, replay, trace, upstream
from kerasreg._core.keras_internals import compile_arguments
from kerasreg._core.optimizer_extension import with_saved_exclusions
from kerasreg._core.optimizer_parts import is_spared_decay, leaf_optimizers, spare_decay
from kerasreg.layers import DropConnect, DropConnectDense
from kerasreg.layers.member_dense import MemberDense
from kerasreg.layers.member_rows import MemberMean, MemberRows
from kerasreg.surgery.ensemble.model import Ensemble
from kerasreg.techniques.target import no_place

_KEPT_SETTINGS = (
    *("activation", "use_bias", "activity_regularizer"),
    *("kernel_regularizer", "bias_regularizer", "kernel_constraint", "bias_constraint"),
)


def share_kernels(model: keras.Model, members: int, seed: int) -> Ensemble:
    """An ensemble that takes over `model`'s other layers, optimizer and metrics: pass a copy."""
    if any(isinstance(part, MemberMean) for part in walk(model)):
        raise no_place("ensemble", f"'{model.name}' holds an ensemble already.")
    head = _find_head(trace(model, inline=lambda inner: is_stock(type(inner))))
    graph = trace(model, inline=lambda inner: is_stock(type(inner)) and _holds_any(inner, head))
    if not head.layers:
        raise no_place(
            "ensemble",
            "there is no trainable `Dense` layer after the model's last convolutional, recurrent "
            "or attention layer. Those inside a custom layer or under LoRA do not count.",
        )
    builder = _Builder(graph, head, members, seed, output_names(model))
    ensemble = builder.build(model.name)
    ensemble.dtype_policy = model.dtype_policy
    if model.compiled:
        _carry_over_exclusions(model, builder.converted)
        optimizer = with_saved_exclusions(model.optimizer, ensemble.trainable_variables)
        settings = {**compile_arguments(model), "optimizer": optimizer}
        ensemble.compile(**settings, auto_scale_loss=False)
    return ensemble


def _carry_over_exclusions(model: keras.Model, converted: list[tuple[Any, MemberDense]]) -> None:
    """Spares members' weights from decay as the old layer's were. Scales count as biases."""
    if model.optimizer is None:
        return
    for optimizer in leaf_optimizers(model.optimizer, model.trainable_variables):
        is_spared = functools.partial(is_spared_decay, optimizer)
        spares_vectors = any(is_spared(w) for w in model.weights if not is_kernel(w))
        for dense, layer in converted:
            vectors = [w for w in layer.weights if spares_vectors and not is_kernel(w)]
            spare_decay(optimizer, [*vectors, *([layer.kernel] if is_spared(dense.kernel) else [])])


def member_mean(members: int, activation: str | None, name: str) -> MemberMean:
    """The layer that averages an output. One without an activation may turn out to be logits."""
    return MemberMean(members, activation, None if activation else "auto", name=name)


def output_names(model: keras.Model) -> list[str]:
    """The names of the flattened outputs, by which losses, metrics and logs go."""
    if isinstance(model, keras.Sequential):
        return [model.layers[-1].name] * len(model.outputs)
    return list(model.output_names)


def final_activation(graph: Graph, output: keras.KerasTensor) -> str | None:
    """`"softmax"` or `"sigmoid"` if the output is known to come straight from it."""
    makers = (node.operation for node in graph.nodes if any(t is output for t in node.outputs))
    layer = next(makers, None)
    if isinstance(layer, keras.layers.TimeDistributed):
        layer = layer.layer
    if isinstance(layer, keras.layers.Softmax) and layer.axis == -1:
        return "softmax"
    known = {keras.activations.softmax: "softmax", keras.activations.sigmoid: "sigmoid"}
    return known.get(getattr(layer, "activation", None))


@dataclasses.dataclass(frozen=True)
class _Head:
    """Ids of the layers that become members, and of those among them that make an output."""

    layers: set[int]
    last: set[int]


def _dense_in(operation: Any) -> Any:
    """The plain, trainable `Dense` that this operation amounts to, or None."""
    is_wrapped = type(operation) is keras.layers.TimeDistributed
    dense = operation.layer if is_wrapped else operation
    if type(dense) not in (keras.layers.Dense, DropConnectDense):
        return None
    if not has_plain_kernel(dense) or not dense.kernel.trainable:
        return None
    return dense


def _find_head(graph: Graph) -> _Head:
    output_rank = max(len(output.shape) for output in keras.tree.flatten(graph.outputs))

    def is_base(node: Node) -> bool:
        """Whether it learns from images, sequences or tokens, which would be slow to repeat."""
        if _dense_in(node.operation) is not None:
            return len(node.outputs[0].shape) > output_rank
        return any(len(tensor.shape) > 2 for tensor in (*node.inputs, *node.outputs))

    weighted = [node for node in graph.nodes if node.kernels]
    slow = list(filter(is_base, weighted))
    base = {id(node.operation) for node in (*slow, *upstream(slow))}
    layers = {id(node.operation): node.operation for node in weighted}
    holders = collections.Counter(id(k) for layer in layers.values() for k in kernels(layer))
    members = {
        key
        for key, layer in layers.items()
        # A kernel that another layer also holds must stay tied to it.
        if key not in base and _dense_in(layer) and holders[id(_dense_in(layer).kernel)] == 1
    }
    hidden = {id(node.operation) for node in upstream(weighted)}
    return _Head(members, members - hidden)


def _holds_any(model: keras.Model, head: _Head) -> bool:
    return any(id(part) in head.layers for part in walk(model))


class _Builder:
    """Replays the graph with `MemberDense` layers in the head, and a mean on each output."""

    def __init__(
        self, graph: Graph, head: _Head, members: int, seed: int, outputs: list[str]
    ) -> None:
        self._graph, self._head, self._members = graph, head, members
        self._generator = np.random.default_rng(seed)
        self._inputs = fresh_inputs(graph.inputs)
        self._batch_size = keras.tree.flatten(self._inputs)[0].shape[0]
        # The original has these operations too, so they cannot be renamed.
        operations = [n.operation for n in graph.nodes if not isinstance(n.operation, keras.Layer)]
        self._names = Names(part.name for part in (*keras.tree.flatten(self._inputs), *operations))
        self.converted: list[tuple[Any, MemberDense]] = []
        self._replacements: dict[int, keras.Layer] = {}
        _, varying = graph.split(lambda node: id(node.operation) in head.layers)
        # Ids of the old graph's tensors that differ between members.
        self._varying = {id(output) for node in varying for output in node.outputs}
        self._mean_names = [
            self._names.claim(name) if id(output) in self._varying else None
            for name, output in zip(outputs, keras.tree.flatten(graph.outputs))
        ]

    def build(self, name: str) -> Ensemble:
        graph = self._graph
        values = replay(graph.nodes, graph.bind(self._inputs), self._call)
        outputs = []
        for old, mean_name in zip(keras.tree.flatten(graph.outputs), self._mean_names):
            new = lookup(old, values)
            if mean_name is not None:
                new = member_mean(self._members, final_activation(graph, old), mean_name)(new)
            outputs.append(new)
        structure = keras.tree.pack_sequence_as(graph.outputs, outputs)
        return Ensemble(self._inputs, structure, name=name)

    def _varies(self, tensors: list[keras.KerasTensor]) -> bool:
        return any(id(tensor) in self._varying for tensor in tensors)

    def _call(self, node: Node, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if self._varies(node.outputs):
            old = keras.tree.flatten((node.args, node.kwargs))
            new = map(self._for_members, old, keras.tree.flatten((args, kwargs)))
            args, kwargs = keras.tree.pack_sequence_as((args, kwargs), list(new))
        if id(node.operation) in self._head.layers:
            return self._replacement(node)(args[0] if args else kwargs["inputs"])
        if isinstance(node.operation, keras.Layer):
            self._replacement(node)
        return node.operation(*args, **kwargs)

    def _for_members(self, old: Any, new: Any) -> Any:
        """An argument with rows for each member. One without a batch axis is left to broadcast."""
        if not isinstance(old, keras.KerasTensor) or id(old) in self._varying:
            return new
        if not new.shape or new.shape[0] not in (None, self._batch_size):
            return new
        return MemberRows(self._members, name=self._names.claim("member_rows"))(new)

    def _replacement(self, node: Node) -> keras.Layer:
        layer = node.operation
        if id(layer) not in self._replacements:
            is_output = layer.name in self._mean_names
            layer.name = self._names.claim(f"{layer.name}_members" if is_output else layer.name)
            is_member = id(layer) in self._head.layers
            self._replacements[id(layer)] = self._member_layer(node) if is_member else layer
        return self._replacements[id(layer)]

    def _member_layer(self, node: Node) -> keras.Layer:
        dense, name = _dense_in(node.operation), node.operation.name
        *parents, own_name, _ = dense.kernel.path.split("/")
        is_last = id(node.operation) in self._head.last
        layer = MemberDense(
            dense.units,
            self._members,
            shared=not is_last,
            keeps_mask=node.operation.supports_masking,
            # Built under the old path, by which a `MultiOptimizer` may choose its optimizer.
            name=own_name,
            dtype=dense.dtype_policy,
            **{setting: getattr(dense, setting) for setting in _KEPT_SETTINGS},
        )
        shape = node.inputs[0].shape
        with contextlib.ExitStack() as stack:
            for parent in parents:
                stack.enter_context(keras.name_scope(parent))
            layer.build((None, *shape[1:]))
        layer.name = name
        self.converted.append((dense, layer))
        signs = np.ones((self._members, shape[-1]), "float32")
        # Random signs on the first layer set the members apart (Gorishniy et al. 2025). They are
        # left off a constrained kernel, where they could undo what `NonNeg` promises.
        if (is_last or not self._varies(node.inputs)) and dense.kernel_constraint is None:
            signs = self._generator.choice(np.array([-1, 1], "float32"), signs.shape)
        layer.start_from(dense, signs)
        return _with_dropconnect_of(dense, layer) if isinstance(dense, DropConnectDense) else layer


def _with_dropconnect_of(dense: DropConnectDense, layer: MemberDense) -> keras.Layer:
    if not dense.predicts_as_dense:
        raise no_place(
            "ensemble",
            f"members cannot keep the Gaussian inference of '{dense.name}'. "
            'Use `dropconnect_inference="mean"`.',
        )
    return DropConnect(
        layer, dense.rate, seed=dense.seed, name=layer.name, dtype=dense.dtype_policy
    )
