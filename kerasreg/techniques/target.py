"""The model that techniques are applied to, with what they need to know of it."""

import functools
import random
from collections.abc import Callable
from typing import Any

import keras

from kerasreg._core.anatomy import float_kernels
from kerasreg.layers._parts.random_layer import derive_seeds
from kerasreg.techniques.flow import Flow, follow, is_block, units
from kerasreg.techniques.selection import Selection


class NothingToRegularize(ValueError):
    """A technique has no place in this model."""


def no_place(argument: str, reason: str) -> NothingToRegularize:
    return NothingToRegularize(f"Found no place for {argument}: {reason}")


class Target:
    """`opens` says which blocks can be changed from inside. `inputs` are symbolic."""

    def __init__(
        self,
        model: keras.Model,
        inputs: Any,
        where: Any,
        seed: int,
        opens: Callable[[keras.Layer], bool] = is_block,
    ) -> None:
        self.model, self.inputs, self.opens = model, inputs, opens
        self.chosen = Selection(model, where, opens)
        self._seeds = random.Random(seed)

    @functools.cached_property
    def flow(self) -> Flow:
        """The flow through every block."""
        return follow(self.model, self.inputs, is_block)

    @functools.cached_property
    def open_flow(self) -> Flow:
        """The flow in which a block that cannot be changed from inside is one step."""
        if all(self.opens(u) or not is_block(u) for u in units(self.model, self.opens)):
            return self.flow
        return follow(self.model, self.inputs, self.opens)

    def chosen_layers(self) -> list[keras.Layer]:
        """The chosen layers with a kernel, down to where blocks can be opened."""
        layers = (unit for unit in units(self.model, self.opens) if not self.opens(unit))
        return [layer for layer in layers if float_kernels(layer) and layer in self.chosen]

    def seed(self) -> int:
        return derive_seeds(self._seeds.getrandbits(32), 1)[0]
