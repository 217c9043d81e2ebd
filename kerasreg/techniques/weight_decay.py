"""The optimizer's decoupled weight decay, on kernels only."""

import dataclasses
from collections.abc import Sized
from typing import Any, ClassVar

from kerasreg._core import checks
from kerasreg._core.anatomy import is_kernel, kernels
from kerasreg._core.keras_internals import decay_only
from kerasreg._core.optimizer_parts import (
    decay_settings,
    is_spared_decay,
    leaf_optimizers,
    spare_decay,
    updated_by,
)
from kerasreg.techniques.edits import Edits
from kerasreg.techniques.hooks import Hooks
from kerasreg.techniques.profile import Profile
from kerasreg.techniques.target import Target, no_place
from kerasreg.techniques.technique import Changes, Technique


@dataclasses.dataclass
class WeightDecay(Technique):
    weight_decay: float

    unused: ClassVar = {"decays": False}

    def __post_init__(self) -> None:
        self.weight_decay = checks.non_negative("weight_decay", self.weight_decay)

    def _check(self, target: Target) -> None:
        if getattr(target.model, "optimizer", None) is None:
            raise ValueError("`weight_decay` belongs to the optimizer: compile the model first.")
        if self.weight_decay and not any(kernel.trainable for kernel in kernels(target.model)):
            raise no_place("weight_decay", "the model has no trainable kernel.")

    def train(self, target: Target, hooks: Hooks) -> Changes:
        self._check(target)
        weights = [kernel for kernel in kernels(target.model) if kernel.trainable]
        for optimizer in leaf_optimizers(target.model.optimizer, target.model.trainable_variables):
            self._decay_with(
                optimizer, updated_by(optimizer, target.model.optimizer, weights), hooks
            )
        return [(f"weight decay {self.weight_decay:g} on", [f"{len(weights)} kernels"])]

    def _decay_with(self, optimizer: Any, weights: list[Any], hooks: Hooks) -> None:
        decayed = [weight for weight in weights if not is_spared_decay(optimizer, weight)]
        own = decay_settings(optimizer)
        rates = dict.fromkeys(own, self._rate(decayed))
        hooks.shadow(optimizer, **rates, **decay_only(optimizer, decayed))
        # A file that is saved meanwhile gets the optimizer's own settings.
        hooks.route(optimizer, "get_config", lambda get: _with_settings(get(), own))

    def edit(self, target: Target, edits: Edits) -> None:
        self._check(target)
        model = target.model
        weights = [kernel for kernel in kernels(model) if kernel.trainable]
        others = [weight for weight in model.weights if not is_kernel(weight)]
        for optimizer in leaf_optimizers(model.optimizer, model.trainable_variables):
            rate = self._rate(updated_by(optimizer, model.optimizer, weights))
            vars(optimizer).update(dict.fromkeys(decay_settings(optimizer), rate))
            spare_decay(optimizer, others)

    def _rate(self, decayed: Sized) -> float | None:
        """The rate to set. None if nothing decays, as a rate would then fail on PyTorch."""
        return self.weight_decay if len(decayed) else None

    @staticmethod
    def suggest(trial: Any, profile: Profile) -> dict[str, Any]:
        if not trial.suggest_categorical("decays", [False, True]):
            return {}
        return {"weight_decay": trial.suggest_float("weight_decay", 1e-2, 10.0, log=True)}


def _with_settings(config: dict[str, Any], settings: dict[str, Any]) -> dict[str, Any]:
    """The config with these settings. `Proximal` keeps them in that of the optimizer it wraps."""
    (config["optimizer"]["config"] if "optimizer" in config else config).update(settings)
    return config
