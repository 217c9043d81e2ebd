"""Checks a copy against its original, by running both on a made-up batch."""

from typing import Any

import keras
import numpy as np
from keras import ops

from kerasreg._core.anatomy import takes_training, walk
from kerasreg._core.graph import input_specs
from kerasreg._core.keras_internals import KerasChanged, own_call_context, seed_generators
from kerasreg._core.scopes import (
    all_variables,
    discarding_updates,
    intercepted,
    preserved_generators,
)
from kerasreg.layers._parts.wrapper import nesting
from kerasreg.techniques.edits import CannotCopy

# Tried in turn for an axis that the model leaves open.
_SIZES = (8, 32, 96, 224)


class Proof:
    """Each check raises `CannotCopy`. Neither model's state changes."""

    def __init__(self, model: keras.Model) -> None:
        self._model = model
        self._batch = self._expected = None
        specs = input_specs(model)
        is_open = any(None in getattr(x, "shape", ()) for x in keras.tree.flatten(specs))
        for size in () if specs is None else _SIZES if is_open else _SIZES[:1]:
            batch = keras.tree.map_structure(lambda spec, size=size: _made_up(spec, size), specs)
            try:
                self._batch, self._expected = batch, self._run(model, batch, {})
                break
            except KerasChanged:
                raise
            except Exception:
                # Some models take only real data. The checks of their weights still hold.
                continue

    def _run(
        self,
        model: keras.Model,
        batch: Any,
        values: Any,
        training: bool = False,
        torch_seed: int = 0,
    ) -> list[Any]:
        variables = [*all_variables(self._model), *all_variables(model)]
        with (
            own_call_context(),
            preserved_generators(torch_seed),
            discarding_updates(variables, values),
        ):
            outputs = keras.tree.flatten(model(batch, training=training))
            return [ops.convert_to_numpy(y) for y in outputs if y is not None]

    def check_predictions(self, copy: keras.Model) -> None:
        """The original's weights read as zero meanwhile, which shows up any that the copy uses."""
        if set(map(id, copy.weights)) & set(map(id, self._model.weights)):
            raise CannotCopy("The copy would share weights with the model.")
        if self._expected is None:
            return
        zeros = {id(w): ops.zeros(w.shape, w.dtype) for w in self._model.trainable_weights}
        try:
            outputs = self._run(copy, self._batch, zeros)
        except Exception as error:
            raise CannotCopy(f"The copy does not run: {error}") from error
        if not self._are_expected(outputs) and not self._predicts_at_random():
            raise CannotCopy("The copy would not predict what the model does.")

    def _are_expected(self, outputs: list[Any]) -> bool:
        expected = self._expected or []
        return len(outputs) == len(expected) and all(map(_is_close, outputs, expected))

    def _predicts_at_random(self) -> bool:
        """As a model does whose dropout is called with `training=True`. No copy can match it."""
        generators = (g for part in walk(self._model) for g in seed_generators(part))
        seeds = {id(generator.state): ops.add(generator.state, 1) for generator in generators}
        return not self._are_expected(self._run(self._model, self._batch, seeds, torch_seed=1))

    def check_weights(self, copy: keras.Model, counterpart: Any, may_differ: set[int]) -> None:
        """Each weight has one counterpart in the copy, and trains there if it does here."""
        expected = {(id(counterpart(w)), w.trainable) for w in self._model.weights}
        differing = expected ^ {(id(w), w.trainable) for w in copy.weights}
        if {key for key, _ in differing} - may_differ:
            raise CannotCopy("The copy would not have the same weights, or not train the same.")

    def check_noise(self, copy: keras.Model, noisy: list[keras.Layer]) -> None:
        """Each of these layers, or a wrapper of it, is told that it trains."""
        if self._expected is None or not noisy:
            return
        trained: set[int] = set()

        def record(layer: keras.Layer, call: Any, *args: Any, **kwargs: Any) -> Any:
            if kwargs.get("training"):
                trained.update(map(id, nesting(layer)))
            return call(*args, **kwargs)

        # `fit` passes no flag to a model that does not ask for one.
        if takes_training(copy):
            with intercepted(filter(takes_training, walk(copy)), record):
                self._run(copy, self._batch, {}, training=True)
        silent = [layer.name for layer in noisy if id(layer) not in trained]
        if silent:
            raise CannotCopy(
                f"The noise in {silent} would never run: `training=True` does not get there."
            )


def _made_up(spec: Any, size: int) -> Any:
    if not hasattr(spec, "shape"):
        return spec
    shape = [size if length is None else length for length in spec.shape]
    if spec.dtype == "string":
        return ops.convert_to_tensor(np.full(shape, "a"))
    rng = np.random.default_rng(0)
    # Token 1 is in any vocabulary, and is not padding.
    is_float = keras.backend.is_float_dtype(spec.dtype)
    return ops.cast(rng.uniform(0.5, 1.5, shape) if is_float else np.ones(shape), spec.dtype)


def _is_close(actual: np.ndarray, expected: np.ndarray) -> bool:
    if actual.shape != expected.shape or expected.dtype.kind in "OSU":
        return bool(np.array_equal(actual, expected))
    tolerance = 1e-4 if expected.dtype.itemsize > 2 else 2e-2
    actual, expected = actual.astype("float64"), expected.astype("float64")
    scale = np.abs(np.nan_to_num(expected)).max(initial=0)
    return bool(np.allclose(actual, expected, rtol=0, atol=tolerance * scale, equal_nan=True))
