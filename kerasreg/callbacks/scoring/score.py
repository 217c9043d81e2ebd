"""How a set of weights does on a set of examples."""

import dataclasses
import math
from typing import Any

import keras
import numpy as np

from kerasreg._core.anatomy import walk
from kerasreg.callbacks.scoring.temperature import Calibration


@dataclasses.dataclass(frozen=True)
class Score:
    # What `evaluate` would return: the loss with penalties and without class weights, and metrics.
    logs: dict[str, Any]
    # With class weights and without penalties.
    loss: float
    penalty: float
    # The same loss at a mean sample weight of 1, so that two sets can be compared.
    comparable: float
    calibration: Calibration | None = None
    # False if the loss of the logits is not the model's loss, which rules calibration out.
    logits_agree: bool = True

    @property
    def calibrated(self) -> float:
        if self.calibration is None or not self.calibration.loss < self.loss:
            return self.loss
        return self.calibration.loss


def is_close(ours: Any, theirs: Any, tolerance: float) -> bool:
    """Whether two scores agree. Any two that are not finite do."""
    ours, theirs = float(np.sum(ours)), float(np.sum(theirs))
    if not (math.isfinite(ours) and math.isfinite(theirs)):
        return not (math.isfinite(ours) or math.isfinite(theirs))
    return abs(ours - theirs) <= tolerance * max(abs(theirs), 0.01)


def rounding_of(model: keras.Model) -> float:
    """The relative error that rounding may put between two ways to compute the model's loss."""
    is_half = any("16" in layer.compute_dtype for layer in walk(model))
    return 2e-2 if is_half else 2e-4
