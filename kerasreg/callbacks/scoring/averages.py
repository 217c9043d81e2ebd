"""The averaged weights that compete with an epoch's own."""

from collections.abc import Iterator
from typing import Any

import keras
import numpy as np

from kerasreg._core.anatomy import walk
from kerasreg._core.data import Examples
from kerasreg._core.optimizer_parts import unscaled
from kerasreg.callbacks.scoring.batch_statistics import BatchStatistics
from kerasreg.callbacks.state.averaging import RunningAverage, Weights


class Averages:
    def __init__(self, model: keras.Model, train: Examples | None) -> None:
        self._model, self._train = model, train
        self._statistics: BatchStatistics | None = None
        self._moving: list[keras.Layer] = []

    def install_each(
        self, live: Weights, average: RunningAverage, rows: int | None
    ) -> Iterator[Weights]:
        """Puts each average in the model, which must hold `live`, and yields its weights."""
        model = self._model
        if uses_ema(model):
            model.optimizer.finalize_variable_values(model.trainable_weights)
            # Installed anew: on JAX they share buffers with the optimizer, which scoring frees.
            yield self._install(model.get_weights())
        if average.count > 1:
            weights = self._install(average.weights)
            yield self._with_fresh_statistics(live, weights, rows)

    def _install(self, weights: Weights) -> Weights:
        """An average of weights that meet a constraint need not meet it itself."""
        weights = [
            _constrained(variable, value) if variable.constraint and variable.trainable else value
            for variable, value in zip(self._model.weights, weights)
        ]
        self._model.set_weights(weights)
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
        try:
            self._statistics.recompute(list(self._train.batches(rows)))
        except Exception:
            # A model with no `call` cannot be run by us. Its statistics stay averaged.
            self._moving = []
            return self._install(average)
        fresh = {id(v) for norm in self._moving for v in (norm.moving_mean, norm.moving_variance)}
        return [v.numpy() if id(v) in fresh else value for v, value in zip(model.weights, average)]


def uses_ema(model: Any) -> bool:
    optimizer = unscaled(getattr(model, "optimizer", None))
    parts = getattr(optimizer, "optimizers", [optimizer])
    return any(getattr(part, "use_ema", False) for part in parts)


def _constrained(variable: keras.Variable, value: np.ndarray) -> np.ndarray:
    return keras.ops.convert_to_numpy(variable.constraint(keras.ops.convert_to_tensor(value)))
