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
        self, epoch: int, logs: dict[str, Any], validation: Validation, average: bool
    ) -> list[Candidate]:
        """Adds our keys to `logs`. Returns the validated weights, then any averages, all scored."""
        evaluation = self._evaluation
        if evaluation is None or (evaluation.sources.fit_validates and validation.logs is None):
            return []
        if evaluation.has_given_up:
            return []
        with self.borrowed_model(validation.weights) as held:
            score = evaluation.measure(logs, validation.logs)
            is_swapped = validation.weights is not None and not _equal(validation.weights, held)
            live = Candidate(validation.weights or held, epoch, score, averaged=is_swapped)
            candidates = [dataclasses.replace(live, score=math.nan) if live.has_nan else live]
            method = evaluation.method
            if method and average and math.isfinite(candidates[0].score):
                candidates += evaluation.averaged_candidates(live, self._run.average)
            if method and is_swapped:
                candidates.append(self._rescored(Candidate(held, epoch)))
            if evaluation.method != method:
                candidates = [self._rescored(candidate) for candidate in candidates]
            self._follow_method()
        self._discard_stale_logs(logs)
        return candidates if self._run.method else []

    def enter(self, epoch: int) -> bool:
        """Lets the weights that the model holds compete, if they can be scored."""
        run, evaluation = self._run, self._evaluation
        if evaluation is None:
            return False
        with self.borrowed_model() as held:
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
            with self.borrowed_model():
                evaluation.start_early()
                # The last check may rule calibration out, and then other weights may be best.
                while self._follow_method():
                    self._model.set_weights(run.best.weights)
                    outcome = evaluation.finish(run.best.weights, run.sign or 1)
                    if evaluation.method == run.method:
                        return outcome
        return Outcome(run.best.weights, run.best.score)

    @contextlib.contextmanager
    def borrowed_model(self, weights: Weights | None = None) -> Iterator[Weights]:
        """Puts `weights` in the model for a while. Yields the weights that it held."""
        model = self._model
        held = model.get_weights()
        try:
            # On JAX, `SwapEMAWeights` can leave them sharing buffers with the optimizer.
            if weights is not None or uses_ema(model):
                model.set_weights(weights or held)
            with preserved_generators():
                yield held
        finally:
            model.set_weights(held)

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
        self._model.set_weights(candidate.weights)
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
