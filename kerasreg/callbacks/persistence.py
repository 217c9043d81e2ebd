"""Keeps the best weights through a crash or Ctrl-C: the checkpoint, the backup and the repair."""

import contextlib
import json
import os
import pathlib
import re
import shutil
import tempfile
import warnings
import zipfile
import zlib
from collections.abc import Callable, Iterator
from typing import Any

import keras
import numpy as np

from kerasreg._core import checks, keras_internals
from kerasreg._core.anatomy import seed_states
from kerasreg._core.keras_internals import (
    KerasChanged,
    back_up_atomically,
    check_backup,
    listed_callbacks,
    relist_callbacks,
)
from kerasreg.callbacks.averaging import RunningAverage, Weights
from kerasreg.callbacks.record import Candidate, Contest, RunRecord

PARTIAL_PREFIX = "kerasreg-partial-"
_IDENTITY_FILE = "kerasreg-run"
_PREFIX = "kerasreg-early-stopping-"
_DAMAGE = (OSError, ValueError, KeyError, TypeError, EOFError, zipfile.BadZipFile)


# Files


def local_path(name: str, path: str | os.PathLike[str] | None) -> str | None:
    if path is None:
        return None
    # One slash, because `pathlib` has merged the two.
    if re.match(r"[a-zA-Z][\w+.-]+:/", os.fspath(path)):
        raise checks.invalid(name, "a local path, where a file can be replaced atomically", path)
    return os.fspath(path)


@contextlib.contextmanager
def replacing(path: pathlib.Path) -> Iterator[pathlib.Path]:
    """Yields a path to write to, with the same name, and then moves that file into place."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=path.parent, prefix=PARTIAL_PREFIX) as folder:
        partial = pathlib.Path(folder) / path.name
        yield partial
        with partial.open("rb+") as file:
            os.fsync(file.fileno())
        os.replace(partial, path)


# The checkpoint


def checkpoint_path(path: str | os.PathLike[str] | None) -> str | None:
    text = local_path("checkpoint", path)
    if text is not None and ("{" in text or not text.endswith((".keras", ".weights.h5"))):
        raise checks.invalid("checkpoint", "one fixed path ending in .keras or .weights.h5", path)
    return text


class Checkpoint:
    """The file that `checkpoint=` keeps, if any, and the `ModelCheckpoint`s among `callbacks`."""

    def __init__(self, path: str | None, callbacks: Any) -> None:
        self._path = path
        self._written: Candidate | None = None
        listed = listed_callbacks(callbacks)
        self._others = [c for c in listed if isinstance(c, keras.callbacks.ModelCheckpoint)]
        if path and any(os.path.abspath(c.filepath) == os.path.abspath(path) for c in self._others):
            raise checks.invalid("checkpoint", "a path that no ModelCheckpoint writes to", path)

    def is_behind(self, best: Candidate) -> bool:
        return self._path is not None and best.is_scored and best is not self._written

    def write(self, model: keras.Model, best: Candidate) -> None:
        """Saves the model, which must hold `best` as it would be restored."""
        assert self._path is not None
        with replacing(pathlib.Path(self._path)) as partial:
            if self._path.endswith(".keras"):
                model.save(partial)
            else:
                model.save_weights(partial)
        self._written = best

    def notes(self, record: RunRecord, temperature: float) -> list[str]:
        """A note for each `ModelCheckpoint` whose file holds other weights than those restored."""
        is_raw = not record.best.averaged and temperature == 1
        return [
            f"ModelCheckpoint's '{other.filepath}' holds other weights than those restored. Save "
            "the model now, or give EarlyStopping `checkpoint=`."
            for other in self._others
            if not (is_raw and record.best.epoch in _saved_epochs(other, record))
        ]


def _saved_epochs(checkpoint: keras.callbacks.ModelCheckpoint, record: RunRecord) -> list[int]:
    if checkpoint.save_freq != "epoch":
        return []
    if checkpoint.save_best_only:
        values = [logs.get(checkpoint.monitor) for logs in record.logs]
        return [epoch for epoch, value in zip(record.epochs, values) if value == checkpoint.best][
            :1
        ]
    return record.epochs if "{" in str(checkpoint.filepath) else record.epochs[-1:]


# The backup


class Recovery:
    """Saves a run's record after each epoch, and finds it again after a crash.

    `callbacks` is `fit`'s list, and `owner` our callback in it.
    """

    def __init__(self, directory: str, callbacks: Any, owner: keras.callbacks.Callback) -> None:
        self._backup = Backup(directory)
        self._keras_backup = None
        try:
            self._keras_backup = KerasBackup.install(callbacks, after=owner)
        except KerasChanged as error:
            warnings.warn(f"BackupAndRestore will not write atomically: {error}.", stacklevel=2)

    def find(self, model: keras.Model, epoch: int) -> RunRecord | None:
        """The saved state of the run that the model's weights come from."""
        if epoch == 0 or not model.built:
            return None
        identity = self._keras_backup and self._keras_backup.saved_identity()
        loaded = checksum(model.get_weights())
        return self._backup.load(
            epoch, lambda record: record.identity == identity or loaded in record.checksums
        )

    def adopt(self, record: RunRecord) -> None:
        if self._keras_backup:
            self._keras_backup.identity = record.identity

    def save(self, model: keras.Model, record: RunRecord) -> None:
        record.checksums.append(checksum(model.get_weights()))
        self._backup.save(record)

    def finish(self) -> None:
        """Removes the backups. Keras's goes first, as alone it would resume without our record."""
        if self._keras_backup:
            self._keras_backup.on_train_end()
        self._backup.clear()


