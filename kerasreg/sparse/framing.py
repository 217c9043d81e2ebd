"""Puts a model between stock layers that scale a table's columns and blank some of them."""

import dataclasses

import keras
import numpy as np

from kerasreg._core.anatomy import has_graph, is_stock, kernels, walk
from kerasreg._core.batches import Batch
from kerasreg._core.compiled_loss import CompiledLoss
from kerasreg._core.copying import Copier
from kerasreg._core.keras_internals import compile_arguments
from kerasreg.layers._parts.kinds import is_random

# No scaled value lies further from zero, so that a nearly constant column is not blown up.
_MOST_SPREADS = 10


@dataclasses.dataclass(frozen=True)
class Scale:
    """Each column's centre and spread. A constant column has a spread of zero."""

    centre: np.ndarray
    spread: np.ndarray

    @classmethod
    def of(cls, values: np.ndarray) -> "Scale":
        values = np.asarray(values, "float64").reshape(len(values), -1)
        centre = values.mean(axis=0)
        spread = np.maximum(values.std(axis=0), np.abs(values - centre).max(axis=0) / _MOST_SPREADS)
        return cls(centre, np.where(np.ptp(values, axis=0) > 0, spread, 0))


def framed(model: keras.Model, train: Batch, support: np.ndarray) -> keras.Model:
    """A compiled model that takes every column, and shows `model` only those in `support`.

    Columns and regression targets are standardised, unless the model may be scaling them itself.
    """
    _check(model)
    inputs = keras.Input(train.x.shape[1:], name="columns")
    try:
        model(inputs)
    except ValueError as error:
        raise ValueError(
            f"The model does not take the {inputs.shape[1]} columns of `x`."
        ) from error
    # An uncompiled copy goes inside, so that a saved file holds one optimizer.
    copier = Copier()
    inner, scale = copier(model), Scale.of(train.x)
    if _starts_with_weights(model):
        factor = support / np.where(scale.spread > 0, scale.spread, np.inf)
        offset = -scale.centre * factor
    else:
        factor, offset = support, scale.centre * ~support
    outputs = inner(_rescaling(factor, offset, "chosen_columns")(inputs))
    if _predicts_any_number(model):
        targets = Scale.of(train.y)
        outputs = _rescaling(targets.spread, targets.centre, "target_scale")(outputs)
    if isinstance(outputs, list | tuple) and has_graph(model):
        # Losses and targets may go by the outputs' names.
        pairs = zip(model.output_names, outputs)
        outputs = [keras.layers.Identity(name=name)(output) for name, output in pairs]
    result = keras.Model(inputs, outputs, name="selected")
    result.compile(**copier(compile_arguments(model)))
    return result


def _check(model: keras.Model) -> None:
    if not (is_stock(type(model).train_step) and is_stock(type(model).compute_loss)):
        raise ValueError(
            f"`select_features` trains on the compiled loss, and {type(model).__name__} has its "
            "own `train_step` or `compute_loss`. Select with a plain model, and train this one on "
            "the chosen columns."
        )


def _rescaling(factor: np.ndarray, offset: np.ndarray, name: str) -> keras.Layer:
    factors, offsets = (values.astype(float).tolist() for values in (factor, offset))
    return keras.layers.Rescaling(factors, offsets, name=name, dtype=keras.config.floatx())


def _layers(model: keras.Model) -> list[keras.Layer]:
    """In the order they run. Empty where that is not known."""
    parts = walk(model)
    if not all(has_graph(part) for part in parts if isinstance(part, keras.Model)):
        return []
    return [x for x in parts if not isinstance(x, keras.Model | keras.layers.InputLayer)]


def _starts_with_weights(model: keras.Model) -> bool:
    first = next((x for x in _layers(model) if kernels(x) or not is_random(x)), None)
    is_dense = first is not None and any(isinstance(x, keras.layers.Dense) for x in walk(first))
    return is_dense and not _has_operations(model)


def _has_operations(model: keras.Model) -> bool:
    """Arithmetic such as `x / 255`, which is not among the layers."""
    graphs = (part for part in walk(model) if isinstance(part, keras.Function))
    return any(not isinstance(op, keras.Layer) for graph in graphs for op in graph.operations)


def _predicts_any_number(model: keras.Model) -> bool:
    loss, layers = CompiledLoss.of(model), _layers(model)
    if loss is None or loss.is_cross_entropy or not layers or _has_operations(model):
        return False
    last = layers[-1]
    is_linear = isinstance(last, keras.layers.Dense) and last.activation is keras.activations.linear
    return is_linear and len(model.outputs) == 1 and len(model.outputs[0].shape) == 2
