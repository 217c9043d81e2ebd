"""Dropout of contiguous patches."""

import math
from typing import Any

import keras
import numpy as np
from keras import ops

from kerasreg._core import checks
from kerasreg._core.tensors import Shape, Tensor, densify
from kerasreg.layers._parts.random_layer import RandomLayer

_NEWTON_STEPS = 12


@keras.saving.register_keras_serializable("kerasreg")
class DropBlock2D(RandomLayer):
    """Drops square patches of each feature map in training (Ghiasi et al. 2018).

    Blocks lie wholly inside the map, each channel has its own, and the output is scaled by the
    share of the batch that was kept.

    ```python
    feature_maps = keras.ops.ones((4, 16, 16, 8))
    outputs = kerasreg.layers.DropBlock2D(0.1, block_size=3)(feature_maps, training=True)
    ```

    Args:
        rate: The expected share of units dropped, in [0, 1). Overlaps and borders are allowed
            for, so it is exact where the paper's formula is approximate.
        block_size: Side of a block.
        data_format: `"channels_last"` or `"channels_first"`. By default Keras's setting.
        seed: Seed of the masks.
    """

    def __init__(
        self,
        rate: float,
        block_size: int,
        *,
        data_format: str | None = None,
        seed: int | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(seed=seed, **kwargs)
        self.rate = checks.rate("rate", rate)
        self.block_size = checks.integer("block_size", block_size)
        self.data_format = checks.choice(
            "data_format",
            data_format or keras.config.image_data_format(),
            ("channels_last", "channels_first"),
        )
        self.input_spec = keras.InputSpec(ndim=4)
        self.supports_masking = True

    def build(self, input_shape: Shape) -> None:
        sides = input_shape[1:3] if self.data_format == "channels_last" else input_shape[2:]
        if any(side is not None and side < self.block_size for side in sides):
            expected = f"a block that fits the feature map, {tuple(sides)}"
            raise checks.invalid("block_size", expected, self.block_size)

    def call(self, inputs: Tensor, training: bool | None = None) -> Tensor:
        x = densify(inputs, self.compute_dtype)
        if not training or self.rate == 0:
            return x
        if self.data_format == "channels_last":
            keep = self._block_mask(*ops.shape(x))
        else:
            batch, channels, height, width = ops.shape(x)
            keep = ops.transpose(self._block_mask(batch, height, width, channels), (0, 3, 1, 2))
        return x * ops.cast(keep * ops.divide_no_nan(1.0, ops.mean(keep)), self.compute_dtype)

    def _block_mask(self, batch: Tensor, height: Tensor, width: Tensor, channels: int) -> Tensor:
        size = self.block_size
        # Known sizes are worked out once in NumPy; unknown ones in the graph.
        xp: Any = np if isinstance(height, int) and isinstance(width, int) else ops
        rows, columns = xp.maximum(height - size + 1, 1), xp.maximum(width - size + 1, 1)
        corner_rate = _corner_rate(
            xp, self.rate, _cover(xp, height, rows, size), _cover(xp, width, columns, size)
        )
        corners = ops.cast(self.uniform((batch, rows, columns, channels)) < corner_rate, "float32")
        blocks = ops.pad(corners, [(0, 0), (size - 1, size - 1), (size - 1, size - 1), (0, 0)])
        for window in ((size, 1), (1, size)):
            blocks = ops.max_pool(blocks, window, strides=1, data_format="channels_last")
        return 1 - blocks[:, :height, :width]

    def compute_output_shape(self, input_shape: Shape) -> Shape:
        return input_shape

    def get_config(self) -> dict[str, Any]:
        return {
            **super().get_config(),
            "rate": self.rate,
            "block_size": self.block_size,
            "data_format": self.data_format,
        }


def _cover(xp: Any, length: Tensor, corners: Tensor, size: int) -> Tensor:
    """How many block positions cover each place along one axis."""
    place = xp.arange(length)
    count = xp.minimum(place, corners - 1) - xp.maximum(place - size + 1, 0) + 1
    return xp.array(count, dtype="float32")


def _corner_rate(xp: Any, rate: float, row_cover: Tensor, column_cover: Tensor) -> Tensor:
    """Solves `mean((1 - corner_rate) ** cover) == 1 - rate` by Newton's method."""
    cover = row_cover[:, None] * column_cover[None, :]
    hazard = -math.log1p(-rate) / xp.mean(cover)
    for _ in range(_NEWTON_STEPS):
        dropped = -xp.expm1(-hazard * cover)
        hazard += (rate - xp.mean(dropped)) / xp.mean(cover * (1 - dropped))
    return -xp.expm1(-hazard)
