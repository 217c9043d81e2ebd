"""The columns of a log: which ones matter, whatever they are called, and the numbers in them.

Numbers are masked arrays. A blank is masked, and a NaN that the run logged is not.
"""

import re
import statistics
import unicodedata
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from kerasreg.diagnosis.curves import PENALTY_FREE, score_key

_SIDES = {
    **dict.fromkeys(("train", "training", "tr"), "train"),
    **dict.fromkeys(("val", "valid", "validation", "eval", "evaluation", "dev"), "val"),
    **dict.fromkeys(("test", "testing"), "test"),
}
_COUNTERS = {
    **dict.fromkeys(("epoch", "epochs"), "epoch"),
    **dict.fromkeys(("step", "steps", "global_step", "iter", "iteration"), "step"),
    **dict.fromkeys(("", "index", "unnamed_0"), "index"),
}
# Words that do not change which metric a name means, each with a rank: the highest is read.
_QUALIFIERS = {"epoch": 1, "avg": -1, "average": -1, "mean": -1, "total": -1, "step": -2}
_KEPT = (
    *("epoch", "step", "index", "loss", "val_loss", "penalty", "learning_rate", "grad_norm"),
    *PENALTY_FREE,
)
_FEW_COLUMNS = 100
_MOST_CELLS = 20_000_000
_PHASE_NAMES = ("phase", "split", "stage", "mode", "set", "subset")

# `CSVLogger` writes NA at an epoch without validation.
_BLANKS = {"", "na", "n/a", "#n/a", "<na>", "none", "null", "-", "--", "#na#", "no log"}
# What `str` makes of a PyTorch, TensorFlow or NumPy scalar.
_WRAPPED = re.compile(r"(?:tensor|tf\.tensor|array|np\.float\d+)\(([^,)]+).*")
_THOUSANDS = re.compile(r"-?[1-9]\d{0,2}(,\d{3})+")
_DECIMAL = re.compile(r"-?\d++[.,]\d++(e[-+]\d++)?")
_BLANK_OR_NAN = (
    "'val_loss' holds no number, and a data frame cannot tell a blank from NaN. If the run had "
    "validation data, it diverged. The log's file tells which."
)

# Columns under Keras's names.
Numbers = dict[str, np.ma.MaskedArray]


class Column(NamedTuple):
    """A column as the log has it. Lists of a history may differ in length."""

    name: str
    cells: Any


class Table(NamedTuple):
    columns: list[Column]
    # pandas fills blanks with NaN, which then travels on in whatever is made from the frame.
    nan_may_be_blank: bool = True
    # Files and frames may have rows with nothing in them. In a history every entry is an epoch.
    has_empty_rows: bool = True
    # The number of a run's first epoch, 0 or 1, where the format fixes it.
    first_epoch: int | None = None
    # False where the format is another framework's.
    from_keras: bool = True
    # What the user should know of how the log was read.
    notes: tuple[str, ...] = ()


def from_rows(rows: Sequence[Mapping[Any, Any]]) -> Table:
    names = dict.fromkeys(name for row in rows for name in row)
    if not any(map(is_loss, names)):
        return Table([Column(str(name), []) for name in names])
    check_size(len(rows), len(names))
    columns = [Column(str(name), [row.get(name) for row in rows]) for name in names]
    # Where rows omit their missing keys, a NaN was really logged.
    return Table(columns, nan_may_be_blank=all(len(row) == len(names) for row in rows))


def check_size(rows: int, columns: int) -> None:
    """Rows that each bring new names would fill a table that grows with the square of the log."""
    if columns > _FEW_COLUMNS and rows * columns > _MOST_CELLS:
        raise ValueError(
            f"The log has {columns} names in {rows} rows, which is over the limit of "
            f"{_MOST_CELLS:,} cells. Keep the epoch, the losses and the accuracy."
        )


def several_runs(count: int, which: str = "last") -> str:
    return f"The log holds {count} runs. Only the {which} is judged."


def is_cut_off(last: str, earlier: Sequence[str], ends_line: bool) -> bool:
    """Whether the number that ends a log stops short, to judge by the `earlier` ones like it."""
    earlier = [text for text in earlier[-20:] if _DECIMAL.fullmatch(text)]
    if not earlier or not re.fullmatch(r"-?[\d.,]*+(e[-+]?\d?)?", last) or not last:
        return False
    if not last[-1].isdigit():
        return True
    if ends_line:
        return False
    if "e" in earlier[-1]:
        # 9.5e-05 loses its size with its exponent, and 0.0001 never had one.
        return "e" in last or not last.lstrip("-").startswith("0")
    digits = len(re.sub(r"\D", "", last).lstrip("0"))
    return digits < 4 and _decimals(last) < statistics.median_low(map(_decimals, earlier))


