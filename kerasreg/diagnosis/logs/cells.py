"""Reads cells as numbers. A blank is masked, and a NaN is not."""

import re
import unicodedata
from typing import Any, NamedTuple

import numpy as np

# `CSVLogger` writes NA at an epoch without validation.
_BLANKS = {"", "na", "n/a", "#n/a", "<na>", "none", "null", "-", "--"}
# What `str` makes of a PyTorch, TensorFlow or NumPy scalar.
_WRAPPED = re.compile(r"(?:tensor|tf\.tensor|array|np\.float\d+)\(([^,)]+).*")
_THOUSANDS = re.compile(r"-?[1-9]\d{0,2}(,\d{3})+")


class Column(NamedTuple):
    """A column as the log has it. Lists of a history may differ in length."""

    name: str
    cells: Any


def read_numbers(column: Column, is_count: bool = False) -> np.ma.MaskedArray:
    """In a column of counts, 1,234 cannot be a decimal."""
    cells = column.cells
    try:
        values = np.asarray(cells, dtype=float).reshape(len(cells))
    except (TypeError, ValueError, OverflowError):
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
    # Alone, 1,234 could be either, and fails here.
    return float(text.replace(",", ".") if has_decimal_comma and not has_decimal_point else text)
