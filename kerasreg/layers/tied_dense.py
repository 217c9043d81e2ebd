"""One kernel used in both directions."""

from typing import Any

import keras
from keras import ops

from kerasreg._core import checks
from kerasreg._core.tensors import Shape, Tensor


@keras.saving.register_keras_serializable("kerasreg")
class TiedDense(keras.Layer):
    """A dense layer that can also run backwards, as in a tied autoencoder.

    `tied(x)` is `activation(x @ kernel + bias)`. `tied(h, transpose=True)` is
    `transpose_activation(h @ kernel.T + transpose_bias)`. One layer holds both directions,
    so cloning and saving cannot untie them.

    ```python
    tied = kerasreg.layers.TiedDense(16, "relu", transpose_activation="sigmoid")
    inputs = keras.Input((64,))
    autoencoder = keras.Model(inputs, tied(tied(inputs), transpose=True))
    ```

    Args:
        units: Size of the encoding.
        activation: Applied when encoding.
        transpose_activation: Applied when decoding.
        use_bias: Whether each direction has a bias of its own.
        kernel_initializer: As in `Dense`.
        kernel_regularizer: As in `Dense`; counted once.
        kernel_constraint: As in `Dense`.
    """

    def __init__(
        self,
        units: int,
        activation: Any = None,
        *,
        transpose_activation: Any = None,
        use_bias: bool = True,
        kernel_initializer: Any = "glorot_uniform",
        kernel_regularizer: Any = None,
        kernel_constraint: Any = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        self.units = checks.integer("units", units)
        self.activation = keras.activations.get(activation)
        self.transpose_activation = keras.activations.get(transpose_activation)
        self.use_bias = checks.flag("use_bias", use_bias)
        self.kernel_initializer = keras.initializers.get(kernel_initializer)
        self.kernel_regularizer = keras.regularizers.get(kernel_regularizer)
        self.kernel_constraint = keras.constraints.get(kernel_constraint)
        self.input_spec = keras.InputSpec(min_ndim=2)
        self.supports_masking = True

    def __call__(self, *args: Any, **kwargs: Any) -> Tensor:
        if kwargs.get("transpose") and not self.built:
            raise ValueError(
                f"TiedDense '{self.name}' must encode, or be built, before transpose=True: "
                "only then does it know the size to decode to."
            )
        return super().__call__(*args, **kwargs)

    def build(self, input_shape: Shape) -> None:
        self.kernel = self.add_weight(
            name="kernel",
            shape=(input_shape[-1], self.units),
            initializer=self.kernel_initializer,
            regularizer=self.kernel_regularizer,
            constraint=self.kernel_constraint,
        )
        if self.use_bias:
            self.bias = self.add_weight(name="bias", shape=(self.units,), initializer="zeros")
            self.transpose_bias = self.add_weight(
                name="transpose_bias", shape=(input_shape[-1],), initializer="zeros"
            )

    def call(self, inputs: Tensor, *, transpose: bool = False) -> Tensor:
        kernel = ops.transpose(self.kernel) if transpose else self.kernel
        if inputs.shape[-1] != kernel.shape[0]:
            expected = f"{kernel.shape[0]} features with transpose={transpose}"
            raise checks.invalid("inputs.shape", expected, tuple(inputs.shape))
        outputs = ops.matmul(ops.cast(inputs, self.compute_dtype), kernel)
        if self.use_bias:
            outputs = ops.add(outputs, self.transpose_bias if transpose else self.bias)
        return self.transpose_activation(outputs) if transpose else self.activation(outputs)

    def get_config(self) -> dict[str, Any]:
        return {
            **super().get_config(),
            "units": self.units,
            "activation": keras.activations.serialize(self.activation),
            "transpose_activation": keras.activations.serialize(self.transpose_activation),
            "use_bias": self.use_bias,
            "kernel_initializer": keras.initializers.serialize(self.kernel_initializer),
            "kernel_regularizer": keras.regularizers.serialize(self.kernel_regularizer),
            "kernel_constraint": keras.constraints.serialize(self.kernel_constraint),
        }
