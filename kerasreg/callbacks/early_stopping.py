"""The callback as Keras and its users see it. A `Supervisor` does the work of each `fit`."""

import contextlib
import copy
import dataclasses
import math
import numbers
import os
import warnings
from collections.abc import Iterator, Sequence
from typing import Any, Self

import keras

from kerasreg import criteria
from kerasreg._core import checks
from kerasreg._core.data import rereadable
from kerasreg._core.scopes import preserved_state
from kerasreg.callbacks.fallbacks import Fallbacks, brief
from kerasreg.callbacks.monitor import LOSS_MONITORS, missing_monitor, read_monitor
from kerasreg.callbacks.persistence import checkpoint_path, local_path, lost_variables
from kerasreg.callbacks.record import Outcome, RunRecord
from kerasreg.callbacks.sources import Given
from kerasreg.callbacks.stopping import Rule, Stopping
from kerasreg.callbacks.summary import FitSummary, diagnose_run, summarize_fit
from kerasreg.callbacks.supervisor import Supervisor
from kerasreg.callbacks.weights import put_weights
from kerasreg.diagnosis.report import Diagnosis

# The criteria know nothing of Keras, so they are registered here.
for _name in criteria.__all__:
    keras.saving.register_keras_serializable("kerasreg")(getattr(criteria, _name))

_OPTIONS = (
    *("monitor", "min_delta", "patience", "verbose", "mode", "baseline", "restore_best_weights"),
    *("start_from_epoch", "average_weights", "calibrate", "include_initial", "checkpoint"),
    *("backup_dir", "validation_steps", "batch_size", "target_loss", "report"),
)
_DATA = ("validation_data", "train_data")


