"""Chooses a remedy for overfitting, and its strength, from what was measured on the model.

Every rule here won on tasks that it was not written for: see `benchmarks/advice.py`.
"""

import dataclasses
import inspect
from typing import Any

import keras
import numpy as np

from kerasreg._core.anatomy import float_kernels, is_stock
from kerasreg.diagnosis.model_facts import ModelFacts
from kerasreg.diagnosis.trials import Move, Trials

# A gap below this share of the validation loss leaves nothing for a remedy to win.
SMALL_GAP = 0.08
# Above this share, a table's network has capacity to spare.
_WIDE_GAP = 0.25
_MANY_ROWS = 4000
# A penalty is changed only by this factor or more, as the gap is too noisy for a finer step.
_STEP = 2.0
# A deep model's kernels are mostly their random start, which a penalty removes at no cost.
_DEEP_FACTOR = 2.0
_PENALTIES = ("l1", "l2", "feature_penalty")
_STRENGTHS = (*_PENALTIES, "weight_decay", "dropout", "dropconnect", "mixup", "cutmix")
_ADAM_DEFAULT = 1e-3


@dataclasses.dataclass(frozen=True)
class KernelSizes:
    """What the penalties would add up over the trainable kernels, at a strength of 1."""

    squares: float
    magnitudes: float
    # The norms of the weights that leave each input column.
    columns: float

    @classmethod
    def of(cls, model: keras.Model) -> KernelSizes:
        squares = magnitudes = columns = 0.0
        for kernel in float_kernels(model):
            if kernel.trainable:
                values = np.abs(kernel.numpy(), dtype="float32").reshape(kernel.shape[0], -1)
                norms = np.linalg.norm(values, axis=1)
                squares += float(norms @ norms)
                magnitudes += float(values.sum())
                if kernel.name != "embeddings":
                    columns = columns or float(norms.sum())
        return cls(squares, magnitudes, columns)


@dataclasses.dataclass(frozen=True)
class Measurements:
    """The restored weights, measured. Losses are in inference mode and without penalties."""

    train_loss: float
    val_loss: float
    constant_loss: float | None
    # What the model's own regularizers add to the loss.
    penalty: float
    training_examples: int | None
    # Whether any output has a loss other than a classifier's.
    regresses: bool
    sizes: KernelSizes
    trials: Trials = dataclasses.field(default_factory=Trials)

    @property
    def gap(self) -> float:
        return self.val_loss - self.train_loss

    @property
    def gap_share(self) -> float:
        """Zero for a loss that can be negative, such as a density's, whose ratios mean nothing."""
        return self.gap / self.val_loss if min(self.train_loss, self.val_loss) > 0 else 0.0


@dataclasses.dataclass(frozen=True)
class Remedy:
    """Arguments for `recipe`, or for `regularize` if they ask for an ensemble."""

    arguments: dict[str, Any]
    # The `augmentation` argument.
    moves: tuple[Move, ...] = ()

    @property
    def slowdown(self) -> int:
        """About how many times as many epochs the model then needs."""
        if self.moves:
            return 8 if "mixup" in self.arguments else 5
        return 3 if "dropconnect" in self.arguments else 2

    @property
    def code(self) -> str:
        parts = [f"{name}={_as_code(name, value)}" for name, value in self.arguments.items()]
        if self.moves:
            parts.insert(0, f"augmentation=[{', '.join(move.code for move in self.moves)}]")
        if "ensemble" in self.arguments:
            return f"kerasreg.regularize(build_model(), {', '.join(parts)})"
        return f"with kerasreg.recipe(model, {', '.join(parts)}):"


def choose(facts: ModelFacts, measured: Measurements) -> Remedy | None:
    """The remedy for a model that was trained without one, or None if none is known to help."""
    if measured.gap_share < SMALL_GAP or facts.ramp_end or facts.is_ensemble:
        return None
    if facts.suits_ensemble:
        # Members share one network's capacity, and many rows may need all of it.
        has_few_rows = (measured.training_examples or np.inf) <= _MANY_ROWS
        can_share = has_few_rows or measured.gap_share > _WIDE_GAP
        return Remedy(_ensemble(facts, measured)) if can_share else None
    if measured.trials.moves:
        return Remedy(_beside_moves(facts, measured), measured.trials.moves)
    if facts.reads_text:
        # Nothing that was tried helps a model that pools its embeddings.
        is_suited = facts.recurrent and not measured.regresses
        arguments = _noise(facts, dropout=0.5, dropconnect=0.3) if is_suited else {}
    else:
        arguments = _penalty(facts, measured)
    return Remedy(arguments) if arguments else None