def _decimals(number: str) -> int:
    return len(number.replace(",", ".").partition(".")[2])


def words(name: object) -> list[str]:
    text = re.sub(r"(?<=[a-z])(?=[A-Z])", " ", str(name)).lower()
    text = re.sub(r"(val|valid|train|test)(?=loss|acc)", r"\1 ", text).replace("losses", "loss")
    return re.findall(r"[^\W_]+", text)


def side_of(name: object) -> str | None:
    """`"train"`, `"val"` or `"test"`, if the name says which data it is about."""
    return next((_SIDES[word] for word in words(name) if word in _SIDES), None)


def is_loss(name: object) -> bool:
    # YOLOv10 names its losses as `box_om` and `box_oo`.
    return "loss" in words(name) or bool(re.search(r"/(box|cls|dfl)_o[mo]\b", str(name)))


def choose_columns(table: Sequence[Column]) -> tuple[dict[str, Column], list[str]]:
    """The columns that a diagnosis reads, and notes on any choice that the user should know."""
    ranked: dict[str, list[tuple[int, Column]]] = {}
    for column in table:
        key, rank = _standard_name(column.name)
        ranked.setdefault(key, []).append((rank, column))
    columns = {key: _preferred(key, rivals) for key, rivals in ranked.items()}
    notes = []
    # Many logs call validation "test". A single value is a real test, made after training.
    is_tested = "test_loss" in columns and is_filled(columns["test_loss"].cells).sum() > 1
    if is_tested and not any(key.startswith("val_") and is_loss(key) for key in columns):
        columns = {re.sub("^test_", "val_", key): column for key, column in columns.items()}
        notes.append(f"{columns['val_loss'].name!r} is read as the validation loss.")
    _adopt_lone_loss(columns)
    if "loss" not in columns and "val_loss" not in columns:
        found = _listed(column.name for column in table)
        raise ValueError(f"The history has neither 'loss' nor 'val_loss'. Keys: {found}")
    score = score_key(columns)
    kept = _KEPT if score is None else (*_KEPT, score, score.removeprefix("val_"))
    return {key: columns[key] for key in kept if key in columns}, notes


def _standard_name(name: str) -> tuple[str, int]:
    """Keras's name for a column, and its rank among those that come to the same name."""
    parts = words(name)
    whole = "_".join(parts)
    if whole in _COUNTERS:
        return _COUNTERS[whole], 0
    side = side_of(name)
    if side != "val" and ("lr" in parts or "learning_rate" in whole):
        return "learning_rate", -len(parts)
    if side is not None:
        parts.remove(next(word for word in parts if word in _SIDES))
    rank = 2 * sum(_QUALIFIERS.get(word, 0) for word in parts) + (side is not None)
    metric = "_".join(word for word in parts if word not in _QUALIFIERS)
    if side in ("val", "test") or whole == "train_data_loss":
        return f"{side}_{metric}", rank
    return metric or whole, rank


def _preferred(key: str, rivals: list[tuple[int, Column]]) -> Column:
    highest = max(rank for rank, _ in rivals)
    first, *others = [column for rank, column in rivals if rank == highest]
    if key in ("loss", "val_loss"):
        for other in others:
            if list(map(str, other.cells)) != list(map(str, first.cells)):
                raise _several_losses([first, other])
    return first


def _adopt_lone_loss(columns: dict[str, Column]) -> None:
    """Reads a loss of another name, such as `val_ctc_loss`, if it is the only one."""
    if "val_loss" in columns:
        return
    losses = [key for key in columns if is_loss(key)]
    found = [key for key in losses if key.startswith("val_")]
    if not found and "loss" not in columns:
        found = losses
    if len(found) > 1:
        raise _several_losses([columns[key] for key in found])
    for key in found:
        if key.startswith("val_"):
            columns["val_loss"] = columns[key]
        if key.removeprefix("val_") in columns:
            columns["loss"] = columns[key.removeprefix("val_")]


