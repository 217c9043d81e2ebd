"""Sums up a run as one row for each validation."""

import dataclasses

import numpy as np

from kerasreg.diagnosis.curves import Curves, read_curves
from kerasreg.diagnosis.logs.blanks import Numbers
from kerasreg.diagnosis.logs.timeline import Timeline, in_time, logged_rows
from kerasreg.diagnosis.rules.judge import MIN_EPOCHS


def summarise(numbers: Numbers, timeline: Timeline, with_penalties: bool) -> Curves:
    """Training values become their mean over the epoch, or over the steps since a validation."""
    points = _points(numbers, timeline)
    is_validated = "val_loss" in numbers
    sound = points[np.isfinite(numbers["val_loss" if is_validated else "loss"].data[points])]
    by_step = _counts_steps(sound if len(sound) else points, timeline, is_validated)
    clock = timeline.moments if by_step else timeline.epochs
    points = in_time(points, clock)
    columns = {
        key: _at_points(key, numbers, timeline, clock, points, by_step)
        for key in numbers
        if key not in ("epoch", "step", "index")
    }
    train = columns.pop("loss", None)
    train_logged = None
    if train is not None and (train.count() > 1 or train.count() == len(train)):
        # Training loss may be logged less often than validation runs.
        train_logged = ~np.ma.getmaskarray(train)
        known = np.flatnonzero(train_logged)
        between = np.interp(np.arange(len(train)), known, train.data[known])
        columns["loss"] = np.ma.masked_array(np.where(train_logged, train.data, between))
    filled = {key: values.filled(np.nan) for key, values in columns.items()}
    epochs = timeline.epochs[points] if "epoch" in numbers or not by_step else range(len(points))
    curves = read_curves(filled, list(epochs), with_penalties=with_penalties)
    steps = timeline.steps if by_step else None
    first_train = None if by_step else _first_train(numbers, timeline)
    return dataclasses.replace(
        curves,
        steps=None if steps is None else steps[points].astype(int),
        train_logged=train_logged,
        first_train=curves.first_train if first_train is None else first_train,
        from_keras="step" not in numbers,
    )


def _first_train(numbers: Numbers, timeline: Timeline) -> float | None:
    rows = logged_rows(numbers, "loss")
    if not len(rows) or "penalty" in numbers:
        return None
    epochs = timeline.epochs[rows]
    first = float(numbers["loss"].data[rows[epochs == epochs.min()]].mean())
    return first if np.isfinite(first) else None


def _points(numbers: Numbers, timeline: Timeline) -> np.ndarray:
    """The rows of the validations, and that of a breakdown after the last of them."""
    trained = in_time(logged_rows(numbers, "loss"), timeline.moments)
    if "val_loss" not in numbers:
        return trained
    points = in_time(logged_rows(numbers, "val_loss"), timeline.moments)
    if len(trained) and not np.isfinite(numbers["loss"].data[trained[-1]]):
        finite = np.flatnonzero(np.isfinite(numbers["loss"].data[trained]))
        broken = trained[finite.max(initial=-1) + 1]
        if timeline.moments[broken] > timeline.moments[points[-1]]:
            return np.append(points, broken)
    return points


def _counts_steps(points: np.ndarray, timeline: Timeline, is_validated: bool) -> bool:
    """Whether epochs are too coarse to tell the points apart."""
    if timeline.steps is None or not (np.diff(timeline.steps[points]) > 0).all():
        return False
    epochs = len(np.unique(timeline.epochs[points]))
    if not is_validated and MIN_EPOCHS <= epochs < len(points):
        return False
    return epochs < len(points) or not timeline.ends_epoch[points].all()


def _at_points(
    key: str,
    numbers: Numbers,
    timeline: Timeline,
    clock: np.ndarray,
    points: np.ndarray,
    by_step: bool,
) -> np.ma.MaskedArray:
    is_mean = not key.startswith("val_") and key != "learning_rate"
    rows = logged_rows(numbers, key)
    # Where nearly every moment repeats, these are an epoch's batches, not a resume.
    has_batches = is_mean and 2 * len(np.flatnonzero(np.diff(timeline.moments[rows]))) < len(rows)
    rows = in_time(rows, timeline.moments, keep_ties=has_batches)
    owners = np.searchsorted(clock[points], clock[rows])
    belongs = owners < len(points)
    if not by_step:
        belongs &= np.isin(clock[rows], clock[points])
    owners, values = owners[belongs], numbers[key].data[rows[belongs]]
    result = np.ma.masked_array(np.full(len(points), np.nan), True)
    is_last = np.diff(owners, append=len(points)) > 0
    result[owners[is_last]] = values[is_last]
    if is_mean:
        # One batch that overflowed does not spoil the mean, unless the run stayed broken.
        finite = np.isfinite(values)
        counts = np.bincount(owners[finite], minlength=len(points))
        totals = np.bincount(owners[finite], values[finite], minlength=len(points))
        sound = np.isfinite(result.data)
        result[sound] = totals[sound] / counts[sound]
    return result
