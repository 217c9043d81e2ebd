"""The ways to score a model's current weights. `SCORERS` lists them, fastest first."""

import collections
import contextlib
import copy
import dataclasses
import inspect
import itertools
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, ClassVar

import keras
import numpy as np
from keras import ops

from kerasreg._core.anatomy import (
    distinct,
    fixed_batch_size,
    has_graph,
    is_stock,
    kernels,
    takes_training,
    walk,
)
from kerasreg._core.batches import ELEMENTS_PER_CALL, Batch, arrays_in, example_width
from kerasreg._core.compiled_loss import (
    by_output,
    evaluates_as_compiled,
    is_summed,
    reductions,
)
from kerasreg._core.data import SMALL_BYTES, Examples, Replay
from kerasreg._core.graph import Graph, Node, lookup, replay, trace
from kerasreg._core.keras_internals import kept_on_failure, swap_compiled_step
from kerasreg._core.probe import Probe, gathered
from kerasreg._core.replicas import replica_count
from kerasreg._core.scopes import all_variables, discarding_updates, preserved_state, shadowed
from kerasreg._core.tensors import Tensor, widen
from kerasreg.callbacks.calibration import (
    ERRORS_TO_SHARPEN,
    KNOTS,
    STEP,
    Calibration,
    LogitSums,
    OutputLayer,
    Sums,
    calibrate,
    knots_around,
)

# Up to this many logits an example, all knots are summed at once. Beyond, a few at a time.
_FEW_LOGITS = 64
_KNOTS_AT_A_TIME = 3
# Beyond this many, one example at a time too.
_MANY_LOGITS = 2**13
# Then the temperature comes from a sample: of this many predictions, or this share if that is more.
_SAMPLED_PREDICTIONS = 256
_SAMPLED_SHARE = 1 / 32
# Counts and metric states add up over batches. Losses are averaged.
_ADDED = ("errors", "metric")
_MOST_BATCHES_JOINED = 16
_MOST_ROWS = 1024
# Convolutions turn an image into about this many, which must still fit the processor's cache.
_IMAGE_GROWTH = 6


@dataclasses.dataclass(frozen=True)
class Score:
    """How a set of weights does on a set of examples."""

    # What `evaluate` would return: the loss with penalties and without class weights, and metrics.
    logs: dict[str, Any]
    # With class weights and without penalties.
    loss: float
    penalty: float
    # The same loss at a mean sample weight of 1, so that two sets can be compared.
    comparable: float
    calibration: Calibration | None = None
    # False if the loss of the logits is not the model's loss, which rules calibration out.
    logits_agree: bool = True
    # Whether the calibration comes from a sample of the examples.
    is_sampled: bool = False

    @property
    def calibrated(self) -> float:
        """The loss at the best temperature, where that is worth using."""
        found = self.calibration
        is_useful = found is not None and found.loss < self.loss and not found.harms_hard_labels
        return found.loss if found is not None and is_useful else self.loss


def is_close(ours: Any, theirs: Any, tolerance: float) -> bool:
    """Whether two scores agree. Any two that are not finite do."""
    ours, theirs = float(np.sum(ours)), float(np.sum(theirs))
    if not (math.isfinite(ours) and math.isfinite(theirs)):
        return not (math.isfinite(ours) or math.isfinite(theirs))
    return abs(ours - theirs) <= tolerance * max(abs(theirs), 0.01)


def rounding_of(model: keras.Model) -> float:
    """The relative error that rounding may put between two ways to compute the model's loss."""
    is_half = any("16" in layer.compute_dtype for layer in walk(model))
    return 2e-2 if is_half else 2e-4


@dataclasses.dataclass(frozen=True)
class ScorerOptions:
    """What a scorer is to find besides the loss, and what it needs to know of the model."""

    with_metrics: bool = False
    # The layer whose best temperature is wanted.
    head: OutputLayer | None = None
    outputs_per_example: int = 1
    classes: int = 1
    most_rows: int | None = None
    # Whether the temperature of a very large output may come from a sample of the examples.
    may_sample: bool = True
    frozen_base: FrozenBase | None = None
    # Whether the examples are yet to go through the preprocessing in the model's own `evaluate`.
    is_raw: bool = False


