"""Learning curves as a Matplotlib picture."""

import textwrap
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from kerasreg._core import checks
from kerasreg._core.plotting import label_log_axis, new_axes
from kerasreg.diagnosis.curves import Curves

FIGURE_SIZE = (7.5, 4.8)
# Okabe and Ito's palette, which colour-blind readers can tell apart.
_BLUE, _ORANGE, _GREEN, _PURPLE, _GREY = "#0072B2", "#D55E00", "#009E73", "#CC79A7", "#555555"
_MARKS = {
    "onset": {"color": _PURPLE + "88", "ls": "-", "lw": 5.0},
    "best": {"color": _GREEN, "ls": "--", "lw": 1.5},
    "restored": {"color": _GREEN, "ls": "--", "lw": 1.5},
    "stop": {"color": _GREY, "ls": ":", "lw": 1.5},
}


def draw(
    curves: Curves, title: str, caption: str, marks: Mapping[str, int | None], ax: Any = None
) -> Any:
    """`marks` says where, among `curves.times`, to draw each kind of upright line."""
    if ax is None:
        ax = new_axes(FIGURE_SIZE)
    _draw_curves(curves, ax)
    for name, time in marks.items():
        if time is not None:
            ax.axvline(time, label=f"{name} ({curves.unit} {time})", zorder=1, **_MARKS[name])
    _scale(curves, ax)
    _write_heading(title, caption, ax)
    ax.spines[["top", "right"]].set_visible(False)
    ax.grid(axis="y", alpha=0.25)
    # Below the axes, where it cannot hide a curve or a marked epoch.
    columns = 4 if len(ax.get_legend_handles_labels()[1]) == 4 else 3
    ax.legend(
        fontsize=8.5, frameon=False, ncols=columns, loc="upper center", bbox_to_anchor=(0.5, -0.14)
    )
    return ax


def save(draw_on: Callable[[Any], Any], file: Any, **options: Any) -> None:
    """Saves a picture without pyplot, which would need a screen or show it a second time."""
    figures = checks.import_extra("matplotlib.figure", "plot")
    figure = figures.Figure(figsize=FIGURE_SIZE, layout="constrained")
    draw_on(figure.subplots())
    figure.savefig(file, **options)


def _draw_curves(curves: Curves, ax: Any) -> None:
    times, everywhere = curves.times, np.ones(len(curves.times), dtype=bool)
    logged = everywhere if curves.train_logged is None else curves.train_logged
    for values, shown, label, color, style in (
        (curves.train, logged, "training", _BLUE, "-"),
        (curves.val, everywhere, "validation", _ORANGE, "-"),
        (curves.calibrated, everywhere, "validation, calibrated", _ORANGE, ":"),
    ):
        if values is not None:
            marker = "o" if shown.sum() <= 15 else None
            ax.plot(
                times[shown], values[shown], style, color=color, label=label, marker=marker, ms=3
            )
    if curves.train is not None and curves.val is not None and np.isfinite(curves.val).any():
        label = "gap" if curves.gap is None else f"gap ({curves.gap:.3g} at the end)"
        spanned = np.maximum.accumulate(logged) & np.maximum.accumulate(logged[::-1])[::-1]
        ax.fill_between(
            times, curves.train, curves.val, spanned, color=_GREY, alpha=0.1, lw=0, label=label
        )
    known = [curve for curve in (curves.train, curves.val) if curve is not None]
    broken = times[~np.isfinite(known).all(axis=0)] if known else times[:0]
    if len(broken):
        ax.margins(y=0.12)
        top = np.full(len(broken), 0.96)
        ax.plot(
            broken, top, "x", color="black", label="not finite", transform=ax.get_xaxis_transform()
        )


def _scale(curves: Curves, ax: Any) -> None:
    label = "Loss, without penalties" if curves.like_for_like else "Loss"
    known = [curve[np.isfinite(curve)] for curve in (curves.train, curves.val) if curve is not None]
    values = np.concatenate([[], *known])
    # On a linear axis, a high start or one spike would press the rest of the run flat.
    if len(values) and values.min() > 0 and values.max() > 4 * max(map(_typical, known)):
        ax.set_yscale("log")
        is_narrow = values.max() < 300 * values.min()
        label_log_axis(ax.yaxis, (1, 2, 5) if is_narrow else (1,))
        label += " (log scale)"
    ax.set(xlabel=curves.unit.capitalize(), ylabel=label)
    ax.locator_params(axis="x", integer=True, min_n_ticks=1)


def _typical(curve: np.ndarray) -> float:
    return float(np.median(curve)) if len(curve) else 0.0


def _write_heading(title: str, caption: str, ax: Any) -> None:
    lines = textwrap.wrap(caption, int(ax.bbox.width / ax.figure.dpi * 15))
    ax.set_title(title.capitalize(), loc="left", weight="bold", pad=10 + 11 * len(lines))
    ax.annotate(
        "\n".join(lines),
        (0, 1),
        xycoords="axes fraction",
        xytext=(0, 5),
        textcoords="offset points",
        va="bottom",
        fontsize=8.5,
        color=_GREY,
        parse_math=False,
    )
