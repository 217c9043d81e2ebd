"""The rules that turn curves into a verdict. `judge` tries them in order."""

import dataclasses
import math

import numpy as np

from kerasreg.diagnosis.curves import Curves
from kerasreg.diagnosis.trend import MATERIAL_RISE, Trend
from kerasreg.diagnosis.verdicts import Finding, Verdict, unsure

MIN_EPOCHS = 5
EXPLOSION = 2.0
NEAR_CONSTANT = 0.9
# A large gap is this share of the validation loss, which is then 1.5 times the training loss,
WIDE = 1 / 3
# and this share of how far training loss has fallen. Or it is this much accuracy or AUC.
NOT_TINY = 0.1
WIDE_SCORE = 0.1
# Validation loss that falls by less in the last quarter of a run will not close such a gap.
CREEP = 0.1
STILL_SCORE = 0.02
TOO_NOISY = 0.2


@dataclasses.dataclass(frozen=True)
class _Run:
    """The finite part of the curves, with their trends."""

    curves: Curves
    val: Trend
    train: Trend | None
    score: Trend | None
    train_score: Trend | None
    # Where training loss began: what a constant prediction scores, or the first epoch's loss.
    origin: float

    @property
    def levels(self) -> str:
        text = f"Validation loss levelled off near {self.val.end:.3g}"
        return text + (f", with training loss near {self.train.end:.3g}" if self.train else "")


def judge(curves: Curves, constant_loss: float | None, target_loss: float | None) -> Finding:
    diverged = _divergence(curves)
    if diverged:
        return diverged
    if curves.val is None:
        remedy = "Give `fit` validation data." if curves.from_keras else "Validate during training."
        if curves.ranking is not None:
            remedy = f"Log the validation loss beside {curves.ranking_name}."
        return unsure("There is no validation loss.", remedy)
    finite = np.isfinite(curves.val) & np.isfinite(0 if curves.train is None else curves.train)
    if finite.sum() < MIN_EPOCHS:
        return unsure(
            f"A trend takes {MIN_EPOCHS} validations to show, and the run has {finite.sum()}.",
            "Train for longer, or validate more often.",
        )
    curves = curves.where(finite)
    assert curves.val is not None
    val, train = Trend.of(curves.val), Trend.if_known(curves.train)
    starts = ((train or val).start, curves.first_train, constant_loss)
    run = _Run(
        curves,
        val,
        train,
        score=Trend.if_known(curves.ranking),
        train_score=Trend.if_known(curves.train_ranking),
        origin=max(start for start in starts if start is not None),
    )
    shortfall = _shortfall(run, constant_loss, target_loss)
    is_stuck = shortfall is not None and not (run.train or run.val).is_falling
    turn = run.val.turn
    if turn is not None and not is_stuck:
        return _risen(run, turn)
    gap = _large_gap(run)
    if gap and shortfall is None:
        return gap
    # Coming down from a spike is no improvement.
    if run.val.is_falling and run.val.rise <= WIDE * abs(run.val.end):
        return Finding(Verdict.STILL_IMPROVING, f"{_recent_fall(run)}.")
    if shortfall is not None:
        return Finding(Verdict.UNDERFITTING, f"{run.levels}, {shortfall}.")
    return _level(run)


