"""From curves to a verdict. `find_verdict` tries the rules in order."""

import dataclasses
import math

import numpy as np

from kerasreg.diagnosis.curves import Curves
from kerasreg.diagnosis.trend import MATERIAL_FALL, MATERIAL_RISE, Trend
from kerasreg.diagnosis.verdicts import Finding, Verdict, unsure

MIN_EPOCHS = 5
# Training has diverged when its loss has grown by this factor.
EXPLOSION = 2.0
# Jitter of this share of the validation loss could hide a trend.
TOO_NOISY = 0.2
# A large gap is over this share of the validation loss, which is then 1.5 times the training loss.
WIDE = 1 / 3
# A large gap is also over this share of how far training loss has fallen.
NOT_TINY = 0.1
# Cross-entropies this far apart make a large gap: the perplexity is twice as high.
WIDE_NATS = math.log(2)
# The cross-entropy of a guess among 270,000 tokens. A loss that starts higher is of another kind.
MOST_NATS = 12.5
# Accuracy or AUC that is this much higher in training makes a large gap, whatever the losses.
WIDE_SCORE = 0.1
# Validation loss that falls by less than this share in a run's last quarter will not close a gap.
CREEP = 0.1
# Accuracy or AUC that changes by less than this has not moved.
STILL_SCORE = 0.02
# A loss above this share of a constant prediction's is hardly better than that prediction.
NEAR_CONSTANT = 0.9
# Accuracy or AUC up to this may be a guess between two classes.
NEAR_CHANCE = 0.6


@dataclasses.dataclass(frozen=True)
class RunTrends:
    """The finite part of a run's curves, and the trend of each."""

    curves: Curves
    val: Trend
    train: Trend | None
    score: Trend | None
    train_score: Trend | None
    # Where training loss began.
    origin: float

    @property
    def levels(self) -> str:
        text = f"Validation loss levelled off near {self.val.end:.3g}"
        return text + (f", with training loss near {self.train.end:.3g}" if self.train else "")

    @classmethod
    def of(cls, curves: Curves) -> RunTrends:
        assert curves.val is not None
        zero = _zero([curve for curve in (curves.train, curves.val) if curve is not None])
        val, train = Trend.of(curves.val, zero), Trend.if_known(curves.train, zero)
        starts = ((train or val).start, curves.first_train)
        return cls(
            curves,
            val,
            train,
            score=Trend.if_known(curves.ranking),
            train_score=Trend.if_known(curves.train_ranking),
            origin=max(start for start in starts if start is not None),
        )

    @property
    def recent_fall(self) -> str:
        val = self.val
        if val.recent_fall <= MATERIAL_FALL * val.least_size:
            lowest = int(val.raw.argmin())
            return (
                f"Validation loss is still setting new lows: {val.raw[lowest]:.4g} at "
                f"{self.curves.when(lowest)}, against {val.raw[: -val.recent].min():.4g} up to "
                f"{self.curves.when(-1 - val.recent)}"
            )
        return (
            f"Validation loss fell from about {val.end + val.recent_fall:.4g} to {val.end:.4g} "
            f"since {self.curves.when(-1 - val.recent)}"
        )


def _is_negative(loss: np.ndarray) -> bool:
    """Whether a loss goes below zero by more than rounding."""
    return bool(loss.min() < -1e-6 * abs(loss.max()))


