"""The search of `select_features`: which groups of columns are best, and how many to keep.

Each group passes through a gate. A growing penalty closes the gates, and the order in which they
close ranks the groups. The best few are then scored in several numbers.
"""

from collections.abc import Callable, Mapping
from typing import Any

import keras
import numpy as np
from keras import ops

from kerasreg._core.anatomy import is_kernel, walk
from kerasreg._core.batches import Batch
from kerasreg._core.probe import Probe
from kerasreg._core.tensors import Tensor, widen
from kerasreg.layers._parts.random_layer import RandomLayer
from kerasreg.sparse.columns import Columns
from kerasreg.sparse.framing import Scale

_FIRST_STRENGTH, _GROWTH, _LAST_STRENGTH = 1e-3, 1.05, 1e3
_RANKING_RATE, _SCORING_RATE = 1e-2, 5e-3
_MOST_ROUNDS, _PATIENCE = 80, 8
# BatchNormalization's usual momentum would leave its statistics many rounds behind the weights.
_MOST_MOMENTUM = 0.8
# The validation rows are scored in this many parts, whose spread gives a standard error.
_PARTS = 20
_ROWS_AT_ONCE = 4096

# The layers behind a gate could grow to make up for its closing. Decay resists that, and noise
# makes it pointless, even where normalisation undoes the decay.
_DECAY = 1e-3
_NOISE = 0.1
# Without dropout, a column that repeats another would be closed before one of pure noise.
_DROPOUT = 0.2

_FIRST_SIZES = 10
_MOST_REFINEMENTS = 3
# As in an information criterion, each group must save this much, in examples' worth of loss.
# Otherwise one lucky run with all the columns could keep every one of them.
_PRICE = 0.5


class PenaltyPath:
    """Ranks and scores groups. It compiles one model, and trains it in rounds of about an epoch.

    `model` takes every column, and is changed. The sample weights include any class weights.
    """

    def __init__(
        self, model: keras.Model, columns: Columns, train: Batch, validation: Batch, *, seed: int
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
        running = {"jit_compile": model.jit_compile, "run_eagerly": model.run_eagerly}
        gated.compile(keras.optimizers.Adam(), auto_scale_loss=False, **running)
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
        """Goes back to the first weights and batches, so that runs differ only in their columns."""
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


class Gated(keras.Model):
    """A model behind a gate for each group of columns.

    While `fixed` is all zeros, it learns `gates` under the penalty `strength * sum(gates)`. A gate
    that reaches zero gets no more gradient, so it stays closed. Otherwise it sees just the groups
    marked in `fixed`. `unit` is a typical loss, which the penalties are relative to.
    """

    def __init__(self, model: keras.Model, columns: Columns, scale: Scale, unit: float) -> None:
        super().__init__(dtype=keras.config.floatx(), name="gated")
        self.model, self._columns, self._scale, self._unit = model, columns, scale, unit
        self.noise = RandomLayer()
        self.noise.built = True
        shape = columns.group_sizes.shape
        self.gates = self.add_weight(name="gates", shape=shape, initializer="ones")
        self.fixed = self.add_weight(
            name="fixed", shape=shape, initializer="zeros", trainable=False
        )
        self.strength = self.add_weight(
            name="strength", shape=(), initializer="zeros", trainable=False
        )
        self.built = True

    def _is_learning(self) -> Tensor:
        return 1 - ops.max(self.fixed)

    def call(self, x: Tensor, training: bool | None = None) -> Tensor:
        centre, spread = (
            ops.convert_to_tensor(values, self.compute_dtype)
            for values in (self._scale.centre, self._scale.spread)
        )
        learnt = ops.relu(self.gates) * self._is_learning()
        gates = learnt
        if training:
            shape = (ops.shape(x)[0], self.gates.shape[0])
            gates = (
                learnt * self.noise.keep_mask(shape, _DROPOUT, self.compute_dtype) / (1 - _DROPOUT)
            )
        group_of = self._columns.group_of
        x = centre + (x - centre) * ops.take(ops.add(gates, self.fixed), group_of, axis=-1)
        if training:
            is_open = ops.take(ops.sign(ops.stop_gradient(learnt)), group_of)
            x += self.noise.normal(ops.shape(x), self.compute_dtype) * (_NOISE * spread * is_open)
        return self.model(x, training=training)

    def compute_loss(
        self,
        x: Any = None,
        y: Any = None,
        y_pred: Any = None,
        sample_weight: Any = None,
        training: bool = True,
    ) -> Tensor:
        loss = self.model.compute_loss(x, y, y_pred, sample_weight, training)
        if not training:
            return loss - sum(ops.sum(widen(term)) for term in self.model.losses)
        # As in the group lasso, a larger group pays more.
        prices = ops.convert_to_tensor(np.sqrt(self._columns.group_sizes), self.compute_dtype)
        lasso = ops.multiply(self.strength, ops.sum(prices * ops.relu(self.gates)))
        weights = filter(is_kernel, self.model.trainable_weights)
        decay = _DECAY / 2 * sum(ops.sum(ops.square(kernel)) for kernel in weights)
        return loss / self._unit + self._is_learning() * (lasso + decay)

    # The model's own metrics would only cost time.
    def compute_metrics(self, *args: Any, **kwargs: Any) -> dict[str, Tensor]:
        return {}

    def reset_metrics(self) -> None:
        pass


def choose_size(count: int, score: Callable[[int], np.ndarray], examples: int) -> int:
    """How many of `count` ranked groups to keep, by the one-standard-error rule.

    `score(size)` gives the best `size` groups' loss on each part of the validation examples.
    """
    sizes = np.unique(np.geomspace(1, count, _FIRST_SIZES).round().astype(int))
    losses = {size: score(size) for size in sizes.tolist()}
    for _ in range(_MOST_REFINEMENTS):
        chosen = _smallest_as_good(losses, examples)
        too_few = max((size for size in losses if size < chosen), default=0)
        if chosen - too_few > 1:
            middle = (chosen + too_few) // 2
            losses[middle] = score(middle)
    return _smallest_as_good(losses, examples)


def _smallest_as_good(losses: Mapping[int, np.ndarray], examples: int) -> int:
    """The smallest size that trails the best by no more than the standard error of their gap."""
    finite = {size: parts for size, parts in losses.items() if np.isfinite(parts).all()}
    if not finite:
        raise ValueError("No set of columns had a finite validation loss. Check the targets.")
    price = _PRICE * abs(min(parts.mean() for parts in finite.values())) / examples
    costs = {size: parts + price * size for size, parts in finite.items()}
    best = min(costs.values(), key=lambda parts: parts.mean())
    gaps = {size: parts - best for size, parts in costs.items()}
    return min(size for size, gap in gaps.items() if gap.mean() <= gap.std() / np.sqrt(len(gap)))
