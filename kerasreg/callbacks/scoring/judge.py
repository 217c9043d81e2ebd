"""Scores in the fastest way that Keras agrees with, and gives up whatever it does not."""

import dataclasses
import enum
import functools
import math
from collections.abc import Mapping
from typing import Any

import keras

from kerasreg._core.anatomy import fixed_batch_size
from kerasreg._core.batches import ELEMENTS_PER_CALL, arrays_in, example_width
from kerasreg._core.compiled_loss import CompiledLoss, is_summed
from kerasreg._core.data import Examples
from kerasreg._core.keras_internals import KerasChanged
from kerasreg.callbacks.monitor import as_number
from kerasreg.callbacks.scoring.frozen_base import FrozenBase
from kerasreg.callbacks.scoring.keras_scorer import KerasScorer
from kerasreg.callbacks.scoring.output_layer import NotFoldable, OutputLayer, trace_calls
from kerasreg.callbacks.scoring.probe_scorer import ProbeScorer
from kerasreg.callbacks.scoring.score import Score, is_close, rounding_of
from kerasreg.callbacks.scoring.skips import Skips
from kerasreg.callbacks.scoring.sources import Sources, brief

_MOST_BATCHES_JOINED = 16
_MOST_ROWS = 1024
_IMAGE_GROWTH = 6
# `evaluate` is slow, so the wait for each audit is this many times longer than for the last.
_AUDIT_SPACING = 8
# A model that draws random numbers in inference can only be checked roughly.
_RANDOM_TOLERANCE = 0.25


class Way(enum.IntEnum):
    """From the fastest to the most general."""

    FROZEN_FEATURES = enum.auto()
    JOINED_BATCHES = enum.auto()
    KERAS_BATCHES = enum.auto()
    EVALUATE = enum.auto()
    LOGS = enum.auto()


