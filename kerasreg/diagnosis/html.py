"""A report as HTML, for notebooks."""

import base64
import html
import io
import re
from collections.abc import Callable, Sequence
from typing import Any

from kerasreg.diagnosis import plot

_CELL = 'style="text-align:left;vertical-align:top;padding:2px 10px 2px 0"'


def render(title: str, rows: Sequence[tuple[str, str]], draw: Callable[[Any], Any]) -> str:
    """`draw` draws the picture on the axes that it is given."""
    table = "".join(
        f"<tr><th {_CELL}>{label}</th><td {_CELL}>{_markup(text)}</td></tr>" for label, text in rows
    )
    return (
        f'<div style="max-width:760px"><h4>Diagnosis: {title}</h4>'
        f"<table>{table}</table>{_picture(draw)}</div>"
    )


def _markup(text: str) -> str:
    return re.sub(r"`([^`]+)`", r"<code>\1</code>", html.escape(text))


def _picture(draw: Callable[[Any], Any]) -> str:
    png = io.BytesIO()
    try:
        plot.save(draw, png, dpi=110, format="png")
    except ImportError:
        return ""
    source = "data:image/png;base64," + base64.b64encode(png.getvalue()).decode()
    return f'<img alt="Learning curves" style="max-width:100%" src="{source}">'
