"""Resolves the `where` argument of `regularize`."""

import re
from typing import Any

import keras

from kerasreg._core import checks
from kerasreg._core.anatomy import has_graph, kernels, walk
from kerasreg.layers._parts.wrapper import nesting


def graph_layers(model: keras.Model) -> list[keras.Layer]:
    """The layers that can be replaced, and the nested models that hold them."""
    found = []
    for layer in model.layers:
        found += [layer, *(graph_layers(layer) if has_graph(layer) else [])]
    return found


def select(model: keras.Model, where: Any) -> set[int]:
    """Ids of the chosen layers that have a kernel. Choosing a nested model chooses all of it."""
    candidates = graph_layers(model)
    chosen: set[int] = set()
    for rule in where if isinstance(where, list | tuple | set) and where else [where]:
        matches = [
            inner
            for layer in _matching(rule, candidates)
            for inner in walk(layer)
            if kernels(inner)
        ]
        if not matches:
            names = [layer.name for layer in candidates if kernels(layer)]
            raise checks.invalid("where", f"a match among the layers with a kernel, {names}", rule)
        chosen.update(map(id, matches))
    return chosen


def _matching(rule: Any, layers: list[keras.Layer]) -> list[keras.Layer]:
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
        return [layer for layer in layers if not has_graph(layer) and rule(layer)]
    raise checks.invalid("where", "a name, pattern, layer, class, predicate or list of them", rule)
