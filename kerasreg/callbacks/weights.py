"""Copies a model's weights out and back in, with one copy of a frozen base among all of them."""

import math
from typing import Any

import keras
import numpy as np

type Weights = list[np.ndarray]

# A large weight is compared this many numbers at a time, so that it is not copied whole.
_NUMBERS_AT_A_TIME = 2**20


def is_frozen(variable: keras.Variable) -> bool:
    """Whether this is a kernel or table that training leaves alone. Moving statistics are not."""
    return not variable.trainable and len(variable.shape) >= 2


def copy_weights(model: Any, earlier: Weights | None = None) -> Weights:
    """As `get_weights`, but with `earlier`'s own arrays for frozen weights that have not changed.

    They are compared, because a callback or a `train_step` can change even a frozen weight.
    """
    if not _shares_with(model, earlier):
        return model.get_weights()
    pairs = zip(model.weights, earlier or [])
    return [old if _still_holds(variable, old) else variable.numpy() for variable, old in pairs]


def put_weights(model: Any, weights: Weights) -> None:
    """As `set_weights`, but frozen weights that have these values already are left alone."""
    if not _shares_with(model, weights):
        model.set_weights(weights)
        return
    for variable, value in zip(model.weights, weights):
        if not _still_holds(variable, value):
            variable.assign(value)


def _shares_with(model: Any, weights: Weights | None) -> bool:
    variables = model.weights if isinstance(model, keras.Model) else []
    return len(variables) == len(weights or []) and any(map(is_frozen, variables))


def _still_holds(variable: keras.Variable, value: np.ndarray) -> bool:
    if not is_frozen(variable) or tuple(variable.shape) != value.shape:
        return False
    rows = math.ceil(_NUMBERS_AT_A_TIME * len(value) / max(value.size, 1))
    if rows >= len(value):
        return np.array_equal(variable.numpy(), value)
    parts = (slice(start, start + rows) for start in range(0, len(value), rows))
    return all(np.array_equal(keras.ops.convert_to_numpy(variable[p]), value[p]) for p in parts)
