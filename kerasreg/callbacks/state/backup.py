"""Keeps a run's state on disk, so that it survives a crash."""

import dataclasses
import json
import os
import pathlib
import tempfile

import numpy as np

from kerasreg.callbacks.state.averaging import RunningAverage, Weights
from kerasreg.callbacks.state.run import Candidate, Run
from kerasreg.callbacks.state.stopping import Progress

_PREFIX = "kerasreg-early-stopping-"


class Backup:
    """One file per finished epoch, of which the last two are kept.

    Two, because a crash can fall between this write and that of `BackupAndRestore`.
    """

    def __init__(self, directory: str) -> None:
        self.directory = pathlib.Path(directory)

    def save(self, run: Run) -> None:
        done = run.epochs[-1] + 1
        state = {
            **vars(run),
            "progress": dataclasses.asdict(run.progress),
            "best": run.best and {**vars(run.best), "weights": len(run.best.weights)},
            "average": {**vars(run.average), "weights": len(run.average.weights)},
        }
        arrays = [*(run.best.weights if run.best else []), *run.average.weights]
        self.directory.mkdir(parents=True, exist_ok=True)
        handle, partial = tempfile.mkstemp(dir=self.directory, prefix=_PREFIX, suffix=".partial")
        try:
            with os.fdopen(handle, "wb") as file:
                np.savez(file, *map(_storable, arrays), state=json.dumps(state))
                file.flush()
                os.fsync(file.fileno())
            os.replace(partial, self.directory / f"{_PREFIX}{done}.npz")
        finally:
            pathlib.Path(partial).unlink(missing_ok=True)
        # Files from beyond this epoch belong to an abandoned run.
        for epochs, path in self._files().items():
            if epochs not in (done - 1, done):
                path.unlink(missing_ok=True)

    def load(self, epochs_done: int) -> Run | None:
        """The newest state with at most this many epochs done."""
        files = self._files()
        newest = max((epochs for epochs in files if epochs <= epochs_done), default=None)
        if newest is None:
            return None
        with np.load(files[newest]) as file:
            state = json.loads(str(file["state"]))
            arrays = iter([file[f"arr_{i}"] for i in range(len(file.files) - 1)])

        def take(part: dict[str, int]) -> Weights:
            return [next(arrays) for _ in range(part.pop("weights"))]

        best, average = state["best"], state["average"]
        state["best"] = best and Candidate(take(best), **best)
        state["average"] = RunningAverage(take(average), **average)
        state["progress"] = Progress(**state["progress"])
        return Run(**state)

    def clear(self) -> None:
        for path in self._files().values():
            path.unlink(missing_ok=True)

    def _files(self) -> dict[int, pathlib.Path]:
        paths = self.directory.glob(f"{_PREFIX}*.npz")
        return {int(path.stem.removeprefix(_PREFIX)): path for path in paths}


def _storable(array: np.ndarray) -> np.ndarray:
    return array.astype("float32") if array.dtype.name == "bfloat16" else array
