"""Temperature scaling (Guo et al. 2017), from a few sums, so that no logits need be kept.

`OutputLayer` finds the layer that makes the logits, and folds a temperature into it. `LogitSums`
sums the loss and two derivatives at a few fixed temperatures, called knots. The loss is convex in
the inverse temperature, so `calibrate` can interpolate its minimum between two knots.
"""

import dataclasses
import math
import re
from collections.abc import Callable, Sequence
from typing import Any

import keras
import numpy as np
from keras import ops
from numpy.polynomial import Polynomial

from kerasreg._core.anatomy import has_graph, has_plain_kernel, leaves, walk
from kerasreg._core.compiled_loss import CompiledLoss
from kerasreg._core.graph import trace, upstream
from kerasreg._core.probe import abstract_call, recorded_calls
from kerasreg._core.scopes import intercepted
from kerasreg._core.tensors import Tensor
from kerasreg.layers import DropConnectDense, VariationalDropoutDense

MAX_TEMPERATURE = 100.0
# Knot `k` is the inverse temperature `STEP**k`, so knot 0 leaves the logits as they are.
# A step of 2 is too coarse for thousands of classes.
STEP = 2**0.5
KNOTS = range(-14, 7)
# On a validation set that is all but separated, the best temperature runs to zero.
ERRORS_TO_SHARPEN = 20

# The loss and its first two derivatives by the inverse temperature, at each knot.
Sums = dict[int, np.ndarray]

_POWERS = [Polynomial.basis(degree) for degree in range(6)]
_QUINTIC = np.linalg.inv([[p.deriv(n)(end) for p in _POWERS] for end in (0, 1) for n in range(3)])
_GRID = np.linspace(0, 1, 2049)
_GRID_POWERS = np.vander(_GRID, 6, increasing=True)

_LINEAR = tuple(
    getattr(keras.layers, name)
    for name in (
        *("Dense", "EinsumDense", "Conv1D", "Conv2D", "Conv3D"),
        *("Conv1DTranspose", "Conv2DTranspose", "Conv3DTranspose"),
    )
)
_SEPARABLE = (keras.layers.SeparableConv1D, keras.layers.SeparableConv2D)
_SQUASHING = (keras.activations.softmax, keras.activations.sigmoid)


# The output layer


class NotFoldable(Exception):
    """Says why no temperature can be folded into the model."""


class OutputLayer:
    """The last linear layer that the model runs, and the activation layer after it, if any.

    This is a guess from the order of calls. The scorer checks it against the model's own loss.
    """

    def __init__(
        self, caller: keras.Layer, activation: keras.Layer | None, loss: CompiledLoss, place: int
    ) -> None:
        self._caller, self._activation = caller, activation
        # Its output's loss, and that output's place among the model's.
        self.loss, self.place = loss, place
        self.layer = _unwrapped(caller)
        kernel = "pointwise_kernel" if isinstance(self.layer, _SEPARABLE) else "kernel"
        scaled = (getattr(self.layer, name, None) for name in (kernel, "bias"))
        self._scaled = [] if _folds_itself(self.layer) else [w for w in scaled if w is not None]

    @classmethod
    def find(cls, model: keras.Model, traced: CallTrace) -> OutputLayer:
        """The output layer of the one output that has a loss. Raises `NotFoldable`."""
        place, loss = CompiledLoss.of_one_output(model, traced.outputs)
        if loss is None or not loss.is_cross_entropy:
            raise NotFoldable("the loss is not a single, plain cross-entropy")
        calls = traced.calls_towards(model, place)
        heads = [layer for layer in calls if _is_head(layer)]
        if not heads or sum(layer is heads[-1] for layer in heads) > 1:
            raise NotFoldable("the model does not end in a Dense or convolutional layer of its own")
        head = _unwrapped(heads[-1])
        if not has_plain_kernel(head) or not head.trainable:
            raise NotFoldable(f"'{head.name}' is frozen, quantized or under LoRA")
        if isinstance(head, DropConnectDense) and not head.predicts_as_dense:
            raise NotFoldable(f"'{head.name}' uses Gaussian inference")
        found = cls(heads[-1], calls[-1] if _squashes(calls[-1]) else None, loss, place)
        if not found._keeps_constraints(keras.constraints.NonNeg, keras.constraints.MaxNorm):
            raise NotFoldable(f"it would break the constraint on '{head.name}'")
        return found

    @property
    def may_grow(self) -> bool:
        """Whether a temperature below 1 keeps the layer's constraints."""
        return self._keeps_constraints(keras.constraints.NonNeg)

    def _keeps_constraints(self, *harmless: type) -> bool:
        return all(w.constraint is None or isinstance(w.constraint, harmless) for w in self._scaled)

    def run(self, model: Callable[..., Any], x: Any) -> tuple[Any, Tensor]:
        """The model's outputs and logits. Saturated probabilities no longer hold the logits."""
        if self.loss.from_logits:
            outputs = model(x, training=False)
            return outputs, keras.tree.flatten(outputs)[self.place]
        logits = []

        def record(layer: keras.Layer, call: Any, inputs: Tensor, *args: Any, **kwargs: Any) -> Any:
            if not _is_head(layer):
                logits.append(inputs)
                return call(inputs, *args, **kwargs)
            attributes = vars(self.layer)
            activation, attributes["activation"] = self.layer.activation, keras.activations.linear
            try:
                logits.append(call(inputs, *args, **kwargs))
            finally:
                attributes["activation"] = activation
            return activation(logits[-1])

        with intercepted([self._activation or self._caller], record):
            outputs = model(x, training=False)
        return outputs, logits[-1]

    def fold(self, temperature: float) -> None:
        if _folds_itself(self.layer):
            self.layer.fold_temperature(temperature)
        for weight in self._scaled:
            weight.assign(weight.numpy() / temperature)
        if isinstance(self.layer, VariationalDropoutDense):
            # The noise shrinks alike, so the same weights stay dropped.
            self.layer.log_sigma2.assign(self.layer.log_sigma2.numpy() - 2 * math.log(temperature))


