"""Applies a KerasHub task's preprocessor, which its `predict` does and a call does not."""

from collections.abc import Iterator
from typing import Any

import keras
import numpy as np

_BATCH_SIZE = 32


def has_preprocessor(model: keras.Model) -> bool:
    return hasattr(model, "preprocess_samples") and getattr(model, "preprocessor", True) is not None


def preprocessed(
    model: keras.Model, x: Any, batch_size: int | None, steps: int | None
) -> tuple[Any, int | None]:
    """Batches that the model can be called on, and how many of them to take."""
    if hasattr(x, "element_spec"):
        return x.map(model.preprocess_samples), steps
    if isinstance(x, list) and all(isinstance(item, str | bytes) for item in x):
        x = np.array(x)
    if isinstance(x, dict):
        x = {name: np.array(part) if isinstance(part, list) else part for name, part in x.items()}
    batches = x
    if all(hasattr(part, "shape") for part in keras.tree.flatten(x)):
        size, rows = batch_size or _BATCH_SIZE, len(keras.tree.flatten(x)[0])
        batches = [(_rows(x, start, start + size),) for start in range(0, rows, size)]
        steps = steps or len(batches)

    def generate() -> Iterator[tuple[Any]]:
        for batch in batches:
            inputs = keras.utils.unpack_x_y_sample_weight(batch)[0]
            yield (
                keras.tree.map_structure(
                    keras.ops.convert_to_numpy, model.preprocess_samples(inputs)
                ),
            )

    return generate(), steps


def _rows(x: Any, start: int, end: int) -> Any:
    def take(part: Any) -> Any:
        is_text = isinstance(part, np.ndarray) and part.dtype.kind in "OSU"
        return part[start:end].tolist() if is_text else part[start:end]

    return keras.tree.map_structure(take, x)
