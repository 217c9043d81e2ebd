"""Makes the curves of a log's last run, with one row for each validation."""

import dataclasses
from collections.abc import Sequence

import numpy as np

from kerasreg.diagnosis.curves import Curves, may_be_cross_entropy, read_curves
from kerasreg.diagnosis.frameworks import translate
from kerasreg.diagnosis.log_columns import (
    Column,
    Numbers,
    Table,
    choose_columns,
    mask_blanks,
    read_numbers,
    several_runs,
    split_phases,
    words,
)
from kerasreg.diagnosis.rules import MIN_EPOCHS
from kerasreg.diagnosis.timeline import (
    Frequency,
    Timeline,
    in_time,
    is_due,
    last_run,
    logged_rows,
    read_timeline,
    validated_rows,
)

_ESSENTIAL = ("loss", "val_loss", "epoch", "step")
_LARGEST_COUNT = 1e15


def read_log(
    table: Table,
    epochs: Sequence[int] | None = None,
    validation_freq: Frequency = None,
    with_penalties: bool = False,
) -> tuple[Curves, list[str]]:
    """The curves, and notes on how they were read. `epochs` are a `History`'s own numbers."""
    table = translate(table._replace(columns=split_phases(table.columns)))
    columns, choices = choose_columns(table.columns)
    notes = [*table.notes, *choices]
    numbers = _read_columns(columns)
    if table.nan_may_be_blank:
        numbers, doubts = mask_blanks(numbers, table.columns)
        notes += doubts
    if epochs:
        numbers["epoch"] = np.ma.masked_array(epochs, False, dtype=float)
    first_epoch = 0 if epochs else table.first_epoch
    numbers = _of_one_length(numbers, validation_freq, first_epoch)
    _mark_dead_steps(numbers)
    numbers = _without_empty_columns(numbers)
    if table.has_empty_rows or "epoch" in columns:
        numbers = _without_empty_rows(numbers)
    numbers = _with_batches_averaged(numbers)
    if first_epoch != 0:
        numbers = _without_empty_columns(_without_first_evaluation(numbers, first_epoch))
    timeline = read_timeline(numbers, first_epoch)
    _mask_later_evaluations(numbers, timeline)
    if validation_freq is not None and "val_loss" in numbers:
        is_skipped = ~is_due(timeline.epochs, validation_freq) & np.isnan(numbers["val_loss"].data)
        numbers["val_loss"][is_skipped] = np.ma.masked
        numbers = _without_empty_columns(numbers)
    start, runs = last_run(numbers, timeline)
    if runs > 1:
        notes.append(several_runs(runs))
        numbers = _without_empty_columns({key: column[start:] for key, column in numbers.items()})
        timeline = read_timeline(numbers, first_epoch)
    curves = dataclasses.replace(
        _summarise(numbers, timeline, with_penalties),
        from_keras=table.from_keras and "step" not in numbers,
        may_be_nats=may_be_cross_entropy("_".join(words(name)) for name, _ in table.columns),
    )
    return curves, [*notes, *_cautions(numbers, timeline, table.from_keras)]


def _read_columns(columns: dict[str, Column]) -> Numbers:
    numbers = {}
    for key, column in columns.items():
        try:
            numbers[key] = read_numbers(column, is_count=key == "step")
        except ValueError:
            # The losses can be judged without a rate or an accuracy that is not a number.
            if key in _ESSENTIAL:
                raise
    for key in ("epoch", "step"):
        counts = numbers[key].compressed() if key in numbers else np.empty(0)
        if (np.abs(counts) > _LARGEST_COUNT).any():
            raise ValueError(f"{columns[key].name!r} holds numbers too large to count {key}s.")
    return numbers


def _of_one_length(
    numbers: Numbers, validation_freq: Frequency, first_epoch: int | None
) -> Numbers:
    """Spreads a history's validation lists over its epochs. Other odd lengths are left out."""
    count = len(numbers.get("val_loss", []))
    length = len(numbers.get("loss", [])) or count
    if count > length:
        raise ValueError(
            f"The history has {count} validation losses for {length} training losses, "
            "so it is not clear which belong together. Give the two lists one length."
        )
    whole = {key: column for key, column in numbers.items() if len(column) == length}
    if 0 < count < length:
        epochs = read_timeline(whole, first_epoch).epochs
        rows = validated_rows(epochs, count, validation_freq)
        for key, column in numbers.items():
            if len(column) == count and key not in ("epoch", "step", "index"):
                whole[key] = np.ma.masked_array(np.full(length, np.nan), True)
                whole[key][rows] = column
    return whole


def _without_empty_columns(numbers: Numbers) -> Numbers:
    numbers = {key: column for key, column in numbers.items() if column.count()}
    if "loss" not in numbers and "val_loss" not in numbers:
        raise ValueError("The log names a loss, but holds no value of it.")
    return numbers


def _without_empty_rows(numbers: Numbers) -> Numbers:
    masks = [np.ma.getmaskarray(column) for key, column in numbers.items() if key != "index"]
    rows = ~np.all(masks, axis=0)
    return {key: column[rows] for key, column in numbers.items()}


