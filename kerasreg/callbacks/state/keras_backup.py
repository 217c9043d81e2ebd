"""Keeps Keras's `BackupAndRestore` in step with our own backup."""

import pathlib
from typing import Any

import keras

from kerasreg._core.keras_internals import (
    back_up_atomically,
    check_backup,
    listed_callbacks,
    relist_callbacks,
)
from kerasreg.callbacks.files import replacing

_IDENTITY_FILE = "kerasreg-run"


class KerasBackup(keras.callbacks.Callback):
    """Stands in for a `BackupAndRestore` during one `fit`, right after our callback.

    In that place it is never an epoch ahead of our state. It writes atomically, and leaves the
    run's identity beside its files, so that a resumed run can tell its own state from another's.
    """

    def __init__(self, backup: keras.callbacks.BackupAndRestore) -> None:
        super().__init__()
        self._backup = backup
        self._identity_path = pathlib.Path(backup.backup_dir) / _IDENTITY_FILE
        self.identity = ""

    @classmethod
    def install(cls, callbacks: Any, after: keras.callbacks.Callback) -> KerasBackup | None:
        """`callbacks` is `fit`'s `CallbackList`. Its `on_train_begin` must be over."""
        listed = listed_callbacks(callbacks)
        # A `CallbackList` of the user's own may still hold the stand-in of an earlier `fit`.
        listed = [c._backup if isinstance(c, cls) else c for c in listed]
        backups = (c for c in listed if isinstance(c, keras.callbacks.BackupAndRestore))
        backup = next((c for c in backups if "://" not in str(c.backup_dir)), None)
        if backup is None or after not in listed:
            return None
        check_backup(backup)
        stand_in = cls(backup)
        others = [callback for callback in listed if callback is not backup]
        place = others.index(after) + 1
        relist_callbacks(callbacks, [*others[:place], stand_in, *others[place:]])
        return stand_in

    def saved_identity(self) -> str | None:
        return self._identity_path.read_text() if self._identity_path.exists() else None

    def on_train_begin(self, logs: Any = None) -> None:
        self._backup.on_train_begin(logs)

    def on_train_batch_end(self, batch: int, logs: Any = None) -> None:
        self._backup.on_train_batch_end(batch, logs)

    def on_epoch_end(self, epoch: int, logs: Any = None) -> None:
        if self.saved_identity() != self.identity:
            with replacing(self._identity_path) as partial:
                partial.write_text(self.identity)
        if self._backup.save_freq == "epoch":
            back_up_atomically(self._backup, epoch, logs)
        else:
            self._backup.on_epoch_end(epoch, logs)

    def on_train_end(self, logs: Any = None) -> None:
        self._backup.on_train_end(logs)
