"""Where an ensemble's members part and where they meet again.

In between, member `k` of example `i` is row `i * members + k` of the batch, so dropout,
normalisation and users' own layers work on members without knowing of them.
"""

import math
import types
from typing import Any

import keras
from keras import ops

from kerasreg._core import checks
from kerasreg._core.anatomy import walk
from kerasreg._core.keras_internals import model_in_keras_train_step
from kerasreg._core.tensors import Shape, Tensor, widen

# Keep the logarithms finite. The second is the gap between 1 and the float32 below it.
SMALLEST_PROBABILITY = 1e-30
SMALLEST_COMPLEMENT = 2.0**-24


def by_member(rows: Tensor, members: int) -> Tensor:
    """From `(examples * members, ...)` to `(examples, members, ...)`."""
    return ops.reshape(rows, (-1, members, *ops.shape(rows)[1:]))


def as_rows(grouped: Tensor) -> Tensor:
    """The inverse of `by_member`."""
    return ops.reshape(grouped, (-1, *ops.shape(grouped)[2:]))


def repeated(x: Tensor, members: int) -> Tensor:
    """Each row `members` times. On TensorFlow, `ops.repeat` takes longer to trace and to run."""
    x = ops.convert_to_tensor(x, sparse=False)
    return as_rows(ops.tile(ops.expand_dims(x, 1), (1, members, *[1] * (len(x.shape) - 1))))


@keras.saving.register_keras_serializable("kerasreg")
class MemberRows(keras.Layer):
    """Gives each member its rows: copies of one tensor, or one tensor each from a list.

    Args:
        members: The number of members.
    """

    def __init__(self, members: int, **kwargs: Any) -> None:
        super().__init__(autocast=False, **kwargs)
        self.members = checks.integer("members", members)
        self.supports_masking = True

    def call(self, inputs: Any) -> Tensor:
        if isinstance(inputs, list | tuple):
            return as_rows(ops.stack([widen(x) for x in inputs], axis=1))
        return repeated(inputs, self.members)

    def compute_mask(self, inputs: Any, previous_mask: Any) -> Tensor:
        mask = keras.tree.flatten(previous_mask)[0]
        return None if mask is None else ops.repeat(mask, self.members, axis=0)

    def compute_output_spec(self, inputs: Any) -> keras.KerasTensor:
        first = keras.tree.flatten(inputs)[0]
        rows = None if first.shape[0] is None else first.shape[0] * self.members
        is_widened = isinstance(inputs, list | tuple) and first.dtype != "float64"
        return keras.KerasTensor((rows, *first.shape[1:]), "float32" if is_widened else first.dtype)

    def get_config(self) -> dict[str, Any]:
        return {**super().get_config(), "members": self.members}


@keras.saving.register_keras_serializable("kerasreg")
class MemberMean(keras.Layer):
    """Averages the members' outputs, in a form that a temperature can be folded into.

    Args:
        members: The number of members.
        activation: `"softmax"` or `"sigmoid"` if the members end in it. Their mean probabilities
            are then turned into logits, divided by the temperature and activated again.
        logits: `"softmax"` or `"sigmoid"` if the members give logits for it. The output is then
            the logits of their mean probabilities. `"auto"` waits for `Ensemble.compile` to
            read this from the loss, and averages the outputs as they are until then.
    """

    def __init__(
        self, members: int, activation: str | None = None, logits: str | None = None, **kwargs: Any
    ) -> None:
        super().__init__(autocast=False, **{"dtype": keras.config.floatx(), **kwargs})
        self.members = checks.integer("members", members)
        self.member_activation = checks.choice(
            "activation", activation, (None, "softmax", "sigmoid")
        )
        self.logits = checks.choice("logits", logits, (None, "auto", "softmax", "sigmoid"))
        self.activation = keras.activations.get(activation)
        self.supports_masking = True
        self.inverse_temperature = self.add_weight(
            shape=(), initializer="ones", trainable=False, name="inverse_temperature"
        )
        self._remember(None, None)

    def _remember(self, output: Tensor, rows: Tensor) -> None:
        # Straight into `vars`, and in an object that Keras neither tracks nor saves.
        self.__dict__["_latest"] = types.SimpleNamespace(output=output, rows=rows)

    def call(self, inputs: Tensor) -> Tensor:
        self._refuse_training_on_the_mean()
        grouped = by_member(ops.cast(inputs, self.variable_dtype), self.members)
        if self.pools_logits:
            logits = self.pool(grouped)
        else:
            logits = self.logits_of(ops.mean(grouped, axis=1))
        output = self.activation(logits * self.inverse_temperature)
        self._remember(output, inputs)
        return output

    def _refuse_training_on_the_mean(self) -> None:
        model = model_in_keras_train_step() if self.trainable else None
        if model is None or any(self is mean for mean in getattr(model, "means", list)()):
            return
        if any(self is part for part in walk(model)):
            raise ValueError(
                f"'{model.name}' holds an ensemble, and would train it on the loss of its mean, as "
                "one wide network. Put the plain model in its place, and call `regularize(model, "
                "ensemble=...)` on the whole. Or set `ensemble.trainable = False`."
            )

    @property
    def pools_logits(self) -> bool:
        return self.logits in ("softmax", "sigmoid")

    def pool(self, grouped: Tensor) -> Tensor:
        """The logits of the mean probabilities, from the members' logits along axis 1."""
        if self.logits == "softmax":
            return ops.logsumexp(ops.log_softmax(grouped), axis=1) - math.log(self.members)
        yes, no = (ops.logsumexp(ops.log_sigmoid(side), axis=1) for side in (grouped, -grouped))
        return yes - no

    def comparable(self, rows: Tensor) -> Tensor:
        """The members' outputs, on the scale of the layer's own."""
        if self.logits == "softmax":
            return ops.log_softmax(rows)
        is_linear = not (self.member_activation or self.pools_logits)
        return rows * self.inverse_temperature if is_linear else rows

    def logits_of(self, mean: Tensor) -> Tensor:
        if self.member_activation is None:
            return mean
        logits = ops.log(ops.maximum(mean, SMALLEST_PROBABILITY))
        if self.member_activation == "softmax":
            return logits
        return logits - ops.log(ops.maximum(1 - mean, SMALLEST_COMPLEMENT))

    def rows_behind(self, output: Tensor) -> Tensor | None:
        """The members' own outputs, if `output` is what this layer last returned."""
        return self._latest.rows if output is self._latest.output else None

    def fold_temperature(self, temperature: float) -> None:
        self.inverse_temperature.assign(self.inverse_temperature / temperature)

    def compute_mask(self, inputs: Tensor, previous_mask: Tensor) -> Tensor:
        if isinstance(previous_mask, keras.KerasTensor):  # It cannot be sliced with a stride.
            return keras.KerasTensor(self.compute_output_shape(previous_mask.shape), "bool")
        return None if previous_mask is None else previous_mask[:: self.members]

    def compute_output_shape(self, input_shape: Shape) -> Shape:
        rows = input_shape[0]
        return (None if rows is None else rows // self.members, *input_shape[1:])

    def get_config(self) -> dict[str, Any]:
        own = {"members": self.members, "activation": self.member_activation, "logits": self.logits}
        return {**super().get_config(), **own}
