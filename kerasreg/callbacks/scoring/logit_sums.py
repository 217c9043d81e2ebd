"""One batch's cross-entropy at several temperatures, reduced as Keras reduces its loss."""

import math
from typing import Any

import keras
from keras import ops

from kerasreg._core.compiled_loss import CompiledLoss
from kerasreg._core.tensors import Tensor, widen


class _MaskReader(keras.Layer):
    def __init__(self) -> None:
        super().__init__(dtype="float32", autocast=False, name="mask_reader")
        self.supports_masking = True
        self.built = True

    def call(self, outputs: Tensor, mask: Tensor = None) -> Tensor:
        if mask is None:
            return ops.ones(ops.shape(outputs)[:-1], "float32")
        return ops.cast(mask, "float32")

    def compute_mask(self, inputs: Tensor, previous_mask: Tensor) -> None:
        return None


class LogitSums:
    """`one_at_a_time` spares memory where the logits are large."""

    def __init__(self, loss: CompiledLoss, one_at_a_time: bool) -> None:
        self._loss, self._one_at_a_time = loss, one_at_a_time
        self._read_mask = _MaskReader()

    def __call__(
        self, outputs: Tensor, logits: Tensor, labels: Tensor, weights: Any, inverses: Tensor
    ) -> dict[str, Tensor]:
        """`inverses` are inverse temperatures, of which the first is 1.

        Returns `sums`, a row of the loss and two derivatives for each; `saturated`, the part of
        the loss that Keras may clip away; and `errors`, the number of examples predicted wrongly.
        """
        loss, counted = self._loss, self._read_mask(outputs)
        logits = ops.reshape(widen(logits), ops.shape(outputs))
        if loss.kind == "sparse":
            labels = ops.cast(ops.reshape(labels, ops.shape(counted)), "int32")
            if loss.ignore_class is not None:
                counted *= ops.cast(ops.not_equal(labels, loss.ignore_class), "float32")
            labels = ops.where(counted > 0, labels, 0)
        else:
            labels = ops.cast(ops.reshape(labels, ops.shape(logits)), logits.dtype)
        shares = ops.cast(self._shares(counted, weights), logits.dtype)
        if loss.kind == "binary":
            # Each label is a two-class problem whose other logit is zero.
            shares = shares[..., None] / ops.cast(ops.shape(logits)[-1], logits.dtype)
            logits = ops.stack([ops.zeros_like(logits), logits], axis=-1)
            labels = ops.stack([1 - labels, labels], axis=-1)

        logits = logits - ops.max(logits, axis=-1, keepdims=True)
        # The targets' total, their weighted logit, and the logit of the likeliest target.
        if loss.kind == "sparse":
            mass, matched = 1.0, ops.take_along_axis(logits, labels[..., None], axis=-1)[..., 0]
            likeliest = matched
        else:
            mass, matched = ops.sum(labels, axis=-1), ops.sum(labels * logits, axis=-1)
            top = ops.argmax(labels, axis=-1)[..., None]
            likeliest = ops.take_along_axis(logits, top, axis=-1)[..., 0]
        if loss.label_smoothing:
            smoothing = loss.label_smoothing
            mass = (1 - smoothing) * mass + smoothing
            matched = (1 - smoothing) * matched + smoothing * ops.mean(logits, axis=-1)

        def sums_at(inverses: Tensor) -> Tensor:
            inverses = ops.reshape(inverses, (-1, *[1] * len(matched.shape)))
            terms = ops.exp(inverses[..., None] * logits)
            total = ops.sum(terms, axis=-1)
            terms = terms * logits
            mean = ops.sum(terms, axis=-1) / total
            variance = ops.sum(terms * logits, axis=-1) / total - mean * mean
            rows = (
                mass * ops.log(total) - inverses * matched,
                mass * mean - matched,
                mass * variance,
            )
            places = tuple(range(1, len(total.shape)))
            return ops.stack([ops.sum(row * shares, axis=places) for row in rows], axis=-1)

        inverses = ops.cast(inverses, logits.dtype)
        sums = _in_turn(sums_at, inverses) if self._one_at_a_time else sums_at(inverses)
        is_wrong = ops.logical_and(likeliest < 0, shares > 0)
        is_wrong = ops.any(ops.reshape(is_wrong, (ops.shape(is_wrong)[0], -1)), axis=1)
        return {
            "sums": sums,
            "saturated": ops.sum(self._saturated(outputs, logits, labels, matched) * shares),
            "errors": ops.sum(ops.cast(is_wrong, "float32")),
        }

    def _shares(self, counted: Tensor, weights: Any) -> Tensor:
        """What each prediction's loss is multiplied by in the batch's loss."""
        shares = counted
        if weights is not None:
            rank = len(counted.shape)
            weights = ops.cast(weights, "float32")
            if len(weights.shape) > rank:
                weights = ops.squeeze(weights, axis=-1)
            shares = counted * weights[(..., *[None] * (rank - len(weights.shape)))]
        if self._loss.reduction == "sum":
            return shares
        by_weight = self._loss.reduction == "mean_with_sample_weight"
        return ops.divide_no_nan(shares, ops.sum(shares if by_weight else counted))

    def _saturated(
        self, outputs: Tensor, logits: Tensor, labels: Tensor, matched: Tensor
    ) -> Tensor:
        """How far each loss passes the point where probabilities are rounded or clipped."""
        if self._loss.from_logits:
            return ops.zeros_like(matched)
        is_half = "16" in keras.backend.standardize_dtype(outputs.dtype)
        limit = min(4.0 if is_half else 12.0, -math.log(keras.config.epsilon() * logits.shape[-1]))
        if self._loss.kind == "sparse" and not self._loss.label_smoothing:
            return ops.relu(-matched - limit)
        excess = ops.relu(-logits - limit)
        smoothed = self._loss.label_smoothing * ops.mean(excess, axis=-1)
        if self._loss.kind == "sparse":
            return smoothed + ops.take_along_axis(excess, labels[..., None], axis=-1)[..., 0]
        return smoothed + ops.sum(labels * excess, axis=-1)


def _in_turn(sums_at: Any, inverses: Tensor) -> Tensor:
    """A loop, because branches of a graph may run at once and each hold a copy of the logits."""
    count = inverses.shape[0]

    def add_row(index: Tensor, rows: Tensor) -> Tensor:
        # Reading `rows` makes each turn wait for the one before.
        inverse = ops.where(ops.isnan(rows[0, 0]), rows[0, 0], ops.take(inverses, index))
        is_this_row = ops.equal(ops.arange(count), index)[:, None]
        return ops.where(is_this_row, sums_at(inverse), rows)

    return ops.fori_loop(0, count, add_row, ops.zeros((count, 3), inverses.dtype))
