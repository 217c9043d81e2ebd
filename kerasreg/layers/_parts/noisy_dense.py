"""The base of the `Dense` layers with noisy weights, and conversion to and from them."""

from typing import Any, NoReturn

import keras

from kerasreg._core.keras_internals import take_weights
from kerasreg._core.tensors import Tensor, widen
from kerasreg.layers._parts.random_layer import RandomLayer, per_example_shape

_OBJECTS = ("activation", "_initializer", "_regularizer", "_constraint")


class NoisyDense(RandomLayer, keras.layers.Dense):
    def __init__(self, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        if self.quantization_mode or kwargs.get("quantization_config"):
            self._refuse_quantization()

    def quantize(self, *args: Any, **kwargs: Any) -> NoReturn:
        self._refuse_quantization()

    def _refuse_quantization(self) -> NoReturn:
        # Keras would replace `call`, and the noise would silently vanish.
        raise NotImplementedError(
            f"{type(self).__name__} '{self.name}' cannot be quantized, as that would remove its "
            "noise. Quantize the result of `kerasreg.strip(model)` instead."
        )

    def affine(self, x: Tensor, kernel: Tensor) -> Tensor:
        product = keras.ops.matmul(x, kernel)
        return product if self.bias is None else keras.ops.add(product, self.bias)

    def sample_affine(self, x: Tensor, kernel: Tensor, std: Tensor) -> Tensor:
        """A draw from the normal around `affine(x, kernel)`."""
        dtype = keras.backend.standardize_dtype(std.dtype)
        offset = std * self.normal(per_example_shape(x, self.units), dtype)
        # Bias and noise first: TensorFlow's CPU optimiser fails on a product and then two sums.
        if self.bias is not None:
            offset += widen(self.bias)
        return keras.ops.cast(widen(keras.ops.matmul(x, kernel)) + offset, self.compute_dtype)


def dense_arguments(layer: keras.layers.Dense) -> dict[str, Any]:
    """The config that `Dense` takes, with the layer's own functions, which need no registration."""
    config = keras.layers.Dense.get_config(layer)
    return {k: getattr(layer, k) if k.endswith(_OBJECTS) else v for k, v in config.items()}


def converted(layer: keras.layers.Dense, cls: Any, **arguments: Any) -> keras.Layer:
    """A layer of class `cls` that holds the very same variables."""
    new = cls.from_config({**arguments, **dense_arguments(layer)})
    new.build((None, layer.kernel.shape[0]))
    take_weights(new, layer)
    return new
