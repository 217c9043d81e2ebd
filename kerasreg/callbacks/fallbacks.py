"""What the callback had to do without during a `fit`, and why."""

import dataclasses
import enum

from kerasreg._core.keras_internals import KerasChanged


class Feature(enum.StrEnum):
    """What the callback does beyond Keras's, by the name that the report gives it."""

    AVERAGING = "averaging"
    CALIBRATION = "calibration"
    GAP = "true gap"


class Cause(enum.Enum):
    """Why a scorer was given up."""

    FAILED = "it raised an error"
    DISAGREED = "its score differed from Keras's"


@dataclasses.dataclass(frozen=True)
class StepDown:
    """A step down `SCORERS`, from the scorer of this name."""

    scorer: str
    cause: Cause
    detail: str


@dataclasses.dataclass
class Fallbacks:
    # The features that the report must account for.
    wanted: set[Feature] = dataclasses.field(default_factory=set)
    # The features that are an error to skip, until training is under way.
    required: set[Feature] = dataclasses.field(default_factory=set)
    skipped: dict[Feature, str] = dataclasses.field(default_factory=dict)
    # The name of the scorer in use. None where nothing is scored.
    scorer: str | None = None
    step_downs: list[StepDown] = dataclasses.field(default_factory=list)

    def skip(self, reason: str, *features: Feature) -> None:
        for feature in features:
            if feature in self.wanted | self.required:
                self.skipped.setdefault(feature, reason)

    def check_required(self) -> None:
        for feature, reason in self.skipped.items():
            if feature in self.required:
                raise ValueError(f"EarlyStopping was asked for {feature}, but {reason}.")

    def notes(self) -> list[str]:
        """One sentence for each reason that a feature was skipped."""
        sentences = []
        for reason in dict.fromkeys(self.skipped.values()):
            *others, last = [feature for feature, why in self.skipped.items() if why == reason]
            features = f"{', '.join(others)} or {last}" if others else last
            sentences.append(f"No {features}: {reason}.")
        return sentences


def brief(error: BaseException) -> str:
    """An error in a few words, for a note."""
    if isinstance(error, KerasChanged):
        return str(error)
    lines = [line.strip() for line in str(error).splitlines() if line.strip()]
    return f"{type(error).__name__}: {lines[0][:120] if lines else ''}"
