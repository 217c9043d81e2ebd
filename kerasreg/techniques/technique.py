"""What a technique offers to `recipe`, `regularize` and `tune`."""

import dataclasses
from typing import Any, ClassVar

import keras

from kerasreg.techniques.edits import Edits
from kerasreg.techniques.hooks import Hooks
from kerasreg.techniques.profile import Profile
from kerasreg.techniques.target import Target

# What was changed and where, one pair to a printed line.
Changes = list[tuple[str, list[str]]]


@dataclasses.dataclass
class Technique:
    """The base of the techniques. Fields are arguments, and `__post_init__` checks them."""

    # The values of a `tune` trial that leave the technique out.
    unused: ClassVar[dict[str, Any]] = {}

    def random_layers(self) -> list[keras.Layer]:
        """Layers from outside the model that draw random numbers in training."""
        return []

    def compiles(self) -> bool:
        """Whether TensorFlow's XLA can compile what it adds to a training step."""
        return True

    def train(self, target: Target, hooks: Hooks) -> Changes:
        """Applies the technique in place, for `recipe`."""
        raise NotImplementedError

    def edit(self, target: Target, edits: Edits) -> None:
        """Applies the technique to a private copy, for `regularize`."""
        raise NotImplementedError

    @staticmethod
    def suggest(trial: Any, profile: Profile) -> dict[str, Any]:
        """Draws arguments for `regularize` from an Optuna trial."""
        return {}