class CallTrace:
    """The linear and activation layers in the order that they run, and the symbolic `outputs`."""

    def __init__(self, model: keras.Model, x: Any) -> None:
        parts = walk(model)
        looping = (keras.layers.TimeDistributed, keras.layers.RNN)
        in_loops = {id(inner) for p in parts if isinstance(p, looping) for inner in walk(p)[1:]}
        watched = [p for p in parts if id(p) not in in_loops and (_is_head(p) or _squashes(p))]
        # For each output, how many calls it took to make it.
        self._ends: list[int | None] = []

        def run(inputs: Any) -> Any:
            calls.clear()  # Some backends trace twice.
            outputs = model(inputs, training=False)
            counts = {id(call.result): count for count, call in enumerate(calls, 1)}
            self._ends = [counts.get(id(output)) for output in keras.tree.flatten(outputs)]
            return outputs

        with recorded_calls(watched) as calls:
            self.outputs = abstract_call(run, x)
        self._calls = [call.layer for call in calls]

    @property
    def shapes(self) -> list[tuple[int, ...]]:
        return [tuple(output.shape) for output in keras.tree.flatten(self.outputs)]

    def calls_towards(self, model: keras.Model, place: int) -> list[keras.Layer]:
        """The calls that may have led to the output in this place."""
        if len(self._ends) == 1:
            return self._calls
        calls = self._calls[: self._ends[place]]
        if not has_graph(model):
            return calls
        graph = trace(model, inline=True)
        output = keras.tree.flatten(graph.outputs)[place]
        last = [node for node in graph.nodes if any(x is output for x in node.outputs)]
        layers = (
            n.operation for n in (*last, *upstream(last)) if isinstance(n.operation, keras.Layer)
        )
        inside = {id(part) for layer in layers for part in walk(layer)}
        return [layer for layer in calls if id(layer) in inside]


def is_classifier(model: keras.Model, of: Callable[[Any], bool] = any) -> bool:
    """Whether `any`, or `all`, of the model's losses are a classifier's."""
    losses = [loss for loss in leaves(getattr(model, "loss", None)) if loss is not None]
    names = [str(getattr(loss, "name", getattr(loss, "__name__", loss))).lower() for loss in losses]
    if names and of(re.search(r"entropy|\bce\b|hinge|focal|dice|tversky", name) for name in names):
        return True
    is_custom = any(callable(loss) and not hasattr(loss, "reduction") for loss in losses)
    return is_custom and _squashes(walk(model)[-1])


def _unwrapped(layer: keras.Layer) -> Any:
    return layer.layer if isinstance(layer, keras.layers.TimeDistributed) else layer


def _folds_itself(layer: keras.Layer) -> bool:
    return hasattr(layer, "fold_temperature")


def _is_head(layer: keras.Layer) -> bool:
    inner = _unwrapped(layer)
    return isinstance(inner, _LINEAR + _SEPARABLE) or _folds_itself(inner)


