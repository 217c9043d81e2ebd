"""Divides the data of `tune` into what trains a model and what scores it."""

import dataclasses
from collections.abc import Iterator
from typing import Any

import keras
import numpy as np

from kerasreg._core import checks
from kerasreg._core.batches import arrays_in, as_batch, map_arrays
from kerasreg._core.data import is_stream


@dataclasses.dataclass(frozen=True)
class Split:
    x: Any
    y: Any
    sample_weight: Any
    validation: Any


@dataclasses.dataclass(frozen=True)
class Splits:
    """One split, or one for each fold. Rows are copied only for the split in use."""

    whole: Split
    held_out: list[np.ndarray] | None = None

    def __iter__(self) -> Iterator[Split]:
        if self.held_out is None:
            yield self.whole
            return
        data = self.whole.x, self.whole.y, self.whole.sample_weight
        for is_held_out in self.held_out:
            x, y, weight = _rows(data, ~is_held_out)
            validation = keras.utils.pack_x_y_sample_weight(*_rows(data, is_held_out))
            yield Split(x, y, weight, validation)


def make_splits(whole: Split, validation_split: Any, folds: Any, seed: int) -> Splits:
    ways = {
        "validation_data": whole.validation,
        "validation_split": validation_split or None,
        "folds": folds,
    }
    given = [name for name, value in ways.items() if value is not None]
    if len(given) != 1:
        raise ValueError(
            "`tune` scores its trials on exactly one of `validation_data`, `validation_split` "
            f"and `folds`. Received: {' and '.join(given) or 'none of them'}"
        )
    if whole.validation is not None:
        return Splits(whole)
    whole = _as_arrays(whole, given[0])
    count = arrays_in(whole.x)[0].shape[0]
    if folds is not None:
        folds = checks.integer("folds", folds, minimum=2)
        if folds > count:
            raise checks.invalid("folds", f"at most the number of examples, {count}", folds)
        fold_of = _deal(whole.y, count, folds, seed)
        return Splits(whole, [fold_of == fold for fold in range(folds)])
    return Splits(whole, [np.arange(count) >= checks.rows_before_split(validation_split, count)])


def _as_arrays(whole: Split, argument: str) -> Split:
    if is_stream(whole.x):
        raise ValueError(
            f"`{argument}` needs arrays, tensors or data frames, and `x` is a "
            f"{type(whole.x).__name__}. Split it yourself and pass `validation_data`."
        )
    x, y, weight = as_batch("x, y and sample_weight", (whole.x, whole.y, whole.sample_weight))
    return Split(x, y, weight, None)


def _deal(y: Any, count: int, folds: int, seed: int) -> np.ndarray:
    """Each row's fold. Dealt in the order of the labels, every fold gets its share of a class."""
    order = np.random.default_rng(seed).permutation(count)
    labels = keras.tree.flatten(y)[0]
    if labels is not None and labels.ndim <= 2:
        columns = labels.reshape(count, -1)
        keys = columns[:, 0] if columns.shape[1] == 1 else columns.argmax(axis=1)
        order = order[np.argsort(keys[order], kind="stable")]
    fold_of = np.empty(count, int)
    fold_of[order] = np.arange(count) % folds
    return fold_of


def _rows(data: Any, chosen: np.ndarray) -> Any:
    """`fit` takes text only as objects."""
    rows = map_arrays(lambda array: array[chosen], data)
    return map_arrays(lambda a: a.astype(object) if a.dtype.kind in "SU" else a, rows)
