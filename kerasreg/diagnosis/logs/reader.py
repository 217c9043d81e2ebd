"""Reads a table of any layout as the curves of its last run."""

from collections.abc import Sequence

import numpy as np

from kerasreg.diagnosis.curves import Curves
from kerasreg.diagnosis.logs.blanks import Numbers, mask_blanks
from kerasreg.diagnosis.logs.cells import Column, read_numbers
from kerasreg.diagnosis.logs.names import choose_columns
from kerasreg.diagnosis.logs.skipped_epochs import Frequency, is_due, validated_rows
from kerasreg.diagnosis.logs.tables import Table, split_phases, without_summaries
from kerasreg.diagnosis.logs.timeline import Timeline, last_run, logged_rows, read_timeline
from kerasreg.diagnosis.logs.validations import summarise

_ESSENTIAL = ("loss", "val_loss", "epoch", "step")


def read_log(
    table: Table,
    epochs: Sequence[int] | None = None,
    validation_freq: Frequency = None,
    with_penalties: bool = False,
) -> tuple[Curves, list[str]]:
    """The curves, and notes on how they were read. `epochs` are a `History`'s own numbers."""
    raw = without_summaries(split_phases(table.columns))
    columns, notes = choose_columns(raw)
    numbers = _read_columns(columns)
    if table.nan_may_be_blank:
        numbers, doubts = mask_blanks(numbers, raw)
        notes += doubts
    if epochs:
        numbers["epoch"] = np.ma.masked_array(epochs, False, dtype=float)
    is_zero_based = bool(epochs)
    numbers = _of_one_length(numbers, validation_freq, is_zero_based)
    numbers = _without_empty_columns(numbers)
    if table.has_empty_rows or "epoch" in columns:
        numbers = _without_empty_rows(numbers)
    timeline = read_timeline(numbers, is_zero_based)
    _mask_later_evaluations(numbers, timeline)
    if validation_freq is not None and "val_loss" in numbers:
        is_skipped = ~is_due(timeline.epochs, validation_freq) & np.isnan(numbers["val_loss"].data)
        numbers["val_loss"][is_skipped] = np.ma.masked
        numbers = _without_empty_columns(numbers)
    start, runs = last_run(numbers, timeline)
    if runs > 1:
        notes.append(f"The log holds {runs} runs, one after another. Only the last is judged.")
        numbers = _without_empty_columns({key: column[start:] for key, column in numbers.items()})
        timeline = read_timeline(numbers, is_zero_based)
    return summarise(numbers, timeline, with_penalties), [*notes, *_cautions(numbers, timeline)]


def _read_columns(columns: dict[str, Column]) -> Numbers:
    numbers = {}
    for key, column in columns.items():
        try:
            numbers[key] = read_numbers(column, is_count=key == "step")
        except ValueError:
            # The losses can be judged without a rate or an accuracy that is not a number.
            if key in _ESSENTIAL:
                raise
    return numbers


def _of_one_length(numbers: Numbers, validation_freq: Frequency, is_zero_based: bool) -> Numbers:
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
        epochs = read_timeline(whole, is_zero_based).epochs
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


def _mask_later_evaluations(numbers: Numbers, timeline: Timeline) -> None:
    """Lightning logs a `validate` after `fit` like an epoch, though weights or data may differ."""
    rows = logged_rows(numbers, "val_loss")
    if timeline.steps is None or len(rows) < 3:
        return
    advances = np.diff(timeline.steps[rows])
    if np.median(advances) > 1:
        last_trained = max(rows[1:][advances > 1][-1], logged_rows(numbers, "loss").max(initial=0))
        numbers["val_loss"][last_trained + 1 :] = np.ma.masked


def _cautions(numbers: Numbers, timeline: Timeline) -> list[str]:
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
    if unlogged > 0:
        notes.append(
            f"The log goes on without losses after epoch {timeline.epochs[-1 - unlogged] + 1}. "
            "pandas saves NaN as a blank, so the run may have diverged there."
        )
    return notes
