"""Opens a log file."""

import json
import os
import pathlib
import re
from typing import Any

from kerasreg.diagnosis.logs.delimited import read_delimited
from kerasreg.diagnosis.logs.tables import Table, as_table

MAX_MEGABYTES = 50
_JSON_START = re.compile(r"\s*(\{|\[\s*[\[{\]])")
_SPACE = re.compile(r"\s*")


def read_file(path: str | os.PathLike[str]) -> Table:
    """The table in a JSON or CSV file. Logs are saved under all sorts of names."""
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
    return _read_json(text) if is_json else read_delimited(text)


def _read_json(text: str) -> Table:
    """One document, or one for each row, as in JSON Lines."""
    decoder, end = json.JSONDecoder(), 0
    documents: list[Any] = []
    try:
        while (space := _SPACE.match(text, end)) and space.end() < len(text):
            document, end = decoder.raw_decode(text, space.end())
            documents.append(document)
        return as_table(documents[0] if len(documents) == 1 else documents)
    except (json.JSONDecodeError, RecursionError) as error:
        raise ValueError(f"The file is not valid JSON: {error}") from error
