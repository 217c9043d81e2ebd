"""`keras.ops.image.affine_transform` as TensorFlow computes it, in operations that XLA compiles.

TensorFlow's own kernel does not compile, so Keras switches `jit_compile` off for any model that
shifts, rotates, zooms or shears its images.
"""

import keras
from keras import ops

from kerasreg._core.tensors import Tensor


def affine_transform(
    images: Tensor,
    transform: Tensor,
    interpolation: str = "bilinear",
    fill_mode: str = "constant",
    fill_value: float = 0,
    data_format: str | None = None,
) -> Tensor:
    """A batch of images, each read at the places that its row of `transform` gives."""
    channels_first = (data_format or keras.config.image_data_format()) == "channels_first"
    if channels_first:
        images = ops.transpose(images, (0, 2, 3, 1))
    count, height, width, channels = ops.shape(images)
    t = ops.unstack(ops.cast(transform, "float32")[:, None, None], 8, axis=-1)
    y, x = ops.arange(height, dtype="float32")[:, None], ops.arange(width, dtype="float32")
    depth = t[6] * x + t[7] * y + 1
    rows = _taps((t[3] * x + t[4] * y + t[5]) / depth, height, interpolation, fill_mode)
    columns = _taps((t[0] * x + t[1] * y + t[2]) / depth, width, interpolation, fill_mode)

    # As differences from the fill value, so that a place outside the image adds nothing.
    pixels = ops.reshape(ops.cast(images, "float32"), (-1, channels)) - fill_value
    first_rows = ops.arange(count, dtype="int32")[:, None, None] * height
    warped = fill_value + sum(
        ops.take(pixels, (first_rows + row) * width + column, axis=0)
        * (row_weight * column_weight)[..., None]
        for row, row_weight in rows
        for column, column_weight in columns
    )
    warped = ops.cast(warped, images.dtype)
    return ops.transpose(warped, (0, 3, 1, 2)) if channels_first else warped


def _taps(place: Tensor, size: Tensor, interpolation: str, fill_mode: str) -> list[Tensor]:
    """The pixels to read along one axis, as pairs of an index and a weight."""
    last = ops.cast(size, "float32") - 1
    if fill_mode == "reflect":
        place = ops.mod(place, 2 * last + 2)
        place = ops.minimum(place, 2 * last + 1 - place)
    elif fill_mode == "wrap":
        turns = ops.floor(ops.abs(place) / ops.maximum(last, 1))
        place += (last + 1) * ops.where(place < 0, turns + 1, ops.where(place > last, -turns, 0))
    if fill_mode != "constant":
        place = ops.clip(place, 0, last)
    if interpolation == "nearest":
        taps = [(ops.sign(place) * ops.floor(ops.abs(place) + 0.5), 1.0)]
    else:
        low = ops.floor(place)
        taps = [(low, low + 1 - place), (low + 1, place - low)]
    return [
        (ops.cast(ops.clip(at, 0, last), "int32"), ops.where((at >= 0) & (at <= last), weight, 0))
        for at, weight in taps
    ]
