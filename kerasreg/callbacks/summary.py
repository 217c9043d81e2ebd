"""Measures the model when `fit` ends, and turns what the callback knows into a diagnosis."""

import dataclasses
from collections.abc import Callable
from typing import Any

import keras
import numpy as np

from kerasreg._core.anatomy import walk
from kerasreg._core.batches import arrays_in, map_arrays
from kerasreg._core.data import Examples, ReadOptions
from kerasreg.callbacks.calibration import is_classifier
from kerasreg.callbacks.evaluation import Evaluation
from kerasreg.callbacks.fallbacks import brief
from kerasreg.callbacks.monitor import LOSS_MONITORS
from kerasreg.callbacks.record import Outcome, RunRecord
from kerasreg.callbacks.supervisor import Supervisor
from kerasreg.diagnosis import trials
from kerasreg.diagnosis.advice import CallbackFindings
from kerasreg.diagnosis.data_faults import DataFaults, find_faults
from kerasreg.diagnosis.model_facts import ModelFacts, describe
from kerasreg.diagnosis.remedies import SMALL_GAP, KernelSizes, Measurements
from kerasreg.diagnosis.report import Diagnosis, build_diagnosis
from kerasreg.techniques.inputs import is_image

_SUSPECT_TEMPERATURE = 25.0
_FEWEST_TRIAL_IMAGES, _MOST_TRIAL_IMAGES = 64, 512
_EXAMPLES_OF_A_STREAM = 512
_METRICS_SHOWN = 2
_NOT_AS_LOGGED = (
    "The evidence and the gap are in the logs' `val_data_loss` and `train_data_loss`, which have "
    "any class weights and no penalties."
)


@dataclasses.dataclass(frozen=True)
class FitSummary:
    """What the report needs of the data, which is itself let go when `fit` ends."""

    notes: tuple[str, ...] = ()
    example: Any = None
    constant_loss: float | None = None
    has_class_weights: bool = False
    # The rest is measured by `summarize_fit`.
    facts: ModelFacts | None = None
    faults: DataFaults | None = None
    measured: Measurements | None = None
    gain: str | None = None

    @classmethod
    def of(cls, supervisor: Supervisor) -> FitSummary:
        """The part that is known without measuring."""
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


def summarize_fit(supervisor: Supervisor, outcome: Outcome, monitor: str) -> FitSummary:
    """Measures what the advice needs. The model holds the outcome's weights, and keeps them."""
    summary, evaluation = FitSummary.of(supervisor), supervisor.evaluation
    facts = describe(supervisor.model, summary.example)
    summary = dataclasses.replace(summary, facts=facts, faults=_data_faults(supervisor, facts))
    if evaluation is None or evaluation.method is None or not supervisor.record.best.is_scored:
        return summary
    val_loss, train_loss = evaluation.losses()
    gain = _describe_gain(supervisor, summary, outcome, monitor, val_loss)
    measured = None
    if train_loss is not None:
        measured = _measure(supervisor, evaluation, facts, outcome, train_loss, val_loss)
    return dataclasses.replace(summary, measured=measured, gain=gain)


def _data_faults(supervisor: Supervisor, facts: ModelFacts) -> DataFaults | None:
    training, evaluation = supervisor.training_data, supervisor.evaluation

    def arrays_of(examples: Examples | None) -> Any:
        if examples is None:
            return None
        is_as_given = isinstance(examples.data, tuple | list) and not examples.options.preprocess
        return examples.data if is_as_given else examples.as_arrays(_EXAMPLES_OF_A_STREAM)

    sources = evaluation.sources if evaluation else None
    train = training.arrays or arrays_of(sources.train if sources else None)
    if train is None:
        return None
    return find_faults(
        supervisor.model,
        train,
        arrays_of(sources.validation if sources else None),
        is_whole=training.arrays is not None,
        is_split=training.uses_validation_split,
        reads_raw_inputs=facts.reads_raw_inputs,
    )


def _measure(
    supervisor: Supervisor,
    evaluation: Evaluation,
    facts: ModelFacts,
    outcome: Outcome,
    train_loss: float,
    val_loss: float,
) -> Measurements:
    training, validation = supervisor.training_data, evaluation.sources.validation
    assert validation is not None
    in_batches = training.batches and training.batches * validation.batch_sizes[0]
    measured = Measurements(
        train_loss,
        val_loss,
        evaluation.constant_loss,
        outcome.penalty,
        training_examples=training.size or in_batches,
        regresses=not is_classifier(supervisor.model, all),
        sizes=KernelSizes.of(supervisor.model),
    )
    has_images = any(map(is_image, arrays_in(validation.first.x)))
    if not has_images or facts.returns_pictures or measured.gap_share < SMALL_GAP:
        return measured
    return dataclasses.replace(measured, trials=_try_moves(evaluation, validation, facts, measured))


