"""What `EarlyStopping` remembers of one `fit`: its logs, and the best weights so far."""

import dataclasses
import math
import uuid
from collections.abc import Mapping
from typing import Any

import keras
import numpy as np

from kerasreg.callbacks.weight_averages import RunningAverage
from kerasreg.callbacks.weights import Weights
from kerasreg.diagnosis.curves import Curves, loss_keys, read_curves


@dataclasses.dataclass(frozen=True)
class Candidate:
    """Weights and their score. The score is NaN for starting weights that were never scored."""

    weights: Any = None
    epoch: int = 0
    score: float = math.nan
    averaged: bool = False
    # From the warm-up: stands in only until a later epoch competes.
    provisional: bool = False
    # The temperature that `score` counts on, and the score without it.
    temperature: float = 1.0
    uncalibrated: float = math.nan

    @property
    def is_scored(self) -> bool:
        return not math.isnan(self.score)

    @property
    def has_nan(self) -> bool:
        arrays = map(np.asarray, keras.tree.flatten(self.weights))
        return any(np.isnan(w.max(initial=0)) for w in arrays if w.dtype.kind == "f")


@dataclasses.dataclass(frozen=True)
class Outcome:
    """The best weights as they are restored, and how they score."""

    weights: Weights
    score: float
    temperature: float = 1.0
    penalty: float = 0.0
    note: str | None = None


@dataclasses.dataclass
class Contest:
    """The best weights so far by one measure, and how long that measure has stalled.

    `sign` is 1 where a lower score is better, and -1 where a higher one is.
    """

    best: Candidate = dataclasses.field(default_factory=Candidate)
    wait: int = 0
    # The last score that improved by more than `min_delta`.
    reference: float = math.nan

    def would_win(self, score: float, provisional: bool, sign: int) -> bool:
        best = self.best
        if not math.isfinite(score):
            return False
        if not best.is_scored:
            return True
        if best.provisional != provisional:
            return best.provisional
        return sign * (score - best.score) < 0

    def consider(self, candidate: Candidate, sign: int) -> None:
        if self.would_win(candidate.score, candidate.provisional, sign):
            self.best = candidate

    def count(self, score: float, sign: int, min_delta: float, baseline: float | None) -> bool:
        """Counts one epoch as Keras does, and says whether it improved."""

        def beats(other: float) -> bool:
            return math.isnan(other) or sign * score + min_delta < sign * other

        self.wait += 1
        if not (math.isfinite(score) and beats(self.reference)):
            return False
        self.reference = score
        if baseline is None or beats(baseline):
            self.wait = 0
        return True


@dataclasses.dataclass
class RunRecord:
    """All that a resumed run needs, so all that the backup holds."""

    identity: str = dataclasses.field(default_factory=lambda: uuid.uuid4().hex)
    monitor: str = ""
    mode: str = ""
    epochs: list[int] = dataclasses.field(default_factory=list)
    logs: list[dict[str, float]] = dataclasses.field(default_factory=list)
    # Keras's own contest, on the logged value. Its winner is what we fall back on.
    by_logs: Contest = dataclasses.field(default_factory=Contest)
    # Ours, among averaged and calibrated weights too.
    by_score: Contest = dataclasses.field(default_factory=Contest)
    # How `by_score` was scored. None while only the logs count.
    method: str | None = None
    average: RunningAverage = dataclasses.field(default_factory=RunningAverage)
    # The curves that the criteria have seen, by key.
    losses: dict[str, list[float]] = dataclasses.field(default_factory=dict)
    # A checksum of each epoch's weights, kept only with a backup.
    checksums: list[int] = dataclasses.field(default_factory=list)
    # 1 where a lower monitor is better, -1 where a higher is; None until it is needed.
    sign: int | None = None
    has_logged_monitor: bool = False
    # What Keras's own callback would have done by now, with the same arguments.
    keras_best: Candidate | None = None
    keras_has_stopped: bool = False
    # The first epoch after a variational layer's KL penalty has ramped up.
    ramp_end: int = 0
    stop_reason: str | None = None
    notes: list[str] = dataclasses.field(default_factory=list)

    @property
    def contests(self) -> list[Contest]:
        return [self.by_logs, self.by_score] if self.method else [self.by_logs]

    @property
    def best(self) -> Candidate:
        return (self.by_score if self.method else self.by_logs).best

    def add(self, epoch: int, logs: Mapping[str, Any]) -> None:
        if self.epochs and self.epochs[-1] == epoch:  # Run again after an interruption.
            del self.epochs[-1], self.logs[-1]
        self.epochs.append(int(epoch))
        self.logs.append(numbers_in(logs))

    def curves(self) -> Curves:
        rows = list(zip(self.epochs, self.logs))
        validated = [(epoch, logs) for epoch, logs in rows if "val_loss" in logs] or rows
        keys = dict.fromkeys(key for _, logs in validated for key in logs)
        columns = {key: [logs.get(key, math.nan) for _, logs in validated] for key in keys}
        if not any(key in columns for key in loss_keys(columns)):
            return Curves(np.array(self.epochs, dtype=int), None, None)
        return read_curves(
            columns, [epoch for epoch, _ in validated], with_penalties=self.ramp_end > 0
        )


def numbers_in(logs: Mapping[str, Any]) -> dict[str, float]:
    return {k: float(v) for k, v in logs.items() if isinstance(v, int | float | np.number)}
