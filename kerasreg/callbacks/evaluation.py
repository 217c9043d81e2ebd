"""Scores weights during one `fit`, with the fastest scorer that Keras agrees with."""

import dataclasses
import math
from collections.abc import Mapping
from typing import Any

import keras
import numpy as np

from kerasreg._core.batches import arrays_in, check_labels, is_finite
from kerasreg._core.compiled_loss import CompiledLoss, is_summed
from kerasreg._core.data import Examples, UnreadableData
from kerasreg._core.keras_internals import KerasChanged
from kerasreg._core.probe import abstract_call
from kerasreg.callbacks.calibration import CallTrace, NotFoldable, OutputLayer
from kerasreg.callbacks.fallbacks import Cause, Fallbacks, Feature, StepDown, brief
from kerasreg.callbacks.monitor import CALIBRATED_KEY, LOSS_MONITORS, as_number
from kerasreg.callbacks.record import Candidate, Outcome
from kerasreg.callbacks.scorers import (
    SCORERS,
    BatchScorer,
    EvaluateScorer,
    FeatureScorer,
    FrozenBase,
    JoinedScorer,
    Score,
    Scorer,
    ScorerOptions,
    is_close,
    rounding_of,
)
from kerasreg.callbacks.sources import Sources
from kerasreg.callbacks.weights import Weights, copy_weights
from kerasreg.layers._parts.kinds import ramping_layers

_GAP_KEYS = {"train_data_loss", "gap"}
_OUR_KEYS = {"val_data_loss", CALIBRATED_KEY, "penalty", *_GAP_KEYS}
_INTERPOLATION_ERROR = 2e-3
# `evaluate` is slow, so the wait for each audit is this many times longer than for the last.
_AUDIT_SPACING = 8
# A model that draws random numbers in inference can only be checked roughly.
_RANDOM_TOLERANCE = 0.25
_FEW_BATCHES = 16
# With more outputs than this for each example, as in a language model, the training sample is cut.
_HUGE_OUTPUT = 2**17
_FEWEST_TRAIN_EXAMPLES = 16
# The width of a bin of `keras.metrics.AUC`, by default.
_AUC_BIN = 0.005


