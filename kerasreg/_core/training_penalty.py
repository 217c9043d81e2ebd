"""A penalty that holds only in training."""

import dataclasses
from collections.abc import Callable
from typing import Any

import keras

from kerasreg._core.tensors import Tensor


@dataclasses.dataclass(eq=False)
class TrainingPenalty(keras.regularizers.Regularizer):
    """Stands in for a variable's `own` regularizer during a `recipe`. Either may be None."""

    in_training: Any
    own: Any
    is_training: Callable[[], bool]

    def __call__(self, x: Tensor) -> Tensor:
        regularizer = self.in_training if self.is_training() else self.own
        return keras.ops.zeros(()) if regularizer is None else regularizer(x)
