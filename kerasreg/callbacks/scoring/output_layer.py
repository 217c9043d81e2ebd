"""Finds the layer that makes a classifier's logits, and folds a temperature into it."""

import math
from typing import Any

import keras
import numpy as np
from keras import ops

from kerasreg._core.anatomy import walk
from kerasreg._core.compiled_loss import CompiledLoss
from kerasreg._core.scopes import intercepted, isolated
from kerasreg._core.tensors import Tensor, densify, widen
from kerasreg.layers import DropConnectDense, VariationalDropoutDense

_SURVIVE_SHRINKING = (type(None), keras.constraints.MaxNorm, keras.constraints.NonNeg)


class NotFoldable(Exception):
    """Says why no temperature can be folded into the model exactly."""


class OutputLayer:
    """The `Dense` whose pre-activations are the logits. `caller` is it or its `TimeDistributed`."""

    def __init__(self, caller: keras.Layer) -> None:
        self.caller = caller
        self.dense = _dense_in(caller)
        self._scaled = [w for w in (self.dense.kernel, self.dense.bias) if w is not None]

    @classmethod
    def find(cls, model: keras.Model, loss: CompiledLoss | None, x: Any) -> "OutputLayer":
        """Finds the layer by running the model on `x`, so subclassed models work too."""
        if loss is None or not loss.is_cross_entropy:
            raise NotFoldable("the loss is not a single, plain cross-entropy")
        parts = walk(model)
        looping = (keras.layers.TimeDistributed, keras.layers.RNN)
        in_loops = {id(i) for p in parts if isinstance(p, looping) for i in walk(p)[1:]}
        called: list[keras.Layer] = []

        def record(layer: keras.Layer, call: Any, *args: Any, **kwargs: Any) -> Tensor:
            called.append(layer)
            return call(*args, **kwargs)

        denses = [p for p in parts if _dense_in(p) is not None and id(p) not in in_loops]
        with isolated(model), intercepted(denses, record):
            model(x, training=False)
        if not called or sum(layer is called[-1] for layer in called) > 1:
            raise NotFoldable("the model does not end in a Dense layer of its own")
        found = cls(called[-1])
        found._check(model, loss, x)
        return found

    def _check(self, model: keras.Model, loss: CompiledLoss, x: Any) -> None:
        dense = self.dense
        if dense.lora_enabled or dense.quantization_mode or not dense.trainable:
            raise NotFoldable(f"'{dense.name}' is frozen, quantized or under LoRA")
        if isinstance(dense, DropConnectDense) and not dense.predicts_as_dense:
            raise NotFoldable(f"'{dense.name}' uses Gaussian inference")
        if not all(isinstance(w.constraint, _SURVIVE_SHRINKING) for w in self._scaled):
            raise NotFoldable(f"it would break the constraint on '{dense.name}'")
        # Trial weights, because real ones may be zeros that would hide a later operation.
        generator = np.random.default_rng(0)
        trial = {
            id(w): generator.normal(size=w.shape) / math.sqrt(w.shape[0]) for w in self._scaled
        }
        seen = []
        for scale in (1.0, 0.5):
            with isolated(model, {key: value * scale for key, value in trial.items()}):
                outputs, logits = self.run(model, x)
                seen.append((_numpy(outputs), _numpy(logits), _numpy(loss.activate(logits))))
        tolerance = 5e-2 if "16" in dense.compute_dtype else 2e-3
        (_, full, _), (_, halved, _) = seen
        is_exact = all(_close(output, expected, tolerance) for output, _, expected in seen)
        if not (is_exact and _close(halved * 2, full, tolerance)):
            raise NotFoldable(f"the output is not just the activated result of '{dense.name}'")

    def run(self, model: keras.Model, x: Any) -> tuple[Any, Tensor]:
        """The model's outputs and logits. Saturated probabilities no longer hold the logits."""
        logits = []

        def record(layer: keras.Layer, call: Any, inputs: Tensor, *args: Any, **kwargs: Any) -> Any:
            kernel = widen(getattr(self.dense, "pruned_kernel", self.dense.kernel))
            product = ops.matmul(
                densify(inputs, keras.backend.standardize_dtype(kernel.dtype)), kernel
            )
            logits.append(product if self.dense.bias is None else product + widen(self.dense.bias))
            return call(inputs, *args, **kwargs)

        with intercepted([self.caller], record):
            outputs = model(x, training=False)
        return outputs, logits[-1]

    def fold(self, temperature: float) -> None:
        for weight in self._scaled:
            weight.assign(weight.numpy() / temperature)
        if isinstance(self.dense, VariationalDropoutDense):
            # The noise shrinks alike, so the same weights stay dropped.
            self.dense.log_sigma2.assign(self.dense.log_sigma2.numpy() - 2 * math.log(temperature))


def _dense_in(layer: keras.Layer) -> Any:
    inner = layer.layer if isinstance(layer, keras.layers.TimeDistributed) else layer
    return inner if isinstance(inner, keras.layers.Dense) else None


def _numpy(structure: Any) -> np.ndarray:
    tensors = keras.tree.flatten(structure)
    return ops.convert_to_numpy(widen(tensors[0])) if len(tensors) == 1 else np.array([])


def _close(a: np.ndarray, b: np.ndarray, tolerance: float) -> bool:
    return a.shape == b.shape and bool(np.abs(a - b).max() <= tolerance * np.abs(b).max())
