"""What to try next, given a verdict and what is known of the model and its data."""

import dataclasses
import math

import numpy as np

from kerasreg.diagnosis import remedies
from kerasreg.diagnosis.curves import Curves
from kerasreg.diagnosis.data_faults import DataFaults
from kerasreg.diagnosis.model_facts import ModelFacts
from kerasreg.diagnosis.remedies import Measurements, Remedy
from kerasreg.diagnosis.rules import WIDE
from kerasreg.diagnosis.verdicts import Finding, Verdict

_OVERFITS = (Verdict.OVERFITTING, Verdict.OVERCONFIDENT, Verdict.LARGE_GAP)
_LEARNS_BADLY = (Verdict.DIVERGED, Verdict.UNDERFITTING, Verdict.STILL_IMPROVING)
# A first epoch whose loss is this many times a constant prediction's began far from the targets.
_FAR_OFF = 3.0
# A flip that multiplies a regression's loss by this much has moved what the targets describe.
_MOVES_TARGETS = 2.0

_ANEW = "Build the model anew, and train it"
_NOTHING = "The curves show nothing to fix."
_CHECK_DATA = "Check the data for NaN and for unscaled features."
_COMPARE = "Compare runs with weight decay, or with augmentation that keeps the labels true."
_CALLBACK = "give `fit` `kerasreg.callbacks.EarlyStopping()`, which also measures a remedy."
# For logs of other libraries, whose models no Keras call can help.
_IN_WORDS = {
    Verdict.OVERFITTING: ["Keep the best checkpoint, not the last.", _COMPARE],
    Verdict.OVERCONFIDENT: ["Calibrate the model, by temperature scaling."],
    Verdict.LARGE_GAP: [_COMPARE],
    Verdict.UNDERFITTING: ["Try another learning rate, or a larger model."],
    Verdict.STILL_IMPROVING: ["Train longer."],
    Verdict.DIVERGED: ["Divide the learning rate by 10, or clip the gradients.", _CHECK_DATA],
    Verdict.GOOD_FIT: [_NOTHING],
}
_FOR_A_HISTORY = {
    Verdict.OVERFITTING: f"End with the best epoch's weights: {_CALLBACK}",
    Verdict.OVERCONFIDENT: f"Calibrate the model and train on: {_CALLBACK}",
    Verdict.LARGE_GAP: f"End with averaged weights: {_CALLBACK}",
}


@dataclasses.dataclass(frozen=True)
class CallbackFindings:
    """What only the callback can know of a run."""

    # The patience that ran out, if that is why training stopped.
    spent_patience: int | None = None
    # Both are None where there was no data to measure on.
    faults: DataFaults | None = None
    measured: Measurements | None = None


@dataclasses.dataclass(frozen=True)
class Advice:
    # The most promising first.
    steps: list[str]
    # The remedy that one of the steps names.
    remedy: Remedy | None = None


def advise(
    finding: Finding,
    curves: Curves,
    facts: ModelFacts,
    constant_loss: float | None,
    found: CallbackFindings | None,
) -> Advice:
    """`found` is None for a history or a log."""
    faults = found.faults if found and found.faults else DataFaults()
    faults = _shown(faults, finding.verdict, curves, constant_loss or math.inf)
    causes = [text for text in dataclasses.astuple(faults) if text]
    measured = found.measured if found else None
    if causes and not (faults.not_finite and finding.verdict in _OVERFITS):
        # A gap that has another cause would give a remedy the wrong strength. Moves have none.
        moves = measured.trials.moves if measured and causes == [faults.wild_scale] else ()
        if not (moves and measured) or facts.recipe is not None:
            return Advice(causes)
        remedy = Remedy({}, moves)
        return Advice([*causes, _remedy_step(remedy, curves, facts, measured)], remedy)
    difference = _gap_from_the_start(curves, finding.verdict, constant_loss)
    if difference:
        return Advice([*causes, difference])
    advice = _for_the_verdict(finding, curves, facts, found)
    return Advice([*causes, *advice.steps], advice.remedy)


def _shown(faults: DataFaults, verdict: Verdict, curves: Curves, constant: float) -> DataFaults:
    """The faults in the data whose symptoms the run shows. One that is not finite needs none."""
    began_far_off = (curves.first_train or 0) > _FAR_OFF * constant
    val, train = (np.empty(0) if curve is None else curve for curve in (curves.val, curves.train))
    has_both = len(val) > 0 and len(train) > 0
    exploded = has_both and not val.min() < _FAR_OFF * min(constant, train[0])
    parted_early = has_both and (val - train > 0.1 * np.abs(val))[:3].any()
    return DataFaults(
        faults.not_finite,
        faults.wild_scale if began_far_off or verdict in _LEARNS_BADLY else None,
        faults.constant_column if exploded else None,
        faults.other_labels if parted_early else None,
    )


