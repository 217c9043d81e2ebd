"""Keeps the best weights through a crash or Ctrl-C: the checkpoint, the backup and the repair."""

import contextlib
import glob
import json
import os
import pathlib
import re
import shutil
import tempfile
import zipfile
import zlib
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import keras
import numpy as np

from kerasreg._core import checks, keras_internals
from kerasreg._core.anatomy import seed_states
from kerasreg._core.keras_internals import (
    listed_callbacks,
    relist_callbacks,
)
from kerasreg.callbacks.record import Candidate, Contest, RunRecord
from kerasreg.callbacks.weight_averages import RunningAverage
from kerasreg.callbacks.weights import Weights, is_frozen

_PARTIAL_PREFIX = "kerasreg-partial-"
# A folder that holds a whole new set of `BackupAndRestore`'s files, yet to be moved into place.
_READY_FOLDER = "kerasreg-ready"
_IDENTITY_FILE = "kerasreg-run"
_PREFIX = "kerasreg-early-stopping-"
_DAMAGE = (OSError, ValueError, LookupError, TypeError, EOFError, zipfile.BadZipFile)


# Files


def local_path(name: str, path: str | os.PathLike[str] | None) -> str | None:
    if path is None:
        return None
    # One slash, because `pathlib` has merged the two.
    if re.match(r"[a-zA-Z][\w+.-]+:/", os.fspath(path)):
        raise checks.invalid(name, "a local path, where a file can be replaced atomically", path)
    return os.fspath(path)


def _resolved(path: str | os.PathLike[str]) -> pathlib.Path:
    """The place that a path means, after `~` and any symbolic links."""
    return pathlib.Path(path).expanduser().resolve()


@contextlib.contextmanager
def _replacing(path: pathlib.Path, suffix: str = "") -> Iterator[pathlib.Path]:
    """Yields a path to write to, and then moves that file to `path`. A crash leaves the old one."""
    with _partial_folder(path) as folder:
        partial = folder / f"{path.name}{suffix}"
        yield partial
        _flush(partial)
        os.replace(partial, path)


@contextlib.contextmanager
def _partial_folder(path: pathlib.Path) -> Iterator[pathlib.Path]:
    """A temporary folder beside `path`, in which to write what is to take its place."""
    path.parent.mkdir(parents=True, exist_ok=True)
    prefix = f"{_PARTIAL_PREFIX}{path.name}-"
    with tempfile.TemporaryDirectory(dir=path.parent, prefix=prefix) as folder:
        yield pathlib.Path(folder)


def _remove_partials(folder: pathlib.Path, name: str = "") -> None:
    """Removes what a killed process left half written, for files whose names start so."""
    for path in folder.glob(f"{_PARTIAL_PREFIX}{glob.escape(name)}*"):
        shutil.rmtree(path, ignore_errors=True)


def _flush(path: pathlib.Path) -> None:
    with path.open("rb+") as file:
        os.fsync(file.fileno())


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
        if path is None:
            return
        target = _resolved(path)
        if any(_resolved(other.filepath) == target for other in self._others):
            raise checks.invalid("checkpoint", "a path that no ModelCheckpoint writes to", path)
        _remove_partials(target.parent, f"{target.name}-")

    def is_behind(self, best: Candidate) -> bool:
        return self._path is not None and best.is_scored and best is not self._written

    def write(self, model: keras.Model, best: Candidate) -> None:
        """Saves the model, which must hold `best` as it would be restored."""
        assert self._path is not None
        # Keras goes by the suffix, which the target of a link may lack.
        suffix = ".keras" if self._path.endswith(".keras") else ".weights.h5"
        with _replacing(_resolved(self._path), suffix) as partial:
            if suffix == ".keras":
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

    It is made in `on_train_begin`. `callbacks` is `fit`'s list.
    """

    def __init__(self, model: keras.Model, directory: str, callbacks: Any) -> None:
        self._model, self._backup, self._callbacks = model, Backup(directory), callbacks
        self._keras_backup = KerasBackup.among(callbacks)
        if self._keras_backup:
            self._keras_backup.recover()

    def begin(self, owner: keras.callbacks.Callback, epoch: int) -> RunRecord | None:
        """The saved record of the run that the model's weights come from, if there is one."""
        if self._keras_backup and not self._keras_backup.install(self._callbacks, after=owner):
            self._keras_backup = None
        if epoch == 0 or not self._model.built:
            return None
        identity = self._keras_backup and self._keras_backup.saved_identity()
        loaded = self._model.get_weights()
        checksum = self._checksum(loaded)
        return self._backup.load(
            epoch, loaded, lambda found: found.identity == identity or checksum in found.checksums
        )

    def adopt(self, record: RunRecord) -> None:
        if self._keras_backup:
            self._keras_backup.identity = record.identity

    def save(self, record: RunRecord, weights: Weights) -> None:
        """Saves the record of an epoch that ended with `weights`."""
        record.checksums.append(self._checksum(weights))
        frozen = {i: weights[i] for i, v in enumerate(self._model.weights) if is_frozen(v)}
        self._backup.save(record, frozen)

    def finish(self) -> None:
        """Removes the backups. Keras's goes first, as alone it would resume without our record."""
        if self._keras_backup:
            self._keras_backup.on_train_end()
        self._backup.clear()

    def _checksum(self, weights: Weights) -> int:
        return _checksum(w for v, w in zip(self._model.weights, weights) if not is_frozen(v))


