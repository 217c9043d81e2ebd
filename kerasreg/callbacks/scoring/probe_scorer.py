"""Scores a model's current weights in one compiled pass, through its own `compute_loss`."""

import collections
import inspect
import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import keras
import numpy as np
from keras import ops

from kerasreg._core.anatomy import walk
from kerasreg._core.batches import Batch, arrays_in
from kerasreg._core.compiled_loss import CompiledLoss, evaluates_as_compiled
from kerasreg._core.data import Examples
from kerasreg._core.probe import Probe, gathered
from kerasreg._core.replicas import replica_count
from kerasreg._core.scopes import all_variables, discarding_updates
from kerasreg._core.tensors import Tensor, widen
from kerasreg.callbacks.scoring import temperature
from kerasreg.callbacks.scoring.logit_sums import LogitSums
from kerasreg.callbacks.scoring.output_layer import OutputLayer
from kerasreg.callbacks.scoring.score import Score, is_close, rounding_of

# Up to this many logits an example, all knots are summed at once. Beyond, a few at a time.
_FEW_LOGITS = 64
_KNOTS_AT_A_TIME = 3
# Beyond this many, one example at a time too.
_MANY_LOGITS = 2**13
# Counts and metric states add up over batches. Losses are averaged.
_ADDED = ("errors", "metric")


