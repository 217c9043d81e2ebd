"""Ranks groups of columns by when a growing penalty closes their gates, and scores the best few."""

from collections.abc import Callable
from typing import Any

import keras
import numpy as np

from kerasreg._core.anatomy import walk
from kerasreg._core.batches import Batch
from kerasreg._core.probe import Probe
from kerasreg.sparse.columns import Columns
from kerasreg.sparse.framing import Scale
from kerasreg.sparse.gates import Gated

_FIRST_STRENGTH, _GROWTH, _LAST_STRENGTH = 1e-3, 1.05, 1e3
_RANKING_RATE, _SCORING_RATE = 1e-2, 5e-3
_MOST_ROUNDS, _PATIENCE = 80, 8
# BatchNormalization's usual momentum would leave its statistics many rounds behind the weights.
_MOST_MOMENTUM = 0.8
# The validation rows are scored in this many parts, whose spread gives a standard error.
_PARTS = 20
_ROWS_AT_ONCE = 4096


class Path:
    """Trains one compiled model throughout, in rounds of about an epoch.

    `model` takes every column, and is changed. The sample weights include any class weights.
    """

    def __init__(
        self, model: keras.Model, columns: Columns, train: Batch, validation: Batch, seed: int
    ) -> None:
        self._train, self.validation = train, validation
        self._seed, self._rng = seed, np.random.default_rng(seed)
        self._batch_size = min(int(np.clip(train.size // 10, 32, 256)), train.size)
        self._steps = int(np.clip(train.size // self._batch_size, 10, 40))
        for layer in walk(model):
            if isinstance(layer, keras.layers.BatchNormalization):
                layer.momentum = min(layer.momentum, _MOST_MOMENTUM)
        scale = Scale.of(train.x)
        self._gated = gated = Gated(model, columns, scale, self._blind_loss(model, scale))
        gated.compile(keras.optimizers.Adam(), auto_scale_loss=False)
        gated.optimizer.build(gated.trainable_variables)
        self._start = [(v, v.numpy()) for v in (*gated.weights, *gated.optimizer.variables)]
        self._probe = Probe(gated, self._loss_of)

    def rank(self, on_closed: Callable[[int], None]) -> np.ndarray:
        """The groups, best first. `on_closed` is told how many gates have closed."""
        self._restart(_RANKING_RATE)
        count = self._gated.gates.shape[0]
        rounds_open, last_gate = np.zeros(count), np.ones(count)
        strength, is_open = _FIRST_STRENGTH, np.ones(count, bool)
        while is_open.sum() > 1 and strength < _LAST_STRENGTH:
            self._gated.strength.assign(strength)
            self._train_round()
            gates = self._gated.gates.numpy()
            if not np.isfinite(gates).all():
                raise ValueError("Training diverged. Check that the loss suits the targets.")
            is_open &= gates > 0
            rounds_open += is_open
            last_gate[is_open] = gates[is_open]
            strength *= _GROWTH
            on_closed(int(count - is_open.sum()))
        return np.lexsort((-last_gate, -rounds_open))

    def score(self, groups: np.ndarray) -> np.ndarray:
        """The loss on each part of the validation rows, after a short training on these groups.

        It starts afresh, because along the path the penalty shrinks the columns that are left.
        """
        gated = self._gated
        self._restart(_SCORING_RATE)
        gated.fixed.assign(np.isin(np.arange(gated.fixed.shape[0]), groups).astype("float32"))
        losses, best_weights = [], []
        for finished in range(_MOST_ROUNDS):
            self._train_round()
            losses.append(np.nan_to_num(self._loss(self.validation), nan=np.inf))
            best = int(np.argmin(losses))
            if best == finished:
                best_weights = gated.get_weights()
            elif finished - best >= _PATIENCE:
                break
        gated.set_weights(best_weights)
        count = min(_PARTS, self.validation.size)
        parts = (self.validation.take(slice(first, None, count)) for first in range(count))
        return np.array([self._loss(part) for part in parts])

    def _blind_loss(self, model: keras.Model, scale: Scale) -> float:
        """The untrained model's loss with every gate closed."""
        batch = self._train.take(self._rng.permutation(self._train.size)[:_ROWS_AT_ONCE])
        batch = batch._replace(x=np.tile(scale.centre, (batch.size, 1))).for_keras()
        x, y, weights = batch.map(keras.ops.convert_to_tensor)
        loss = model.compute_loss(x, y, model(x, training=False), weights, training=False)
        return abs(float(keras.ops.convert_to_numpy(loss))) or 1.0

    def _restart(self, learning_rate: float) -> None:
        """Runs start alike and get the same batches, so that only their columns differ."""
        self._rng = np.random.default_rng(self._seed)
        for variable, value in self._start:
            variable.assign(value)
        self._gated.optimizer.learning_rate = learning_rate

    def _train_round(self) -> None:
        needed = self._steps * self._batch_size
        rows = self._rng.choice(self._train.size, min(needed, self._train.size), replace=False)
        for batch_rows in np.resize(rows, (self._steps, self._batch_size)):
            self._gated.train_on_batch(*self._train.take(batch_rows))

    def _loss(self, data: Batch) -> float:
        total = 0.0
        for start in range(0, data.size, _ROWS_AT_ONCE):
            batch = data.take(slice(start, start + _ROWS_AT_ONCE))
            feed = {name: part for name, part in batch._asdict().items() if part is not None}
            total += float(self._probe.predict_on_batch(feed)[0]) * batch.size
        return total / data.size

    def _loss_of(self, feed: dict[str, Any]) -> Any:
        x, y, weights = Batch(**feed)
        outputs = self._gated(x, training=False)
        return self._gated.compute_loss(x, y, outputs, weights, training=False)[None]
