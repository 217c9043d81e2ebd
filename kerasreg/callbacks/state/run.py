"""All that `EarlyStopping` remembers of one call to `fit`."""

import dataclasses
import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from kerasreg.callbacks.state.averaging import RunningAverage, Weights
from kerasreg.callbacks.state.stopping import Progress
from kerasreg.diagnosis.curves import Curves, loss_keys, read_curves


@dataclasses.dataclass
class Candidate:
    """Weights and their score. The score is NaN for starting weights that were never scored."""

    weights: Weights
    epoch: int
    score: float = math.nan
    averaged: bool = False
    # From the warm-up: stands in only until a later epoch competes.
    provisional: bool = False

    @property
    def has_nan(self) -> bool:
        return any(np.isnan(w.max(initial=0)) for w in self.weights if w.dtype.kind == "f")


@dataclasses.dataclass
class Run:
    epochs: list[int] = dataclasses.field(default_factory=list)
    logs: list[dict[str, float]] = dataclasses.field(default_factory=list)
    progress: Progress = dataclasses.field(default_factory=Progress)
    best: Candidate | None = None
    average: RunningAverage = dataclasses.field(default_factory=RunningAverage)
    # 1 where a lower monitor is better, -1 where a higher is; None until it has been logged.
    sign: int | None = None
    ramp_end: int = 0
    stop_reason: str | None = None
    notes: list[str] = dataclasses.field(default_factory=list)

    def record(self, epoch: int, logs: Mapping[str, Any]) -> None:
        if self.epochs and self.epochs[-1] == epoch:  # Run again after an interruption.
            del self.epochs[-1], self.logs[-1]
        self.epochs.append(int(epoch))
        self.logs.append({key: float(value) for key, value in logs.items() if _is_number(value)})

    def is_new_best(self, score: float, provisional: bool) -> bool:
        best = self.best
        if not math.isfinite(score):
            return False
        if best is None or math.isnan(best.score):
            return True
        if best.provisional != provisional:
            return best.provisional
        return (self.sign or 1) * (score - best.score) < 0

    def consider(self, candidates: list[Candidate], provisional: bool) -> float:
        """Keeps an epoch's best candidate if it is the best so far, and returns its score."""
        finite = [candidate for candidate in candidates if math.isfinite(candidate.score)]
        if not finite:
            return math.nan
        winner = min(finite, key=lambda candidate: (self.sign or 1) * candidate.score)
        if self.is_new_best(winner.score, provisional):
            self.best = dataclasses.replace(winner, provisional=provisional)
        return winner.score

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


def _is_number(value: Any) -> bool:
    return isinstance(value, int | float | np.number)
