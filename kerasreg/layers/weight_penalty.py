"""A penalty on the kernels of a layer that takes no regularizer."""

from typing import Any

import keras

from kerasreg._core import checks
from kerasreg._core.anatomy import kernels
from kerasreg._core.tensors import Shape
from kerasreg.layers._parts.wrapper import Wrapper


@keras.saving.register_keras_serializable("kerasreg")
class WeightPenalty(Wrapper):
    """Sets a regularizer on every kernel inside a layer, in a way that survives saving.

    `regularize` uses it for your own layers and blocks that have no `kernel_regularizer`.

    ```python
    block = keras.Sequential([keras.layers.Dense(32, "relu"), keras.layers.Dense(10)])
    layer = kerasreg.layers.WeightPenalty(block, kerasreg.regularizers.L2(1e-3))
    outputs = layer(x)
    assert len(layer.losses) == 2
    ```

    Args:
        layer: The layer to wrap.
        regularizer: Replaces the regularizer of each kernel. Biases and normalisation scales
            are spared.
    """

    def __init__(self, layer: keras.Layer, regularizer: Any, **kwargs: Any) -> None:
        super().__init__(layer=layer, **kwargs)
        self.regularizer = keras.regularizers.get(regularizer)
        if self.regularizer is None:
            raise checks.invalid("regularizer", "a Keras regularizer", regularizer)

    def attach(self, input_shape: Shape) -> None:
        if not kernels(self.layer):
            raise checks.invalid("layer", "a layer with a kernel", self.layer)
        for kernel in kernels(self.layer):
            kernel.regularizer = self.regularizer

    def get_config(self) -> dict[str, Any]:
        regularizer = keras.regularizers.serialize(self.regularizer)
        return {**super().get_config(), "regularizer": regularizer}
