"""The callback, which coordinates the other modules of this package."""

import dataclasses
import math
import os
import warnings
from collections.abc import Callable, Sequence
from typing import Any, Self

import keras

from kerasreg import criteria
from kerasreg._core import batches, checks
from kerasreg._core.anatomy import fixed_batch_size
from kerasreg._core.scopes import preserved_generators
from kerasreg.callbacks.monitor import missing_monitor, read_monitor, sign_of
from kerasreg.callbacks.scoring.evaluation import Evaluation, describe_restored, uses_ema
from kerasreg.callbacks.state.averaging import Weights
from kerasreg.callbacks.state.backup import Backup
from kerasreg.callbacks.state.run import Candidate, Run
from kerasreg.diagnosis.curves import loss_keys
from kerasreg.diagnosis.model_facts import describe
from kerasreg.diagnosis.report import Diagnosis, build_diagnosis
from kerasreg.layers._parts.kinds import ramping_layers

Rule = Callable[..., bool]
# The criteria know nothing of Keras, so they are registered here.
for _name in criteria.__all__:
    keras.saving.register_keras_serializable("kerasreg")(getattr(criteria, _name))


@keras.saving.register_keras_serializable("kerasreg")
class EarlyStopping(keras.callbacks.Callback):
    """Stops training, restores the best weights and diagnoses the run.

    With logs alone it replaces `keras.callbacks.EarlyStopping`. With `validation_data` it also
    scores a running average of the weights, selects on the loss after temperature scaling
    (Berta et al. 2025) and folds the temperature into the output layer. Training is not changed.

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
        validation_data: Anything that `evaluate` takes. Turns on averaging and calibration.
        train_data: Likewise. A fixed sample of it is scored to log the true `gap`, and to
            recompute BatchNormalization statistics for averaged weights.
        average_weights: `"auto"` averages where it can, `True` insists, `False` never does.
        calibrate: Likewise, for temperature scaling.
        include_initial: Whether the starting weights compete, as epoch -1. For fine-tuning.
        backup_dir: Where to keep state for a `BackupAndRestore` resume. Emptied on success.
        validation_steps: Score only this many batches. An endless stream needs it.
        batch_size: Batch size for scoring arrays. By default 32 to 1024, by the examples' size.
        target_loss: A loss that the model should reach. Levelling off above it is underfitting.
        report: Whether to print the diagnosis when `fit` ends.

    Attributes:
        best: The best score. With `validation_data` and a loss monitor, it excludes penalties,
            unless the model has variational dropout.
        best_epoch: Its zero-based epoch.
        stopped_epoch: The zero-based epoch at which training was stopped, or 0.
        averaged: Whether the best weights are an average.
        temperature: The temperature folded in by `restore()`; 1 if none was.
        diagnosis: The run's `Diagnosis`, also after an interruption.
    """

    def __init__(
        self,
        monitor: str = "val_loss",
        min_delta: float = 0,
        patience: int | None = 10,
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
        backup_dir: str | os.PathLike[str] | None = None,
        validation_steps: int | None = None,
        batch_size: int | None = None,
        target_loss: float | None = None,
        report: bool = True,
    ) -> None:
        super().__init__()
        if not isinstance(monitor, str):
            raise checks.invalid("monitor", "the name of a logged value", monitor)
        self.monitor = monitor
        self.min_delta = abs(checks.number("min_delta", min_delta))
        self.patience = checks.optional_integer("patience", patience, minimum=0)
        self.verbose = int(checks.choice("verbose", verbose, (0, 1, 2)))
        self.mode = checks.choice("mode", mode, ("auto", "min", "max"))
        self.baseline = None if baseline is None else checks.number("baseline", baseline)
        self.restore_best_weights = checks.flag("restore_best_weights", restore_best_weights)
        self.start_from_epoch = checks.integer("start_from_epoch", start_from_epoch, minimum=0)
        rules: Any = criterion if isinstance(criterion, list | tuple) else [criterion]
        self.criterion = [] if criterion is None else list(rules)
        if not all(callable(rule) and not isinstance(rule, type) for rule in self.criterion):
            raise checks.invalid("criterion", "rules such as GeneralizationLoss(5)", criterion)
        settings = ("auto", True, False)
        self.average_weights = checks.choice("average_weights", average_weights, settings)
        self.calibrate = checks.choice("calibrate", calibrate, settings)
        self.include_initial = checks.flag("include_initial", include_initial)
        self.backup_dir = None if backup_dir is None else os.fspath(backup_dir)
        self.validation_steps = checks.optional_integer("validation_steps", validation_steps)
        self.batch_size = checks.optional_integer("batch_size", batch_size)
        self.target_loss = (
            None if target_loss is None else checks.number("target_loss", target_loss)
        )
        self.report = checks.flag("report", report)
        self.validation_data, self.train_data = validation_data, train_data
        self._run = Run()
        self._interrupted: Run | None = None
        self._fitting = self._begun = False
        self._evaluation: Evaluation | None = None
        self._validated_weights: Weights | None = None
        self._restored: str | None = None
        self._diagnosis: Diagnosis | None = None
        self.stopped_epoch, self.temperature = 0, 1.0

    @property
    def best(self) -> float | None:
        best = self._run.best
        return None if best is None or math.isnan(best.score) else best.score

    @property
    def best_epoch(self) -> int:
        return self._run.best.epoch if self._run.best else 0

    @property
    def best_weights(self) -> Weights | None:
        return self._run.best.weights if self._run.best else None

    @property
    def averaged(self) -> bool:
        return bool(self._run.best and self._run.best.averaged)

    @property
    def wait(self) -> int:
        return self._run.progress.wait

    @property
    def diagnosis(self) -> Diagnosis | None:
        if self._diagnosis is None and self._begun:
            run, evaluation = self._run, self._evaluation
            data = self.validation_data if evaluation else None
            facts = describe(self.model, None if data is None else data.first().x)
            self._diagnosis = build_diagnosis(
                run.curves(),
                dataclasses.replace(facts, ramp_end=run.ramp_end),
                best_epoch=run.best.epoch if run.best else None,
                stop_reason=run.stop_reason or ("interrupted" if self._fitting else None),
                restored=self._restored,
                notes=[*run.notes, *(evaluation.notes if evaluation else [])],
                constant_loss=evaluation.constant_loss if evaluation else None,
                target_loss=self.target_loss,
            )
        return self._diagnosis

    def restore(self) -> None:
        """Puts the best weights in the model and calibrates them. Safe to repeat."""
        best = self._run.best
        if best is None:
            raise RuntimeError("There are no weights to restore: `fit` has not run an epoch.")
        self.model.set_weights(best.weights)
        outcome = self._evaluation.finish() if self._evaluation else None
        self.temperature = outcome.temperature if outcome else 1.0
        self._restored = describe_restored(best, self.monitor, outcome)
        self._diagnosis = None

    def on_train_begin(self, logs: Any = None) -> None:
        self._interrupted = self._run if self._fitting else None
        self._evaluation = self._prepare_evaluation()
        self._run = Run()
        self._fitting, self._begun = True, False
        self._restored = self._diagnosis = None
        self.stopped_epoch, self.temperature = 0, 1.0

    def set_model(self, model: keras.Model) -> None:
        # An interrupted run can be continued only on its own model.
        self._fitting = self._fitting and model is self.model
        super().set_model(model)

    def on_epoch_begin(self, epoch: int, logs: Any = None) -> None:
        if not self._begun:
            self._begin(epoch)
        if self._run.stop_reason:
            # The crash came after the decision to stop.
            self.model.stop_training = True

    def on_test_batch_begin(self, batch: int, logs: Any = None) -> None:
        # `SwapEMAWeights` validates other weights than those the epoch ends with.
        if batch == 0 and self.monitor.startswith("val_") and uses_ema(self.model):
            self._validated_weights = self.model.get_weights()

    def on_epoch_end(self, epoch: int, logs: Any = None) -> None:
        run, logs = self._run, {} if logs is None else logs
        self._begun, self._diagnosis = True, None
        if run.stop_reason:
            return
        measured = self._evaluation.measure(logs) if self._evaluation else None
        run.record(epoch, logs)
        logged = measured
        if measured is None:
            logged = read_monitor(self.monitor, logs, seen_before=run.sign is not None)
        if logged is not None:
            self._judge(epoch, logs, logged, is_measured=measured is not None)
        self._validated_weights = None
        if self.backup_dir:
            Backup(self.backup_dir).save(run)

    def on_train_end(self, logs: Any = None) -> None:
        if not self._begun:
            self._begin(self.params["epochs"])
        run, self._fitting, self._diagnosis = self._run, False, None
        if not run.epochs:
            return
        if run.sign is None:
            raise missing_monitor(self.monitor, run.logs[-1])
        if run.stop_reason is None:
            is_last = run.epochs[-1] + 1 >= (self.params or {}).get("epochs", 0)
            run.stop_reason = "the last epoch was reached" if is_last else "by another callback"
        if self.restore_best_weights and run.best:
            self.restore()
        run.average.weights = []
        if self.backup_dir:
            Backup(self.backup_dir).clear()
        if self.report:
            print(self.diagnosis)

    def _prepare_evaluation(self) -> Evaluation | None:
        if self.validation_data is None:
            for name in ("average_weights", "calibrate", "include_initial"):
                if getattr(self, name) is True:
                    raise ValueError(f"EarlyStopping needs `validation_data` for `{name}=True`.")
            if self.train_data is None:
                return None
        batch_size = self.batch_size or fixed_batch_size(self.model)
        # Kept as batches, because a generator can be read only once.
        with preserved_generators():
            if not isinstance(self.validation_data, batches.Batches | None):
                self.validation_data = batches.read_all(
                    "validation_data", self.validation_data, batch_size, self.validation_steps
                )
            if not isinstance(self.train_data, batches.Batches | None):
                size = batches.sample_size(self.validation_data, batch_size)
                self.train_data = batches.read_sample(
                    "train_data", self.train_data, batch_size, size
                )
        return Evaluation(
            self.model,
            self.validation_data,
            self.train_data,
            self.monitor,
            self.average_weights,
            self.calibrate,
        )

    def _begin(self, epoch: int) -> None:
        """Starts or resumes the run. Only now has `BackupAndRestore` loaded its weights."""
        self._begun = True
        interrupted, self._interrupted = self._interrupted, None
        saved = Backup(self.backup_dir).load(epoch) if self.backup_dir else None
        if saved is None and interrupted and epoch - 1 in interrupted.epochs[-2:]:
            saved = interrupted
        if saved and epoch > 0:
            self._run = saved
            self.stopped_epoch = saved.epochs[-1] if saved.stop_reason else 0
            return
        if epoch > 0:
            note = f"The run began at epoch {epoch + 1} with no saved state of the earlier epochs."
            self._run.notes.append(note)
            if self.backup_dir:
                warnings.warn(f"EarlyStopping: {note}", stacklevel=2)
        if self.model.built:
            # Unscored, the starting weights still beat a run that is NaN from its first epoch.
            self._run.best = Candidate(self.model.get_weights(), epoch - 1)
        if self.include_initial and self._evaluation and self._run.best:
            score = self._evaluation.initial_score()
            if score is None:
                raise ValueError(
                    f"`include_initial` cannot score '{self.monitor}' before training."
                )
            self._run.best.score = score
            self._run.progress.update(self._sign() * score, self.min_delta, None)

    def _sign(self) -> int:
        if self._run.sign is None:
            self._run.sign = sign_of(self.monitor, self.mode, self.model)
        return self._run.sign

    def _judge(self, epoch: int, logs: dict[str, Any], score: float, is_measured: bool) -> None:
        run, model, sign = self._run, self.model, self._sign()
        if any(layer.is_ramping for layer in ramping_layers(model)):
            run.ramp_end = epoch + 1
        is_warm_up = epoch < max(self.start_from_epoch, run.ramp_end)
        if epoch < run.ramp_end and run.best:
            # Scores under different shares of a KL penalty do not compare, so the newest wins.
            run.best.score = math.nan if math.isfinite(score) else run.best.score

        if is_measured or run.is_new_best(score, is_warm_up):
            validated = None if is_measured else self._validated_weights
            live = Candidate(validated or model.get_weights(), epoch, score)
            candidates = [] if live.has_nan else [live]
            if candidates and is_measured and self._evaluation and epoch >= run.ramp_end:
                candidates += self._evaluation.alternatives(live, run.average)
            score = run.consider(candidates, is_warm_up)
            if self.verbose and self.best_epoch == epoch:
                print(f"Epoch {epoch + 1}: best {self.monitor} so far, {score:.5g}")
        if not is_warm_up:
            run.stop_reason = self._reason_to_stop(epoch, logs, sign * score)
        if run.stop_reason:
            self.stopped_epoch = epoch
            model.stop_training = True

    def _reason_to_stop(self, epoch: int, logs: dict[str, Any], cost: float) -> str | None:
        progress = self._run.progress
        baseline = None if self.baseline is None else self._sign() * self.baseline
        improved = progress.update(cost, self.min_delta, baseline)
        if self.criterion:
            train_key, val_key = loss_keys(logs)
            val_loss = read_monitor("val_loss", logs, seen_before=bool(progress.val_loss))
            if val_loss is not None:
                losses = float(logs.get(train_key, math.nan)), float(logs[val_key])
                rule = progress.first_met(self.criterion, *losses)
                if rule is not None:
                    return f"epoch {epoch + 1}, by {getattr(rule, '__name__', rule)}"
        if not improved and self.patience is not None and progress.wait >= self.patience and epoch:
            return f"epoch {epoch + 1}, patience ({self.patience}) ran out for {self.monitor}"
        return None

    def get_config(self) -> dict[str, Any]:
        """The arguments, without the data."""
        names = (
            *("monitor", "min_delta", "patience", "verbose", "mode", "baseline"),
            *("restore_best_weights", "start_from_epoch", "average_weights", "calibrate"),
            *("include_initial", "backup_dir", "validation_steps", "batch_size", "target_loss"),
            "report",
        )
        rules = keras.saving.serialize_keras_object(self.criterion)
        return {**{name: getattr(self, name) for name in names}, "criterion": rules}

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> Self:
        rules = keras.saving.deserialize_keras_object(config.get("criterion"))
        return cls(**{**config, "criterion": rules})

    def __getstate__(self) -> dict[str, Any]:
        """A pickle holds the arguments: no data, weights or model."""
        return {**self.get_config(), "criterion": self.criterion}

    def __setstate__(self, state: dict[str, Any]) -> None:
        EarlyStopping.__init__(self, **state)
