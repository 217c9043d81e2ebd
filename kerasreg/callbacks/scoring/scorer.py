"""Scores a model's current weights on data, in inference mode and without penalties."""

import dataclasses
import inspect
from typing import Any

import keras
import numpy as np
from keras import ops

from kerasreg._core.batches import Batch, Batches
from kerasreg._core.compiled_loss import CompiledLoss
from kerasreg._core.probe import Probe, gathered
from kerasreg._core.replicas import replica_count
from kerasreg._core.scopes import preserved_state, substituted
from kerasreg._core.tensors import Tensor, widen
from kerasreg.callbacks.scoring.output_layer import OutputLayer
from kerasreg.callbacks.scoring.temperature import fit_temperature


@dataclasses.dataclass(frozen=True)
class Score:
    """`evaluate` gives `loss + penalty`. `comparable` is the loss at a mean sample weight of 1."""

    loss: float
    penalty: float
    comparable: float
    calibrated: float
    temperature: float = 1.0


class _MaskReader(keras.Layer):
    def __init__(self) -> None:
        super().__init__(dtype="float32")
        self.supports_masking = True
        self.built = True

    def call(self, outputs: Tensor, mask: Tensor = None) -> Tensor:
        return ops.ones_like(outputs[..., 0]) if mask is None else ops.cast(mask, "float32")

    def compute_mask(self, inputs: Tensor, previous_mask: Tensor) -> None:
        return None


class Scorer:
    """Scores with the model's own `compute_loss`, so any loss works."""

    def __init__(
        self, model: keras.Model, loss: CompiledLoss | None, output_layer: OutputLayer | None
    ) -> None:
        self._model, self._loss, self._output_layer = model, loss, output_layer
        self._read_mask = _MaskReader()
        self._probe = Probe(model, self._forward)

    def score(self, batches: Batches, calibrate: bool = False) -> Score:
        totals, rows = np.zeros(3), []
        with preserved_state(self._model):
            feeds = ((_feed(batch, batches.mean_weight), batch.size) for batch in batches)
            results = [(self._probe.predict_on_batch(feed), size) for feed, size in feeds]
        for result, size in results:
            # Each replica of a `tf.distribute` strategy appends the same results.
            totals += result["losses"][:3].astype("float64") * size
            if calibrate and self._loss and self._output_layer:
                rows.append(self._loss.rows(**result["rows"]))
        loss, penalty, comparable = map(float, totals / batches.size)
        if not rows:
            return Score(loss, penalty, comparable, calibrated=loss)
        logits, targets, weights, divisors = zip(*rows)
        temperature, calibrated = fit_temperature(
            np.concatenate(logits), np.concatenate(targets), np.concatenate(weights) / sum(divisors)
        )
        return Score(loss, penalty, comparable, calibrated, temperature)

    def _forward(self, feed: dict[str, Any]) -> dict[str, Tensor]:
        model, result = self._model, {}
        with substituted(model):
            if self._output_layer is None:
                outputs = model(feed["x"], training=False)
            else:
                outputs, logits = self._output_layer.run(model, feed["x"])
                # The labels come back with the logits, which may span several processes' data.
                rows = {"logits": logits, "labels": feed["y"], "sample_weight": feed.get("weight")}
                rows["mask"] = self._read_mask(keras.tree.flatten(outputs)[0])
                result["rows"] = {
                    name: gathered(keras.tree.flatten(value)[0])
                    for name, value in rows.items()
                    if value is not None
                }
            penalty = _penalty(model)
            loss = comparable = _total_loss(model, feed, outputs, "weight") - penalty
            if "unit_weight" in feed:
                comparable = _total_loss(model, feed, outputs, "unit_weight") - penalty
        return {**result, "losses": ops.stack([loss, penalty, comparable])}


def _feed(batch: Batch, mean_weight: Any = None) -> dict[str, Any]:
    feed = {"x": batch.x, "y": batch.y, "weight": batch.sample_weight}
    if mean_weight is not None:
        feed["unit_weight"] = keras.tree.map_structure(
            lambda weight, mean: (weight / mean).astype("float32"), batch.sample_weight, mean_weight
        )
    return {key: value for key, value in feed.items() if value is not None}


def _total_loss(model: keras.Model, feed: dict[str, Any], outputs: Any, weight_key: str) -> Tensor:
    takes_training = "training" in inspect.signature(model.compute_loss).parameters
    mode = {"training": False} if takes_training else {}
    loss = model.compute_loss(feed["x"], feed.get("y"), outputs, feed.get(weight_key), **mode)
    return ops.cast(ops.mean(loss), "float32") * replica_count()


def _penalty(model: keras.Model) -> Tensor:
    """A model with no compiled loss has its loss in `add_loss`, so only weight penalties count."""
    if model.loss is None:
        terms = [w.regularizer(w) for w in model.trainable_weights if w.regularizer is not None]
    else:
        terms = model.losses
    return ops.cast(sum((ops.sum(widen(term)) for term in terms), ops.zeros(())), "float32")
