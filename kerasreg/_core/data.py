"""Reads a user's arrays, datasets, loaders and generators as batches, as often as is needed."""

import concurrent.futures
import dataclasses
import functools
import itertools
import math
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import keras
import numpy as np

from kerasreg._core import checks
from kerasreg._core.batches import (
    KERAS_BATCH_SIZE,
    Batch,
    arrays_in,
    as_batch,
    is_text,
    joined,
    map_arrays,
    to_dense,
    to_numpy,
)
from kerasreg._core.compiled_loss import reductions

# A stream up to this size is kept in memory. A larger one is read anew for each pass.
SMALL_BYTES = 64 * 1024**2
# A stream of unknown length that passes either limit is taken to be endless.
_ENDLESS_BATCHES = 50_000
_ENDLESS_GENERATOR_BYTES = 2 * 1024**3
# A `PyDataset` with several workers is slow to read, so more of it is kept.
_SLOW_STREAM_BYTES = 512 * 1024**2
_LABELS_KEPT = 2**20
_INFINITE_CARDINALITY = -1

type Preprocess = Callable[..., Any]


# Streams


class UnreadableData(Exception):
    """A stream that could be read before has failed. Its own error is the cause."""


class _BareInputs(Batch):
    """A batch that its stream yields as `x`, not as `(x,)`. A user's `test_step` can tell."""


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


def rereadable(data: Any) -> Any:
    """The data as it is, or a `Replay` of it if it is a generator."""
    return Replay(data) if isinstance(data, Iterator) else data


def is_stream(data: Any) -> bool:
    is_array = hasattr(data, "shape") or isinstance(data, dict | str | tuple | list)
    return isinstance(data, Replay | keras.utils.PyDataset | Iterable) and not is_array


def stream_length(stream: Any) -> float | None:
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


def read_stream(
    name: str, stream: Any, order: Callable[[int], Iterable[int]] = range
) -> Iterator[Batch]:
    """The stream's batches, in `order` where it can be indexed. `name` is for errors."""
    if isinstance(stream, Replay):
        return stream.read(name)
    items = _pages(stream, order) if isinstance(stream, keras.utils.PyDataset) else stream
    return (_copied(name, item) for item in items)


def _pages(dataset: keras.utils.PyDataset, order: Callable[[int], Iterable[int]]) -> Iterator[Any]:
    """A `PyDataset`'s items, read by its workers, and by index so that its hooks do not fire."""
    count, workers = dataset.num_batches, _workers(dataset)
    indices = map(int, itertools.count() if count is None else order(count))
    pool: concurrent.futures.Executor
    if workers == 1:
        yield from (_page(index, dataset) for index in indices)
        return
    if dataset.use_multiprocessing:
        pool = concurrent.futures.ProcessPoolExecutor(workers, None, _adopt_dataset, (dataset,))
        read = _page
    else:
        pool = concurrent.futures.ThreadPoolExecutor(workers)
        read = functools.partial(_page, dataset=dataset)
    with pool:
        yield from pool.map(read, indices, buffersize=workers)


def _workers(stream: Any) -> int:
    return max(stream.workers, 1) if isinstance(stream, keras.utils.PyDataset) else 1


# Set in worker processes only, so that the dataset is sent to each of them once.
_worker_dataset: Any = None


def _adopt_dataset(dataset: keras.utils.PyDataset) -> None:
    global _worker_dataset
    _worker_dataset = dataset


def _page(index: int, dataset: Any = None) -> Any:
    item = (_worker_dataset if dataset is None else dataset)[index]
    return (item,) if isinstance(item, np.ndarray) else item  # As Keras does.


def _copied(name: str, item: Any) -> Batch:
    """A stream's item as a batch of its own, because a stream may fill the same buffer again."""
    is_tuple = isinstance(item, tuple | list)
    batch = as_batch(name, item if is_tuple else (item,))
    batch = batch.map(lambda array: array.copy() if isinstance(array, np.ndarray) else array)
    return batch if is_tuple and not isinstance(item, _BareInputs) else _BareInputs(*batch)


# KerasHub's preprocessing


def preprocessing_of(model: keras.Model) -> Preprocess | None:
    """What a KerasHub task does to its data in `fit`, `evaluate` and `predict`, but not a call."""
    has_preprocessor = getattr(model, "preprocessor", True) is not None
    return getattr(model, "preprocess_samples", None) if has_preprocessor else None


def preprocessed(name: str, batch: Batch, preprocess: Preprocess) -> Batch:
    # Text goes in as lists, because only TensorFlow has tensors of strings.
    parts = batch.map(lambda array: array.tolist() if is_text(array) else to_numpy(array))
    return as_batch(name, keras.utils.unpack_x_y_sample_weight(preprocess(*parts)))


