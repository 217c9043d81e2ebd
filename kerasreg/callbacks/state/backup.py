"""Keeps a run's state on disk, so that it survives a crash."""

import json
import pathlib
import re
import shutil
import zipfile
import zlib
from collections.abc import Callable
from typing import Any

import numpy as np

from kerasreg.callbacks.files import PARTIAL_PREFIX, replacing
from kerasreg.callbacks.state.averaging import RunningAverage, Weights
from kerasreg.callbacks.state.contest import Candidate, Contest
from kerasreg.callbacks.state.run import Run

_PREFIX = "kerasreg-early-stopping-"
_DAMAGE = (OSError, ValueError, KeyError, TypeError, EOFError, zipfile.BadZipFile)


class Backup:
    """One file per finished epoch, of which the last two are kept.

    Two, because a crash can fall between this write and that of `BackupAndRestore`.
    """

    def __init__(self, directory: str) -> None:
        self.directory = pathlib.Path(directory)

    def save(self, run: Run) -> None:
        done = run.epochs[-1] + 1
        # By `id`, because the contests often share their weights.
        arrays: dict[int, np.ndarray] = {}

        def encode(value: Any) -> Any:
            if not isinstance(value, np.ndarray):
                return vars(value)
            arrays[id(value)] = value
            return {"array": str(id(value))}

        state = json.dumps(run, default=encode)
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

    def load(self, epochs_done: int, belongs: Callable[[Run], bool]) -> Run | None:
        """The newest whole state that has at most this many epochs done, and `belongs`."""
        for epochs, path in sorted(self._files().items(), reverse=True):
            try:
                run = _read(path) if epochs <= epochs_done else None
            except _DAMAGE:
                continue
            if run is not None and belongs(run):
                return run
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


def _read(path: pathlib.Path) -> Run:
    with path.open("rb") as handle, np.load(handle) as file:
        arrays = dict(file)
    state = json.loads(
        str(arrays["state"]), object_hook=lambda d: arrays[d["array"]] if [*d] == ["array"] else d
    )
    for name in ("by_logs", "by_score"):
        best = Candidate(**state[name].pop("best"))
        state[name] = Contest(best, **state[name])
    state["average"] = RunningAverage(**state["average"])
    return Run(**state)


def _storable(array: np.ndarray) -> np.ndarray:
    return array.astype("float32") if array.dtype.name == "bfloat16" else array
