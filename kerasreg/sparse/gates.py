"""A model with a gate on each group of columns, which a penalty can close."""

from typing import Any

import keras
import numpy as np
from keras import ops

from kerasreg._core.anatomy import is_kernel
from kerasreg._core.tensors import Tensor, widen
from kerasreg.layers._parts.random_layer import RandomLayer
from kerasreg.sparse.columns import Columns
from kerasreg.sparse.framing import Scale

# The layers behind a gate could grow to make up for its closing. Decay resists that, and noise
# makes it pointless, even where normalisation undoes the decay.
_DECAY = 1e-3
_NOISE = 0.1
# Without dropout, a column that repeats another would be closed before one of pure noise.
_DROPOUT = 0.2


class Gated(keras.Model):
    """With no `fixed` gate open it learns its gates, under `strength * sum(gates)`.

    A gate that reaches zero gets no more gradient, so it stays closed. `unit` is a typical loss,
    which the penalties are relative to.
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
