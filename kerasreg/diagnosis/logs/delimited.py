"""Splits the text of a CSV file into columns."""

import collections
import csv
import io
import re
from collections.abc import Iterator

from kerasreg.diagnosis.logs.cells import Column
from kerasreg.diagnosis.logs.names import is_loss, words
from kerasreg.diagnosis.logs.tables import Table

_SEPARATORS = ",;\t|"
_LINES_ABOVE_HEADER = 100
# Characters in a header. Splitting a longer line into names would take seconds.
_LONGEST = 100_000
_NUMBER = re.compile(r"\s*[-+]?(\.?\d|(nan|inf)\b)", re.IGNORECASE)
_Block = tuple[list[str], list[list[str]]]


def read_delimited(text: str) -> Table:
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
        index for index, line in enumerate(lines) if len(line) < _LONGEST and _names_loss(line)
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
    """Console output, such as `loss: 0.25`, is no header."""
    return is_loss(line) and not re.search(r"loss\W*[:=]\s*\d", line, re.IGNORECASE)


def _is_header(row: list[str]) -> bool:
    return any(map(is_loss, row)) and not any(map(_NUMBER.match, row))


def _is_remark(row: list[str]) -> bool:
    """A comment, or the title of an appended run."""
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
