"""A diagnosis as HTML, for notebooks."""

import base64
import html
import io
import re
from typing import TYPE_CHECKING

from kerasreg._core import checks
from kerasreg.diagnosis import plot

if TYPE_CHECKING:
    from kerasreg.diagnosis.report import Diagnosis

_CELL = 'style="text-align:left;vertical-align:top;padding:2px 10px 2px 0"'


def render(diagnosis: "Diagnosis") -> str:
    rows = "".join(
        f"<tr><th {_CELL}>{label}</th><td {_CELL}>{_markup(text)}</td></tr>"
        for label, text in diagnosis.rows()
    )
    return (
        f'<div style="max-width:760px"><h4>Diagnosis: {diagnosis.title}</h4>'
        f"<table>{rows}</table>{_picture(diagnosis)}</div>"
    )


def _markup(text: str) -> str:
    return re.sub(r"`([^`]+)`", r"<code>\1</code>", html.escape(text))


def _picture(diagnosis: "Diagnosis") -> str:
    try:
        figures = checks.import_extra("matplotlib.figure", "plot")
    except ImportError:
        return ""
    # Not through pyplot, which would show the figure a second time.
    figure = figures.Figure(figsize=plot.FIGURE_SIZE, layout="constrained")
    plot.draw(diagnosis, figure.subplots())
    png = io.BytesIO()
    figure.savefig(png, format="png", dpi=110)
    source = "data:image/png;base64," + base64.b64encode(png.getvalue()).decode()
    return f'<img alt="Learning curves" style="max-width:100%" src="{source}">'