class Evaluation:
    """Scores the weights that the model holds, and checks each epoch's score against Keras's.

    A method may leave other weights in the model: the `Supervisor` puts them back.

    Args:
        model: The model that is being trained.
        sources: The data to score.
        fallbacks: Where to record each scorer and feature that is given up.
        monitor: The monitored key, or None where its value is not the one that Keras logs.
        calibrate: Whether to look for a temperature.
        most_rows: The most examples to score in one call, if the user has said.
    """

    def __init__(
        self,
        model: keras.Model,
        sources: Sources,
        fallbacks: Fallbacks,
        monitor: str | None,
        calibrate: bool,
        most_rows: int | None,
    ) -> None:
        self.model, self.sources, self._fallbacks = model, sources, fallbacks
        self._monitor, self._calibrates = monitor or "", calibrate
        self._options = ScorerOptions(most_rows=most_rows)
        self._is_prepared = False
        # What is left of `SCORERS`. The first is in use.
        self._scorer_classes: list[type[Scorer]] = []
        self._validation_scorer: Scorer | None = None
        self._train_scorer: Scorer | None = None
        self._trial_scorer: Scorer | None = None
        # The names of the outputs' own losses in `evaluate`'s logs, if there are several.
        self._output_keys: list[str] = []
        # The monitored value's name in `evaluate`'s logs, if it is among them.
        self._key: str | None = None
        # A variational model's validation loss is meaningless without its KL term.
        self._with_penalty = False
        self._logs_gap = sources.wants_gap and sources.train is not None
        self._added_keys: set[str] = set()
        self._checks, self._next_audit = 0, 1
        self._is_random = False
        # How the callback's own validation data first scored differently from `fit`'s.
        self.disagreement: str | None = None
        # The `val_data_loss` of the best prediction that ignores the inputs, where it is known.
        self.constant_loss: float | None = None
        if sources.train is not None and sources.train_is_given:
            _check_data(model, EvaluateScorer(model, sources.train, ScorerOptions(is_raw=True)))
        self._by_keras: EvaluateScorer | None = None
        if sources.validation is not None:
            options = ScorerOptions(is_raw=sources.validation_is_given)
            self._by_keras = EvaluateScorer(model, sources.validation, options)
        if sources.validation_is_given:
            self.prepare_early()

    @property
    def method(self) -> str | None:
        """The way of scoring, or None if only the logs can choose. Only equal methods compare."""
        if not (self._scorer_classes and self._key):
            return None
        return self._scorer_classes[0].name + (", calibrated" if self._options.head else "")

    @property
    def has_given_up(self) -> bool:
        return self._is_prepared and not self._scorer_classes

    @property
    def stale_keys(self) -> set[str]:
        """The keys that we have logged, and whose values have since failed a check."""
        stale = set(_OUR_KEYS) if self.has_given_up else set()
        if self._options.head is None:
            stale.add(CALIBRATED_KEY)
        if not self._logs_gap:
            stale |= _GAP_KEYS
        return stale & self._added_keys

    @property
    def rows(self) -> int | None:
        """How many examples may go through the whole model at once. None is Keras's batch."""
        if JoinedScorer not in self._scorer_classes:
            return None
        return JoinedScorer.rows_for(self.model, self._examples, self._options)

    @property
    def head(self) -> OutputLayer | None:
        return self._options.head

    # Scoring

    def measure(
        self, live: Candidate, logs: dict[str, Any], validated: Mapping[str, Any] | None
    ) -> Candidate:
        """Scores the weights for which Keras has just found `validated`, and adds to `logs`."""
        if not self._is_prepared:
            self._prepare(validated or {})
        score = self._checked_score(validated) if self.sources.validation else None
        found = _validation_entries(score) if score else {}
        if self._logs_gap and not self.has_given_up and "val_loss" in {**logs, **found}:
            found = self._gap_entries({**logs, **found}) | found
        added = {key: value for key, value in found.items() if key not in logs}
        logs.update(added)
        self._added_keys |= added.keys() & _OUR_KEYS
        self._fallbacks.check_required()
        self._fallbacks.required.clear()
        return self._with_score(live, score) if score and self._key else live

    def scored(self, candidate: Candidate) -> Candidate:
        """The candidate, with the monitored value that it would have once calibrated."""
        return self._with_score(candidate, self._score())

    def logged_score(self) -> float:
        """The monitored value as Keras would log it."""
        return as_number(self._monitor, self._score().logs[str(self._key)])

    def losses(self) -> tuple[float, float | None]:
        """The values of `val_data_loss` and, where the gap is logged, of `train_data_loss`."""
        val_loss = self._score().comparable
        entries = self._gap_entries({"val_data_loss": val_loss}) if self._logs_gap else {}
        return val_loss, entries.get("train_data_loss")

    def losses_on(self, examples: Examples) -> np.ndarray:
        """Each output's loss on other examples, which have been preprocessed."""
        if self._trial_scorer is None:
            scorer, by_output = self._scorer(), bool(self._output_keys)
            # A `FeatureScorer` has only its own examples' features.
            if isinstance(scorer, FeatureScorer) or by_output:
                options = dataclasses.replace(self._options, head=None, with_metrics=by_output)
                scorer_class = next(c for c in self._scorer_classes if c is not FeatureScorer)
                scorer = scorer_class(self.model, self._examples, options)
            self._trial_scorer = scorer.copy()
        self._trial_scorer.examples = examples
        score = self._trial_scorer.score()
        return np.array([score.logs[key] for key in self._output_keys] or [score.comparable])

    def keras_logs(self) -> dict[str, Any]:
        """What `evaluate` returns for the validation data."""
        assert self._by_keras is not None
        return self._by_keras.logs()

    def finish(self, weights: Weights, sign: int) -> Outcome:
        """Folds in the temperature, unless the monitored value is worse with it."""
        plain = self._score()
        outcome = Outcome(weights, self._as_it_stands(plain), penalty=plain.penalty)
        if plain.is_sampled:
            self._check_folding()
        head, found = self.head, plain.calibration
        if head is None or found is None or not found.loss < plain.loss:
            return outcome
        refusal = f"No calibration: a temperature of {found.temperature:.3g} would"
        if found.harms_hard_labels:
            note = f"{refusal} suit the smoothed labels, but raise the log-loss of the real ones."
            return dataclasses.replace(outcome, note=note)
        head.fold(found.temperature)
        folded = self._score()
        value = self._as_it_stands(folded)
        # The estimated loss was interpolated, and Keras's clipping can only lower the real one.
        tolerance = rounding_of(self.model) + _INTERPOLATION_ERROR
        is_as_estimated = folded.loss < found.loss or is_close(folded.loss, found.loss, tolerance)
        if not (is_as_estimated or plain.is_sampled):
            self._reject_head()
            return outcome
        if folded.loss > plain.loss:
            return outcome
        if sign * (value - outcome.score) > self._binning_error(head):
            note = f"{refusal} take {self._monitor} from {outcome.score:.4g} to {value:.4g}."
            return dataclasses.replace(outcome, note=note)
        return Outcome(copy_weights(self.model, weights), value, found.temperature, folded.penalty)

    def _binning_error(self, head: OutputLayer) -> float:
        """How much a temperature may seem to harm the monitor, if that is Keras's binned AUC."""
        metrics = [m for part in self.model.metrics for m in getattr(part, "metrics", [part])]
        named = [m for m in metrics if f"_{self._key}".endswith(f"_{m.name}")]
        if not any(isinstance(metric, keras.metrics.AUC) for metric in named):
            return 0.0
        # Between two classes a temperature changes no ranking, and so not the true AUC.
        return math.inf if head.loss.kind == "binary" or self._options.classes == 2 else _AUC_BIN

    def _score(self) -> Score:
        """Steps down from a shortcut that fails, as joined batches do when memory is short."""
        try:
            score = self._scorer().score()
        except UnreadableData:
            raise
        except Exception as error:
            scorer_class = self._scorer_classes[0]
            if scorer_class.is_shortcut:
                self._step_down(Cause.FAILED, brief(error))
            elif self.head is None:
                raise
            else:
                # This raises too, unless the search for a temperature was at fault.
                options = dataclasses.replace(self._options, head=None)
                scorer_class(self.model, self._examples, options).score()
                self._drop_calibration(f"the search for a temperature failed ({brief(error)})")
            return self._score()
        if not score.logits_agree:
            self._reject_head()
        return score

    def _with_score(self, candidate: Candidate, score: Score) -> Candidate:
        """Only a monitored loss counts on a temperature. A metric is taken as it stands."""
        value, gain, temperature = self._as_it_stands(score), 0.0, 1.0
        if self._key == "loss" and score.calibration and score.calibrated < score.loss:
            gain, temperature = score.loss - score.calibrated, score.calibration.temperature
        return dataclasses.replace(
            candidate, score=value - gain, temperature=temperature, uncalibrated=value
        )

    def _as_it_stands(self, score: Score) -> float:
        if self._key != "loss":
            return as_number(self._monitor, score.logs[str(self._key)])
        return score.loss + (score.penalty if self._with_penalty else 0.0)

    def _gap_entries(self, logs: Mapping[str, Any]) -> dict[str, float]:
        try:
            return _gap_entries(self.model, self.sources, self._train_score(), logs)
        except Exception as error:
            if self._scorer_classes[0].is_shortcut and self.sources.validation:
                self._step_down(Cause.FAILED, brief(error))
                return self._gap_entries(logs)
            self._logs_gap = False
            reason = f"the training data could not be scored ({brief(error)})"
            self._fallbacks.skip(reason, Feature.GAP)
            return {}

    # Choosing the scorer

    def prepare_early(self) -> None:
        """Gets ready to score before Keras has validated anything."""
        if not self._is_prepared and self._by_keras is not None:
            self._prepare(_check_data(self.model, self._by_keras))

    def _prepare(self, keras_logs: Mapping[str, Any]) -> None:
        """Lists the scorers that suit. By the time it logs, Keras has built model and metrics."""
        model, sources, examples = self.model, self.sources, self._examples
        key = "loss" if self._monitor in LOSS_MONITORS else self._monitor.removeprefix("val_")
        if sources.validation is not None:
            if self._monitor.startswith("val_") and key in keras_logs:
                self._key = key
            else:
                reason = "the monitored value cannot be scored on validation data"
                self._fallbacks.skip(reason, Feature.AVERAGING, Feature.CALIBRATION)
        head, shapes = self._trace()
        self._output_keys = [key for key in keras_logs if key.endswith("_loss")]
        logs_metrics = len(keras_logs) > 1 and not sources.fit_validates
        self._options = dataclasses.replace(
            self._options,
            with_metrics=logs_metrics or self._key not in (None, "loss"),
            head=head,
            outputs_per_example=sum(math.prod(n or 1 for n in shape[1:]) for shape in shapes),
            classes=shapes[head.place][-1] if head else 1,
            frozen_base=FrozenBase.of(model, examples.size),
        )
        if self._options.outputs_per_example > _HUGE_OUTPUT and not sources.train_is_given:
            size = max(examples.size // 8, _FEWEST_TRAIN_EXAMPLES)
            sources.train = sources.train and sources.train.subset(size)
        self._use([scorer for scorer in SCORERS if scorer.suits(model, examples, self._options)])
        self._with_penalty = bool(ramping_layers(model))
        if sources.validation is not None and not self._with_penalty:
            self.constant_loss = _constant_loss(model, sources.validation, shapes)
        self._is_prepared = True
        self._fallbacks.check_required()

    def _trace(self) -> tuple[OutputLayer | None, list[tuple[int, ...]]]:
        """The layer to calibrate, if there is one, and the shapes of the model's outputs."""
        shapes: list[tuple[int, ...]] = []
        try:
            trace = CallTrace(self.model, self._examples.first.x)
            shapes = trace.shapes
            if not (self._calibrates and self._key):
                return None, shapes
            return OutputLayer.find(self.model, trace), shapes
        except (NotFoldable, KerasChanged) as error:
            reason = str(error)
        except Exception:
            reason = "the model cannot be traced from its inputs' shapes"
        self._fallbacks.skip(reason, Feature.CALIBRATION)
        return None, shapes

    @property
    def _examples(self) -> Examples:
        examples = self.sources.validation or self.sources.train
        assert examples is not None
        return examples

    def _use(self, scorer_classes: list[type[Scorer]]) -> None:
        """Switches to the first of these. Scorers are made when needed, as tracing takes time."""
        self._scorer_classes = scorer_classes
        self._validation_scorer = self._train_scorer = None
        self._fallbacks.scorer = scorer_classes[0].name if scorer_classes else None

    def _scorer(self) -> Scorer:
        if self._scorer_classes[0] is EvaluateScorer and self._by_keras is not None:
            return self._by_keras
        if self._validation_scorer is None:
            scorer_class = self._scorer_classes[0]
            self._validation_scorer = scorer_class(self.model, self._examples, self._options)
        return self._validation_scorer

    def _train_score(self) -> Score:
        sources = self.sources
        if self._train_scorer is None:
            assert sources.train is not None
            # With no validation data to check against, only Keras's own way is safe.
            scorer_class = self._scorer_classes[0] if sources.validation else EvaluateScorer
            options = dataclasses.replace(
                self._options, with_metrics=False, head=None, is_raw=sources.train_is_given
            )
            self._train_scorer = scorer_class(self.model, sources.train, options)
        return self._train_scorer.score()

    def _step_down(self, cause: Cause, detail: str) -> None:
        failed, *rest = self._scorer_classes
        self._fallbacks.step_downs.append(StepDown(failed.name, cause, detail))
        self._use(rest)
        if not rest:
            self._fallbacks.skip(detail, *Feature)
        elif rest[0] is EvaluateScorer:
            self._drop_calibration("only `evaluate` reproduces this model's loss")

    def _reject_head(self) -> None:
        if self._options.head is not None:
            name = self._options.head.layer.name
            self._drop_calibration(f"the output is not just the activated result of '{name}'")

    def _drop_calibration(self, reason: str) -> None:
        if self._options.head is not None:
            self._options = dataclasses.replace(self._options, head=None)
            self._use(self._scorer_classes)
            self._fallbacks.skip(reason, Feature.CALIBRATION)

    # Checking against Keras

    def _checked_score(self, logged: Mapping[str, Any] | None) -> Score | None:
        """The score from the first scorer that Keras agrees with, or None if none is left."""
        self._checks += 1
        while self._scorer_classes:
            try:
                score = self._score()
                objection = self._objection(score, logged)
                # This check costs two batches, so it grows rarer. The restored model gets one too.
                if objection is None and math.log(self._checks, 4).is_integer():
                    self._check_folding()
            except UnreadableData as error:
                self.give_up(error)
                continue
            except Exception as error:
                self._step_down(Cause.FAILED, _cannot_score(error))
                continue
            if objection is not None:
                self._step_down(Cause.DISAGREED, objection)
                continue
            return score if self._options.head else dataclasses.replace(score, calibration=None)
        return None

    def try_calibration(self) -> None:
        """Finds out before training whether the output layer can take a temperature."""
        self.prepare_early()
        generator = np.random.default_rng(0)
        # Biases and branches that start at zero would hide what they do to the output later.
        for variable in self.model.trainable_weights:
            value = variable.numpy()
            if value.ndim < 2 or not value.any():
                variable.assign(value + generator.normal(0, 0.2, value.shape).astype(value.dtype))
        if self.head is not None:
            self._score()
            self._check_folding()
        self._fallbacks.check_required()

    def give_up(self, error: Exception) -> None:
        """Leaves the choice to the logs, because the validation data can no longer be scored."""
        self._use(self._scorer_classes[:1])
        if self._scorer_classes:
            self._step_down(Cause.FAILED, _cannot_score(error))

    def _check_folding(self) -> None:
        scorer, head = self._scorer(), self._options.head
        if head is None or not isinstance(scorer, BatchScorer):
            return
        weights = head.layer.get_weights()
        try:
            folds = scorer.folding_halves_logits()
        finally:
            head.layer.set_weights(weights)
        if not folds:
            self._reject_head()

    def _objection(self, score: Score, logged: Mapping[str, Any] | None) -> str | None:
        """Why Keras does not bear out this score, or None if it does."""
        assert self._by_keras is not None
        objection = self._difference(score.logs, logged) if logged else None
        if logged and objection is None:
            return None
        is_by_keras = self._scorer_classes[0] is EvaluateScorer
        if not self.sources.validation_is_given:
            if is_by_keras and logged and not self._is_random:
                self._is_random = self._by_keras.is_random()
                return self._difference(score.logs, logged)
            return objection
        # The callback's own data may differ from `fit`'s, so `evaluate` audits the score instead.
        if not is_by_keras and self._checks >= self._next_audit:
            audit = self._difference(score.logs, self._by_keras.logs())
            if audit:
                return audit
            self._next_audit = _AUDIT_SPACING * self._checks
        self.disagreement = self.disagreement or objection
        return None

    def _difference(self, ours: Mapping[str, Any], theirs: Mapping[str, Any]) -> str | None:
        tolerance = _RANDOM_TOLERANCE if self._is_random else rounding_of(self.model)
        if self._scorer_classes[0].is_shortcut:
            # Here a false alarm costs only speed.
            tolerance /= 10
        for key in ("loss", self._key):
            if key is None or key not in theirs:
                continue
            value, logged = (as_number(key, logs.get(key, math.nan)) for logs in (ours, theirs))
            if not is_close(value, logged, tolerance):
                return f"scoring gave val_{key} {value:.5g} where `fit` logged {logged:.5g}"
        return None


def _cannot_score(error: Exception) -> str:
    return f"the validation data could not be scored ({brief(error)})"


def _check_data(model: keras.Model, scorer: EvaluateScorer) -> dict[str, Any]:
    """Raises if the data does not suit the model. Builds it, and returns `evaluate`'s logs."""
    examples = scorer.examples
    name = examples.name
    # Scoring a few batches costs less than tracing `evaluate` again for their shape.
    is_small = isinstance(examples.data, tuple | list) and len(examples.batch_sizes) <= _FEW_BATCHES
    try:
        logs = scorer.logs() if is_small else scorer.first_batch_logs()[0]
    except Exception as error:
        raise ValueError(f"`{name}` does not fit the model: {error}") from error
    loss = CompiledLoss.if_known(model)
    classes = None
    if loss is not None and loss.kind == "sparse":
        outputs = abstract_call(lambda x: model(x, training=False), examples.first.x)
        classes = arrays_in(outputs)[0].shape[-1]
    suspects_inputs = not math.isfinite(logs.get("loss", 0.0))
    for batch in examples.batches():
        if not is_finite(batch[1:]):
            raise ValueError(f"`{name}` has NaN or infinite targets or sample weights.")
        if suspects_inputs and not is_finite(batch.x):
            raise ValueError(f"`{name}` has NaN or infinite inputs.")
        if loss is not None and classes:
            labels = arrays_in(batch.y)[0]
            check_labels(name, labels[labels != loss.ignore_class], classes)
    return logs


def _validation_entries(score: Score) -> dict[str, Any]:
    entries = {f"val_{key}": value for key, value in score.logs.items()}
    entries.update(val_data_loss=score.comparable, penalty=score.penalty)
    if score.calibration is not None:
        scale = score.comparable / score.loss if score.loss else 1.0
        entries[CALIBRATED_KEY] = score.calibrated * scale
    return entries


def _gap_entries(
    model: keras.Model, sources: Sources, train: Score, logs: Mapping[str, Any]
) -> dict[str, float]:
    assert sources.train is not None
    validation = sources.validation or sources.unscored
    val_loss = logs.get("val_data_loss")
    if val_loss is None:
        scale = validation.weight_scale(model) if validation else 1.0
        val_loss = (logs.get("val_loss", math.nan) - train.penalty) / scale
    train_loss = train.comparable
    if is_summed(model) and validation is not None:
        train_loss *= _typical_batch(validation) / _typical_batch(sources.train)
    return {
        "penalty": train.penalty,
        "val_data_loss": val_loss,
        "train_data_loss": train_loss,
        "gap": val_loss - train_loss,
    }


def _typical_batch(examples: Examples) -> float:
    """The mean size of a batch, where each counts by its size, as in Keras's mean loss."""
    return float(np.average(examples.batch_sizes, weights=examples.batch_sizes))


def _constant_loss(
    model: keras.Model, examples: Examples, output_shapes: list[tuple[int, ...]]
) -> float | None:
    loss = CompiledLoss.if_known(model)
    if loss is None or len(output_shapes) != 1 or len(output_shapes[0]) > 2:
        return None
    labels, weights = (arrays_in([part[i] for part in examples.labelled]) for i in (0, 1))
    if not labels or any(w.size != len(w) for w in weights):
        return None
    value = loss.of_constant(np.concatenate(labels), np.concatenate(weights) if weights else None)
    return value * (_typical_batch(examples) if is_summed(model) else 1)
