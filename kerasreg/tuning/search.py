"""Runs the trials of `tune` on an Optuna study."""

import dataclasses
import functools
import gc
import math
import os
import time
from collections.abc import Callable
from typing import Any

import keras

from kerasreg._core.text_table import format_table
from kerasreg.callbacks import EarlyStopping
from kerasreg.diagnosis.model_facts import describe
from kerasreg.surgery.regularize import regularize
from kerasreg.surgery.requirements import require_built
from kerasreg.techniques.target import NothingToRegularize
from kerasreg.tuning import search_space


@dataclasses.dataclass(frozen=True, repr=False)
class TuneResult:
    """The outcome of `tune`. Prints as a table of trials.

    Attributes:
        model: The best trial's model, trained, restored and calibrated.
        params: Its arguments for `regularize`; empty if the unchanged model won.
        score: Its validation loss, without penalties.
        trials: A dict for each trial, ready for `pandas.DataFrame`.
        call: The `regularize` call that reproduces the winner.
        study: The Optuna study.
    """

    model: keras.Model
    params: dict[str, Any]
    score: float
    trials: list[dict[str, Any]]
    study: Any

    @property
    def call(self) -> str:
        return f"kerasreg.regularize({', '.join(['model', *_arguments(self.params)])})"

    def __repr__(self) -> str:
        rows = [("trial", "state", "loss", "epochs", "regularisation")]
        for t in self.trials:
            loss = "-" if t["score"] is None else f"{t['score']:.4g}"
            rows.append((str(t["trial"]), t["state"], loss, str(t["epochs"]), _label(t["params"])))
        return f"{format_table(rows)}\nBest: {self.call}, validation loss {self.score:.4g}"


def _arguments(params: dict[str, Any]) -> list[str]:
    return [f"{name}={value!r}" for name, value in params.items()]


def _label(params: dict[str, Any]) -> str:
    return ", ".join(_arguments(params)) or "unchanged"


class _Pruning(keras.callbacks.Callback):
    """Reports the best score so far, and ends a trial that is hopeless or has diverged."""

    def __init__(self, trial: Any, stopper: EarlyStopping) -> None:
        super().__init__()
        self.trial, self.stopper = trial, stopper
        self.outcome: str | None = None

    def on_epoch_end(self, epoch: int, logs: Any = None) -> None:
        if self.stopper.best is None:
            self.outcome = "diverged"
        else:
            self.trial.report(self.stopper.best, epoch)
            may_prune = not (self.model.stop_training or self.trial.user_attrs["unchanged"])
            if may_prune and self.trial.should_prune():
                self.outcome = "pruned"
        if self.outcome or not math.isfinite(logs["loss"]):
            self.model.stop_training = True


