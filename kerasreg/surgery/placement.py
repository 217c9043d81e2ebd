"""Works out where in a graph noise and normalisation belong."""

import collections

import keras

from kerasreg._core.anatomy import NORMALIZATIONS, kernels
from kerasreg._core.graph import Graph, Node

_FINISHING = (
    *NORMALIZATIONS,
    keras.layers.Activation,
    keras.layers.ReLU,
    keras.layers.LeakyReLU,
    keras.layers.PReLU,
    keras.layers.ELU,
    keras.layers.Flatten,
    keras.layers.Dropout,
)


def kernels_of(node: Node) -> list[keras.Variable]:
    return kernels(node.operation) if isinstance(node.operation, keras.Layer) else []


class Placement:
    """`feeds_kernel` says whether the graph is a nested one whose outputs go on to a kernel."""

    def __init__(self, graph: Graph, feeds_kernel: bool) -> None:
        self._outputs = set(map(id, keras.tree.flatten(graph.outputs)))
        self._feeds_kernel = feeds_kernel
        self._consumers: dict[int, list[Node]] = collections.defaultdict(list)
        self._upstream_of_kernel = set(self._outputs) if feeds_kernel else set()
        for node in reversed(graph.nodes):
            for tensor in node.inputs:
                self._consumers[id(tensor)].append(node)
            if kernels_of(node) or self._upstream_of_kernel & set(map(id, node.outputs)):
                self._upstream_of_kernel.update(map(id, node.inputs))

    def block(self, node: Node) -> list[Node]:
        """The node with the normalisation, activation, pooling and dropout that finish it."""
        block = [node]
        while True:
            tensor = id(block[-1].outputs[0])
            consumers = self._consumers[tensor]
            if len(consumers) != 1 or tensor in self._outputs:
                return block
            operation = consumers[0].operation
            if not (isinstance(operation, _FINISHING) or "Pooling" in type(operation).__name__):
                return block
            block.append(consumers[0])

    def is_hidden(self, node: Node) -> bool:
        """Whether the node's block feeds another kernel, and is not itself an output."""
        tensor = id(self.block(node)[-1].outputs[0])
        is_final = tensor in self._outputs and not self._feeds_kernel
        return tensor in self._upstream_of_kernel and not is_final

    def feeds_trainable(self, node: Node) -> bool:
        consumers = self._consumers[id(self.block(node)[-1].outputs[0])]
        return any(kernel.trainable for after in consumers for kernel in kernels_of(after))
