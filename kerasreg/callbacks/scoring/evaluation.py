"""The data-driven half of `EarlyStopping`: scores each epoch and proposes its best weights."""

import dataclasses
import math
from collections.abc import Mapping
from typing import Any

import keras

from kerasreg._core.batches import example_width
from kerasreg.callbacks.monitor import as_number
from kerasreg.callbacks.scoring import log_entries
from kerasreg.callbacks.scoring.averages import Averages
from kerasreg.callbacks.scoring.given_data import check_given
from kerasreg.callbacks.scoring.judge import Judge
from kerasreg.callbacks.scoring.keras_scorer import KerasScorer
from kerasreg.callbacks.scoring.score import Score, is_close, rounding_of
from kerasreg.callbacks.scoring.skips import Skips
from kerasreg.callbacks.scoring.sources import Sources, brief
from kerasreg.callbacks.state.averaging import RunningAverage, Weights
from kerasreg.callbacks.state.contest import Candidate, Outcome
from kerasreg.layers._parts.kinds import ramping_layers

LOSS_MONITORS = ("val_loss", "val_data_loss", log_entries.CALIBRATED_KEY)
# An average moves slowly. With more numbers than this in the validation inputs or in the weights,
# it is scored only every few epochs.
_COSTLY_NUMBERS = 2**17
_COSTLY_PERIOD = 3
_INTERPOLATION_ERROR = 2e-3


@dataclasses.dataclass(frozen=True)
class Settings:
    # None where the monitored value does not come from Keras's logs as they are.
    monitor: str | None
    average: bool
    calibrate: bool
    most_rows: int | None


