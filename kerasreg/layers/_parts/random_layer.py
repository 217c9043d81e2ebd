"""What every layer that draws random numbers has in common."""

import math
from collections.abc import Sequence
from typing import Any

import keras
import numpy as np
from keras import ops

from kerasreg._core import checks
from kerasreg._core.replicas import replica_count, replica_id
from kerasreg._core.tensors import Tensor

_SINGLE_BITS = (1 << np.arange(16)).astype("int16")[:, None]


def derive_seeds(seed: int | None, count: int) -> list[int]:
    """Seeds that are far apart, because on PyTorch the streams of neighbouring seeds overlap."""
    return [int(word) >> 2 for word in np.random.SeedSequence(seed).generate_state(count)]


class ReplicaSeedGenerator(keras.random.SeedGenerator):
    """Gives each `MirroredStrategy` replica a stream of its own."""

    def next(self, ordered: bool = True) -> Tensor:
        seed = super().next(ordered)
        if replica_count() == 1:
            return seed
        stride = ops.convert_to_tensor([1_000_003, 0], dtype=seed.dtype)
        return seed + stride * ops.cast(replica_id(), seed.dtype)


class RandomLayer(keras.Layer):
    """Base of the random layers: owns the seed and the draws."""

    def __init__(self, *, seed: int | None = None, **kwargs: Any) -> None:
        # Gradient checkpointing would recompute the layer with another mask.
        with keras.RematScope(mode=None):
            super().__init__(**kwargs)
        self.seed = checks.optional_integer("seed", seed, minimum=0)
        derived = None if seed is None else derive_seeds(self.seed, 1)[0]
        self.seed_generator = ReplicaSeedGenerator(derived)

    def uniform(self, shape: Sequence[Tensor]) -> Tensor:
        # Always float32: half precision distorts small rates.
        return keras.random.uniform(shape, dtype="float32", seed=self.seed_generator)

    def normal(self, shape: Sequence[Tensor], dtype: str) -> Tensor:
        return keras.random.normal(shape, dtype=dtype, seed=self.seed_generator)

    def coin_flips(self, shape: Sequence[Tensor], sides: tuple[int, int], dtype: str) -> Tensor:
        """A tensor of fair choices between two small integers, sixteen from each random draw."""
        size, (low, high) = math.prod(shape), sides
        draws = keras.random.randint(((size + 15) // 16,), 0, 2**16, seed=self.seed_generator)
        flips = ops.cast(ops.cast(draws, "int16") & ops.convert_to_tensor(_SINGLE_BITS), "bool")
        if sides != (0, 1):
            flips = ops.cast(flips, "int8") * (high - low) + low
        if not isinstance(size, int) or size % 16:
            flips = ops.reshape(flips, (-1,))[:size]
        return ops.cast(ops.reshape(flips, shape), dtype)

    def keep_mask(self, shape: Sequence[Tensor], rate: float, dtype: str) -> Tensor:
        """Independent zeros, with probability `rate`, and ones."""
        if rate == 0.5:
            return self.coin_flips(shape, (0, 1), dtype)
        return ops.cast(self.uniform(shape) >= rate, dtype)

    def get_config(self) -> dict[str, Any]:
        return {**super().get_config(), "seed": self.seed}


def per_example_shape(x: Tensor, features: int) -> tuple[Tensor, ...]:
    """The shape of noise that differs by example and feature, but not along middle axes."""
    return (ops.shape(x)[0], *[1] * (len(x.shape) - 2), features)