def _squashes(layer: keras.Layer) -> bool:
    inner = _unwrapped(layer)
    is_softmax = isinstance(inner, keras.layers.Softmax)
    return is_softmax or any(getattr(inner, "activation", None) is f for f in _SQUASHING)


# The loss at each knot


class _MaskReader(keras.Layer):
    """Returns the padding mask that its input carries, which Keras shows only to a layer."""

    def __init__(self) -> None:
        super().__init__(dtype="float32", autocast=False, name="mask_reader")
        self.supports_masking = True
        self.built = True

    def call(self, outputs: Tensor, mask: Tensor = None) -> Tensor:
        if mask is None:
            return ops.ones(ops.shape(outputs)[:-1], "float32")
        return ops.cast(mask, "float32")

    def compute_mask(self, inputs: Tensor, previous_mask: Tensor) -> None:
        return None


class LogitSums:
    """One batch's cross-entropy at several temperatures, reduced as Keras reduces its loss.

    `one_at_a_time` goes through a batch example by example, to spare memory.
    """

    def __init__(self, loss: CompiledLoss, one_at_a_time: bool) -> None:
        self._loss, self._one_at_a_time = loss, one_at_a_time
        self._read_mask = _MaskReader()

    def __call__(
        self, outputs: Tensor, logits: Tensor, labels: Tensor, weights: Any, inverses: Tensor
    ) -> dict[str, Tensor]:
        """Sums the loss at `inverses`: inverse temperatures, of which the first is 1.

        Returns `sums`, a row of the loss and two derivatives for each; `saturated`, the part of
        the loss that Keras may clip away; `errors`, the number of examples predicted wrongly; and
        `smoothing`, which, times the inverse temperature, label smoothing adds to the loss.
        """
        loss, counted = self._loss, self._read_mask(outputs)
        logits = ops.reshape(logits, ops.shape(outputs))
        if loss.kind == "sparse":
            labels = ops.cast(ops.reshape(labels, ops.shape(counted)), "int32")
            if loss.ignore_class is not None:
                counted *= ops.cast(ops.not_equal(labels, loss.ignore_class), "float32")
            labels = ops.where(counted > 0, labels, 0)
        else:
            labels = ops.reshape(labels, ops.shape(logits))
        batch = logits, labels, self._shares(counted, weights)
        is_half = "16" in keras.backend.standardize_dtype(outputs.dtype)
        if not self._one_at_a_time:
            return self._sums(*batch, inverses, is_half)

        def add_example(index: Tensor, totals: dict[str, Tensor]) -> dict[str, Tensor]:
            # ReadOptions the totals makes each turn wait, where TensorFlow would run ten at once.
            index = ops.where(totals["errors"] < 0, 0, index)
            example = (ops.take(part, ops.reshape(index, (1,)), axis=0) for part in batch)
            sums = self._sums(*example, inverses, is_half)  # type: ignore[call-arg]
            return {key: totals[key] + ops.reshape(sums[key], shapes[key]) for key in totals}

        shapes = {"sums": (inverses.shape[0], 3), "saturated": (), "errors": (), "smoothing": ()}
        zeros = {key: ops.zeros(shape, "float32") for key, shape in shapes.items()}
        return ops.fori_loop(0, ops.shape(logits)[0], add_example, zeros)

    def _sums(
        self, logits: Tensor, labels: Tensor, shares: Tensor, inverses: Tensor, is_half: bool
    ) -> dict[str, Tensor]:
        loss, logits = self._loss, ops.cast(logits, "float32")
        if loss.kind != "sparse":
            labels = ops.cast(labels, "float32")
        if loss.kind == "binary":
            # Each label is a two-class problem whose other logit is zero.
            shares = shares[..., None] / ops.cast(ops.shape(logits)[-1], "float32")
            logits = ops.stack([ops.zeros_like(logits), logits], axis=-1)
            labels = ops.stack([1 - labels, labels], axis=-1)

        def targeted(values: Tensor, smoothing: float = loss.label_smoothing) -> Tensor:
            """The sum over classes of the values times their targets."""
            if loss.kind == "sparse":
                total = ops.take_along_axis(values, labels[..., None], axis=-1)[..., 0]
            else:
                total = ops.sum(labels * values, axis=-1)
            if not smoothing:
                return total
            return (1 - smoothing) * total + smoothing * ops.mean(values, axis=-1)

        logits = logits - ops.max(logits, axis=-1, keepdims=True)
        matched = targeted(logits)
        mass = 1.0 if loss.kind == "sparse" else targeted(ops.ones_like(logits))
        inverses = ops.reshape(inverses, (-1, *[1] * len(matched.shape)))
        terms = ops.exp(inverses[..., None] * logits)
        total = ops.sum(terms, axis=-1)
        terms = terms * logits
        mean = ops.sum(terms, axis=-1) / total
        variance = ops.sum(terms * logits, axis=-1) / total - mean * mean
        rows = mass * ops.log(total) - inverses * matched, mass * mean - matched, mass * variance
        places = tuple(range(1, len(total.shape)))

        likeliest = labels if loss.kind == "sparse" else ops.argmax(labels, axis=-1)
        is_wrong = ops.take_along_axis(logits, likeliest[..., None], axis=-1)[..., 0] < 0
        is_wrong = ops.reshape(ops.logical_and(is_wrong, shares > 0), (ops.shape(logits)[0], -1))
        # Beyond this loss, probabilities are rounded or clipped.
        limit = min(4.0 if is_half else 12.0, -math.log(keras.config.epsilon() * logits.shape[-1]))
        saturated = 0.0 if loss.from_logits else targeted(ops.relu(-logits - limit))
        return {
            "sums": ops.stack([ops.sum(row * shares, axis=places) for row in rows], axis=-1),
            "saturated": ops.sum(saturated * shares),
            "smoothing": ops.sum((targeted(logits, 0.0) - matched) * shares),
            "errors": ops.sum(ops.cast(ops.any(is_wrong, axis=1), "float32")),
        }

    def _shares(self, counted: Tensor, weights: Any) -> Tensor:
        """What each prediction's loss is multiplied by in the batch's loss."""
        shares = counted
        if weights is not None:
            rank = len(counted.shape)
            weights = ops.cast(weights, "float32")
            if len(weights.shape) > rank:
                weights = ops.squeeze(weights, axis=-1)
            shares = counted * weights[(..., *[None] * (rank - len(weights.shape)))]
        if self._loss.reduction == "sum":
            return shares
        by_weight = self._loss.reduction == "mean_with_sample_weight"
        return ops.divide_no_nan(shares, ops.sum(shares if by_weight else counted))


