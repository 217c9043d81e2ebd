"""Turns a log file or folder, a dict, a list or a data frame into a table of named columns."""

import io
import json
import os
import pathlib
import re
from collections.abc import Mapping
from typing import Any

from kerasreg._core import checks
from kerasreg.diagnosis.console import read_console
from kerasreg.diagnosis.delimited import has_header, read_delimited
from kerasreg.diagnosis.event_files import read_events
from kerasreg.diagnosis.log_columns import Column, Table, from_rows, is_loss
from kerasreg.diagnosis.notebooks import is_notebook, read_notebook

MAX_MEGABYTES = 50
_JSON_START = re.compile(r"\s*(\{|\[\s*[\[{\]])")
_PRINTED_DICT = re.compile(r"\s*+\{'")
_SPACE = re.compile(r"\s*")
# Where Hugging Face, Keras and pandas keep the rows, beside other things.
_WRAPPERS = ("log_history", "history", "data")


def read_path(path: str | os.PathLike[str]) -> Table:
    file = pathlib.Path(path).expanduser()
    if file.is_dir() or ("tfevents" in file.name and file.is_file() and file.suffix != ".csv"):
        return read_events(file)
    with file.open("rb") as stream:
        return read_stream(stream)


def read_stream(stream: io.IOBase) -> Table:
    """The table in an open file. The content tells the format, since extensions vary."""
    limit = MAX_MEGABYTES * 10**6
    data = stream.read(limit + 1)
    if len(data) > limit:
        raise ValueError(
            f"The file is over the limit of {MAX_MEGABYTES} MB. Load it yourself, and pass "
            "`diagnose` the data frame. Of console text, keep only the lines that end an epoch."
        )
    text = data if isinstance(data, str) else data.decode("utf-8-sig", errors="replace")
    if "\0" in text:
        raise ValueError(
            "The file is not UTF-8 text. Save it in UTF-8, or load it yourself "
            "if it is a pickle or a spreadsheet, and pass `diagnose` the result."
        )
    if not text.strip():
        raise ValueError("The file is empty.")
    if _JSON_START.match(text):
        return _read_json(text)
    return (None if has_header(text) else read_console([text])) or read_delimited(text)


def _read_json(text: str) -> Table:
    """The table in one JSON document, or in JSON Lines."""
    decoder, end = json.JSONDecoder(), 0
    documents: list[Any] = []
    try:
        while (space := _SPACE.match(text, end)) and (start := space.end()) < len(text):
            document, end = decoder.raw_decode(text, start)
            documents.append(document)
    except (json.JSONDecodeError, RecursionError) as error:
        # The last of several lines may still be being written.
        if len(documents) < 2 or "\n" in text[start:].rstrip():
            # A program's output may start with a dict. A broken document is never read as text.
            is_output = documents or _PRINTED_DICT.match(text)
            if is_output and (table := read_console([text])):
                return table
            raise ValueError(f"The file is not valid JSON: {error}") from error
    content: Any = documents[0] if len(documents) == 1 else documents
    try:
        return read_notebook(content) if is_notebook(content) else as_table(content)
    except RecursionError as error:
        raise ValueError("The file's JSON is nested too deeply to be a log.") from error


def as_table(source: Any) -> Table:
    if hasattr(source, "columns") and hasattr(source, "items"):
        columns = [Column(str(name), values.to_numpy()) for name, values in source.items()]
        if source.index.dtype.kind in "iuf":
            columns.append(Column(str(source.index.name or "index"), source.index.to_numpy()))
        return Table(columns)
    if isinstance(source, list | tuple) and all(isinstance(row, Mapping) for row in source):
        return from_rows(source)
    if not all(hasattr(source, method) for method in ("keys", "items", "get")):
        expected = "a path, a History, a dict of lists, a list of dicts or a data frame"
        raise checks.invalid("history", expected, type(source))
    if all(_is_list(source.get(key)) for key in ("columns", "data")):
        return from_rows([dict(zip(source["columns"], row)) for row in source["data"]])
    if not any(is_loss(name) and _is_list(values) for name, values in source.items()):
        for key in _WRAPPERS:
            if key in source and isinstance(source[key], Mapping | list):
                return as_table(source[key])
    if _is_numbered(source):
        return as_table(_in_order(source))
    return Table(_flatten(source), has_empty_rows=False)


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
