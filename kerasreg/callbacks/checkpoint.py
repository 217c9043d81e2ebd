"""The file that `checkpoint=` keeps, and how Keras's `ModelCheckpoint` differs from it."""

import os
import pathlib
from collections.abc import Sequence
from typing import Any

import keras

from kerasreg._core import checks
from kerasreg._core.keras_internals import listed_callbacks
from kerasreg.callbacks.files import local_path, replacing
from kerasreg.callbacks.state.run import Run


def checked_path(path: str | os.PathLike[str] | None) -> str | None:
    text = local_path("checkpoint", path)
    if text is not None and ("{" in text or not text.endswith((".keras", ".weights.h5"))):
        raise checks.invalid("checkpoint", "one fixed path ending in .keras or .weights.h5", path)
    return text


def write(model: keras.Model, path: str) -> None:
    with replacing(pathlib.Path(path)) as partial:
        if path.endswith(".keras"):
            model.save(partial)
        else:
            model.save_weights(partial)


def keras_checkpoints(callbacks: Any, path: str | None) -> list[keras.callbacks.ModelCheckpoint]:
    """The `ModelCheckpoint`s in a `CallbackList`. None may write to our `path`."""
    listed = listed_callbacks(callbacks)
    found = [c for c in listed if isinstance(c, keras.callbacks.ModelCheckpoint)]
    if path and any(os.path.abspath(c.filepath) == os.path.abspath(path) for c in found):
        raise checks.invalid("checkpoint", "a path that no ModelCheckpoint writes to", path)
    return found


def checkpoint_notes(
    checkpoints: Sequence[keras.callbacks.ModelCheckpoint], run: Run, temperature: float
) -> list[str]:
    """A note for each file that holds other weights than those restored."""
    is_raw = not run.best.averaged and temperature == 1
    return [
        f"ModelCheckpoint's '{checkpoint.filepath}' holds other weights than those restored. Save "
        "the model now, or give EarlyStopping `checkpoint=`."
        for checkpoint in checkpoints
        if not (is_raw and run.best.epoch in _saved_epochs(checkpoint, run))
    ]


def _saved_epochs(checkpoint: keras.callbacks.ModelCheckpoint, run: Run) -> list[int]:
    if checkpoint.save_freq != "epoch":
        return []
    if checkpoint.save_best_only:
        values = [logs.get(checkpoint.monitor) for logs in run.logs]
        return [epoch for epoch, value in zip(run.epochs, values) if value == checkpoint.best][:1]
    return run.epochs if "{" in str(checkpoint.filepath) else run.epochs[-1:]
