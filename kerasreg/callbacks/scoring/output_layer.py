"""Finds the layer that makes a classifier's logits, and folds a temperature into it."""

import math
import re
from collections.abc import Callable
from typing import Any

import keras

from kerasreg._core.anatomy import has_plain_kernel, leaves, walk
from kerasreg._core.compiled_loss import CompiledLoss
from kerasreg._core.probe import abstract_call
from kerasreg._core.scopes import intercepted
from kerasreg._core.tensors import Tensor
from kerasreg.layers import DropConnectDense, VariationalDropoutDense

_LINEAR = tuple(
    getattr(keras.layers, name)
    for name in (
        *("Dense", "EinsumDense", "Conv1D", "Conv2D", "Conv3D"),
        *("Conv1DTranspose", "Conv2DTranspose", "Conv3DTranspose"),
    )
)
_SEPARABLE = (keras.layers.SeparableConv1D, keras.layers.SeparableConv2D)
_SQUASHING = (keras.activations.softmax, keras.activations.sigmoid)


class NotFoldable(Exception):
    """Says why no temperature can be folded into the model."""


class OutputLayer:
    """The last linear layer that the model runs, and the activation layer after it, if any.

    This is a guess from the order of calls. The scorer checks it against the model's own loss.
    """

    def __init__(self, caller: keras.Layer, activation: keras.Layer | None) -> None:
        self._caller, self._activation = caller, activation
        self.layer = _unwrapped(caller)
        kernel = "pointwise_kernel" if isinstance(self.layer, _SEPARABLE) else "kernel"
        scaled = (getattr(self.layer, name, None) for name in (kernel, "bias"))
        self._scaled = [] if _folds_itself(self.layer) else [w for w in scaled if w is not None]

    @classmethod
    def find(cls, calls: list[keras.Layer], loss: CompiledLoss | None) -> OutputLayer:
        """`calls` comes from `trace_calls`."""
        if loss is None or not loss.is_cross_entropy:
            raise NotFoldable("the loss is not a single, plain cross-entropy")
        heads = [layer for layer in calls if _is_head(layer)]
        if not heads or sum(layer is heads[-1] for layer in heads) > 1:
            raise NotFoldable("the model does not end in a Dense or convolutional layer of its own")
        head = _unwrapped(heads[-1])
        if not has_plain_kernel(head) or not head.trainable:
            raise NotFoldable(f"'{head.name}' is frozen, quantized or under LoRA")
        if isinstance(head, DropConnectDense) and not head.predicts_as_dense:
            raise NotFoldable(f"'{head.name}' uses Gaussian inference")
        found = cls(heads[-1], calls[-1] if _squashes(calls[-1]) else None)
        if not found._keeps_constraints(keras.constraints.NonNeg, keras.constraints.MaxNorm):
            raise NotFoldable(f"it would break the constraint on '{head.name}'")
        return found

    @property
    def may_grow(self) -> bool:
        """Whether a temperature below 1 keeps the layer's constraints."""
        return self._keeps_constraints(keras.constraints.NonNeg)

    def _keeps_constraints(self, *harmless: type) -> bool:
        return all(w.constraint is None or isinstance(w.constraint, harmless) for w in self._scaled)

    def run(self, model: Callable[..., Any], x: Any, from_logits: bool) -> tuple[Any, Tensor]:
        """The model's outputs and logits. Saturated probabilities no longer hold the logits."""
        if from_logits:
            outputs = model(x, training=False)
            return outputs, keras.tree.flatten(outputs)[0]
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


def trace_calls(model: keras.Model, x: Any) -> tuple[list[keras.Layer], list[tuple[int, ...]]]:
    """The linear and activation layers in the order they run, and the shapes of the outputs."""
    parts = walk(model)
    looping = (keras.layers.TimeDistributed, keras.layers.RNN)
    in_loops = {id(inner) for p in parts if isinstance(p, looping) for inner in walk(p)[1:]}
    watched = [p for p in parts if id(p) not in in_loops and (_is_head(p) or _squashes(p))]
    calls: list[keras.Layer] = []

    def record(layer: keras.Layer, call: Any, *args: Any, **kwargs: Any) -> Tensor:
        calls.append(layer)
        return call(*args, **kwargs)

    def run(inputs: Any) -> Any:
        calls.clear()  # Some backends trace twice.
        return model(inputs, training=False)

    with intercepted(watched, record):
        outputs = abstract_call(run, x)
    return calls, [tuple(output.shape) for output in keras.tree.flatten(outputs)]


def is_classifier(model: keras.Model) -> bool:
    """Whether a user could expect calibration, and so wants to know why there was none."""
    losses = leaves(getattr(model, "loss", None))
    names = " ".join(str(getattr(loss, "name", getattr(loss, "__name__", loss))) for loss in losses)
    if re.search(r"entropy|\bce\b|hinge|focal|dice|tversky", names.lower()):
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
