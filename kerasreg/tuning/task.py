"""Looks at the model and the data before a search: can they be trained, and which task is this?"""

import itertools
import math
import zlib
from collections.abc import Iterable, Iterator
from typing import Any

import keras
import numpy as np

from kerasreg._core.anatomy import fixed_batch_size, leaves, walk
from kerasreg._core.batches import (
    KERAS_BATCH_SIZE,
    Batch,
    arrays_in,
    as_batch,
    is_finite,
    is_text,
    to_dense,
)
from kerasreg._core.data import is_stream, read_stream, stream_length
from kerasreg._core.optimizer_parts import constant_rate, unscaled
from kerasreg.tuning.training import Trainer

# Arrays are told apart by about this many of their rows.
_ROWS_SUMMED = 10_000


def check_missing_values(trainer: Trainer) -> None:
    """Raises if the data holds NaN or infinity, and a step of training on it ruins the model.

    A model may fill in or mask such values itself, so finding one is not enough.
    """
    tried: set[tuple[str, int]] = set()
    for name, batch in _data_of(trainer):
        for place, (part, array) in enumerate(_named_arrays(batch)):
            values = array.data if hasattr(array, "tocsr") else array
            if (name, place) in tried or is_finite(values):
                continue
            tried.add((name, place))
            row, *column = _first_missing(array)
            if not _survives(trainer.new_model(), batch, row):
                where = f" in column {column[0]}" if len(column) == 1 < array.shape[1] else ""
                raise ValueError(
                    f"The {part} of the {name} data hold NaN or infinity{where}, and the model "
                    "cannot train on that. Fill in those values, or drop their rows."
                )


def _data_of(trainer: Trainer) -> Iterator[tuple[str, Batch]]:
    whole = trainer.splits.whole
    train = whole.x if is_stream(whole.x) else (whole.x, whole.y, whole.sample_weight)
    for name, data, steps in (
        ("training", train, trainer.fit_arguments.get("steps_per_epoch")),
        ("validation", whole.validation, trainer.stopping["validation_steps"]),
    ):
        # Reading a generator would take batches away from the trials.
        if data is not None and not isinstance(data, Iterator):
            yield from ((name, batch) for batch in _batches(data, steps))


def _batches(data: Any, steps: int | None) -> Iterable[Batch]:
    """One pass over a stream, or arrays as one batch."""
    if not is_stream(data):
        return [as_batch("x, y and sample_weight", data)]
    is_endless = steps is None and stream_length(data) == math.inf
    return itertools.islice(read_stream("x", data), 0 if is_endless else steps)


def _named_arrays(batch: Batch) -> Iterator[tuple[str, Any]]:
    for name, part in zip(("inputs", "targets", "weights"), batch):
        if isinstance(part, dict):
            yield from ((f"{name} '{key}'", a) for key in part for a in arrays_in(part[key]))
        else:
            yield from ((name, array) for array in arrays_in(part))


def _first_missing(array: Any) -> tuple[Any, ...]:
    """The indices of the first value that is not finite."""
    if not hasattr(array, "tocoo"):
        return np.unravel_index(np.argmin(np.isfinite(array)), array.shape)
    entries = array.tocoo()
    first = np.argmin(np.isfinite(entries.data))
    return entries.row[first], entries.col[first]


def _survives(model: keras.Model, batch: Batch, row: int) -> bool:
    """Whether a step on this row leaves the loss and the weights finite. A ReLU can hide NaN."""
    rows = (row + np.arange(fixed_batch_size(model) or KERAS_BATCH_SIZE)) % batch.size
    logs = model.train_on_batch(*batch.take(rows).for_keras(), return_dict=True)
    return math.isfinite(logs.get("loss", 0.0)) and is_finite(model.get_weights())


def fingerprint(model: keras.Model, trainer: Trainer) -> dict[str, int]:
    """Checksums that tell this task from another, and are the same in every process."""
    layers = [
        (
            type(layer).__name__,
            [tuple(weight.shape) for weight in layer.trainable_weights],
            _name_of(getattr(layer, "activation", None)),
        )
        for layer in walk(model)
    ]
    compiled = [*leaves(model.loss), unscaled(model.optimizer)]
    given = trainer.fit_arguments
    class_weight = {int(k): float(v) for k, v in (given.get("class_weight") or {}).items()}
    settings = [given.get(name) for name in ("epochs", "batch_size", "steps_per_epoch")]
    settings += [trainer.stopping["patience"], trainer.sign, sorted(class_weight.items())]
    parts = {
        "model": (layers, list(map(_name_of, compiled)), constant_rate(model)),
        "data": _data_sums(trainer),
        "settings": settings,
    }
    return {name: zlib.crc32(str(part).encode()) for name, part in parts.items()}


def _name_of(item: Any) -> str:
    return item if isinstance(item, str) else getattr(item, "__name__", type(item).__name__)


def _data_sums(trainer: Trainer) -> list[Any]:
    splits = trainer.splits
    whole = splits.whole
    folds = [*(splits.held_out or ()), *(splits.trained_on or ())]
    sums: list[Any] = [zlib.crc32(rows.tobytes()) for rows in folds]
    if is_stream(whole.x):
        # It may be augmented, or endless.
        sums.append(stream_length(whole.x))
    else:
        sums.append(_sum_of_rows((whole.x, whole.y, whole.sample_weight), None))
    if whole.validation is not None:
        steps = trainer.stopping["validation_steps"]
        first, again = (_sum_of_rows(whole.validation, steps) for _ in range(2))
        # A stream that changes each time it is read has no checksum.
        sums.append(first if first == again else None)
    return sums


def _sum_of_rows(data: Any, steps: int | None) -> tuple[int, int]:
    """The number of rows, and a checksum of them that shuffling a stream does not change."""
    count = total = 0
    for batch in _batches(data, steps):
        count += batch.size
        for row in range(0, batch.size, max(batch.size // _ROWS_SUMMED, 1)):
            total += zlib.crc32(b"".join(_as_bytes(a[row : row + 1]) for a in arrays_in(batch)))
    return count, total


def _as_bytes(row: Any) -> bytes:
    row = to_dense(row)
    if isinstance(row, np.ndarray) and not is_text(row):
        return row.astype("float32").tobytes()
    return str(row).encode()