class Backup:
    """One file per finished epoch, of which the last two are kept.

    Two, because a crash can fall between this write and that of `BackupAndRestore`.
    """

    def __init__(self, directory: str) -> None:
        self.directory = pathlib.Path(directory)

    def save(self, record: RunRecord) -> None:
        done = record.epochs[-1] + 1
        # By `id`, because the contests often share their weights.
        arrays: dict[int, np.ndarray] = {}

        def encode(value: Any) -> Any:
            if not isinstance(value, np.ndarray):
                return vars(value)
            arrays[id(value)] = value
            return {"array": str(id(value))}

        state = json.dumps(record, default=encode)
        named: dict[str, Any] = {str(key): _storable(array) for key, array in arrays.items()}
        with (
            replacing(self.directory / f"{_PREFIX}{done}.npz") as partial,
            partial.open("wb") as file,
        ):
            np.savez(file, state=state, **named)
        # Files from beyond this epoch belong to an abandoned run.
        for epochs, path in self._files().items():
            if epochs not in (done - 1, done):
                path.unlink(missing_ok=True)

    def load(self, epochs_done: int, belongs: Callable[[RunRecord], bool]) -> RunRecord | None:
        """The newest whole state that has at most this many epochs done, and `belongs`."""
        for epochs, path in sorted(self._files().items(), reverse=True):
            try:
                record = _read(path) if epochs <= epochs_done else None
            except _DAMAGE:
                continue
            if record is not None and belongs(record):
                return record
        return None

    def clear(self) -> None:
        for path in self._files().values():
            path.unlink(missing_ok=True)
        for path in self.directory.glob(f"{PARTIAL_PREFIX}*"):
            shutil.rmtree(path, ignore_errors=True)

    def _files(self) -> dict[int, pathlib.Path]:
        pattern = re.compile(rf"{_PREFIX}(\d+)\.npz")
        matches = ((pattern.fullmatch(p.name), p) for p in self.directory.glob(f"{_PREFIX}*"))
        return {int(match[1]): path for match, path in matches if match}


def checksum(weights: Weights) -> int:
    total = 0
    for array in weights:
        total = zlib.crc32(array.tobytes(), total)
    return total


def _read(path: pathlib.Path) -> RunRecord:
    with path.open("rb") as handle, np.load(handle) as file:
        arrays = dict(file)
    state = json.loads(
        str(arrays["state"]), object_hook=lambda d: arrays[d["array"]] if [*d] == ["array"] else d
    )
    for name in ("by_logs", "by_score"):
        best = Candidate(**state[name].pop("best"))
        state[name] = Contest(best, **state[name])
    state["average"] = RunningAverage(**state["average"])
    return RunRecord(**state)


def _storable(array: np.ndarray) -> np.ndarray:
    return array.astype("float32") if array.dtype.name == "bfloat16" else array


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
        """Puts a stand-in in `fit`'s `CallbackList`, whose `on_train_begin` must be over."""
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


# Ctrl-C


class StepState:
    """Repairs a model after Ctrl-C inside a JAX step, which takes the variables' buffers with it.

    It holds the seeds and the optimizer's scalars, as they were when an epoch began.
    """

    def __init__(self, model: Any = None) -> None:
        self._values: dict[int, np.ndarray] = {}
        if isinstance(model, keras.Model) and keras.backend.backend() == "jax":
            seeds = seed_states(model)
            scalars = [v for v in _optimizer_variables(model) if not v.shape]
            self._values = {id(v): v.numpy() for v in (*seeds, *scalars)}

    def repair(self, model: Any) -> None:
        """Gives each lost variable a value: zero for moments, metrics and, for now, weights."""
        if not isinstance(model, keras.Model):
            return
        with contextlib.suppress(keras_internals.KerasChanged):  # The weights matter more.
            keras_internals.forget_step(model)
        for variable in lost_variables(model):
            zeros = np.zeros(variable.shape, variable.dtype)
            variable.assign(self._values.get(id(variable), zeros))


def lost_variables(model: Any) -> list[keras.Variable]:
    if not isinstance(model, keras.Model):
        return []
    variables = (*model.variables, *model.metrics_variables, *_optimizer_variables(model))
    return list(filter(keras_internals.is_lost, variables))


def _optimizer_variables(model: keras.Model) -> list[keras.Variable]:
    return list(getattr(getattr(model, "optimizer", None), "variables", []))
