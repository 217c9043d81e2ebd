"""Reads CSV, and tables with other separators."""

import collections
import csv
import io
import itertools
import re
from collections.abc import Iterator

from kerasreg.diagnosis.log_columns import Column, Table, check_size, is_cut_off, is_loss, words

_SEPARATORS = ",;\t|"
_LINES_ABOVE_HEADER = 100
# Splitting a line of more characters than this into names would take seconds.
_LONGEST_HEADER = 100_000
_NUMBER = re.compile(r"\s*[-+]?(\.?\d|(nan|inf)\b)", re.IGNORECASE)
_Block = tuple[list[str], list[list[str]]]


def has_header(text: str) -> bool:
    """Whether the text starts a table: a line that names a loss, with numbers below it."""
    return _header_above_numbers(_top_lines(text)) is not None


def read_delimited(text: str) -> Table:
    lines = io.StringIO(text, newline=None).readlines()
    start = _find_header(_top_lines(text))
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
        elif "#na#" in row:
            continue  # fastai's rate finder.
        elif is_short or "".join(row[len(header) :]).strip():
            raise ValueError(
                f"Line {line} has {len(row)} cells, but the header has {len(header)}. If a run "
                "with other columns was appended, give it its own header or file."
            )
        else:
            blocks[-1][1].append(row)
    notes: tuple[str, ...] = ()
    *above, last = [row[len(header) - 1].strip() for row in blocks[-1][1][-20:]] or [""]
    if is_cut_off(last, above, ends_line=lines[-1].endswith("\n")):
        blocks[-1][1][-1][len(header) - 1] = ""
        notes = (f"The file ends in {last!r}, which looks cut off, and is left out.",)
    return Table(_join(blocks), nan_may_be_blank=False, notes=notes)


def _top_lines(text: str) -> list[str]:
    lines = itertools.islice(
        io.StringIO(text[: 10 * _LONGEST_HEADER], newline=None), _LINES_ABOVE_HEADER
    )
    return [line if len(line) < _LONGEST_HEADER else "" for line in lines]


def _find_header(lines: list[str]) -> int:
    """The line of the header. A title may name a loss too."""
    if (start := _header_above_numbers(lines)) is not None:
        return start
    named = [index for index, line in enumerate(lines) if _names_loss(line)]
    if not named:
        raise ValueError(
            "The file has neither 'loss' nor 'val_loss' in a header such as `epoch,loss,val_loss`, "
            "or in lines such as `Epoch 1 loss: 0.5 val_loss: 0.6`. "
            f"It starts with {''.join(lines).strip()[:80]!r}."
        )
    return max(named, key=lambda index: sum(map(lines[index].count, _SEPARATORS)))


def _header_above_numbers(lines: list[str]) -> int | None:
    for index, line in enumerate(lines):
        if not _names_loss(line):
            continue
        rows = (row for _, row in _rows(lines, index, _separator(line)) if "#na#" not in row)
        header, below = next(rows, []), next(rows, [])
        losses = [cell for name, cell in zip(header, below) if is_loss(name)]
        fits = len(header) == len(below) and any(not c or _NUMBER.match(c) for c in losses)
        if fits and _is_header(header) and any(map(_NUMBER.match, below)):
            return index
    return None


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
        check_size(length, len(columns))
    for _, cells in columns.values():
        cells.extend([""] * (length - len(cells)))
    return list(columns.values())
