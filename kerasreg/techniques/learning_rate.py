"""The optimizer's learning rate. Averaged weights and ensembles do best at a higher one."""

import dataclasses

import keras

from kerasreg._core import checks
from kerasreg._core.optimizer_parts import constant_rate, unscaled
from kerasreg.techniques.edits import Edits
from kerasreg.techniques.target import Target, no_place
from kerasreg.techniques.technique import Technique


def set_rate(model: keras.Model, rate: float) -> None:
    if constant_rate(model) is None:
        raise no_place("learning_rate", "it needs a compiled model with one constant rate.")
    unscaled(model.optimizer).learning_rate = rate


@dataclasses.dataclass
class LearningRate(Technique):
    learning_rate: float

    def __post_init__(self) -> None:
        self.learning_rate = checks.number(
            "learning_rate", self.learning_rate, "a number > 0", lambda rate: rate > 0
        )

    def edit(self, target: Target, edits: Edits) -> None:
        set_rate(target.model, self.learning_rate)
