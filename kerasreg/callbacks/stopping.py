"""Enters an epoch in the contests, and decides whether to stop."""

import dataclasses
import math
from collections.abc import Callable, Mapping
from typing import Any

from kerasreg.callbacks.arguments import Rule
from kerasreg.callbacks.monitor import read_monitor
from kerasreg.callbacks.state.contest import Candidate
from kerasreg.callbacks.state.run import Run
from kerasreg.diagnosis.curves import loss_keys


@dataclasses.dataclass(frozen=True)
class Stopping:
    monitor: str
    min_delta: float
    patience: int | None
    baseline: float | None
    start_from_epoch: int
    criteria: list[Rule]
    # False where the last epoch's weights are all that remains, so training on could only harm.
    waits_for_score: bool

    def judge(
        self,
        run: Run,
        logs: Mapping[str, Any],
        logged: float,
        validated: Callable[[], Candidate],
        scored: list[Candidate],
    ) -> str | None:
        """The reason to stop, if any. `validated` gives the weights that scored `logged`."""
        epoch, sign = run.epochs[-1], run.sign or 1
        is_warm_up = epoch < max(self.start_from_epoch, run.ramp_end)
        if epoch < run.ramp_end and math.isfinite(logged):
            # Scores under different shares of a KL penalty do not compare, so the newest wins.
            for contest in run.contests:
                contest.best = dataclasses.replace(contest.best, score=math.nan)

        if run.by_logs.would_win(logged, is_warm_up, sign):
            candidate = dataclasses.replace(validated(), score=logged, provisional=is_warm_up)
            if not candidate.has_nan:
                run.by_logs.best = candidate
        for candidate in scored:
            run.by_score.consider(dataclasses.replace(candidate, provisional=is_warm_up), sign)
        if is_warm_up:
            return None

        counted = [(run.by_logs, logged)]
        if scored and self.waits_for_score:
            finite = [candidate.score for candidate in scored if math.isfinite(candidate.score)]
            counted.append((run.by_score, min(finite, key=lambda s: sign * s, default=math.nan)))
        improved = [c.count(score, sign, self.min_delta, self.baseline) for c, score in counted]
        rule = self._first_met(run, logs)
        if rule is not None:
            return f"epoch {epoch + 1}, by {getattr(rule, '__name__', rule)}"
        if self.patience is None or epoch == 0 or any(improved):
            return None
        if all(contest.wait >= self.patience for contest, _ in counted):
            return f"epoch {epoch + 1}, patience ({self.patience}) ran out for {self.monitor}"
        return None

    def _first_met(self, run: Run, logs: Mapping[str, Any]) -> Rule | None:
        if not self.criteria or read_monitor("val_loss", logs, bool(run.losses)) is None:
            return None
        # Both pairs, because the measured one ends if Keras stops bearing it out.
        for key in {"loss", "val_loss", *loss_keys(logs)}:
            run.losses.setdefault(key, []).append(float(logs.get(key, math.nan)))
        train, val = (run.losses[key] for key in loss_keys(logs))
        return next((rule for rule in self.criteria if rule(train, val)), None)
