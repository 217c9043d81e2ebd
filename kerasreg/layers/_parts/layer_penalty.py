"""A penalty that depends on several of a layer's weights."""

from collections.abc import Callable

import keras

from kerasreg._core.tensors import Tensor


class LayerPenalty(keras.regularizers.Regularizer):
    """Hangs a layer's penalty on one of its weights.

    Unlike `add_loss`, it then counts once however often the layer is called, and not at all
    while the layer is frozen. The layer rebuilds it, so it is never serialised.
    """

    def __init__(self, penalty: Callable[[], Tensor]) -> None:
        self.penalty = penalty

    def __call__(self, x: Tensor) -> Tensor:
        return self.penalty()
