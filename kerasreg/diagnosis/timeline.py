"""Puts a log's rows in time: its epochs and steps, its last run, and when it was validated."""

import dataclasses
from collections.abc import Sequence

import numpy as np

from kerasreg._core import checks
from kerasreg.diagnosis.log_columns import Numbers

# `validation_freq`, as `fit` takes it.
Frequency = int | Sequence[int] | None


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


def read_timeline(numbers: Numbers, first_epoch: int | None) -> Timeline:
    """`first_epoch` is the number that the log gives a run's first epoch, if that is known."""
    length = len(next(iter(numbers.values())))
    counted, steps = _filled(numbers.get("epoch")), _filled(numbers.get("step"))
    if counted is None:
        moments = np.arange(length) if steps is None else steps
        return Timeline(np.arange(length), steps, moments, np.full(length, steps is None))
    # Keras and Lightning number epochs from 0. Hugging Face counts how many are done, in fractions.
    if first_epoch is None:
        first_epoch = int(counted.min() == 1 or (counted % 1).any())
    epochs = np.maximum(np.ceil(counted) - 1, 0) if first_epoch == 1 else counted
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
    """Whether the rows are merely out of order. A resume goes back too, but repeats a moment."""
    return bool((np.diff(moments) < 0).any()) and len(np.unique(moments)) == len(moments)


def _filled(counter: np.ma.MaskedArray | None) -> np.ndarray | None:
    """A counter with each blank taken from the row above. Lightning leaves some epochs blank."""
    if counter is None:
        return None
    known = np.isfinite(counter.filled(np.nan))
    if not known.any():
        return None
    return counter.data[known][np.maximum(np.cumsum(known) - 1, 0)]


def check_frequency(value: object) -> Frequency:
    if isinstance(value, list | tuple | set | range | np.ndarray):
        return [checks.integer("validation_freq", epoch) for epoch in value]
    return checks.optional_integer("validation_freq", value)


def is_due(epochs: np.ndarray, frequency: int | Sequence[int]) -> np.ndarray:
    if isinstance(frequency, int):
        return (epochs + 1) % frequency == 0
    return np.isin(epochs + 1, frequency)


def validated_rows(epochs: np.ndarray, count: int, validation_freq: Frequency) -> np.ndarray:
    """Which of the zero-based `epochs` the `count` validations belong to."""
    frequency = _guess_period(epochs, count) if validation_freq is None else validation_freq
    rows = None if frequency is None else np.flatnonzero(is_due(epochs, frequency))
    if rows is None or len(rows) != count:
        expected = f"the period or list that gives {count} validations in {len(epochs)} epochs"
        raise checks.invalid("validation_freq", expected, validation_freq)
    return rows


def _guess_period(epochs: np.ndarray, count: int) -> int | None:
    before, last = epochs[0], epochs[-1] + 1
    periods = np.arange(2, len(epochs) + 1)
    fitting = periods[last // periods - before // periods == count]
    # Where several periods fit, only one that validates the last epoch is a safe guess.
    if len(fitting) > 1:
        fitting = fitting[last % fitting == 0]
    return int(fitting[0]) if len(fitting) == 1 else None
