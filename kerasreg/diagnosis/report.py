"""The diagnosis that users read."""

import dataclasses
import math
import textwrap
from collections.abc import Sequence
from typing import Any

import numpy as np

from kerasreg.diagnosis import html, plot
from kerasreg.diagnosis.advice import advise
from kerasreg.diagnosis.curves import Curves
from kerasreg.diagnosis.model_facts import ModelFacts
from kerasreg.diagnosis.rules import Verdict, judge


@dataclasses.dataclass(frozen=True, repr=False)
class Diagnosis:
    """What happened in a run and what to try next. Print it, plot it or show it in a notebook.

    Epochs are zero-based in attributes, and count from one in text and pictures.

    Attributes:
        verdict: Compares equal to `"overfitting"`, `"overconfident"`, `"underfitting"`,
            `"still_improving"`, `"good_fit"`, `"diverged"` or `"inconclusive"`.
        evidence: The figures behind the verdict.
        best_epoch: The epoch that the callback chose, or the lowest validation loss of a history.
        onset_epoch: The epoch after which validation loss rose for good, or None.
        gap: Validation minus training loss at the last epoch, or None.
        stop_reason: Why training ended, or None for a history.
        restored: Which weights the callback put back, or None.
        advice: Steps to take, one a line, starting with any fault found in the model.
        notes: Steps that were skipped and why, and other cautions.
        curves: The curves that were judged.
    """

    verdict: Verdict
    evidence: str
    best_epoch: int | None
    onset_epoch: int | None
    gap: float | None
    stop_reason: str | None
    restored: str | None
    advice: str
    notes: tuple[str, ...]
    curves: Curves = dataclasses.field(compare=False)

    def to_dict(self) -> dict[str, Any]:
        """Everything but the curves, ready for JSON."""
        fields = {name: value for name, value in vars(self).items() if name != "curves"}
        return {**fields, "verdict": self.verdict.value, "notes": list(self.notes)}

    def plot(self, ax: Any = None) -> Any:
        """Draws the curves, gap, onset, best epoch and stop. Takes and returns Matplotlib axes."""
        return plot.draw(self, ax)

    @property
    def title(self) -> str:
        return self.verdict.replace("_", " ")

    def rows(self) -> list[tuple[str, str]]:
        """The report's labelled lines."""
        gap = None
        if self.gap is not None:
            gap = f"{self.gap:.4g} at the last epoch"
            if not self.curves.like_for_like:
                gap += " (training loss as logged, with dropout on)"
        rows = [
            ("Evidence", self.evidence),
            ("Best", None if self.restored else _ordinal(self.best_epoch)),
            ("Onset", _ordinal(self.onset_epoch)),
            ("Gap", gap),
            ("Stopped", self.stop_reason),
            ("Restored", self.restored),
            *[("Note", note) for note in self.notes],
            *[("Next", step) for step in self.advice.splitlines()],
        ]
        return [(label, text) for label, text in rows if text]

    def __repr__(self) -> str:
        lines = [
            textwrap.fill(text, 100, initial_indent=f"  {label:<11}", subsequent_indent=" " * 13)
            for label, text in self.rows()
        ]
        return "\n".join([f"Diagnosis: {self.title}", *lines])

    def _repr_html_(self) -> str:
        return html.render(self)


def _ordinal(epoch: int | None) -> str | None:
    return None if epoch is None else f"epoch {epoch + 1}"


def build_diagnosis(
    curves: Curves,
    facts: ModelFacts,
    *,
    best_epoch: int | None = None,
    stop_reason: str | None = None,
    restored: str | None = None,
    notes: Sequence[str] = (),
    constant_loss: float | None = None,
    target_loss: float | None = None,
) -> Diagnosis:
    judged = curves.where(curves.epochs >= facts.ramp_end)
    if len(judged.epochs) < len(curves.epochs):
        notes = [*notes, f"Epochs up to {facts.ramp_end} ramp up a KL penalty and are not judged."]
    finding = judge(judged, constant_loss, target_loss)
    if best_epoch is None and judged.val is not None and np.isfinite(judged.val).any():
        lowest = np.argmin(np.where(np.isfinite(judged.val), judged.val, np.inf))
        best_epoch = int(judged.epochs[lowest])
    gap = math.nan
    if curves.val is not None and curves.train is not None and len(curves.epochs):
        gap = float(curves.val[-1]) - float(curves.train[-1])
    epochs_run = int(curves.epochs.max(initial=-1)) + 1
    steps = advise(finding, facts, epochs_run, calibrated=curves.calibrated is not None)
    return Diagnosis(
        verdict=finding.verdict,
        evidence=finding.evidence,
        best_epoch=best_epoch,
        onset_epoch=finding.onset_epoch,
        gap=gap if math.isfinite(gap) else None,
        stop_reason=stop_reason,
        restored=restored,
        advice="\n".join([*facts.faults, *steps]),
        notes=tuple(notes),
        curves=curves,
    )
