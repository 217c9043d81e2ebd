"""Turns one kind of dense layer into another."""

from typing import Any

import keras

from kerasreg._core.keras_internals import take_weights

_OBJECTS = ("activation", "_initializer", "_regularizer", "_constraint")


def dense_arguments(layer: keras.layers.Dense) -> dict[str, Any]:
    """The config that `Dense` takes, with the layer's own functions, which need no registration."""
    config = keras.layers.Dense.get_config(layer)
    return {k: getattr(layer, k) if k.endswith(_OBJECTS) else v for k, v in config.items()}


def converted(layer: keras.layers.Dense, cls: Any, **arguments: Any) -> keras.Layer:
    """A layer of class `cls` that holds the very same variables."""
    new = cls.from_config({**arguments, **dense_arguments(layer)})
    new.build((None, layer.kernel.shape[0]))
    take_weights(new, layer)
    return new
