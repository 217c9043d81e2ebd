"""A model that does not fit even its training data."""

import math

import numpy as np

from kerasreg.diagnosis.rules.gap import STILL_SCORE, find_score_gap, has_loss_gap
from kerasreg.diagnosis.rules.run import Run
from kerasreg.diagnosis.rules.trend import Trend

NEAR_CONSTANT = 0.9
NEAR_CHANCE = 0.6


def find_shortfall(run: Run, constant_loss: float | None, target_loss: float | None) -> str | None:
    """Evidence that the model does not even fit its training data, if there is any."""
    if find_score_gap(run):
        return None
    # Dropout inflates the logged training loss, so both losses must miss the reference.
    loss = min((run.train or run.val).end, run.val.end)
    if target_loss is not None and loss > target_loss:
        return f"above the target of {target_loss:.4g}"
    if constant_loss is None:
        return _guessing(run, loss) if target_loss is None else None
    if loss > NEAR_CONSTANT * constant_loss:
        return f"while a constant prediction scores {constant_loss:.4g}"
    return None


def _guessing(run: Run, loss: float) -> str | None:
    """Without the labels, a classifier's own logs can show that it does no better than a guess."""
    score, name = run.score, run.curves.ranking_name or ""
    if score is None:
        for classes in range(2, 11):
            ends = np.array([run.val.end, (run.train or run.val).end])
            if np.allclose(ends, math.log(classes), rtol=0.005, atol=0):
                return f"which is ln {classes}, the cross-entropy of a guess at {classes} classes"
        return None
    if np.ptp(score.smooth[1:]) > max(STILL_SCORE, 1.5 * score.margin) or has_loss_gap(run):
        return None
    is_accuracy = "acc" in name.lower()
    if is_accuracy and score.end > NEAR_CHANCE:
        is_guess = _names_one_class(run, score, loss)
    else:
        is_guess = score.end <= NEAR_CHANCE and (
            not is_accuracy or run.val.end > _least_loss(score)
        )
    return f"and {name} stayed near {score.end:.3g}" if is_guess else None


def _names_one_class(run: Run, accuracy: Trend, loss: float) -> bool:
    """Always naming the commonest class gives a high accuracy that does not even jitter."""
    scores = filter(None, (accuracy, run.train_score))
    is_frozen = all(np.ptp(score.smooth[-score.recent :]) < 1e-3 for score in scores)
    return is_frozen and 1 < loss / max(_least_loss(accuracy), 1e-9) < 2.2


def _least_loss(accuracy: Trend) -> float:
    """Just under the least cross-entropy of a constant prediction that has this accuracy."""
    shares = np.clip([accuracy.end, 1 - accuracy.end], 1e-9, 1)
    return float(NEAR_CONSTANT * -shares @ np.log(shares))
