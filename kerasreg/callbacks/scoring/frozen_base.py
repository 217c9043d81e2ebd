"""Runs the frozen start of a model once, so that each score need run only the rest."""

import dataclasses
import math
from typing import Any

import keras

from kerasreg._core.anatomy import distinct, has_graph, kernels
from kerasreg._core.batches import Batch
from kerasreg._core.data import SMALL_BYTES, Examples, Replay
from kerasreg._core.graph import Graph, Node, lookup, replay, trace
from kerasreg._core.probe import Probe
from kerasreg._core.scopes import all_variables, discarding_updates


class FrozenBase:
    """The calls that depend on no trainable weight, and the features that they hand to the rest."""

    def __init__(self, model: keras.Model, graph: Graph) -> None:
        self._model, self._graph = model, graph
        self._frozen: list[Node] = []
        self._rest: list[Node] = []
        changing: set[int] = set()
        for node in graph.nodes:
            is_trained = bool(getattr(node.operation, "trainable_weights", None))
            if is_trained or changing & set(map(id, node.inputs)):
                changing.update(map(id, node.outputs))
                self._rest.append(node)
            else:
                self._frozen.append(node)
        used = [t for node in self._rest for t in node.inputs] + keras.tree.flatten(graph.outputs)
        self._features = distinct(t for t in used if id(t) not in changing)
        self._entry = keras.Model(graph.inputs, keras.tree.flatten(graph.inputs))
        self._probe = Probe(model, self._extract)

    @classmethod
    def of(cls, model: keras.Model, examples: int) -> FrozenBase | None:
        """None unless there is a frozen base, whose features for so many examples are small."""
        is_spread = _replicas(model) > 1 or keras.distribution.distribution() is not None
        if is_spread or not has_graph(model) or all(k.trainable for k in kernels(model)):
            return None
        base = cls(model, trace(model, inline=True))
        layers = [n.operation for n in base._frozen if isinstance(n.operation, keras.Layer)]
        widths = [math.prod(n or math.inf for n in t.shape[1:]) for t in base._features]
        is_small = 4 * sum(widths) * examples <= SMALL_BYTES
        return base if is_small and any(map(kernels, layers)) else None

    def features_of(self, examples: Examples) -> Examples:
        """The same examples, with their features in place of their inputs."""
        batches = (
            Batch(tuple(self._probe.predict_on_batch(batch.x)), *batch[1:])
            for batch in examples.batches()
        )
        reading = dataclasses.replace(examples.options, steps=None, preprocess=None)
        return Examples(examples.name, Replay(iter(list(batches))), reading)

    def __call__(self, features: Any, training: bool = False) -> Any:
        """The model's outputs, in inference mode."""
        values = dict(zip(map(id, self._features), features))
        return lookup(self._graph.outputs, replay(self._rest, values))

    def _extract(self, x: Any) -> list[Any]:
        with discarding_updates(all_variables(self._model)):
            return lookup(self._features, replay(self._frozen, self._graph.bind(self._entry(x))))


def _replicas(model: keras.Model) -> int:
    return getattr(getattr(model, "distribute_strategy", None), "num_replicas_in_sync", 1)