class Scorer:
    """Scores whatever weights the model holds, on one set of examples."""

    name: ClassVar[str]
    # Whether it departs from Keras's batches to save time, so that the next scorer can do as much.
    is_shortcut: ClassVar[bool] = False

    def __init__(self, model: keras.Model, examples: Examples, options: ScorerOptions) -> None:
        self._model, self.examples, self._options = model, examples, options

    @classmethod
    def suits(cls, model: keras.Model, examples: Examples, options: ScorerOptions) -> bool:
        return True

    def score(self) -> Score:
        raise NotImplementedError

    def copy(self) -> Scorer:
        """A scorer that shares what this one has compiled, to be given preprocessed examples."""
        twin = copy.copy(self)
        twin._options = dataclasses.replace(self._options, is_raw=False)
        return twin


class BatchScorer(Scorer):
    """Runs Keras's own batches through the model and its `compute_loss`, in one compiled pass."""

    name = "Keras's batches"

    def __init__(
        self,
        model: keras.Model,
        examples: Examples,
        options: ScorerOptions,
        run: Callable[..., Any] | None = None,
    ) -> None:
        """`run` stands in for the model, where the examples hold a frozen base's features."""
        super().__init__(model, examples, options)
        self._run = model if run is None else run
        self._rows = self.rows_for(model, examples, options)
        self._with_metrics, self._head = options.with_metrics, options.head
        self._sample: BatchScorer | None = None
        size = _calibration_sample_size(examples, options)
        if size is not None:
            options = dataclasses.replace(options, with_metrics=False, may_sample=False)
            self._sample, self._head = BatchScorer(model, examples.subset(size), options, run), None
        self._rounding = rounding_of(model)
        self._variables = all_variables(model)
        self._metric_variables = model.metrics_variables
        self._active = _activity_penalized(model)
        self._takes_training = "training" in inspect.signature(model.compute_loss).parameters
        has_few = options.outputs_per_example <= _FEW_LOGITS
        self._knot_count = len(KNOTS) if has_few else _KNOTS_AT_A_TIME
        self._last_knot = 0
        if self._head is not None:
            self._logit_sums = LogitSums(
                self._head.loss, one_at_a_time=options.outputs_per_example > _MANY_LOGITS
            )
        self._probe = Probe(model, self._forward)

    @classmethod
    def rows_for(cls, model: keras.Model, examples: Examples, options: ScorerOptions) -> int | None:
        """How many examples to score in one call, or None to keep to Keras's batches."""
        return None

    def score(self) -> Score:
        knots = knots_around(self._last_knot, self._knot_count)
        totals = self._totals(self.examples.batches(self._rows), knots)
        logged, loss, comparable, penalty, added = map(float, totals["losses"])
        logs = {**self._metrics(totals), "loss": logged}
        plain = Score(logs, loss, penalty, comparable)
        if self._sample is not None and math.isfinite(loss):
            return _calibrated_like(plain, self._sample.score())
        if self._head is None or not math.isfinite(loss):
            return plain
        of_logits = totals["sums"][0, 0] + added
        slack = 2 * totals["saturated"]
        nearest = np.clip(loss, of_logits - slack, of_logits + slack)
        if not is_close(nearest, loss, self._rounding):
            return dataclasses.replace(plain, logits_agree=False)
        may_sharpen = self._head.may_grow and totals["errors"] >= ERRORS_TO_SHARPEN
        found = calibrate(dict(zip(knots, totals["sums"])), self._sums_at, may_sharpen)
        self._last_knot = round(-math.log(found.temperature, STEP))
        # A temperature also shrinks what smoothing adds, which is no gain on the real labels.
        hard_gain = (
            totals["sums"][0, 0] - found.loss - totals["smoothing"] * (1 - 1 / found.temperature)
        )
        harms = bool(self._head.loss.label_smoothing and hard_gain < 0)
        return dataclasses.replace(
            plain, calibration=Calibration(found.temperature, found.loss + added, harms)
        )

    def folding_halves_logits(self) -> bool:
        """Whether the head scales the logits and nothing else. It leaves the head changed."""
        if self._sample is not None:
            return self._sample.folding_halves_logits()
        assert self._head is not None
        batch = [next(self.examples.batches(self._rows))]
        knots = [0, *[-2] * self._knot_count]  # Knot -2 halves the logits.
        expected = self._totals(batch, knots)["sums"][1, 0]
        self._head.fold(2.0)
        return is_close(self._totals(batch, knots)["sums"][0, 0], expected, self._rounding)

    def _sums_at(self, knot: int) -> Sums:
        knots = knots_around(knot, self._knot_count)
        return dict(zip(knots, self._totals(self.examples.batches(self._rows), knots)["sums"]))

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
        weights = self.examples.weights_of(batch)
        if weights is not batch.sample_weight:
            feed["class_weight"] = weights
        if weights is not None:
            feed["unit_weight"] = keras.tree.map_structure(
                lambda w, mean: None if w is None else (w / (mean or 1)).astype("float32"),
                weights,
                self.examples.mean_weight,
            )
        if self._head is not None:
            # A row for each example, because a distribution splits every input by rows.
            feed["inverses"] = np.tile(np.float32(STEP ** np.array(knots)), (batch.size, 1))
        return {key: value for key, value in feed.items() if value is not None}

    def _forward(self, feed: dict[str, Any]) -> dict[str, Tensor]:
        model, x, y, result = self._model, feed["x"], feed.get("y"), {}
        zeros = {id(v): ops.zeros(v.shape, v.dtype) for v in self._metric_variables}
        with discarding_updates(self._variables, zeros):
            if self._head is None:
                outputs = self._run(x, training=False)
            else:
                outputs, logits = self._head.run(self._run, x)
                weights = feed.get("class_weight", feed.get("weight"))
                inverses = ops.max(feed["inverses"], axis=0)
                output, labels, weights = (self._of_head(outputs, p) for p in (outputs, y, weights))
                result = self._logit_sums(output, logits, labels, weights, inverses)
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

    def _of_head(self, outputs: Any, values: Any) -> Any:
        """Of outputs, targets or weights, those that belong to the output being calibrated."""
        assert self._head is not None
        flat = by_output(self._model, outputs, values)
        if len(flat) == len(keras.tree.flatten(outputs)):
            return flat[self._head.place]
        # Keras lets the outputs that have no loss go without targets.
        return next(iter(arrays_in(values)), None)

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