def _divergence(curves: Curves) -> Finding | None:
    for name, curve in (("Training", curves.train), ("Validation", curves.val)):
        if curve is not None and len(curve) and not np.isfinite(curve[-1]):
            first = np.flatnonzero(np.isfinite(curve)).max(initial=-1) + 1
            evidence = f"{name} loss has not been finite since {curves.when(first)}"
            if name == "Validation" and first == 0 and curves.train is not None:
                return Finding(
                    Verdict.DIVERGED,
                    f"{evidence}, though training loss is.",
                    remedy="Check the validation data for NaN, and for labels out of range.",
                )
            return Finding(Verdict.DIVERGED, f"{evidence}.")
    if curves.train is None or len(curves.train) < 3:
        return None
    start, end = curves.train[: len(curves.train) // 10 + 1].max(), curves.train[-2:].min()
    if end - start > (EXPLOSION - 1) * abs(start) and end > 0:
        return Finding(Verdict.DIVERGED, f"Training loss grew from {start:.3g} to {end:.3g}.")
    return None


def _shortfall(run: _Run, constant_loss: float | None, target_loss: float | None) -> str | None:
    """Evidence that the model does not even fit its training data, if there is any."""
    if _score_gap(run):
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


def _guessing(run: _Run, loss: float) -> str | None:
    """Without the labels, a classifier's own logs can show that it does no better than a guess."""
    score, name = run.score, run.curves.ranking_name or ""
    if score is None:
        for classes in range(2, 11):
            ends = np.array([run.val.end, (run.train or run.val).end])
            if np.allclose(ends, math.log(classes), rtol=0.005, atol=0):
                return f"which is ln {classes}, the cross-entropy of a guess at {classes} classes"
        return None
    if abs(score.end - score.start) > max(STILL_SCORE, score.margin) or _loss_gap(run):
        return None
    if "acc" not in name.lower():
        is_guess = score.end < 0.55
    else:
        # Always naming the commonest class, at this accuracy, costs at least this cross-entropy.
        shares = np.clip([score.end, 1 - score.end], 1e-9, 1)
        is_guess = score.end < 1 and loss > NEAR_CONSTANT * -shares @ np.log(shares)
    return f"and {name} stayed near {score.end:.3g}" if is_guess else None


def _loss_gap(run: _Run) -> bool:
    if run.train is None:
        return False
    gap = run.val.end - run.train.end
    learned = run.origin - run.train.end
    return gap > max(WIDE * abs(run.val.end), NOT_TINY * learned, run.val.margin / 2)


def _score_gap(run: _Run) -> str | None:
    """Class weights and penalties can hide a gap in the losses, but not in accuracy or AUC."""
    if run.score is None or run.train_score is None:
        return None
    if run.train_score.end - run.score.end <= max(WIDE_SCORE, run.score.margin / 2):
        return None
    name = run.curves.ranking_name
    return f"{name} is {run.score.end:.3g}, against {run.train_score.end:.3g} in training"


def _large_gap(run: _Run) -> Finding | None:
    val, scores = run.val, _score_gap(run)
    if not (scores or _loss_gap(run)):
        return None
    # Under class weights, validation loss can fall fast while the ranking gets no better.
    score_is_flat = scores and run.score and -run.score.recent_fall < STILL_SCORE
    if val.exceeds(val.recent_fall, CREEP) and not score_is_flat:
        return None
    evidence = f"Validation loss is near {val.end:.3g}"
    if val.is_falling:
        evidence = _recent_fall(run)
    if run.train is not None:
        evidence += f", while training loss is near {run.train.end:.3g}"
    if scores and not _loss_gap(run):
        return Finding(Verdict.LARGE_GAP, f"{scores}. {evidence}.")
    return Finding(Verdict.LARGE_GAP, f"{evidence}; {scores}." if scores else f"{evidence}.")


def _recent_fall(run: _Run) -> str:
    val = run.val
    return (
        f"Validation loss fell from about {val.end + val.recent_fall:.4g} to {val.end:.4g} "
        f"since {run.curves.when(-1 - val.recent)}"
    )


def _risen(run: _Run, turn: int) -> Finding:
    val, train = run.val, run.train
    rise = val.end - val.raw[turn]
    evidence = (
        f"Validation loss rose from {val.raw[turn]:.4g} at {run.curves.when(turn)} "
        f"to about {val.end if val.window == 1 else np.median(val.raw[-3:]):.3g}"
    )
    training = ""
    if train is not None:
        if train.end - train.smooth[turn] > rise / 2:
            return unsure(
                f"{evidence}, but training loss rose too, to about {train.end:.3g}: "
                "training is unstable.",
                "Lower the learning rate.",
            )
        training = f", while training loss went from {train.raw[turn]:.3g} to {train.raw[-1]:.3g}"
    recovered = val.smooth[turn:].max() - val.end
    if recovered > rise / 2 and val.exceeds(val.recent_fall, MATERIAL_RISE):
        return unsure(
            f"{evidence}, but it is falling again.", "Train longer, to see where it settles."
        )
    holds, ranking = _ranking(run, turn)
    verdict = Verdict.OVERCONFIDENT if holds else Verdict.OVERFITTING
    return Finding(verdict, f"{evidence}{training}{ranking}.", int(run.curves.times[turn]))


def _ranking(run: _Run, turn: int) -> tuple[bool, str]:
    """Whether the model lost only its calibration, and the evidence either way."""
    score, name = run.score, run.curves.ranking_name
    if score is not None:
        peak = score.smooth.max()
        if peak - score.end > max(MATERIAL_RISE * (1 - peak), score.jitter):
            end = min(score.end, score.raw[-1])
            return False, f"; {name} fell from {score.raw.max():.3g} to {end:.3g}"
    calibrated = Trend.if_known(run.curves.calibrated)
    if calibrated is not None:
        if calibrated.end > calibrated.smooth[turn] * (1 + MATERIAL_RISE):
            return False, ""
        return True, f"; yet after temperature scaling it held up, near {calibrated.end:.3g}"
    if score is not None:
        return True, f"; yet {name} held up, near {score.end:.3g}"
    return False, ""


def _level(run: _Run) -> Finding:
    val = run.val
    learned = max(val.start, run.origin) - val.end
    may_rise = val.rise > max(MATERIAL_RISE * abs(val.end), val.margin / 2, learned / 4)
    if may_rise or val.jitter > TOO_NOISY * max(abs(val.end), learned / 2):
        return unsure(
            f"Validation loss jumps by about {val.jitter:.2g} around {val.end:.3g}, "
            "which could hide a trend.",
            "Lower the learning rate, or validate on more examples.",
        )
    # The first epoch may do all the learning, and validation then starts at its plateau.
    began_high = run.train is not None and run.train.exceeds(run.origin - run.train.end, NOT_TINY)
    if not val.exceeds(learned if began_high else val.start - val.end, MATERIAL_RISE):
        return unsure(
            f"{run.levels}, about where validation began: the model had already converged, "
            "or it learned nothing that carries over.",
            "Pass `target_loss`, the loss that the model should reach, to tell which.",
        )
    evidence = f"{run.levels}; no lasting rise stands out from the noise."
    if run.train is not None:
        gap, fall = val.end - run.train.end, run.origin - run.train.end
        if WIDE * abs(val.end) < gap <= NOT_TINY * fall:
            evidence += f" The gap is small beside the fall from {run.origin:.3g}."
    return Finding(Verdict.GOOD_FIT, evidence)