# The best temperature


@dataclasses.dataclass(frozen=True)
class Calibration:
    """The temperature with the lowest loss, and that loss."""

    temperature: float
    loss: float
    # Whether it suits only the smoothed labels, and raises the log-loss of the real ones.
    harms_hard_labels: bool = False


def calibrate(sums: Sums, measure: Callable[[int], Sums], may_sharpen: bool) -> Calibration:
    """The best temperature. `sums` holds knot 0, and `measure(k)` gives those around knot `k`."""
    sums = dict(sums)
    highest = KNOTS[-1] if may_sharpen else 0
    while True:
        knots = sorted(k for k in sums if k <= highest)
        if not all(np.isfinite(sums[k]).all() for k in knots):
            return Calibration(1.0, float("nan"))
        if sums[0][1] == 0:
            return Calibration(1.0, float(sums[0][0]))
        above = min((k for k in knots if sums[k][1] > 0), default=highest + 1)
        below = max((k for k in knots if k < above), default=KNOTS[0] - 1)
        if above - below > 1:
            sums |= measure((above + below) // 2)
        elif above > highest:
            return Calibration(STEP**-highest, float(sums[highest][0]))
        elif below < KNOTS[0]:
            return _minimum_after(above, sums | ({} if above + 1 in sums else measure(above)))
        else:
            return _minimum_after(below, sums)


def _minimum_after(knot: int, sums: Sums) -> Calibration:
    """The minimum between a knot and the next, interpolated over the logarithm."""
    ends = []
    for k in (knot, knot + 1):
        loss, slope, curvature = sums[k] * [1, STEP**k, STEP ** (2 * k)]
        ends += [loss, slope * np.log(STEP), (slope + curvature) * np.log(STEP) ** 2]
    temperatures = STEP ** -(knot + _GRID)
    losses = np.where(temperatures <= MAX_TEMPERATURE, _GRID_POWERS @ (_QUINTIC @ ends), np.inf)
    best = losses.argmin()
    return Calibration(float(temperatures[best]), float(losses[best]))


def knots_around(knot: int, count: int) -> Sequence[int]:
    """The knots to sum in one pass: 0, for the model's own loss, and `count` around `knot`."""
    start = int(np.clip(knot - count // 2, KNOTS[0], KNOTS[-1] + 1 - count))
    return [0, *range(start, start + count)]
