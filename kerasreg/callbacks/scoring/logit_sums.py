"""One batch's cross-entropy at several temperatures, reduced as Keras reduces its loss."""

import math
from typing import Any

import keras
from keras import ops

from kerasreg._core.compiled_loss import CompiledLoss
from kerasreg._core.tensors import Tensor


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
    """`one_at_a_time` goes through a batch example by example, to spare memory."""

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
        logits = ops.reshape(logits, ops.shape(outputs))
        if loss.kind == "sparse":
            labels = ops.cast(ops.reshape(labels, ops.shape(counted)), "int32")
            if loss.ignore_class is not None:
                counted *= ops.cast(ops.not_equal(labels, loss.ignore_class), "float32")
            labels = ops.where(counted > 0, labels, 0)
        else:
            labels = ops.reshape(labels, ops.shape(logits))
        batch = logits, labels, self._shares(counted, weights)
        is_half = "16" in keras.backend.standardize_dtype(outputs.dtype)
        if not self._one_at_a_time:
            return self._sums(*batch, inverses, is_half)

        def add_example(index: Tensor, totals: dict[str, Tensor]) -> dict[str, Tensor]:
            # ReadOptions the totals makes each turn wait, where TensorFlow would run ten at once.
            index = ops.where(totals["errors"] < 0, 0, index)
            example = (ops.take(part, ops.reshape(index, (1,)), axis=0) for part in batch)
            sums = self._sums(*example, inverses, is_half)  # type: ignore[call-arg]
            return {key: totals[key] + ops.reshape(sums[key], shapes[key]) for key in totals}

        shapes = {"sums": (inverses.shape[0], 3), "saturated": (), "errors": ()}
        zeros = {key: ops.zeros(shape, "float32") for key, shape in shapes.items()}
        return ops.fori_loop(0, ops.shape(logits)[0], add_example, zeros)

    def _sums(
        self, logits: Tensor, labels: Tensor, shares: Tensor, inverses: Tensor, is_half: bool
    ) -> dict[str, Tensor]:
        loss, logits = self._loss, ops.cast(logits, "float32")
        if loss.kind != "sparse":
            labels = ops.cast(labels, "float32")
        if loss.kind == "binary":
            # Each label is a two-class problem whose other logit is zero.
            shares = shares[..., None] / ops.cast(ops.shape(logits)[-1], "float32")
            logits = ops.stack([ops.zeros_like(logits), logits], axis=-1)
            labels = ops.stack([1 - labels, labels], axis=-1)

        def targeted(values: Tensor) -> Tensor:
            """The sum over classes of the values times their targets."""
            smoothing = loss.label_smoothing
            if loss.kind == "sparse":
                total = ops.take_along_axis(values, labels[..., None], axis=-1)[..., 0]
            else:
                total = ops.sum(labels * values, axis=-1)
            if not smoothing:
                return total
            return (1 - smoothing) * total + smoothing * ops.mean(values, axis=-1)

        logits = logits - ops.max(logits, axis=-1, keepdims=True)
        matched = targeted(logits)
        mass = 1.0 if loss.kind == "sparse" else targeted(ops.ones_like(logits))
        inverses = ops.reshape(inverses, (-1, *[1] * len(matched.shape)))
        terms = ops.exp(inverses[..., None] * logits)
        total = ops.sum(terms, axis=-1)
        terms = terms * logits
        mean = ops.sum(terms, axis=-1) / total
        variance = ops.sum(terms * logits, axis=-1) / total - mean * mean
        rows = mass * ops.log(total) - inverses * matched, mass * mean - matched, mass * variance
        places = tuple(range(1, len(total.shape)))

        likeliest = labels if loss.kind == "sparse" else ops.argmax(labels, axis=-1)
        is_wrong = ops.take_along_axis(logits, likeliest[..., None], axis=-1)[..., 0] < 0
        is_wrong = ops.reshape(ops.logical_and(is_wrong, shares > 0), (ops.shape(logits)[0], -1))
        # Beyond this loss, probabilities are rounded or clipped.
        limit = min(4.0 if is_half else 12.0, -math.log(keras.config.epsilon() * logits.shape[-1]))
        saturated = 0.0 if loss.from_logits else targeted(ops.relu(-logits - limit))
        return {
            "sums": ops.stack([ops.sum(row * shares, axis=places) for row in rows], axis=-1),
            "saturated": ops.sum(saturated * shares),
            "errors": ops.sum(ops.cast(ops.any(is_wrong, axis=1), "float32")),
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
