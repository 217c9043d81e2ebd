"""Repairs a model after Ctrl-C inside a JAX step, which takes the variables' buffers with it."""

import contextlib
from typing import Any

import keras
import numpy as np

from kerasreg._core import keras_internals
from kerasreg._core.anatomy import seed_states


class StepState:
    """The seeds and the optimizer's scalars, as they were when an epoch began."""

    def __init__(self, model: Any = None) -> None:
        self._values: dict[int, np.ndarray] = {}
        if isinstance(model, keras.Model) and keras.backend.backend() == "jax":
            seeds = seed_states(model)
            scalars = [v for v in _optimizer_variables(model) if not v.shape]
            self._values = {id(v): v.numpy() for v in (*seeds, *scalars)}

    def repair(self, model: Any) -> None:
        """Lost moments and metrics start again from zero. The caller sets the weights."""
        if not isinstance(model, keras.Model):
            return
        with contextlib.suppress(keras_internals.KerasChanged):  # The weights matter more.
            keras_internals.forget_step(model)
        for variable in lost_variables(model):
            zeros = np.zeros(variable.shape, variable.dtype)
            variable.assign(self._values.get(id(variable), zeros))


def lost_variables(model: Any) -> list[keras.Variable]:
    if not isinstance(model, keras.Model):
        return []
    variables = (*model.variables, *model.metrics_variables, *_optimizer_variables(model))
    return list(filter(keras_internals.is_lost, variables))


def _optimizer_variables(model: keras.Model) -> list[keras.Variable]:
    return list(getattr(getattr(model, "optimizer", None), "variables", []))