def _mark_dead_steps(numbers: Numbers) -> None:
    """Hugging Face logs a loss that is not finite as 0. The gradient's norm gives it away."""
    norm = numbers.pop("grad_norm", None)
    if norm is not None and "loss" in numbers:
        numbers["loss"][(numbers["loss"].filled(1) == 0) & ~np.isfinite(norm.data)] = np.nan


def _with_batches_averaged(numbers: Numbers) -> Numbers:
    """Makes one validation of each stretch of rows that hold its single batches.

    Lightning logs these with no epoch, and with a count of validation batches as the step.
    """
    rows, trained = logged_rows(numbers, "val_loss"), logged_rows(numbers, "loss")
    if "epoch" not in numbers or "step" not in numbers or len(rows) < 2 or not len(trained):
        return numbers
    epochs, steps = numbers["epoch"].filled(-1)[rows], numbers["step"].filled(-1)[rows]
    goes_on = (np.diff(rows) == 1) & (np.diff(epochs) == 0) & np.isin(np.diff(steps), (0, 1))
    is_undated = (epochs == -1).all() and np.median(np.diff(steps)) == 1
    if np.isin(rows, trained).any() or not (is_undated or goes_on.mean() >= 0.5):
        return numbers
    starts = np.flatnonzero(np.append(True, ~goes_on))
    sizes, firsts = np.diff(starts, append=len(rows)), rows[starts]
    for key in (key for key in numbers if key.startswith("val_")):
        batches = numbers[key][rows]
        if not np.ma.is_masked(batches):
            numbers[key][firsts] = np.add.reduceat(batches.data, starts) / sizes
    # A validation takes its time from the training before it. Where only each epoch's mean is
    # logged, that row comes after the validation.
    nearest = np.searchsorted(trained, firsts) - int(trained[0] < rows[0])
    for key in ("epoch", "step") if is_undated else ("step",):
        numbers[key][firsts] = numbers[key][trained[np.minimum(nearest, len(trained) - 1)]]
    keep = np.ones(len(numbers["step"]), dtype=bool)
    keep[rows] = False
    keep[firsts[nearest < len(trained)]] = True
    return {key: column[keep] for key, column in numbers.items()}


def _without_first_evaluation(numbers: Numbers, first_epoch: int | None) -> Numbers:
    """Drops a validation made before any training, as by Hugging Face's `eval_on_start`."""
    rows, trained = logged_rows(numbers, "val_loss"), logged_rows(numbers, "loss")
    counters = [numbers[key].filled(0) for key in ("epoch", "step") if key in numbers]
    if len(rows) < 2 or not counters or trained.min(initial=rows[1]) <= rows[0]:
        return numbers
    is_at_start = np.all([counter == 0 for counter in counters], axis=0)
    if "step" in numbers:
        is_untrained = first_epoch == 1 or counters[-1][rows[1]] > 1
    else:
        is_untrained = (
            first_epoch == 1 or np.isin(counters[0][rows[1:]], counters[0][trained]).all()
        )
    if not is_at_start[rows[0]] or not is_untrained:
        return numbers
    if "step" not in numbers and is_at_start[trained].any():
        return numbers
    return {key: column[rows[0] + 1 :] for key, column in numbers.items()}


def _mask_later_evaluations(numbers: Numbers, timeline: Timeline) -> None:
    """Drops a Lightning `validate` made after `fit`: it may be of other weights or data."""
    rows = logged_rows(numbers, "val_loss")
    if timeline.steps is None or len(rows) < 3:
        return
    advances = np.diff(timeline.steps[rows])
    if np.median(advances) > 1:
        last_trained = max(rows[1:][advances > 1][-1], logged_rows(numbers, "loss").max(initial=0))
        numbers["val_loss"][last_trained + 1 :] = np.ma.masked


def _cautions(numbers: Numbers, timeline: Timeline, from_keras: bool) -> list[str]:
    if timeline.steps is not None:
        return []
    rows = logged_rows(numbers, "val_loss")
    notes = []
    if len(rows) >= 2 * len(np.unique(timeline.moments[rows])) > 2:
        notes.append(
            "Each epoch has several validation losses, and the last one counts. "
            "If they are of different models, give each its own log."
        )
    trained = logged_rows(numbers, "loss")
    unlogged = len(timeline.epochs) - 1 - max(rows.max(initial=0), trained.max(initial=0))
    if unlogged > 0 and from_keras:
        notes.append(
            f"The log goes on without losses after epoch {timeline.epochs[-1 - unlogged] + 1}. "
            "pandas saves NaN as a blank, so the run may have diverged there."
        )
    return notes


def _summarise(numbers: Numbers, timeline: Timeline, with_penalties: bool) -> Curves:
    """The curves. Training values are averaged over each epoch, or between validations."""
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
    """Column `key` at each validation: the mean of a training value, and the last of any other."""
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
