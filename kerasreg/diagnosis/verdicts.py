"""What the rules can find."""

import dataclasses
import enum


class Verdict(enum.StrEnum):
    OVERFITTING = "overfitting"
    OVERCONFIDENT = "overconfident"
    LARGE_GAP = "large_gap"
    UNDERFITTING = "underfitting"
    STILL_IMPROVING = "still_improving"
    GOOD_FIT = "good_fit"
    DIVERGED = "diverged"
    INCONCLUSIVE = "inconclusive"


@dataclasses.dataclass(frozen=True)
class Finding:
    verdict: Verdict
    evidence: str
    # The epoch or step, as `Curves.times` has it, after which validation loss rose for good.
    onset: int | None = None
    # The step that this finding calls for, in place of its verdict's usual ones.
    remedy: str | None = None
    # Whether that step is to train for more epochs.
    wants_epochs: bool = False


def unsure(evidence: str, remedy: str, wants_epochs: bool = False) -> Finding:
    return Finding(Verdict.INCONCLUSIVE, evidence, remedy=remedy, wants_epochs=wants_epochs)
