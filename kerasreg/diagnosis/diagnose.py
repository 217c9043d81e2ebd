"""Diagnoses a run that has finished."""

import os
from collections.abc import Sequence
from typing import Any

import keras

from kerasreg._core import checks
from kerasreg.diagnosis.log_curves import read_log
from kerasreg.diagnosis.model_facts import ModelFacts, describe
from kerasreg.diagnosis.parsing import as_table, read_file
from kerasreg.diagnosis.report import Diagnosis, build_diagnosis
from kerasreg.diagnosis.timeline import check_frequency


def diagnose(
    history: Any,
    *,
    target_loss: float | None = None,
    validation_freq: int | Sequence[int] | None = None,
) -> Diagnosis:
    """Diagnoses a finished run from its logs.

    ```python
    log = keras.callbacks.CSVLogger("training_log.csv")
    model.fit(x, y, validation_data=(x_val, y_val), epochs=20, callbacks=[log])
    print(kerasreg.diagnose("training_log.csv"))
    ```

    Args:
        history: What `fit` returned, the path of a CSV or JSON log, a dict of lists, a list of
            dicts or a data frame. Logs of Lightning and Hugging Face work too. A `History` also
            lets the advice take the model into account.
        target_loss: A loss that the model should reach. Levelling off above it is underfitting.
        validation_freq: As given to `fit`: a period, or a list of epochs. Needed only where a
            history's lists differ in length, and their lengths leave it open.
    """
    if target_loss is not None:
        target_loss = checks.number("target_loss", target_loss)
    frequency = check_frequency(validation_freq)
    facts, epochs = ModelFacts(), None
    if isinstance(history, keras.callbacks.History):
        if history.model is not None:
            facts = describe(history.model)
        table = as_table(history.history)._replace(nan_may_be_blank=False)
        epochs = getattr(history, "epoch", None)
    elif isinstance(history, str | os.PathLike):
        table = read_file(history)
    else:
        table = as_table(history)
    curves, notes = read_log(table, epochs, frequency, with_penalties=facts.ramp_end > 0)
    return build_diagnosis(curves, facts, notes=notes, target_loss=target_loss)
