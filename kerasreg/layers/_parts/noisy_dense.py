"""The base of the `Dense` layers whose weights are noisy in training."""

from typing import Any, NoReturn

import keras

from kerasreg._core.tensors import Tensor, widen
from kerasreg.layers._parts.random_layer import RandomLayer, per_example_shape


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
