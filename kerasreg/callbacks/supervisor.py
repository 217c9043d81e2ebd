"""Does the callback's work during one `fit`: scores each epoch, keeps the best, and saves it."""

import contextlib
import dataclasses
import math
import warnings
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import keras

from kerasreg._core.isolation import generators_in, rewound
from kerasreg._core.keras_internals import running_fit_arguments
from kerasreg._core.scopes import preserved_generators
from kerasreg.callbacks.calibration import is_classifier
from kerasreg.callbacks.evaluation import Evaluation
from kerasreg.callbacks.fallbacks import Fallbacks, Feature, brief
from kerasreg.callbacks.monitor import sign_of
from kerasreg.callbacks.persistence import Checkpoint, Recovery, StepState
from kerasreg.callbacks.record import Candidate, Outcome, RunRecord, numbers_in
from kerasreg.callbacks.sources import Given, TrainingData, find_sources
from kerasreg.callbacks.stopping import Stopping
from kerasreg.callbacks.weight_averages import Averager, uses_ema
from kerasreg.callbacks.weights import Weights, copy_weights, put_weights
from kerasreg.layers._parts.kinds import ramping_layers

_FEATURES = {"average_weights": Feature.AVERAGING, "calibrate": Feature.CALIBRATION}


class Supervisor:
    """The callback's work during one `fit`. It leaves the model and the generators as they were.

    Args:
        model: The model that is being trained.
        record: The record to write to, unless `begin` finds one to resume.
        options: The callback's config.
        given: The callback's arguments that concern data.
        scored_monitor: The monitored key, or None where its value is not the one that Keras logs.
    """

    def __init__(
        self,
        model: Any,
        record: RunRecord,
        options: Mapping[str, Any],
        given: Given,
        scored_monitor: str | None,
    ) -> None:
        self.model, self.record, self._options = model, record, options
        fit = running_fit_arguments(model)
        self._callbacks = fit["callbacks"] if fit else None
        self.checkpoint = Checkpoint(options["checkpoint"], self._callbacks)
        self._recovery: Recovery | None = None
        if options["backup_dir"]:
            self._recovery = Recovery(model, options["backup_dir"], self._callbacks)
        streams = [fit.get("x"), fit["validation_data"]] if fit else []
        self._stream_generators = generators_in([*streams, given.validation, given.train])
        self.training_data = TrainingData.of(fit)
        self.fallbacks = Fallbacks(
            wanted={Feature.GAP, *(f for name, f in _FEATURES.items() if options[name])},
            required={f for name, f in _FEATURES.items() if options[name] is True},
        )
        self.evaluation = self._new_evaluation(given, fit, scored_monitor)
        self._averager: Averager | None = None
        if self.evaluation is not None and options["average_weights"]:
            sources = self.evaluation.sources
            self._averager = Averager(model, sources.train, sources.validation)
        self._ramping = ramping_layers(model) if isinstance(model, keras.Model) else []
        self._step_state = StepState()
        # What Keras's validation of this epoch found, and on which weights if not the last.
        self._validated_logs: Mapping[str, Any] | None = None
        self._validated_weights: Weights | None = None
        self.has_begun = False
        # Whether a resumed run had decided to stop before it crashed.
        self.was_stopped = False

    # The start of `fit`

    def _new_evaluation(
        self, given: Given, fit: Mapping[str, Any] | None, monitor: str | None
    ) -> Evaluation | None:
        """An evaluation of whatever data can be scored, or None if none can."""
        model, options, fallbacks = self.model, self._options, self.fallbacks
        if not isinstance(model, keras.Model):
            return None
        if not is_classifier(model):
            fallbacks.wanted.discard(Feature.CALIBRATION)
        with self._undisturbed():
            sources = find_sources(model, given, fit)
        if sources.validation is None:
            reason = sources.no_validation or "`validation_data=False` keeps to the logs"
            for name in (*_FEATURES, "include_initial"):
                if options[name] is True:
                    raise ValueError(
                        f"EarlyStopping needs `validation_data` for `{name}=True`, but {reason}."
                    )
            fallbacks.skip(reason, *(_FEATURES.values() if sources.train else Feature))
            if sources.train is None:
                return None
        elif sources.train is None:
            fallbacks.skip(sources.no_train, Feature.GAP)
        calibrate = bool(options["calibrate"])
        return Evaluation(model, sources, fallbacks, monitor, calibrate, given.batch_size)

    def begin(self, owner: Any, epoch: int, interrupted: RunRecord | None) -> None:
        """Starts or resumes the run. It waits for the first epoch, when any backup is loaded."""
        self.has_begun = True
        saved = None
        if self._recovery:
            saved = self._recovery.begin(owner, epoch)
        if saved is None and interrupted and epoch > 0 and epoch - 1 in interrupted.epochs[-2:]:
            saved = interrupted if self._has_our_aim(interrupted) else None
        if saved is None:
            self._start(epoch)
        else:
            self._resume(saved, epoch)
        if self._recovery:
            self._recovery.adopt(self.record)
        if self.evaluation is not None and Feature.CALIBRATION in self.fallbacks.required:
            if not self.model.built:
                self.evaluation.prepare_early()
            with self.holding(None):
                self.evaluation.try_calibration()

    def _start(self, epoch: int) -> None:
        record = self.record
        record.monitor, record.mode = self._options["monitor"], self._options["mode"]
        if epoch > 0:
            note = f"The run began at epoch {epoch + 1} with no saved state of the earlier epochs."
            record.notes.append(note)
            if self._options["backup_dir"]:
                warnings.warn(f"EarlyStopping: {note}", stacklevel=2)
        if getattr(self.model, "built", False) and record.best.weights is None:
            # Unscored, the starting weights still beat a run that is NaN from its first epoch.
            start = Candidate(self._copy_weights(), epoch - 1)
            record.by_logs.best = dataclasses.replace(start, score=record.by_logs.best.score)
        if self._options["include_initial"]:
            monitor = self._options["monitor"]
            if not self._enter_held_weights(epoch - 1):
                raise ValueError(f"`include_initial` cannot score '{monitor}' before training.")
            record.sign = sign_of(monitor, self._options["mode"], self.model)
            record.by_score.reference = record.by_score.best.score

    def _has_our_aim(self, record: RunRecord) -> bool:
        """Whether a record's scores are of our monitor, and are better in the same direction."""
        monitor, mode = self._options["monitor"], self._options["mode"]
        if monitor != record.monitor:
            return False
        return mode == record.mode or record.sign in (None, sign_of(monitor, mode, self.model))

    def _resume(self, saved: RunRecord, epoch: int) -> None:
        monitor, mode = self._options["monitor"], self._options["mode"]
        if not self._has_our_aim(saved):
            raise ValueError(
                f"EarlyStopping is resuming a run with monitor='{saved.monitor}' and "
                f"mode='{saved.mode}', whose best score means nothing under monitor='{monitor}' "
                f"and mode='{mode}'. Go back to those, or give it another `backup_dir` to "
                "choose afresh from here."
            )
        self.record, self.was_stopped = saved, saved.stop_reason is not None
        if self.evaluation is None:
            saved.method = None
        if epoch > saved.epochs[-1] + 1 and not saved.stop_reason:
            # The newest state was lost, but not that epoch's weights.
            self._enter_held_weights(epoch - 1)

    def _enter_held_weights(self, epoch: int) -> bool:
        """Lets the weights that the model holds compete. False if they cannot be scored."""
        record, evaluation = self.record, self.evaluation
        if evaluation is None:
            return False
        if not self.model.built:
            evaluation.prepare_early()
        held = self._copy_weights()
        with self.holding(held, held):
            evaluation.prepare_early()
            if evaluation.method is None:
                return False
            logged, scored = evaluation.logged_score(), evaluation.scored(Candidate(held, epoch))
            self._follow_method()
        record.by_logs.consider(dataclasses.replace(scored, score=logged), record.sign or 1)
        record.by_score.consider(scored, record.sign or 1)
        return True

    # One epoch, in the order of its calls

    def begin_epoch(self) -> None:
        self._validated_logs = self._validated_weights = None
        self._step_state = StepState(self.model)

    def begin_validation(self) -> None:
        # `SwapEMAWeights` validates other weights than those the epoch ends with.
        if self._options["monitor"].startswith("val_") and uses_ema(self.model):
            self._validated_weights = self._copy_weights()

    def end_validation(self, logs: Mapping[str, Any]) -> None:
        self._validated_logs = dict(logs)

    def end_epoch(
        self,
        epoch: int,
        logs: dict[str, Any],
        stopping: Stopping,
        read_monitor: Callable[[Any], float | None],
        is_last: bool,
    ) -> None:
        """Scores the epoch, adds our keys to `logs`, and sets the record's `stop_reason`."""
        record = self.record
        if any(layer.is_ramping for layer in self._ramping):
            record.ramp_end = epoch + 1
        scored = self._candidates(epoch, logs, is_last or stopping.may_run_out(record))
        record.add(epoch, logs)
        logged = read_monitor(logs)
        if logged is not None:
            record.sign = record.sign or sign_of(stopping.monitor, stopping.mode, self.model)
            record.has_logged_monitor = True
            stopping.enter(record, float(logged), scored, lambda: self._validated(epoch, scored))
            record.stop_reason = stopping.reason(record, logs, float(logged), scored)
        self._validated_logs = self._validated_weights = None

    def save(self) -> None:
        if self.checkpoint.is_behind(self.record.best):
            self.write_checkpoint(self.outcome())
        if self._recovery:
            self._recovery.save(self.record, self._copy_weights())

    def _candidates(self, epoch: int, logs: dict[str, Any], may_be_last: bool) -> list[Candidate]:
        """The weights that Keras validated, then their averages, all scored. Adds to `logs`."""
        evaluation, validated = self.evaluation, self._validated_logs
        if evaluation is None or evaluation.has_given_up:
            return []
        if validated is not None:
            # As they stand now, because a callback before ours may have changed them.
            validated = {key: logs.get(f"val_{key}", value) for key, value in validated.items()}
        elif evaluation.sources.fit_validates:
            return []
        held = self._copy_weights()
        weights = self._validated_weights or held
        is_swapped = any(a is not b and (a != b).any() for a, b in zip(weights, held))
        # On JAX, `SwapEMAWeights` can leave the model sharing buffers with the optimizer.
        loan = self.holding(weights, held) if uses_ema(self.model) else contextlib.nullcontext()
        with self._undisturbed(), loan:
            live = Candidate(weights, epoch, averaged=is_swapped)
            live = evaluation.measure(live, logs, validated)
            try:
                candidates = self._with_rivals(live, held if is_swapped else None, may_be_last)
            except Exception as error:
                candidates = []
                evaluation.give_up(error)
                self._follow_method()
        self._discard_stale_logs(logs, evaluation.stale_keys)
        return candidates if self.record.method else []

    def _with_rivals(
        self, live: Candidate, last: Weights | None, may_be_last: bool
    ) -> list[Candidate]:
        """The validated weights, their averages, and the epoch's `last` if those are others."""
        assert self.evaluation is not None
        method = self.evaluation.method
        if live.has_nan or not math.isfinite(live.score):
            candidates = [dataclasses.replace(live, score=math.nan)]
        else:
            candidates = [live, *self._averages(live, may_be_last)]
            candidates += [self._rescored(Candidate(last, live.epoch))] if last else []
        if self.evaluation.method != method:
            candidates = [self._rescored(c) if c.is_scored else c for c in candidates]
        self._follow_method()
        return candidates

    def _averages(self, live: Candidate, may_be_last: bool) -> list[Candidate]:
        averager, evaluation, average = self._averager, self.evaluation, self.record.average
        if averager is None or evaluation is None or live.epoch < self.record.ramp_end:
            return []
        averager.update(average, live.weights)
        if not (may_be_last or averager.is_due(average)):
            return []
        with self.holding(None, live.weights):
            candidates = [
                evaluation.scored(Candidate(weights, live.epoch, averaged=True))
                for weights in averager.install_each(live.weights, average, evaluation.rows)
            ]
        for candidate in candidates:
            average.note_score((self.record.sign or 1) * candidate.score)
        return candidates

    def _validated(self, epoch: int, scored: list[Candidate]) -> Candidate:
        """The weights that the epoch's logged value belongs to."""
        if scored:
            return scored[0]
        return Candidate(self._validated_weights or self._copy_weights(), epoch)

    def _follow_method(self) -> bool:
        """Scores the leaders again if the way of scoring has changed. False if none is left."""
        record, evaluation = self.record, self.evaluation
        assert evaluation is not None
        while record.method != evaluation.method:
            # The record changes only once all are scored, so that a failure loses nothing.
            method, sign = evaluation.method, record.sign or 1
            leaders = record.by_logs.best, record.by_score.best, record.keras_best or Candidate()
            by_logs, by_score, by_keras = (self._rescored(c) if c.is_scored else c for c in leaders)
            record.method, record.keras_best = method, record.keras_best and by_keras
            record.by_score.best = dataclasses.replace(by_logs, score=math.nan)
            for leader in (by_logs, by_score, by_keras):
                record.by_score.consider(leader, sign)
            record.by_score.reference = record.by_score.best.score
        return record.method is not None

    def _rescored(self, candidate: Candidate) -> Candidate:
        if self.evaluation is None or self.evaluation.method is None:
            return candidate
        with self.holding(candidate.weights):
            return self.evaluation.scored(candidate)

    def _discard_stale_logs(self, logs: dict[str, Any], stale: set[str]) -> None:
        """Removes keys from the history too, where a short list would break a data frame."""
        history = getattr(getattr(self.model, "history", None), "history", {})
        for key in stale & {*history, *logs}:
            for entries in (history, logs, *self.record.logs):
                entries.pop(key, None)

    # The end of `fit`

    def outcome(self) -> Outcome:
        """The best weights as they would be restored. It does not fail with the data."""
        record, evaluation = self.record, self.evaluation
        if evaluation is None or not record.method or not record.best.is_scored:
            return Outcome(record.best.weights, record.best.score)
        with self.holding(None):
            try:
                return self._checked_outcome(evaluation)
            except Exception as error:
                return self._unchecked_outcome(evaluation, error)

    def _checked_outcome(self, evaluation: Evaluation) -> Outcome:
        record = self.record
        evaluation.prepare_early()
        # The last check may rule calibration out, and then other weights may be best.
        while self._follow_method():
            best, theirs = record.best, record.keras_best or Candidate()
            put_weights(self.model, best.weights)
            outcome = evaluation.finish(best.weights, record.sign or 1)
            if evaluation.method != record.method:
                continue
            is_worse = (record.sign or 1) * (outcome.score - theirs.uncalibrated) > 0
            if not (is_worse and best.temperature != 1 and best.weights is not theirs.weights):
                return outcome
            # The temperature gained less than was estimated, and Keras's choice is the better.
            record.by_score.best = theirs
        return Outcome(record.best.weights, record.best.score)

    def _unchecked_outcome(self, evaluation: Evaluation, error: Exception) -> Outcome:
        """The best weights, at the temperature that was found when they were scored."""
        best = self.record.best
        note = f"The restored model could not be scored again ({brief(error)})."
        if evaluation.head is None or best.temperature == 1:
            score = best.score if best.temperature == 1 else best.uncalibrated
            return Outcome(best.weights, score, note=note)
        put_weights(self.model, best.weights)
        evaluation.head.fold(best.temperature)
        return Outcome(self._copy_weights(), best.score, best.temperature, note=note)

    def write_checkpoint(self, outcome: Outcome) -> None:
        if self.checkpoint.is_behind(self.record.best):
            with self.holding(outcome.weights):
                self.checkpoint.write(self.model, self.record.best)

    def logs_of_keras_choice(self) -> tuple[int, dict[str, float]] | None:
        """The epoch that Keras's own callback would have restored, and what was logged for it."""
        record, best = self.record, self.record.keras_best
        return None if best is None else (best.epoch, record.logs[record.epochs.index(best.epoch)])

    def logs_of(self, outcome: Outcome) -> dict[str, float]:
        """The `val_` loss and metrics that Keras would log for the weights that we restore."""
        record, evaluation = self.record, self.evaluation
        is_raw = not record.best.averaged and outcome.temperature == 1
        if is_raw and record.best.epoch in record.epochs:
            logs = record.logs[record.epochs.index(record.best.epoch)]
            return {key: value for key, value in logs.items() if key.startswith("val_")}
        if evaluation is None or evaluation.sources.validation is None:
            return {}
        with self.holding(outcome.weights):
            return numbers_in({f"val_{k}": v for k, v in evaluation.keras_logs().items()})

    def repair_model(self) -> None:
        self._step_state.repair(self.model)

    def close(self) -> None:
        """Lets go of all weights but the best, and removes the backup."""
        record = self.record
        record.average.weights = []
        record.keras_best = record.keras_best and Candidate(epoch=record.keras_best.epoch)
        if record.method:
            record.by_logs.best = dataclasses.replace(record.by_logs.best, weights=None)
        if self._recovery:
            self._recovery.finish()

    @contextlib.contextmanager
    def holding(self, weights: Weights | None, held: Weights | None = None) -> Iterator[None]:
        """Puts `weights` in the model for a while, and then those that it `held` before."""
        held = held or self._copy_weights()
        try:
            if weights is not None:
                put_weights(self.model, weights)
            with self._undisturbed():
                yield
        finally:
            put_weights(self.model, held)

    def _copy_weights(self) -> Weights:
        return copy_weights(self.model, self.record.average.weights or self.record.best.weights)

    @contextlib.contextmanager
    def _undisturbed(self) -> Iterator[None]:
        """Rewinds every random generator that reading or scoring data may draw from."""
        with preserved_generators(), rewound(self._stream_generators):
            yield