def _zero(losses: list[np.ndarray]) -> float:
    """The value from which shares of a loss are measured.

    A loss that goes negative has no natural zero. It gets one a little below its lowest value,
    by a share of how far it fell after its steep start.
    """
    if not any(map(_is_negative, losses)):
        return 0.0
    lowest = min(loss.min() for loss in losses)
    highest = max(loss[max(len(loss) // 10, 1) :].max() for loss in losses)
    return float(lowest - (highest - lowest) / 2)


def find_verdict(curves: Curves, constant_loss: float | None, target_loss: float | None) -> Finding:
    """The finding of the first rule that fits."""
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
            wants_epochs=True,
        )
    if not curves.val[finite].any():
        return unsure(
            "Validation loss is exactly 0 throughout, so it was probably not computed.",
            "Check that the validation data is not empty, and that the loss suits the labels.",
        )
    run = RunTrends.of(curves.where(finite))
    shortfall = _shortfall(run, constant_loss, target_loss)
    is_stuck = shortfall is not None and not (run.train or run.val).is_falling
    turn = run.val.turn
    if turn is not None and not is_stuck:
        return _rise(run, turn)
    gap = _gap(run)
    if gap and shortfall is None:
        return gap
    # Coming down from a spike is no improvement.
    if run.val.is_falling and run.val.rise <= WIDE * run.val.size:
        return Finding(Verdict.STILL_IMPROVING, f"{run.recent_fall}.")
    if shortfall is not None:
        return Finding(Verdict.UNDERFITTING, f"{run.levels}, {shortfall}.")
    return _level(run, constant_loss, target_loss)


def _divergence(curves: Curves) -> Finding | None:
    for name, curve in (("Training", curves.train), ("Validation", curves.val)):
        if curve is not None and len(curve) and not np.isfinite(curve[-1]):
            first = int(np.flatnonzero(np.isfinite(curve)).max(initial=-1)) + 1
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
    finite = curves.train[np.isfinite(curves.train)]
    size = start
    if _is_negative(finite):
        size = max(start - finite.min(), 10 * np.median(np.abs(np.diff(finite, prepend=start))))
    if end - start > (EXPLOSION - 1) * size:
        return Finding(Verdict.DIVERGED, f"Training loss grew from {start:.3g} to {end:.3g}.")
    return None


def _level(run: RunTrends, constant_loss: float | None, target_loss: float | None) -> Finding:
    """The finding for a validation loss that neither rises nor falls."""
    val = run.val
    learned = max(val.start, run.origin) - val.end
    may_rise = val.rise > max(MATERIAL_RISE * val.size, val.margin / 2, learned / 4)
    if may_rise or val.jitter > TOO_NOISY * max(val.size, learned / 2):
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
        if WIDE * val.size < gap <= NOT_TINY * fall:
            evidence += f" The gap is small beside the fall from {run.origin:.3g}."
    return Finding(Verdict.GOOD_FIT, evidence)


def _rise(run: RunTrends, turn: int) -> Finding:
    """The finding for a validation loss that has risen from its minimum, at index `turn`."""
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
            f"{evidence}, but it is falling again.",
            "Train longer, to see where it settles.",
            wants_epochs=True,
        )
    holds, ranking = _ranking(run, turn)
    verdict = Verdict.OVERCONFIDENT if holds else Verdict.OVERFITTING
    return Finding(verdict, f"{evidence}{training}{ranking}.", int(run.curves.times[turn]))


def _ranking(run: RunTrends, turn: int) -> tuple[bool, str]:
    """Whether the model lost only its calibration, and the evidence either way."""
    score, name = run.score, run.curves.ranking_name
    if score is not None:
        peak = score.smooth.max()
        if peak - score.end > max(MATERIAL_RISE * (1 - peak), score.jitter):
            end = min(score.end, score.raw[-1])
            return False, f"; {name} fell from {score.raw.max():.3g} to {end:.3g}"
    # No temperature makes up for a model that is right far more often on its training data.
    if scores := _score_gap(run) or _implied_score_gap(run):
        return False, f"; {scores}"
    calibrated = Trend.if_known(run.curves.calibrated)
    if calibrated is not None:
        if calibrated.end > calibrated.smooth[turn] * (1 + MATERIAL_RISE):
            return False, ""
        return True, f"; yet after temperature scaling it held up, near {calibrated.end:.3g}"
    if score is not None:
        return True, f"; yet {name} held up, near {score.end:.3g}"
    return False, ""


def _gap(run: RunTrends) -> Finding | None:
    """The finding for a model that is far better on its training data, and will stay so."""
    val, scores = run.val, _score_gap(run)
    if not (scores or _has_loss_gap(run)):
        return _perplexity_gap(run)
    # A loss that swings down to the training loss has no lasting gap.
    lowest = val.raw[-1 - val.recent :].min()
    if val.jitter > TOO_NOISY * val.size and run.train and lowest <= run.train.end:
        return None
    # Detectors, and models on augmented data, gain in mAP or accuracy long after a gap has opened.
    if not scores and val.is_falling and run.score and -run.score.recent_fall > STILL_SCORE:
        return None
    # Under class weights, validation loss can fall fast while the ranking gets no better.
    score_is_flat = scores and run.score and -run.score.recent_fall < STILL_SCORE
    if val.exceeds(val.recent_fall, CREEP) and not score_is_flat:
        return None
    evidence = f"Validation loss is near {val.end:.3g}"
    if val.is_falling:
        evidence = run.recent_fall
    if run.train is not None:
        evidence += f", while training loss is near {run.train.end:.3g}"
    if scores and not _has_loss_gap(run):
        return Finding(Verdict.LARGE_GAP, f"{scores}. {evidence}.")
    return Finding(Verdict.LARGE_GAP, f"{evidence}; {scores}." if scores else f"{evidence}.")


def _perplexity_gap(run: RunTrends) -> Finding | None:
    """A cross-entropy is a logarithm, so at several nats a small ratio hides a large gap."""
    val, train, curves = run.val, run.train, run.curves
    if train is None or not curves.may_be_nats or val.zero or max(run.origin, val.end) > MOST_NATS:
        return None
    # The callback calibrates a classifier, so a loss that it only measured is of another kind.
    if curves.like_for_like and curves.calibrated is None and curves.ranking is None:
        return None
    least = max(WIDE_NATS, val.end / 8, NOT_TINY * (run.origin - train.end), val.margin / 2)
    if val.end - train.end <= least or val.recent_fall > max(CREEP, val.margin):
        return None
    return Finding(
        Verdict.LARGE_GAP,
        f"Validation loss is near {val.end:.3g}, while training loss is near {train.end:.3g}. "
        f"If they are cross-entropies, that is a perplexity of {math.exp(val.end):,.1f} against "
        f"{math.exp(train.end):,.1f}.",
    )


def _has_loss_gap(run: RunTrends) -> bool:
    if run.train is None:
        return False
    gap = run.val.end - run.train.end
    learned = run.origin - run.train.end
    return gap > max(WIDE * run.val.size, NOT_TINY * learned, run.val.margin / 2)


def _score_gap(run: RunTrends) -> str | None:
    """Evidence of a gap in accuracy or AUC, which class weights and penalties cannot hide."""
    if run.score is None or run.train_score is None:
        return None
    if run.train_score.end - run.score.end <= max(WIDE_SCORE, run.score.margin / 2):
        return None
    name = run.curves.ranking_name
    return f"{name} is {run.score.end:.3g}, against {run.train_score.end:.3g} in training"


def _implied_score_gap(run: RunTrends) -> str | None:
    """The same evidence where training accuracy is not logged. Each error costs ln 2 or more."""
    score, name = run.score, run.curves.ranking_name or ""
    if score is None or run.train is None or run.train_score is not None or "acc" not in name:
        return None
    is_cross_entropy = run.curves.may_be_nats and run.val.end >= math.log(2) * (1 - score.end)
    least = 1 - run.train.end / math.log(2)
    if not is_cross_entropy or run.val.zero or least - score.end <= WIDE_SCORE:
        return None
    return f"{name} is {score.end:.3g}, while so low a training loss implies {least:.2g} or more"


def _shortfall(
    run: RunTrends, constant_loss: float | None, target_loss: float | None
) -> str | None:
    """Evidence that the model does not even fit its training data, if there is any."""
    if _score_gap(run):
        return None
    # Dropout inflates the logged training loss, so both losses must miss the reference.
    loss = min((run.train or run.val).end, run.val.end)
    if target_loss is not None and loss > target_loss:
        return f"above the target of {target_loss:.4g}"
    if constant_loss is None:
        return _guessing(run, loss) if target_loss is None else None
    if loss - run.val.zero > NEAR_CONSTANT * (constant_loss - run.val.zero):
        return f"while a constant prediction scores {constant_loss:.4g}"
    return None


def _guessing(run: RunTrends, loss: float) -> str | None:
    """Evidence from a classifier's logs alone that it does no better than a guess."""
    score, name = run.score, run.curves.ranking_name or ""
    if score is None:
        for classes in range(2, 11):
            ends = np.array([run.val.end, (run.train or run.val).end])
            if np.allclose(ends, math.log(classes), rtol=0.005, atol=0):
                return f"which is ln {classes}, the cross-entropy of a guess at {classes} classes"
        return None
    if np.ptp(score.smooth[1:]) > max(STILL_SCORE, 1.5 * score.margin) or _has_loss_gap(run):
        return None
    is_accuracy = "acc" in name.lower()
    if "map" in name.lower().split("_"):
        is_guess = score.end < STILL_SCORE
    elif is_accuracy and score.end > NEAR_CHANCE:
        is_guess = _names_one_class(run, score, loss)
    else:
        is_guess = score.end <= NEAR_CHANCE and (
            not is_accuracy or run.val.end > _least_loss(score)
        )
    return f"and {name} stayed near {score.end:.3g}" if is_guess else None


def _names_one_class(run: RunTrends, accuracy: Trend, loss: float) -> bool:
    """Always naming the commonest class gives a high accuracy that does not even jitter."""
    scores = filter(None, (accuracy, run.train_score))
    is_frozen = all(np.ptp(score.smooth[-score.recent :]) < 1e-3 for score in scores)
    return is_frozen and 1 < loss / max(_least_loss(accuracy), 1e-9) < 2.2


def _least_loss(accuracy: Trend) -> float:
    """Just under the least cross-entropy of a constant prediction that has this accuracy."""
    shares = np.clip([accuracy.end, 1 - accuracy.end], 1e-9, 1)
    return float(NEAR_CONSTANT * -shares @ np.log(shares))
