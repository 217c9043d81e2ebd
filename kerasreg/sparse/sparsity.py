"""Counts a model's zeros."""

import dataclasses
import math

import keras
import numpy as np

from kerasreg._core import checks
from kerasreg._core.anatomy import children, kernels, walk
from kerasreg._core.text_table import format_table


@dataclasses.dataclass(frozen=True)
class WeightSparsity:
    """One kernel's zeros.

    ```python
    first_kernel = kerasreg.sparsity(model).weights[0]
    print("Unused columns:", first_kernel.dead_inputs)
    ```

    Attributes:
        path: The weight's path.
        shape: Its shape.
        zeros: How many entries are exactly zero.
        dead_inputs: Indices of the input features or channels whose weights are all zero. None
            where the layout does not say which axis they are, as in attention.
        dead_units: Indices of the units or filters whose weights are all zero, or None.
    """

    path: str
    shape: tuple[int, ...]
    zeros: int
    dead_inputs: tuple[int, ...] | None
    dead_units: tuple[int, ...] | None

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def fraction(self) -> float:
        return self.zeros / self.size


@dataclasses.dataclass(frozen=True, repr=False)
class Sparsity:
    """A model's zeros. Prints as a table.

    ```python
    zeros = kerasreg.sparsity(model)
    print(f"{zeros.fraction:.0%} of {zeros.size} weights are zero")
    ```

    Attributes:
        weights: A `WeightSparsity` for each kernel.
        zeros: Zeros in all kernels.
        size: Entries in all kernels.
        fraction: `zeros / size`.
    """

    weights: tuple[WeightSparsity, ...]

    @property
    def zeros(self) -> int:
        return sum(weight.zeros for weight in self.weights)

    @property
    def size(self) -> int:
        return sum(weight.size for weight in self.weights)

    @property
    def fraction(self) -> float:
        return self.zeros / self.size if self.weights else 0.0

    def __repr__(self) -> str:
        rows = [("weight", "size", "zeros", "share", "dead inputs", "dead units")]
        for w in self.weights:
            inputs, units = (
                "-" if d is None else str(len(d)) for d in (w.dead_inputs, w.dead_units)
            )
            rows.append((w.path, f"{w.size:,}", f"{w.zeros:,}", f"{w.fraction:.1%}", inputs, units))
        rows.append(("total", f"{self.size:,}", f"{self.zeros:,}", f"{self.fraction:.1%}", "", ""))
        return format_table(rows)


def sparsity(model: keras.Layer) -> Sparsity:
    """Counts exact zeros in the kernels that inference uses.

    Biases and normalisation scales are left out. Variational dropout counts after pruning, and
    LoRA after merging.

    ```python
    print(kerasreg.sparsity(model))
    ```

    Args:
        model: A built model or layer.
    """
    if not isinstance(model, keras.Layer) or not model.built:
        raise checks.invalid("model", "a built Keras model or layer", model)
    rows = {}
    for layer in walk(model):
        inherited = {id(w) for child in children(layer) for w in child.weights}
        for kernel in kernels(layer):
            if id(kernel) not in inherited and not kernel.name.startswith("lora_"):
                rows[id(kernel)] = _count(layer, kernel)
    return Sparsity(tuple(rows.values()))


def _count(layer: keras.Layer, kernel: keras.Variable) -> WeightSparsity:
    used = kernel
    if kernel.name in ("kernel", "embeddings"):
        used = getattr(layer, "pruned_kernel", getattr(layer, kernel.name, kernel))
    is_zero = keras.ops.convert_to_numpy(used) == 0
    name = type(layer).__name__
    inputs = units = None
    if is_zero.ndim == 2 or "Conv" in name:
        inputs, units = _dead(is_zero, -2), _dead(is_zero, -1)
        if "Transpose" in name:
            inputs, units = units, inputs
        if "Depthwise" in name or kernel.name == "depthwise_kernel":
            units = _dead(is_zero.reshape(*is_zero.shape[:-2], -1), -1)
    return WeightSparsity(kernel.path, is_zero.shape, int(is_zero.sum()), inputs, units)


def _dead(is_zero: np.ndarray, axis: int) -> tuple[int, ...]:
    slices = np.moveaxis(is_zero, axis, 0).reshape(is_zero.shape[axis], -1)
    return tuple(np.flatnonzero(slices.all(axis=1)).tolist())
