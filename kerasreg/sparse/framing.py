"""Puts a model between stock layers that scale a table's columns and blank some of them."""

import dataclasses
from typing import Any

import keras
import numpy as np

from kerasreg._core.anatomy import children, has_graph, is_stock, walk
from kerasreg._core.batches import Batch
from kerasreg._core.compiled_loss import by_output, output_losses
from kerasreg._core.copying import Copier
from kerasreg._core.keras_internals import compile_arguments, loss_function
from kerasreg._core.probe import recorded_calls
from kerasreg._core.tensors import widen

# No scaled value lies further from zero, so that a nearly constant column is not blown up.
_MOST_SPREADS = 10
_TRIAL_ROWS = 8
_DISTANCES = (
    keras.losses.mean_squared_error,
    keras.losses.mean_absolute_error,
    keras.losses.huber,
    keras.losses.log_cosh,
)


@dataclasses.dataclass(frozen=True)
class Scale:
    """Each column's centre and spread. A constant column has a spread of zero."""

    centre: np.ndarray
    spread: np.ndarray

    @classmethod
    def of(cls, values: np.ndarray) -> Scale:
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
    ends = _Ends(model, train.x)
    # An uncompiled copy goes inside, so that a saved file holds one optimizer.
    copier, scale = Copier(), Scale.of(train.x)
    if ends.takes_columns_as_they_are():
        factor = support / np.where(scale.spread > 0, scale.spread, np.inf)
        offset = -scale.centre * factor
    else:
        factor, offset = support, scale.centre * ~support
    outputs = copier(model)(_rescaling(factor, offset, "chosen_columns")(inputs))
    flat = keras.tree.flatten(outputs)
    for place, y in enumerate(by_output(model, outputs, train.y)):
        if ends.predicts_any_number(place):
            targets = Scale.of(y)
            flat[place] = _rescaling(targets.spread, targets.centre, f"scale_{place}")(flat[place])
    outputs = keras.tree.pack_sequence_as(outputs, flat)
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


class _Ends:
    """How a model begins and ends, as seen in one pass. That suits subclassed models too."""

    def __init__(self, model: keras.Model, x: np.ndarray) -> None:
        # Clipped, so that half precision can hold it.
        self._x = x[:_TRIAL_ROWS].clip(-100, 100)
        try:
            model(keras.ops.convert_to_tensor(self._x))  # This builds it.
        except ValueError as error:
            raise ValueError(f"The model does not take the {x.shape[1]} columns of `x`.") from error
        with recorded_calls(part for part in walk(model) if not children(part)) as calls:
            outputs = model(keras.ops.convert_to_tensor(self._x))
        self._calls = [(call.layer, call.first_input, call.result) for call in calls]
        self._outputs, self._losses = keras.tree.flatten(outputs), output_losses(model, outputs)

    def takes_columns_as_they_are(self) -> bool:
        """Whether the first thing that happens to them is a `Dense` or `BatchNormalization`."""
        for layer, given, result in self._calls:
            if isinstance(layer, keras.layers.Dense | keras.layers.BatchNormalization):
                return _is_same(given, self._x)
            if not _is_same(result, self._x):
                return False
        return False

    def predicts_any_number(self, place: int) -> bool:
        """Whether this output comes straight from a linear `Dense`, and is scored by distance."""
        loss, output = self._losses[place], self._outputs[place]
        is_distance = loss_function(loss) in _DISTANCES and len(output.shape) == 2
        return is_distance and any(
            isinstance(layer, keras.layers.Dense)
            and layer.activation is keras.activations.linear
            and _is_same(result, output)
            for layer, _, result in self._calls
        )


def _is_same(first: Any, second: Any) -> bool:
    if not keras.ops.is_tensor(first) or tuple(first.shape) != tuple(second.shape):
        return False
    first, second = (keras.ops.convert_to_numpy(widen(x)) for x in (first, second))
    return bool(np.allclose(first, second, rtol=1e-2, atol=1e-6))
