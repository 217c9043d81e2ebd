"""Whatever `evaluate` takes, as a fixed sequence of NumPy batches that can be read again."""

import functools
import itertools
import math
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

import keras
import numpy as np

from kerasreg._core import checks

# A stream of unknown length that passes either limit is taken to be endless.
_ENDLESS_BATCHES = 50_000
_ENDLESS_BYTES = 2 * 1024**3
_INFINITE_CARDINALITY = -1


class Batch(NamedTuple):
    x: Any
    y: Any = None
    sample_weight: Any = None

    @property
    def size(self) -> int:
        return int(_arrays(self.x)[0].shape[0])


class Batches(keras.utils.PyDataset):
    """Batches that are the same on every pass. Sparse ones are densified one at a time."""

    def __init__(self, parts: list[Batch], whole: Batch | None = None) -> None:
        super().__init__()
        self._parts, self._whole = parts, whole
        self.size = sum(part.size for part in parts)

    def __len__(self) -> int:
        return len(self._parts)

    def __iter__(self) -> Iterator[Batch]:
        return (_map(_dense, part) for part in self._parts)

    def __getitem__(self, index: int) -> tuple[Any, ...]:
        return keras.utils.pack_x_y_sample_weight(*_map(_dense, self._parts[index]))

    def evaluate(self, model: keras.Model) -> dict[str, float]:
        """`model.evaluate` on these batches."""
        arguments: dict[str, Any] = {"x": self}
        if self._whole is not None and is_numeric(self._whole):
            # Keras reads arrays faster than a `PyDataset`.
            arguments = {**self._whole._asdict(), "batch_size": self._parts[0].size}
        return model.evaluate(**arguments, verbose=0, return_dict=True)

    def first(self) -> Batch:
        return next(iter(self))

    def has_finite_inputs(self) -> bool:
        return all(_is_finite(batch.x) for batch in self)

    def has_finite_targets(self) -> bool:
        return all(_is_finite(batch[1:]) for batch in self)

    @functools.cached_property
    def mean_weight(self) -> Any:
        """The mean sample weight, in the structure of the weights, or None."""
        if self._parts[0].sample_weight is None:
            return None
        return keras.tree.map_structure(
            lambda *parts: sum(p.sum(dtype="float64") for p in parts) / sum(p.size for p in parts),
            *[part.sample_weight for part in self._parts],
        )

    def labels(self) -> list[np.ndarray]:
        """The first target of each batch."""
        return [_dense(_arrays(part.y)[0]) for part in self._parts]


def read_all(name: str, data: Any, batch_size: int | None, steps: int | None) -> Batches:
    """All of `data`, or its first `steps` batches."""
    if isinstance(data, tuple | list):
        whole = _whole(name, data)
        return _checked(name, _split(whole, batch_size)[:steps], None if steps else whole)
    endless = ValueError(
        f"`{name}` is endless, or too long to tell. Pass `validation_steps` to say how many "
        "batches to score."
    )
    length = _length(data)
    if steps is None and length == math.inf:
        raise endless
    parts, held_bytes = [], 0
    for part in itertools.islice(_stream(name, data), steps):
        parts.append(part)
        if steps is None and length is None:
            held_bytes += sum(getattr(array, "nbytes", 0) for array in _arrays(part))
            if len(parts) > _ENDLESS_BATCHES or held_bytes > _ENDLESS_BYTES:
                raise endless
    return _checked(name, parts)


