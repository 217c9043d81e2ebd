"""The model that techniques are applied to, with what they need to know of it."""

import functools
import random
import re
from collections.abc import Callable
from typing import Any

import keras

from kerasreg._core import checks
from kerasreg._core.anatomy import float_kernels, kernels, walk
from kerasreg._core.graph import Graph
from kerasreg.layers._parts.kinds import dropout_rates
from kerasreg.layers._parts.random_layer import derive_seeds
from kerasreg.layers._parts.wrapper import nesting
from kerasreg.techniques.flow import follow, is_block, units


class NothingToRegularize(ValueError):
    """A technique has no place in this model."""


def no_place(argument: str, reason: str) -> NothingToRegularize:
    return NothingToRegularize(f"Found no place for {argument}: {reason}")


class Target:
    """A model, its symbolic `inputs`, and the layers that `where` chooses in it.

    `opens` says which blocks can be changed from inside.
    """

    def __init__(
        self,
        model: keras.Model,
        inputs: Any,
        where: Any,
        seed: int,
        opens: Callable[[keras.Layer], bool] = is_block,
    ) -> None:
        self.model, self.inputs, self.opens = model, inputs, opens
        self.chosen = ChosenLayers(model, where, opens)
        self._seeds = random.Random(seed)

    @functools.cached_property
    def flow(self) -> Graph:
        """The model's graph, with every block opened."""
        return follow(self.model, self.inputs, is_block)

    @functools.cached_property
    def open_flow(self) -> Graph:
        """The model's graph, in which a block that cannot be changed from inside is one call."""
        if all(self.opens(u) or not is_block(u) for u in units(self.model, self.opens)):
            return self.flow
        return follow(self.model, self.inputs, self.opens)

    def chosen_layers(self) -> list[keras.Layer]:
        """The chosen layers with a kernel, down to where blocks can be opened."""
        layers = (unit for unit in units(self.model, self.opens) if not self.opens(unit))
        return [layer for layer in layers if float_kernels(layer) and layer in self.chosen]

    def seed(self) -> int:
        return derive_seeds(self._seeds.getrandbits(32), 1)[0]


class ChosenLayers:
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