def _gap_from_the_start(curves: Curves, verdict: Verdict, constant: float | None) -> str | None:
    """A model cannot have memorised its data in the first epochs as well as in the last."""
    if curves.train is None or curves.val is None or verdict is Verdict.DIVERGED:
        return None
    curves = curves.where(np.isfinite(curves.train) & np.isfinite(curves.val))
    assert curves.train is not None and curves.val is not None
    if len(curves.epochs) < 3 or curves.epochs[0] != 0 or curves.train.min() < 0:
        return None
    if curves.train_logged is not None and not curves.train_logged[0]:
        return None
    if curves.val[0] < (constant or 0):
        return None  # It already beats a constant, so it may have been trained before.
    gaps, sizes = curves.val - curves.train, np.abs(curves.val)
    # A sample's loss can be a third off by chance. The mean over a whole epoch cannot.
    first = max(curves.train[0], curves.first_train or -math.inf)
    began_wide = curves.val[0] - first > WIDE * sizes[0] and gaps[:3].min() > WIDE * sizes[:3].min()
    if not (began_wide and np.median(gaps[-3:]) > WIDE * np.median(sizes[-3:])):
        return None
    losses = f"{curves.val[0]:.3g} against {first:.3g}"
    return (
        f"The two sets may differ: the gap is there from the first epoch, {losses}. Unless the "
        "model was trained before, check that they come from one source, and are prepared alike."
    )


def _for_the_verdict(
    finding: Finding, curves: Curves, facts: ModelFacts, found: CallbackFindings | None
) -> Advice:
    verdict, measured = finding.verdict, found.measured if found else None
    patience = found.spent_patience if found else None
    if not curves.from_keras:
        return Advice([finding.remedy] if finding.remedy else _IN_WORDS[verdict])
    if verdict is Verdict.DIVERGED:
        clip = "Divide the learning rate by 10, or clip: `keras.optimizers.Adam(clipnorm=1.0)`."
        unchecked = [] if found and found.faults else [_CHECK_DATA]
        return Advice([finding.remedy] if finding.remedy else [clip, *unchecked])
    longer = f"Train longer: `model.fit(..., epochs={2 * _epochs_run(curves)})`."
    if verdict is Verdict.UNDERFITTING:
        return _for_underfitting(facts, [] if patience is not None else [longer])
    if verdict is Verdict.STILL_IMPROVING and patience is None:
        return Advice([longer])
    advice = _measured_advice(curves, facts, measured) if measured else Advice([])
    if advice.steps:
        return advice
    if patience is not None and (verdict is Verdict.STILL_IMPROVING or finding.wants_epochs):
        callback = f"kerasreg.callbacks.EarlyStopping(patience={max(2 * patience, 10)})"
        return Advice([f"Patience ran out before the curves settled. Wait longer: `{callback}`."])
    if finding.remedy:
        return Advice([finding.remedy])
    if verdict is Verdict.GOOD_FIT:
        return Advice([_NOTHING])
    return Advice([_why_no_remedy(facts, measured) if found else _FOR_A_HISTORY[verdict]])


def _for_underfitting(facts: ModelFacts, longer: list[str]) -> Advice:
    grow = 'Add capacity, such as a hidden `keras.layers.Dense(128, activation="relu")`.'
    if facts.widest is not None:
        name, width = facts.widest
        grow = f"Add capacity: widen '{name}' from {width} to {max(4 * width, 32)}, or add a layer."
    remedy = remedies.weaker(facts)
    less = [f"Regularise less. {_ANEW} `{remedy.code}`"] if remedy else []
    return Advice([*less, grow, "Try another learning rate.", *longer])


def _measured_advice(curves: Curves, facts: ModelFacts, measured: Measurements) -> Advice:
    choose = remedies.choose if facts.recipe is None else remedies.next_step
    remedy = choose(facts, measured)
    steps = [_remedy_step(remedy, curves, facts, measured)] if remedy else []
    flips = [trial.ratio for trial in measured.trials.made if "flips" in trial.name]
    has_places = measured.regresses and max(flips, default=0) > _MOVES_TARGETS
    if (facts.returns_pictures or has_places) and measured.gap_share >= remedies.SMALL_GAP:
        steps.append(
            "The targets move with the image. Flip and shift both together, in the input pipeline."
        )
    return Advice(steps, remedy)


def _remedy_step(remedy: Remedy, curves: Curves, facts: ModelFacts, measured: Measurements) -> str:
    action = _ANEW
    if "ensemble" in remedy.arguments:
        action = "Train an ensemble that shares its weights:"
    elif facts.recipe is not None:
        action = f"Change the recipe. {action}"
    slowdown = remedy.slowdown if facts.recipe is None or remedy.moves else 2
    epochs = 10 * math.ceil(slowdown * _epochs_run(curves) / 10)
    gap = f"Training loss is {measured.gap_share:.0%} below validation loss."
    return f"{action} `{remedy.code}` Allow about {epochs} epochs. {gap} {measured.trials}".strip()


def _why_no_remedy(facts: ModelFacts, measured: Measurements | None) -> str:
    if measured is None:
        return "No remedy could be measured, so none is advised."
    if facts.recipe is not None:
        return "Keep the recipe as it is: nothing that was measured calls for a change."
    if measured.gap_share < remedies.SMALL_GAP:
        return "Nothing more: the restored weights are from before the gap opened."
    return "Keep the restored weights: no further remedy is known to help this kind of model."


def _epochs_run(curves: Curves) -> int:
    return int(curves.epochs.max(initial=0)) + 1
