"""Dropout of a whole residual branch."""

from typing import Any

import keras

from kerasreg._core import checks
from kerasreg._core.tensors import Tensor, densify
from kerasreg.layers._parts.random_layer import RandomLayer, per_example_shape


@keras.saving.register_keras_serializable("kerasreg")
class StochasticDepth(RandomLayer):
    """Drops a residual branch for each example in training (Huang et al. 2016).

    Call it on the branch, `x + StochasticDepth(0.1)(branch)`, or on `[x, branch]` to get that
    sum. A kept branch is scaled by `1 / (1 - rate)`, so inference is the plain network.

    ```python
    inputs = keras.Input((64,))
    branch = keras.layers.Dense(64, "relu")(inputs)
    block = keras.Model(inputs, inputs + kerasreg.layers.StochasticDepth(0.1)(branch))
    ```

    Args:
        rate: Probability of dropping the branch, in [0, 1).
        seed: Seed of the masks.
    """

    def __init__(self, rate: float, *, seed: int | None = None, **kwargs: Any) -> None:
        super().__init__(seed=seed, **kwargs)
        self.rate = checks.rate("rate", rate)
        self.supports_masking = True

    def call(self, inputs: Tensor, training: bool | None = None) -> Tensor:
        *shortcut, branch = (densify(x, self.compute_dtype) for x in keras.tree.flatten(inputs))
        if len(shortcut) > 1:
            raise checks.invalid("inputs", "a branch, or [shortcut, branch]", inputs)
        if training and self.rate > 0:
            shape = per_example_shape(branch, 1)[: len(branch.shape)]
            keep = self.keep_mask(shape, self.rate, self.compute_dtype)
            branch = branch * (keep * (1 / (1 - self.rate)))
        return shortcut[0] + branch if shortcut else branch

    def compute_mask(self, inputs: Tensor, previous_mask: Tensor) -> Tensor:
        return next((m for m in keras.tree.flatten(previous_mask) if m is not None), None)

    def compute_output_shape(self, input_shape: Any) -> Any:
        return input_shape[0] if isinstance(input_shape[0], list | tuple) else input_shape

    def get_config(self) -> dict[str, Any]:
        return {**super().get_config(), "rate": self.rate}