def sample_size(validation: Batches | None, batch_size: int | None) -> int:
    """A training sample about as large as the validation set, in whole batches."""
    size = int(np.clip(validation.size if validation else 1024, 256, 2048))
    unit = batch_size or 256
    return max(size // unit, 1) * unit


def read_sample(name: str, data: Any, batch_size: int | None, examples: int) -> Batches:
    """About `examples` examples: spread over `data` where it can be indexed, else the first."""
    generator = np.random.default_rng(0)
    if isinstance(data, tuple | list):
        whole = _whole(name, data)
        if whole.size > examples:
            rows = generator.choice(whole.size, examples, replace=False)
            whole = _map(lambda array: array[rows], whole)
        return _checked(name, _split(whole, batch_size))
    parts, size = [], 0
    for part in _stream(name, data, generator.permutation):
        parts.append(part)
        size += part.size
        if size >= examples:
            break
    return _checked(name, parts)


def _length(data: Any) -> float | None:
    """The number of batches: infinite for an endless stream, None where unknown."""
    if isinstance(data, keras.utils.PyDataset):
        return math.inf if data.num_batches is None else data.num_batches
    if hasattr(data, "cardinality") and int(data.cardinality()) == _INFINITE_CARDINALITY:
        return math.inf
    try:
        return len(data)
    except TypeError:
        return None


def _stream(name: str, data: Any, order: Callable[[int], Iterable[int]] = range) -> Iterator[Batch]:
    if isinstance(data, keras.utils.PyDataset):
        # By index, so that its `on_epoch_end` does not fire.
        indices = itertools.count() if data.num_batches is None else order(data.num_batches)
        items: Iterable[Any] = (data[int(index)] for index in indices)
    elif isinstance(data, Iterable) and not (
        hasattr(data, "shape") or isinstance(data, dict | str)
    ):
        items = data
    else:
        expected = "(x, y), (x, y, sample_weight), a dataset, a data loader or a generator"
        raise checks.invalid(name, expected, type(data))
    for item in items:
        # A copy, because a generator may fill the same buffer again.
        batch = _whole(name, item if isinstance(item, tuple | list) else (item,))
        yield _map(lambda array: array.copy(), batch)


def _whole(name: str, data: tuple[Any, ...] | list[Any]) -> Batch:
    if not 1 <= len(data) <= 3 or data[0] is None:
        raise checks.invalid(name, "(x, y) or (x, y, sample_weight)", f"{len(data)} items")
    batch = Batch(*map(to_numpy, data))
    lengths = [array.shape[0] if array.ndim else None for array in _arrays(batch)]
    if len(set(lengths)) > 1 or None in lengths:
        raise ValueError(f"The arrays in `{name}` must have one length. Received: {lengths}")
    return batch


def to_numpy(value: Any) -> Any:
    if value is None:
        return None
    if isinstance(value, dict):
        return {key: to_numpy(item) for key, item in value.items()}
    if isinstance(value, list | tuple) and not all(map(np.isscalar, value[:1])):
        return tuple(map(to_numpy, value))
    if hasattr(value, "tocsr"):
        return value.tocsr()
    if hasattr(value, "iloc"):
        # As in Keras, a series is a column. A frame of mixed types comes out as objects.
        array = value.to_numpy().reshape(len(value), -1)
        if array.dtype == object and not isinstance(array.flat[0], str):
            array = array.astype(keras.config.floatx())
    elif keras.ops.is_tensor(value):
        array = keras.ops.convert_to_numpy(value)
    else:
        array = np.asarray(value)
    return array.astype(keras.config.floatx(), copy=False) if array.dtype.kind == "f" else array


def _dense(array: Any) -> Any:
    if hasattr(array, "toarray"):
        return to_numpy(array.toarray())
    # Keras takes text only as a tensor.
    return keras.ops.convert_to_tensor(array, "string") if array.dtype.kind in "OSU" else array


def _arrays(structure: Any) -> list[Any]:
    return [array for array in keras.tree.flatten(structure) if array is not None]


def is_numeric(structure: Any) -> bool:
    """Whether it holds only dense NumPy arrays of numbers."""
    return all(isinstance(a, np.ndarray) and a.dtype.kind in "biuf" for a in _arrays(structure))


def _is_float(array: Any) -> bool:
    return "float" in str(array.dtype if hasattr(array, "dtype") else array.dtypes)


def _is_finite(structure: Any) -> bool:
    return all(np.isfinite(a).all() for a in _arrays(structure) if _is_float(a))


def _map(function: Callable[[Any], Any], batch: Batch) -> Batch:
    return keras.tree.map_structure(lambda a: None if a is None else function(a), batch)


def _split(whole: Batch, batch_size: int | None) -> list[Batch]:
    size = batch_size or suggest_batch_size(whole.x)
    return [
        _map(lambda array, start=start: array[start : start + size], whole)  # type: ignore[misc]
        for start in range(0, whole.size, size)
    ]


def suggest_batch_size(x: Any) -> int:
    """Keras's 32 for large examples, and up to 1024 for small ones, where calls cost most."""
    # Integers may be tokens, each of which becomes a vector.
    width = sum(
        math.prod(array.shape[1:]) * (1 if _is_float(array) else 64) for array in _arrays(x)
    )
    return int(np.clip(2 ** int(math.log2(2**20 / max(width, 1))), 32, 1024))


def _checked(name: str, parts: list[Batch], whole: Batch | None = None) -> Batches:
    batches = Batches(parts, whole)
    if batches.size == 0:
        raise ValueError(f"`{name}` holds no examples. A generator can be read only once.")
    return batches
