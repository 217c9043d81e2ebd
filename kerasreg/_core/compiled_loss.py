"""What can be known of a model's compiled loss, in NumPy terms."""

import dataclasses
from typing import Any

import keras
import numpy as np

from kerasreg._core.anatomy import is_stock, leaves

_KINDS = {
    keras.losses.SparseCategoricalCrossentropy: "sparse",
    keras.losses.sparse_categorical_crossentropy: "sparse",
    keras.losses.CategoricalCrossentropy: "categorical",
    keras.losses.categorical_crossentropy: "categorical",
    keras.losses.BinaryCrossentropy: "binary",
    keras.losses.binary_crossentropy: "binary",
    keras.losses.MeanSquaredError: "squared",
    keras.losses.mean_squared_error: "squared",
    keras.losses.MeanAbsoluteError: "absolute",
    keras.losses.mean_absolute_error: "absolute",
}
_MEANS = ("sum_over_batch_size", "mean", "mean_with_sample_weight")


@dataclasses.dataclass(frozen=True)
class CompiledLoss:
    kind: str
    from_logits: bool = False
    label_smoothing: float = 0.0
    ignore_class: int | None = None
    reduction: str = "mean"

    @classmethod
    def of(cls, model: keras.Model) -> "CompiledLoss | None":
        """None unless the model's loss is the plain mean of one standard loss."""
        losses = leaves(getattr(model, "loss", None))
        is_custom = not is_stock(type(model).compute_loss)
        if len(losses) != 1 or losses[0] is None or is_custom:
            return None
        loss = keras.losses.get(losses[0])
        is_object = isinstance(loss, keras.losses.Loss)
        kind = _KINDS.get(type(loss) if is_object else loss)
        if kind is None or model.get_compile_config().get("loss_weights") is not None:
            return None
        config = loss.get_config() if is_object else {}
        if config.get("reduction", "mean") not in _MEANS or config.get("axis", -1) != -1:
            return None
        return cls(
            kind, **{f.name: config[f.name] for f in dataclasses.fields(cls) if f.name in config}
        )

    @property
    def is_cross_entropy(self) -> bool:
        return self.kind in ("sparse", "categorical", "binary")

    def activate(self, logits: Any) -> Any:
        """What a model with this loss must output, given its logits."""
        if self.from_logits:
            return logits
        return keras.ops.sigmoid(logits) if self.kind == "binary" else keras.ops.softmax(logits)

    def check_labels(self, name: str, labels: np.ndarray, classes: int) -> None:
        """JAX would silently score a label that is out of range as zero."""
        if self.kind != "sparse":
            return
        labels = labels[labels != self.ignore_class]
        if labels.size and not 0 <= labels.min() <= labels.max() < classes:
            raise ValueError(
                f"`{name}` has labels from {labels.min()} to {labels.max()}, "
                f"but the model predicts classes 0 to {classes - 1}."
            )

    def rows(
        self, logits: np.ndarray, labels: np.ndarray, mask: np.ndarray, sample_weight: Any = None
    ) -> tuple[np.ndarray, np.ndarray, np.ndarray, float]:
        """One batch as rows of logits, targets and weights, and its share of the loss's divisor."""
        places, classes = logits.shape[:-1], logits.shape[-1]
        counted = mask.reshape(-1).astype("float64")
        logits = logits.reshape(-1, classes)
        targets: np.ndarray
        if self.kind == "sparse":
            targets = labels.reshape(-1).astype("int64")
            counted *= targets != self.ignore_class
            targets = np.where(counted > 0, targets, 0)
        else:
            targets = labels.reshape(-1, classes).astype("float64")
            share = 0.5 if self.kind == "binary" else 1 / classes
            targets = targets * (1 - self.label_smoothing) + self.label_smoothing * share
        weights = counted
        if sample_weight is not None:
            shape = (*sample_weight.shape, *[1] * len(places))[: len(places)]
            weights = counted * np.broadcast_to(sample_weight.reshape(shape), places).reshape(-1)
        divisor = float((weights if self.reduction == "mean_with_sample_weight" else counted).sum())
        if self.kind == "binary":
            # Each label is a two-class problem whose other logit is zero.
            logits = np.stack([np.zeros(logits.size), logits.reshape(-1)], axis=1)
            targets = np.stack([1 - targets.reshape(-1), targets.reshape(-1)], axis=1)
            weights = np.repeat(weights / classes, classes)
        return logits, targets, weights, divisor

    def of_constant(self, labels: np.ndarray) -> float:
        """The loss of the best prediction that ignores the inputs."""
        labels = labels.reshape(len(labels), -1).astype("float64")
        if self.kind == "squared":
            return float(labels.var(axis=0).mean())
        if self.kind == "absolute":
            return float(np.abs(labels - np.median(labels, axis=0)).mean())
        if self.kind == "sparse":
            counts = np.unique(labels[labels != self.ignore_class], return_counts=True)[1]
            shares = counts / counts.sum()
        else:
            shares = labels.mean(axis=0)
            if self.kind == "binary":
                shares = np.concatenate([shares, 1 - shares])
            share = 0.5 if self.kind == "binary" else 1 / len(shares)
            shares = shares * (1 - self.label_smoothing) + self.label_smoothing * share
        entropy = -float(shares[shares > 0] @ np.log(shares[shares > 0]))
        return entropy / labels.shape[1] if self.kind == "binary" else entropy
