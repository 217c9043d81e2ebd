"""Learning curves, read from the logs of a run."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from kerasreg._core import checks

_PENALTY_FREE = ("train_data_loss", "val_data_loss", "val_calibrated_loss")
# Metrics that depend on how classes are ranked, not on how confident the model is.
_RANKING_METRICS = ("accuracy", "acc", "auc")


@dataclasses.dataclass(frozen=True, eq=False)
class Curves:
    """Losses at the epochs that were validated. An unknown curve is None."""

    epochs: np.ndarray
    train: np.ndarray | None
    val: np.ndarray | None
    like_for_like: bool = False
    calibrated: np.ndarray | None = None
    ranking: np.ndarray | None = None
    ranking_name: str | None = None

    def where(self, keep: np.ndarray) -> "Curves":
        arrays: dict[str, Any] = {
            name: value[keep] for name, value in vars(self).items() if isinstance(value, np.ndarray)
        }
        return dataclasses.replace(self, **arrays)


def loss_keys(logs: Mapping[str, Any]) -> tuple[str, str]:
    """The training and validation keys that are best compared."""
    is_measured = "train_data_loss" in logs and "val_data_loss" in logs
    return ("train_data_loss", "val_data_loss") if is_measured else ("loss", "val_loss")


def read_curves(
    logs: Mapping[str, Any],
    epochs: Sequence[int] | None = None,
    validation_freq: int | None = None,
    with_penalties: bool = False,
) -> Curves:
    """Curves from a dict of lists or a data frame, in which validation may skip epochs.

    `with_penalties` is for variational models, which trade data loss for their KL term by design.
    """
    if with_penalties:
        logs = {key: logs[key] for key in logs if key not in _PENALTY_FREE}
    train_key, val_key = loss_keys(logs)
    train, val = _column(logs, train_key), _column(logs, val_key)
    penalty = _column(logs, "penalty")
    if val_key == "val_loss" and "val_data_loss" in logs and penalty is not None:
        # Only the validation loss was measured without penalties, so take them off the other.
        val, train = _column(logs, "val_data_loss"), None if train is None else train - penalty
    if train is None and val is None:
        raise ValueError(f"The history has neither 'loss' nor 'val_loss'. Keys: {list(logs)}")
    length = max(len(curve) for curve in (train, val) if curve is not None)
    numbers = _column(logs, "epoch") if epochs is None else np.asarray(epochs)
    # A log that several runs were appended to restarts its count.
    if numbers is None or len(numbers) != length or not np.all(np.diff(numbers) > 0):
        numbers = np.arange(length)
    numbers = numbers.astype(int)

    trains_well = train is not None and bool(np.isfinite(train).all())
    if val is not None and trains_well and np.isnan(val).all():
        val = None  # CSVLogger writes a column of blanks when there is no validation.
    rows = np.arange(length)
    if val is not None:
        rows = _validated_rows(val, numbers, trains_well, validation_freq)

    def aligned(curve: np.ndarray | None) -> np.ndarray | None:
        if curve is not None and len(curve) == length:
            return curve[rows]
        return curve if curve is not None and len(curve) == len(rows) else None

    ranking_names = (
        key
        for key in logs
        if str(key).startswith("val_") and any(word in _RANKING_METRICS for word in _words(key))
    )
    ranking_name = next(ranking_names, None)
    return Curves(
        epochs=numbers[rows],
        train=aligned(train),
        val=aligned(val),
        like_for_like=train_key == "train_data_loss",
        calibrated=aligned(_column(logs, "val_calibrated_loss")),
        ranking=aligned(_column(logs, ranking_name)),
        ranking_name=ranking_name,
    )


def _words(key: str) -> list[str]:
    return key.lower().split("_")


def _column(logs: Mapping[str, Any], key: str | None) -> np.ndarray | None:
    if key is None or key not in logs:
        return None
    try:
        return np.asarray(logs[key], dtype=float).reshape(len(logs[key]))
    except (TypeError, ValueError) as error:
        raise ValueError(f"'{key}' must hold one number per epoch: {error}") from error


def _validated_rows(
    val: np.ndarray, epochs: np.ndarray, trains_well: bool, validation_freq: int | None
) -> np.ndarray:
    if len(val) == len(epochs):
        present = np.flatnonzero(~np.isnan(val))
        has_gaps = len(present) > 0 and present[-1] >= len(present)
        # Blanks between validations are skipped epochs. A run that breaks down stays NaN.
        return present if has_gaps and trains_well else np.arange(len(val))
    periods = range(2, len(epochs) + 1) if validation_freq is None else [validation_freq]
    fitting = [p for p in periods if np.count_nonzero((epochs + 1) % p == 0) == len(val)]
    # Of several, only one that validates the last epoch is a safe guess.
    if len(fitting) > 1:
        fitting = [p for p in fitting if (epochs[-1] + 1) % p == 0]
    if len(fitting) != 1:
        expected = f"the period that gives {len(val)} validations in {len(epochs)} epochs"
        raise checks.invalid("validation_freq", expected, validation_freq)
    return np.flatnonzero((epochs + 1) % fitting[0] == 0)
