"""Takes the printed text out of a Jupyter notebook's cells."""

import html.parser
from collections.abc import Iterator, Mapping
from typing import Any

from kerasreg.diagnosis.console import read_console
from kerasreg.diagnosis.log_columns import Table


def is_notebook(document: object) -> bool:
    return isinstance(document, Mapping) and isinstance(document.get("cells"), list)


def read_notebook(notebook: Mapping[str, Any]) -> Table:
    """The last run in the outputs, from the top of the page down."""
    try:
        texts = [text for cell in notebook["cells"] for text in _texts(cell.get("outputs", []))]
    except (AttributeError, TypeError) as error:
        raise ValueError(f"The notebook's cells are not in Jupyter's format: {error}") from error
    table = read_console(texts)
    if table is None:
        raise ValueError(
            "No output in the notebook shows a run's losses. Save it with its outputs, after "
            "training with `verbose=1` or `verbose=2`."
        )
    return table


def _texts(outputs: list[Any]) -> Iterator[str]:
    """What a cell printed, and then each table that it showed."""
    printed, tables = [], []
    # A warning on one stream may arrive in the middle of a line on the other.
    unfinished: dict[str, list[str]] = {}
    for output in outputs:
        text = "".join(output.get("text", ""))
        waiting = unfinished.setdefault(output.get("name"), [])
        if end := max(text.rfind("\n"), text.rfind("\r")) + 1:
            printed += [*waiting, text[:end]]
            waiting.clear()
        waiting.append(text[end:])
        shown = output.get("data", {})
        # Hugging Face and fastai show their progress so. A data frame may be cut short, or sorted.
        if "HTML object" in "".join(shown.get("text/plain", "")):
            tables.append(_TableText.of("".join(shown.get("text/html", ""))))
    yield "".join(printed) + "\n".join(filter(None, map("".join, unfinished.values())))
    yield from tables


class _TableText(html.parser.HTMLParser):
    """Rewrites an HTML table as a line of `name: value` pairs for each row."""

    def __init__(self) -> None:
        super().__init__()
        self.rows: list[list[str]] = []
        self.is_in_cell = False

    @classmethod
    def of(cls, page: str) -> str:
        parser = cls()
        parser.feed(page)
        header, *rows = parser.rows or [[]]
        names = [name[:100] for name in header]
        return "".join(" | ".join(map("{}: {}".format, names, row)) + "\n" for row in rows)

    def handle_starttag(self, tag: str, attrs: object) -> None:
        if tag == "tr":
            self.rows.append([])
        self.is_in_cell = tag in ("td", "th") and bool(self.rows)
        if self.is_in_cell:
            self.rows[-1].append("")

    def handle_data(self, data: str) -> None:
        if self.is_in_cell:
            self.rows[-1][-1], self.is_in_cell = data.strip(), False
