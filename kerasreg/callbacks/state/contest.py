"""The best weights so far by one measure, and how long that measure has stalled."""

import dataclasses
import math
from typing import Any

import keras
import numpy as np

from kerasreg.callbacks.state.averaging import Weights


@dataclasses.dataclass(frozen=True)
class Candidate:
    """Weights and their score. The score is NaN for starting weights that were never scored."""

    weights: Any = None
    epoch: int = 0
    score: float = math.nan
    averaged: bool = False
    # From the warm-up: stands in only until a later epoch competes.
    provisional: bool = False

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
    """`sign` is 1 where a lower score is better, and -1 where a higher one is."""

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
