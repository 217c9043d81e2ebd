"""A validation loss that has risen from its minimum."""

import numpy as np

from kerasreg.diagnosis.rules.run import Run
from kerasreg.diagnosis.rules.trend import MATERIAL_RISE, Trend
from kerasreg.diagnosis.verdicts import Finding, Verdict, unsure


def judge_rise(run: Run, turn: int) -> Finding:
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


def _ranking(run: Run, turn: int) -> tuple[bool, str]:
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