def next_step(facts: ModelFacts, measured: Measurements) -> Remedy | None:
    """The recipe to follow the running one, or None if that one needs no change."""
    running, fresh = facts.recipe or {}, choose(facts, measured)
    if fresh is None or "ensemble" in fresh.arguments:
        return fresh
    changes = {}
    for name, value in fresh.arguments.items():
        old = running.get(name) or 0
        if value >= _STEP * old or (name in _PENALTIES and value <= old / _STEP**2):
            changes[name] = value
    moves = () if running.get("augmentation") else fresh.moves
    if running.get("augmentation") and not changes.keys() & _PENALTIES:
        # The other arguments were chosen to go with the moves that we would have picked.
        return None
    return Remedy({**running, **changes}, moves) if changes or moves else None


def weaker(facts: ModelFacts) -> Remedy | None:
    """For a model that underfits: half the running recipe, or none of the model's own noise."""
    if facts.recipe is not None:
        halved = {name: value / 2 for name, value in facts.recipe.items() if name in _STRENGTHS}
        return Remedy({**facts.recipe, **halved}) if any(halved.values()) else None
    own = {"l2": facts.penalized, "dropconnect": facts.dropconnect, "dropout": facts.dropout}
    switched_off = {name: 0 for name, value in own.items() if value}
    return Remedy(switched_off) if switched_off else None


def _ensemble(facts: ModelFacts, measured: Measurements) -> dict[str, Any]:
    arguments: dict[str, Any] = {"ensemble": 16}
    # Dropout's noise would swamp the errors of a regression that is nearly exact.
    is_noisy = not measured.regresses or measured.val_loss > 0.1 * (
        measured.constant_loss or np.inf
    )
    if is_noisy and measured.gap_share > _WIDE_GAP:
        arguments |= _noise(facts, dropout=0.1)
    if measured.sizes.columns:
        # A prior counts for less the more rows there are.
        unit = (measured.constant_loss or measured.val_loss) if measured.regresses else 1.0
        most = unit / max(measured.training_examples or 10_000, 500)
        arguments["feature_penalty"] = _rounded(min(measured.gap / measured.sizes.columns, most))
    if facts.adam_rate == _ADAM_DEFAULT:  # A rate that the user has chosen is left alone.
        arguments["learning_rate"] = 3 * _ADAM_DEFAULT
    return arguments


def _beside_moves(facts: ModelFacts, measured: Measurements) -> dict[str, Any]:
    if measured.regresses:
        return {}
    # Mixing needs one image as the only input, and kernels that are free to learn from the blends.
    can_mix = facts.image_channels and not facts.has_frozen_kernels
    if not (measured.trials.are_photographs and can_mix):
        return _noise(facts, dropout=0.2)
    # Decay is multiplied by the learning rate, so under a higher one this would be too much.
    decay = {"weight_decay": 0.1} if (facts.adam_rate or 1) <= _ADAM_DEFAULT else {}
    return {"mixup": 0.4, "cutmix": 1.0, **decay, **_noise(facts, dropout=0.1)}


def _noise(facts: ModelFacts, **rates: float) -> dict[str, float]:
    """Those rates that have a place in the model, and are higher than its own."""
    if not facts.has_hidden_layer:
        return {}
    return {name: rate for name, rate in rates.items() if rate > getattr(facts, name)}


def _penalty(facts: ModelFacts, measured: Measurements) -> dict[str, float]:
    """By MacKay's evidence rule, the best penalty is about as large as the gap that it closes."""
    gap, sizes = measured.gap, measured.sizes
    # The new penalty would replace the model's own.
    if not sizes.squares or _STEP * measured.penalty > gap:
        return {}
    if facts.is_linear:
        return {"l1": _rounded(gap / sizes.magnitudes)}
    return {"l2": _rounded(_DEEP_FACTOR * gap / sizes.squares)}


def _rounded(strength: float) -> float:
    return float(f"{strength:.2g}")


def _as_code(name: str, value: Any) -> str:
    """A value as code. One that has no literal, such as a user's own layer, goes by `name`."""
    if isinstance(value, list | tuple):
        items = [_as_code(name, item) for item in value]
        return name if name in items else f"[{', '.join(items)}]"
    if isinstance(value, keras.Layer):
        return _layer_as_code(value) or name
    return repr(value) if isinstance(value, str | int | float) else name


def _layer_as_code(layer: keras.Layer) -> str | None:
    cls = type(layer)
    if not is_stock(cls) or getattr(keras.layers, cls.__name__, None) is not cls:
        return None
    defaults = {name: p.default for name, p in inspect.signature(cls.__init__).parameters.items()}
    config = {k: v for k, v in layer.get_config().items() if v != defaults.get(k, v)}
    given = (f"{k}={v!r}" for k, v in config.items() if k not in ("name", "data_format", "seed"))
    return f"keras.layers.{cls.__name__}({', '.join(given)})"
