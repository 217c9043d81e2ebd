"""Checks the data that the callback was given, before any training is spent."""

import math
from typing import Any

import keras

from kerasreg._core.batches import arrays_in, check_labels, is_finite
from kerasreg._core.compiled_loss import CompiledLoss
from kerasreg._core.probe import abstract_call
from kerasreg.callbacks.scoring.keras_scorer import KerasScorer

_FEW_BATCHES = 16


def check_given(model: keras.Model, scorer: KerasScorer) -> dict[str, Any]:
    """Returns what `evaluate` logs for the first examples. It also builds the model."""
    examples = scorer.examples
    name = examples.name
    # Scoring a few batches costs less than tracing `evaluate` again for their shape.
    is_small = isinstance(examples.data, tuple | list) and len(examples.batch_sizes) <= _FEW_BATCHES
    try:
        logs = scorer.logs() if is_small else scorer.first_batch_logs()[0]
    except Exception as error:
        raise ValueError(f"`{name}` does not fit the model: {error}") from error
    loss = CompiledLoss.if_known(model)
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
            labels = arrays_in(batch.y)[0]
            check_labels(name, labels[labels != loss.ignore_class], classes)
    return logs
