"""Turns what the callback knows of a run into its diagnosis."""

import dataclasses
from typing import Any

import keras
import numpy as np

from kerasreg._core.batches import map_arrays
from kerasreg._core.keras_internals import KerasChanged
from kerasreg.callbacks.scoring.evaluation import LOSS_MONITORS, Evaluation
from kerasreg.callbacks.scoring.skips import Skips
from kerasreg.callbacks.state.contest import Outcome
from kerasreg.callbacks.state.run import Run
from kerasreg.diagnosis.model_facts import ModelFacts, describe
from kerasreg.diagnosis.report import Diagnosis, build_diagnosis

_SUSPECT_TEMPERATURE = 25.0


@dataclasses.dataclass(frozen=True)
class DataFacts:
    """What the report needs of the data, which is itself let go when `fit` ends."""

    notes: tuple[str, ...] = ()
    example: Any = None
    constant_loss: float | None = None
    has_class_weights: bool = False

    @classmethod
    def of(cls, evaluation: Evaluation | None, skips: Skips) -> DataFacts:
        notes = skips.notes()
        validation = evaluation.sources.validation if evaluation else None
        if evaluation is None or validation is None:
            return cls(tuple(notes))
        # A copy, because a slice would keep the whole array alive.
        example = map_arrays(
            lambda a: a.copy() if isinstance(a, np.ndarray) else a, validation.first.x
        )
        if evaluation.has_given_up:
            return cls(tuple(notes), example)
        if evaluation.disagreement:
            notes.append(
                f"The callback's `validation_data` disagrees with `fit`'s: "
                f"{evaluation.disagreement}. The weights were chosen on the callback's."
            )
        return cls(tuple(notes), example, evaluation.constant_loss, validation.has_class_weights)


def diagnose_run(
    model: Any,
    run: Run,
    data: DataFacts,
    restored: Outcome | None,
    monitor: str,
    target_loss: float | None,
    notes: list[str],
) -> Diagnosis:
    facts = ModelFacts()
    try:
        if isinstance(model, keras.Model):
            facts = describe(model, data.example)
    except KerasChanged as error:
        notes = [*notes, f"The advice does not take the model into account: {error}."]
    return build_diagnosis(
        run.curves(),
        dataclasses.replace(facts, ramp_end=run.ramp_end),
        best_epoch=None if run.best.weights is None else run.best.epoch,
        stop_reason=run.stop_reason or "interrupted",
        restored=_describe_restored(run, data, restored, monitor) if restored else None,
        notes=[*run.notes, *data.notes, *(_outcome_notes(restored) if restored else []), *notes],
        constant_loss=data.constant_loss,
        target_loss=target_loss,
    )


def _describe_restored(run: Run, data: DataFacts, outcome: Outcome, monitor: str) -> str:
    best = run.best
    if not best.is_scored:
        return "the starting weights, as no epoch had a finite score"
    parts = ["the starting weights" if best.epoch < 0 else f"epoch {best.epoch + 1}"]
    parts.append("averaged" if best.averaged else "not averaged")
    if outcome.temperature != 1:
        parts.append(f"temperature {outcome.temperature:.3g}")
    is_loss = monitor in LOSS_MONITORS
    name = f"class-weighted {monitor}" if is_loss and data.has_class_weights else monitor
    text = f"{', '.join(parts)}; {name} {outcome.score:.5g}"
    return f"{text} plus penalty {outcome.penalty:.5g}" if is_loss and outcome.penalty else text


def _outcome_notes(outcome: Outcome) -> list[str]:
    if outcome.temperature >= _SUSPECT_TEMPERATURE:
        return [
            f"A temperature of {outcome.temperature:.3g} means that the model's confidence says "
            "next to nothing about the validation labels. Check that they match their inputs, and "
            "that both sets are scaled and encoded alike."
        ]
    return [outcome.note] if outcome.note else []