class Backup:
    """One file per finished epoch, of which the last two are kept.

    Two, because a crash can fall between this write and that of `BackupAndRestore`. Frozen weights
    that have never changed are left out: a resumed model has them already.
    """

    def __init__(self, directory: str) -> None:
        self.directory = _resolved(directory)
        # The frozen arrays that every save has had, by their place, each with its checksum.
        self._unchanged: dict[int, tuple[np.ndarray, int]] | None = None
        _remove_partials(self.directory, _PREFIX)

    def save(self, record: RunRecord, frozen: dict[int, np.ndarray]) -> None:
        if self._unchanged is None:
            self._unchanged = {i: (array, _checksum([array])) for i, array in frozen.items()}
        self._unchanged = {i: old for i, old in self._unchanged.items() if frozen.get(i) is old[0]}
        in_model = {id(a): {"weight": i, "checksum": c} for i, (a, c) in self._unchanged.items()}
        # By `id`, because the contests often share their weights.
        arrays: dict[str, Any] = {}

        def encode(value: Any) -> Any:
            if not isinstance(value, np.ndarray):
                return vars(value)
            if id(value) in in_model:
                return in_model[id(value)]
            arrays[str(id(value))] = _storable(value)
            return {"array": str(id(value))}

        state, done = json.dumps(record, default=encode), record.epochs[-1] + 1
        with (
            _replacing(self.directory / f"{_PREFIX}{done}.npz") as partial,
            partial.open("wb") as file,
        ):
            np.savez(file, state=state, **arrays)
        # Files from beyond this epoch belong to an abandoned run.
        for epochs, path in self._files().items():
            if epochs not in (done - 1, done):
                path.unlink(missing_ok=True)

    def load(
        self, epochs_done: int, loaded: Weights, belongs: Callable[[RunRecord], bool]
    ) -> RunRecord | None:
        """The newest whole record that has at most this many epochs done, and `belongs`."""
        for epochs, path in sorted(self._files().items(), reverse=True):
            try:
                record = _read(path, loaded) if epochs <= epochs_done else None
            except _DAMAGE:
                continue
            if record is not None and belongs(record):
                return record
        return None

    def clear(self) -> None:
        for path in self._files().values():
            path.unlink(missing_ok=True)

    def _files(self) -> dict[int, pathlib.Path]:
        pattern = re.compile(rf"{_PREFIX}(\d+)\.npz")
        matches = ((pattern.fullmatch(p.name), p) for p in self.directory.glob(f"{_PREFIX}*"))
        return {int(match[1]): path for match, path in matches if match}


def _checksum(arrays: Iterable[np.ndarray]) -> int:
    total = 0
    for array in arrays:
        total = zlib.crc32(np.ascontiguousarray(array).reshape(-1).view("uint8").data, total)
    return total


def _read(path: pathlib.Path, loaded: Weights) -> RunRecord:
    """A saved record, whose unchanged frozen weights are those that the model has `loaded`."""
    with path.open("rb") as handle, np.load(handle) as file:
        arrays = dict(file)

    def decode(entry: dict[str, Any]) -> Any:
        if [*entry] == ["weight", "checksum"]:
            if _checksum([loaded[entry["weight"]]]) != entry["checksum"]:
                raise ValueError("The model has other frozen weights than those of this run.")
            return loaded[entry["weight"]]
        return arrays[entry["array"]] if [*entry] == ["array"] else entry

    state = json.loads(str(arrays["state"]), object_hook=decode)
    for name in ("by_logs", "by_score"):
        best = Candidate(**state[name].pop("best"))
        state[name] = Contest(best, **state[name])
    state["keras_best"] = state["keras_best"] and Candidate(**state["keras_best"])
    state["average"] = RunningAverage(**state["average"])
    return RunRecord(**state)


