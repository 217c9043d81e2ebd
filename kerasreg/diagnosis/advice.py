"""What to try next, given a verdict and what is known of the model."""

from kerasreg.diagnosis.curves import Curves
from kerasreg.diagnosis.model_facts import ModelFacts
from kerasreg.diagnosis.remedies import enlarge, regularise, relax
from kerasreg.diagnosis.verdicts import Finding, Verdict

CHECK_SPLIT = (
    "Check that training and validation data come from one source, and are prepared alike."
)
_MORE_DATA = "More training data helps most, if you can get it."
_FEATURES = "Look for better features, and check that the inputs are scaled."
_CHECK_DATA = "Check the data for NaN and for unscaled features."
_REGULARISE = "Add dropout or weight decay, or augment the training data."
# For logs of Lightning and Hugging Face, whose models no Keras call can help.
_IN_WORDS = {
    Verdict.OVERFITTING: ["Keep the best checkpoint, not the last.", _REGULARISE, _MORE_DATA],
    Verdict.OVERCONFIDENT: ["Calibrate the model, by temperature scaling.", _REGULARISE],
    Verdict.LARGE_GAP: [_REGULARISE, _MORE_DATA],
    Verdict.UNDERFITTING: ["Try another learning rate, or a larger model.", _FEATURES],
    Verdict.STILL_IMPROVING: ["Train longer."],
    Verdict.DIVERGED: ["Divide the learning rate by 10, or clip the gradients.", _CHECK_DATA],
    Verdict.GOOD_FIT: ["The curves show nothing to fix."],
}


def advise(finding: Finding, facts: ModelFacts, curves: Curves, by_callback: bool) -> list[str]:
    """Steps to take, the most promising first. The callback's users are not sent to it."""
    if finding.remedy:
        return [finding.remedy]
    if not curves.from_keras:
        return _IN_WORDS[finding.verdict]
    longer = f"`model.fit(..., epochs={2 * (int(curves.epochs.max(initial=0)) + 1)})`"
    callback = "`kerasreg.callbacks.EarlyStopping()`"
    match finding.verdict:
        case Verdict.OVERFITTING if not by_callback:
            keep = f"End with the best epoch's weights: give `fit` {callback}."
            return [*regularise(facts), keep, _MORE_DATA]
        case Verdict.OVERCONFIDENT if not by_callback and curves.calibrated is None:
            calibrate = f"Calibrate the model and train on: give `fit` {callback}."
            return [calibrate, *regularise(facts)[:1]]
        case Verdict.OVERCONFIDENT:
            return regularise(facts)
        case Verdict.OVERFITTING | Verdict.LARGE_GAP:
            return [*regularise(facts), _MORE_DATA]
        case Verdict.UNDERFITTING:
            retry = f"Try another learning rate, or train longer: {longer}."
            return [*relax(facts), enlarge(facts), retry, _FEATURES]
        case Verdict.STILL_IMPROVING:
            return [f"Train longer: {longer}."]
        case Verdict.DIVERGED:
            return [
                "Divide the learning rate by 10, or clip: `keras.optimizers.Adam(clipnorm=1.0)`.",
                _CHECK_DATA,
            ]
    return ["The curves show nothing to fix. `kerasreg.tune` may still find a little more."]
