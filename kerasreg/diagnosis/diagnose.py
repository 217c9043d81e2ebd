"""Diagnoses a run that has finished."""

from typing import Any

import keras

from kerasreg._core import checks
from kerasreg.diagnosis.curves import read_curves
from kerasreg.diagnosis.model_facts import ModelFacts, describe
from kerasreg.diagnosis.report import Diagnosis, build_diagnosis


def diagnose(
    history: Any, *, target_loss: float | None = None, validation_freq: int | None = None
) -> Diagnosis:
    """Diagnoses a finished run from its losses.

    Args:
        history: What `fit` returned, a dict of lists or a data frame, with `loss` and `val_loss`.
            A `History` also lets the advice take the model into account.
        target_loss: A loss that the model should reach. Levelling off above it is underfitting.
        validation_freq: As given to `fit`. Needed only where the lists' lengths leave it open.
    """
    if target_loss is not None:
        target_loss = checks.number("target_loss", target_loss)
    validation_freq = checks.optional_integer("validation_freq", validation_freq)
    facts, epochs = ModelFacts(), None
    if isinstance(history, keras.callbacks.History):
        if history.model is not None:
            facts = describe(history.model)
        history, epochs = history.history, getattr(history, "epoch", None)
    elif not (hasattr(history, "keys") and hasattr(history, "items")):
        raise checks.invalid("history", "a History, a dict of lists or a data frame", type(history))
    curves = read_curves(history, epochs, validation_freq, with_penalties=facts.ramp_end > 0)
    return build_diagnosis(curves, facts, target_loss=target_loss)
