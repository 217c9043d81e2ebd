"""Turns dicts, lists and data frames into columns."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from kerasreg._core import checks
from kerasreg.diagnosis.logs.cells import Column, is_filled
from kerasreg.diagnosis.logs.names import is_loss, side_of, words

# Where Hugging Face, Keras and pandas keep the rows, beside other things.
_WRAPPERS = ("log_history", "history", "data")
_PHASE_NAMES = ("phase", "split", "stage", "mode", "set", "subset")


class Table(NamedTuple):
    columns: list[Column]
    # pandas fills blanks with NaN, which then travels on in whatever is made from the frame.
    nan_may_be_blank: bool = True
    # In a history each place is an epoch. Files and frames may have rows that are none.
    has_empty_rows: bool = True


def as_table(source: Any) -> Table:
    if hasattr(source, "columns") and hasattr(source, "items"):
        columns = [Column(str(name), values.to_numpy()) for name, values in source.items()]
        if source.index.dtype.kind in "iuf":
            columns.append(Column(str(source.index.name or "index"), source.index.to_numpy()))
        return Table(columns)
    if isinstance(source, list | tuple) and all(isinstance(row, Mapping) for row in source):
        return _from_rows(source)
    if not all(hasattr(source, method) for method in ("keys", "items", "get")):
        expected = "a path, a History, a dict of lists, a list of dicts or a data frame"
        raise checks.invalid("history", expected, type(source))
    if all(_is_list(source.get(key)) for key in ("columns", "data")):
        return _from_rows([dict(zip(source["columns"], row)) for row in source["data"]])
    if not any(is_loss(name) and _is_list(values) for name, values in source.items()):
        for key in _WRAPPERS:
            if key in source and isinstance(source[key], Mapping | list):
                return as_table(source[key])
    if _is_numbered(source):
        return as_table(_in_order(source))
    return Table(_flatten(source), has_empty_rows=False)


def split_phases(columns: list[Column]) -> list[Column]:
    """Gives each phase its own columns, in a log with rows such as `3, "val", 0.25`."""
    for phase in columns:
        if "_".join(words(phase.name)) in _PHASE_NAMES:
            sides = {cell: side_of(cell) for cell in set(map(str, phase.cells))}
            if len(set(sides.values()) - {None}) > 1:
                row_sides = [sides[str(cell)] for cell in phase.cells]
                return [part for column in columns for part in _by_side(column, row_sides)]
    return columns


def without_summaries(columns: list[Column]) -> list[Column]:
    """Hugging Face ends a run with a summary, whose `train_loss` is the whole run's mean.

    An evaluation after it may be of the best checkpoint, or of test data, and is left out too.
    """
    cells = dict(columns)
    if "train_runtime" not in cells:
        return columns
    summaries = np.flatnonzero(is_filled(cells["train_runtime"]))
    end = int(summaries[-1]) if len(summaries) else None
    trains_on = "loss" in cells and is_filled(cells["loss"][end:]).any()
    has_evaluated = "eval_loss" in cells and is_filled(cells["eval_loss"][:end]).any()
    if trains_on or not has_evaluated:
        end = None
    return [Column(name, values[:end]) for name, values in columns if name != "train_loss"]


def _by_side(column: Column, row_sides: list[str | None]) -> list[Column]:
    is_metric = {"loss", "acc", "accuracy", "auc"} & set(words(column.name))
    if not is_metric or side_of(column.name):
        return [column]
    return [
        Column(
            f"{side}_{column.name}",
            [cell if own == side else None for cell, own in zip(column.cells, row_sides)],
        )
        for side in sorted(filter(None, set(row_sides)))
    ]


def _from_rows(rows: Sequence[Mapping[Any, Any]]) -> Table:
    names = dict.fromkeys(name for row in rows for name in row)
    if not any(map(is_loss, names)):
        return Table([Column(str(name), []) for name in names])
    columns = [Column(str(name), [row.get(name) for row in rows]) for name in names]
    # Rows that leave out what they lack have no need of NaN for it.
    return Table(columns, nan_may_be_blank=all(len(row) == len(names) for row in rows))


def _flatten(source: Any, prefix: str = "") -> list[Column]:
    """The lists in nested dicts. Single values, such as a best epoch, are no curves."""
    columns = []
    for key, value in source.items():
        name = f"{prefix}{key}"
        if _is_numbered(value):
            columns.append(Column(name, _in_order(value)))
        elif isinstance(value, Mapping):
            columns += _flatten(value, f"{name}/")
        elif _is_list(value):
            columns.append(Column(name, value))
        elif name in ("loss", "val_loss") and not _is_list(source.get("val_loss")):
            raise ValueError(f"'{name}' must hold one number per epoch. Received: {value!r}")
    return columns


def _is_list(value: Any) -> bool:
    is_sized = hasattr(value, "__len__") and getattr(value, "ndim", 1) > 0
    return is_sized and not isinstance(value, str | bytes | Mapping)


def _is_numbered(value: Any) -> bool:
    """pandas saves a column as a dict from row numbers to values."""
    return isinstance(value, Mapping) and bool(value) and all(str(key).isdecimal() for key in value)


def _in_order(mapping: Mapping[Any, Any]) -> list[Any]:
    return [mapping[key] for key in sorted(mapping, key=int)]
