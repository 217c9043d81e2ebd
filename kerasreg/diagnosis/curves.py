"""Learning curves, and which of a run's logged values make them."""

import dataclasses
import math
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np

PENALTY_FREE = ("train_data_loss", "val_data_loss", "val_calibrated_loss")
# Metrics that depend on how classes are ranked, not on how confident the model is. AUC comes
# first, because with a rare class accuracy barely moves.
_SCORES = ({"auc", "auroc"}, {"accuracy", "acc"}, {"map"})
# Metrics of regression and of object detection.
_OTHER_TASKS = {"mae", "mse", "rmse", "mape", "r2", "squared", "absolute", "map"}


@dataclasses.dataclass(frozen=True, eq=False)
class Curves:
    """Values at each validation. An unknown curve is None."""

    epochs: np.ndarray
    train: np.ndarray | None
    val: np.ndarray | None
    # Whether both losses were measured in inference mode, without penalties.
    like_for_like: bool = False
    calibrated: np.ndarray | None = None
    # Validation accuracy, AUC or mAP, and the same on the training data.
    ranking: np.ndarray | None = None
    ranking_name: str | None = None
    train_ranking: np.ndarray | None = None
    learning_rate: np.ndarray | None = None
    # Only where validation does not keep to the ends of epochs.
    steps: np.ndarray | None = None
    # False where no training loss was logged, and `train` is interpolated.
    train_logged: np.ndarray | None = None
    # Training loss as first logged, which may be before the first validation.
    first_train: float | None = None
    from_keras: bool = True
    # False where the metrics show that the loss is no cross-entropy.
    may_be_nats: bool = True

    def where(self, keep: np.ndarray) -> Curves:
        arrays: dict[str, Any] = {
            name: value[keep] for name, value in vars(self).items() if isinstance(value, np.ndarray)
        }
        return dataclasses.replace(self, **arrays)

    @property
    def unit(self) -> str:
        return "epoch" if self.steps is None else "step"

    @property
    def times(self) -> np.ndarray:
        """The steps, or the epochs counted from one, as text and pictures show them."""
        return self.epochs + 1 if self.steps is None else self.steps

    @property
    def gap(self) -> float | None:
        """Validation minus training loss at the end, where both are finite."""
        if self.train is None or self.val is None or not len(self.epochs):
            return None
        gap = float(self.val[-1]) - float(self.train[-1])
        return gap if math.isfinite(gap) else None

    def when(self, index: int) -> str:
        return f"{self.unit} {self.times[index]}"


def loss_keys(logs: Mapping[str, Any]) -> tuple[str, str]:
    """The training and validation keys that are best compared."""
    is_measured = "train_data_loss" in logs and "val_data_loss" in logs
    return ("train_data_loss", "val_data_loss") if is_measured else ("loss", "val_loss")


def score_key(keys: Iterable[str]) -> str | None:
    """The key of the validation AUC, accuracy or mAP, if there is one."""
    words = {key: set(key.lower().split("_")) for key in keys if key.startswith("val_")}
    for names in _SCORES:
        found = [key for key in words if words[key] & names and "loss" not in words[key]]
        if found:
            # Plain accuracy before top-5 accuracy.
            return min(found, key=lambda key: "top" in key)
    return None


def may_be_cross_entropy(keys: Iterable[str]) -> bool:
    return all(_OTHER_TASKS.isdisjoint(key.lower().split("_")) for key in keys)


def read_curves(
    logs: Mapping[str, Any], epochs: Sequence[int], with_penalties: bool = False
) -> Curves:
    """Curves from columns under Keras's names, with one value for each of `epochs`.

    `with_penalties` is for variational models, which trade data loss for their KL term by design.
    """
    columns = {key: np.asarray(values, dtype=float) for key, values in logs.items()}
    is_sound = np.isfinite(columns.get("val_loss", columns.get("loss", 0.0)))
    for key in PENALTY_FREE:
        # The callback may stop measuring in mid-run, which is no divergence.
        if key in columns and (with_penalties or (np.isnan(columns[key]) & is_sound).any()):
            del columns[key]
    train_key, val_key = loss_keys(columns)
    train, val = columns.get(train_key), columns.get(val_key)
    if val_key == "val_loss" and "val_data_loss" in columns and "penalty" in columns:
        # Only the validation loss was measured without penalties, so take them off the other.
        val, train = columns["val_data_loss"], None if train is None else train - columns["penalty"]
    score = score_key(columns)
    return Curves(
        epochs=np.asarray(epochs, dtype=int),
        train=train,
        val=val,
        like_for_like=train_key == "train_data_loss",
        calibrated=columns.get("val_calibrated_loss"),
        ranking=_as_share(columns[score]) if score else None,
        ranking_name=score,
        train_ranking=_as_share(columns.get(score.removeprefix("val_"))) if score else None,
        learning_rate=columns.get("learning_rate"),
        first_train=_first_logged(columns),
        may_be_nats=may_be_cross_entropy(columns),
    )


def _first_logged(columns: dict[str, np.ndarray]) -> float | None:
    """The mean over the first epoch's batches, which is nearer the start than any later measure."""
    losses = columns.get("loss", np.empty(0))[:1] - columns.get("penalty", np.zeros(1))[:1]
    return float(losses[0]) if len(losses) and np.isfinite(losses[0]) else None


def _as_share(score: np.ndarray | None) -> np.ndarray | None:
    """Some logs hold accuracy in per cent."""
    return score / 100 if score is not None and (score > 1.001).any() else score
