"""A diagnosis as a Matplotlib picture."""

import textwrap
from typing import TYPE_CHECKING, Any

import numpy as np

from kerasreg._core import checks

if TYPE_CHECKING:
    from kerasreg.diagnosis.report import Diagnosis

FIGURE_SIZE = (7.5, 4.8)
# Okabe and Ito's palette, which colour-blind readers can tell apart.
_BLUE, _ORANGE, _GREEN, _PURPLE, _GREY = "#0072B2", "#D55E00", "#009E73", "#CC79A7", "#555555"


def draw(diagnosis: "Diagnosis", ax: Any = None) -> Any:
    if ax is None:
        pyplot = checks.import_extra("matplotlib.pyplot", "plot")
        _, ax = pyplot.subplots(figsize=FIGURE_SIZE, layout="constrained")
    curves = diagnosis.curves
    epochs = curves.epochs + 1
    marker = "o" if len(epochs) <= 15 else None
    for values, label, color, style in (
        (curves.train, "training", _BLUE, "-"),
        (curves.val, "validation", _ORANGE, "-"),
        (curves.calibrated, "validation, calibrated", _ORANGE, ":"),
    ):
        if values is not None:
            ax.plot(epochs, values, style, color=color, label=label, marker=marker, markersize=3)
    if curves.train is not None and curves.val is not None:
        label = "gap" if diagnosis.gap is None else f"gap ({diagnosis.gap:.3g} at the end)"
        ax.fill_between(epochs, curves.train, curves.val, color=_GREY, alpha=0.1, lw=0, label=label)

    known = [curve for curve in (curves.train, curves.val) if curve is not None]
    broken = epochs[~np.isfinite(known).all(axis=0)] if known else []
    if len(broken):
        top = np.full(len(broken), 0.96)
        ax.plot(
            broken, top, "x", color="black", label="not finite", transform=ax.get_xaxis_transform()
        )

    last = int(curves.epochs[-1]) if len(epochs) else None
    for epoch, label, color, style, width in (
        (diagnosis.onset_epoch, "onset", _PURPLE + "88", "-", 5.0),
        (diagnosis.best_epoch, "restored" if diagnosis.restored else "best", _GREEN, "--", 1.5),
        (last if diagnosis.stop_reason else None, "stop", _GREY, ":", 1.5),
    ):
        if epoch is not None:
            label = f"{label} (epoch {epoch + 1})"
            ax.axvline(epoch + 1, color=color, ls=style, lw=width, label=label, zorder=1)

    if _spans_decades(curves.train if curves.val is None else curves.val):
        ax.set_yscale("log")
    evidence = textwrap.wrap(diagnosis.evidence, int(ax.bbox.width / ax.figure.dpi * 15))
    ax.set_title(
        diagnosis.title.capitalize(), loc="left", weight="bold", pad=10 + 11 * len(evidence)
    )
    ax.annotate(
        "\n".join(evidence),
        (0, 1),
        xycoords="axes fraction",
        xytext=(0, 5),
        textcoords="offset points",
        va="bottom",
        fontsize=8.5,
        color=_GREY,
        parse_math=False,
    )
    ax.set(xlabel="Epoch", ylabel="Loss, without penalties" if curves.like_for_like else "Loss")
    ax.locator_params(axis="x", integer=True)
    ax.spines[["top", "right"]].set_visible(False)
    ax.grid(axis="y", alpha=0.25)
    # Below the axes, where it cannot hide a curve or a marked epoch.
    ax.legend(fontsize=8.5, frameon=False, ncols=3, loc="upper center", bbox_to_anchor=(0.5, -0.14))
    return ax


def _spans_decades(curve: np.ndarray | None) -> bool:
    finite = np.array([]) if curve is None else curve[np.isfinite(curve)]
    return bool(len(finite) and finite.min() > 0 and finite.max() > 30 * finite.min())
