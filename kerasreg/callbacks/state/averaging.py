"""A running average of epoch-end weights."""

import dataclasses
from collections.abc import Sequence

import numpy as np

Weights = list[np.ndarray]
# The newest epoch has weight WINDOW / (epochs + WINDOW), so the window grows with the run.
WINDOW = 4


@dataclasses.dataclass
class RunningAverage:
    weights: Weights = dataclasses.field(default_factory=list)
    count: int = 0

    def update(self, live: Weights, averaged: Sequence[bool]) -> None:
        """Adds `live`. Weights not marked in `averaged`, such as counters, follow it."""
        share = WINDOW / (self.count + WINDOW)
        self.weights = [
            _blend(old, new, share) if include else new
            for old, new, include in zip(self.weights or live, live, averaged, strict=True)
        ]
        self.count += 1


def _blend(old: np.ndarray, new: np.ndarray, share: float) -> np.ndarray:
    blend = np.subtract(new, old, dtype="float64" if new.dtype == "float64" else "float32")
    blend *= share
    blend += old
    # A weight that a sparse method has set to zero stays exactly zero.
    blend *= new != 0
    return blend
