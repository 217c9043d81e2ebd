"""Checks the data that the callback was given, before any training is spent."""

import math
from typing import Any

import keras

from kerasreg._core.batches import arrays_in, is_finite
from kerasreg._core.compiled_loss import CompiledLoss
from kerasreg._core.probe import abstract_call
from kerasreg.callbacks.scoring.examples import Examples
from kerasreg.callbacks.scoring.keras_scorer import KerasScorer


def check_given(model: keras.Model, examples: Examples, is_raw: bool = True) -> dict[str, Any]:
    """Returns what `evaluate` logs for the first batch. It also builds the model."""
    name = examples.name
    try:
        (logs,) = KerasScorer(model, examples, is_raw).first_batch_logs()
    except Exception as error:
        raise ValueError(f"`{name}` does not fit the model: {error}") from error
    loss = CompiledLoss.of(model)
    classes = None
    if loss is not None and loss.kind == "sparse":
        outputs = abstract_call(lambda x: model(x, training=False), examples.first.x)
        classes = arrays_in(outputs)[0].shape[-1]
    suspects_inputs = not math.isfinite(logs.get("loss", 0.0))
    for batch in examples.batches():
        if not is_finite(batch[1:]):
            raise ValueError(f"`{name}` has NaN or infinite targets or sample weights.")
        if suspects_inputs and not is_finite(batch.x):
            raise ValueError(f"`{name}` has NaN or infinite inputs.")
        if loss is not None and classes:
            loss.check_labels(name, arrays_in(batch.y)[0], classes)
    return logs
