"""The advice for a network of `Dense` layers on a table."""

import keras

from kerasreg._core.anatomy import has_graph, has_plain_kernel, is_stock, kernels
from kerasreg.techniques.profile import Profile

_ARGUMENTS = "ensemble=16, dropout=0.1, feature_penalty=1e-3"
# Three times Adam's default. A rate that the user has chosen is left alone.
_DEFAULT_RATE, _ADVISED_RATE = 1e-3, "learning_rate=3e-3"


def ensemble_arguments(model: keras.Model, profile: Profile) -> str | None:
    """Arguments for `regularize`, as code. None for any other kind of model."""
    if not (is_stock(type(model)) and has_graph(model) and all(map(_is_columns, model.inputs))):
        return None
    weighted = [layer for layer in model.layers if kernels(layer)]
    dense = [layer for layer in weighted if type(layer) is not keras.layers.Embedding]
    if len(dense) < 2 or not all(map(_is_plain_dense, dense)):
        return None
    return f"{_ARGUMENTS}, {_ADVISED_RATE}" if profile.adam_rate == _DEFAULT_RATE else _ARGUMENTS


def _is_columns(x: keras.KerasTensor) -> bool:
    """Several integers or strings in a row are more likely a text than columns."""
    is_float = keras.backend.is_float_dtype(x.dtype)
    return len(x.shape) < 2 or (len(x.shape) == 2 and (is_float or x.shape[1] == 1))


def _is_plain_dense(layer: keras.Layer) -> bool:
    if type(layer) is not keras.layers.Dense:
        return False
    return layer.trainable and has_plain_kernel(layer)
