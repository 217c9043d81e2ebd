"""Random passes through a model, which share whatever no random layer affects."""

import math
from collections.abc import Callable
from typing import Any

import keras
from keras import layers as kl
from keras import ops

from kerasreg._core.graph import Graph, Node, lookup, replay
from kerasreg._core.scopes import all_variables, discarding_updates
from kerasreg._core.tensors import Tensor
from kerasreg.uncertainty.noise import Noise

# These treat each row on its own, and draw its noise independently of the other rows'.
_BY_ROW = (
    *(kl.Dense, kl.Activation, kl.ReLU, kl.LeakyReLU, kl.Flatten, kl.Add, kl.Conv1D, kl.Conv2D),
    *(kl.MaxPooling2D, kl.GlobalAveragePooling2D, kl.BatchNormalization, kl.LayerNormalization),
    *(kl.Dropout, kl.GaussianDropout, kl.GaussianNoise),
)
_ELEMENTS_AT_ONCE = 2**18


class Passes:
    """Without a `graph`, each pass runs the whole model."""

    def __init__(self, model: keras.Model, graph: Graph | None, noise: Noise) -> None:
        self._model, self._graph = model, graph
        self._copy = _CopyWithMask()
        if graph is not None:
            # Converts and orders the inputs just as the model would.
            self._entry = keras.Model(graph.inputs, keras.tree.flatten(graph.inputs))
            self._once, self._repeated = _split(graph, noise)
            self._can_stack = not noise.has_recipe and _goes_by_row(graph, self._repeated)

    def prepare(self, x: Any) -> tuple[Callable[[int], Any], int]:
        """Runs the fixed part on `x`. Returns `run(copies)`, and the most copies that it takes.

        `run` makes one pass over that many copies of the batch, stacked one after another.
        """
        graph = self._graph
        if graph is None:
            return lambda _: self._model(x, training=False), 1
        with discarding_updates(all_variables(self._model)):
            shared = replay(self._once, graph.bind(self._entry(x)))
            used = {id(t) for node in self._repeated for t in node.inputs} & shared.keys()
            masked = [key for key in used if self._copy.is_needed(shared[key])]

        def run(copies: int) -> Any:
            # Attention removes the mask from its query, and the next pass needs it.
            values = shared | {key: self._copy(shared[key]) for key in masked}
            if copies > 1:
                values |= {key: stacked(shared[key], copies) for key in used}
            return lookup(graph.outputs, replay(self._repeated, values))

        # Only PyTorch's loop runs in Python, where a pass costs more to start than to compute.
        if keras.backend.backend() != "torch" or masked or not self._can_stack:
            return run, 1
        elements = sum(math.prod(shared[key].shape) for key in used)
        return run, max(_ELEMENTS_AT_ONCE // max(elements, 1), 1)


def stacked(batch: Tensor, copies: int) -> Tensor:
    return batch if copies == 1 else ops.concatenate([batch] * copies)


def _goes_by_row(graph: Graph, repeated: list[Node]) -> bool:
    made = {id(tensor) for node in repeated for tensor in node.outputs}
    tensors = [tensor for node in repeated for tensor in node.inputs]
    return (
        made >= set(map(id, keras.tree.flatten(graph.outputs)))
        and all(tensor.shape[:1] == (None,) for tensor in tensors)
        and all(type(node.operation) in _BY_ROW for node in repeated)
        and not any(getattr(node.operation, "noise_shape", None) for node in repeated)
    )


def _split(graph: Graph, noise: Noise) -> tuple[list[Node], list[Node]]:
    """The calls that come before any noise, and the others."""
    noisy: set[int] = set()
    once, repeated = [], []
    for node in graph.nodes:
        if noise.is_in(node.operation) or noisy & set(map(id, node.inputs)):
            noisy.update(map(id, node.outputs))
            repeated.append(node)
        else:
            once.append(node)
    return once, repeated


class _CopyWithMask(keras.Layer):
    def __init__(self) -> None:
        super().__init__(dtype="float32", autocast=False)
        self.supports_masking = self.built = True
        self._saw_mask = False

    def call(self, x: Tensor, mask: Tensor = None) -> Tensor:
        self._saw_mask = mask is not None
        return ops.copy(x)

    def is_needed(self, x: Any) -> bool:
        """Whether `x` is a tensor that carries a mask."""
        if not ops.is_tensor(x):
            return False
        self(x)
        return self._saw_mask
