"""The values that the callback adds to an epoch's logs."""

import math
from collections.abc import Mapping
from typing import Any

import keras
import numpy as np

from kerasreg._core.batches import arrays_in
from kerasreg._core.compiled_loss import CompiledLoss, is_summed
from kerasreg._core.data import Examples
from kerasreg.callbacks.scoring.score import Score
from kerasreg.callbacks.scoring.sources import Sources

CALIBRATED_KEY = "val_calibrated_loss"
KEYS = ("val_data_loss", CALIBRATED_KEY, "penalty", "train_data_loss", "gap")


def validation_entries(score: Score) -> dict[str, Any]:
    entries = {f"val_{key}": value for key, value in score.logs.items()}
    entries.update(val_data_loss=score.comparable, penalty=score.penalty)
    if score.calibration is not None:
        scale = score.comparable / score.loss if score.loss else 1.0
        entries[CALIBRATED_KEY] = score.calibrated * scale
    return entries


def gap_entries(
    model: keras.Model, sources: Sources, train: Score, logs: Mapping[str, Any]
) -> dict[str, float]:
    assert sources.train is not None
    validation = sources.validation or sources.unscored
    val_loss = logs.get("val_data_loss")
    if val_loss is None:
        scale = validation.weight_scale(model) if validation else 1.0
        val_loss = (logs.get("val_loss", math.nan) - train.penalty) / scale
    train_loss = train.comparable
    if is_summed(model) and validation is not None:
        train_loss *= _typical_batch(validation) / _typical_batch(sources.train)
    return {
        "penalty": train.penalty,
        "val_data_loss": val_loss,
        "train_data_loss": train_loss,
        "gap": val_loss - train_loss,
    }


def _typical_batch(examples: Examples) -> float:
    """Keras weighs each batch's loss by its size."""
    return float(np.average(examples.batch_sizes, weights=examples.batch_sizes))


def constant_loss(
    model: keras.Model, examples: Examples, output_shapes: list[tuple[int, ...]]
) -> float | None:
    """The `val_data_loss` of the best prediction that ignores the inputs, where it can be known."""
    loss = CompiledLoss.if_known(model)
    if loss is None or len(output_shapes) != 1 or len(output_shapes[0]) > 2:
        return None
    labels, weights = (arrays_in([part[i] for part in examples.labelled]) for i in (0, 1))
    if not labels or any(w.size != len(w) for w in weights):
        return None
    value = loss.of_constant(np.concatenate(labels), np.concatenate(weights) if weights else None)
    return value * (_typical_batch(examples) if is_summed(model) else 1)
