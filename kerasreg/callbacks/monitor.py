"""Finds the monitored value in the logs, and which way is better."""

from collections.abc import Mapping
from typing import Any

import keras
import numpy as np

CALIBRATED_KEY = "val_calibrated_loss"
# All three choose weights by our score of the loss.
LOSS_MONITORS = ("val_loss", "val_data_loss", CALIBRATED_KEY)
_HIGHER = {"accuracy", "acc", "auc", "precision", "recall", "f1", "fbeta", "iou", "r2"}
_LOWER = {
    *("loss", "error", "mae", "mse", "rmse", "mape", "msle", "crossentropy", "hinge"),
    *("gap", "penalty"),
}


def missing_monitor(monitor: str, keys: Any) -> ValueError:
    message = f"EarlyStopping monitors '{monitor}', which is not in the logs: {sorted(keys)}."
    if monitor.startswith("val_") and not _is_validated(keys):
        message += " No epoch was validated: check `validation_data` and `validation_freq`."
    return ValueError(message)


def read_monitor(monitor: str, logs: Mapping[str, Any], seen_before: bool) -> float | None:
    """The monitored value, or None for an epoch that `validation_freq` skipped."""
    if logs.get(monitor) is not None:
        return as_number(monitor, logs[monitor])
    if seen_before or (monitor.startswith("val_") and not _is_validated(logs)):
        return None
    raise missing_monitor(monitor, logs)


def as_number(name: str, value: Any) -> float:
    """A logged value as a float. A binary `F1Score` is logged with shape (1,)."""
    array = keras.ops.convert_to_numpy(value) if keras.ops.is_tensor(value) else np.asarray(value)
    if array.size != 1:
        raise ValueError(f"'{name}' must be one number. Received: {value}")
    return float(array.item())


def _is_validated(keys: Any) -> bool:
    return any(key.startswith("val_") and key != "val_data_loss" for key in keys)


def sign_of(monitor: str, mode: str, model: keras.Model) -> int:
    """1 where lower is better, -1 where higher is."""
    if mode != "auto":
        return 1 if mode == "min" else -1
    words = monitor.lower().split("_")
    if words[-1] == "loss":
        return 1
    # A multi-output model puts the output's name before the metric's.
    parts = monitor.split("_")
    for start in range(len(parts)):
        sign = _ask_keras("_".join(parts[start:]), model)
        if sign:
            return sign
    for word in reversed(words):
        if word in _HIGHER | _LOWER:
            return 1 if word in _LOWER else -1
    raise ValueError(
        f"EarlyStopping cannot tell whether '{monitor}' should rise or fall. "
        "Pass mode='min' or mode='max'."
    )


def _ask_keras(name: str, model: keras.Model) -> int | None:
    """The sign that Keras's callback would use. It knows its own metrics under any name."""
    stock = keras.callbacks.EarlyStopping(name, patience=1)
    stock.set_model(model)
    try:
        stock.on_epoch_end(0, {name: 0.0})
    except ValueError:
        return None
    return 1 if stock.monitor_op(0.0, 1.0) else -1