class Judge:
    """`checked` names the logged values that a score must reproduce."""

    def __init__(
        self,
        model: keras.Model,
        sources: Sources,
        skips: Skips,
        keras_scorer: KerasScorer | None,
        checked: list[str],
        with_metrics: bool,
        calibrate: bool,
        most_rows: int | None,
    ) -> None:
        self._model, self._sources, self._skips = model, sources, skips
        self._validation_by_keras = keras_scorer
        self._checked, self._with_metrics = checked, with_metrics
        self._rounding = rounding_of(model)
        self._checks, self._next_audit = 0, 1
        self._is_random = False
        self.disagreement: str | None = None
        self.head: OutputLayer | None = None
        self.output_shapes: list[tuple[int, ...]] = []
        examples = sources.validation or sources.train
        assert examples is not None
        try:
            calls, self.output_shapes = trace_calls(model, examples.first.x)
            if calibrate:
                self.head = OutputLayer.find(calls, CompiledLoss.of(model))
        except (NotFoldable, KerasChanged) as reason:
            skips.skip(str(reason), "calibration")
        except Exception:
            skips.skip("the model cannot be traced from its inputs' shapes", "calibration")
        self._most_rows = most_rows
        self._base = self._frozen_base(examples)
        self.way = Way.FROZEN_FEATURES if self._base else Way.JOINED_BATCHES
        if not self._base and self.rows is None:
            self.way = Way.KERAS_BATCHES

    @property
    def rows(self) -> int | None:
        """How many training examples to run through the whole model in one call."""
        examples = self._sources.validation or self._sources.train
        return self._joined_rows(examples) if examples else None

    @property
    def method(self) -> str | None:
        """Scores compare only while this stays the same."""
        if self.way is Way.LOGS:
            return None
        return self.way.name + (", calibrated" if self.head else "")

    def checked_score(self, logged: Mapping[str, Any] | None) -> Score | None:
        """The score of the weights that Keras has just validated, if Keras agrees with it."""
        self._checks += 1
        while self.way is not Way.LOGS:
            try:
                score = self.score()
                objection = self._objection(score, logged)
            except Exception as error:
                objection = f"the validation data could not be scored ({brief(error)})"
            if objection is None:
                # The check costs two batches, so it grows rarer. The restored model gets one too.
                if self.head and math.log(self._checks, 4).is_integer():
                    self._check_folding()
                return score if self.head else dataclasses.replace(score, calibration=None)
            self._step_down(objection)
        return None

    def score(self) -> Score:
        try:
            score = self._validation_scorer.score()
        except Exception:
            if self.head is None or self.way is Way.FROZEN_FEATURES:
                raise
            # The guess at the logits may not even have the shape of the outputs.
            self.drop_calibration()
            return self.score()
        if not score.logits_agree:
            self.drop_calibration()
        return score

    def train_score(self) -> Score:
        return self._train_scorer.score()

    def drop_calibration(self) -> None:
        assert self.head is not None
        name, self.head = self.head.layer.name, None
        self._skips.skip(f"the output is not just the activated result of '{name}'", "calibration")
        self._forget_scorers()

    def _check_folding(self) -> None:
        assert self.head is not None
        layer = self.head.layer
        weights = layer.get_weights()
        try:
            folds = self._validation_scorer.folding_halves_logits()
        except Exception:
            folds = False
        finally:
            layer.set_weights(weights)
        if not folds:
            self.drop_calibration()

    def _objection(self, score: Score, logged: Mapping[str, Any] | None) -> str | None:
        objection = self._difference(score.logs, logged) if logged else None
        if logged and objection is None:
            return None
        if not self._sources.validation_is_given:
            if self.way is Way.EVALUATE and objection and not self._is_random:
                self._is_random = self._keras_scorer.is_random()
                return self._difference(score.logs, logged or {})
            return objection
        # Data of the callback's own may differ from `fit`'s, so `evaluate` decides.
        if self.way is not Way.EVALUATE and self._checks >= self._next_audit:
            audit = self._difference(score.logs, self._keras_scorer.logs())
            if audit:
                return audit
            self._next_audit = _AUDIT_SPACING * self._checks
        self.disagreement = self.disagreement or objection
        return None

    def _difference(self, ours: Mapping[str, Any], theirs: Mapping[str, Any]) -> str | None:
        tolerance = _RANDOM_TOLERANCE if self._is_random else self._rounding
        if self.way < Way.KERAS_BATCHES:
            # Here a false alarm costs only speed.
            tolerance /= 10
        for key in self._checked:
            if key not in theirs:
                continue
            value, logged = (as_number(key, logs.get(key, math.nan)) for logs in (ours, theirs))
            if not is_close(value, logged, tolerance):
                return f"scoring gave val_{key} {value:.5g} where `fit` logged {logged:.5g}"
        return None

    def _step_down(self, objection: str) -> None:
        self.way = Way(self.way + 1)
        if self.way is Way.EVALUATE and self.head:
            self.head = None
            self._skips.skip("only `evaluate` reproduces this model's loss", "calibration")
        if self.way is Way.LOGS:
            self._skips.skip(objection, "averaging", "calibration", "true gap")
        self._forget_scorers()

    def _frozen_base(self, examples: Examples) -> FrozenBase | None:
        try:
            return FrozenBase.of(self._model, examples.size)
        except Exception:
            # It only saves time.
            return None

    def _joined_rows(self, examples: Examples) -> int | None:
        """How many examples to score in one call, or None to keep to Keras's batches."""
        if self.way >= Way.KERAS_BATCHES or fixed_batch_size(self._model) or is_summed(self._model):
            return None
        size = examples.batch_sizes[0]
        x = examples.first.x
        # Convolutions turn an image into many, which must still fit the processor's cache.
        growth = _IMAGE_GROWTH if any(len(a.shape) > 3 for a in arrays_in(x)) else 1
        width = growth * example_width(x) + self._outputs_per_example
        rows = min(ELEMENTS_PER_CALL // width, self._most_rows or _MOST_ROWS)
        count = min(rows // size, _MOST_BATCHES_JOINED)
        return count * size if count > 1 else None

    @property
    def _outputs_per_example(self) -> int:
        return sum(math.prod(length or 1 for length in shape[1:]) for shape in self.output_shapes)

    def _forget_scorers(self) -> None:
        """Each is made again when next needed, because tracing takes time."""
        vars(self).pop("_validation_scorer", None)
        vars(self).pop("_train_scorer", None)

    @property
    def _keras_scorer(self) -> KerasScorer:
        assert self._validation_by_keras is not None
        return self._validation_by_keras

    @functools.cached_property
    def _validation_scorer(self) -> Any:
        if self.way >= Way.EVALUATE:
            return self._keras_scorer
        assert self._sources.validation is not None
        return self._probe_scorer(self._sources.validation, self._with_metrics, self.head)

    @functools.cached_property
    def _train_scorer(self) -> KerasScorer | ProbeScorer:
        sources = self._sources
        assert sources.train is not None
        # With no validation data to check against, only Keras's own way is safe.
        if self.way >= Way.EVALUATE or sources.validation is None:
            return KerasScorer(self._model, sources.train, sources.train_is_given)
        return self._probe_scorer(sources.train, with_metrics=False, head=None)

    def _probe_scorer(
        self, examples: Examples, with_metrics: bool, head: OutputLayer | None
    ) -> ProbeScorer:
        base = self._base if self.way is Way.FROZEN_FEATURES else None
        if base is not None:
            examples = base.features_of(examples)
        rows = self._joined_rows(examples)
        return ProbeScorer(
            self._model, examples, rows, with_metrics, head, self._outputs_per_example, base
        )
