"""Saves a run after each epoch, and finds it again after an interruption or a crash."""

import warnings
from typing import Any

import keras

from kerasreg._core.keras_internals import KerasChanged
from kerasreg.callbacks.state.backup import Backup, checksum
from kerasreg.callbacks.state.keras_backup import KerasBackup
from kerasreg.callbacks.state.run import Run


class Recovery:
    """`callbacks` is `fit`'s list, and `owner` our callback in it."""

    def __init__(self, directory: str, callbacks: Any, owner: keras.callbacks.Callback) -> None:
        self._backup = Backup(directory)
        self._keras_backup = None
        try:
            self._keras_backup = KerasBackup.install(callbacks, after=owner)
        except KerasChanged as error:
            warnings.warn(f"BackupAndRestore will not write atomically: {error}.", stacklevel=2)

    def find(self, model: keras.Model, epoch: int) -> Run | None:
        """The saved state of the run that the model's weights come from."""
        if epoch == 0 or not model.built:
            return None
        identity = self._keras_backup and self._keras_backup.saved_identity()
        loaded = checksum(model.get_weights())
        return self._backup.load(
            epoch, lambda run: run.identity == identity or loaded in run.checksums
        )

    def adopt(self, run: Run) -> None:
        if self._keras_backup:
            self._keras_backup.identity = run.identity

    def save(self, model: keras.Model, run: Run) -> None:
        run.checksums.append(checksum(model.get_weights()))
        self._backup.save(run)

    def finish(self) -> None:
        """Keras's files go first: without ours, they would resume a finished run from nothing."""
        if self._keras_backup:
            self._keras_backup.on_train_end()
        self._backup.clear()
