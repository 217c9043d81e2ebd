"""Regularizers that the package puts on weights itself, and that are never saved."""

import dataclasses
from collections.abc import Callable
from typing import Any

import keras

from kerasreg._core.tensors import Tensor


@dataclasses.dataclass(eq=False)
class TrainingPenalty(keras.regularizers.Regularizer):
    """A `recipe`'s regularizer in training, and otherwise the weight's own. Either may be None."""

    in_training: Any
    own: Any
    is_training: Callable[[], bool]

    def __call__(self, x: Tensor) -> Tensor:
        regularizer = self.in_training if self.is_training() else self.own
        return keras.ops.zeros(()) if regularizer is None else regularizer(x)


def own_regularizer(regularizer: Any) -> Any:
    """The weight's regularizer outside any `recipe`."""
    while isinstance(regularizer, TrainingPenalty):
        regularizer = regularizer.own
    return regularizer


class LayerPenalty(keras.regularizers.Regularizer):
    """Hangs a layer's penalty on one of its weights.

    Unlike `add_loss`, it then counts once however often the layer is called, and not at all
    while the layer is frozen. The layer rebuilds it, so it is never serialised.
    """

    def __init__(self, penalty: Callable[[], Tensor]) -> None:
        self.penalty = penalty

    def __call__(self, x: Tensor) -> Tensor:
        return self.penalty()


@dataclasses.dataclass
class MeanOverMembers(keras.regularizers.Regularizer):
    """A penalty on the members' own weights in an ensemble, averaged as their losses are."""

    regularizer: Any
    members: int

    def __call__(self, weight: Tensor) -> Tensor:
        return self.regularizer(weight) / self.members
