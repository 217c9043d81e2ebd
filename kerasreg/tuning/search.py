"""Runs the trials of `tune`, and keeps the models of the best few."""

import dataclasses
import functools
import gc
from collections.abc import Callable, Sequence
from typing import Any

import keras
import numpy as np

from kerasreg._core.scopes import preserved_generators
from kerasreg.diagnosis.remedies import Remedy
from kerasreg.techniques.target import NothingToRegularize
from kerasreg.tuning.journal import REPEAT, Entry, Journal
from kerasreg.tuning.plan import Plan, label
from kerasreg.tuning.proposals import ADVISED, UNCHANGED, Proposals
from kerasreg.tuning.result import TuneResult
from kerasreg.tuning.training import Trained, Trainer

# Leaves each fold of each trial a seed of its own.
_SEEDS_PER_TRIAL = 100
_LARGE = 1_000_000
# The ensemble's trials may on average be this much worse than the best. For a convex loss, their
# averaged predictions are then no worse than that either.
_MOST_EXCESS = 0.1


@dataclasses.dataclass
class Search:
    """The loop of trials. It holds the trained models of the best `keep`."""

    journal: Journal
    proposals: Proposals
    trainer: Trainer
    keep: int
    seed: int
    verbose: bool
    _kept: dict[int, Trained] = dataclasses.field(default_factory=dict)

    def run(self, trials: int) -> None:
        try:
            while len(self.journal.entries()) < trials:
                entry = self._run_trial()
                if self.verbose and entry.state != REPEAT:
                    self._announce(entry, trials)
                if self._holds_large_models():
                    gc.collect()
        except KeyboardInterrupt:
            if not self.journal.leaders(1):
                raise

    def _holds_large_models(self) -> bool:
        """Whether to free dropped models at once. They hold cycles, which Python frees late."""
        models = (model for kept in self._kept.values() for model in kept.models)
        return any(model.count_params() > _LARGE for model in models)

    def _informed(self) -> Proposals:
        """The proposals, with the advice once any process has measured it."""
        return dataclasses.replace(self.proposals, **self.journal.advice)

    def _run_trial(self) -> Entry:
        trial = self.journal.begin(self._informed().openings())
        try:
            trained = self._train(trial)
        except BaseException:
            self.journal.abandon(trial)
            raise
        outcome = trained.state, trained.plan, trained.score, trained.epochs, trained.reason
        entry = Entry(trial.number, *outcome, hit_cap=trained.hit_cap)
        self._kept[trial.number] = trained
        self.journal.finish(trial, entry)
        leading = {leader.number for leader in self.journal.leaders(self.keep)}
        self._kept = {number: kept for number, kept in self._kept.items() if number in leading}
        return entry

    def _train(self, trial: Any) -> Trained:
        proposals = self._informed()
        params = proposals.draw(trial)
        report = functools.partial(self.journal.report, trial)
        opening = trial.user_attrs.get("opening")
        if opening == UNCHANGED:
            # An error here is not the search's doing, so it is raised.
            plan = Plan({}, self.seed, in_place=not proposals.can_copy)
            return self.trainer.train(plan, on_advice=self._record_advice, report=report)
        if opening == ADVISED:
            params = proposals.advised or {}
        seed = (self.seed + _SEEDS_PER_TRIAL * (trial.number + 1)) % 2**31
        plan = Plan(params, seed, moves=proposals.moves)
        earlier = [entry.plan.params for entry in self.journal.entries()]
        if params in ({}, proposals.unchanged(), *earlier):
            return Trained(plan, REPEAT)
        leaders = self.journal.leaders(self.keep)
        rivals = [e.costs for e in leaders if e.costs] if len(leaders) == self.keep else []
        try:
            return self.trainer.train(plan, rivals=rivals, report=report)
        except Exception as error:
            state = "unsuitable" if isinstance(error, NothingToRegularize) else "failed"
            return Trained(plan, state, reason=f"{type(error).__name__}: {error}")

    def _record_advice(self, remedy: Remedy) -> None:
        moves = {m.code: keras.saving.serialize_keras_object(m.layer()) for m in remedy.moves}
        advised = {**({"augmentation": list(moves)} if moves else {}), **remedy.arguments}
        self.journal.record_advice({"advised": advised, "moves": moves})

    def _announce(self, entry: Entry, trials: int) -> None:
        monitor = self.trainer.stopping["monitor"]
        outcome = entry.state if entry.score is None else f"{monitor} {entry.score:.4g}"
        outcome += ", stopped by `epochs`" if entry.hit_cap else ""
        place = len(self.journal.entries())
        print(f"Trial {place}/{trials}: {outcome} ({label(entry.plan.params)})", flush=True)
        if entry.reason:
            print(f"  {entry.reason}", flush=True)

    def result(self, average: Callable[[list[keras.Model]], keras.Model]) -> TuneResult:
        leaders = self.journal.leaders(self.keep)
        if not leaders:
            raise RuntimeError(
                "No trial finished with a finite score. Check that the loss suits the targets and "
                "that the data is scaled, or lower the learning rate."
            )
        winner = self._trained(leaders[0])
        if winner.score is None:
            raise RuntimeError("The study's best trial diverged when it was trained again.")
        table = [
            {
                "trial": place + 1,
                "state": entry.state,
                "score": entry.score,
                "epochs": entry.epochs,
                "hit_cap": entry.hit_cap,
                "params": entry.plan.params,
                "reason": entry.reason,
            }
            for place, entry in enumerate(self.journal.entries())
        ]
        return TuneResult(
            model=winner.models[0],
            params=winner.plan.arguments(),
            score=winner.score,
            trials=table,
            study=self.journal.study,
            call=winner.plan.code(self.trainer.input_shape),
            seed=winner.plan.seed,
            monitor=self.trainer.stopping["monitor"],
            _leading_models=functools.partial(
                self._models_of, _worth_averaging(leaders, self.trainer.sign)
            ),
            _average=average,
        )

    def _trained(self, entry: Entry) -> Trained:
        """The entry's models. Those that another process or call made are trained again."""
        if entry.number not in self._kept:
            with preserved_generators():
                self._kept[entry.number] = self.trainer.train(entry.plan)
        return self._kept[entry.number]

    def _models_of(self, entries: Sequence[Entry]) -> list[keras.Model]:
        return [model for entry in entries for model in self._trained(entry).models]


def _worth_averaging(leaders: list[Entry], sign: int) -> list[Entry]:
    """The best trials, without any that would drag their average down."""
    scores = np.array([entry.score for entry in leaders])
    # For a metric such as accuracy, what counts is how far it falls short of 1.
    costs = 1 - scores if sign == -1 and scores[0] <= 1 else sign * scores
    excess = np.cumsum(costs - costs[0]) / np.arange(1, len(costs) + 1)
    return leaders[: np.sum(excess <= _MOST_EXCESS * abs(costs[0]))]
