"""Checks that a model can be copied, and then its copy, by running both on a made-up batch."""

from typing import Any

import keras
import numpy as np
from keras import ops

from kerasreg._core import checks
from kerasreg._core.anatomy import takes_training, walk
from kerasreg._core.graph import input_specs
from kerasreg._core.keras_internals import KerasChanged, own_call_context, seed_generators
from kerasreg._core.probe import recorded_calls
from kerasreg._core.scopes import (
    all_variables,
    discarding_updates,
    preserved_generators,
)
from kerasreg.layers._parts.wrapper import nesting
from kerasreg.techniques.edits import CannotCopy
from kerasreg.techniques.hooks import Hooks

# Tried in turn for an axis that the model leaves open.
_SIZES = (8, 32, 96, 224)


def require_built(model: Any, tool: str) -> None:
    if not isinstance(model, keras.Model):
        raise checks.invalid("model", "a Keras model", model)
    if any(map(Hooks.of, walk(model))):
        raise ValueError(f"`{tool}` cannot copy a model inside its `recipe` block. Call it after.")
    if isinstance(model, keras.Sequential) and not model.built:
        raise CannotCopy("It is not built: start it with `keras.Input`.")
    if not model.built:
        raise CannotCopy("The subclassed model is not built: call it on a batch first.")


class Proof:
    """Checks copies of `model`, and raises `CannotCopy`. Neither model's state changes."""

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
        """Checks that the copy predicts what the model does, from weights of its own."""
        if set(map(id, copy.weights)) & set(map(id, self._model.weights)):
            raise CannotCopy("The copy would share weights with the model.")
        if self._expected is None:
            return
        # The model's weights read as zero, which shows up a copy that still uses one.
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
        """Whether the model is noisy in inference too, so that no copy could match it."""
        generators = (g for part in walk(self._model) for g in seed_generators(part))
        seeds = {id(generator.state): ops.add(generator.state, 1) for generator in generators}
        return not self._are_expected(self._run(self._model, self._batch, seeds, torch_seed=1))

    def check_weights(self, copy: keras.Model, counterpart: Any, may_differ: set[int]) -> None:
        """Checks that each weight has one counterpart in the copy, frozen or not as it is."""
        expected = {(id(counterpart(w)), w.trainable) for w in self._model.weights}
        differing = expected ^ {(id(w), w.trainable) for w in copy.weights}
        if {key for key, _ in differing} - may_differ:
            raise CannotCopy("The copy would not have the same weights, or not train the same.")

    def check_noise(self, copy: keras.Model, noisy: list[keras.Layer]) -> None:
        """Checks that `training=True` reaches each of these layers, or a wrapper of it."""
        if self._expected is None or not noisy:
            return
        # `fit` passes no flag to a model that does not ask for one.
        watched = filter(takes_training, walk(copy)) if takes_training(copy) else []
        with recorded_calls(watched) as calls:
            self._run(copy, self._batch, {}, training=True)
        trained = {id(part) for call in calls if call.training for part in nesting(call.layer)}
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