def preprocessed_inputs(
    x: Any, preprocess: Preprocess, batch_size: int | None, steps: int | None
) -> tuple[Any, int | None]:
    """Whatever `predict` takes, as a stream that the model can be called on, and its `steps`."""
    if hasattr(x, "element_spec"):
        return x.map(preprocess), steps
    if is_stream(x):
        batches = read_stream("x", x)
    else:
        whole, rows = as_batch("x", (x,)), batch_size or KERAS_BATCH_SIZE
        batches, steps = whole.split(rows), steps or math.ceil(whole.size / rows)
    return ((preprocessed("x", Batch(batch.x), preprocess).x,) for batch in batches), steps


# A set of examples


@dataclasses.dataclass(frozen=True)
class ReadOptions:
    """How to read data: `steps` batches of it, or all, each passed through `preprocess`.

    `batch_size` applies to arrays. A stream keeps its own batches.
    """

    batch_size: int = KERAS_BATCH_SIZE
    steps: int | None = None
    class_weight: Mapping[Any, float] | None = None
    preprocess: Preprocess | None = None
    # Whether a stream of unknown length is known to end.
    is_finite: bool = False


class Examples:
    """A tuple of arrays or a stream, checked once and then readable any number of times.

    `name` is the argument that held the data, for errors.

    Attributes:
        first: The first batch.
        is_bare: Whether a stream yields `x` alone, and not in a tuple.
        size: The number of examples.
        batch_sizes: The number of examples in each batch.
        labelled: The targets and weights of the first batches, up to about a million numbers.
        mean_weight: The mean of each output's weights, in their structure, or None.
    """

    def __init__(self, name: str, data: Any, options: ReadOptions) -> None:
        self.name, self.data, self.options = name, data, options
        self._whole: Batch | None = None
        self._kept: list[Batch] | None = None
        if isinstance(data, tuple | list):
            rows = options.steps and options.steps * options.batch_size
            self._whole = as_batch(name, data).take(slice(rows))
        elif not is_stream(data):
            expected = "(x, y), (x, y, sample_weight), a dataset, a data loader or a generator"
            raise checks.invalid(name, expected, type(data))
        elif options.steps is None and stream_length(data) == math.inf:
            raise self._endless()
        self._survey()

    @classmethod
    def sample(cls, name: str, data: Any, options: ReadOptions, size: int) -> Examples:
        """About `size` examples: spread over `data` where it can be indexed, else the first."""
        generator = np.random.default_rng(0)
        if isinstance(data, tuple | list):
            whole = as_batch(name, data)
            fitting = SMALL_BYTES * whole.size // max(whole.nbytes, 1)
            size = max(min(size, fitting or size) // options.batch_size, 1) * options.batch_size
            if whole.size > size:
                whole = whole.take(generator.choice(whole.size, size, replace=False))
            data = whole
        elif is_stream(data):
            data = Replay(
                iter(_first_batches(read_stream(name, data, generator.permutation), size))
            )
        return cls(name, data, options)

    def batches(self, rows: int | None = None) -> Iterator[Batch]:
        """Keras's batches or, given `rows`, fewer and larger ones."""
        if self._whole is not None and self.options.preprocess is None:
            parts = self._whole.split(rows or self.options.batch_size)
        else:
            parts = self._read_again()
            parts = joined(parts, rows) if rows else parts
        return (part.for_keras() for part in parts)

    def subset(self, size: int) -> Examples:
        """A fixed, random choice of `size` of these examples."""
        is_chosen = np.random.default_rng(0).permutation(self.size) < size
        chosen = np.split(is_chosen, np.cumsum(self.batch_sizes))
        parts = (
            part.take(np.flatnonzero(rows))
            for part, rows in zip(self._read_again(), chosen)
            if rows.any()
        )
        options = dataclasses.replace(self.options, steps=None, preprocess=None)
        return Examples(self.name, Replay(joined(parts, self.batch_sizes[0])), options)

    def as_arrays(self, size: int) -> Batch:
        """Up to `size` examples and `SMALL_BYTES`, preprocessed, as one batch of NumPy arrays.

        Of arrays, they are a fixed random choice. Of a stream, they are batches of one shape from
        all along it. Class weights become sample weights.
        """
        if self._whole is not None:
            rows = np.random.default_rng(0).permutation(self.size)[:size]
            chunks = itertools.batched(rows, self.options.batch_size, strict=False)
            parts = self._preprocessed(self._whole.take(np.array(chunk)) for chunk in chunks)
        else:
            parts = itertools.islice(self._read_again(), 0, None, max(self.size // size, 1))
        chosen = _first_batches((part.map(to_dense) for part in parts), size)
        batch = next(joined(chosen, sum(part.size for part in chosen))).take(slice(size))
        return batch._replace(sample_weight=self.weights_of(batch))

    def weights_of(self, batch: Batch) -> Any:
        """The batch's own sample weights, or else its class weights, or else None."""
        return batch.weights(self.options.class_weight)

    @property
    def has_class_weights(self) -> bool:
        return bool(self.options.class_weight) and self.first.sample_weight is None

    def weight_scale(self, model: keras.Model) -> float:
        """The factor by which these examples' weights scale the model's loss."""
        if reductions(model) == {"mean_with_sample_weight"}:
            return 1.0
        return float(np.mean(arrays_in(self.mean_weight) or 1.0)) or 1.0

    def evaluate_arguments(self, with_class_weights: bool, is_preprocessed: bool) -> dict[str, Any]:
        """These examples as `evaluate` takes them. A generator must wrap even bare inputs."""
        as_given = not (is_preprocessed and self.options.preprocess)
        if self._whole is not None and as_given:
            whole = self._whole.for_keras()
            weights = self.weights_of(whole) if with_class_weights else whole.sample_weight
            batch_size = self.options.batch_size
            return {"x": whole.x, "y": whole.y, "sample_weight": weights, "batch_size": batch_size}
        # Keras would fire a `PyDataset`'s `on_epoch_end`.
        is_passed_on = not isinstance(self.data, Replay | keras.utils.PyDataset)
        if as_given and is_passed_on and not (with_class_weights or self.is_bare):
            return {"x": self.data, "steps": self.options.steps}
        batches = self.batches()
        if with_class_weights:
            batches = (batch._replace(sample_weight=self.weights_of(batch)) for batch in batches)
        parts = (tuple(part for part in batch if part is not None) for batch in batches)
        return {"x": parts, "steps": len(self.batch_sizes)}

    def _read(self) -> Iterator[Batch]:
        if self._whole is not None:
            return self._preprocessed(self._whole.split(self.options.batch_size))
        parts = itertools.islice(read_stream(self.name, self.data), self.options.steps)
        return self._preprocessed(parts)

    def _read_again(self) -> Iterator[Batch]:
        try:
            yield from self._read() if self._kept is None else self._kept
        except Exception as error:
            raise UnreadableData(f"`{self.name}` could not be read again: {error}") from error

    def _preprocessed(self, parts: Iterator[Batch]) -> Iterator[Batch]:
        preprocess = self.options.preprocess
        return (preprocessed(self.name, p, preprocess) if preprocess else p for p in parts)

    def _survey(self) -> None:
        is_sliced = self._whole is not None and self.options.preprocess is None
        may_be_endless = self._whole is None and not (
            self.options.steps or self.options.is_finite or stream_length(self.data)
        )
        is_replay = isinstance(self.data, Replay)
        most_kept = _SLOW_STREAM_BYTES if _workers(self.data) > 1 else SMALL_BYTES
        self.batch_sizes: list[int] = []
        self.labelled: list[tuple[Any, Any]] = []
        kept, weight_sums, nbytes, labels = [], [], 0, 0
        for part in self._read():
            if not self.batch_sizes:
                self.first, self.is_bare = part.for_keras(), isinstance(part, _BareInputs)
            self.batch_sizes.append(part.size)
            nbytes += part.nbytes
            if may_be_endless and (
                len(self.batch_sizes) > _ENDLESS_BATCHES
                or (is_replay and nbytes > _ENDLESS_GENERATOR_BYTES)
            ):
                raise self._endless()
            if not is_sliced and nbytes <= most_kept:
                kept.append(part)
            targets = part._replace(x=None).for_keras()
            weights = self.weights_of(targets)
            weight_sums.append([(w.sum(dtype="float64"), w.size) for w in arrays_in(weights)])
            labels += sum(getattr(y, "size", 0) for y in arrays_in(targets.y))
            if labels <= _LABELS_KEPT:
                self.labelled.append((targets.y, weights))
        self.size = sum(self.batch_sizes)
        if self.size == 0:
            raise ValueError(f"`{self.name}` holds no examples. A generator can be read only once.")
        self._kept = kept if len(kept) == len(self.batch_sizes) else None
        means = iter([total / count for total, count in np.sum(weight_sums, axis=0)])
        self.mean_weight = map_arrays(lambda _: float(next(means)), weights)

    def _endless(self) -> ValueError:
        return ValueError(
            f"`{self.name}` is endless, or too long to tell. Pass `validation_steps` to say how "
            "many batches to score."
        )


def _first_batches(batches: Iterable[Batch], size: int) -> list[Batch]:
    """As many as it takes to reach `size` examples or `SMALL_BYTES`."""
    chosen, nbytes = [], 0
    for batch in batches:
        chosen.append(batch)
        size, nbytes = size - batch.size, nbytes + batch.nbytes
        if size <= 0 or nbytes >= SMALL_BYTES:
            break
    return chosen
