"""Enters an epoch's weights in the two contests, and decides whether to stop."""

import dataclasses
import math
from collections.abc import Callable, Mapping
from typing import Any

from kerasreg.callbacks.monitor import read_monitor
from kerasreg.callbacks.record import Candidate, RunRecord
from kerasreg.diagnosis.curves import loss_keys

type Rule = Callable[..., bool]


@dataclasses.dataclass(frozen=True)
class Stopping:
    """The callback's arguments that decide which epochs count, and when to stop."""

    monitor: str
    mode: str
    min_delta: float
    patience: int | None
    baseline: float | None
    start_from_epoch: int
    criteria: list[Rule]
    # False where the last epoch's weights are all that remains, so training on could only harm.
    waits_for_score: bool

    def wait(self, record: RunRecord) -> int:
        """The epochs for which every contest that counts has stalled."""
        contests = record.contests if self.waits_for_score else [record.by_logs]
        return min(contest.wait for contest in contests)

    def may_run_out(self, record: RunRecord) -> bool:
        """Whether one more epoch without improvement would use up the patience."""
        return self.patience is not None and self.wait(record) + 1 >= self.patience

    def enter(
        self,
        record: RunRecord,
        logged: float,
        scored: list[Candidate],
        validated: Callable[[], Candidate],
    ) -> None:
        """Lets the last epoch compete. `validated` copies the weights that `logged` belongs to."""
        sign, is_warm_up = record.sign or 1, self._is_warm_up(record)
        if record.epochs[-1] < record.ramp_end and math.isfinite(logged):
            # Scores under different shares of a KL penalty do not compare, so the newest wins.
            for contest in record.contests:
                contest.best = dataclasses.replace(contest.best, score=math.nan)
        if record.by_logs.would_win(logged, is_warm_up, sign):
            candidate = dataclasses.replace(validated(), score=logged, provisional=is_warm_up)
            if not candidate.has_nan:
                record.by_logs.best = candidate
        for candidate in scored:
            record.by_score.consider(dataclasses.replace(candidate, provisional=is_warm_up), sign)

    def reason(
        self, record: RunRecord, logs: Mapping[str, Any], logged: float, scored: list[Candidate]
    ) -> str | None:
        """Counts the last epoch against the patience, and returns the reason to stop, if any."""
        epoch, sign = record.epochs[-1], record.sign or 1
        if self._is_warm_up(record):
            return None
        counted = [(record.by_logs, logged)]
        if scored and self.waits_for_score:
            finite = [candidate.score for candidate in scored if math.isfinite(candidate.score)]
            counted.append((record.by_score, min(finite, key=lambda s: sign * s, default=math.nan)))
        improved = [c.count(score, sign, self.min_delta, self.baseline) for c, score in counted]
        has_run_out = [
            self.patience is not None and epoch > 0 and not better and c.wait >= self.patience
            for (c, _), better in zip(counted, improved)
        ]
        if not record.keras_has_stopped:
            record.keras_has_stopped = has_run_out[0]
            if improved[0] or record.keras_best is None:
                record.keras_best = scored[0] if scored else Candidate(epoch=epoch)
        rule = self._first_met(record, logs)
        if rule is not None:
            return f"epoch {epoch + 1}, by {getattr(rule, '__name__', rule)}"
        if all(has_run_out):
            return f"epoch {epoch + 1}, patience ({self.patience}) ran out for {self.monitor}"
        return None

    def _is_warm_up(self, record: RunRecord) -> bool:
        return record.epochs[-1] < max(self.start_from_epoch, record.ramp_end)

    def _first_met(self, record: RunRecord, logs: Mapping[str, Any]) -> Rule | None:
        if not self.criteria or read_monitor("val_loss", logs, bool(record.losses)) is None:
            return None
        # Keras's losses are kept beside ours, because ours end if they fail a check.
        for key in {"loss", "val_loss", *loss_keys(logs)}:
            record.losses.setdefault(key, []).append(float(logs.get(key, math.nan)))
        train, val = (record.losses[key] for key in loss_keys(logs))
        return next((rule for rule in self.criteria if rule(train, val)), None)
