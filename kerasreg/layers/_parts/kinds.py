"""Tells which of a model's layers add noise, and which ramp up a penalty."""

import keras

from kerasreg import layers
from kerasreg._core.anatomy import is_keras_subclass, walk
from kerasreg._core.keras_internals import rate_attributes
from kerasreg.layers._parts.random_layer import RandomLayer

DROPCONNECTS = (layers.DropConnect, layers.DropConnectDense)
_KERAS_NOISE = (keras.layers.Dropout, keras.layers.GaussianDropout, keras.layers.AlphaDropout)


def is_random(layer: keras.Layer) -> bool:
    """Whether the layer itself adds noise in training. Keras's augmentation does not count."""
    if isinstance(layer, layers.ConcreteDropout | layers.VariationalDropoutDense):
        return True
    if isinstance(layer, (RandomLayer, *_KERAS_NOISE)):
        return bool(layer.rate > 0)
    if isinstance(layer, keras.layers.GaussianNoise):
        return bool(layer.stddev > 0)
    if not is_keras_subclass(layer):
        return any(isinstance(v, keras.random.SeedGenerator) for v in vars(layer).values())
    # Recurrent and attention layers.
    holder = layer.cell if isinstance(layer, keras.layers.RNN) else layer
    rates = (getattr(holder, name, 0) for name in ("dropout", "recurrent_dropout"))
    return any(isinstance(rate, float) and rate > 0 for rate in rates)


def dropout_rates(layer: keras.Layer) -> dict[str, float]:
    """The attributes of this very layer that hold a dropout rate, and their values.

    A `Dropout` that drops whole examples is stochastic depth, which keeps its own rates.
    """
    if isinstance(layer, (*_KERAS_NOISE, layers.VanillaDropout)):
        shape = getattr(layer, "noise_shape", None) or ()
        return {} if len(shape) > 1 and set(shape[1:]) == {1} else {"rate": layer.rate}
    held = rate_attributes(layer)
    return {name: rate for name, rate in held.items() if isinstance(rate, float) and rate > 0}


def ramping_layers(model: keras.Model) -> list[layers.VariationalDropoutDense]:
    return [
        layer
        for layer in walk(model)
        if isinstance(layer, layers.VariationalDropoutDense) and layer.trainable and layer.built
    ]
