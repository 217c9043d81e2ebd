"""Keeps a model's compiled sampler for the next call, for as long as the model is unchanged."""

import numbers
import types
from typing import Any

import keras

from kerasreg._core.anatomy import walk
from kerasreg._core.keras_internals import rate_attributes
from kerasreg.techniques.hooks import Hooks
from kerasreg.uncertainty.sampler import Sampler

_KEY = "_kerasreg_sampler"
_SETTING_TYPES = (numbers.Number, str, types.FunctionType)
# Set by `fit`, `evaluate` and `predict` as they go.
_BOOKKEEPING = ("_", "stop_", "train_function", "test_function", "predict_function")


def sampler_of(model: keras.Model) -> Sampler:
    settings = _settings(model)
    cached = vars(model).get(_KEY)
    if cached is None or cached[0] != settings:
        # Straight into `vars`, so that Keras neither tracks nor saves it.
        cached = vars(model)[_KEY] = settings, Sampler(model)
    return cached[1]


def _settings(model: keras.Model) -> list[Any]:
    """Whatever tracing takes as fixed."""
    hooks = Hooks.of(model)
    return [
        [(id(part), part.trainable, _attributes(part)) for part in walk(model)],
        list(map(id, model.variables)),
        (id(getattr(model, "loss", None)), model.run_eagerly, model.jit_compile),
        hooks and (hooks, dict(hooks.noisy)),
    ]


def _attributes(layer: keras.Layer) -> dict[str, Any]:
    """Plain values such as `rate`, `stddev` and `activation`, which a user may have changed."""
    return rate_attributes(layer) | {
        name: value
        for name, value in vars(layer).items()
        if not name.startswith(_BOOKKEEPING)
        and (isinstance(value, _SETTING_TYPES) or name == "noise_shape")
    }
