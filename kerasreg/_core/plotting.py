"""What the package's Matplotlib pictures share."""

from typing import Any

from kerasreg._core import checks


def new_axes(size: tuple[float, float]) -> Any:
    pyplot = checks.import_extra("matplotlib.pyplot", "plot")
    return pyplot.subplots(figsize=size, layout="constrained")[1]


def label_log_axis(axis: Any, steps: tuple[int, ...] = (1, 2, 5)) -> None:
    """Marks these multiples of each power of ten, as plain numbers."""
    ticker = checks.import_extra("matplotlib.ticker", "plot")
    axis.set_major_locator(ticker.LogLocator(subs=steps))
    axis.set_major_formatter("{x:g}")
    axis.set_minor_formatter(ticker.NullFormatter())
