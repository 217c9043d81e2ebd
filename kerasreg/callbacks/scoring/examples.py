"""A set of examples that can be scored again and again, in the batches that Keras uses."""

import dataclasses
import itertools
import math
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import keras
import numpy as np

from kerasreg._core import checks
from kerasreg._core.batches import Batch, arrays_in, as_batch, joined, map_arrays
from kerasreg.callbacks.scoring import streams

# A stream up to this size is kept in memory. A larger one is read anew for each score.
SMALL_BYTES = 64 * 1024**2
# A stream of unknown length that passes either limit is taken to be endless.
_ENDLESS_BATCHES = 50_000
_ENDLESS_GENERATOR_BYTES = 2 * 1024**3
_LABELS_KEPT = 2**20


@dataclasses.dataclass(frozen=True)
class Reading:
    """How to read data: `steps` batches of it, or all, each passed through `preprocess`."""

    batch_size: int
    steps: int | None = None
    class_weight: Mapping[Any, float] | None = None
    preprocess: Callable[..., Any] | None = None


class Examples:
    """Arrays or a stream. One pass at the start finds out what scoring needs to know of them."""

    def __init__(self, name: str, data: Any, reading: Reading) -> None:
        self.name, self.data, self.reading = name, data, reading
        self._whole: Batch | None = None
        self._kept: list[Batch] | None = None
        if isinstance(data, tuple | list):
            rows = reading.steps and reading.steps * reading.batch_size
            self._whole = as_batch(name, data).take(slice(rows))
        elif not streams.is_stream(data):
            expected = "(x, y), (x, y, sample_weight), a dataset, a data loader or a generator"
            raise checks.invalid(name, expected, type(data))
        elif reading.steps is None and streams.length(data) == math.inf:
            raise self._endless()
        self._survey()

    @classmethod
    def sample(cls, name: str, data: Any, reading: Reading, size: int) -> Examples:
        """About `size` examples: spread over `data` where it can be indexed, else the first."""
        generator = np.random.default_rng(0)
        if isinstance(data, tuple | list):
            whole = as_batch(name, data)
            fitting = SMALL_BYTES * whole.size // max(whole.nbytes, 1)
            size = max(min(size, fitting or size) // reading.batch_size, 1) * reading.batch_size
            if whole.size > size:
                whole = whole.take(generator.choice(whole.size, size, replace=False))
            data = whole
        elif streams.is_stream(data):
            parts, nbytes = [], 0
            for part in streams.read(name, data, generator.permutation):
                parts.append(part)
                size, nbytes = size - part.size, nbytes + part.nbytes
                if size <= 0 or nbytes >= SMALL_BYTES:
                    break
            data = streams.Replay(iter(parts))
        return cls(name, data, reading)

    def batches(self, rows: int | None = None) -> Iterator[Batch]:
        """Keras's batches or, given `rows`, fewer and larger ones."""
        if self._whole is not None and self.reading.preprocess is None:
            parts = self._split(rows or self.reading.batch_size)
        else:
            parts = self._read() if self._kept is None else iter(self._kept)
            parts = joined(parts, rows) if rows else parts
        return (part.for_keras() for part in parts)

    def weights_of(self, batch: Batch) -> Any:
        """The batch's own sample weights, or else its class weights, or else None."""
        class_weight = self.reading.class_weight
        if batch.sample_weight is not None or not class_weight:
            return batch.sample_weight
        labels = batch.y
        if labels.ndim > 1:
            labels = labels.argmax(axis=-1) if labels.shape[-1] > 1 else labels[..., 0]
        classes, places = np.unique(np.round(labels).astype(int), return_inverse=True)
        by_class = {int(key): value for key, value in class_weight.items()}
        weights = np.array([by_class.get(c, 1.0) for c in classes.tolist()], "float32")
        return weights[places].reshape(labels.shape)

    @property
    def has_class_weights(self) -> bool:
        return bool(self.reading.class_weight) and self.first.sample_weight is None

    def weight_scale(self, model: keras.Model) -> float:
        """The factor by which these examples' weights scale the model's loss."""
        if getattr(model.loss, "reduction", None) == "mean_with_sample_weight":
            return 1.0
        return float(np.mean(arrays_in(self.mean_weight) or 1.0)) or 1.0

    def evaluate_arguments(self, with_class_weights: bool, preprocessed: bool) -> dict[str, Any]:
        """These examples as `evaluate` takes them."""
        as_given = not (preprocessed and self.reading.preprocess)
        if self._whole is not None and as_given:
            whole = self._whole.for_keras()
            weights = self.weights_of(whole) if with_class_weights else whole.sample_weight
            batch_size = self.reading.batch_size
            return {"x": whole.x, "y": whole.y, "sample_weight": weights, "batch_size": batch_size}
        # Keras would fire a `PyDataset`'s `on_epoch_end`.
        is_passed_on = not isinstance(self.data, streams.Replay | keras.utils.PyDataset)
        if as_given and is_passed_on and not with_class_weights:
            return {"x": self.data, "steps": self.reading.steps}
        batches = self.batches()
        if with_class_weights:
            batches = (batch._replace(sample_weight=self.weights_of(batch)) for batch in batches)
        parts = (tuple(part for part in batch if part is not None) for batch in batches)
        return {"x": parts, "steps": len(self.batch_sizes)}

    def _split(self, rows: int) -> Iterator[Batch]:
        whole = self._whole
        assert whole is not None
        return (whole.take(slice(start, start + rows)) for start in range(0, whole.size, rows))

    def _read(self) -> Iterator[Batch]:
        reading = self.reading
        if self._whole is None:
            parts = itertools.islice(streams.read(self.name, self.data), reading.steps)
        else:
            parts = self._split(reading.batch_size)  # type: ignore[assignment]
        for part in parts:
            if reading.preprocess is not None:
                result = reading.preprocess(*part.for_keras())
                part = as_batch(self.name, keras.utils.unpack_x_y_sample_weight(result))
            yield part

    def _survey(self) -> None:
        is_sliced = self._whole is not None and self.reading.preprocess is None
        may_be_endless = self._whole is None and not (
            self.reading.steps or streams.length(self.data)
        )
        is_replay = isinstance(self.data, streams.Replay)
        self.batch_sizes: list[int] = []
        # The first targets and their weights, as many as are small.
        self.labelled: list[tuple[Any, Any]] = []
        kept, weight_sums, nbytes, labels = [], [], 0, 0
        for part in self._read():
            if not self.batch_sizes:
                self.first = part.for_keras()
            self.batch_sizes.append(part.size)
            nbytes += part.nbytes
            if may_be_endless and (
                len(self.batch_sizes) > _ENDLESS_BATCHES
                or (is_replay and nbytes > _ENDLESS_GENERATOR_BYTES)
            ):
                raise self._endless()
            if not is_sliced and nbytes <= SMALL_BYTES:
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
        # In the structure of the weights, or None.
        self.mean_weight = map_arrays(lambda _: float(next(means)), weights)

    def _endless(self) -> ValueError:
        return ValueError(
            f"`{self.name}` is endless, or too long to tell. Pass `validation_steps` to say how "
            "many batches to score."
        )
