"""Which of the callback's steps were skipped, and why."""

import dataclasses


@dataclasses.dataclass
class Skips:
    """`insisted` names the steps that are an error to skip, until training is under way."""

    wanted: set[str]
    insisted: set[str]
    reasons: dict[str, str] = dataclasses.field(default_factory=dict)

    def skip(self, reason: str, *steps: str) -> None:
        for step in steps:
            if step in self.insisted:
                raise ValueError(f"EarlyStopping was asked for {step}, but {reason}.")
            if step in self.wanted:
                self.reasons.setdefault(step, reason)

    def notes(self) -> list[str]:
        """One sentence for each reason."""
        sentences = []
        for reason in dict.fromkeys(self.reasons.values()):
            *others, last = [step for step in self.reasons if self.reasons[step] == reason]
            steps = f"{', '.join(others)} or {last}" if others else last
            sentences.append(f"No {steps}: {reason}.")
        return sentences
