"""Tries augmentations on validation images, to find those that keep the labels true.

A move is made with the labels kept, and the trained model is scored on the result. One that keeps
labels true and pictures plausible hardly raises the loss (Gontijo-Lopes et al. 2020). The moves
are made in NumPy, because compiling Keras's layers would take longer than all the trials.
"""

import dataclasses
from collections.abc import Callable, Collection
from functools import partial
from typing import Any

import keras
import numpy as np

from kerasreg.techniques.inputs import channel_axis

# The most passes over the sample that `try_moves` makes.
PASSES = 7
# A move passes if it raises the loss by at most this share, ...
_MOST_RISE = 0.3
# ... and gives up at most this share of what the model gains over a constant prediction.
_MOST_GAIN_LOST = 1 / 3
# A model that gains less than this share of a constant's loss would let any move pass.
_LEAST_GAIN = 0.05
# As shares of the image's side, largest first.
_SHIFTS = (0.1, 0.04)

type Change = Callable[[np.ndarray, np.random.Generator], np.ndarray]


@dataclasses.dataclass(frozen=True)
class Move:
    """An augmentation that passed its trial, as the Keras layer that makes it."""

    class_name: str
    arguments: tuple[Any, ...]

    @property
    def _options(self) -> dict[str, str]:
        # Blending neighbouring pixels would blur the training images, and not the others.
        return {} if self.class_name == "RandomFlip" else {"interpolation": "nearest"}

    def layer(self) -> keras.Layer:
        return getattr(keras.layers, self.class_name)(*self.arguments, **self._options)

    @property
    def code(self) -> str:
        parts = [*map(repr, self.arguments), *(f"{k}={v!r}" for k, v in self._options.items())]
        return f"keras.layers.{self.class_name}({', '.join(parts)})".replace("'", '"')


@dataclasses.dataclass(frozen=True)
class Trial:
    name: str
    # The loss on the moved images, as a multiple of that on the unchanged ones. Of several
    # outputs, it is the one that suffers most.
    ratio: float
    passed: bool


@dataclasses.dataclass(frozen=True)
class Trials:
    """The trials that were made on a model's images, and what follows from them."""

    made: tuple[Trial, ...] = ()
    moves: tuple[Move, ...] = ()
    # Whether they behave as photographs do: in colour, upright, and alike when mirrored or shifted.
    are_photographs: bool = False

    def __str__(self) -> str:
        def listed(passed: bool) -> str:
            trials = (trial for trial in self.made if trial.passed is passed)
            return ", ".join(f"{trial.name} ({trial.ratio:.2f}x the loss)" for trial in trials)

        findings = ("Labels hold under", listed(True)), ("Ruled out:", listed(False))
        return " ".join(f"{start} {names}." for start, names in findings if names)


def try_moves(
    loss_after: Callable[[Callable[[np.ndarray], np.ndarray]], Any],
    shape: tuple[int, ...],
    gain: float | None,
    present: Collection[str],
) -> Trials:
    """Finds the moves that suit a model's images.

    Args:
        loss_after: The model's loss on a sample, after a change to its images. It has an entry
            for each output, as a class's loss could hide what a move does to a box's.
        shape: The shape of such a batch.
        gain: By how much the model's loss is lower than a constant prediction's, if that is known.
        present: The class names of the model's own layers. Their moves are not tried again.
    """
    clean = loss_after(lambda images: images)
    if gain is None or np.size(clean) > 1:
        # Labels that belong to other images cost about twice what a constant prediction does.
        gain = (loss_after(lambda images: np.roll(images, len(images) // 2, axis=0)) - clean) / 2
    if not np.all((clean > 0) & (gain > _LEAST_GAIN * (clean + gain))):
        return Trials()
    made: list[Trial] = []

    def passes(name: str, change: Change) -> bool:
        rise = loss_after(partial(_changed, change, np.random.default_rng(0))) - clean
        passed = bool(np.all(rise <= np.minimum(_MOST_RISE * clean, _MOST_GAIN_LOST * gain)))
        made.append(Trial(name, 1 + float(np.max(rise / clean)), passed))
        return passed

    moves, shift, modes = [], None, []
    if "RandomTranslation" not in present:
        side = min(np.delete(shape, [0, channel_axis()]))
        # A shift that rounds to no pixel at all would always pass.
        shares = (share for share in _SHIFTS if share * side > 0.75)
        shift = next((s for s in shares if passes(f"shifts of {s:.0%}", partial(_shift, s))), None)
        moves += [Move("RandomTranslation", (shift, shift))] if shift else []
    if "RandomFlip" not in present:
        flips = {"horizontal": _mirror, "vertical": _upend}
        modes = [mode for mode, flip in flips.items() if passes(f"{mode} flips", flip)]
        moves += [Move("RandomFlip", ("_and_".join(modes),))] if modes else []
        if len(modes) == 2 and "RandomRotation" not in present and passes("turns", _turn):
            moves.append(Move("RandomRotation", (0.5,)))
    are_photographs = shape[channel_axis()] == 3 and shift == _SHIFTS[0] and modes == ["horizontal"]
    return Trials(tuple(made), tuple(moves), are_photographs)


def _changed(change: Change, rng: np.random.Generator, images: np.ndarray) -> np.ndarray:
    """Each `Change` takes and returns images with their channels last."""
    changed = change(np.moveaxis(images, channel_axis(), -1), rng)
    return np.ascontiguousarray(np.moveaxis(changed, -1, channel_axis()))


def _mirror(images: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    return images[:, :, ::-1]


def _upend(images: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    return images[:, ::-1]


def _shift(share: float, images: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    count, height, width, _ = images.shape
    down, across = rng.uniform(-share, share, (2, count, 1, 1))
    rows, columns = np.ogrid[:height, :width]
    return _pixels_at(images, rows + down * height, columns + across * width)


def _turn(images: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    count, height, width, _ = images.shape
    centre = complex(height - 1, width - 1) / 2
    rows, columns = np.ogrid[:height, :width]
    turns = np.exp(2j * np.pi * rng.uniform(size=(count, 1, 1)))
    places = centre + (rows + 1j * columns - centre) * turns
    return _pixels_at(images, places.real, places.imag)


def _pixels_at(images: np.ndarray, rows: np.ndarray, columns: np.ndarray) -> np.ndarray:
    """The nearest pixel to each place. Beyond an edge the image is reflected, as in Keras."""

    def reflected(places: np.ndarray, size: int) -> np.ndarray:
        places = np.rint(places).astype(int) % (2 * size)
        return np.minimum(places, 2 * size - 1 - places)

    count, height, width, _ = images.shape
    return images[
        np.arange(count)[:, None, None], reflected(rows, height), reflected(columns, width)
    ]
