"""Reads a run's scalars from TensorBoard's event files."""

import bisect
import collections
import itertools
import pathlib
import statistics
from collections.abc import Iterator
from typing import Any, NamedTuple

from kerasreg._core import checks
from kerasreg.diagnosis.log_columns import Table, from_rows, is_loss, several_runs, side_of

_DEEPEST_FOLDER = 4


class Scalar(NamedTuple):
    time: float
    step: int
    tag: str
    value: float


def read_events(path: pathlib.Path) -> Table:
    """The table in an event file, or in the latest run below a folder."""
    files = [path] if path.is_file() else _find_files(path)
    if not files:
        raise IsADirectoryError(
            f"{path} is a folder with no TensorBoard event files. Name the log in it, such as "
            "results.csv, metrics.csv or trainer_state.json."
        )
    runs = _group_runs(files)
    own = path.parent if path.is_file() else path
    if side_of(own.name):
        # One half of a run brings the other with it.
        whole = _group_runs(sorted(own.parent.glob("*/*tfevents*"))).get(own.parent, [])
        runs = {own.parent: whole} if files[0] in whole else runs
    for folder in sorted(runs, key=lambda folder: max(map(_started, runs[folder])), reverse=True):
        scalars = _read_run(runs[folder])
        if any(is_loss(scalar.tag) for scalar in scalars):
            notes = [several_runs(len(runs), f"last, {str(folder)!r},")] if len(runs) > 1 else []
            return _as_table(scalars)._replace(nan_may_be_blank=False, notes=tuple(notes))
    raise ValueError(f"TensorBoard finds no scalar with 'loss' in its name in {path}.")


def _find_files(folder: pathlib.Path) -> list[pathlib.Path]:
    patterns = ("*/" * depth + "*tfevents*" for depth in range(_DEEPEST_FOLDER + 1))
    return sorted(file for pattern in patterns for file in folder.glob(pattern) if file.is_file())


def _group_runs(files: list[pathlib.Path]) -> dict[pathlib.Path, list[pathlib.Path]]:
    """The files of each run. Folders such as `train` and `validation` are halves of one run."""
    sides = collections.defaultdict(set)
    for file in files:
        sides[file.parent.parent].add(side_of(file.parent.name))
    runs = collections.defaultdict(list)
    for file in files:
        is_half = side_of(file.parent.name) and len(sides[file.parent.parent] - {None}) > 1
        runs[file.parent.parent if is_half else file.parent].append(file)
    return runs


def _events(file: pathlib.Path) -> Iterator[Any]:
    module = "tensorboard.backend.event_processing.event_file_loader"
    return checks.import_extra(module, "tensorboard").EventFileLoader(str(file)).Load()


def _started(file: pathlib.Path) -> float:
    """When a file was begun. Its date on disk does not survive a copy."""
    return next((event.wall_time for event in _events(file)), 0.0)


def _read_run(files: list[pathlib.Path]) -> list[Scalar]:
    """A run's scalars in order of time, with the set's name from the folder where tags lack it."""
    make_array = checks.import_extra("tensorboard.util.tensor_util", "tensorboard").make_ndarray
    scalars = []
    for file in files:
        own = [
            Scalar(event.wall_time, event.step, value.tag, float(array))
            for event in _events(file)
            for value in event.summary.value
            if value.HasField("tensor") and not value.tensor.tensor_shape.dim
            # Keras repeats its validation values against the optimizer's steps.
            if not value.tag.endswith("_vs_iterations")
            if (array := make_array(value.tensor)).dtype.kind in "fiu"
        ]
        side = side_of(file.parent.name)
        if side and not any(map(side_of, {scalar.tag for scalar in own})):
            own = [scalar._replace(tag=f"{side}/{scalar.tag}") for scalar in own]
        scalars += own
    return sorted(scalars, key=lambda scalar: scalar.time)


def _as_table(scalars: list[Scalar]) -> Table:
    tags = {scalar.tag for scalar in scalars}
    if tags & {"train/epoch_loss", "val/epoch_loss"} and "train/epoch" not in tags:
        # Keras counts epochs from zero. Its `batch_` scalars are on another clock.
        per_epoch = [scalar for scalar in scalars if "/epoch_" in scalar.tag]
        return from_rows(_rows(per_epoch, "epoch"))._replace(first_epoch=0)
    if "train/epoch" in tags:
        # Hugging Face's names, as its `trainer_state.json` has them.
        scalars = [
            scalar._replace(tag=scalar.tag.removeprefix("train/").replace("eval/", "eval_"))
            for scalar in scalars
        ]
    elif "epoch" not in tags and (validations := _validations_by_epoch(scalars)):
        return from_rows(_rows(_in_epochs(scalars, validations), "epoch"))._replace(
            from_keras=False
        )
    return from_rows(_rows(scalars, "step"))


def _validations_by_epoch(scalars: list[Scalar]) -> list[Scalar]:
    """The values of a validation loss whose steps go up by one, and so are epochs."""
    tags = dict.fromkeys(scalar.tag for scalar in scalars)
    tag = next((tag for tag in tags if is_loss(tag) and side_of(tag) in ("val", "test")), None)
    own = [scalar for scalar in scalars if scalar.tag == tag]
    advances = [later.step - earlier.step for earlier, later in itertools.pairwise(own)]
    return own if advances and statistics.median(advances) == 1 else []


def _in_epochs(scalars: list[Scalar], validations: list[Scalar]) -> list[Scalar]:
    """Gives a scalar that counts batches the epoch of the next validation."""
    last_epoch = max(validation.step for validation in validations)
    by_batch = {scalar.tag for scalar in scalars if scalar.step > 2 * last_epoch + 1}
    times = [validation.time for validation in validations]
    epochs = [*(validation.step for validation in validations), validations[-1].step + 1]
    return [
        scalar._replace(step=epochs[bisect.bisect_left(times, scalar.time)])
        if scalar.tag in by_batch
        else scalar
        for scalar in scalars
    ]


def _rows(scalars: list[Scalar], counter: str) -> list[dict[str, float]]:
    """A row for the scalars that were written together."""
    rows: list[dict[str, float]] = []
    for scalar in scalars:
        if not rows or rows[-1][counter] != scalar.step or scalar.tag in rows[-1]:
            rows.append({counter: scalar.step})
        rows[-1].setdefault(scalar.tag, scalar.value)
    return rows
