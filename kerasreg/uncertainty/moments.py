"""The running sums from which an output's statistics are worked out."""

import dataclasses

import numpy as np
from keras import ops

from kerasreg._core.tensors import Tensor
from kerasreg.uncertainty.readings import Reading


def terms(output: Tensor, origin: Tensor, reading: Reading) -> dict[str, Tensor]:
    """What one sample adds to each sum.

    Outputs are measured from `origin`, the first sample, so that a small variance is not lost to
    rounding.
    """
    shift, probability = output - origin, reading.probabilities(output)
    return {
        "shift": shift,
        "square": shift * shift,
        "probability": probability,
        "entropy": reading.entropy(ops, probability),
    }


@dataclasses.dataclass(frozen=True)
class Summary:
    """One output's statistics. The last three are None unless it reads as probabilities."""

    reading: Reading
    mean: np.ndarray
    std: np.ndarray
    probability: np.ndarray | None = None
    entropy: np.ndarray | None = None
    mutual_information: np.ndarray | None = None

    @property
    def is_classifier(self) -> bool:
        """Whether it predicts classes. Shares fitted by a squared error also sum to one."""
        loss = self.reading.loss
        return self.probability is not None and (loss is None or loss.is_cross_entropy)

    @classmethod
    def of(cls, means: dict[str, np.ndarray], reading: Reading) -> Summary:
        """The statistics, from the origin and the mean of each of the `terms`."""
        mean = means["origin"] + means["shift"]
        std = np.sqrt(np.maximum(means["square"] - means["shift"] ** 2, 0))
        if not reading.fits(means["probability"]):
            return cls(reading, mean, std)
        entropy = reading.entropy(np, means["probability"])
        information = np.maximum(entropy - means["entropy"], 0)
        return cls(reading, mean, std, means["probability"], entropy, information)
