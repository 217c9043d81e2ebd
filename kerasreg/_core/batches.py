"""Data as users hold it, as batches of NumPy arrays."""

import math
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import keras
import numpy as np

from kerasreg._core import checks

# About this many numbers in and out make a call long enough to hide what it costs to start.
ELEMENTS_PER_CALL = 2**20
KERAS_BATCH_SIZE = 32


class Batch(NamedTuple):
    x: Any
    y: Any = None
    sample_weight: Any = None

    @property
    def size(self) -> int:
        return int(arrays_in(self.x)[0].shape[0])

    @property
    def nbytes(self) -> int:
        return sum(getattr(array, "nbytes", 0) for array in arrays_in(self))

    def map(self, function: Callable[[Any], Any]) -> Batch:
        return Batch(*(map_arrays(function, part) for part in self))

    def take(self, rows: slice | np.ndarray) -> Batch:
        return self.map(lambda array: array[rows])

    def split(self, rows: int) -> Iterator[Batch]:
        return (self.take(slice(start, start + rows)) for start in range(0, self.size, rows))

    def weights(self, class_weight: Mapping[Any, float] | None) -> Any:
        """The sample weights, or else each example's class weight as `fit` finds it, or None."""
        if self.sample_weight is not None or not class_weight:
            return self.sample_weight
        labels = self.y
        if labels.ndim > 1:
            labels = labels.argmax(axis=-1) if labels.shape[-1] > 1 else labels[..., 0]
        classes, places = np.unique(np.round(labels).astype(int), return_inverse=True)
        by_class = {int(key): value for key, value in class_weight.items()}
        weights = np.array([by_class.get(c, 1.0) for c in classes.tolist()], "float32")
        return weights[places].reshape(labels.shape)

    def for_keras(self) -> Batch:
        """With sparse matrices made dense, floats in Keras's precision and text as tensors."""
        return self.map(_for_keras)


def as_batch(name: str, data: tuple[Any, ...] | list[Any]) -> Batch:
    """`(x, y)` or `(x, y, sample_weight)` as arrays, copied only where that cannot be avoided."""
    if not 1 <= len(data) <= 3 or data[0] is None:
        raise checks.invalid(name, "(x, y) or (x, y, sample_weight)", f"{len(data)} items")
    batch = Batch(*map(_as_arrays, data))
    lengths = [array.shape[0] if len(array.shape) else None for array in arrays_in(batch)]
    if len(set(lengths)) > 1 or None in lengths:
        raise ValueError(f"The arrays in `{name}` must have one length. Received: {lengths}")
    if hasattr(batch.sample_weight, "shape") and keras.tree.is_nested(batch.y):
        # As in Keras, one array of weights serves every output.
        return batch._replace(sample_weight=map_arrays(lambda _: batch.sample_weight, batch.y))
    return batch


def to_numpy(value: Any) -> Any:
    return map_arrays(_for_keras, _as_arrays(value))


def _as_arrays(value: Any) -> Any:
    if value is None or type(value) is np.ndarray or hasattr(value, "ragged_rank"):
        return value
    if isinstance(value, dict):
        return {key: _as_arrays(item) for key, item in value.items()}
    if isinstance(value, list | tuple) and not all(map(np.isscalar, value[:1])):
        return tuple(map(_as_arrays, value))
    if hasattr(value, "tocsr"):
        return value.tocsr()
    if hasattr(value, "iloc"):
        # As in Keras, a series is a column. A frame of mixed types comes out as objects.
        array = value.to_numpy().reshape(len(value), -1)
        if array.dtype == object and not isinstance(array.flat[0], str | bytes):
            array = array.astype(keras.config.floatx())
        return array
    return keras.ops.convert_to_numpy(value) if keras.ops.is_tensor(value) else np.asarray(value)


def to_dense(array: Any) -> Any:
    """A SciPy matrix as a NumPy array. Anything else is returned as it is."""
    return array.toarray() if hasattr(array, "toarray") else array


def is_text(array: Any) -> bool:
    return isinstance(array, np.ndarray) and array.dtype.kind in "OSU"


def check_labels(name: str, labels: np.ndarray, classes: int) -> None:
    """Raises unless each label is the number of a class. JAX would silently score it as zero."""
    if not np.isin(labels, np.arange(classes)).all():
        raise ValueError(
            f"`{name}` has labels from {labels.min()} to {labels.max()}, "
            f"but the model predicts classes 0 to {classes - 1}."
        )


def _for_keras(array: Any) -> Any:
    array = to_dense(array)
    if not isinstance(array, np.ndarray):
        return array
    if is_text(array):
        return keras.ops.convert_to_tensor(array, "string")
    return array.astype(keras.config.floatx(), copy=False) if array.dtype.kind == "f" else array


def map_arrays(function: Callable[[Any], Any], structure: Any) -> Any:
    # The usual cases first, because `keras.tree` is slow.
    if structure is None or isinstance(structure, np.ndarray):
        return structure if structure is None else function(structure)
    return keras.tree.map_structure(lambda a: None if a is None else function(a), structure)


def arrays_in(structure: Any) -> list[Any]:
    if structure is None or isinstance(structure, np.ndarray):
        return [] if structure is None else [structure]
    if isinstance(structure, tuple):
        return [array for part in structure for array in arrays_in(part)]
    return [array for array in keras.tree.flatten(structure) if array is not None]


def is_numeric(structure: Any) -> bool:
    """Whether it holds only dense NumPy arrays of numbers."""
    return all(isinstance(a, np.ndarray) and a.dtype.kind in "biuf" for a in arrays_in(structure))


def is_finite(structure: Any) -> bool:
    floats = (a for a in arrays_in(structure) if isinstance(a, np.ndarray) and _is_float(a))
    return all(np.isfinite(array).all() for array in floats)


def _is_float(array: Any) -> bool:
    return "float" in str(array.dtype if hasattr(array, "dtype") else array.dtypes)


def example_width(x: Any) -> int:
    """How many numbers an example holds. Integers may be tokens, which each become a vector."""
    return sum(
        math.prod(length or 1 for length in array.shape[1:]) * (1 if _is_float(array) else 64)
        for array in arrays_in(x)
    )


def suggest_batch_size(x: Any) -> int:
    """Keras's 32 for large examples, and up to 1024 for small ones, where calls cost most."""
    fitting = ELEMENTS_PER_CALL / max(example_width(x), 1)
    return int(np.clip(2 ** int(math.log2(fitting)), 32, 1024))


def joined(batches: Iterable[Batch], rows: int) -> Iterator[Batch]:
    """Neighbouring batches of one shape as one, of up to `rows` examples."""
    group: list[Batch] = []
    for batch in batches:
        if group and not (
            sum(b.size for b in group) + batch.size <= rows and _can_join(group[0], batch)
        ):
            yield _concatenate(group)
            group = []
        group.append(batch)
    if group:
        yield _concatenate(group)


def _can_join(first: Batch, second: Batch) -> bool:
    pairs = zip(arrays_in(first), arrays_in(second))
    return all(isinstance(a, np.ndarray) and a.shape[1:] == b.shape[1:] for a, b in pairs)


def _concatenate(group: list[Batch]) -> Batch:
    if len(group) == 1:
        return group[0]
    return keras.tree.map_structure(
        lambda *parts: None if parts[0] is None else np.concatenate(parts), *group
    )
