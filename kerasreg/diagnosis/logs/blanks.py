"""Tells blanks from NaN where pandas has made them alike.

A NaN with numbers after it is skipped either way. What matters is whether a loss that ends in NaN
broke down, or was just not due to be logged again.
"""

from collections.abc import Sequence

import numpy as np

from kerasreg.diagnosis.curves import score_key
from kerasreg.diagnosis.logs.cells import Column, is_filled
from kerasreg.diagnosis.logs.names import side_of

Numbers = dict[str, np.ma.MaskedArray]
_COUNTERS = ("epoch", "step", "index")
_UNTOLD = (
    "'val_loss' holds no number, and a data frame cannot tell a blank from NaN. If the run had "
    "validation data, it diverged. The log's file tells which."
)


def mask_blanks(numbers: Numbers, table: Sequence[Column]) -> tuple[Numbers, list[str]]:
    """Masks every NaN but those at which a loss was due. `table` has all the log's columns."""
    masked = {key: np.ma.masked_where(np.isnan(c.data), c) for key, c in numbers.items()}
    notes = []
    for key in ("loss", "val_loss"):
        if key not in numbers:
            continue
        is_nan = np.isnan(numbers[key].data) & ~numbers[key].mask
        if not is_nan.any():
            continue
        due = _due_rows(key, masked, table)
        if due is None:
            notes.append(_UNTOLD)
        else:
            masked[key][due & is_nan] = np.nan
    return masked, notes


def _due_rows(key: str, masked: Numbers, table: Sequence[Column]) -> np.ndarray | None:
    logged = ~np.ma.getmaskarray(masked[key])
    length = len(logged)
    score = score_key(masked)
    if score is not None and key == "loss":
        score = score.removeprefix("val_")
    if score in masked and len(masked[score]) == length:
        # Accuracy stays a number when the loss does not, so it shows which rows were logged.
        scored = ~np.ma.getmaskarray(masked[score])
        if scored[logged].all() and (logged.any() or key == "val_loss"):
            return scored
    columns = [column for column in table if len(column.cells) == length]
    filled = np.array([is_filled(column.cells) for column in columns])
    if not logged.any():
        siblings = filled[[side_of(column.name) == "val" for column in columns]]
        if key == "val_loss" and siblings.any():
            return np.logical_or.reduce(siblings)
        if key == "val_loss" and _may_lack_validation(table):
            return None
        return np.ones(length, dtype=bool)
    last = np.flatnonzero(logged)[-1]
    # Rows of another kind, such as a test's, hold something that the loss's own rows do not.
    alike = ~(filled & ~filled[:, [last]]).any(axis=0)
    for counter in (masked[name] for name in _COUNTERS if name in masked):
        if len(counter) == length:
            alike &= ~np.ma.getmaskarray(counter)  # An empty row has no number of its own.
    rows = np.flatnonzero(alike | logged)
    period = np.diff(np.flatnonzero(logged[rows]), prepend=-1).max()
    due = np.zeros(length, dtype=bool)
    due[rows[rows >= last][period::period]] = True
    return due


def _may_lack_validation(table: Sequence[Column]) -> bool:
    """Without validation, `CSVLogger` still writes a blank `val_` column for every other."""
    names = {column.name for column in table} - {"index"}
    logged = {name for name in names if not name.startswith("val_")} - {"epoch"}
    is_frame = any(column.name == "index" for column in table)
    return is_frame and names == {"epoch", *logged, *(f"val_{name}" for name in logged)}
