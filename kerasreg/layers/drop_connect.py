"""DropConnect around any layer."""

import contextlib
import functools
from collections.abc import Sequence
from typing import Any

import keras

from kerasreg._core import checks
from kerasreg._core.anatomy import distinct, has_lora, kernels, walk
from kerasreg._core.keras_internals import KerasChanged, no_checkpointing
from kerasreg._core.tensors import Shape, Tensor
from kerasreg.layers._parts.random_layer import RandomLayer
from kerasreg.layers._parts.weight_masks import run_masked
from kerasreg.layers._parts.wrapper import Wrapper, nesting

_RECURRENT = (keras.layers.RNN, keras.layers.Bidirectional)


def default_weights(layer: keras.Layer) -> list[keras.Variable]:
    """What DropConnect masks unless told otherwise."""
    chosen = kernels(layer)
    if has_lora(layer):
        return [w for w in chosen if w.trainable] or chosen
    if isinstance(nesting(layer)[-1], _RECURRENT):
        return [w for w in chosen if w.name == "recurrent_kernel"] or chosen
    return chosen


@keras.saving.register_keras_serializable("kerasreg")
class DropConnect(RandomLayer, Wrapper):
    """Drops the connections of any layer in training, with one mask per call.

    The mask is shared by the batch and held across time steps, which is the weight-dropped LSTM
    of Merity et al. (2017). The inner layer runs its own code on masked weights, so it keeps its
    fused kernel, and its stored weights are never altered. Call the wrapper as you would call
    the layer. It goes outside `Bidirectional`.

    ```python
    layer = kerasreg.layers.DropConnect(keras.layers.LSTM(16), 0.4)
    outputs = layer(keras.ops.ones((4, 10, 8)), training=True)
    ```

    Args:
        layer: The layer to wrap.
        rate: Probability of dropping a connection, in [0, 1).
        weight_names: Names of the weights to mask, such as `"kernel"` or `"query/kernel"`. By
            default a recurrent layer's `recurrent_kernel`s, under LoRA the two factors, and
            otherwise every kernel.
        seed: Seed of the masks.
    """

    def __init__(
        self,
        layer: keras.Layer,
        rate: float = 0.5,
        *,
        weight_names: str | Sequence[str] | None = None,
        seed: int | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(layer=layer, seed=seed, **kwargs)
        self.rate = checks.rate("rate", rate)
        # Gradient checkpointing would run the layer again without the mask.
        with contextlib.suppress(KerasChanged):  # The model must still load. `run` raises.
            for part in walk(layer):
                vars(part).update(no_checkpointing(part))
        names = [weight_names] if isinstance(weight_names, str) else weight_names
        if names is not None and not (
            isinstance(names, list | tuple) and names and all(isinstance(n, str) for n in names)
        ):
            raise checks.invalid("weight_names", "a name or a list of names", weight_names)
        self.weight_names = None if names is None else tuple(names)
        if layer.built:
            self.masked_weights()

    def attach(self, input_shape: Shape) -> None:
        self.masked_weights()

    def masked_weights(self) -> list[keras.Variable]:
        """The inner layer's weights that are masked in training."""
        weights = self.layer.weights
        if self.weight_names is None:
            chosen = default_weights(self.layer)
            matched = bool(chosen)
        else:
            groups = [
                [w for w in weights if f"/{w.path}".endswith(f"/{name}")]
                for name in self.weight_names
            ]
            chosen, matched = distinct(w for group in groups for w in group), all(groups)
        if not matched:
            expected = f"names of weights of '{self.layer.name}': {[w.path for w in weights]}"
            raise checks.invalid("weight_names", expected, self.weight_names)
        if not all(keras.backend.is_float_dtype(w.dtype) for w in chosen):
            raise ValueError(f"DropConnect cannot mask the quantized layer '{self.layer.name}'.")
        return chosen

    def run(self, training: bool, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Tensor:
        if not training or self.rate == 0:
            return self.layer(*args, **kwargs)
        no_checkpointing(self.layer)
        run = functools.partial(self.layer, *args, **kwargs)
        return run_masked(self, self.layer, self.masked_weights(), self.rate, run, self.add_loss)

    def get_config(self) -> dict[str, Any]:
        return {**super().get_config(), "rate": self.rate, "weight_names": self.weight_names}
