"""Checks that a model can be copied, and then its copy, by running both on a made-up batch."""

import gc
from typing import Any

import keras
import numpy as np
from keras import ops

from kerasreg._core import checks
from kerasreg._core.anatomy import has_recorded_graph, takes_training, walk
from kerasreg._core.graph import input_specs
from kerasreg._core.keras_internals import (
    KerasChanged,
    own_call_context,
    seed_generators,
    symbolic_call_count,
)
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
_ROUNDINGS = 3


def require_built(model: Any, tool: str) -> None:
    if not isinstance(model, keras.Model):
        raise checks.invalid("model", "a Keras model", model)
    require_no_recipe(model, tool)
    if isinstance(model, keras.Sequential) and not model.built:
        raise CannotCopy("It is not built: start it with `keras.Input`.")
    if not model.built:
        raise CannotCopy("The subclassed model is not built: call it on a batch first.")


def require_no_recipe(model: keras.Model, tool: str) -> None:
    if any(map(Hooks.of, walk(model))):
        raise ValueError(f"`{tool}` cannot copy a model inside its `recipe` block. Call it after.")


def refuse_if_paired(model: keras.Model) -> None:
    """Refuses a model that is served by a twin with preprocessing, as `FeatureSpace`'s are.

    Training a copy would leave that twin untrained.
    """
    layers = model.layers if isinstance(model, keras.Function) else []
    is_reused = any(symbolic_call_count(layer) > 1 for layer in layers if layer.trainable_weights)
    # Looking through all objects is slow, and so is collecting those that are no longer in use.
    if not (is_reused or symbolic_call_count(model)) or _twin_name(model) is None:
        return
    gc.collect()
    name = _twin_name(model)
    if name is not None:
        raise CannotCopy(
            f"'{name}' runs the same layers after its preprocessing, and would stay untrained. To "
            "use a copy, make that model afterwards, as `keras.Model(inputs, copy(features))`."
        )


def _twin_name(model: keras.Model) -> str | None:
    """The name of a model with the same trainable weights and more preprocessing, if any."""
    own, weights = set(map(id, walk(model))), set(map(id, model.trainable_weights))
    # Keras keeps no record of the models that a layer is in.
    for other in gc.get_objects() if weights else ():
        is_model = issubclass(type(other), keras.Model) and vars(other).get("built")
        if (
            is_model
            and has_recorded_graph(other)
            and set(map(id, other.trainable_weights)) == weights
        ):
            added = (type(part).__module__ for part in walk(other) if id(part) not in own)
            if any(".preprocessing." in module for module in added):
                return str(other.name)
    return None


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

    def check_predictions(self, copy: keras.Model, may_round_otherwise: bool = False) -> None:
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
        if self._are_expected(outputs) or (may_round_otherwise and self._are_near(outputs)):
            return
        if not self._predicts_at_random():
            raise CannotCopy("The copy would not predict what the model does.")

    def _are_expected(self, outputs: list[Any]) -> bool:
        expected = self._expected or []
        return len(outputs) == len(expected) and all(map(_is_close, outputs, expected))

    def _are_near(self, outputs: list[Any]) -> bool:
        """Whether these outputs are off by no more than rounding the model's weights can explain.

        Even a float32 model may multiply with the 10 bits of float16, as GPUs do under TF32.
        """
        expected = self._expected or []
        if [y.shape for y in outputs] != [y.shape for y in expected]:
            return False
        dtypes = {part.compute_dtype for part in walk(self._model)}
        error, rng = 2.0 ** (-7 if "bfloat16" in dtypes else -10), np.random.default_rng(0)
        floats = [w for w in self._model.weights if keras.backend.is_float_dtype(w.dtype)]
        rounded = []
        for _ in range(_ROUNDINGS):
            factors = (1 + error * rng.choice([-1, 1], w.shape) for w in floats)
            values = {id(w): w.numpy() * factor for w, factor in zip(floats, factors)}
            rounded.append(self._run(self._model, self._batch, values))
        return all(
            _is_close(actual, exact, slack=4 * max(_distance(y, exact) for y in others))
            for actual, exact, *others in zip(outputs, expected, *rounded)
        )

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


def _distance(a: np.ndarray, b: np.ndarray) -> float:
    if a.dtype.kind in "OSU":
        return 0.0
    return float(np.abs(a.astype("float64") - b.astype("float64")).max(initial=0))


def _is_close(actual: np.ndarray, expected: np.ndarray, slack: float = 0.0) -> bool:
    if actual.shape != expected.shape or expected.dtype.kind in "OSU":
        return bool(np.array_equal(actual, expected))
    tolerance = 1e-4 if expected.dtype.itemsize > 2 else 2e-2
    actual, expected = actual.astype("float64"), expected.astype("float64")
    scale = np.abs(np.nan_to_num(expected)).max(initial=0)
    limit = tolerance * scale + slack
    return bool(np.allclose(actual, expected, rtol=0, atol=limit, equal_nan=True))
