"""Tensor types and the conversions that layers, penalties and optimizers share."""

from typing import Any

import keras
from keras import ops

type Tensor = Any
type Shape = tuple[int | None, ...]


def widen(x: Tensor) -> Tensor:
    """Casts to at least float32: squares and sums overflow in half precision."""
    x = ops.convert_to_tensor(x)
    is_double = keras.backend.standardize_dtype(x.dtype) == "float64"
    return x if is_double else ops.cast(x, "float32")


def densify(x: Tensor, dtype: str) -> Tensor:
    """Turns integer, boolean and sparse features into a dense float tensor."""
    return ops.cast(ops.convert_to_tensor(x, sparse=False), dtype)
