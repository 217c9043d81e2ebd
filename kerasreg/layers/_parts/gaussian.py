"""Pre-activations as normal variables: their spread, and an activation's mean under it."""

import math
import statistics
from collections.abc import Callable

import keras
import numpy as np
from keras import ops

from kerasreg._core.tensors import Tensor, widen

_DRAWS_AT_ONCE = 8
# A power of two, so that its square has an exact root.
_TINY = 2.0**-50
# Abramowitz and Stegun 26.2.17, highest power first. LiteRT cannot run `erf`.
_TAIL_POLYNOMIAL = (1.330274429, -1.821255978, 1.781477937, -0.356563782, 0.319381530)
_TAIL_SCALE = 0.2316419


def noise_std(x: Tensor, kernel_variance: Tensor, bias_std: Tensor | None = None) -> Tensor:
    """`sqrt(x**2 @ kernel_variance + bias_std**2)`, in at least float32."""
    x = widen(x)
    # bfloat16 holds values whose squares float32 does not, so work relative to each row's largest.
    scale = ops.max(ops.abs(x), axis=-1, keepdims=True)
    if bias_std is not None:
        scale = ops.maximum(scale, ops.max(ops.abs(bias_std)))
    scale = ops.stop_gradient(ops.where(scale > 1e-30, scale, 1.0))
    variance = ops.matmul(ops.square(x / scale), kernel_variance)
    if bias_std is not None:
        variance += ops.square(bias_std / scale)
    # The shift keeps the gradient finite at zero, at less cost than two `where`s.
    return (ops.sqrt(variance + _TINY**2) - _TINY) * scale


def expected_relu(mean: Tensor, std: Tensor) -> Tensor:
    """`E[relu(mean + std * z)]` in closed form."""
    distance = ops.minimum(ops.abs(mean) / ops.where(std > 0, std, 1.0), 12.0)
    density = ops.exp(-0.5 * ops.square(distance)) * (1 / math.sqrt(2 * math.pi))
    t = 1 / (1 + _TAIL_SCALE * distance)
    tail_over_density = 0.0
    for coefficient in _TAIL_POLYNOMIAL:
        tail_over_density = (tail_over_density + coefficient) * t
    return ops.relu(mean) + std * density * ops.maximum(1 - distance * tail_over_density, 0.0)


def fixed_noise(points: int, units: int) -> np.ndarray:
    """Normal quantiles in an order of each unit's own, mirrored so that odd terms cancel.

    The orders differ so that activations that mix units, such as softmax, see them as independent.
    """
    normal = statistics.NormalDist()
    upper = np.array([normal.inv_cdf((i + 0.5) / points) for i in range(points // 2, points)])
    upper /= np.sqrt(np.mean(upper**2))
    # RandomState's stream is frozen, so a saved model predicts the same under any NumPy.
    generator = np.random.RandomState(0)
    order = generator.rand(points // 2, units).argsort(axis=0)
    half = upper[order] * generator.choice([-1.0, 1.0], order.shape)
    return np.concatenate([half, -half])


def expected_activation(
    activation: Callable[[Tensor], Tensor], mean: Tensor, std: Tensor, noise: Tensor
) -> Tensor:
    """The mean of `activation(mean + std * row)` over the rows of `noise`, a few at a time."""
    draws, units = noise.shape
    at_once = math.gcd(draws, _DRAWS_AT_ONCE)
    dtype = keras.backend.standardize_dtype(mean.dtype)
    noise = ops.reshape(
        ops.convert_to_tensor(noise, dtype=dtype),
        (-1, at_once, *[1] * (len(mean.shape) - 1), units),
    )

    def share(index: Tensor) -> Tensor:
        return ops.sum(activation(mean + std * noise[index]), axis=0) * (1 / draws)

    return ops.fori_loop(1, draws // at_once, lambda index, total: total + share(index), share(0))
