"""Dropout that learns its rate."""

import math
from typing import Any

import keras
from keras import ops

from kerasreg._core import checks
from kerasreg._core.anatomy import kernels
from kerasreg._core.penalties import LayerPenalty
from kerasreg._core.tensors import Shape, Tensor, densify, widen
from kerasreg.layers._parts.prior_layer import PriorLayer
from kerasreg.layers._parts.random_layer import RandomLayer
from kerasreg.layers._parts.wrapper import Wrapper

# The paper's value. The authors' code has 2/3 for convolutions.
_TEMPERATURE = 0.1


@keras.saving.register_keras_serializable("kerasreg")
class ConcreteDropout(PriorLayer, RandomLayer, Wrapper):
    """Drops a layer's inputs at a rate that it learns (Gal et al. 2017).

    With `p` the rate, `W` the layer's kernels and `n` its input features, the penalty is
    `(weight_strength * sum(W**2) / (1 - p) - entropy_strength * n * entropy(p))`, divided by
    `train_size * targets`. An example keeps one mask across time steps or pixels. Read the
    learned rate from `.rate`.

    ```python
    layer = kerasreg.layers.ConcreteDropout(keras.layers.Dense(32, "relu"), train_size=len(x))
    outputs = layer(x, training=True)
    print(layer.rate)
    ```

    Args:
        layer: The layer whose inputs are dropped.
        train_size: Number of training examples.
        targets: Number of targets in one example, such as 50 for 50 labels. By default they are
            counted in the compiled loss. Pass it if you compute the loss yourself.
        initial_rate: The rate that training starts from, in (0, 1).
        weight_strength: The squared prior length-scale of the paper.
        entropy_strength: 1 suits a cross-entropy. For a mean squared error, use twice the
            variance of the targets' noise.
        seed: Seed of the masks.
    """

    def __init__(
        self,
        layer: keras.Layer,
        *,
        train_size: int,
        targets: int | None = None,
        initial_rate: float = 0.1,
        weight_strength: float = 1e-4,
        entropy_strength: float = 1.0,
        seed: int | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(layer=layer, train_size=train_size, targets=targets, seed=seed, **kwargs)
        if isinstance(layer, keras.layers.Embedding):
            raise checks.invalid("layer", "a layer that takes features, not indices", layer)
        self.initial_rate = checks.number(
            "initial_rate", initial_rate, "a probability in (0, 1)", lambda p: 0 < p < 1
        )
        self.weight_strength = checks.non_negative("weight_strength", weight_strength)
        self.entropy_strength = checks.non_negative("entropy_strength", entropy_strength)

    @property
    def rate(self) -> float:
        """The current probability of dropping."""
        if not self.built:
            return self.initial_rate
        return float(ops.convert_to_numpy(ops.sigmoid(self.rate_logit)))

    def attach(self, input_shape: Shape) -> None:
        channels_first = getattr(self.layer, "data_format", None) == "channels_first"
        self._feature_axis = 1 if channels_first else len(input_shape) - 1
        self._features: Any = input_shape[self._feature_axis]
        logit = math.log(self.initial_rate / (1 - self.initial_rate))
        self.rate_logit = self.add_weight(
            name="rate_logit",
            shape=(),
            initializer=keras.initializers.Constant(logit),
            regularizer=LayerPenalty(self._penalty),
            autocast=False,
        )

    def _penalty(self) -> Tensor:
        logit = widen(self.rate_logit)
        p = ops.sigmoid(logit)
        entropy = p * ops.softplus(-logit) + (1 - p) * ops.softplus(logit)
        squares = sum(ops.sum(ops.square(widen(kernel))) for kernel in kernels(self.layer))
        prior = self.weight_strength * squares * (1 + ops.exp(logit))
        return (prior - self.entropy_strength * self._features * entropy) / self.target_count()

    def run(self, training: bool, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Tensor:
        if not training:
            return self.layer(*args, **kwargs)
        x = densify(args[0], self.compute_dtype)
        shape = [ops.shape(x)[0], *[1] * (len(x.shape) - 1)]
        shape[self._feature_axis] = self._features
        logit = ops.cast(self.rate_logit, "float32")
        u = ops.clip(self.uniform(shape), 1e-7, 1 - 1e-7)
        keep = ops.sigmoid(-(logit + ops.log(u) - ops.log1p(-u)) / _TEMPERATURE)
        dropped = x * ops.cast(keep * (1 + ops.exp(logit)), self.compute_dtype)
        return self.layer(dropped, *args[1:], **kwargs)

    def get_config(self) -> dict[str, Any]:
        return {
            **super().get_config(),
            "initial_rate": self.initial_rate,
            "weight_strength": self.weight_strength,
            "entropy_strength": self.entropy_strength,
        }
