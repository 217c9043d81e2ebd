"""Weight and activity penalties."""

import numbers
from collections.abc import Sequence
from typing import Any

import keras
from keras import ops

from kerasreg._core import checks
from kerasreg._core.tensors import Tensor, widen

__all__ = ["L1", "L2", "ElasticNet", "GroupLasso"]


def _magnitudes(x: Tensor) -> Tensor:
    """`abs` with a gradient of 0 at zero, where JAX's own has 1."""
    return x * ops.stop_gradient(ops.sign(x)) if keras.backend.backend() == "jax" else ops.abs(x)


@keras.saving.register_keras_serializable("kerasreg")
class ElasticNet(keras.regularizers.Regularizer):
    """`strength * (l1_ratio * sum(abs(w)) + (1 - l1_ratio) * sum(w**2) / 2)`.

    The L2 term is halved, as in scikit-learn and glmnet. With a mean squared error over `d`
    targets, scikit-learn's `alpha` is `d * strength / 2`. Train with `optimizers.Proximal` to get
    exact zeros.

    ```python
    penalty = kerasreg.regularizers.ElasticNet(1e-4, l1_ratio=0.5)
    layer = keras.layers.Dense(64, "relu", kernel_regularizer=penalty)
    ```

    Args:
        strength: Non-negative weight of the whole penalty.
        l1_ratio: Share of the L1 term, from 0 (`L2`) to 1 (`L1`).
    """

    def __init__(self, strength: float = 0.01, l1_ratio: float = 0.5) -> None:
        self.strength = checks.non_negative("strength", strength)
        self.l1_ratio = checks.number(
            "l1_ratio", l1_ratio, "a number in [0, 1]", lambda ratio: 0 <= ratio <= 1
        )

    def __call__(self, x: Tensor) -> Tensor:
        x = widen(x)
        penalty = 0.0
        if self.l1_ratio > 0:
            penalty += self.strength * self.l1_ratio * ops.sum(_magnitudes(x))
        if self.l1_ratio < 1:
            penalty += self.strength * (1 - self.l1_ratio) / 2 * ops.sum(ops.square(x))
        return penalty

    def get_config(self) -> dict[str, Any]:
        return {"strength": self.strength, "l1_ratio": self.l1_ratio}


@keras.saving.register_keras_serializable("kerasreg")
class L1(ElasticNet):
    """`strength * sum(abs(w))`, the lasso. Train with `optimizers.Proximal` to get exact zeros.

    ```python
    penalty = kerasreg.regularizers.L1(1e-4)
    layer = keras.layers.Dense(64, "relu", kernel_regularizer=penalty)
    ```

    Args:
        strength: Non-negative weight of the penalty.
    """

    def __init__(self, strength: float = 0.01) -> None:
        super().__init__(strength, l1_ratio=1.0)

    def get_config(self) -> dict[str, Any]:
        return {"strength": self.strength}


@keras.saving.register_keras_serializable("kerasreg")
class L2(ElasticNet):
    """`strength * sum(w**2) / 2`, which equals `keras.regularizers.L2(strength / 2)`.

    Under plain SGD it is weight decay `strength`. With a mean squared error over `n` examples of
    `d` targets, the `alpha` of scikit-learn's `Ridge` is `n * d * strength / 2`.

    ```python
    penalty = kerasreg.regularizers.L2(1e-3)
    layer = keras.layers.Dense(64, "relu", kernel_regularizer=penalty)
    ```

    Args:
        strength: Non-negative weight of the penalty.
    """

    def __init__(self, strength: float = 0.01) -> None:
        super().__init__(strength, l1_ratio=0.0)

    def get_config(self) -> dict[str, Any]:
        return {"strength": self.strength}


@keras.saving.register_keras_serializable("kerasreg")
class GroupLasso(keras.regularizers.Regularizer):
    """`strength * sum(sqrt(sum(w**2, axis)))` (Yuan and Lin 2006).

    With `optimizers.Proximal`, whole groups of weights reach exactly zero.

    ```python
    penalty = kerasreg.regularizers.GroupLasso(1e-3, axis=1)
    layer = keras.layers.Dense(64, "relu", kernel_regularizer=penalty)
    ```

    Args:
        strength: Non-negative weight of the penalty.
        axis: The axis or axes that each norm sums over, as in `keras.constraints.MaxNorm`.
            For a `Dense` kernel, `1` removes input features and `0` removes units. For a
            `Conv2D` kernel, `(0, 1, 2)` removes filters and `(0, 1, 3)` input channels.
    """

    def __init__(self, strength: float, axis: int | Sequence[int]) -> None:
        self.strength = checks.non_negative("strength", strength)
        axes: list[Any] = list(axis) if isinstance(axis, list | tuple) else [axis]
        are_integers = all(isinstance(a, numbers.Integral) and type(a) is not bool for a in axes)
        if not axes or not are_integers or len(set(axes)) < len(axes):
            raise checks.invalid("axis", "an integer or a tuple of distinct integers", axis)
        self.axis = tuple(map(int, axes))

    def norms(self, x: Tensor) -> Tensor:
        """Each group's Euclidean norm, with the summed axes kept at length one."""
        rank = len(x.shape)
        if not all(-rank <= axis < rank for axis in self.axis):
            raise checks.invalid("axis", f"axes of a tensor of shape {tuple(x.shape)}", self.axis)
        squares = ops.sum(ops.square(widen(x)), axis=self.axis, keepdims=True)
        # Both `where`s are needed to keep NaN out of the gradient at zero.
        is_zero = ops.equal(squares, 0)
        return ops.where(is_zero, 0.0, ops.sqrt(ops.where(is_zero, 1.0, squares)))

    def __call__(self, x: Tensor) -> Tensor:
        return self.strength * ops.sum(self.norms(x))

    def get_config(self) -> dict[str, Any]:
        return {"strength": self.strength, "axis": list(self.axis)}