def _storable(array: np.ndarray) -> np.ndarray:
    return array.astype("float32") if array.dtype.name == "bfloat16" else array


class KerasBackup(keras.callbacks.Callback):
    """Stands in for a `BackupAndRestore` during one `fit`, right after our callback.

    In that place it is never an epoch ahead of our record. It replaces the weights, the epoch's
    number and the run's identity together: they are written to a new folder, and one rename marks
    that folder as whole. A resumed run knows its own record by the identity.
    """

    def __init__(self, backup: keras.callbacks.BackupAndRestore) -> None:
        super().__init__()
        self._backup, self._folder = backup, pathlib.Path(backup.backup_dir)
        self.identity = ""

    @classmethod
    def among(cls, callbacks: Any) -> KerasBackup | None:
        """A stand-in for the local `BackupAndRestore` in a `CallbackList`, if there is one."""
        listed = cls._without_stand_ins(callbacks)
        backups = (c for c in listed if isinstance(c, keras.callbacks.BackupAndRestore))
        return next((cls(c) for c in backups if "://" not in str(c.backup_dir)), None)

    @classmethod
    def _without_stand_ins(cls, callbacks: Any) -> list[Any]:
        # A `CallbackList` of the user's own may still hold the stand-in of an earlier `fit`.
        return [c._backup if isinstance(c, cls) else c for c in listed_callbacks(callbacks)]

    def recover(self) -> None:
        """Completes or discards a write that was cut short."""
        _remove_partials(self._folder, _READY_FOLDER)
        if (self._folder / _READY_FOLDER).exists():
            self._move_into_place()
            # If it is listed before us, it has loaded a mix of old and new files.
            self._backup.on_train_begin()

    def install(self, callbacks: Any, after: keras.callbacks.Callback) -> bool:
        """Takes the backup's place in a `CallbackList`, whose `on_train_begin` must be over."""
        others = [c for c in self._without_stand_ins(callbacks) if c is not self._backup]
        if after not in others:
            return False
        place = others.index(after) + 1
        relist_callbacks(callbacks, [*others[:place], self, *others[place:]])
        return True

    def saved_identity(self) -> str | None:
        path = self._folder / _IDENTITY_FILE
        return path.read_text() if path.exists() else None

    def on_train_begin(self, logs: Any = None) -> None:
        self._backup.on_train_begin(logs)

    def on_train_batch_end(self, batch: int, logs: Any = None) -> None:
        self._backup.on_train_batch_end(batch, logs)

    def on_epoch_end(self, epoch: int, logs: Any = None) -> None:
        ready = self._folder / _READY_FOLDER
        with _partial_folder(ready) as partial:
            folder = partial / "files"
            folder.mkdir()
            self._write(folder, epoch, logs)
            (folder / _IDENTITY_FILE).write_text(self.identity)
            for path in folder.iterdir():
                _flush(path)
            folder.rename(ready)
        self._move_into_place()

    def on_train_end(self, logs: Any = None) -> None:
        self._backup.on_train_end(logs)

    def _write(self, folder: pathlib.Path, epoch: int, logs: Any) -> None:
        """Has Keras write the epoch's files to `folder`."""
        backup = self._backup
        if backup.save_freq != "epoch":
            backup.on_epoch_end(epoch, logs)
            return
        if backup.double_checkpoint:
            # Keras makes its spares from the files that it finds.
            for path in (*self._folder.glob("*.h5"), *self._folder.glob("*.json")):
                shutil.copy(path, folder)
        writer = keras.callbacks.BackupAndRestore(
            folder, double_checkpoint=backup.double_checkpoint
        )
        writer.set_model(backup.model)
        writer.on_epoch_end(epoch, logs)

    def _move_into_place(self) -> None:
        ready = self._folder / _READY_FOLDER
        for path in sorted(ready.iterdir()):
            os.replace(path, self._folder / path.name)
        ready.rmdir()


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
