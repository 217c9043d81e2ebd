"""Tells images and tokens from other inputs."""

import math
from typing import Any

import keras

from kerasreg._core.graph import Graph
from kerasreg.techniques.placement import up_to_next_kernels

LOOKUPS = (
    keras.layers.Embedding,
    keras.layers.IntegerLookup,
    keras.layers.CategoryEncoding,
    keras.layers.Hashing,
    keras.layers.HashedCrossing,
)


def is_image(x: Any) -> bool:
    return len(getattr(x, "shape", ())) == 4


def channel_axis() -> int:
    return 1 if keras.config.image_data_format() == "channels_first" else 3


def pixel_axes() -> list[int]:
    return [axis for axis in (1, 2, 3) if axis != channel_axis()]


def is_picture_of(output: Any, image: Any) -> bool:
    """Whether the output has a value for each place in the image, as in segmentation."""
    size = [image.shape[axis] for axis in pixel_axes()]
    if len(output.shape) != 3:
        return len(output.shape) > 3
    return list(output.shape[1:]) == size or (
        None not in size and output.shape[1] == math.prod(size)
    )


def is_continuous(x: Any) -> bool:
    """Whether a value between two of this input's is a value too. Images often come as bytes."""
    dtype = keras.backend.standardize_dtype(x.dtype)
    return bool(keras.backend.is_float_dtype(dtype) or (dtype == "uint8" and is_image(x)))


def token_inputs(flow: Graph) -> list[int]:
    """The places of the inputs that are integers or strings, or are looked up like them."""
    return [
        place
        for place, (x, node) in enumerate(zip(flow.inputs, flow.entries))
        if hasattr(x, "dtype")
        and (
            not is_continuous(x)
            or any(isinstance(later.operation, LOOKUPS) for later in up_to_next_kernels(node))
        )
    ]