@dataclasses.dataclass
class Search:
    optuna: Any
    build_model: Callable[[], keras.Model]
    stopper: EarlyStopping
    fit_arguments: dict[str, Any]
    seed: int
    verbose: bool

    def __post_init__(self) -> None:
        self._best: tuple[float, int, keras.Model] | None = None
        self._states = self.optuna.trial.TrialState
        self._abandoned: set[int] = set()
        model = self.build_model()
        require_built(model, "tune")
        if not model.compiled:
            raise ValueError("`build_model` must return a compiled model.")
        self._facts = describe(model)

    def run(self, trials: int, storage: Any, study_name: str) -> TuneResult:
        optuna = self.optuna
        open_study = functools.partial(
            optuna.create_study,
            storage=storage,
            study_name=study_name,
            load_if_exists=True,
            # Regularised models start slowly, so only the worst quarter goes, and not early.
            pruner=optuna.pruners.PercentilePruner(75, n_warmup_steps=20, n_min_trials=4),
        )
        try:
            study = open_study()
        except Exception:
            # Processes that start together race to create the tables. A real fault recurs.
            time.sleep(2)
            study = open_study()
        # Processes that share a study must not draw the same trials.
        sampler = optuna.samplers.TPESampler(
            seed=(self.seed + (0 if storage is None else os.getpid() + len(study.trials))) % 2**32,
            n_startup_trials=search_space.RANDOM_TRIALS,
        )
        running_at_start = self._progress(study)
        try:
            self._fill(study, sampler, trials)
            # A killed process leaves its trial running for ever, so another takes its place.
            self._abandoned = {number for number, _ in running_at_start & self._progress(study)}
            self._fill(study, sampler, trials)
        except KeyboardInterrupt:
            if not study.get_trials(states=[self._states.COMPLETE]):
                raise
        return self._result(study)

    def _fill(self, study: Any, sampler: Any, trials: int) -> None:
        while len(self._counted(study)) < trials:
            study.sampler = sampler
            self._run_trial(study, trials)
            gc.collect()

    def _progress(self, study: Any) -> set[tuple[int, int | None]]:
        """Each running trial's number and last epoch."""
        return {(t.number, t.last_step) for t in study.get_trials(states=[self._states.RUNNING])}

    def _counted(self, study: Any) -> list[Any]:
        """An interrupted trial is run again, but one that diverged is not."""
        return [
            trial
            for trial in study.get_trials(deepcopy=False)
            if trial.state != self._states.FAIL and trial.number not in self._abandoned
        ]

    def _run_trial(self, study: Any, trials: int) -> None:
        trial = study.ask()
        try:
            earlier = [t for t in self._counted(study) if t.number < trial.number]
            # A trial that another process has only just begun has no label yet.
            is_unchanged = not any(t.user_attrs.get("unchanged", True) for t in earlier)
            trial.set_user_attr("unchanged", is_unchanged)
            params = {} if is_unchanged else self._suggest(study, trial, len(earlier))
            trial.set_user_attr("params", params)
            trial.set_user_attr("seed", self.seed)
            pruning = _Pruning(trial, self.stopper)
            model, epochs = self._train(params, self.seed, [pruning])
        except NothingToRegularize:
            trial.set_user_attr("outcome", "unsuitable")
            study.tell(trial, state=self._states.PRUNED)
            return
        except BaseException:
            study.tell(trial, state=self._states.FAIL)
            raise
        score = self.stopper.best
        trial.set_user_attr("epochs", epochs)
        trial.set_user_attr("outcome", pruning.outcome or "complete")
        if score is None or pruning.outcome:
            study.tell(trial, state=self._states.PRUNED)
        else:
            if self._best is None or score < self._best[0]:
                self._best = score, trial.number, model
            study.tell(trial, score)
        if self.verbose:
            outcome = pruning.outcome or f"loss {score:.4g}"
            print(f"Trial {len(earlier) + 1}/{trials}: {outcome} ({_label(params)})", flush=True)

    def _suggest(self, study: Any, trial: Any, place: int) -> dict[str, Any]:
        fixed = search_space.opening_move(place)
        if fixed is not None:
            study.sampler = self.optuna.samplers.PartialFixedSampler(fixed, study.sampler)
        return search_space.suggest(trial, self._facts)

    def _train(
        self, params: dict[str, Any], seed: int, extra: list[Any]
    ) -> tuple[keras.Model, int]:
        keras.utils.set_random_seed(seed)
        model = self.build_model()
        if params:
            model = regularize(model, **params, seed=seed)
        callbacks = [self.stopper, *extra, *(self.fit_arguments.get("callbacks") or [])]
        history = model.fit(**{**self.fit_arguments, "callbacks": callbacks, "verbose": 0})
        return model, len(history.epoch)

    def _result(self, study: Any) -> TuneResult:
        if not study.get_trials(states=[self._states.COMPLETE]):
            raise RuntimeError("No trial finished with a finite loss. Try a lower learning rate.")
        winner = study.best_trial
        params = winner.user_attrs["params"]
        if self._best is None or self._best[1] != winner.number:
            model, _ = self._train(params, winner.user_attrs["seed"], [])
            self._best = self.stopper.best or winner.value, winner.number, model
        table = [
            {
                "trial": place + 1,
                "state": trial.user_attrs.get("outcome", "running"),
                "score": trial.value,
                "epochs": trial.user_attrs.get("epochs", 0),
                "params": trial.user_attrs.get("params", {}),
            }
            for place, trial in enumerate(self._counted(study))
        ]
        return TuneResult(self._best[2], params, self._best[0], table, study)
