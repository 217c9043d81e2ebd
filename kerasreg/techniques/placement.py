"""Reads from a model's graph which layers are hidden, and which lie on a branch."""

import keras

from kerasreg import layers
from kerasreg._core.anatomy import NORMALIZATIONS, distinct
from kerasreg._core.graph import Graph, Node, downstream, upstream
from kerasreg.techniques.flow import is_guessed

_POOLINGS = tuple(
    getattr(keras.layers, f"{scope}{kind}Pooling{rank}D")
    for scope in ("", "Global")
    for kind in ("Max", "Average")
    for rank in (1, 2, 3)
)
_FINISHING = (
    *NORMALIZATIONS,
    *_POOLINGS,
    keras.layers.Activation,
    keras.layers.ReLU,
    keras.layers.LeakyReLU,
    keras.layers.PReLU,
    keras.layers.ELU,
    keras.layers.Flatten,
    keras.layers.Dropout,
    layers.VanillaDropout,
)


def finishing(node: Node) -> list[Node]:
    """The node with the normalisation, activation, pooling and dropout that finish it."""
    chain = [node]
    while len(chain[-1].consumers) == 1 and not chain[-1].is_output:
        if not isinstance(chain[-1].consumers[0].operation, _FINISHING):
            break
        chain.append(chain[-1].consumers[0])
    return chain


def up_to_next_kernels(node: Node) -> list[Node]:
    """The calls that follow, as far as the first with a kernel on each path."""
    return downstream([node], until=lambda later: later.kernels)


def back_to_last_kernels(node: Node) -> list[Node]:
    """The calls that come before, as far back as the last with a kernel on each path."""
    return upstream([node], until=lambda earlier: earlier.kernels)


def is_hidden(node: Node) -> bool:
    """Whether the node feeds another kernel, and is not itself an output."""
    end = finishing(node)[-1]
    return not end.is_output and any(later.kernels for later in up_to_next_kernels(end))


def hidden_layers(flow: Graph) -> list[keras.Layer]:
    """The layers with a kernel that are hidden wherever they are called."""
    weighted = [node for node in flow.nodes if node.kernels]
    final = {id(node.operation) for node in weighted if not is_hidden(node)}
    return distinct(node.operation for node in weighted if id(node.operation) not in final)


def skipping_part(flow: Graph) -> set[Node]:
    """The calls up to the last skip connection or gate. Empty in a plain stack of layers."""
    # Each call's ancestors, as one bit for each call. Where two inputs share one, paths rejoin.
    ancestors: dict[Node, int] = {}
    rejoins = []
    for index, node in enumerate([*flow.entries, *flow.nodes]):
        lines = [ancestors[source] for source in node.sources]
        seen = 0
        for line in lines:
            if seen & line and not (node.is_output and is_guessed(node)):
                rejoins.append(node)
            seen |= line
        ancestors[node] = seen | 1 << index
    found = {*rejoins, *upstream(rejoins)}
    # Columns that are split and joined again before any layer make no skip connection.
    return found if any(node.kernels for node in found) else set()
