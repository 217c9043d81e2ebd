"""Turns a log file, a dict, a list or a data frame into a table of named columns."""

import collections
import csv
import io
import json
import os
import pathlib
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from kerasreg._core import checks
from kerasreg.diagnosis.log_columns import Column, Table, is_loss, words

MAX_MEGABYTES = 50
_JSON_START = re.compile(r"\s*(\{|\[\s*[\[{\]])")
_SPACE = re.compile(r"\s*")
# Where Hugging Face, Keras and pandas keep the rows, beside other things.
_WRAPPERS = ("log_history", "history", "data")
_SEPARATORS = ",;\t|"
_LINES_ABOVE_HEADER = 100
# Splitting a line of more characters than this into names would take seconds.
_LONGEST_HEADER = 100_000
_NUMBER = re.compile(r"\s*[-+]?(\.?\d|(nan|inf)\b)", re.IGNORECASE)
_Block = tuple[list[str], list[list[str]]]


def read_file(path: str | os.PathLike[str]) -> Table:
    """The table in a log file. The content tells the format, since extensions vary."""
    file = pathlib.Path(path).expanduser()
    if file.is_dir():
        raise IsADirectoryError(
            f"{file} is a folder. Name the log in it, such as metrics.csv or trainer_state.json."
        )
    limit = MAX_MEGABYTES * 10**6
    with file.open("rb") as stream:
        data = stream.read(limit + 1)
    if len(data) > limit:
        raise ValueError(
            f"The file is over the limit of {MAX_MEGABYTES} MB. "
            "Load it yourself, and pass `diagnose` the data frame."
        )
    text = data.decode("utf-8-sig", errors="replace")
    if "\0" in text:
        raise ValueError(
            "The file is not UTF-8 text. Save it as CSV or JSON in UTF-8, or load it yourself "
            "if it is a pickle or a spreadsheet, and pass `diagnose` the result."
        )
    if not text.strip():
        raise ValueError("The file is empty.")
    is_json = file.suffix.lower() in (".json", ".jsonl") or _JSON_START.match(text)
    return _read_json(text) if is_json else _read_delimited(text)


def _read_json(text: str) -> Table:
    """The table in one JSON document, or in JSON Lines."""
    decoder, end = json.JSONDecoder(), 0
    documents: list[Any] = []
    try:
        while (space := _SPACE.match(text, end)) and space.end() < len(text):
            document, end = decoder.raw_decode(text, space.end())
            documents.append(document)
        return as_table(documents[0] if len(documents) == 1 else documents)
    except (json.JSONDecodeError, RecursionError) as error:
        raise ValueError(f"The file is not valid JSON: {error}") from error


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


def _from_rows(rows: Sequence[Mapping[Any, Any]]) -> Table:
    names = dict.fromkeys(name for row in rows for name in row)
    if not any(map(is_loss, names)):
        return Table([Column(str(name), []) for name in names])
    columns = [Column(str(name), [row.get(name) for row in rows]) for name in names]
    # Where rows omit their missing keys, a NaN was really logged.
    return Table(columns, nan_may_be_blank=all(len(row) == len(names) for row in rows))


def _flatten(source: Any, prefix: str = "") -> list[Column]:
    """A column for each list in nested dicts. Single values, such as a best epoch, are skipped."""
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


def _read_delimited(text: str) -> Table:
    lines = io.StringIO(text, newline=None).readlines()
    start = _find_header(lines[:_LINES_ABOVE_HEADER])
    rows = _rows(lines, start, _separator(lines[start]))
    _, header = next(rows, (0, []))
    # An appended run may bring a header of its own, with other columns.
    blocks: list[_Block] = [(header, [])]
    for line, row in rows:
        is_short = len(row) < len(header)
        if "loss" in lines[line - 1].lower() and _is_header(row):
            header = row
            blocks.append((header, []))
        elif _is_remark(row) or (is_short and line == len(lines)):
            continue  # The last line may still be being written.
        elif is_short or "".join(row[len(header) :]).strip():
            raise ValueError(
                f"Line {line} has {len(row)} cells, but the header has {len(header)}. If a run "
                "with other columns was appended, give it its own header or file."
            )
        else:
            blocks[-1][1].append(row)
    return Table(_join(blocks), nan_may_be_blank=False)


def _find_header(lines: list[str]) -> int:
    """The first line that names a loss and has numbers below it. A title may name a loss too."""
    named = [
        index
        for index, line in enumerate(lines)
        if len(line) < _LONGEST_HEADER and _names_loss(line)
    ]
    if not named:
        raise ValueError(
            "The file has neither 'loss' nor 'val_loss' in a header such as "
            f"`epoch,loss,val_loss`. It starts with {''.join(lines).strip()[:80]!r}."
        )
    for index in named:
        rows = (row for _, row in _rows(lines, index, _separator(lines[index])))
        header, below = next(rows), next(rows, [])
        losses = [cell for name, cell in zip(header, below) if is_loss(name)]
        fits = len(header) == len(below) and any(not c or _NUMBER.match(c) for c in losses)
        if fits and _is_header(header) and any(map(_NUMBER.match, below)):
            return index
    return max(named, key=lambda index: sum(map(lines[index].count, _SEPARATORS)))


def _names_loss(line: str) -> bool:
    """Whether a line may be a header. One that gives a value, as in `loss: 0.25`, is not."""
    return is_loss(line) and not re.search(r"loss\W*[:=]\s*\d", line, re.IGNORECASE)


def _is_header(row: list[str]) -> bool:
    return any(map(is_loss, row)) and not any(map(_NUMBER.match, row))


def _is_remark(row: list[str]) -> bool:
    """Whether a row is a comment, or the title of an appended run."""
    return row[0].startswith("#") or not (_NUMBER.match(row[0]) or any(row[1:]))


def _separator(header: str) -> str:
    separator = max(_SEPARATORS, key=header.count)
    return separator if separator in header else " "


def _rows(lines: list[str], start: int, separator: str) -> Iterator[tuple[int, list[str]]]:
    """Rows that are not empty, with their line numbers."""
    # NumPy's `savetxt` writes the header as a comment.
    body = [lines[start].lstrip("# "), *lines[start + 1 :]]
    if separator == " ":
        body = [line.strip() for line in body]
    reader = csv.reader(body, delimiter=separator, skipinitialspace=True)
    try:
        for row in reader:
            if "".join(row).strip("-: "):
                yield start + reader.line_num, row
    except csv.Error as error:
        raise ValueError(f"Line {start + reader.line_num} is not CSV: {error}") from error


def _join(blocks: list[_Block]) -> list[Column]:
    """Lines up the columns of each header by their names."""
    columns: dict[tuple[str, int], Column] = {}
    length = 0
    for header, rows in blocks:
        seen: collections.Counter[str] = collections.Counter()
        for index, name in enumerate(header):
            spelling = "_".join(words(name))
            seen[spelling] += 1
            cells = columns.setdefault((spelling, seen[spelling]), Column(name.strip(), [])).cells
            cells.extend([""] * (length - len(cells)))
            cells.extend([row[index] for row in rows])
        length += len(rows)
    for _, cells in columns.values():
        cells.extend([""] * (length - len(cells)))
    return list(columns.values())
