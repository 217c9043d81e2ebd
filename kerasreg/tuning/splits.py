"""Divides the data of `tune` into what trains a model and what scores it."""

import dataclasses
import numbers
from collections.abc import Iterable, Iterator
from typing import Any

import keras
import numpy as np

from kerasreg._core import checks
from kerasreg._core.batches import arrays_in, as_batch, is_text, map_arrays
from kerasreg._core.data import is_stream
from kerasreg.callbacks.calibration import is_classifier


@dataclasses.dataclass(frozen=True)
class Split:
    """What `fit` is given, and the `validation` data that scores it."""

    x: Any
    y: Any
    sample_weight: Any
    validation: Any


@dataclasses.dataclass(frozen=True)
class Splits:
    """One split, or one for each fold. Rows are copied only for the split in use.

    `held_out` picks each fold's rows from `whole`. It trains on `trained_on`, or else on the rest.
    """

    whole: Split
    held_out: list[np.ndarray] | None = None
    trained_on: list[np.ndarray] | None = None

    def __iter__(self) -> Iterator[Split]:
        if self.held_out is None:
            yield self.whole
            return
        data = self.whole.x, self.whole.y, self.whole.sample_weight
        for fold, held_out in enumerate(self.held_out):
            x, y, weight = _rows(data, self.trained_on[fold] if self.trained_on else ~held_out)
            validation = keras.utils.pack_x_y_sample_weight(*_rows(data, held_out))
            yield Split(x, y, weight, validation)


def make_splits(
    whole: Split, validation_split: Any, folds: Any, groups: Any, model: keras.Model
) -> Splits:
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
    if groups is not None and folds is None:
        raise ValueError(f"`groups` needs `folds`, and has no effect on `{given[0]}`.")
    if whole.validation is not None:
        return Splits(whole)
    arrays = _as_arrays(whole, given[0])
    rows = np.arange(arrays_in(arrays.x)[0].shape[0])
    if folds is None:
        return Splits(arrays, [rows >= checks.rows_before_split(validation_split, len(rows))])
    if groups is not None:
        groups = np.asarray(groups)
        if groups.shape != rows.shape:
            expected = f"a label for each of the {len(rows)} examples"
            raise checks.invalid("groups", expected, f"an array of shape {groups.shape}")
    # A splitter for dates may read a data frame's index.
    table = whole.x if hasattr(whole.x, "iloc") else rows
    labels = _labels(arrays.y)
    # The model is asked, because whole numbers as targets may as well be counts or prices.
    has_classes = is_classifier(model) and labels is not None and labels.ndim == 1
    splitter = _splitter(folds, labels, groups, has_classes, len(rows))
    pairs = [_checked(pair, rows, groups) for pair in splitter.split(table, labels, groups)]
    if not pairs:
        raise ValueError("`folds` holds no folds. A generator can be read only once.")
    return Splits(arrays, [pair[1] for pair in pairs], [pair[0] for pair in pairs])


def _as_arrays(whole: Split, argument: str) -> Split:
    if is_stream(whole.x):
        raise ValueError(
            f"`{argument}` needs arrays, tensors or data frames, and `x` is a "
            f"{type(whole.x).__name__}. Split it yourself and pass `validation_data`."
        )
    x, y, weight = as_batch("x, y and sample_weight", (whole.x, whole.y, whole.sample_weight))
    return Split(x, y, weight, None)


def _labels(y: Any) -> np.ndarray | None:
    """The first output's targets as scikit-learn takes them: one-hot rows become class numbers."""
    labels = keras.tree.flatten(y)[0]
    if not isinstance(labels, np.ndarray) or labels.ndim != 2:
        return labels
    if labels.shape[1] == 1:
        return labels[:, 0]
    return labels.argmax(axis=1) if np.allclose(labels.sum(axis=1), 1) else labels


def _splitter(folds: Any, labels: Any, groups: Any, has_classes: bool, count: int) -> Any:
    """What scikit-learn makes of `cv=folds`, except that a number of folds keeps groups whole."""
    selection = checks.import_extra("sklearn.model_selection", "tune")
    if isinstance(folds, numbers.Integral):
        if checks.integer("folds", folds, minimum=2) > count:
            raise checks.invalid("folds", f"at most the number of examples, {count}", folds)
    elif isinstance(folds, str) or not (hasattr(folds, "split") or isinstance(folds, Iterable)):
        raise checks.invalid("folds", "a number, a splitter or pairs of indices", folds)
    splitter = selection.check_cv(folds, labels, classifier=has_classes)
    if groups is None or not isinstance(folds, numbers.Integral):
        return splitter
    is_stratified = isinstance(splitter, selection.StratifiedKFold)
    return (selection.StratifiedGroupKFold if is_stratified else selection.GroupKFold)(folds)


def _checked(pair: Any, rows: np.ndarray, groups: Any) -> tuple[np.ndarray, np.ndarray]:
    """One fold's training and validation rows, which must have nothing in common."""
    try:
        train, validation = (rows[np.asarray(part)] for part in pair)
    except IndexError as error:
        raise ValueError(f"`folds` must pick from the {len(rows)} examples: {error}") from error
    if not (train.size and validation.size):
        raise ValueError("`folds` has a fold with no rows to train on, or none to score.")
    for kind, names in (("row", rows), ("group", groups)):
        if names is not None and (both := set(names[train]) & set(names[validation])):
            raise ValueError(
                f"`folds` puts {kind} {both.pop()} on both sides of a fold, which would flatter "
                "the scores."
            )
    return train, validation


def _rows(data: Any, chosen: np.ndarray) -> Any:
    rows = map_arrays(lambda array: array[chosen], data)
    # `fit` takes text only as objects.
    return map_arrays(lambda array: array.astype(object) if is_text(array) else array, rows)
