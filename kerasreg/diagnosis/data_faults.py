"""Looks in the data for causes of a bad run that no regulariser cures."""

import dataclasses
from collections.abc import Iterator
from typing import Any

import keras
import numpy as np

from kerasreg._core.anatomy import walk
from kerasreg._core.batches import as_batch
from kerasreg._core.compiled_loss import CompiledLoss

# Values are on a wild scale if their root mean square is above the one, or below the other.
_LARGE, _SMALL = 20.0, 0.01
_VALUES_FOR_A_SCALE = 2**20
# Two sets' labels differ if they are this many standard errors apart, ...
_SURE = 5.0
# ... and by this share of the examples for a class, or this many deviations for a number.
_SHARE_APART, _DEVIATIONS_APART = 0.1, 0.5


@dataclasses.dataclass(frozen=True)
class DataFaults:
    """A sentence or two for each cause that the data holds. The run may not have suffered."""

    not_finite: str | None = None
    wild_scale: str | None = None
    constant_column: str | None = None
    other_labels: str | None = None


@dataclasses.dataclass(frozen=True)
class _Part:
    """One array of numbers among the inputs or the targets."""

    values: np.ndarray
    # Such as "training inputs", or "validation input 'image'".
    name: str
    column_names: list[Any] | None

    @property
    def columns(self) -> np.ndarray:
        """A table's columns. Anything else, such as images, counts as one column."""
        return self.values if self.values.ndim == 2 else self.values.reshape(-1, 1)

    def place(self, column: int) -> str:
        if self.columns.shape[1] == 1 and not self.column_names:
            return f"the {self.name}"
        label = f"'{self.column_names[column]}'" if self.column_names else column
        return f"column {label} of the {self.name}"


def find_faults(
    model: keras.Model,
    train: tuple[Any, ...],
    validation: tuple[Any, ...] | None,
    *,
    is_whole: bool,
    is_split: bool,
    reads_raw_inputs: bool,
) -> DataFaults:
    """Checks `(x, y, ...)` as the user holds them, data frames included.

    Args:
        model: The model that was trained on them.
        train: The training data.
        validation: The validation data, if there is any.
        is_whole: False where these are only the first batches of a stream, which may be sorted.
        is_split: Whether `validation_split` made the two sets.
        reads_raw_inputs: Whether the inputs reach a kernel without being scaled or looked up.
    """
    inputs, targets = _parts(train, "training")
    val_inputs, val_targets = _parts(validation, "validation") if validation else ([], [])
    loss = CompiledLoss.if_known(model)
    is_regression = loss is not None and not loss.is_cross_entropy
    scaled = [*(inputs if reads_raw_inputs else []), *(targets if is_regression else [])]
    other_labels = None
    if is_whole and loss is not None and len(targets) == len(val_targets) == 1:
        other_labels = _other_labels(targets[0].values, val_targets[0].values, loss, is_split)
    return DataFaults(
        _not_finite([*inputs, *targets, *val_inputs, *val_targets]),
        _wild_scale(scaled),
        _constant_column(model, inputs),
        other_labels,
    )


def _parts(data: tuple[Any, ...], kind: str) -> tuple[list[_Part], list[_Part]]:
    """The inputs and the targets that are arrays of numbers."""
    batch = as_batch(f"{kind} data", data[:2])

    def parts_of(given: Any, arrays: Any, role: str) -> Iterator[_Part]:
        frames = {
            path: list(part.columns)
            for path, part in keras.tree.flatten_with_path(given)
            if hasattr(part, "columns")
        }
        for path, array in keras.tree.flatten_with_path(arrays):
            if isinstance(array, np.ndarray) and array.dtype.kind in "fiu":
                name = f"{kind} {role} {path[-1]!r}" if path else f"{kind} {role}s"
                yield _Part(array, name, frames.get(path))

    y = data[1] if len(data) > 1 else None
    return list(parts_of(data[0], batch.x, "input")), list(parts_of(y, batch.y, "target"))


