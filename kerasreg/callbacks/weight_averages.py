"""Averages a run's weights, and gets each average ready to be scored."""

import contextlib
import dataclasses
import math
from collections.abc import Iterator, Sequence
from typing import Any

import keras
import numpy as np
from keras import ops

from kerasreg._core.anatomy import walk
from kerasreg._core.batches import Batch, example_width
from kerasreg._core.data import Examples
from kerasreg._core.optimizer_parts import unscaled
from kerasreg._core.probe import Probe
from kerasreg._core.scopes import all_variables, discarding_updates, intercepted
from kerasreg._core.tensors import Tensor
from kerasreg.callbacks.weights import Weights, copy_weights, is_frozen, put_weights

# The newest epoch has weight WINDOW / (epochs + WINDOW), so the window grows with the run.
WINDOW = 4
# With more numbers than this in the validation inputs or in the weights, the average is not
# scored at every epoch.
_COSTLY_NUMBERS = 2**17
# The longer the run, the more slowly the average moves: after each stretch of this many epochs,
# one more passes between two scores.
_STRETCH = 12
_LONGEST_PERIOD = 3
_LONGEST_PERIOD_PAST_BEST = 6


@dataclasses.dataclass
class RunningAverage:
    weights: Weights = dataclasses.field(default_factory=list)
    count: int = 0
    # The `count` when it was last scored, and when it scored best. `lowest` is that score's cost.
    scored_at: int = 0
    best_at: int = 0
    lowest: float = math.inf

    @property
    def period(self) -> int:
        """The epochs from one score to the next, where scores are costly. Fewest near the best."""
        past_best = self.scored_at - self.best_at
        if past_best >= 2:
            return min(past_best + 2, _LONGEST_PERIOD_PAST_BEST)
        return min(1 + self.count // _STRETCH, _LONGEST_PERIOD)

    def note_score(self, cost: float) -> None:
        self.scored_at = self.count
        if cost < self.lowest:
            self.lowest, self.best_at = cost, self.count

    def update(self, live: Weights, averaged: Sequence[bool]) -> None:
        """Adds `live`. Weights not marked in `averaged`, such as counters, follow it."""
        share = WINDOW / (self.count + WINDOW)
        self.weights = [
            _blend(old, new, share) if include else new
            for old, new, include in zip(self.weights or live, live, averaged, strict=True)
        ]
        self.count += 1


def _blend(old: np.ndarray, new: np.ndarray, share: float) -> np.ndarray:
    blend = np.subtract(new, old, dtype="float64" if new.dtype == "float64" else "float32")
    blend *= share
    blend += old
    # A weight that a sparse method has set to zero stays exactly zero.
    blend *= new != 0
    return blend


class Averager:
    """Keeps a model's running average, and puts it in the model when it is due to be scored."""

    def __init__(
        self, model: keras.Model, train: Examples | None, validation: Examples | None
    ) -> None:
        self._model, self._train = model, train
        self._inputs = validation.size * example_width(validation.first.x) if validation else 0
        self._statistics: BatchStatistics | None = None
        self._moving: list[keras.Layer] = []

    def update(self, average: RunningAverage, live: Weights) -> None:
        blended = [
            keras.backend.is_float_dtype(w.dtype) and not is_frozen(w) for w in self._model.weights
        ]
        average.update(live, blended)

    def is_due(self, average: RunningAverage) -> bool:
        weights = sum(math.prod(w.shape) for w in self._model.weights)
        is_cheap = max(self._inputs, weights) <= _COSTLY_NUMBERS
        return is_cheap or average.count - average.scored_at >= average.period

    def install_each(
        self, live: Weights, average: RunningAverage, rows: int | None
    ) -> Iterator[Weights]:
        """Puts each average in the model, which must hold `live`, and yields its weights."""
        model = self._model
        if uses_ema(model):
            model.optimizer.finalize_variable_values(model.trainable_weights)
            # Installed anew: on JAX they share buffers with the optimizer, which scoring frees.
            yield self._install(copy_weights(model, live))
        if average.count > 1:
            weights = self._install(average.weights)
            yield self._with_fresh_statistics(live, weights, rows)

    def _install(self, weights: Weights) -> Weights:
        """Sets the weights, constrained: an average need not meet the constraints its parts do."""
        weights = [
            _constrained(variable, value) if variable.constraint and variable.trainable else value
            for variable, value in zip(self._model.weights, weights)
        ]
        put_weights(self._model, weights)
        return weights

    def _with_fresh_statistics(self, live: Weights, average: Weights, rows: int | None) -> Weights:
        model = self._model
        if self._statistics is None:
            # Statistics that training leaves alone belong to a frozen base, and must stay.
            pairs = zip(model.weights, live, average)
            moving = {id(v) for v, a, b in pairs if v.name == "moving_mean" and (a != b).any()}
            self._moving = [
                layer
                for layer in walk(model)
                if isinstance(layer, keras.layers.BatchNormalization)
                and id(layer.moving_mean) in moving
            ]
            self._statistics = BatchStatistics(model, self._moving)
        if self._train is None or not self._moving:
            return average
        # Joined batches may not fit in memory, and a model with no `call` cannot be run at all.
        for size in dict.fromkeys([rows, None]):
            with contextlib.suppress(Exception):
                self._statistics.recompute(list(self._train.batches(size)))
                break
        else:
            self._moving = []  # The statistics stay averaged.
            return self._install(average)
        fresh = {id(v) for norm in self._moving for v in (norm.moving_mean, norm.moving_variance)}
        return [v.numpy() if id(v) in fresh else value for v, value in zip(model.weights, average)]


def uses_ema(model: Any) -> bool:
    optimizer = unscaled(getattr(model, "optimizer", None))
    parts = getattr(optimizer, "optimizers", [optimizer])
    return any(getattr(part, "use_ema", False) for part in parts)


def _constrained(variable: keras.Variable, value: np.ndarray) -> np.ndarray:
    return keras.ops.convert_to_numpy(variable.constraint(keras.ops.convert_to_tensor(value)))


class BatchStatistics:
    """Recomputes BatchNormalization statistics, which do not average along with the weights."""

    def __init__(self, model: keras.Model, norms: list[keras.Layer]) -> None:
        self._model, self._norms = model, norms
        self._probe = Probe(model, self._forward)

    def recompute(self, batches: Sequence[Batch]) -> None:
        """Sets the moving statistics to the data's."""
        moments = [self._probe.predict_on_batch(batch.x) for batch in batches]
        sizes = [batch.size for batch in batches]
        for index, norm in enumerate(self._norms):
            # Each replica of a `tf.distribute` strategy appends the same two rows.
            means, variances = np.stack([m[index][:2] for m in moments], axis=1)
            mean = np.average(means, axis=0, weights=sizes)
            norm.moving_mean.assign(mean)
            norm.moving_variance.assign(
                np.average(variances + (means - mean) ** 2, axis=0, weights=sizes)
            )

    def _forward(self, x: Any) -> list[Tensor]:
        with (
            discarding_updates(all_variables(self._model)),
            intercepted(self._norms, _without_momentum),
        ):
            self._model(x, training=False)
            return [ops.stack([n.moving_mean.value, n.moving_variance.value]) for n in self._norms]


def _without_momentum(norm: keras.Layer, call: Any, *args: Any, **kwargs: Any) -> Tensor:
    """Runs the layer in training mode, so that its moving statistics become this batch's own."""
    momentum, norm.momentum = norm.momentum, 0.0
    try:
        return call(*args, **{**kwargs, "training": True})
    finally:
        norm.momentum = momentum
