"""Sees through optimizers that hand their work to others."""

import re
from collections.abc import Callable, Sequence
from typing import Any

import keras

from kerasreg._core.anatomy import distinct
from kerasreg._core.keras_internals import (
    decay_exclusions,
    optimizer_map,
    set_decay_exclusions,
    variable_key,
)
from kerasreg._core.scopes import shadowed


def is_multi(optimizer: Any) -> bool:
    return isinstance(optimizer, keras.optimizers.MultiOptimizer)


def unscaled(optimizer: Any) -> Any:
    """The optimizer inside a `LossScaleOptimizer`, or else the optimizer itself."""
    is_scaled = isinstance(optimizer, keras.optimizers.LossScaleOptimizer)
    return optimizer.inner_optimizer if is_scaled else optimizer


def leaf_optimizers(optimizer: Any, variables: Sequence[keras.Variable]) -> list[Any]:
    """The optimizers that update these variables."""
    optimizer = unscaled(optimizer)
    if not is_multi(optimizer):
        return [optimizer]
    if optimizer.built:
        return list(optimizer.optimizers)
    parts = map(optimizer_map(optimizer), variables)
    return distinct([*optimizer.optimizers, *parts])


def updated_by(part: Any, optimizer: Any, variables: Sequence[keras.Variable]) -> list[Any]:
    """Those of the variables that `part`, one of the `leaf_optimizers`, updates."""
    optimizer = unscaled(optimizer)
    if not is_multi(optimizer):
        return list(variables)
    return [variable for variable in variables if optimizer_map(optimizer)(variable) is part]


def rerouted(optimizer: Any, replace: Callable[[Any], Any]) -> Any:
    """A `MultiOptimizer` like this one, with each optimizer in its `OptimizerMap` replaced."""
    routes = optimizer_map(optimizer)
    parts = {pattern: replace(part) for pattern, part in routes.items()}
    return routed_by(optimizer, type(routes)(replace(routes.default_optimizer), parts))


def routed_by(optimizer: Any, routes: Any) -> Any:
    return type(optimizer)(
        routes, loss_scale_factor=optimizer.loss_scale_factor, name=optimizer.name
    )


def decay_settings(optimizer: Any) -> dict[str, float | None]:
    """The rates of weight decay, by name. `Muon` has a second, for what it leaves to Adam."""
    names = ("weight_decay", "adam_weight_decay")
    return {name: getattr(optimizer, name) for name in names if hasattr(optimizer, name)}


def is_spared_decay(optimizer: Any, variable: keras.Variable) -> bool:
    """Whether `exclude_from_weight_decay` named the variable."""
    keys, pattern = decay_exclusions(optimizer)
    is_named = pattern is not None and re.search(pattern, variable.name) is not None
    return is_named or variable_key(optimizer, variable) in keys


def spare_decay(optimizer: Any, variables: Sequence[keras.Variable]) -> None:
    """Adds to the exclusions, where `exclude_from_weight_decay` would replace them."""
    keys, pattern = decay_exclusions(optimizer)
    set_decay_exclusions(optimizer, keys | {variable_key(optimizer, v) for v in variables}, pattern)


def scaled_like(optimizer: Any, inner: Any) -> Any:
    """A `LossScaleOptimizer` with the settings of this one, around `inner`."""
    with shadowed(optimizer.inner_optimizer, get_config=dict):
        config = optimizer.get_config()
    return type(optimizer)(**{**config, "inner_optimizer": inner})


def constant_rate(model: keras.Model) -> float | None:
    """The learning rate. None with no optimizer, with several of them, or under a schedule."""
    optimizer = unscaled(getattr(model, "optimizer", None))
    if optimizer is None or is_multi(optimizer):
        return None
    # Keras hands out a constant rate as its variable, and a schedule's as a tensor.
    rate = optimizer.learning_rate
    return float(f"{float(rate.numpy()):.6g}") if isinstance(rate, keras.Variable) else None
