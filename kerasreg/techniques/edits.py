"""The changes that `regularize` is to make to the graph of its copy."""

import collections
import dataclasses
import re
from typing import Any

import keras

from kerasreg._core.anatomy import walk
from kerasreg.layers import DropConnect, WeightPenalty
from kerasreg.techniques.target import NothingToRegularize

# Innermost first.
_WRAPPERS = (WeightPenalty, DropConnect)


class CannotCopy(NothingToRegularize):
    """A copy cannot hold the change, or would not be faithful. `recipe` can do the job."""


def was_added(layer: Any, kind: str) -> bool:
    """Added layers are known by name, which survives saving."""
    return bool(re.search(rf"_added_{kind}_\d+$", layer.name))


@dataclasses.dataclass
class Stack:
    """A layer, and the arguments of the wrappers to put around it."""

    core: keras.Layer
    wrappers: dict[type, dict[str, Any]]

    @classmethod
    def of(cls, layer: keras.Layer) -> Stack:
        wrappers: dict[type, dict[str, Any]] = {}
        while type(layer) in _WRAPPERS and type(layer) not in wrappers:
            names = ("rate", "weight_names", "seed", "regularizer")
            wrappers[type(layer)] = {n: getattr(layer, n) for n in names if hasattr(layer, n)}
            layer = layer.layer
        return cls(layer, wrappers)

    def assemble(self, name: str) -> keras.Layer:
        """Losses and `get_layer` go by name, so the outermost layer keeps it."""
        layer = self.core
        for wrapper in _WRAPPERS:
            if wrapper in self.wrappers:
                layer = wrapper(layer, **self.wrappers[wrapper], name=name)
        layer.name = name
        return layer


class Edits:
    """Layers are keyed by `id`, so a shared layer gets the same change wherever it is called."""

    def __init__(self, editable: set[int], held_in_inference: list[keras.Layer]) -> None:
        self._editable = editable
        self._held = set(map(id, held_in_inference))
        self._inside_held = {id(part) for layer in held_in_inference for part in walk(layer)[1:]}
        self.before: dict[int, list[keras.Layer]] = collections.defaultdict(list)
        self.after: dict[int, list[keras.Layer]] = collections.defaultdict(list)
        # Keyed by an input's place among the model's flattened inputs.
        self.in_front: dict[int, list[keras.Layer]] = {}
        self.removed: set[int] = set()
        self.stacks: dict[int, Stack] = {}
        # The layers, or for a wrapped one the layer inside, that must get `training=True`.
        self.noisy: list[keras.Layer] = []
        self.changes_predictions = False
        self._count = 0

    def can_edit(self, layer: keras.Layer) -> bool:
        """Whether the layer can be wrapped or given neighbours, in a way that survives saving."""
        return id(layer) in self._editable

    def is_held_in_inference(self, layer: keras.Layer) -> bool:
        """Whether the layer, or something that it is in, is called with `training=False`."""
        return id(layer) in self._held or id(layer) in self._inside_held

    def can_put_noise_beside(self, layer: keras.Layer) -> bool:
        return self.can_edit(layer) and id(layer) not in self._inside_held

    def stack(self, layer: keras.Layer) -> Stack:
        if id(layer) not in self.stacks:
            self.stacks[id(layer)] = Stack.of(layer)
        return self.stacks[id(layer)]

    def name(self, neighbour: keras.Layer, kind: str) -> str:
        self._count += 1
        return f"{neighbour.name}_added_{kind}_{self._count}"

    def policy(self, neighbour: keras.Layer) -> keras.DTypePolicy:
        """The neighbour's precision, without its quantisation."""
        compute, variable = neighbour.compute_dtype, neighbour.variable_dtype
        return keras.DTypePolicy(compute if compute == variable else f"mixed_{compute}")
