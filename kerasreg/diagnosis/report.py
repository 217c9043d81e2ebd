"""The diagnosis that users read."""

import base64
import dataclasses
import html
import io
import re
import textwrap
from collections.abc import Sequence
from typing import Any

import numpy as np

from kerasreg.diagnosis import plot
from kerasreg.diagnosis.advice import CallbackFindings, advise
from kerasreg.diagnosis.curves import Curves
from kerasreg.diagnosis.model_facts import ModelFacts
from kerasreg.diagnosis.remedies import Remedy
from kerasreg.diagnosis.rules import find_verdict
from kerasreg.diagnosis.verdicts import Verdict

_LEVEL = (Verdict.LARGE_GAP, Verdict.UNDERFITTING, Verdict.GOOD_FIT)
# A learning rate that ends below this share of its highest has been cut.
_RATE_CUT = 0.11
_CELL = 'style="text-align:left;vertical-align:top;padding:2px 10px 2px 0"'


@dataclasses.dataclass(frozen=True, repr=False)
class Diagnosis:
    """What happened in a run and what to try next. Print it, plot it or show it in a notebook.

    Epochs are zero-based in attributes, and count from one in text and pictures.

    ```python
    history = model.fit(x, y, validation_data=(x_val, y_val), epochs=20)
    diagnosis = kerasreg.diagnose(history)
    if diagnosis.verdict == "overfitting":
        print("The best epoch was number", diagnosis.best_epoch + 1)
    ```

    Attributes:
        verdict: Compares equal to `"overfitting"`, `"overconfident"`, `"large_gap"`,
            `"underfitting"`, `"still_improving"`, `"good_fit"`, `"diverged"` or `"inconclusive"`.
        evidence: The figures behind the verdict.
        best_epoch: The epoch that the callback chose, or the lowest validation loss of a history.
        onset_epoch: The epoch after which validation loss rose for good, or None.
        gap: Validation minus training loss at the last epoch, or None.
        stop_reason: Why training ended, or None for a history.
        restored: Which weights the callback put back, or None.
        advice: Steps to take, one a line, starting with any fault in the model or the data.
        notes: Steps that were skipped and why, and other cautions.
        curves: The curves that were judged.
        best_step: The step of the lowest validation loss, where a log validates by steps.
        onset_step: The step after which validation loss rose for good, in such a log.
        gain: How the restored weights score beside those that Keras's callback would have
            restored, or None.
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
    best_step: int | None = None
    onset_step: int | None = None
    gain: str | None = None
    _restored_gap: float | None = dataclasses.field(default=None, compare=False)
    _remedy: Remedy | None = dataclasses.field(default=None, compare=False)
    _is_noisy: bool | None = dataclasses.field(default=None, compare=False)

    def to_dict(self) -> dict[str, Any]:
        """Everything but the curves, ready for JSON."""
        names = [field.name for field in dataclasses.fields(self) if field.compare]
        fields = {name: getattr(self, name) for name in names}
        return {**fields, "verdict": self.verdict.value, "notes": list(self.notes)}

    def plot(self, ax: Any = None) -> Any:
        """Draws the curves, gap, onset, best epoch and stop. Takes and returns Matplotlib axes."""
        times = self.curves.times
        marks = {
            "onset": self._onset,
            "restored" if self.restored else "best": self._best,
            "stop": int(times[-1]) if self.stop_reason and len(times) else None,
        }
        return plot.draw(self.curves, self.title, self.evidence, marks, ax)

    @property
    def title(self) -> str:
        return self.verdict.replace("_", " ")

    def rows(self) -> list[tuple[str, str]]:
        """The report's labelled lines."""
        unit = self.curves.unit
        rows = [
            ("Evidence", self.evidence),
            ("Best", None if self.restored or self._best is None else f"{unit} {self._best}"),
            ("Onset", None if self._onset is None else f"{unit} {self._onset}"),
            ("Gap", self._describe_gap()),
            ("Stopped", self.stop_reason),
            ("Restored", self.restored),
            ("Gain", self.gain),
            *[("Note", note) for note in self.notes],
            *[("Next", step) for step in self.advice.splitlines()],
        ]
        return [(label, text) for label, text in rows if text]

    def __repr__(self) -> str:
        lines = [_wrap(label, text) for label, text in self.rows()]
        return "\n".join([f"Diagnosis: {self.title}", *lines])

    def _repr_html_(self) -> str:
        table = "".join(
            f"<tr><th {_CELL}>{label}</th><td {_CELL}>{_as_html(text)}</td></tr>"
            for label, text in self.rows()
        )
        return (
            f'<div style="max-width:760px"><h4>Diagnosis: {self.title}</h4>'
            f"<table>{table}</table>{self._picture_as_html()}</div>"
        )

    def _picture_as_html(self) -> str:
        png = io.BytesIO()
        try:
            plot.save(self.plot, png, dpi=110, format="png")
        except ImportError:
            return ""
        source = "data:image/png;base64," + base64.b64encode(png.getvalue()).decode()
        return f'<img alt="Learning curves" style="max-width:100%" src="{source}">'

    @property
    def _best(self) -> int | None:
        return _as_shown(self.best_epoch, self.best_step)

    @property
    def _onset(self) -> int | None:
        return _as_shown(self.onset_epoch, self.onset_step)

    def _describe_gap(self) -> str | None:
        if self.gap is None:
            return None
        text = f"{self.gap:.4g} at {self.curves.when(-1)}"
        if self._restored_gap is not None:
            return f"{text}, the last; {self._restored_gap:.4g} with the restored weights"
        if self.curves.like_for_like:
            return text
        noise = ", with dropout or other noise on" if self._is_noisy else ""
        is_stale = self.curves.train_logged is not None and not self.curves.train_logged[-1]
        return f"{text} (training loss as {'last ' if is_stale else ''}logged{noise})"


