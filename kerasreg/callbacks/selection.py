"""Chooses the weights to restore: by our scores while Keras bears them out, else by the logs."""

import contextlib
import dataclasses
import math
from collections.abc import Iterator, Mapping
from typing import Any

import keras

from kerasreg._core.scopes import preserved_generators
from kerasreg.callbacks.scoring.averages import uses_ema
from kerasreg.callbacks.scoring.evaluation import Evaluation
from kerasreg.callbacks.state.averaging import Weights
from kerasreg.callbacks.state.contest import Candidate, Outcome
from kerasreg.callbacks.state.run import Run


@dataclasses.dataclass
class Validation:
    """What Keras's validation of this epoch found, and on which weights if not the epoch's last."""

    logs: Mapping[str, Any] | None = None
    weights: Weights | None = None


class Selection:
    """Leaves the model and every generator as it found them, so training is unchanged."""

    def __init__(self, model: keras.Model, run: Run, evaluation: Evaluation | None) -> None:
        self._model, self._run, self._evaluation = model, run, evaluation

    def propose(
        self, epoch: int, logs: dict[str, Any], validation: Validation, is_last_chance: bool
    ) -> list[Candidate]:
        """Adds our keys to `logs`. Returns the validated weights, then any others, all scored."""
        evaluation = self._evaluation
        if evaluation is None or evaluation.has_given_up:
            return []
        if evaluation.sources.fit_validates and validation.logs is None:
            return []
        held = self._model.get_weights()
        is_swapped = validation.weights is not None and not _equal(validation.weights, held)
        weights = validation.weights or held
        # On JAX, `SwapEMAWeights` can leave the model sharing buffers with the optimizer.
        loan = self.holding(weights, held) if uses_ema(self._model) else contextlib.nullcontext()
        with preserved_generators(), loan:
            live = Candidate(weights, epoch, evaluation.measure(logs, validation.logs), is_swapped)
            method = evaluation.method
            if live.has_nan or not math.isfinite(live.score):
                candidates = [dataclasses.replace(live, score=math.nan)]
            else:
                candidates = [live, *self._averages(live, is_last_chance)]
                candidates += [self._rescored(Candidate(held, epoch))] if is_swapped else []
            if evaluation.method != method:
                candidates = [self._rescored(c) if c.is_scored else c for c in candidates]
            self._follow_method()
        self._discard_stale_logs(logs)
        return candidates if self._run.method else []

    def enter(self, epoch: int) -> bool:
        """Lets the weights that the model holds compete, if they can be scored."""
        run, evaluation = self._run, self._evaluation
        if evaluation is None:
            return False
        if not self._model.built:
            evaluation.start_early()
        held = self._model.get_weights()
        with self.holding(held, held):
            evaluation.start_early()
            if evaluation.method is None:
                return False
            logged, score = evaluation.logged_score(), evaluation.score()
            self._follow_method()
        run.by_logs.consider(Candidate(held, epoch, logged), run.sign or 1)
        run.by_score.consider(Candidate(held, epoch, score), run.sign or 1)
        return True

    def outcome(self) -> Outcome:
        """The best weights as they would be restored."""
        run, evaluation = self._run, self._evaluation
        if evaluation is not None and run.method and run.best.is_scored:
            with self.holding(run.best.weights):
                evaluation.start_early()
                # The last check may rule calibration out, and then other weights may be best.
                while self._follow_method():
                    self._model.set_weights(run.best.weights)
                    outcome = evaluation.finish(run.best.weights, run.sign or 1)
                    if evaluation.method == run.method:
                        return outcome
        return Outcome(run.best.weights, run.best.score)

    @contextlib.contextmanager
    def holding(self, weights: Weights | None, held: Weights | None = None) -> Iterator[None]:
        """Puts `weights` in the model for a while, and then those that it `held` before."""
        held = held or self._model.get_weights()
        try:
            if weights is not None:
                self._model.set_weights(weights)
            with preserved_generators():
                yield
        finally:
            self._model.set_weights(held)

    def _averages(self, live: Candidate, is_last_chance: bool) -> list[Candidate]:
        run, evaluation = self._run, self._evaluation
        if evaluation is None or live.epoch < run.ramp_end:
            return []
        if not evaluation.update_average(live.weights, run.average, is_last_chance):
            return []
        with self.holding(None, live.weights):
            return evaluation.averaged_candidates(live, run.average)

    def _follow_method(self) -> bool:
        """Scores the leaders again if the way of scoring has changed. False if none is left."""
        run, evaluation = self._run, self._evaluation
        assert evaluation is not None
        while run.method != evaluation.method:
            run.method = evaluation.method
            leaders = [run.by_logs.best, run.by_score.best]
            run.by_score.best = dataclasses.replace(run.by_logs.best, score=math.nan)
            for leader in leaders:
                if leader.is_scored:
                    run.by_score.consider(self._rescored(leader), run.sign or 1)
            run.by_score.reference = run.by_score.best.score
        return run.method is not None

    def _rescored(self, candidate: Candidate) -> Candidate:
        if self._evaluation is None or self._evaluation.method is None:
            return candidate
        with self.holding(candidate.weights):
            return dataclasses.replace(candidate, score=self._evaluation.score())

    def _discard_stale_logs(self, logs: dict[str, Any]) -> None:
        """From the history too, where a list that is cut short would break a data frame."""
        assert self._evaluation is not None
        history = getattr(getattr(self._model, "history", None), "history", {})
        stale = [key for key in self._evaluation.stale_keys if key in {**history, **logs}]
        self._run.forget(stale)
        for key in stale:
            history.pop(key, None)
            logs.pop(key, None)


def _equal(first: Weights, second: Weights) -> bool:
    return all((a == b).all() for a, b in zip(first, second))
