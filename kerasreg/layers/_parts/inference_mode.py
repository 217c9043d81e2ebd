"""A `training=False` that stops at the layer it is given to."""

from typing import Any

import keras

from kerasreg._core.tensors import Tensor
from kerasreg.layers._parts.wrapper import Wrapper


@keras.saving.register_keras_serializable("kerasreg")
class InferenceMode(Wrapper):
    """Calls `layer` with `training=False`, and keeps Keras from passing that on to later layers."""

    def __init__(self, layer: keras.Layer, **kwargs: Any) -> None:
        super().__init__(layer=layer, **kwargs)

    @property
    def layers(self) -> list[keras.Layer]:
        """The wrapped model's layers, so that users can unfreeze some of them."""
        return list(self.layer.layers)

    def run(self, training: bool, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Tensor:
        outputs = self.layer(*args, **{**kwargs, "training": False})
        if training:
            # The last flag that was given reaches the later layers, so ours is given again.
            _Nothing()(None, training=True)
        return outputs


class _Nothing(keras.Layer):
    def __init__(self) -> None:
        super().__init__(name="nothing")
        self.built = True

    def call(self, inputs: None) -> None:
        pass
