"""What `tune` tries on a model: a few fixed mixes, called openings, and then the sampler's draws.

Optuna's sampler weighs parameters together only if every trial has them. So the unchanged model
and the openings are also given a value for each parameter.
"""

import dataclasses
from typing import Any

import keras

from kerasreg._core.anatomy import walk
from kerasreg._core.optimizer_parts import constant_rate, unscaled
from kerasreg.layers.member_dense import MemberDense
from kerasreg.optimizers import Proximal
from kerasreg.surgery.regularize import regularize
from kerasreg.techniques.catalogue import TECHNIQUES
from kerasreg.techniques.dropconnect import DropConnectTechnique
from kerasreg.techniques.edits import CannotCopy
from kerasreg.techniques.feature_penalty import FeaturePenalty
from kerasreg.techniques.penalty import Penalty
from kerasreg.techniques.profile import Profile
from kerasreg.techniques.target import NothingToRegularize
from kerasreg.tuning.plan import ONLY_IN_A_COPY

_NOTHING = {
    **{name: value for technique in TECHNIQUES for name, value in technique.unused.items()},
    **{"ensemble": 1, "mixing": "none"},
}
_MIXINGS = {"none": {}, "mixup": {"mixup": 0.4}, "mixup or cutmix": {"mixup": 0.4, "cutmix": 1.0}}
_SLOWEST, _FASTEST = 0.3, 20.0

# The keys of two openings: the model as it is, and as the report on that trial advises.
UNCHANGED, ADVISED = 0, "advised"

# In an opening, "pace" is a multiple of the model's own learning rate, and "moves" switches on
# every augmentation that the callback found to keep the labels true.
_FOR_ENSEMBLES: tuple[dict[str, Any], ...] = (
    {"ensemble": 16, "dropout": 0.1, "feature_penalty": 1e-3, "pace": 3},
    {"ensemble": 16, "pace": 10},
    {"ensemble": 8, "dropout": 0.2, "feature_penalty": 1e-2, "pace": 3},
    {"ensemble": 16, "dropout": 0.1, "feature_penalty": 3e-3, "pace": 10},
    {"ensemble": 8, "feature_penalty": 1e-3, "normalization": "batch", "pace": 5},
    {"ensemble": 16, "feature_penalty": 2e-4, "pace": 5, "decays": True, "weight_decay": 0.1},
    {"ensemble": 8, "dropout": 0.4, "feature_penalty": 3e-3, "pace": 5},
    {"ensemble": 8, "feature_penalty": 3e-2, "pace": 5},
    {"ensemble": 8, "dropout": 0.1, "feature_penalty": 3e-4, "normalization": "layer", "pace": 5},
)
_FOR_IMAGES: tuple[dict[str, Any], ...] = (
    {"moves": True, "mixing": "mixup or cutmix"},
    {"moves": True, "dropout": 0.2},
    {"moves": True, "mixing": "mixup"},
    {"moves": True, "dropout": 0.2, "pace": 3},
)
_FOR_ANY_MODEL: tuple[dict[str, Any], ...] = (
    {"dropout": 0.3},
    {"penalty": "l2", "l2": 1e-2},
    {"dropout": 0.1, "feature_penalty": 1e-3, "pace": 3},
    {"dropconnect": 0.3, "dropconnect_inference": "mean"},
    {"penalty": "l1", "l1": 1e-3},
    {"dropout": 0.5, "normalization": "batch", "penalty": "l2", "l2": 1e-3},
    {"dropout": 0.2, "decays": True, "weight_decay": 1.0},
)


