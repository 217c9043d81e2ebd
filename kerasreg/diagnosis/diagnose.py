"""Diagnoses a run that has finished."""

import io
import os
from collections.abc import Sequence
from typing import Any

import keras

from kerasreg._core import checks
from kerasreg.diagnosis.log_curves import read_log
from kerasreg.diagnosis.model_facts import ModelFacts, describe
from kerasreg.diagnosis.parsing import as_table, read_path, read_stream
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
        history: What `fit` returned, the text that it printed, a dict of lists, a list of dicts
            or a data frame. Or a log, by its path or as an open file: CSV, JSON, console text, a
            notebook or a TensorBoard folder. Logs of Lightning, Hugging Face, Ultralytics and
            fastai work too. A `History` also lets the advice take the model into account.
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
    elif isinstance(history, str) and "\n" in history:
        table = read_stream(io.StringIO(history))
    elif isinstance(history, str | os.PathLike):
        table = read_path(history)
    elif isinstance(history, io.IOBase):
        table = read_stream(history)
    else:
        table = as_table(history)
    curves, notes = read_log(table, epochs, frequency, with_penalties=facts.ramp_end > 0)
    return build_diagnosis(curves, facts, notes=notes, target_loss=target_loss)
