"""Joins trained models with the same inputs and outputs into one that averages them."""

from collections.abc import Sequence
from typing import Any

import keras
import numpy as np

from kerasreg._core.anatomy import has_graph, is_stock
from kerasreg._core.copying import Copier, strategy_scope
from kerasreg._core.graph import Names, fresh_inputs, trace
from kerasreg._core.keras_internals import compile_arguments
from kerasreg.layers.member_rows import MemberRows
from kerasreg.surgery.ensemble.build import final_activation, member_mean, output_names
from kerasreg.surgery.ensemble.model import Ensemble


def average(models: Sequence[keras.Model], example: Any) -> Ensemble:
    """An ensemble that holds the models themselves, and is compiled like the first.

    `example` is a batch of inputs, on which the result is checked against the models' `predict`.
    """
    try:
        with strategy_scope(models[0]):
            ensemble = _joined(models, example)
        _check(ensemble, models, example)
    except Exception as error:
        raise ValueError(
            f"These {type(models[0]).__name__} models cannot be joined into one ({error}). "
            "Average the predictions of `.models` instead."
        ) from error
    if models[0].loss is not None:
        with strategy_scope(models[0]):
            ensemble.compile(**Copier()(compile_arguments(models[0])))
    return ensemble


def _joined(models: Sequence[keras.Model], example: Any) -> Ensemble:
    first, count = models[0], len(models)
    graph = trace(first, inline=True) if has_graph(first) else None
    # A KerasHub task runs this in `predict`, but not when it is called.
    preprocessor = getattr(first, "preprocessor", None)
    inputs = fresh_inputs(graph.inputs) if graph and preprocessor is None else _inputs_like(example)
    features = inputs if preprocessor is None else preprocessor(inputs)
    names = Names(tensor.name for tensor in keras.tree.flatten(inputs))
    results = []
    for model in models:
        model.name = names.claim(model.name)
        results.append(model(features))

    means = []
    for index, outputs in enumerate(zip(*map(keras.tree.flatten, results))):
        name, activation = "output", None
        if graph:
            name = output_names(first)[index]
            activation = final_activation(graph, keras.tree.flatten(graph.outputs)[index])
        rows = MemberRows(count, name=names.claim("member_rows"))(list(outputs))
        means.append(member_mean(count, activation, names.claim(name))(rows))
    return Ensemble(inputs, keras.tree.pack_sequence_as(results[0], means), name="ensemble")


def _inputs_like(example: Any) -> Any:
    def like(x: Any, name: str | None = None) -> keras.KerasTensor:
        dtype = keras.backend.standardize_dtype(x.dtype)
        return keras.Input(tuple(x.shape[1:]), dtype=dtype, name=name)

    if isinstance(example, dict) and not any(map(keras.tree.is_nested, example.values())):
        return {name: like(x, name) for name, x in example.items()}
    return keras.tree.map_structure(like, example)


def _check(ensemble: Ensemble, models: Sequence[keras.Model], example: Any) -> None:
    """Refuses models whose own `predict` does more than call them."""
    cls = type(models[0])
    if is_stock(cls.predict) and is_stock(cls.predict_step):
        return
    predictions = (keras.tree.flatten(model.predict(example, verbose=0)) for model in models)
    expected = [np.mean(parts, axis=0) for parts in zip(*predictions)]
    actual = keras.tree.flatten(ensemble.predict(example, verbose=0))
    if not all(np.allclose(a, b, rtol=1e-2, atol=1e-3) for a, b in zip(actual, expected)):
        raise ValueError("their `predict` does more than call them")
