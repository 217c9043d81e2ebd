"""Which of a model's layers are random, and how to run the model with only those switched on."""

import contextlib
import inspect
from collections.abc import Iterator
from typing import Any

import keras

from kerasreg._core.anatomy import takes_training, walk
from kerasreg._core.scopes import intercepted
from kerasreg._core.tensors import Tensor
from kerasreg.layers._parts.kinds import is_random
from kerasreg.techniques.hooks import Hooks


class Noise:
    """The model's own noise, and that of the `recipe` block that it is in."""

    def __init__(self, model: keras.Model) -> None:
        self._model, self._hooks = model, Hooks.of(model)
        parts = walk(model)
        by_recipe = {} if self._hooks is None else self._hooks.noisy
        self.has_recipe = bool(by_recipe)
        silenced = {id(p) for part in parts if by_recipe.get(id(part)) is False for p in walk(part)}
        self._own = {id(part) for part in parts if is_random(part)} - silenced
        self._random = self._own | {key for key, adds_noise in by_recipe.items() if adds_noise}
        self._moded = [part for part in parts if takes_training(part)]
        self._has_drawn = self._random != self._own

    def is_in(self, operation: Any) -> bool:
        inside = walk(operation) if isinstance(operation, keras.Layer) else []
        return any(id(part) in self._random for part in inside)

    @contextlib.contextmanager
    def switched_on(self) -> Iterator[None]:
        recipe = contextlib.nullcontext() if self._hooks is None else self._hooks.sampling()
        with recipe, intercepted(self._moded, self._set_mode):
            yield

    def check_drawn(self) -> None:
        if not self._has_drawn:
            raise ValueError(
                f"Model '{self._model.name}' skips its random layers outside training. Call "
                "them unconditionally, not under `if training:`."
            )

    def _set_mode(self, layer: keras.Layer, call: Any, *args: Any, **kwargs: Any) -> Tensor:
        """Each layer is told its own mode, so none can leak to the next."""
        is_noisy = id(layer) in self._own
        self._has_drawn |= is_noisy
        if len(args) <= 1:  # Then `training` is not among them, and binding is slow.
            return call(*args, **{**kwargs, "training": is_noisy})
        bound = inspect.signature(call).bind(*args, **kwargs)
        bound.arguments["training"] = is_noisy
        return call(*bound.args, **bound.kwargs)