@keras.saving.register_keras_serializable("kerasreg")
class EarlyStopping(keras.callbacks.EarlyStopping):
    """Stops training, restores the best weights and diagnoses the run.

    It replaces `keras.callbacks.EarlyStopping`. On `fit`'s validation data it also scores a running
    average of the weights, selects on the loss after temperature scaling (Berta et al. 2025) and
    folds the temperature into the output layer. Each score is checked against the one that Keras
    logged, and the report names any step that was skipped.

    ```python
    stop = kerasreg.callbacks.EarlyStopping(checkpoint="best.keras")
    model.fit(x, y, validation_split=0.2, epochs=200, verbose=0, callbacks=[stop])
    ```

    Args:
        monitor: The logged value to watch.
        min_delta: The least change that resets patience. It has no say in which weights are best.
        patience: Validated epochs without improvement before stopping. `None` never runs out.
        verbose: 1 also prints each new best epoch.
        mode: `"min"`, `"max"`, or `"auto"` to tell from the metric.
        baseline: Patience is reset only by values better than this.
        restore_best_weights: Whether to call `restore()` when `fit` ends.
        start_from_epoch: Earlier epochs do not count, unless the run ends before it.
        criterion: One or several rules from `kerasreg.criteria`, or functions
            `rule(train_loss, val_loss)`. Any of them can stop the run.
        validation_data: The data to score, as `evaluate` takes it. By default `fit`'s own. `False`
            scores nothing, and chooses the weights from the logs alone.
        train_data: The training data, by default `fit`'s own. A fixed sample of it is scored to log
            the true `gap`, and to recompute BatchNormalization statistics for averaged weights.
        average_weights: `"auto"` averages where it can. `True` raises an error where it cannot, and
            `False` never averages.
        calibrate: `"auto"` folds in a temperature where it can. `True` raises an error where it
            cannot, and `False` never does.
        include_initial: Whether the starting weights compete, as epoch -1. For fine-tuning.
        checkpoint: A `.keras` or `.weights.h5` path. Whenever the best changes, the model is
            written there as it would be restored.
        backup_dir: Where to keep state for a `BackupAndRestore` resume. Emptied on success.
        validation_steps: Score only this many batches of `validation_data`. An endless stream
            needs it.
        batch_size: The batch size of the arrays given here, by default `fit`'s. Small batches are
            scored several at a time, up to this many examples.
        target_loss: A loss that the model should reach. Levelling off above it is underfitting.
        report: Whether to print the diagnosis when `fit` ends.

    Attributes:
        best: What `evaluate` gives for the monitor on the restored model. A loss is without
            penalties, unless the model has variational dropout, and with `fit`'s class weights.
            Where no data was scored, it is the logged value.
        best_epoch: Its zero-based epoch.
        best_weights: Its weights.
        stopped_epoch: The zero-based epoch at which training was stopped, or 0.
        averaged: Whether the best weights are an average.
        temperature: The temperature folded in by `restore()`; 1 if none was.
        diagnosis: The run's `Diagnosis`, also after an interruption.
    """

    # Whether to measure the gap, and the advice when `fit` ends. `tune` seldom has a use for them.
    _measures_advice = True

    def __init__(
        self,
        monitor: str = "val_loss",
        min_delta: float = 0,
        patience: float | None = 10,
        verbose: int = 0,
        mode: str = "auto",
        baseline: float | None = None,
        restore_best_weights: bool = True,
        start_from_epoch: int = 0,
        *,
        criterion: Rule | Sequence[Rule] | None = None,
        validation_data: Any = None,
        train_data: Any = None,
        average_weights: bool | str = "auto",
        calibrate: bool | str = "auto",
        include_initial: bool = False,
        checkpoint: str | os.PathLike[str] | None = None,
        backup_dir: str | os.PathLike[str] | None = None,
        validation_steps: int | None = None,
        batch_size: int | None = None,
        target_loss: float | None = None,
        report: bool = True,
    ) -> None:
        self._forget_run()
        super().__init__()
        if not isinstance(monitor, str):
            raise checks.invalid("monitor", "the name of a logged value", monitor)
        self.monitor = monitor
        self.min_delta = abs(checks.number("min_delta", min_delta))
        self.patience = None if patience in (None, math.inf) else _epoch_count("patience", patience)
        self.verbose = int(checks.choice("verbose", verbose, (0, 1, 2)))
        self.mode = checks.choice("mode", mode, ("auto", "min", "max"))
        self.baseline = None if baseline is None else checks.number("baseline", baseline)
        self.restore_best_weights = _switch("restore_best_weights", restore_best_weights)
        self.start_from_epoch = _epoch_count("start_from_epoch", start_from_epoch)
        self.criterion = _rules(criterion)
        # A generator is wrapped at once, so that every copy of the callback can read it.
        self.validation_data = rereadable(validation_data)
        self.train_data = rereadable(train_data)
        settings = ("auto", True, False)
        self.average_weights = checks.choice("average_weights", average_weights, settings)
        self.calibrate = checks.choice("calibrate", calibrate, settings)
        self.include_initial = checks.flag("include_initial", include_initial)
        self.checkpoint = checkpoint_path(checkpoint)
        self.backup_dir = local_path("backup_dir", backup_dir)
        self.validation_steps = checks.optional_integer("validation_steps", validation_steps)
        self.batch_size = checks.optional_integer("batch_size", batch_size)
        self.target_loss = (
            None if target_loss is None else checks.number("target_loss", target_loss)
        )
        self.report = checks.flag("report", report)

    def _forget_run(self) -> None:
        self._record = RunRecord()
        # Set while `fit` runs, and after an interruption.
        self._supervisor: Supervisor | None = None
        self._interrupted: RunRecord | None = None
        self._last_logs: dict[str, Any] | None = None
        self._outcome: Outcome | None = None
        self._is_restored = False
        self._fallbacks = Fallbacks()
        self._summary = FitSummary()
        self._checkpoint_notes: list[str] = []
        self._diagnosis: Diagnosis | None = None
        self.stopped_epoch, self.temperature = 0, 1.0
        self.monitor_op: Any = None

    @property
    def best(self) -> float | None:
        score = (self._outcome or self._record.best).score
        return None if math.isnan(score) else score

    @best.setter
    def best(self, score: float | None) -> None:
        score = math.nan if score is None else float(score)
        self._change_best(score=score)
        for contest in self._record.contests:
            contest.reference = score

    @property
    def best_epoch(self) -> int:
        return self._record.best.epoch

    @best_epoch.setter
    def best_epoch(self, epoch: int) -> None:
        self._change_best(epoch=epoch)

    @property
    def best_weights(self) -> Any:
        return (self._outcome or self._record.best).weights

    @best_weights.setter
    def best_weights(self, weights: Any) -> None:
        self._change_best(weights=weights)

    @property
    def wait(self) -> int:
        return self._stopping().wait(self._record)

    @wait.setter
    def wait(self, epochs: int) -> None:
        self._record.by_logs.wait = self._record.by_score.wait = epochs

    @property
    def averaged(self) -> bool:
        return self._record.best.averaged

    @property
    def diagnosis(self) -> Diagnosis | None:
        if self._diagnosis is None and (
            self._record.epochs or (self._supervisor and self._supervisor.has_begun)
        ):
            if self._supervisor and self.best_weights is not None and lost_variables(self.model):
                # The model cannot even be described, and has no weights left to overwrite.
                self.restore()
            self._diagnosis = diagnose_run(
                self.model,
                self._record,
                FitSummary.of(self._supervisor) if self._supervisor else self._summary,
                self._outcome if self._is_restored else None,
                self.monitor,
                self.patience,
                self.target_loss,
                self._checkpoint_notes if self._is_restored else [],
            )
        return self._diagnosis

    def restore(self) -> None:
        """Puts the best weights in the model and calibrates them, even if disk or data fail."""
        if self.best_weights is None:
            raise RuntimeError("There are no weights to restore: `fit` has not run an epoch.")
        if self._supervisor is not None:
            self._supervisor.repair_model()
            self._settle(self._supervisor)
        put_weights(self.model, self.best_weights)
        self.temperature = self._outcome.temperature if self._outcome else 1.0
        self._is_restored, self._diagnosis = True, None

    def get_monitor_value(self, logs: Any) -> float | None:
        """The monitored value, or None for an epoch that was not validated."""
        logs, name = logs or {}, self.monitor
        if name in LOSS_MONITORS and name not in logs:
            name = "val_loss"
        return read_monitor(name, logs, seen_before=self._record.has_logged_monitor)

    def on_train_begin(self, logs: Any = None) -> None:
        # An interrupted run can be continued only on its own model.
        interrupted = (
            self._record if self._supervisor and self._supervisor.model is self.model else None
        )
        self._forget_run()
        self._interrupted = interrupted
        self._supervise()

    def on_epoch_begin(self, epoch: int, logs: Any = None) -> None:
        supervisor = self._begun(epoch)
        self._record_late_keys()
        supervisor.begin_epoch()
        if supervisor.was_stopped:
            self.model.stop_training = True

    def on_test_batch_begin(self, batch: int, logs: Any = None) -> None:
        # Not `on_test_begin`, where a callback after ours may yet swap the weights.
        if batch == 0 and self._supervisor:
            self._supervisor.begin_validation()

    def on_test_end(self, logs: Any = None) -> None:
        if self._supervisor:
            self._supervisor.end_validation(logs or {})

    def on_epoch_end(self, epoch: int, logs: Any = None) -> None:
        supervisor, logs = self._begun(epoch), {} if logs is None else logs
        if supervisor.was_stopped:
            return
        self._outcome, self._diagnosis, self._is_restored = None, None, False
        is_last = epoch + 1 == (self.params or {}).get("epochs")
        supervisor.end_epoch(epoch, logs, self._stopping(), self.get_monitor_value, is_last)
        self._last_logs = logs
        if self._record.sign is not None:
            self.monitor_op = keras.ops.less if self._record.sign == 1 else keras.ops.greater
        if self.verbose and self.best_epoch == epoch and self.best is not None:
            print(f"Epoch {epoch + 1}: best {self.monitor} so far, {self.best:.5g}")
        if self._record.stop_reason:
            self.stopped_epoch, self.model.stop_training = epoch, True
        supervisor.save()

    def on_train_end(self, logs: Any = None) -> None:
        epochs = (self.params or {}).get("epochs", 0)
        supervisor, record = self._begun(epochs), self._record
        self._record_late_keys()
        if record.epochs and not record.has_logged_monitor:
            self._supervisor = None
            raise missing_monitor(self.monitor, record.logs[-1])
        if record.epochs and self.best_weights is not None:
            self._settle(supervisor)
        self._supervisor, self._summary, self._diagnosis = None, FitSummary.of(supervisor), None
        if not record.epochs:
            return
        if record.stop_reason is None:
            is_last = record.epochs[-1] + 1 >= epochs
            record.stop_reason = "the last epoch was reached" if is_last else "by another callback"
        if self.restore_best_weights and self.best_weights is not None:
            self.restore()
        with _never_fatal("remove its backup"):
            supervisor.close()
        with _never_fatal("measure its advice"):
            self._summarize(supervisor)
        if self.report:
            with _never_fatal("write its report"):
                print(self.diagnosis)

    def _supervise(self) -> Supervisor:
        if self._supervisor is None:
            options = {name: getattr(self, name) for name in _OPTIONS}
            data = self.validation_data, self.train_data
            given = Given(*data, self.validation_steps, self.batch_size, self._measures_advice)
            # A subclass's own value cannot be worked out for other weights.
            is_plain = type(self).get_monitor_value is EarlyStopping.get_monitor_value
            monitor = self.monitor if is_plain else None
            self._supervisor = Supervisor(self.model, self._record, options, given, monitor)
            self._fallbacks = self._supervisor.fallbacks
        return self._supervisor

    def _begun(self, epoch: int) -> Supervisor:
        supervisor = self._supervise()
        if not supervisor.has_begun:
            interrupted, self._interrupted = self._interrupted, None
            supervisor.begin(self, epoch, interrupted)
            self._record = supervisor.record
            self.stopped_epoch = self._record.epochs[-1] if self._record.stop_reason else 0
        return supervisor

    def _settle(self, supervisor: Supervisor) -> None:
        """Works out the model to restore, while the data is at hand."""
        self._outcome = self._outcome or supervisor.outcome()
        with _never_fatal("write its checkpoint"):
            supervisor.write_checkpoint(self._outcome)
        self._checkpoint_notes = supervisor.checkpoint.notes(
            self._record, self._outcome.temperature
        )

    def _summarize(self, supervisor: Supervisor) -> None:
        outcome = self._outcome
        if outcome is None or not (self._measures_advice and isinstance(self.model, keras.Model)):
            return
        held = outcome.weights if self._is_restored else None
        with supervisor.holding(None if held else outcome.weights, held):
            try:
                with preserved_state(self.model):
                    self._summary = summarize_fit(supervisor, outcome, self.monitor)
            except BaseException:
                supervisor.repair_model()
                raise

    def _record_late_keys(self) -> None:
        """Records what callbacks after ours added to the last logs, such as a learning rate."""
        if self._last_logs is not None:
            self._record.add(self._record.epochs[-1], self._last_logs)
            self._last_logs = None

    def _stopping(self) -> Stopping:
        """The stopping rules, read afresh because other callbacks may change them during `fit`."""
        return Stopping(
            self.monitor,
            self.mode,
            self.min_delta,
            self.patience,
            self.baseline,
            self.start_from_epoch,
            self.criterion,
            waits_for_score=self.restore_best_weights or self.checkpoint is not None,
        )

    def _change_best(self, **changes: Any) -> None:
        self._outcome = None
        for contest in self._record.contests:
            contest.best = dataclasses.replace(contest.best, **changes)

    def get_config(self) -> dict[str, Any]:
        """The arguments, without the data."""
        rules = keras.saving.serialize_keras_object(self.criterion)
        return {**{name: getattr(self, name) for name in _OPTIONS}, "criterion": rules}

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> Self:
        rules = keras.saving.deserialize_keras_object(config.get("criterion"))
        return cls(**{**config, "criterion": rules})

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        """A copy, such as a tuner makes, shares the data. It has no model and no past run."""
        new = memo[id(self)] = object.__new__(type(self))
        new.__setstate__(copy.deepcopy(self._settings(), memo))
        new.validation_data, new.train_data = self.validation_data, self.train_data
        return new

    def __getstate__(self) -> dict[str, Any]:
        """A pickle holds the arguments and arrays, but no stream, weights or model."""
        state = self._settings()
        for name in _DATA:
            data = getattr(self, name)
            if isinstance(data, tuple | list | bool | None):
                state[name] = data
            else:
                message = f"A pickled EarlyStopping leaves out the stream `{name}`, and uses fit's."
                warnings.warn(message, stacklevel=2)
        return state

    def __setstate__(self, state: dict[str, Any]) -> None:
        EarlyStopping.__init__(self)
        self.__dict__.update(state)

    def _settings(self) -> dict[str, Any]:
        """The arguments other than the data, and whatever attributes a subclass has added."""
        ours = vars(EarlyStopping()).keys() - {*_OPTIONS, "criterion"}
        return {name: value for name, value in vars(self).items() if name not in ours}


