"""L1 and L2 penalties on the kernels."""

import dataclasses
from typing import Any, ClassVar

import keras

from kerasreg._core import checks
from kerasreg._core.anatomy import float_kernels, is_users, kernels, walk
from kerasreg._core.copying import reloaded
from kerasreg._core.keras_internals import KERNEL_REGULARIZER_ATTRIBUTES
from kerasreg._core.penalties import LayerPenalty
from kerasreg.layers import WeightPenalty
from kerasreg.regularizers import L1, L2, ElasticNet
from kerasreg.techniques.edits import CannotCopy, Edits
from kerasreg.techniques.feature_penalty import fitted, keeping_feature_penalty
from kerasreg.techniques.hooks import Hooks
from kerasreg.techniques.profile import Profile
from kerasreg.techniques.target import Target, no_place
from kerasreg.techniques.technique import Changes, Technique


@dataclasses.dataclass
class Penalty(Technique):
    l1: float | None = None
    l2: float | None = None

    unused: ClassVar = {"penalty": "none"}

    def __post_init__(self) -> None:
        l1 = checks.non_negative("l1", 0 if self.l1 is None else self.l1)
        l2 = checks.non_negative("l2", 0 if self.l2 is None else self.l2)
        self.regularizer: ElasticNet | None = None
        if l1 and l2:
            self.regularizer = ElasticNet(l1 + l2, l1_ratio=l1 / (l1 + l2))
        elif l1 or l2:
            self.regularizer = L1(l1) if l1 else L2(l2)

    def _require(self, found: object) -> None:
        if self.regularizer is not None and not found:
            raise no_place("a penalty", "no chosen layer has a trainable kernel.")

    def train(self, target: Target, hooks: Hooks) -> Changes:
        # A block may hold a kernel of its own, beside those of its layers.
        parts = [part for part in walk(target.model) if part in target.chosen]
        weights = {id(w): (w, part) for part in parts for w in _penalised(part) if w.trainable}
        self._require(weights)
        for weight, part in weights.values():
            hooks.penalize(weight, fitted(self.regularizer, hooks.penalty_of(weight), weight, part))
        given = (
            f"{n} {value:g}" for n, value in dataclasses.asdict(self).items() if value is not None
        )
        names = [layer.name for layer in target.chosen_layers()] or [target.model.name]
        return [(f"{' and '.join(given)} on", names)]

    def edit(self, target: Target, edits: Edits) -> None:
        layers = target.chosen_layers()
        self._require(layers)
        for layer in layers:
            had_penalty = any(weight.regularizer is not None for weight in _penalised(layer))
            if (self.regularizer is not None or had_penalty) and not edits.can_edit(layer):
                raise CannotCopy(f"A change of penalty on '{layer.name}' would be lost on saving.")
            stack = edits.stack(layer)
            is_saved = self._set_in_config(stack.core)
            for weight in _penalised(layer):
                weight.regularizer = fitted(self.regularizer, weight.regularizer, weight, layer)
            stack.wrappers.pop(WeightPenalty, None)
            if is_saved:
                continue
            penalty = keeping_feature_penalty(
                getattr(getattr(stack.core, "kernel", None), "regularizer", None), self.regularizer
            )
            if penalty is not None or (had_penalty and _loads_with_penalty(stack.core)):
                stack.wrappers[WeightPenalty] = {"regularizer": penalty or L2(0)}

    def _set_in_config(self, layer: keras.Layer) -> bool:
        """Sets each `kernel_regularizer` and its like. True if loading would restore them all."""
        is_known = not any(map(is_users, walk(layer)))
        covered: set[int] = set()
        for part in walk(layer):
            for name in KERNEL_REGULARIZER_ATTRIBUTES & vars(part).keys():
                penalty = self.regularizer if is_known else None
                vars(part)[name] = keeping_feature_penalty(vars(part)[name], penalty)
                covered.update(map(id, kernels(part)))
        return is_known and covered >= set(map(id, kernels(layer)))

    @staticmethod
    def suggest(trial: Any, profile: Profile) -> dict[str, Any]:
        penalty = trial.suggest_categorical("penalty", ["none", "l2", "l1", "l1 l2"])
        return {
            name: trial.suggest_float(name, low, high, log=True)
            for name, low, high in (("l1", 1e-6, 3e-2), ("l2", 1e-5, 3e-1))
            if name in penalty
        }


def _loads_with_penalty(layer: keras.Layer) -> bool:
    """Whether the layer's own code would put a penalty on its kernels when it is loaded."""
    loaded = reloaded(layer)
    return loaded is not None and any(w.regularizer is not None for w in _penalised(loaded))


def _penalised(layer: keras.Layer) -> list[keras.Variable]:
    """The kernels, but for those that carry a layer's own penalty, such as a KL term."""
    return [w for w in float_kernels(layer) if not isinstance(w.regularizer, LayerPenalty)]
