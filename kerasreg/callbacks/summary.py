"""Turns what the callback knows of a run into its diagnosis."""

import dataclasses
from typing import Any

import keras
import numpy as np

from kerasreg._core.batches import map_arrays
from kerasreg._core.keras_internals import KerasChanged
from kerasreg.callbacks.monitor import LOSS_MONITORS
from kerasreg.callbacks.record import Outcome, RunRecord
from kerasreg.callbacks.supervisor import Supervisor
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
    def of(cls, supervisor: Supervisor) -> DataFacts:
        evaluation, notes = supervisor.evaluation, supervisor.fallbacks.notes()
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


def summarize_fit(supervisor: Supervisor, outcome: Outcome, measures_advice: bool) -> DataFacts:
    """Gathers all that the report needs of the data, just before the callback lets it go.

    It is called once, when `fit` ends, and its result is later handed to `diagnose_run`. It is not
    called after an interruption, nor if no epoch ran: then `DataFacts.of` stands in.

    The model holds `outcome.weights` during the call, also under `restore_best_weights=False`.
    Afterwards the callback puts back its weights, its seeds and the global random generators. An
    exception here becomes a warning, and `DataFacts.of` stands in.

    Args:
        supervisor: The finished `fit`. It offers:
            - `model`, and `record`, the `RunRecord`, whose `best` has the epoch and `averaged`.
            - `epoch_seconds`: the median time of an epoch, without the callback's own work.
            - `training_data`: `fit`'s whole `arrays` as `(x, y, sample_weight)`, data frames
              included, and their `size`; or a stream's number of `batches`; and
              `uses_validation_split`. Whatever is not known is None.
            - `logs_of_keras_choice()`: the epoch that Keras's `EarlyStopping` would have restored
              with the same arguments, and its logs. None if no epoch counted.
            - `logs_of(outcome)`: the same `val_` keys for our weights. It may cost an `evaluate`,
              on the callback's own validation data if it was given any.
            - `evaluation`, or None where there is no data. It has `compiled_loss` and
              `constant_loss`, either of which may be None, and `validation_sample(size)` and
              `train_sample(size)`: a NumPy `Batch(x, y, sample_weight)` as the model is called on
              it, with any class weights as sample weights, or None. The training sample has at
              most 2,048 examples. Under `has_given_up`, Keras did not bear out our scores.
        outcome: The restored weights, with their `score`, `temperature` and `penalty`.
        measures_advice: The callback's `_measures_advice`. Where it is False, as in the trials of
            `tune`, nothing is to be measured.
    """
    return DataFacts.of(supervisor)


def diagnose_run(
    model: Any,
    record: RunRecord,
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
        record.curves(),
        dataclasses.replace(facts, ramp_end=record.ramp_end),
        best_epoch=None if record.best.weights is None else record.best.epoch,
        stop_reason=record.stop_reason or "interrupted",
        restored=_describe_restored(record, data, restored, monitor) if restored else None,
        notes=[*record.notes, *data.notes, *(_outcome_notes(restored) if restored else []), *notes],
        constant_loss=data.constant_loss,
        target_loss=target_loss,
    )


def _describe_restored(record: RunRecord, data: DataFacts, outcome: Outcome, monitor: str) -> str:
    best = record.best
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
