"""Finds the `Dense` layers that become members, behind a base that runs once."""

import collections
import dataclasses
from collections.abc import Callable
from typing import Any

import keras

from kerasreg._core.anatomy import has_plain_kernel, kernels, walk
from kerasreg._core.graph import Graph, Node
from kerasreg.layers import DropConnectDense


@dataclasses.dataclass(frozen=True)
class Head:
    """Ids of the layers that become members, and of those among them that make an output."""

    layers: set[int]
    last: set[int]


def dense_in(operation: Any) -> Any:
    """The plain, trainable `Dense` that this operation amounts to, or None."""
    is_wrapped = type(operation) is keras.layers.TimeDistributed
    dense = operation.layer if is_wrapped else operation
    if type(dense) not in (keras.layers.Dense, DropConnectDense):
        return None
    if not has_plain_kernel(dense) or not dense.kernel.trainable:
        return None
    return dense


def find_head(graph: Graph) -> Head:
    output_rank = max(len(output.shape) for output in keras.tree.flatten(graph.outputs))

    def is_base(node: Node) -> bool:
        """Whether it learns from images, sequences or tokens, which would be slow to repeat."""
        if not _has_kernel(node):
            return False
        if dense_in(node.operation) is not None:
            return len(node.outputs[0].shape) > output_rank
        return any(len(tensor.shape) > 2 for tensor in (*node.inputs, *node.outputs))

    base = {id(node.operation) for node in _leading_to(graph, is_base)}
    base |= {id(node.operation) for node in graph.nodes if is_base(node)}
    layers = {id(n.operation): n.operation for n in graph.nodes if _has_kernel(n)}
    holders = collections.Counter(id(k) for layer in layers.values() for k in kernels(layer))
    members = {
        key
        for key, layer in layers.items()
        # A kernel that another layer also holds must stay tied to it.
        if key not in base and dense_in(layer) and holders[id(dense_in(layer).kernel)] == 1
    }
    hidden = {id(node.operation) for node in _leading_to(graph, _has_kernel)}
    return Head(members, members - hidden)


def holds_any(model: keras.Model, head: Head) -> bool:
    return any(id(part) in head.layers for part in walk(model))


def _has_kernel(node: Node) -> bool:
    return isinstance(node.operation, keras.Layer) and bool(kernels(node.operation))


def _leading_to(graph: Graph, is_goal: Callable[[Node], bool]) -> list[Node]:
    """The nodes whose results reach such a node."""
    needed: set[int] = set()
    found = []
    for node in reversed(graph.nodes):
        is_needed = any(id(output) in needed for output in node.outputs)
        if is_needed:
            found.append(node)
        if is_needed or is_goal(node):
            needed.update(map(id, node.inputs))
    return found
