"""Carries out the edits that the techniques ask for, on a private copy of the model."""

from typing import Any

import keras

from kerasreg._core.anatomy import children, has_recorded_graph, saves_graph, walk
from kerasreg._core.graph import Graph, Node, trace
from kerasreg._core.keras_internals import graphs_keep_training_flags
from kerasreg._core.rewriting import Replacement, rewire
from kerasreg.layers._parts.inference_mode import InferenceMode
from kerasreg.techniques.edits import Edits


def is_open(layer: Any) -> bool:
    """Whether layers can be put into this one, and are still there after saving and loading."""
    return isinstance(layer, InferenceMode) or saves_graph(layer)


def _is_inference_call(node: Node) -> bool:
    return node.kwargs.get("training") is False and graphs_keep_training_flags()


class Editor:
    def __init__(self, model: keras.Model) -> None:
        self._model = model
        self._graphs: dict[int, tuple[keras.Model, Graph]] = {}
        self._editable: set[int] = {id(model)} if is_open(model) else set()
        self._survey(model)
        held = [part.layer for part in walk(model) if isinstance(part, InferenceMode)]
        for part in filter(has_recorded_graph, walk(model)):
            graph = self._graphs[id(part)][1] if id(part) in self._graphs else trace(part)
            held += [node.operation for node in graph.nodes if _is_inference_call(node)]
        self.edits = Edits(self._editable, held)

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
        edits = self.edits
        replaced: dict[int, keras.Layer] = {}
        for model, graph in self._graphs.values():
            for layer in model.layers:
                if id(layer) in edits.stacks and id(layer) not in replaced:
                    replaced[id(layer)] = edits.stacks[id(layer)].assemble(layer.name)
            self._rewire(model, graph, replaced)

    def _rewire(self, model: keras.Model, graph: Graph, replaced: dict[int, keras.Layer]) -> None:
        edits = self.edits
        in_front = edits.in_front if model is self._model else {}
        confined: dict[int, keras.Layer] = {}
        steps = {}
        for node in graph.nodes:
            key = id(node.operation)
            operation = None if key in edits.removed else replaced.get(key, node.operation)
            steps[node] = step = Replacement(operation, edits.before[key], edits.after[key])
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
        """Augmentation comes first, so it is the one kind of noise that no leak reaches."""
        first = {id(layer) for layers in self.edits.in_front.values() for layer in layers}
        return _is_inference_call(node) and any(id(x) not in first for x in self.edits.noisy)
