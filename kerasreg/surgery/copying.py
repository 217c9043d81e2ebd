"""Copies layers and compile settings, users' own unregistered objects included."""

import copy
import inspect
from typing import Any

import keras

from kerasreg._core.anatomy import leaves, walk

_SEARCH_DEPTH = 3


def custom_objects(model: keras.Model) -> dict[str, Any]:
    """The classes and functions in a model that Keras could not find by name."""
    found: dict[str, Any] = {}
    level = [*walk(model), *model.metrics, getattr(model, "optimizer", None)]
    for _ in range(_SEARCH_DEPTH):
        configurable = [item for item in level if hasattr(type(item), "get_config")]
        functions = [item for item in level if inspect.isfunction(item)]
        named: list[Any] = [*map(type, configurable), *functions]
        for item in named:
            if not item.__module__.startswith(("keras.", "kerasreg.")):
                found[item.__name__] = item
        held = (value for item in configurable for value in leaves(vars(item)))
        level = list({id(v): v for v in held if not isinstance(v, keras.Layer)}.values())
    return found


def copy_layer(layer: keras.Layer) -> keras.Layer:
    """An independent layer with the same weights, vocabulary and frozen parts."""
    if isinstance(layer, keras.layers.Lambda):
        new = type(layer).from_config(layer.get_config(), safe_mode=False)
        # Serialising a function cuts it off from its globals.
        new.function = layer.function
        return new
    try:
        return _with_flags_of(layer, copy.deepcopy(layer))
    except (NotImplementedError, TypeError) as error:
        raise ValueError(
            f"Layer '{layer.name}' cannot be copied: it needs a working `get_config`. {error}"
        ) from error


def reconfigure(layer: keras.Layer, cls: Any, config: dict[str, Any]) -> keras.Layer:
    """A layer of another class or config that holds the same weights."""
    new = cls.from_config(config)
    new.build_from_config(layer.get_build_config())
    new.set_weights(layer.get_weights())
    return _with_flags_of(layer, new)


def _with_flags_of(old: keras.Layer, new: keras.Layer) -> keras.Layer:
    for source, target in zip(walk(old), walk(new)):
        target.trainable = source.trainable
    for source, target in zip(old.weights, new.weights):
        target.trainable = source.trainable
    return new


def dense_config(layer: keras.layers.Dense) -> dict[str, Any]:
    """The part of a `Dense` subclass's config that `Dense` takes."""
    return keras.layers.Dense.get_config(layer)


def compile_settings(model: keras.Model) -> dict[str, Any]:
    """Arguments for `compile` that match the model's, with a fresh optimizer and metrics."""
    config = {**model.get_compile_config(), "loss": None}
    settings = keras.saving.deserialize_keras_object(config, safe_mode=False)
    return {**settings, "loss": model.loss}
