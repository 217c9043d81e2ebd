"""The base of the layers whose penalty is a prior, which more data outweighs.

The papers add a prior to the loss summed over all targets. Keras averages the loss over an
example's targets as well as over examples, so the prior must be divided by both counts.
"""

import math
from typing import Any, Self

import keras
from keras import losses

from kerasreg._core import checks
from kerasreg._core.keras_internals import losses_being_computed

# These read an output's last axis as one target.
_OVER_CLASSES = (
    losses.categorical_crossentropy,
    losses.sparse_categorical_crossentropy,
    losses.categorical_focal_crossentropy,
    losses.categorical_hinge,
    losses.kl_divergence,
    losses.cosine_similarity,
)
# These average over every value.
_OVER_VALUES = (
    losses.binary_crossentropy,
    losses.binary_focal_crossentropy,
    losses.mean_squared_error,
    losses.mean_absolute_error,
    losses.mean_absolute_percentage_error,
    losses.mean_squared_logarithmic_error,
    losses.huber,
    losses.log_cosh,
    losses.poisson,
    losses.hinge,
    losses.squared_hinge,
)


class PriorLayer(keras.Layer):
    """A layer with a prior. With `targets=None` it counts the targets in the compiled loss."""

    def __init__(self, *, train_size: int, targets: int | None, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.train_size = checks.integer("train_size", train_size)
        self.targets = checks.optional_integer("targets", targets)
        # Kept for code that reads the penalty outside `compute_loss`.
        self._last_count = 1

    def target_count(self) -> int:
        """The number of targets in the training set."""
        if self.targets is None and (parts := losses_being_computed()):
            self._last_count = _common_count(self, parts)
        return self.train_size * (self.targets or self._last_count)

    def get_config(self) -> dict[str, Any]:
        return {**super().get_config(), "train_size": self.train_size, "targets": self.targets}

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> Self:
        # A layer saved by 0.1.0 keeps the penalty that it was trained with.
        return super().from_config({"targets": 1, **config})


def _common_count(layer: keras.Layer, parts: list[tuple[Any, Any, Any]]) -> int:
    counts = {_count(layer, *part) for part in parts}
    if len(counts) > 1:
        raise _cannot_count(
            layer,
            f"the model's outputs hold different numbers of them, {sorted(counts)}",
            f"`targets={max(counts)}`, and give each output `loss_weights` of its number of "
            f"targets over {max(counts)}",
        )
    return counts.pop()


def _count(layer: keras.Layer, loss: Any, y: Any, y_pred: Any) -> int:
    shape = tuple(keras.tree.flatten(y_pred)[0].shape[1:])
    label_shape = tuple(getattr(keras.tree.flatten(y)[0], "shape", None) or ())[1:]
    has_class_numbers = len(label_shape) < len(shape) or label_shape[-1:] == (1,)
    if loss in _OVER_CLASSES or (loss not in _OVER_VALUES and has_class_numbers):
        shape = shape[:-1]
    if None in shape:
        raise _cannot_count(
            layer,
            "the length of the model's output is not fixed",
            "`targets=` the mean number of values or tokens that are predicted for an example",
        )
    count = int(math.prod(shape))
    if count > 1 and loss not in (*_OVER_CLASSES, *_OVER_VALUES):
        raise _cannot_count(
            layer,
            "the loss may either sum or average over them",
            f"`targets={count}` if it averages an example's {count} outputs, or `targets=1` if "
            "it sums them, as a cross-entropy over classes does",
        )
    return count


def _cannot_count(layer: keras.Layer, reason: str, remedy: str) -> ValueError:
    return ValueError(
        f"{type(layer).__name__} '{layer.name}' divides its penalty by the number of targets, "
        f"and {reason}. Pass {remedy}."
    )
