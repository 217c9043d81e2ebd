"""Reads a model's outputs as class probabilities, where they are."""

import collections
import dataclasses
from collections.abc import Mapping
from typing import Any

import keras
import numpy as np

from kerasreg._core.anatomy import walk
from kerasreg._core.compiled_loss import CompiledLoss, output_losses
from kerasreg._core.graph import Graph
from kerasreg._core.tensors import Tensor


@dataclasses.dataclass(frozen=True)
class Reading:
    """How to read one output as probabilities.

    Unless it is `binary`, it is tried as a distribution over its last axis, and `fits` decides.
    """

    binary: bool = False
    loss: CompiledLoss | None = None

    def probabilities(self, output: Tensor) -> Tensor:
        if self.loss is None or not self.loss.from_logits:
            return output
        return dataclasses.replace(self.loss, from_logits=False).activate(output)

    def entropy(self, xp: Any, probability: Tensor) -> Tensor:
        """Each example's entropy in nats, computed with `xp`: `numpy` or `keras.ops`."""
        sides = [probability, 1 - probability] if self.binary else [probability]
        terms = sum(-p * xp.log(xp.maximum(p, 1e-30)) for p in sides)
        return xp.sum(terms, axis=-1) if len(probability.shape) > 1 else terms

    def fits(self, probability: np.ndarray) -> bool:
        """Whether these are probabilities. Rows that hold NaN have no say."""
        if self.binary:
            return True
        if probability.ndim < 2 or probability.shape[-1] < 2:
            return False
        rows = probability[~np.isnan(probability).any(axis=-1)]
        if not len(rows):
            return self.loss is None or self.loss.is_cross_entropy
        return bool(rows.min() >= -1e-6 and np.allclose(rows.sum(axis=-1), 1, atol=1e-2))


def readings(model: keras.Model, graph: Graph | None) -> Mapping[int, Reading]:
    """How to read each output, by its place in the flattened outputs."""
    found: dict[int, Reading] = collections.defaultdict(Reading)
    outputs = keras.tree.flatten(graph.outputs) if graph else []
    for node in graph.nodes if graph else []:
        inside = walk(node.operation) if isinstance(node.operation, keras.Layer) else []
        ends_in_sigmoid = getattr(inside[-1] if inside else None, "activation", None)
        for index, output in enumerate(outputs):
            if ends_in_sigmoid is keras.activations.sigmoid and output is node.outputs[0]:
                found[index] = Reading(binary=True)
    losses = [CompiledLoss.of(model)]
    if graph and len(outputs) > 1:
        losses = list(map(CompiledLoss.of_object, output_losses(model, graph.outputs)))
    for index, loss in enumerate(losses):
        if loss is not None:
            found[index] = Reading(binary=loss.kind == "binary", loss=loss)
    return found
