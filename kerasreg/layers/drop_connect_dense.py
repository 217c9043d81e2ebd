"""`Dense` with dropped connections."""

import math
from typing import Any

import keras
from keras import ops

from kerasreg._core import checks
from kerasreg._core.tensors import Tensor, densify, widen
from kerasreg.layers._parts import gaussian
from kerasreg.layers._parts.noisy_dense import NoisyDense
from kerasreg.layers._parts.random_layer import per_example_shape
from kerasreg.layers._parts.weight_masks import masked_affine

_MIXING_ACTIVATIONS = (keras.activations.softmax, keras.activations.log_softmax)


@keras.saving.register_keras_serializable("kerasreg")
class DropConnectDense(NoisyDense):
    """`Dense` that drops each connection with probability `rate` in training (Wan et al. 2013).

    Kept connections are scaled by `1 / (1 - rate)`. The layer takes `Dense`'s other arguments by
    keyword and has the same weights in the same order. An input of rank 3 or more keeps one
    mask per example across its middle axes. LoRA works; quantization is an error.

    ```python
    hidden = kerasreg.layers.DropConnectDense(128, 0.2, activation="relu")
    model = keras.Sequential([keras.Input((64,)), hidden, keras.layers.Dense(10, "softmax")])
    ```

    Args:
        units: Size of the output's last axis.
        rate: Probability of dropping a connection, in [0, 1).
        sampling: `"example"` gives each example an exactly Bernoulli mask; different examples'
            masks are nearly uncorrelated, not independent. `"batch"` shares one mask over the
            batch. `"gaussian"` draws each pre-activation from the normal with the same mean and
            variance.
        inference: `"mean"` is exactly `Dense`. `"gaussian"` is the paper's: the activation's
            mean under that normal.
        inference_samples: With Gaussian inference, average this many random draws. `None` is
            deterministic: a closed form for ReLU, a fixed rule otherwise.
        drop_bias: Whether the bias is dropped too.
        seed: Seed of the masks.
    """

    def __init__(
        self,
        units: int,
        rate: float = 0.5,
        *,
        sampling: str = "example",
        inference: str = "mean",
        inference_samples: int | None = None,
        drop_bias: bool = True,
        seed: int | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(units=checks.integer("units", units), seed=seed, **kwargs)
        self.rate = checks.rate("rate", rate)
        self.sampling = checks.choice("sampling", sampling, ("example", "batch", "gaussian"))
        self.inference = checks.choice("inference", inference, ("mean", "gaussian"))
        self.inference_samples = checks.optional_integer("inference_samples", inference_samples)
        self.drop_bias = checks.flag("drop_bias", drop_bias)
        if inference == "mean" and inference_samples is not None:
            raise checks.invalid(
                "inference_samples", "None unless inference='gaussian'", inference_samples
            )

    @property
    def predicts_as_dense(self) -> bool:
        """Whether inference is exactly that of a `Dense` with these weights."""
        is_linear = self.activation is keras.activations.linear and not self.inference_samples
        return self.inference == "mean" or self.rate == 0 or is_linear

    def call(self, inputs: Tensor, training: bool | None = None) -> Tensor:
        if self.rate == 0 or (not training and self.predicts_as_dense):
            return super().call(ops.cast(inputs, self.compute_dtype))
        x = densify(inputs, self.compute_dtype)
        if not training:
            return ops.cast(self._expected_activation(x), self.compute_dtype)
        if self.sampling == "gaussian":
            kernel = ops.convert_to_tensor(self.kernel)
            return self.activation(self.sample_affine(x, kernel, self._std(x, kernel)))
        per_example = self.sampling == "example"
        return self.activation(masked_affine(self, x, self, self.rate, per_example, self.drop_bias))

    def _std(self, x: Tensor, kernel: Tensor) -> Tensor:
        bias = widen(self.bias) if self.drop_bias and self.bias is not None else None
        odds = self.rate / (1 - self.rate)
        return gaussian.noise_std(x, ops.square(widen(kernel)), bias) * math.sqrt(odds)

    def _expected_activation(self, x: Tensor) -> Tensor:
        kernel = ops.convert_to_tensor(self.kernel)
        mean, std = widen(self.affine(x, kernel)), self._std(x, kernel)
        if self.inference_samples:
            # Drawn before the loop, as JAX requires. Examples share draws up to a random sign.
            dtype = keras.backend.standardize_dtype(std.dtype)
            noise = self.normal((self.inference_samples, self.units), dtype)
            std *= self.coin_flips(per_example_shape(x, self.units), (-1, 1), dtype)
        elif self.activation is keras.activations.relu:
            return gaussian.expected_relu(mean, std)
        else:
            points = 256 if self.activation in _MIXING_ACTIVATIONS else 64
            noise = gaussian.fixed_noise(points, self.units)
        return gaussian.expected_activation(self.activation, mean, std, noise)

    def get_config(self) -> dict[str, Any]:
        return {
            **super().get_config(),
            "rate": self.rate,
            "sampling": self.sampling,
            "inference": self.inference,
            "inference_samples": self.inference_samples,
            "drop_bias": self.drop_bias,
        }
