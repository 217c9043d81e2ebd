"""Resolves the `where` argument."""

import re
from collections.abc import Callable
from typing import Any

import keras

from kerasreg._core import checks
from kerasreg._core.anatomy import kernels, walk
from kerasreg.layers._parts.kinds import dropout_rates
from kerasreg.layers._parts.wrapper import nesting
from kerasreg.techniques.flow import units


class Selection:
    """The layers that `where` chooses. Choosing a block chooses all of it."""

    def __init__(self, model: keras.Model, where: Any, opens: Callable[[Any], bool]) -> None:
        self.is_default = where is None
        named = [] if where is None else _select(units(model, opens), where, opens)
        self._named = set(map(id, named))
        self._inside = {id(part) for layer in named for part in walk(layer)}

    def names(self, layer: Any) -> bool:
        """Whether `where` picked this very layer, not just a block around it."""
        return id(layer) in self._named

    def __contains__(self, layer: Any) -> bool:
        if not self.is_default:
            return id(layer) in self._inside
        if not isinstance(layer, keras.Layer):
            return False
        weights = kernels(layer)
        return any(w.trainable for w in weights) if weights else bool(layer.trainable)


def _select(layers: list[keras.Layer], where: Any, opens: Any) -> list[keras.Layer]:
    chosen = []
    for rule in where if isinstance(where, list | tuple | set) and where else [where]:
        matches = [m for m in _matching(rule, layers, opens) if kernels(m) or dropout_rates(m)]
        if not matches:
            names = [layer.name for layer in layers if kernels(layer)]
            raise checks.invalid("where", f"a match among the layers with a kernel, {names}", rule)
        chosen += matches
    return chosen


def _matching(rule: Any, layers: list[keras.Layer], opens: Any) -> list[keras.Layer]:
    if isinstance(rule, str):
        exact = [layer for layer in layers if layer.name == rule]
        try:
            return exact or [layer for layer in layers if re.search(rule, layer.name)]
        except re.error as error:
            raise checks.invalid(
                "where", f"a name or a regular expression ({error})", rule
            ) from None
    if isinstance(rule, type):
        # A class still matches after an earlier call has wrapped the layer.
        return [layer for layer in layers if any(isinstance(p, rule) for p in nesting(layer))]
    if isinstance(rule, keras.Layer):
        return [layer for layer in layers if layer is rule]
    if callable(rule):
        return [layer for layer in layers if not opens(layer) and rule(layer)]
    raise checks.invalid("where", "a name, pattern, layer, class, predicate or list of them", rule)
