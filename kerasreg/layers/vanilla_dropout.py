"""Dropout as first published."""

from collections.abc import Sequence
from typing import Any

import keras
from keras import ops

from kerasreg._core import checks
from kerasreg._core.tensors import Shape, Tensor, densify
from kerasreg.layers._parts.random_layer import RandomLayer


@keras.saving.register_keras_serializable("kerasreg")
class VanillaDropout(RandomLayer):
    """Masks without scaling in training, and multiplies by `1 - rate` at inference.

    This is the form of Srivastava et al. (2014). `keras.layers.Dropout` is the inverted form,
    which scales in training instead.

    ```python
    layer = kerasreg.layers.VanillaDropout(0.25)
    assert keras.ops.all(layer(keras.ops.ones((2, 3))) == 0.75)
    ```

    Args:
        rate: Probability of dropping a unit, in [0, 1).
        noise_shape: Shape of the mask, broadcast against the input. `None` entries take the
            input's size: `(None, 1, None)` holds one mask across time steps.
        seed: Seed of the masks.
    """

    # A `recipe` that trains at another rate sets this, so that inference still gives the mean.
    training_scale = 1.0

    def __init__(
        self,
        rate: float,
        noise_shape: Sequence[int | None] | None = None,
        seed: int | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(seed=seed, **kwargs)
        self.rate = checks.rate("rate", rate)
        if noise_shape is not None:
            if not isinstance(noise_shape, list | tuple):
                raise checks.invalid("noise_shape", "a tuple of integers and Nones", noise_shape)
            noise_shape = tuple(checks.optional_integer("noise_shape", n) for n in noise_shape)
        self.noise_shape = noise_shape
        self.supports_masking = True

    def build(self, input_shape: Shape) -> None:
        noise_shape = self.noise_shape or ()
        pairs = zip(reversed(noise_shape), reversed(input_shape))
        clashes = any(size is not None and noise not in (None, 1, size) for noise, size in pairs)
        if clashes or len(noise_shape) > len(input_shape):
            expected = f"a shape that broadcasts to the input's {tuple(input_shape)}"
            raise checks.invalid("noise_shape", expected, self.noise_shape)

    def call(self, inputs: Tensor, training: bool | None = None) -> Tensor:
        x = densify(inputs, self.compute_dtype)
        if training and self.training_scale != 1:
            x = x * self.training_scale
        if not training or self.rate == 0:
            return x * (1 - self.rate)
        shape = ops.shape(x)
        if self.noise_shape is not None:
            trailing = shape[len(shape) - len(self.noise_shape) :]
            shape = tuple(noise or size for noise, size in zip(self.noise_shape, trailing))
        return x * self.keep_mask(shape, self.rate, self.compute_dtype)

    def compute_output_shape(self, input_shape: Shape) -> Shape:
        return input_shape

    def get_config(self) -> dict[str, Any]:
        return {**super().get_config(), "rate": self.rate, "noise_shape": self.noise_shape}
