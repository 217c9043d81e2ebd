"""The callback's work during one call to `fit`."""

import dataclasses
import warnings
from collections.abc import Mapping
from typing import Any

import keras

from kerasreg._core.keras_internals import running_fit_arguments
from kerasreg.callbacks import checkpoint
from kerasreg.callbacks.monitor import sign_of
from kerasreg.callbacks.preparation import prepare
from kerasreg.callbacks.scoring.sources import Given
from kerasreg.callbacks.selection import Selection, Validation
from kerasreg.callbacks.state.contest import Candidate, Outcome
from kerasreg.callbacks.state.recovery import Recovery
from kerasreg.callbacks.state.run import Run
from kerasreg.callbacks.state.step_state import StepState
from kerasreg.callbacks.summary import DataFacts
from kerasreg.layers._parts.kinds import ramping_layers


class Supervision:
    """`options` is the callback's config. `scored` names the monitor, if it can be scored."""

    def __init__(
        self, model: Any, options: Mapping[str, Any], given: Given, scored: str | None
    ) -> None:
        self.model, self._options = model, options
        fit = running_fit_arguments(model)
        self._callbacks = fit["callbacks"] if fit else None
        self.checkpoints = checkpoint.keras_checkpoints(self._callbacks, options["checkpoint"])
        self._evaluation, self._skips = prepare(model, given, fit, options, scored)
        self._ramping = ramping_layers(model) if isinstance(model, keras.Model) else []
        self._recovery: Recovery | None = None
        self._checkpointed: Candidate | None = None
        self.step_state = StepState()
        self.validation = Validation()
        self.has_begun = False
        # Whether a resumed run had decided to stop before it crashed.
        self.was_stopped = False

    @property
    def data_facts(self) -> DataFacts:
        return DataFacts.of(self._evaluation, self._skips)

    def begin(self, owner: Any, run: Run, epoch: int, interrupted: Run | None) -> Run:
        """The run to go on with. Only at the first epoch has `BackupAndRestore` loaded weights."""
        self.has_begun = True
        saved = None
        if self._options["backup_dir"]:
            self._recovery = Recovery(self._options["backup_dir"], self._callbacks, owner)
            saved = self._recovery.find(self.model, epoch)
        if saved is None and interrupted and epoch > 0 and epoch - 1 in interrupted.epochs[-2:]:
            saved = interrupted
        if saved is None:
            self._start(run, epoch)
        else:
            run, self.was_stopped = saved, saved.stop_reason is not None
            if self._evaluation is None:
                run.method = None
            if epoch > run.epochs[-1] + 1 and not run.stop_reason:
                # The newest state was lost, but not that epoch's weights.
                self._selection(run).enter(epoch - 1)
        if self._recovery:
            self._recovery.adopt(run)
        return run

    def propose(
        self, run: Run, epoch: int, logs: dict[str, Any], is_last_chance: bool
    ) -> list[Candidate]:
        """Adds our keys to `logs`, and returns the epoch's scored weights."""
        if any(layer.is_ramping for layer in self._ramping):
            run.ramp_end = epoch + 1
        validation = self.validation
        if validation.logs is not None:
            # As they stand now, because a callback before ours may have changed them.
            validation.logs = {k: logs.get(f"val_{k}", v) for k, v in validation.logs.items()}
        return self._selection(run).propose(epoch, logs, validation, is_last_chance)

    def validated(self, epoch: int) -> Candidate:
        """The weights that the epoch's logged value belongs to."""
        swapped = self.validation.weights
        return Candidate(self.model.get_weights() if swapped is None else swapped, epoch)

    def save(self, run: Run) -> None:
        if self._options["checkpoint"] and run.best is not self._checkpointed:
            self.write_checkpoint(run, self.outcome(run))
        if self._recovery:
            self._recovery.save(self.model, run)

    def outcome(self, run: Run) -> Outcome:
        return self._selection(run).outcome()

    def write_checkpoint(self, run: Run, outcome: Outcome) -> None:
        path = self._options["checkpoint"]
        if path and run.best is not self._checkpointed and run.best.is_scored:
            with self._selection(run).holding(outcome.weights):
                checkpoint.write(self.model, path)
            self._checkpointed = run.best

    def finish(self) -> None:
        if self._recovery:
            self._recovery.finish()

    def _start(self, run: Run, epoch: int) -> None:
        if epoch > 0:
            note = f"The run began at epoch {epoch + 1} with no saved state of the earlier epochs."
            run.notes.append(note)
            if self._options["backup_dir"]:
                warnings.warn(f"EarlyStopping: {note}", stacklevel=2)
        if getattr(self.model, "built", False) and run.best.weights is None:
            # Unscored, the starting weights still beat a run that is NaN from its first epoch.
            start = Candidate(self.model.get_weights(), epoch - 1)
            run.by_logs.best = dataclasses.replace(start, score=run.by_logs.best.score)
        if self._options["include_initial"]:
            monitor = self._options["monitor"]
            if not self._selection(run).enter(epoch - 1):
                raise ValueError(f"`include_initial` cannot score '{monitor}' before training.")
            run.sign = sign_of(monitor, self._options["mode"], self.model)
            run.by_score.reference = run.by_score.best.score

    def _selection(self, run: Run) -> Selection:
        return Selection(self.model, run, self._evaluation)
