"""The changes that `regularize` makes to the graph of its copy: collected first, then applied."""

import collections
import dataclasses
import re
from typing import Any

import keras

from kerasreg._core.anatomy import children, has_recorded_graph, saves_graph, walk
from kerasreg._core.graph import Graph, Node, Replacement, rewire, trace
from kerasreg._core.keras_internals import graphs_keep_training_flags
from kerasreg.layers import DropConnect, WeightPenalty
from kerasreg.layers._parts.inference_mode import InferenceMode
from kerasreg.techniques.target import NothingToRegularize

# Innermost first.
_WRAPPERS = (WeightPenalty, DropConnect)


class CannotCopy(NothingToRegularize):
    """A copy cannot hold the change, or would not be faithful. `recipe` can do the job."""


def was_added(layer: Any, kind: str) -> bool:
    """Whether `regularize` added this layer. It goes by the name, which survives saving."""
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
        """The layer in its wrappers. The outermost gets the name, as losses go by it."""
        layer = self.core
        for wrapper in _WRAPPERS:
            if wrapper in self.wrappers:
                layer = wrapper(layer, **self.wrappers[wrapper], name=name)
        layer.name = name
        return layer


class Edits:
    """The techniques note here what is to change in `model`, and `apply` carries it out.

    Layers are keyed by `id`, so a shared layer gets the same change wherever it is called.
    """

    def __init__(self, model: keras.Model) -> None:
        self._model = model
        self._graphs: dict[int, tuple[keras.Model, Graph]] = {}
        self._editable: set[int] = {id(model)} if is_open(model) else set()
        self._survey(model)
        held = [part.layer for part in walk(model) if isinstance(part, InferenceMode)]
        for part in filter(has_recorded_graph, walk(model)):
            graph = self._graphs[id(part)][1] if id(part) in self._graphs else trace(part)
            held += [node.operation for node in graph.nodes if _is_inference_call(node)]
        self._held = set(map(id, held))
        self._inside_held = {id(part) for layer in held for part in walk(layer)[1:]}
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

    def _survey(self, layer: keras.Layer) -> None:
        """Finds the graphs that can be edited, innermost first."""
        if id(layer) in self._graphs or not is_open(layer):
            return
        for child in children(layer):
            self._survey(child)
            if not isinstance(layer, InferenceMode):
                self._editable.add(id(child))
        if not isinstance(layer, InferenceMode):
            self._graphs[id(layer)] = layer, trace(layer)

    def apply(self) -> None:
        replaced: dict[int, keras.Layer] = {}
        for model, graph in self._graphs.values():
            for layer in model.layers:
                if id(layer) in self.stacks and id(layer) not in replaced:
                    replaced[id(layer)] = self.stacks[id(layer)].assemble(layer.name)
            self._rewire(model, graph, replaced)

    def _rewire(self, model: keras.Model, graph: Graph, replaced: dict[int, keras.Layer]) -> None:
        in_front = self.in_front if model is self._model else {}
        confined: dict[int, keras.Layer] = {}
        steps = {}
        for node in graph.nodes:
            key = id(node.operation)
            operation = None if key in self.removed else replaced.get(key, node.operation)
            steps[node] = step = Replacement(operation, self.before[key], self.after[key])
            if self._leaks_into_noise(node) and operation is not None:
                # A name may stand only once in a graph.
                is_mixed = any(
                    n.operation is node.operation and not _is_inference_call(n) for n in graph.nodes
                )
                name = f"{operation.name}_inference" if is_mixed else operation.name
                if key not in confined:
                    confined[key] = InferenceMode(operation, name=name)
                step.operation = confined[key]
                step.kwargs = {k: v for k, v in node.kwargs.items() if k != "training"}
        is_same = (
            s.operation is n.operation and not (s.before or s.after) for n, s in steps.items()
        )
        if in_front or not all(is_same):
            rewire(model, graph, steps.__getitem__, in_front)

    def _leaks_into_noise(self, node: Node) -> bool:
        """Whether this call's `training=False` would switch off noise that comes after it."""
        # Augmentation runs before every other layer, so it is safe.
        first = {id(layer) for layers in self.in_front.values() for layer in layers}
        return _is_inference_call(node) and any(id(x) not in first for x in self.noisy)


def is_open(layer: Any) -> bool:
    """Whether layers can be put into this one, and are still there after saving and loading."""
    return isinstance(layer, InferenceMode) or saves_graph(layer)


def _is_inference_call(node: Node) -> bool:
    return node.kwargs.get("training") is False and graphs_keep_training_flags()