def _try_moves(
    evaluation: Evaluation, validation: Examples, facts: ModelFacts, measured: Measurements
) -> trials.Trials:
    # An epoch costs about three forward passes over its examples, or one under a frozen base.
    passes = 2 if facts.has_frozen_kernels else 4
    affordable = passes * (measured.training_examples or validation.size)
    wanted = np.clip(affordable // trials.PASSES, _FEWEST_TRIAL_IMAGES, _MOST_TRIAL_IMAGES)
    # Batches of the size that has been scored all along need no new trace.
    rows = min(evaluation.rows or validation.batch_sizes[0], validation.size)
    sample = validation.as_arrays(max(min(wanted, validation.size) // rows, 1) * rows)
    sample = sample.take(np.random.default_rng(0).permutation(sample.size))
    if validation.has_class_weights:
        sample = sample._replace(sample_weight=None)
    options = ReadOptions(validation.batch_sizes[0], class_weight=validation.options.class_weight)

    def loss_after(change: Callable[[np.ndarray], np.ndarray]) -> np.ndarray:
        x = map_arrays(lambda array: change(array) if is_image(array) else array, sample.x)
        return evaluation.losses_on(Examples("trial", sample._replace(x=x), options))

    constant = measured.constant_loss
    return trials.try_moves(
        loss_after,
        next(filter(is_image, arrays_in(sample.x))).shape,
        gain=None if constant is None else constant - measured.val_loss,
        present={type(layer).__name__ for layer in walk(evaluation.model)},
    )


def _describe_gain(
    supervisor: Supervisor, summary: FitSummary, outcome: Outcome, monitor: str, loss: float
) -> str | None:
    """Sets the weights that Keras's callback would have restored beside ours."""
    best, choice = supervisor.record.best, supervisor.logs_of_keras_choice()
    if choice is None or (supervisor.evaluation and supervisor.evaluation.disagreement):
        return None
    epoch, theirs = choice
    if "val_data_loss" not in theirs:
        return None
    if epoch == best.epoch and not best.averaged and outcome.temperature == 1:
        return "none: Keras's EarlyStopping would have restored the same weights"
    # Sample and class weights scale the restored model's score, and not `val_data_loss`.
    is_score = monitor in LOSS_MONITORS and loss and not supervisor.record.ramp_end
    scale = outcome.score / loss if is_score else 1.0
    name = _loss_name(summary, "val_loss") + (" without penalties" if outcome.penalty else "")
    pairs = [(name, scale * theirs["val_data_loss"], scale * loss)]
    metrics = [key for key in theirs if key.startswith("val_") and not key.endswith("loss")]
    ours = supervisor.logs_of(outcome) if metrics else {}
    for key in sorted(metrics, key=lambda key: key != monitor)[:_METRICS_SHOWN]:
        pairs += [(key, theirs[key], ours[key])] if key in ours else []
    changes = ", ".join(
        f"{key} still {new:.4g}" if old == new else f"{key} from {old:.4g} to {new:.4g}"
        for key, old, new in pairs
    )
    return f"{changes}, against epoch {epoch + 1}, which Keras's EarlyStopping would have restored"


def diagnose_run(
    model: Any,
    record: RunRecord,
    summary: FitSummary,
    restored: Outcome | None,
    monitor: str,
    patience: int | None,
    target_loss: float | None,
    notes: list[str],
) -> Diagnosis:
    facts = summary.facts or ModelFacts()
    try:
        if summary.facts is None and isinstance(model, keras.Model):
            facts = describe(model, summary.example)
    except Exception as error:
        notes = [*notes, f"The advice does not take the model into account ({brief(error)})."]
    stop_reason = record.stop_reason or "interrupted"
    has_run_out = patience is not None and all(c.wait >= patience for c in record.contests)
    if has_run_out and record.by_logs.wait > record.by_score.wait and record.method:
        stop_reason += ", counted from its best after averaging or calibration"
    curves, has_penalty = record.curves(), any(logs.get("penalty") for logs in record.logs)
    if curves.like_for_like and (summary.has_class_weights or has_penalty):
        notes = [*notes, _NOT_AS_LOGGED]
    return build_diagnosis(
        curves,
        dataclasses.replace(facts, ramp_end=record.ramp_end),
        best_epoch=None if record.best.weights is None else record.best.epoch,
        stop_reason=stop_reason,
        restored=_describe_restored(record, summary, restored, monitor) if restored else None,
        notes=[
            *record.notes,
            *summary.notes,
            *(_outcome_notes(restored) if restored else []),
            *notes,
        ],
        constant_loss=summary.constant_loss,
        gain=summary.gain if restored else None,
        found=CallbackFindings(
            patience if patience is not None and record.by_logs.wait >= patience else None,
            summary.faults,
            summary.measured,
        ),
        target_loss=target_loss,
    )


def _describe_restored(
    record: RunRecord, summary: FitSummary, outcome: Outcome, monitor: str
) -> str:
    best, logged = record.best, record.by_logs.best
    if not best.is_scored:
        return "the starting weights, as no epoch had a finite score and finite weights"
    parts = ["the starting weights" if best.epoch < 0 else f"epoch {best.epoch + 1}"]
    parts.append("averaged" if best.averaged else "not averaged")
    if outcome.temperature != 1:
        parts.append(f"temperature {outcome.temperature:.3g}")
    is_loss = monitor in LOSS_MONITORS
    name = _loss_name(summary, monitor) if is_loss else monitor
    text = f"{', '.join(parts)}; {name} {outcome.score:.5g}"
    if is_loss and outcome.penalty:
        text += f" plus penalty {outcome.penalty:.5g}"
    if logged.is_scored and 0 <= logged.epoch != best.epoch:
        text += f" (as logged, it was best at epoch {logged.epoch + 1})"
    return text


def _loss_name(summary: FitSummary, key: str) -> str:
    return f"class-weighted {key}" if summary.has_class_weights else key


def _outcome_notes(outcome: Outcome) -> list[str]:
    if outcome.temperature >= _SUSPECT_TEMPERATURE:
        return [
            f"A temperature of {outcome.temperature:.3g} means that the model's confidence says "
            "next to nothing about the validation labels. Check that they match their inputs, and "
            "that both sets are scaled and encoded alike."
        ]
    return [outcome.note] if outcome.note else []
