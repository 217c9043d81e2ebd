"""What can be known of a model's compiled loss."""

import dataclasses
from typing import Any

import keras
import numpy as np

from kerasreg._core import keras_internals
from kerasreg._core.anatomy import is_stock, leaves

_KINDS = {
    keras.losses.SparseCategoricalCrossentropy: "sparse",
    keras.losses.sparse_categorical_crossentropy: "sparse",
    keras.losses.CategoricalCrossentropy: "categorical",
    keras.losses.categorical_crossentropy: "categorical",
    keras.losses.BinaryCrossentropy: "binary",
    keras.losses.binary_crossentropy: "binary",
    keras.losses.MeanSquaredError: "squared",
    keras.losses.mean_squared_error: "squared",
    keras.losses.MeanAbsoluteError: "absolute",
    keras.losses.mean_absolute_error: "absolute",
}


def evaluates_as_compiled(model: keras.Model) -> bool:
    """Whether `compute_loss` is Keras's own outside training, as it is in an ensemble too."""
    return is_stock(type(model).compute_loss) or getattr(model, "evaluates_as_compiled", False)


def by_output(model: keras.Model, outputs: Any, values: Any) -> list[Any]:
    """Targets or losses in the order of the flattened outputs. As in `fit`, they may go by name."""
    is_named = isinstance(outputs, dict)
    names = sorted(outputs) if is_named else getattr(model, "output_names", None) or ()
    if isinstance(values, dict) and values.keys() <= set(names):
        values = [values.get(name) for name in names]
    return keras.tree.flatten(values)


def output_losses(model: keras.Model, outputs: Any) -> list[Any]:
    """Each flattened output's loss, as a function or an object. None where it is not known."""
    count, given = len(keras.tree.flatten(outputs)), getattr(model, "loss", None)
    losses = by_output(model, outputs, given) if keras.tree.is_nested(given) else [given] * count
    if len(losses) != count or not evaluates_as_compiled(model):
        return [None] * count
    return [None if _is_by_shape(loss) else keras.losses.get(loss) for loss in losses]


def _is_by_shape(loss: Any) -> bool:
    """Whether this is the cross-entropy whose kind Keras picks once it has seen the targets."""
    return str(loss).lower() in ("crossentropy", "ce")


@dataclasses.dataclass(frozen=True)
class CompiledLoss:
    kind: str
    from_logits: bool = False
    label_smoothing: float = 0.0
    ignore_class: int | None = None
    reduction: str | None = "mean"

    @classmethod
    def of(cls, model: keras.Model) -> CompiledLoss | None:
        """None unless the model's loss is one standard loss, as it comes."""
        losses = leaves(getattr(model, "loss", None))
        return cls._as_compiled(model, losses[0]) if len(losses) == 1 else None

    @classmethod
    def of_one_output(cls, model: keras.Model, outputs: Any) -> tuple[int, CompiledLoss | None]:
        """The place of the only output that has a loss, among the flattened, and that loss."""
        given, count = getattr(model, "loss", None), len(keras.tree.flatten(outputs))
        if count == 1:
            return 0, cls.of(model)
        losses = by_output(model, outputs, given)
        places = [place for place, loss in enumerate(losses) if loss is not None]
        if len(losses) != count or len(places) != 1:
            return 0, None
        return places[0], cls._as_compiled(model, losses[places[0]])

    @classmethod
    def _as_compiled(cls, model: keras.Model, given: Any) -> CompiledLoss | None:
        if given is None or not evaluates_as_compiled(model):
            return None
        if _is_by_shape(given):
            loss = keras_internals.chosen_cross_entropy(model)
        else:
            loss = keras.losses.get(given)
        return None if keras_internals.has_loss_weights(model) else cls.of_object(loss)

    @classmethod
    def if_known(cls, model: keras.Model) -> CompiledLoss | None:
        """As `of`, for code that can do without the answer where Keras has changed."""
        try:
            return cls.of(model)
        except keras_internals.KerasChanged:
            return None

    @classmethod
    def of_object(cls, loss: Any) -> CompiledLoss | None:
        is_object = isinstance(loss, keras.losses.Loss)
        kind = next((name for key, name in _KINDS.items() if key in (loss, type(loss))), None)
        if kind is None:
            return None
        config = loss.get_config() if is_object else {}
        if config.get("axis", -1) != -1:
            return None
        return cls(
            kind, **{f.name: config[f.name] for f in dataclasses.fields(cls) if f.name in config}
        )

    @property
    def is_cross_entropy(self) -> bool:
        return self.kind in ("sparse", "categorical", "binary")

    def activate(self, logits: Any) -> Any:
        """What a model with this loss must output, given its logits."""
        if self.from_logits:
            return logits
        return keras.ops.sigmoid(logits) if self.kind == "binary" else keras.ops.softmax(logits)

    def of_constant(self, labels: np.ndarray, weights: np.ndarray | None = None) -> float:
        """The weighted mean loss of the best prediction that ignores the inputs."""
        labels = labels.reshape(len(labels), -1).astype("float64")
        weights = np.ones(len(labels)) if weights is None else weights.reshape(-1)
        if self.kind == "sparse":
            kept = labels[:, 0] != self.ignore_class
            counts = np.bincount(labels[kept, 0].astype(int), weights[kept])
            shares = counts / counts.sum()
        else:
            shares = np.average(labels, axis=0, weights=weights)
        if self.kind == "squared":
            return float(np.average((labels - shares) ** 2, axis=0, weights=weights).mean())
        if self.kind == "absolute":
            errors = np.abs(labels - _weighted_medians(labels, weights))
            return float(np.average(errors, axis=0, weights=weights).mean())
        if self.kind == "binary":
            shares = np.concatenate([shares, 1 - shares])
        share = 0.5 if self.kind == "binary" else 1 / len(shares)
        shares = shares * (1 - self.label_smoothing) + self.label_smoothing * share
        entropy = -float(shares[shares > 0] @ np.log(shares[shares > 0]))
        return entropy / labels.shape[1] if self.kind == "binary" else entropy


def _weighted_medians(columns: np.ndarray, weights: np.ndarray) -> np.ndarray:
    order = columns.argsort(axis=0)
    middle = (weights[order].cumsum(axis=0) >= weights.sum() / 2).argmax(axis=0)
    return np.take_along_axis(np.sort(columns, axis=0), middle[None], axis=0)[0]


def reductions(model: keras.Model) -> set[str | None]:
    """How the model's losses reduce a batch, under Keras's names."""
    losses = [loss for loss in leaves(getattr(model, "loss", None)) if loss is not None]
    return {getattr(loss, "reduction", "sum_over_batch_size") for loss in losses}


def is_summed(model: keras.Model) -> bool:
    """Whether the loss adds up a batch's examples, and so grows with the batch size."""
    return reductions(model) == {"sum"}