def _not_finite(parts: list[_Part]) -> str | None:
    for part in parts:
        # A sum finds them without a second array of the data's size.
        with np.errstate(invalid="ignore"):
            spoiled = np.flatnonzero(~np.isfinite(part.columns.sum(axis=0, dtype="float64")))
        if len(spoiled):
            count = np.count_nonzero(~np.isfinite(part.columns[:, spoiled[0]]))
            others = f", and {len(spoiled) - 1} more columns have some" if len(spoiled) > 1 else ""
            return (
                f"NaN or infinity stands in {part.place(spoiled[0])}: {count} of "
                f"{len(part.columns)} values{others}. Fill them in, or drop those examples."
            )
    return None


def _wild_scale(parts: list[_Part]) -> str | None:
    found = []
    for part in parts:
        stride = part.values.size // _VALUES_FOR_A_SCALE + 1
        sample = dataclasses.replace(part, values=part.values[::stride])
        sizes = np.sqrt(np.square(sample.columns, dtype="float64").mean(axis=0))
        largest = int(sizes.argmax())
        if sizes[largest] > _LARGE or 0 < sizes[largest] < _SMALL:
            found.append(f"about {sizes[largest]:.3g} in {part.place(largest)}")
    if not found:
        return None
    return (
        f"Values are {' and '.join(found[:3])}, and a network learns best from values near 1. "
        "Subtract each column's mean and divide by its deviation, both from the training data."
    )


def _constant_column(model: keras.Model, inputs: list[_Part]) -> str | None:
    """`Normalization` divides such a column by almost zero, so any other value in it explodes."""
    for layer in walk(model):
        if isinstance(layer, keras.layers.Normalization) and layer.built and not layer.invert:
            variances = keras.ops.convert_to_numpy(layer.variance).ravel()
            if variances.min() < keras.config.epsilon() ** 2:
                column = int(variances.argmin())
                tables = [part for part in inputs if part.columns.shape[1] == len(variances)]
                place = tables[0].place(column) if len(tables) == 1 else f"column {column}"
                return (
                    f"'{layer.name}' found no variance in {place}, so it turns any other value "
                    "there into millions. Drop that column."
                )
    return None


def _other_labels(
    train: np.ndarray, validation: np.ndarray, loss: CompiledLoss, is_split: bool
) -> str | None:
    train, validation = (y.reshape(len(y), -1).astype("float64") for y in (train, validation))
    if loss.kind == "sparse":
        if train.shape[1] > 1:
            return None
        classes, places = np.unique(np.concatenate([train, validation]), return_inverse=True)
        ours, theirs = (
            np.bincount(part, minlength=len(classes)) / len(part)
            for part in np.split(places.ravel(), [len(train)])
        )
    else:
        classes = np.arange(train.shape[1]) if train.shape[1] > 1 else np.ones(1)
        ours, theirs = train.mean(axis=0), validation.mean(axis=0)
    column = int(np.abs(ours - theirs).argmax())
    a, b = ours[column], theirs[column]
    if loss.is_cross_entropy:
        share = np.average([a, b], weights=[len(train), len(validation)])
        deviation, least = np.sqrt(abs(share * (1 - share))), _SHARE_APART
        found = f"Class {classes[column]:.0f} is {a:.0%} of the training data and {b:.0%}"
    else:
        deviation = np.concatenate([train[:, column], validation[:, column]]).std()
        least = _DEVIATIONS_APART * deviation
        found = f"The targets' mean is {a:.3g} in the training data and {b:.3g}"
    error = deviation * np.sqrt(1 / len(train) + 1 / len(validation))
    if not abs(a - b) > max(least, _SURE * error):
        return None
    cure = "Draw both sets from one source, at random"
    if is_split:
        cure = "`validation_split` takes the last rows, so shuffle the rows first"
    where = "of" if loss.is_cross_entropy else "in"
    return f"{found} {where} the validation data. {cure}, unless they are a series in time."