def companions(callbacks: Sequence[Any] | None) -> list[Any]:
    """A user's callbacks, for one of several `fit`s that each run under a stopper of ours.

    Other stoppers are left out, as they would restore other weights than those that were scored.
    """
    return [
        # `ReduceLROnPlateau` would carry its best score over from the last `fit`.
        copy.copy(callback) if isinstance(callback, keras.callbacks.ReduceLROnPlateau) else callback
        for callback in callbacks or []
        if not isinstance(callback, keras.callbacks.EarlyStopping)
    ]


@contextlib.contextmanager
def _never_fatal(task: str) -> Iterator[None]:
    """Turns an error into a warning, for work that is not worth a trained model."""
    try:
        yield
    except Exception as error:
        warnings.warn(f"EarlyStopping could not {task} ({brief(error)}).", stacklevel=3)


def _epoch_count(name: str, value: Any) -> int:
    """A number of epochs. Keras only compares with it, so 5.0 and 2.5 will do too."""
    return math.ceil(checks.number(name, value, "a number of epochs >= 0", lambda v: v >= 0))


def _switch(name: str, value: Any) -> bool:
    is_bit = isinstance(value, numbers.Integral) and value in (0, 1)
    return bool(value) if is_bit else checks.flag(name, value)


def _rules(criterion: Rule | Sequence[Rule] | None) -> list[Rule]:
    if criterion is None:
        return []
    found: list[Any] = list(criterion) if isinstance(criterion, list | tuple) else [criterion]
    if not all(callable(rule) and not isinstance(rule, type) for rule in found):
        raise checks.invalid("criterion", "rules such as GeneralizationLoss(5)", criterion)
    return found