class ProbeScorer:
    """`rows` joins Keras's batches into larger ones. With `head`, it also finds the temperature.

    `run` stands in for calling the model, where the examples hold a frozen base's features.
    """

    def __init__(
        self,
        model: keras.Model,
        examples: Examples,
        rows: int | None,
        with_metrics: bool = False,
        head: OutputLayer | None = None,
        logits_per_example: int = 1,
        run: Callable[..., Any] | None = None,
    ) -> None:
        self._model, self._examples, self._rows = model, examples, rows
        self._with_metrics, self._head = with_metrics, head
        self._run = model if run is None else run
        self._loss = CompiledLoss.if_known(model)
        self._rounding = rounding_of(model)
        self._variables = all_variables(model)
        self._metric_variables = model.metrics_variables
        self._active = _activity_penalized(model)
        self._takes_training = "training" in inspect.signature(model.compute_loss).parameters
        has_few = logits_per_example <= _FEW_LOGITS
        self._knot_count = len(temperature.KNOTS) if has_few else _KNOTS_AT_A_TIME
        self._last_knot = 0
        if self._loss is not None and head is not None:
            self._logit_sums = LogitSums(
                self._loss, one_at_a_time=logits_per_example > _MANY_LOGITS
            )
        self._probe = Probe(model, self._forward)

    def score(self) -> Score:
        knots = temperature.knots_around(self._last_knot, self._knot_count)
        totals = self._totals(self._examples.batches(self._rows), knots)
        logged, loss, comparable, penalty, added = map(float, totals["losses"])
        logs = {**self._metrics(totals), "loss": logged}
        if self._head is None or not math.isfinite(loss):
            return Score(logs, loss, penalty, comparable)
        of_logits = totals["sums"][0, 0] + added
        slack = 2 * totals["saturated"]
        nearest = np.clip(loss, of_logits - slack, of_logits + slack)
        if not is_close(nearest, loss, self._rounding):
            return Score(logs, loss, penalty, comparable, logits_agree=False)
        may_sharpen = self._head.may_grow and totals["errors"] >= temperature.ERRORS_TO_SHARPEN
        found = temperature.calibrate(dict(zip(knots, totals["sums"])), self._sums_at, may_sharpen)
        self._last_knot = round(-math.log(found.temperature, temperature.STEP))
        calibration = temperature.Calibration(found.temperature, found.loss + added)
        return Score(logs, loss, penalty, comparable, calibration)

    def folding_halves_logits(self) -> bool:
        """Whether the head scales the logits and nothing else. It leaves the head changed."""
        assert self._head is not None
        batch = [next(self._examples.batches(self._rows))]
        knots = [0, *[-2] * self._knot_count]  # Knot -2 halves the logits.
        expected = self._totals(batch, knots)["sums"][1, 0]
        self._head.fold(2.0)
        return is_close(self._totals(batch, knots)["sums"][0, 0], expected, self._rounding)

    def _sums_at(self, knot: int) -> temperature.Sums:
        knots = temperature.knots_around(knot, self._knot_count)
        return dict(zip(knots, self._totals(self._examples.batches(self._rows), knots)["sums"]))

    def _totals(self, batches: Iterable[Batch], knots: Sequence[int]) -> dict[str, Any]:
        totals: dict[str, Any] = collections.defaultdict(float)
        size = 0
        for batch in batches:
            size += batch.size
            for key, value in self._probe.predict_on_batch(self._feed(batch, knots)).items():
                # Each replica of a `tf.distribute` strategy appends the same result.
                value = value[0].astype("float64")
                totals[key] += value if key.startswith(_ADDED) else value * batch.size
        return {k: total if k.startswith(_ADDED) else total / size for k, total in totals.items()}

    def _feed(self, batch: Batch, knots: Sequence[int]) -> dict[str, Any]:
        feed = {"x": batch.x, "y": batch.y, "weight": batch.sample_weight}
        weights = self._examples.weights_of(batch)
        if weights is not batch.sample_weight:
            feed["class_weight"] = weights
        if weights is not None:
            feed["unit_weight"] = keras.tree.map_structure(
                lambda w, mean: None if w is None else (w / (mean or 1)).astype("float32"),
                weights,
                self._examples.mean_weight,
            )
        if self._head is not None:
            # A row for each example, because a distribution splits every input by rows.
            feed["inverses"] = np.tile(
                np.float32(temperature.STEP ** np.array(knots)), (batch.size, 1)
            )
        return {key: value for key, value in feed.items() if value is not None}

    def _forward(self, feed: dict[str, Any]) -> dict[str, Tensor]:
        model, x, y, result = self._model, feed["x"], feed.get("y"), {}
        zeros = {id(v): ops.zeros(v.shape, v.dtype) for v in self._metric_variables}
        with discarding_updates(self._variables, zeros):
            if self._head is None or self._loss is None:
                outputs = self._run(x, training=False)
            else:
                outputs, logits = self._head.run(self._run, x, self._loss.from_logits)
                weights = feed.get("class_weight", feed.get("weight"))
                inverses = ops.max(feed["inverses"], axis=0)
                parts = (
                    next(iter(arrays_in(part)), None) for part in (outputs, logits, y, weights)
                )
                result = self._logit_sums(*parts, inverses)  # type: ignore[call-arg]
            logged = self._total_loss(x, y, outputs, feed.get("weight"))
            if self._with_metrics:
                model.compute_metrics(x, y, outputs, feed.get("weight"))
                for index, variable in enumerate(self._metric_variables):
                    result[f"metric {index}"] = ops.convert_to_tensor(variable.value)
            penalty, added = self._penalty(x, y, outputs, feed.get("weight"), logged)
            weighted = [
                self._total_loss(x, y, outputs, feed[key]) if key in feed else logged
                for key in ("class_weight", "unit_weight")
            ]
            result["losses"] = ops.stack([logged, *(w - penalty for w in weighted), penalty, added])
        return {key: gathered(value[None]) for key, value in result.items()}

    def _total_loss(self, x: Any, y: Any, outputs: Any, weights: Any) -> Tensor:
        mode = {"training": False} if self._takes_training else {}
        loss = self._model.compute_loss(x, y, outputs, weights, **mode)
        return ops.cast(ops.mean(loss), "float32") * replica_count()

    def _penalty(
        self, x: Any, y: Any, outputs: Any, weights: Any, total: Tensor
    ) -> tuple[Tensor, Tensor]:
        """The regularizers' part of the loss, and that of other `add_loss` terms, such as a KL."""
        model = self._model
        penalized = [(w, w.regularizer) for w in model.trainable_weights if w.regularizer]
        try:
            for weight, _ in penalized:
                weight.regularizer = None
            activity = _sum(term for layer in self._active for term in layer.losses)
            added = _sum(model.losses) - activity
            if not evaluates_as_compiled(model):
                # It may add the penalties or leave them out.
                bare = self._total_loss(x, y, outputs, weights) if penalized else total
                return total - bare, added
        finally:
            for weight, regularizer in penalized:
                weight.regularizer = regularizer
        return _sum(
            regularizer(weight.value) for weight, regularizer in penalized
        ) + activity, added

    def _metrics(self, totals: dict[str, Any]) -> dict[str, Any]:
        if not self._with_metrics:
            return {}
        variables = self._metric_variables
        states = {id(v): totals[f"metric {i}"].astype(v.dtype) for i, v in enumerate(variables)}
        with discarding_updates(variables, states):
            results = self._model.get_metrics_result()
        values = {name: ops.convert_to_numpy(value) for name, value in results.items()}
        return {name: value.item() if value.size == 1 else value for name, value in values.items()}


def _sum(terms: Iterable[Tensor]) -> Tensor:
    return ops.cast(sum((ops.sum(widen(term)) for term in terms), ops.zeros(())), "float32")


def _activity_penalized(model: keras.Model) -> list[keras.Layer]:
    """The outermost layers with an activity regularizer."""
    found = [layer for layer in walk(model) if layer.activity_regularizer is not None]
    inner = {id(part) for layer in found for part in walk(layer)[1:]}
    return [layer for layer in found if id(layer) not in inner]
