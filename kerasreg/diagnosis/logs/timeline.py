"""Puts a log's rows in time: finds its last run, and keeps what a resume did not redo."""

import dataclasses

import numpy as np

from kerasreg.diagnosis.logs.blanks import Numbers


@dataclasses.dataclass(frozen=True)
class Timeline:
    """When each row was logged."""

    # Zero-based.
    epochs: np.ndarray
    steps: np.ndarray | None
    # Grows with time within a run, and is equal for rows of one moment.
    moments: np.ndarray
    # Whether a row is at the end of an epoch, as far as the log tells.
    ends_epoch: np.ndarray


def read_timeline(numbers: Numbers, is_zero_based: bool) -> Timeline:
    length = len(next(iter(numbers.values())))
    counted, steps = _filled(numbers.get("epoch")), _filled(numbers.get("step"))
    if counted is None:
        moments = np.arange(length) if steps is None else steps
        return Timeline(np.arange(length), steps, moments, np.full(length, steps is None))
    # Keras and Lightning number epochs from 0. Hugging Face counts how many are done, in fractions.
    if not is_zero_based and (counted.min() == 1 or (counted % 1).any()):
        epochs = np.maximum(np.ceil(counted) - 1, 0)
    else:
        epochs = counted
    moments = counted
    if steps is not None:
        # Steps may start again in each epoch.
        moments = np.unique(counted, return_inverse=True)[1] * (np.ptp(steps) + 1) + steps
    return Timeline(epochs.astype(int), steps, moments, np.abs(counted - counted.round()) < 0.05)


def last_run(numbers: Numbers, timeline: Timeline) -> tuple[int, int]:
    """The row at which the last run starts, and how many runs there are."""
    index = None if "epoch" in numbers or "step" in numbers else _filled(numbers.get("index"))
    start, runs = 0, 1
    for key in ("loss", "val_loss"):
        rows = logged_rows(numbers, key)
        moments = (timeline.moments if index is None else index)[rows]
        if _is_unsorted(moments) or len(rows) < 2:
            continue
        epochs = timeline.epochs[rows]
        is_first = (moments[1:] <= moments[0]) | ((epochs[1:] == 0) & (epochs[:-1] > 0))
        restarts = rows[1:][(np.diff(moments) < 0) & is_first]
        if len(restarts) and (len(restarts) + 1, -restarts[-1]) > (runs, -start):
            start, runs = int(restarts[-1]), len(restarts) + 1
    return start, runs


def in_time(rows: np.ndarray, moments: np.ndarray, keep_ties: bool = False) -> np.ndarray:
    """`rows` in order of time, less those that were run again after a resume."""
    own = moments[rows]
    if _is_unsorted(own):
        return rows[np.argsort(own)]
    earliest_later = np.append(np.minimum.accumulate(own[::-1])[::-1][1:], np.inf)[: len(own)]
    return rows[own <= earliest_later if keep_ties else own < earliest_later]


def logged_rows(numbers: Numbers, key: str) -> np.ndarray:
    if key not in numbers:
        return np.array([], dtype=int)
    return np.flatnonzero(~np.ma.getmaskarray(numbers[key]))


def _is_unsorted(moments: np.ndarray) -> bool:
    """Going back without a repeat is no resume: the rows were sorted by something else."""
    return bool((np.diff(moments) < 0).any()) and len(np.unique(moments)) == len(moments)


def _filled(counter: np.ma.MaskedArray | None) -> np.ndarray | None:
    """A counter with each blank taken from the row above. Lightning leaves some epochs blank."""
    if counter is None:
        return None
    known = np.isfinite(counter.filled(np.nan))
    if not known.any():
        return None
    return counter.data[known][np.maximum(np.cumsum(known) - 1, 0)]
