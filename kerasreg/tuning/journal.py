"""The record of a search: an Optuna study, which may be resumed or shared between processes."""

import contextlib
import dataclasses
import functools
import os
import time
import warnings
from collections.abc import Iterator
from typing import Any

from kerasreg._core import checks
from kerasreg.tuning.plan import Plan

# The state of a trial that was not trained, because an earlier one had its arguments. The study
# keeps it as pruned, which steers the sampler elsewhere.
REPEAT = "repeat"


@dataclasses.dataclass(frozen=True)
class Entry:
    """A finished trial. `costs` is its lowest cost so far, epoch by epoch."""

    number: int
    state: str
    plan: Plan
    score: float | None = None
    epochs: int = 0
    reason: str | None = None
    costs: tuple[float, ...] = ()
    hit_cap: bool = False


class Journal:
    """Hands out trials, and records how they end.

    Only finished trials count, so one that a killed process left running is simply replaced.
    `sign` is 1 where a lower score is better, and -1 where a higher one is. The sampler takes
    over after `openings` trials.
    """

    def __init__(
        self, storage: Any, name: str, monitor: str, sign: int, seed: int, openings: int
    ) -> None:
        optuna = checks.import_extra("optuna", "tune")
        self._states, self._sign = optuna.trial.TrialState, sign
        self.study = _open_study(optuna, storage, name, "minimize" if sign == 1 else "maximize")
        self._check_study(monitor)
        # A study that was made elsewhere keeps its direction, so the values follow it.
        self._to_value = sign if self.study.direction.name == "MINIMIZE" else -sign
        self._left_running = {trial.number for trial in self._trials("RUNNING")}
        # Processes that share a study must not draw the same trials.
        offset = 0 if storage is None else os.getpid() + len(self.study.trials)
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", optuna.exceptions.ExperimentalWarning)
            self.study.sampler = optuna.samplers.TPESampler(
                seed=(seed + offset) % 2**32,
                n_startup_trials=openings,
                multivariate=True,
                # A killed trial stays running for ever, and would steer draws away from its values.
                constant_liar=False,
            )

    def _check_study(self, monitor: str) -> None:
        study, finished = self.study, self._trials("COMPLETE", "PRUNED")
        theirs = study.user_attrs.get("monitor", "val_loss") if finished else monitor
        if len(study.directions) > 1 or any("seed" not in t.user_attrs for t in finished):
            problem = "was made for something other than `tune`"
        elif theirs != monitor:
            problem = f"scores its trials by '{theirs}', not '{monitor}'"
        else:
            study.set_user_attr("monitor", monitor)
            return
        raise ValueError(f"The study '{study.study_name}' {problem}. Pass another `study_name`.")

    def check_task(self, fingerprint: dict[str, int]) -> None:
        """Refuses a study of another task, and marks a new one as this task's."""
        theirs = self.study.user_attrs.get("task", fingerprint) if self.entries() else fingerprint
        if differing := [name for name in fingerprint if theirs.get(name) != fingerprint[name]]:
            raise ValueError(
                f"The study '{self.study.study_name}' holds the trials of another task: it differs "
                f"in its {' and '.join(differing)}. Pass another `study_name`."
            )
        self.study.set_user_attr("task", fingerprint)

    def _trials(self, *states: str) -> list[Any]:
        return self.study.get_trials(deepcopy=False, states=[self._states[s] for s in states])

    def entries(self) -> list[Entry]:
        """The trials that were trained, oldest first."""
        finished = map(self._entry, self._trials("COMPLETE", "PRUNED"))
        return [entry for entry in finished if entry.state != REPEAT]

    def _entry(self, trial: Any) -> Entry:
        notes = trial.user_attrs
        values = (value for _, value in sorted(trial.intermediate_values.items()))
        return Entry(
            trial.number,
            notes["outcome"],
            Plan(notes["params"], notes["seed"], notes.get("in_place", False), notes.get("moves")),
            self._to_value * trial.value if trial.state == self._states.COMPLETE else None,
            notes.get("epochs", 0),
            notes.get("reason"),
            tuple(self._sign * self._to_value * value for value in values),
            notes.get("hit_cap", False),
        )

    def leaders(self, count: int) -> list[Entry]:
        """The best trials, best first."""
        scored = [(self._sign * e.score, e) for e in self.entries() if e.score is not None]
        return [entry for _, entry in sorted(scored, key=lambda pair: pair[0])[:count]]

    @property
    def advice(self) -> dict[str, Any]:
        """What the trial of the unchanged model measured, in whichever process it ran."""
        return dict(self.study.user_attrs.get("advice", {}))

    def record_advice(self, advice: dict[str, Any]) -> None:
        self.study.set_user_attr("advice", advice)

    def begin(self, openings: dict[int | str, dict[str, Any]]) -> Any:
        """The next trial: one that is enqueued, else an opening that has not run, else a draw."""
        while True:
            missing = [key for key in openings if not self._trials_of(key)]
            if missing and not self._trials("WAITING"):
                self.study.enqueue_trial(openings[missing[0]], {"opening": missing[0]})
            trial = self.study.ask()
            opening = trial.user_attrs.get("opening")
            if opening is None or trial.number == min(self._trials_of(opening), default=-1):
                return trial
            # Another process enqueued the same opening at the same moment.
            self.abandon(trial)

    def _trials_of(self, opening: int | str) -> list[int]:
        return [
            trial.number
            for trial in self._trials("WAITING", "RUNNING", "COMPLETE", "PRUNED")
            if trial.user_attrs.get("opening") == opening
            and not (trial.state == self._states.RUNNING and trial.number in self._left_running)
        ]

    def report(self, trial: Any, score: float, epoch: int) -> None:
        with self._unless_finished(trial):
            trial.report(self._to_value * score, epoch)

    def finish(self, trial: Any, entry: Entry) -> None:
        notes = {"outcome": entry.state, "epochs": entry.epochs, "reason": entry.reason}
        notes["hit_cap"] = entry.hit_cap
        with self._unless_finished(trial):
            for name, value in {**notes, **dataclasses.asdict(entry.plan)}.items():
                trial.set_user_attr(name, value)
            if entry.score is None:
                self.study.tell(trial, state=self._states.PRUNED)
            else:
                self.study.tell(trial, self._to_value * entry.score)

    @contextlib.contextmanager
    def _unless_finished(self, trial: Any) -> Iterator[None]:
        """Ignores a write to a finished trial: SQLite can hand one trial to two processes."""
        try:
            yield
        except RuntimeError, ValueError:
            finished = self._trials("COMPLETE", "PRUNED", "FAIL")
            if all(other.number != trial.number for other in finished):
                raise

    def abandon(self, trial: Any) -> None:
        """Ends a trial so that it does not count. If it was an opening, that is run again."""
        self.study.tell(trial, state=self._states.FAIL, skip_if_finished=True)


def _open_study(optuna: Any, storage: Any, name: str, direction: str) -> Any:
    create = functools.partial(
        optuna.create_study,
        storage=storage,
        study_name=name,
        direction=direction,
        load_if_exists=True,
    )
    try:
        return create()
    except Exception:
        # Processes that start together race to create the tables. A real fault recurs.
        time.sleep(2)
        return create()
