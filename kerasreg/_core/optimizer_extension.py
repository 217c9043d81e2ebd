"""Optimizers that add to any other, and remain instances of its class."""

import functools
from collections.abc import Sequence
from typing import Any

import keras

from kerasreg._core.anatomy import is_stock
from kerasreg._core.keras_internals import (
    decay_exclusions,
    optimizer_config,
    optimizer_map,
    set_decay_exclusions,
    variable_key,
)
from kerasreg._core.optimizer_parts import is_multi, rerouted, scaled_like


class Extension(keras.optimizers.Optimizer):
    """An optimizer with the settings of `optimizer`, and fresh state.

    Unlike Keras's, its config holds the weight-decay exclusions. Listed variables go by their place
    among the optimizer's own, as the rest of its saved state does.
    """

    def __init__(self, optimizer: Any) -> None:
        super().__init__(**plain_config(optimizer))
        # Exclusions that come from a file are kept as the config has them, and set by public API.
        self._loaded_exclusions = None
        loaded = getattr(optimizer, "_loaded_exclusions", None)
        if loaded is None:
            set_decay_exclusions(self, *decay_exclusions(optimizer))
        else:
            self._loaded_exclusions = loaded
            self._set_loaded_exclusions([])
        self.expect([])

    def exclude_from_weight_decay(self, var_list: Any = None, var_names: Any = None) -> None:
        super().exclude_from_weight_decay(var_list, var_names)
        self._loaded_exclusions = None

    def _set_loaded_exclusions(self, variables: Sequence[keras.Variable]) -> None:
        if self._loaded_exclusions is not None:
            places, pattern = self._loaded_exclusions
            listed = [variable for place, variable in enumerate(variables) if place in places]
            super().exclude_from_weight_decay(listed, [pattern] if pattern else None)

    def _exclusions(self) -> tuple[Sequence[int], str | None]:
        """The places of the variables that are spared weight decay, and the pattern of names."""
        if self._loaded_exclusions is not None:
            return self._loaded_exclusions
        keys, pattern = decay_exclusions(self)
        variables = enumerate(self.known_variables())
        return [place for place, v in variables if variable_key(self, v) in keys], pattern

    @classmethod
    def blank(cls, base: type) -> Any:
        extension: type = cls
        return object.__new__(_subclass(extension, base))

    def expect(self, variables: Sequence[keras.Variable]) -> None:
        """Names the variables that it is to be built on, so that it can be saved before that."""
        known = list(variables)
        # Behind a function, because Keras would track them as the optimizer's own.
        self.known_variables = lambda: known

    def build(self, variables: Sequence[keras.Variable]) -> None:
        if self.built:
            return
        self._set_loaded_exclusions(variables)
        self.expect(variables)
        super().build(variables)

    def __reduce__(self) -> tuple[Any, ...]:
        # Pickle can find the extension by name, but not the subclass made for this optimizer.
        load, arguments = super().__reduce__()
        return getattr(extension_class(self), load.__name__), arguments

    def get_config(self) -> dict[str, Any]:
        wrapped = public_class(self)
        config: dict[str, Any] = {
            "optimizer": {
                "module": "keras.optimizers" if is_stock(wrapped) else wrapped.__module__,
                "class_name": wrapped.__name__,
                "config": super().get_config(),
                "registered_name": keras.saving.get_registered_name(wrapped),
            }
        }
        places, pattern = self._exclusions()
        if places or pattern:
            config["no_decay"] = {"places": list(places), "pattern": pattern}
        return config

    @classmethod
    def from_config(cls, config: dict[str, Any], custom_objects: Any = None) -> Any:
        optimizer = keras.optimizers.deserialize(config["optimizer"], custom_objects)
        spared = config.get("no_decay", {})
        optimizer._loaded_exclusions = tuple(spared.get("places", ())), spared.get("pattern")
        return getattr(cls, "extension", cls)(optimizer)


@keras.saving.register_keras_serializable("kerasreg")
class SelectiveDecay(Extension):
    """An optimizer whose weight-decay exclusions survive saving, and that is otherwise the same."""

    def __new__(cls, optimizer: Any) -> Any:
        return cls.blank(type(optimizer))


def with_saved_exclusions(optimizer: Any, variables: Sequence[keras.Variable]) -> Any:
    """This unbuilt optimizer, or if it has weight-decay exclusions one that saves them too."""
    if isinstance(optimizer, keras.optimizers.LossScaleOptimizer):
        return scaled_like(optimizer, with_saved_exclusions(optimizer.inner_optimizer, variables))
    if is_multi(optimizer):
        routes = optimizer_map(optimizer)
        if not isinstance(routes, keras.optimizers.OptimizerMap):
            return optimizer
        parts = {
            id(part): with_saved_exclusions(part, [v for v in variables if routes(v) is part])
            for part in optimizer.optimizers
        }
        return rerouted(optimizer, lambda part: parts[id(part)])
    if optimizer is None or not any(decay_exclusions(optimizer)):
        return optimizer
    extended = optimizer if isinstance(optimizer, Extension) else SelectiveDecay(optimizer)
    extended.expect(variables)
    return extended


def extension_class(optimizer: Extension) -> Any:
    return type(optimizer).extension


def base_class(optimizer: Any) -> Any:
    """The class under any extension."""
    return type(optimizer).__bases__[1] if isinstance(optimizer, Extension) else type(optimizer)


def public_class(optimizer: Any) -> Any:
    """The class that the user named, which Keras swaps for a faster one on PyTorch."""
    cls = base_class(optimizer)
    return getattr(keras.optimizers, cls.__name__) if is_stock(cls) else cls


def plain_config(optimizer: Any) -> dict[str, Any]:
    """Arguments for `public_class(optimizer)`."""
    is_extended = isinstance(optimizer, Extension)
    return optimizer_config(
        optimizer, super(Extension, optimizer).get_config if is_extended else None
    )


@functools.cache
def _subclass(extension: type, base: type) -> type:
    name = extension.__name__
    register = keras.saving.register_keras_serializable("kerasreg", name)
    members = {"__module__": extension.__module__, "extension": extension}
    subclass: type = register(type(name, (extension, base), members))
    # Every subclass saves under the one name, which must load as the extension itself.
    register(extension)
    return subclass
