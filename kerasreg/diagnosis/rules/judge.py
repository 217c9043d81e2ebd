"""Tries the rules in order. The first that fits gives the verdict."""

import numpy as np

from kerasreg.diagnosis.curves import Curves
from kerasreg.diagnosis.rules.gap import NOT_TINY, WIDE, judge_gap
from kerasreg.diagnosis.rules.rise import judge_rise
from kerasreg.diagnosis.rules.run import Run
from kerasreg.diagnosis.rules.shortfall import find_shortfall
from kerasreg.diagnosis.rules.trend import MATERIAL_RISE
from kerasreg.diagnosis.verdicts import Finding, Verdict, unsure

MIN_EPOCHS = 5
EXPLOSION = 2.0
TOO_NOISY = 0.2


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
    run = Run.of(curves.where(finite))
    shortfall = find_shortfall(run, constant_loss, target_loss)
    is_stuck = shortfall is not None and not (run.train or run.val).is_falling
    turn = run.val.turn
    if turn is not None and not is_stuck:
        return judge_rise(run, turn)
    gap = judge_gap(run)
    if gap and shortfall is None:
        return gap
    # Coming down from a spike is no improvement.
    if run.val.is_falling and run.val.rise <= WIDE * abs(run.val.end):
        return Finding(Verdict.STILL_IMPROVING, f"{run.recent_fall}.")
    if shortfall is not None:
        return Finding(Verdict.UNDERFITTING, f"{run.levels}, {shortfall}.")
    return _level(run, constant_loss, target_loss)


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


def _level(run: Run, constant_loss: float | None, target_loss: float | None) -> Finding:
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
    has_learned = val.exceeds(learned if began_high else val.start - val.end, MATERIAL_RISE)
    if constant_loss is not None and val.end >= constant_loss:
        evidence = (
            f"{run.levels}: it is no better than a constant prediction's {constant_loss:.4g}."
        )
        return Finding(Verdict.LARGE_GAP, evidence)
    if not has_learned and constant_loss is None and target_loss is None:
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