def _several_losses(columns: list[Column]) -> ValueError:
    return ValueError(
        f"The log has several losses, {_listed(column.name for column in columns)}, perhaps of "
        "several models. Keep one pair, and name it 'loss' and 'val_loss'."
    )


def _listed(names: Iterable[str]) -> str:
    text = str(list(names))
    return text if len(text) <= 300 else text[:300] + "..."


def split_phases(columns: list[Column]) -> list[Column]:
    """Gives each phase its own columns, in a log with rows such as `3, "val", 0.25`."""
    for phase in columns:
        if "_".join(words(phase.name)) in _PHASE_NAMES:
            sides = {cell: side_of(cell) for cell in set(map(str, phase.cells))}
            if len(set(sides.values()) - {None}) > 1:
                row_sides = [sides[str(cell)] for cell in phase.cells]
                return [part for column in columns for part in _by_side(column, row_sides)]
    return columns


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


def read_numbers(column: Column, is_count: bool = False) -> np.ma.MaskedArray:
    """A column's numbers. With `is_count`, the comma in 1,234 separates thousands."""
    cells = column.cells
    try:
        values = np.asarray(cells, dtype=float).reshape(len(cells))
    except TypeError, ValueError, OverflowError:
        return _read_text(column, is_count)
    blank = np.zeros(len(values), dtype=bool)
    if np.isnan(values).any():
        blank = np.array([cell is None for cell in cells])
    return np.ma.masked_array(values, blank)


def is_filled(cells: Any) -> np.ndarray:
    """Which cells of any kind hold something other than a blank or NaN."""
    if isinstance(cells, np.ndarray) and cells.dtype.kind in "fiu" and cells.ndim == 1:
        return ~np.isnan(cells)
    empty = {*_BLANKS, "nan"}
    return np.array([str(cell).lower() not in empty for cell in cells], dtype=bool)


def _read_text(column: Column, is_count: bool) -> np.ma.MaskedArray:
    texts = [str(cell).strip().lower() for cell in column.cells]
    # A header that a data frame holds as a row is as good as blank.
    blanks = {*_BLANKS, column.name.strip().lower()}
    blank = np.array([text in blanks for text in texts], dtype=bool)
    with_comma = [text for text in texts if "," in text]
    has_decimal_comma = not all(map(_THOUSANDS.fullmatch, with_comma))
    has_decimal_point = is_count or any("." in text for text in texts)
    values = np.full(len(texts), np.nan)
    for row in np.flatnonzero(~blank).tolist():
        try:
            values[row] = _number(texts[row], has_decimal_comma, has_decimal_point)
        except ValueError as error:
            raise ValueError(
                f"{column.name!r} must hold one number a row, but row {row + 1} of the data has "
                f"{texts[row][:60]!r}. Write numbers as 1234.5, and leave missing ones blank."
            ) from error
    return np.ma.masked_array(values, blank)


def _number(text: str, has_decimal_comma: bool, has_decimal_point: bool) -> float:
    try:
        return float(text)
    except ValueError:
        text = unicodedata.normalize("NFKC", text).replace("\N{MINUS SIGN}", "-")
        text = re.sub(r"(?<=\d) (?=\d{3}\b)", "", text)
    if wrapped := _WRAPPED.fullmatch(text):
        return float(wrapped[1])
    if text.endswith("%"):
        return _number(text[:-1], has_decimal_comma, has_decimal_point) / 100
    if of_total := re.fullmatch(r"(\d+) ?/ ?\d+", text):
        return float(of_total[1])
    if has_decimal_point and _THOUSANDS.fullmatch(text.partition(".")[0]):
        return float(text.replace(",", ""))
    # 1,234 may be a decimal or a thousand. Where no other cell tells which, `float` refuses it.
    return float(text.replace(",", ".") if has_decimal_comma and not has_decimal_point else text)


def mask_blanks(numbers: Numbers, table: Sequence[Column]) -> tuple[Numbers, list[str]]:
    """Tells blanks from NaN where pandas has made them alike. `table` has all the log's columns.

    A NaN stays only in a loss, on a row where that loss was due to be logged: the run broke down.
    """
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
            notes.append(_BLANK_OR_NAN)
        else:
            masked[key][due & is_nan] = np.nan
    return masked, notes


def _due_rows(key: str, masked: Numbers, table: Sequence[Column]) -> np.ndarray | None:
    """The rows on which the loss `key` should have been logged, or None if nothing tells."""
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
    for counter in (masked[name] for name in ("epoch", "step", "index") if name in masked):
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
