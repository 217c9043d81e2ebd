"""Ends a trial that has diverged, or that has no prospect of joining the best."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import keras

from kerasreg.callbacks import EarlyStopping

_WARM_UP_EPOCHS = 8
# A trial is credited with keeping its pace of the last few epochs for twice as many more.
_PACE_EPOCHS = 4
_CREDIT = 2


def is_hopeless(costs: Sequence[float], rivals: Sequence[Sequence[float]]) -> bool:
    """Each sequence holds a trial's lowest cost so far, epoch by epoch."""
    if not rivals or len(costs) < _WARM_UP_EPOCHS:
        return False
    prospect = costs[-1] - _CREDIT * (costs[-1 - _PACE_EPOCHS] - costs[-1])
    return all(prospect > rival[min(len(costs), len(rival)) - 1] for rival in rivals)


class Pruning(keras.callbacks.Callback):
    """`sign` turns the stopper's score into a cost, and `report` is told each epoch's score."""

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
