"""The ensemble's model class, which trains each member on its own loss, and its spread."""

from collections.abc import Callable
from typing import Any

import keras
from keras import ops

from kerasreg._core.anatomy import is_stock, leaves
from kerasreg._core.compiled_loss import output_losses
from kerasreg._core.tensors import Tensor, widen
from kerasreg.layers.member_rows import MemberMean, by_member, repeated

_MEANS = ("sum_over_batch_size", "mean", "mean_with_sample_weight")
# Keras's losses that compare or pool the rows of a batch.
_ACROSS_ROWS = {"circle", "dice", "tversky"}


@keras.saving.register_keras_serializable("kerasreg")
class Ensemble(keras.Model):
    """A Functional model that ends in `MemberMean` layers.

    It trains on the mean of the members' losses. On the loss of their mean, they would learn to
    cancel each other's errors on the training data, and overfit as one wide network does.
    """

    # Outside training, the loss is the compiled one.
    evaluates_as_compiled = True

    @property
    def input_spec(self) -> Any:
        """With one input it leaves the checks to its layers, as the `Sequential` that it was did.

        One without an `Input` records its first batch's shape, and still takes other lengths.
        """
        return None if len(self.inputs) == 1 else super().input_spec

    def compile(self, *args: Any, **kwargs: Any) -> None:
        """Also tells the means which outputs the loss reads as logits."""
        super().compile(*args, **kwargs)
        for name, loss in zip(self.output_names, output_losses(self, self.output)):
            for mean in self.means():
                if mean.name == name and mean.logits == "auto" and _takes_logits(loss):
                    is_binary = any("Binary" in cls.__name__ for cls in type(loss).__mro__)
                    mean.logits = "sigmoid" if is_binary else "softmax"

    def compile_from_config(self, config: dict[str, Any]) -> None:
        """Compiles a loaded ensemble. Keras does not, as the class has its own `compile`."""
        self.compile(**keras.saving.deserialize_keras_object(config))
        if self.optimizer is not None:
            self.optimizer.build(self.trainable_variables)

    def compute_loss(
        self,
        x: Any = None,
        y: Any = None,
        y_pred: Any = None,
        sample_weight: Any = None,
        training: bool = True,
    ) -> Tensor:
        loss_of = super().compute_loss
        outputs = keras.tree.flatten(y_pred)
        rows = [self.rows_behind(output) for output in outputs]
        if not training or all(own is None for own in rows):
            return loss_of(x, y, y_pred, sample_weight, training)
        members = self.means()[0].members
        if all(own is not None for own in rows) and _is_mean_over_rows(self.loss):
            y, sample_weight = keras.tree.map_structure(
                lambda t: None if t is None else repeated(t, members), (y, sample_weight)
            )
            return loss_of(x, y, keras.tree.pack_sequence_as(y_pred, rows), sample_weight, training)
        losses = []
        for member in range(members):
            pick = _Pick(member, members)
            picked = [output if own is None else pick(own) for output, own in zip(outputs, rows)]
            predicted = keras.tree.pack_sequence_as(y_pred, picked)
            losses.append(loss_of(x, y, predicted, sample_weight, training))
        return ops.mean(ops.stack(losses), axis=0)

    def means(self) -> list[MemberMean]:
        return [layer for layer in self.layers if isinstance(layer, MemberMean)]

    def rows_behind(self, output: Tensor) -> Tensor | None:
        """The members' rows behind an output of the latest call; None if it has no members."""
        found = (mean.rows_behind(output) for mean in self.means())
        return next((rows for rows in found if rows is not None), None)

    def over_members(
        self, statistic: Callable[..., Tensor], of: Callable[[Tensor], Tensor], output: Tensor
    ) -> Tensor:
        """`statistic` across members of `of(member's output)`, for an output of the latest call."""
        for mean in self.means():
            rows = mean.rows_behind(output)
            if rows is not None:
                rows = mean.comparable(widen(rows))
                return statistic(by_member(of(rows), mean.members), axis=1)
        return statistic(ops.expand_dims(of(widen(output)), 1), axis=1)


class _Pick(keras.Layer):
    """One member's rows. It is a layer so that their mask comes along."""

    def __init__(self, member: int, members: int) -> None:
        super().__init__(autocast=False, name="pick")
        self.rows = slice(member, None, members)
        self.supports_masking = self.built = True

    def call(self, inputs: Tensor) -> Tensor:
        return inputs[self.rows]

    def compute_mask(self, inputs: Tensor, previous_mask: Tensor) -> Tensor:
        return None if previous_mask is None else previous_mask[self.rows]


def _takes_logits(loss: Any) -> bool:
    """Whether this is one of Keras's cross-entropies, on logits along the last axis."""
    is_keras = any(is_stock(cls) and "Crossentropy" in cls.__name__ for cls in type(loss).__mro__)
    config = loss.get_config() if is_keras else {}
    return bool(config.get("from_logits")) and config.get("axis", -1) == -1


def _is_mean_over_rows(losses: Any) -> bool:
    """Whether one call on all members' rows equals the mean of a call for each."""
    for loss in leaves(losses):
        if isinstance(loss, keras.losses.Loss):
            if loss.reduction not in _MEANS:
                return False
            loss = type(loss)
        if callable(loss) and not (hasattr(loss, "__name__") and is_stock(loss)):
            return False
        if str(getattr(loss, "__name__", loss)).lower() in _ACROSS_ROWS:
            return False
    return True


def member_moments(model: Ensemble, output: Tensor, reading: Any) -> dict[str, Tensor]:
    """What `predict_mc` needs of one output of the latest call, with members for samples."""

    def entropy(outputs: Tensor) -> Tensor:
        return reading.entropy(ops, reading.probabilities(outputs))

    mean = widen(output)
    pooled = model.over_members(ops.mean, reading.probabilities, output)
    disagreement = reading.entropy(ops, pooled) - model.over_members(ops.mean, entropy, output)
    return {
        "origin": mean,
        "shift": ops.zeros_like(mean),
        "square": model.over_members(ops.var, widen, output),
        "probability": reading.probabilities(mean),
        "entropy": entropy(mean) - disagreement,
    }