@dataclasses.dataclass(frozen=True)
class Proposals:
    """The techniques that have a place in one model, and how to draw a mix of them.

    `advised` and `moves` are measured in the trial of the unchanged model, and are None until then:
    the advice's arguments, and the augmentations that passed, as `Plan` holds them.
    """

    profile: Profile
    learning_rate: float | None
    can_copy: bool
    has_members: bool
    has_columns: bool
    needs_l1: bool
    advised: dict[str, Any] | None = None
    moves: dict[str, Any] | None = None

    @classmethod
    def of(cls, model: keras.Model, profile: Profile) -> Proposals:
        """The proposals for a model, found by trying `regularize` on it."""
        if type(model).call is keras.Model.call:
            # With only a `train_step`, it has no pass to put noise in.
            profile = dataclasses.replace(profile, has_hidden_layer=False)
        ensemble = None if profile.image_channels else _copy(model, ensemble=2)
        parts = walk(ensemble) if ensemble else []
        optimizer = unscaled(model.optimizer)
        return cls(
            profile,
            constant_rate(model),
            can_copy=bool(ensemble or _copy(model, normalization="layer")),
            has_members=any(isinstance(part, MemberDense) and part.shared for part in parts),
            has_columns=not profile.image_channels and _has_columns(model),
            needs_l1=isinstance(optimizer, Proximal),
        )

    def openings(self) -> dict[int | str, dict[str, Any]]:
        """Each opening's values for Optuna, in the order in which to run them."""
        if self.has_members:
            mixes = [*_FOR_ENSEMBLES, _FOR_ANY_MODEL[0]]
        else:
            mixes = [*(_FOR_IMAGES if self.profile.image_channels else ()), *_FOR_ANY_MODEL]
        openings: dict[int | str, dict[str, Any]] = {UNCHANGED: self._values_of({})}
        if self.advised:
            openings[ADVISED] = self._values_near(self.advised)
        return openings | {number: self._values_of(mix) for number, mix in enumerate(mixes, 1)}

    def _values_of(self, mix: dict[str, Any]) -> dict[str, Any]:
        own = {
            "dropout": min(round(self.profile.dropout, 1), 0.7),
            "dropconnect": min(round(self.profile.dropconnect, 1), 0.5),
        }
        values = {**_NOTHING, **own, **mix}
        values |= dict.fromkeys(self.moves or (), values.pop("moves", False))
        pace = values.pop("pace", 1)
        return (
            {"learning_rate": pace * self.learning_rate, **values} if self.learning_rate else values
        )

    def _values_near(self, arguments: dict[str, Any]) -> dict[str, Any]:
        """The point of the search space that is most like these arguments."""
        mixing = " or ".join(name for name in ("mixup", "cutmix") if arguments.get(name))
        switches = {
            "penalty": " ".join(name for name in ("l1", "l2") if arguments.get(name)),
            "decays": bool(arguments.get("weight_decay")),
            "mixing": mixing,
            "moves": "augmentation" in arguments,
        }
        nearest = _Nearest(self._values_of({**arguments, **switches}))
        self.draw(nearest)
        return nearest.params

    def unchanged(self) -> dict[str, Any]:
        """The mix that asks for just what the model has already."""
        return self.draw(_Nearest(self._values_of({})))

    def draw(self, trial: Any) -> dict[str, Any]:
        """A trial's arguments. They are rounded, so that the printed call is the one that ran."""
        params: dict[str, Any] = {}
        if self.has_members and (size := trial.suggest_categorical("ensemble", [1, 8, 16])) > 1:
            params["ensemble"] = size
        moves = [c for c in self.moves or () if trial.suggest_categorical(c, [False, True])]
        params |= {"augmentation": moves} if moves else {}
        if self.profile.image_channels:
            params |= _MIXINGS[trial.suggest_categorical("mixing", list(_MIXINGS))]
        # An ensemble has less need of these two, and they would slow it down.
        skipped: set[type] = {Penalty, DropConnectTechnique} if "ensemble" in params else set()
        skipped |= set() if self.has_columns else {FeaturePenalty}
        for technique in TECHNIQUES:
            if technique not in skipped:
                params |= technique.suggest(trial, self.profile)
        if self.learning_rate:
            low, high = _SLOWEST * self.learning_rate, _FASTEST * self.learning_rate
            rate = trial.suggest_float("learning_rate", low, high, log=True)
            params |= {} if rate == self.learning_rate else {"learning_rate": rate}
        return {
            name: float(f"{value:.2g}") if isinstance(value, float) else value
            for name, value in params.items()
            if self._matters(name, value, params)
        }

    def _matters(self, name: str, value: Any, params: dict[str, Any]) -> bool:
        if name in ONLY_IN_A_COPY and not self.can_copy:
            return False
        if name == "l2" and self.needs_l1:
            # Alone it would replace the penalty that `Proximal` acts on.
            return "l1" in params
        if name == "dropconnect_inference":
            return bool(value != "mean")
        # A rate of zero is worth stating only where it removes something.
        return bool(value or getattr(self.profile, name, None))


@dataclasses.dataclass
class _Nearest:
    """Stands in for an Optuna trial. It answers with the allowed value nearest to that wanted."""

    wanted: dict[str, Any]
    params: dict[str, Any] = dataclasses.field(default_factory=dict)

    def suggest_categorical(self, name: str, choices: list[Any]) -> Any:
        value = self.wanted.get(name)
        return self.params.setdefault(name, value if value in choices else choices[0])

    def suggest_float(
        self, name: str, low: float, high: float, step: float | None = None, log: bool = False
    ) -> float:
        value = min(max(self.wanted.get(name, low), low), high)
        return float(self.params.setdefault(name, round(value / step) * step if step else value))


def _copy(model: keras.Model, **arguments: Any) -> keras.Model | None:
    try:
        return regularize(model, **arguments)
    except NothingToRegularize:
        return None


def _has_columns(model: keras.Model) -> bool:
    try:
        regularize(model, feature_penalty=1.0)
    except NothingToRegularize as error:
        # `recipe` can do what a copy cannot.
        return isinstance(error, CannotCopy)
    return True
