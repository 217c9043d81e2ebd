"""Datasets, data loaders and generators: whether they may be read, and how."""

import itertools
import math
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import keras
import numpy as np

from kerasreg._core import keras_internals
from kerasreg._core.batches import Batch, as_batch

_INFINITE_CARDINALITY = -1


class Replay:
    """A generator that can be read again, because it keeps what it has handed out."""

    def __init__(self, generator: Iterator[Any]) -> None:
        self._generator = generator
        self._seen: list[Batch] = []

    def read(self, name: str) -> Iterator[Batch]:
        yield from self._seen[:]
        for item in self._generator:
            self._seen.append(_copied(name, item))
            yield self._seen[-1]


def is_stream(data: Any) -> bool:
    is_array = hasattr(data, "shape") or isinstance(data, dict | str | tuple | list)
    return isinstance(data, Replay | keras.utils.PyDataset | Iterable) and not is_array


def length(stream: Any) -> float | None:
    """The number of batches: infinite for an endless stream, None where unknown."""
    if isinstance(stream, keras.utils.PyDataset):
        return math.inf if stream.num_batches is None else stream.num_batches
    cardinality = getattr(stream, "cardinality", None)
    if callable(cardinality) and int(cardinality()) == _INFINITE_CARDINALITY:
        return math.inf
    try:
        return len(stream)
    except TypeError:
        return None


def can_share(stream: Any) -> bool:
    """Whether reading it takes no batches away from `fit`."""
    if isinstance(stream, Iterator):
        return False
    if length(stream) not in (None, math.inf):
        return True
    # A repeated dataset starts afresh for each reader, unless a generator feeds it.
    if length(stream) == math.inf and hasattr(stream, "cardinality"):
        return None not in map(length, keras_internals.dataset_stages(stream))
    return False


def is_grain(stream: Any) -> bool:
    """Grain's datasets hold no state. KerasHub hides their length, and gives `fit` the steps."""
    return type(stream).__module__.startswith("grain.")


def read(name: str, stream: Any, order: Callable[[int], Iterable[int]] = range) -> Iterator[Batch]:
    """The stream's batches, in `order` where it can be indexed."""
    if isinstance(stream, Replay):
        return stream.read(name)
    items = stream
    if isinstance(stream, keras.utils.PyDataset):
        # By index, so that its `on_epoch_end` does not fire.
        indices = itertools.count() if stream.num_batches is None else order(stream.num_batches)
        items = (stream[int(index)] for index in indices)
    return (_copied(name, item) for item in items)


def _copied(name: str, item: Any) -> Batch:
    """A copy, because a stream may fill the same buffer again."""
    batch = as_batch(name, item if isinstance(item, tuple | list) else (item,))
    return batch.map(lambda array: array.copy() if isinstance(array, np.ndarray) else array)
