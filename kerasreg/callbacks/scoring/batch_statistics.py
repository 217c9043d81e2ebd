"""Recomputes BatchNormalization statistics, which do not average along with the weights."""

from collections.abc import Sequence
from typing import Any

import keras
import numpy as np
from keras import ops

from kerasreg._core.batches import Batch
from kerasreg._core.probe import Probe
from kerasreg._core.scopes import all_variables, discarding_updates, intercepted
from kerasreg._core.tensors import Tensor


class BatchStatistics:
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
    """With no momentum, the moving statistics become this batch's own."""
    momentum, norm.momentum = norm.momentum, 0.0
    try:
        return call(*args, **{**kwargs, "training": True})
    finally:
        norm.momentum = momentum
