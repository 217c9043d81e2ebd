"""What `predict_mc` reports of an ensemble, whose members stand in for its random samples."""

from typing import Any

from keras import ops

from kerasreg._core.tensors import Tensor, widen
from kerasreg.surgery.ensemble.model import Ensemble


def member_moments(model: Ensemble, output: Tensor, reading: Any) -> dict[str, Tensor]:
    """The sampler's sums for one output of the latest call, centred on that calibrated output."""

    def entropy(outputs: Tensor) -> Tensor:
        return reading.entropy(ops, reading.probabilities(outputs))

    mean = widen(output)
    pooled = model.over_members(ops.mean, reading.probabilities, output)
    disagreement = reading.entropy(ops, pooled) - model.over_members(ops.mean, entropy, output)
    return {
        "origin": mean,
        "shift": ops.zeros_like(mean),
        "square": model.over_members(ops.var, widen, output),
        "probability": reading.probabilities(mean),
        "entropy": entropy(mean) - disagreement,
    }
