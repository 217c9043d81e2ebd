"""What a model must be, to be copied."""

from typing import Any

import keras

from kerasreg._core import checks
from kerasreg._core.anatomy import walk
from kerasreg.techniques.edits import CannotCopy
from kerasreg.techniques.hooks import Hooks


def require_built(model: Any, tool: str) -> None:
    if not isinstance(model, keras.Model):
        raise checks.invalid("model", "a Keras model", model)
    if any(map(Hooks.of, walk(model))):
        raise ValueError(f"`{tool}` cannot copy a model inside its `recipe` block. Call it after.")
    if isinstance(model, keras.Sequential) and not model.built:
        raise CannotCopy("It is not built: start it with `keras.Input`.")
    if not model.built:
        raise CannotCopy("The subclassed model is not built: call it on a batch first.")