def _wrap(label: str, text: str) -> str:
    """Breaks no line inside a call in backticks, so that it can be copied."""
    glued = re.sub(r"`[^`]+`", lambda call: call[0].replace(" ", "\0"), text)
    wrapper = textwrap.TextWrapper(
        100, f"  {label:<11}", " " * 13, break_long_words=False, break_on_hyphens=False
    )
    return wrapper.fill(glued).replace("\0", " ")


def _as_html(text: str) -> str:
    return re.sub(r"`([^`]+)`", r"<code>\1</code>", html.escape(text))


def _as_shown(epoch: int | None, step: int | None) -> int | None:
    return step if step is not None or epoch is None else epoch + 1


def build_diagnosis(
    curves: Curves,
    facts: ModelFacts,
    *,
    best_epoch: int | None = None,
    stop_reason: str | None = None,
    restored: str | None = None,
    notes: Sequence[str] = (),
    constant_loss: float | None = None,
    gain: str | None = None,
    found: CallbackFindings | None = None,
    target_loss: float | None = None,
) -> Diagnosis:
    """Judges the curves and advises. Only the callback gives the arguments up to `found`."""
    judged = curves.where(curves.epochs >= facts.ramp_end)
    if len(judged.epochs) < len(curves.epochs):
        notes = [*notes, f"Epochs up to {facts.ramp_end} ramp up a KL penalty and are not judged."]
    finding = find_verdict(judged, constant_loss, target_loss)
    best_step = None
    if best_epoch is None and judged.val is not None and np.isfinite(judged.val).any():
        lowest = np.argmin(np.where(np.isfinite(judged.val), judged.val, np.inf))
        best_epoch, best_step = _epoch_and_step(judged, int(judged.times[lowest]))
    onset_epoch, onset_step = _epoch_and_step(judged, finding.onset)
    evidence = [finding.evidence, _rate_cut(judged, finding.verdict)]
    if found and found.spent_patience is not None and finding.verdict is Verdict.STILL_IMPROVING:
        evidence.append("Yet the monitored value set no new best, by `min_delta`, within patience.")
    advice = advise(finding, curves, facts, constant_loss, found)
    measured = found.measured if found and restored else None
    return Diagnosis(
        verdict=finding.verdict,
        evidence=" ".join(filter(None, evidence)),
        best_epoch=best_epoch,
        onset_epoch=onset_epoch,
        gap=curves.gap,
        stop_reason=stop_reason,
        restored=restored,
        advice="\n".join([*facts.faults, *advice.steps]),
        notes=tuple(notes),
        curves=curves,
        best_step=best_step,
        onset_step=onset_step,
        gain=gain,
        _restored_gap=measured.gap if measured else None,
        _remedy=advice.remedy,
        _is_noisy=facts.is_noisy,
    )


def _rate_cut(curves: Curves, verdict: Verdict) -> str | None:
    """A schedule levels the curves whatever the model does, so a level run names it."""
    if curves.learning_rate is None or verdict not in _LEVEL:
        return None
    rates = curves.learning_rate[np.isfinite(curves.learning_rate)]
    if not len(rates) or rates[-1] >= _RATE_CUT * rates.max():
        return None
    return (
        f"The learning rate fell from {rates.max():.2g} to {rates[-1]:.2g}, "
        "which flattens the curves."
    )


def _epoch_and_step(curves: Curves, time: int | None) -> tuple[int | None, int | None]:
    if time is None:
        return None, None
    return int(curves.epochs[curves.times == time][0]), None if curves.steps is None else time
