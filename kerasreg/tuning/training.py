"""Trains one trial: a model for each split of the data, given up early if it has no prospects."""

import dataclasses
import math
from collections.abc import Callable, Sequence
from typing import Any

import keras
import numpy as np

from kerasreg._core.copying import strategy_scope
from kerasreg._core.streaming import streamed
from kerasreg.callbacks import EarlyStopping
from kerasreg.callbacks.early_stopping import companions
from kerasreg.diagnosis.remedies import Remedy
from kerasreg.tuning.plan import Plan
from kerasreg.tuning.splits import Split, Splits

_WARM_UP_EPOCHS = 5
# A trial is credited with keeping its pace of the last few epochs for twice as many more.
_PACE_EPOCHS = 2
_CREDIT = 2


@dataclasses.dataclass(frozen=True)
class Trained:
    """How a trial ended. Only a complete one has a score and models.

    `plan` is the one that was followed. `hit_cap` says that `epochs` ran out before patience did.
    """

    plan: Plan
    state: str
    epochs: int = 0
    score: float | None = None
    models: Sequence[keras.Model] = ()
    reason: str | None = None
    hit_cap: bool = False


@dataclasses.dataclass(frozen=True)
class Trainer:
    """Trains and scores every trial in the same way.

    `stopping` holds the arguments of `EarlyStopping`. `input_shape` is for a Sequential model that
    has no `Input`. `sign` is 1 where a lower score is better, and -1 where a higher one is.
    """

    build_model: Callable[[], keras.Model]
    input_shape: tuple[int | None, ...] | None
    splits: Splits
    stopping: dict[str, Any]
    sign: int
    fit_arguments: dict[str, Any]

    def new_model(self) -> keras.Model:
        model = self.build_model()
        if self.input_shape:
            with strategy_scope(model):
                model.build(self.input_shape)
        return model

    def train(
        self,
        plan: Plan,
        on_advice: Callable[[Remedy], None] | None = None,
        **pruning_arguments: Any,
    ) -> Trained:
        """Trains a model on each split.

        Only the first split can be pruned, because the rivals' curves are from that one. It also
        measures the callback's advice, if there is an `on_advice` to receive it.
        """
        models, scores, epochs, hit_cap = [], [], 0, False
        for index, split in enumerate(self.splits):
            keras.utils.set_random_seed(plan.seed + index)
            reseeded = dataclasses.replace(plan, seed=plan.seed + index)
            followed, model = reseeded.prepare(self.new_model())
            plan = dataclasses.replace(followed, seed=plan.seed)
            # It validates in `fit`'s place, which saves a pass over the data.
            stopper = EarlyStopping(**self.stopping, validation_data=split.validation, report=False)
            stopper._measures_advice = on_advice is not None and index == 0
            pruning = Pruning(stopper, self.sign, **({} if index else pruning_arguments))
            with strategy_scope(model), followed.training(model):
                # The advice counts the rows of `fit`'s arrays, which a stream would hide.
                may_stream = bool(plan.params) or index > 0
                ran = self._fit(model, split, [stopper, pruning], may_stream)
            if on_advice and index == 0 and stopper.diagnosis and stopper.diagnosis._remedy:
                on_advice(stopper.diagnosis._remedy)
            epochs += ran
            hit_cap |= ran >= self.fit_arguments["epochs"] and not stopper.stopped_epoch
            if pruning.is_pruned or stopper.best is None:
                return Trained(plan, "pruned" if pruning.is_pruned else "diverged", epochs)
            models.append(model)
            scores.append(stopper.best)
        return Trained(plan, "complete", epochs, float(np.mean(scores)), models, hit_cap=hit_cap)

    def _fit(self, model: keras.Model, split: Split, ours: list[Any], may_stream: bool) -> int:
        arguments = {
            **self.fit_arguments,
            **{"x": split.x, "y": split.y, "sample_weight": split.sample_weight, "verbose": 0},
            "callbacks": [*ours, *companions(self.fit_arguments.get("callbacks"))],
        }
        if not may_stream:
            return len(model.fit(**arguments).epoch)
        with streamed(model, arguments) as fast:
            return len(model.fit(**fast).epoch)


def is_hopeless(costs: Sequence[float], rivals: Sequence[Sequence[float]]) -> bool:
    """Whether a trial trails all its rivals, and is not catching up.

    Each sequence holds a trial's lowest cost so far, epoch by epoch.
    """
    if not rivals or len(costs) < _WARM_UP_EPOCHS:
        return False
    prospect = costs[-1] - _CREDIT * (costs[-1 - _PACE_EPOCHS] - costs[-1])
    return all(prospect > rival[min(len(costs), len(rival)) - 1] for rival in rivals)


class Pruning(keras.callbacks.Callback):
    """Ends a trial that has diverged or is hopeless.

    `sign` turns the stopper's score into a cost, and `report` is told each epoch's score.
    """

    def __init__(
        self,
        stopper: EarlyStopping,
        sign: int,
        rivals: Sequence[Sequence[float]] = (),
        report: Callable[[float, int], None] = lambda score, epoch: None,
    ) -> None:
        super().__init__()
        self._stopper, self._sign, self._rivals, self._report = stopper, sign, rivals, report
        self._costs: list[float] = []
        self.is_pruned = False

    def on_epoch_end(self, epoch: int, logs: Any = None) -> None:
        best = self._stopper.best
        if best is not None:
            self._report(best, epoch)
            self._costs.append(self._sign * best)
            if not self.model.stop_training and is_hopeless(self._costs, self._rivals):
                self.is_pruned = True
        if self.is_pruned or not math.isfinite(logs.get("loss", 0.0)):
            self.model.stop_training = True