class Evaluation:
    """Every method works on the weights that the model holds, and may leave others in it."""

    def __init__(
        self, model: keras.Model, sources: Sources, settings: Settings, skips: Skips
    ) -> None:
        self._model, self.sources, self._settings, self._skips = model, sources, settings, skips
        self._averages = Averages(model, sources.train)
        self._judge: Judge | None = None
        # The monitored value's name in `evaluate`'s logs, if it is among them.
        self._key: str | None = None
        self._logs_gap = sources.train is not None
        # A variational model's validation loss is meaningless without its KL term.
        self._with_penalty = False
        self._is_costly = False
        self._added_keys: set[str] = set()
        self.constant_loss: float | None = None
        if sources.train is not None and sources.train_is_given:
            check_given(model, KerasScorer(model, sources.train, is_raw=True))
        self._keras_scorer: KerasScorer | None = None
        if sources.validation is not None:
            self._keras_scorer = KerasScorer(model, sources.validation, sources.validation_is_given)
        if sources.validation_is_given:
            self.start_early()

    @property
    def method(self) -> str | None:
        """How candidates are scored, or None if only the logs can choose among them."""
        return self._judge.method if self._judge and self._key else None

    @property
    def has_given_up(self) -> bool:
        return self._judge is not None and self._judge.method is None

    @property
    def stale_keys(self) -> set[str]:
        """The keys that we logged, and that Keras has not borne out."""
        stale = set(log_entries.KEYS) if self.has_given_up else set()
        if self._judge is not None and self._judge.head is None:
            stale.add(log_entries.CALIBRATED_KEY)
        if not self._logs_gap:
            stale |= {"train_data_loss", "gap"}
        return stale & self._added_keys

    @property
    def disagreement(self) -> str | None:
        return self._judge.disagreement if self._judge else None

    def measure(self, logs: dict[str, Any], validated: Mapping[str, Any] | None) -> float:
        """Adds what is missing to `logs`, and returns the score. `validated` is what Keras got."""
        judge = self._judge or self._prepare(validated or {})
        score = judge.checked_score(validated) if self.sources.validation else None
        found = log_entries.validation_entries(score) if score else {}
        if self._logs_gap and not self.has_given_up and "val_loss" in {**logs, **found}:
            found = self._gap_entries(judge, {**logs, **found}) | found
        added = {key: value for key, value in found.items() if key not in logs}
        logs.update(added)
        self._added_keys |= added.keys() & log_entries.KEYS
        self._skips.insisted.clear()
        return self._monitored(score) if score and self._key else math.nan

    def update_average(self, live: Weights, average: RunningAverage, is_last_chance: bool) -> bool:
        """Adds `live` to the average, and says whether the averages are to be scored now."""
        if not self._settings.average:
            return False
        # A frozen kernel need not be blended, but moving statistics must be.
        blended = [
            keras.backend.is_float_dtype(w.dtype) and (w.trainable or len(w.shape) < 2)
            for w in self._model.weights
        ]
        average.update(live, blended)
        return is_last_chance or not self._is_costly or average.count % _COSTLY_PERIOD == 0

    def averaged_candidates(self, live: Candidate, average: RunningAverage) -> list[Candidate]:
        """Scores the running average, and the optimizer's own."""
        assert self._judge is not None
        return [
            Candidate(weights, live.epoch, self.score(), averaged=True)
            for weights in self._averages.install_each(live.weights, average, self._judge.rows)
        ]

    def start_early(self) -> None:
        """Gets ready to score before Keras has validated anything."""
        if self._judge is None and self._keras_scorer is not None:
            self._prepare(check_given(self._model, self._keras_scorer))

    def score(self) -> float:
        assert self._judge is not None
        return self._monitored(self._judge.score())

    def logged_score(self) -> float:
        """The monitored value as Keras would log it."""
        assert self._judge is not None and self._key is not None
        return as_number(f"val_{self._key}", self._judge.score().logs[self._key])

    def finish(self, weights: Weights, sign: int) -> Outcome:
        """Folds in the temperature, unless the monitored value is worse with it."""
        judge = self._judge
        assert judge is not None
        plain = judge.score()
        outcome = Outcome(weights, self._final(plain), penalty=plain.penalty)
        if judge.head is None or plain.calibration is None or plain.calibrated == plain.loss:
            return outcome
        temperature = plain.calibration.temperature
        judge.head.fold(temperature)
        folded = judge.score()
        # The promise was interpolated, and Keras's clipping can only lower the loss.
        promised, tolerance = plain.calibrated, rounding_of(self._model) + _INTERPOLATION_ERROR
        if folded.loss > promised and not is_close(folded.loss, promised, tolerance):
            if judge.head:
                judge.drop_calibration()
        elif sign * (self._final(folded) - outcome.score) <= 0:
            weights = self._model.get_weights()
            return Outcome(weights, self._final(folded), temperature, folded.penalty)
        else:
            reason = (
                f"a temperature of {temperature:.3g} would take {self._settings.monitor} from "
                f"{outcome.score:.4g} to {self._final(folded):.4g}"
            )
            outcome = dataclasses.replace(outcome, note=f"No calibration: {reason}.")
        return outcome

    def _prepare(self, keras_logs: Mapping[str, Any]) -> Judge:
        """Waits for `keras_logs`, by when Keras has built the model and its metrics."""
        model, sources, monitor = self._model, self.sources, self._settings.monitor or ""
        key = "loss" if monitor in LOSS_MONITORS else monitor.removeprefix("val_")
        if sources.validation is not None:
            if monitor.startswith("val_") and key in keras_logs:
                self._key = key
            else:
                reason = "the monitored value cannot be scored on validation data"
                self._skips.skip(reason, "averaging", "calibration")
        needs_metrics = len(keras_logs) > 1 and not sources.fit_validates
        self._judge = Judge(
            model,
            sources,
            self._skips,
            self._keras_scorer,
            checked=["loss", *([key] if self._key else [])],
            with_metrics=needs_metrics or self._key not in (None, "loss"),
            calibrate=self._settings.calibrate and self._key is not None,
            most_rows=self._settings.most_rows,
        )
        self._with_penalty = bool(ramping_layers(model))
        if sources.validation is not None:
            inputs = sources.validation.size * example_width(sources.validation.first.x)
            weights = sum(math.prod(w.shape) for w in model.weights)
            self._is_costly = max(inputs, weights) > _COSTLY_NUMBERS
        if sources.validation is not None and not self._with_penalty:
            shapes = self._judge.output_shapes
            self.constant_loss = log_entries.constant_loss(model, sources.validation, shapes)
        return self._judge

    def _gap_entries(self, judge: Judge, logs: Mapping[str, Any]) -> dict[str, float]:
        try:
            return log_entries.gap_entries(self._model, self.sources, judge.train_score(), logs)
        except Exception as error:
            self._logs_gap = False
            self._skips.skip(f"the training data could not be scored ({brief(error)})", "true gap")
            return {}

    def _monitored(self, score: Score) -> float:
        """What the weights would score once calibrated. A metric is taken as it stands."""
        return self._final(score) + (score.calibrated - score.loss if self._key == "loss" else 0)

    def _final(self, score: Score) -> float:
        if self._key != "loss":
            return as_number(f"val_{self._key}", score.logs[str(self._key)])
        return score.loss + (score.penalty if self._with_penalty else 0.0)
