"""What to try next, given a verdict and what is known of the model."""

from kerasreg.diagnosis.model_facts import ModelFacts
from kerasreg.diagnosis.remedies import enlarge, regularise, relax
from kerasreg.diagnosis.rules import Finding, Verdict


def advise(finding: Finding, facts: ModelFacts, epochs: int, calibrated: bool) -> list[str]:
    """Steps to take, the most promising first. `epochs` is how many have run."""
    longer = f"`model.fit(..., epochs={2 * max(epochs, 1)})`"
    match finding.verdict:
        case Verdict.OVERFITTING:
            return [*regularise(facts), "More training data helps most, if you can get it."]
        case Verdict.OVERCONFIDENT if calibrated:
            return regularise(facts)
        case Verdict.OVERCONFIDENT:
            calibrate = (
                "Let the callback calibrate the model and train on: "
                "`kerasreg.callbacks.EarlyStopping(validation_data=(x_val, y_val))`."
            )
            return [calibrate, *regularise(facts)[:1]]
        case Verdict.UNDERFITTING:
            return [
                *relax(facts),
                enlarge(facts),
                f"Train longer, {longer}, or try another learning rate.",
                "Look for better features, and check that the inputs are scaled.",
            ]
        case Verdict.STILL_IMPROVING:
            return [f"Train longer: {longer}."]
        case Verdict.DIVERGED:
            return [
                "Divide the learning rate by 10, or clip: `keras.optimizers.Adam(clipnorm=1.0)`.",
                "Check the data for NaN and for unscaled features.",
            ]
        case Verdict.GOOD_FIT:
            return ["Nothing needs fixing. `kerasreg.tune` may still find a little more."]
    return [finding.remedy or "Train longer."]