class JoinedScorer(BatchScorer):
    """Joins small batches into larger ones, because a call costs more than its arithmetic."""

    name = "joined batches"
    is_shortcut = True

    @classmethod
    def suits(cls, model: keras.Model, examples: Examples, options: ScorerOptions) -> bool:
        return cls.rows_for(model, examples, options) is not None

    @classmethod
    def rows_for(cls, model: keras.Model, examples: Examples, options: ScorerOptions) -> int | None:
        # Keras logs no class-weighted loss, so nothing would show that joining had changed it.
        divides_by_weight = "mean_with_sample_weight" in reductions(model)
        if divides_by_weight and examples.has_class_weights:
            return None
        if fixed_batch_size(model) or is_summed(model):
            return None
        size, x = examples.batch_sizes[0], examples.first.x
        growth = _IMAGE_GROWTH if any(len(a.shape) > 3 for a in arrays_in(x)) else 1
        width = growth * example_width(x) + options.outputs_per_example
        rows = min(ELEMENTS_PER_CALL // width, options.most_rows or _MOST_ROWS)
        count = min(rows // size, _MOST_BATCHES_JOINED)
        return count * size if count > 1 else None


class FeatureScorer(JoinedScorer):
    """Runs the frozen start of a model once, and only the rest of it for each score."""

    name = "frozen features"

    def __init__(self, model: keras.Model, examples: Examples, options: ScorerOptions) -> None:
        assert options.frozen_base is not None
        base = options.frozen_base
        super().__init__(model, base.features_of(examples), options, base.run_rest)

    @classmethod
    def suits(cls, model: keras.Model, examples: Examples, options: ScorerOptions) -> bool:
        return options.frozen_base is not None


class FrozenBase:
    """The calls that depend on no trainable weight, and the features that they hand to the rest."""

    def __init__(self, model: keras.Model, graph: Graph) -> None:
        self._model, self._graph = model, graph
        self._frozen, self._rest = graph.split(
            lambda node: bool(getattr(node.operation, "trainable_weights", None))
        )
        changing = {id(tensor) for node in self._rest for tensor in node.outputs}
        used = [t for node in self._rest for t in node.inputs] + keras.tree.flatten(graph.outputs)
        self._features = distinct(t for t in used if id(t) not in changing)
        self._entry = keras.Model(graph.inputs, keras.tree.flatten(graph.inputs))
        self._probe = Probe(model, self._extract)

    @classmethod
    def of(cls, model: keras.Model, examples: int) -> FrozenBase | None:
        """The model's frozen base, if it has one whose features for so many examples are small."""
        is_spread = _replicas(model) > 1 or keras.distribution.distribution() is not None
        if is_spread or not has_graph(model) or all(k.trainable for k in kernels(model)):
            return None
        try:
            base = cls(model, trace(model, inline=True))
        except Exception:
            return None  # It only saves time.
        layers = [n.operation for n in base._frozen if isinstance(n.operation, keras.Layer)]
        widths = [math.prod(n or math.inf for n in t.shape[1:]) for t in base._features]
        is_small = 4 * sum(widths) * examples <= SMALL_BYTES
        return base if is_small and any(map(kernels, layers)) else None

    def features_of(self, examples: Examples) -> Examples:
        """The same examples, with their features in place of their inputs."""
        batches = (
            Batch(tuple(self._probe.predict_on_batch(batch.x)), *batch[1:])
            for batch in examples.batches()
        )
        options = dataclasses.replace(examples.options, steps=None, preprocess=None)
        return Examples(examples.name, Replay(iter(list(batches))), options)

    def run_rest(self, features: Any, training: bool = False) -> Any:
        """The model's outputs for these features, in inference mode."""
        values = dict(zip(map(id, self._features), features))
        return lookup(self._graph.outputs, replay(self._rest, values, _in_inference))

    def _extract(self, x: Any) -> list[Any]:
        with discarding_updates(all_variables(self._model)):
            values = self._graph.bind(self._entry(x))
            return lookup(self._features, replay(self._frozen, values, _in_inference))


def _replicas(model: keras.Model) -> int:
    return getattr(getattr(model, "distribute_strategy", None), "num_replicas_in_sync", 1)


def _in_inference(node: Node, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Runs one call of a graph. Keras's augmentation layers would train unless told otherwise."""
    if isinstance(node.operation, keras.Layer) and takes_training(node.operation):
        kwargs = {**kwargs, "training": False}
    return node.operation(*args, **kwargs)


class EvaluateScorer(Scorer):
    """Calls the model's `evaluate`, which suits whatever Keras can fit. It finds no temperature."""

    name = "evaluate"

    def __init__(self, model: keras.Model, examples: Examples, options: ScorerOptions) -> None:
        super().__init__(model, examples, options)
        self._test_function: Any = None

    def score(self) -> Score:
        model, examples = self._model, self.examples
        logs = self.logs()
        weighted = self.logs(with_class_weights=True) if examples.has_class_weights else logs
        penalty = 0.0
        # A step of the user's own may add the penalties or leave them out.
        if is_stock(type(model).test_step) and evaluates_as_compiled(model):
            terms = (w.regularizer(w) for w in model.trainable_weights if w.regularizer)
            penalty = sum(float(keras.ops.convert_to_numpy(widen(term)).sum()) for term in terms)
        loss = float(weighted.get("loss", math.nan)) - penalty
        return Score(logs, loss, penalty, loss / examples.weight_scale(model))

    def logs(self, with_class_weights: bool = False) -> dict[str, Any]:
        with self._testing():
            return self._evaluate(with_class_weights)

    def first_batch_logs(self, times: int = 1) -> list[dict[str, Any]]:
        model, batch = self._model, self.examples.first
        is_own = self._options.is_raw and not self.examples.options.preprocess
        evaluate = type(model).evaluate if is_own else keras.Model.evaluate
        arguments = {**batch._asdict(), "batch_size": batch.size}
        if not isinstance(self.examples.data, tuple | list):
            # As a stream, so that the step gets it in the form in which it gets the rest.
            parts = tuple(part for part in batch if part is not None)
            arguments = {"x": (parts for _ in itertools.count()), "steps": 1}
        with self._testing():
            return [evaluate(model, **arguments, verbose=0, return_dict=True) for _ in range(times)]

    def is_random(self) -> bool:
        """Whether the model scores the same examples differently each time, as a VAE does."""
        first, second = self.first_batch_logs(times=2)
        return not all(is_close(first[key], second[key], 1e-7) for key in first)

    def _evaluate(self, with_class_weights: bool) -> dict[str, Any]:
        model, examples = self._model, self.examples
        # A model's own `evaluate` may preprocess, which must happen once. Ours cannot add
        # class weights to a raw stream, so there the preprocessing is ours too.
        is_own = self._options.is_raw and not (with_class_weights and examples.options.preprocess)
        arguments = examples.evaluate_arguments(with_class_weights, is_preprocessed=not is_own)
        evaluate = type(model).evaluate if is_own else keras.Model.evaluate
        return evaluate(model, **arguments, verbose=0, return_dict=True)

    @contextlib.contextmanager
    def _testing(self) -> Iterator[None]:
        """Evaluates through a function of our own, and puts back the model's state and metrics.

        On TensorFlow, a function that has seen labels both as a column and flat forgets their
        rank, which would break `fit`'s validation.
        """
        model = self._model
        metrics = [(variable, variable.numpy()) for variable in model.metrics_variables]
        theirs = swap_compiled_step(model, "test", self._test_function)
        unwrapping = _unwrapping(model) if self.examples.is_bare else contextlib.nullcontext()
        try:
            with preserved_state(model), kept_on_failure(model), _unsharded(), unwrapping:
                yield
        finally:
            self._test_function = swap_compiled_step(model, "test", theirs)
            for variable, value in metrics:
                variable.assign(value)


# Fastest first. An `Evaluation` steps down this list whenever a scorer fails, or differs from what
# Keras logged. Past its end, the logs alone choose the weights.
SCORERS: tuple[type[Scorer], ...] = (FeatureScorer, JoinedScorer, BatchScorer, EvaluateScorer)


def _calibration_sample_size(examples: Examples, options: ScorerOptions) -> int | None:
    """How many examples the temperature is to be found from, or None for all."""
    if (
        options.head is None
        or not options.may_sample
        or options.outputs_per_example <= _MANY_LOGITS
    ):
        return None
    predictions = max(options.outputs_per_example // options.classes, 1)
    size = math.ceil(max(_SAMPLED_PREDICTIONS / predictions, _SAMPLED_SHARE * examples.size))
    return size if 2 * size <= examples.size else None


def _calibrated_like(score: Score, sample: Score) -> Score:
    """The score, with a temperature that lowers its loss by the same share as the sample's."""
    found = sample.calibration
    if found is not None:
        share = found.loss / sample.loss if sample.loss > 0 else 1.0
        found = dataclasses.replace(found, loss=score.loss * share)
    return dataclasses.replace(
        score, calibration=found, logits_agree=sample.logits_agree, is_sampled=True
    )


def _sum(terms: Iterable[Tensor]) -> Tensor:
    return ops.cast(sum((ops.sum(widen(term)) for term in terms), ops.zeros(())), "float32")


def _activity_penalized(model: keras.Model) -> list[keras.Layer]:
    """The outermost layers with an activity regularizer."""
    found = [layer for layer in walk(model) if layer.activity_regularizer is not None]
    inner = {id(part) for layer in found for part in walk(layer)[1:]}
    return [layer for layer in found if id(layer) not in inner]


def _unwrapping(model: keras.Model) -> contextlib.AbstractContextManager[None]:
    """Hands `test_step` the `x` out of each `(x,)`, which is all that a generator may yield."""
    step = model.test_step
    return shadowed(model, test_step=lambda *arguments: step(*arguments[:-1], arguments[-1][0]))


@contextlib.contextmanager
def _unsharded() -> Iterator[None]:
    """Has every process score all the examples, because Keras refuses to shard arrays."""
    distribution = keras.distribution.distribution()
    if distribution is None:
        yield
        return
    shards, distribution.auto_shard_dataset = distribution.auto_shard_dataset, False
    try:
        yield
    finally:
        distribution.auto_shard_dataset = shards
