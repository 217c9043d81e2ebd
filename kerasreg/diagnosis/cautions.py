"""What the curves show beside the verdict."""

import numpy as np

from kerasreg.diagnosis.curves import Curves
from kerasreg.diagnosis.rules import WIDE
from kerasreg.diagnosis.verdicts import Verdict

_LEVEL = (Verdict.LARGE_GAP, Verdict.UNDERFITTING, Verdict.GOOD_FIT)
_RATE_CUT = 0.11
_EASIER = 0.1
_DIFFER = "The two sets may differ"


def rate_cut(curves: Curves, verdict: Verdict) -> str | None:
    """A schedule levels the curves whatever the model does, so a level run names it."""
    if curves.learning_rate is None or verdict not in _LEVEL:
        return None
    rates = curves.learning_rate[np.isfinite(curves.learning_rate)]
    if not len(rates) or rates[-1] >= _RATE_CUT * rates.max():
        return None
    return (
        f"The learning rate fell from {rates.max():.2g} to {rates[-1]:.2g}, "
        "which flattens the curves."
    )


def sets_differ(curves: Curves, verdict: Verdict, is_noisy: bool | None) -> str | None:
    if curves.train is None or curves.val is None or verdict is Verdict.DIVERGED:
        return None
    curves = curves.where(np.isfinite(curves.train) & np.isfinite(curves.val))
    assert curves.train is not None and curves.val is not None
    if len(curves.epochs) < 3:
        return None
    gaps, sizes = curves.val - curves.train, np.abs(curves.val)
    # A gap that is nothing beside the first loss says nothing of the data.
    least = np.maximum(_EASIER * sizes[-3:], 0.01 * sizes[0])
    if (-gaps[-3:] > least).all():
        losses = f"{curves.train[-1]:.3g} against {curves.val[-1]:.3g}"
        if curves.like_for_like:
            return f"{_DIFFER}: training loss is higher even in inference mode, {losses}."
        if is_noisy is False and verdict in _LEVEL:
            return (
                f"{_DIFFER}, unless training is weighted or augmented: its loss is higher, "
                f"{losses}, though no layer adds noise."
            )
    sees_start = curves.epochs[0] == 0 and (curves.train_logged is None or curves.train_logged[0])
    lasts = np.median(gaps[-3:]) > WIDE * np.median(sizes[-3:])
    if sees_start and lasts and gaps[:3].min() > min(0.8 * gaps[-1], WIDE * sizes[0]) > 0:
        losses = f"{curves.val[0]:.3g} against {curves.train[0]:.3g}"
        return f"{_DIFFER}: the gap is there from the first epoch, {losses}."
    return None
