"""Split conformal prediction (Lei et al. 2018; Sadinle et al. 2019 for label sets).

Held-out examples are scored by how badly the model misses them. A new example from the same
source is as likely to take any rank among those scores, which is what gives the coverage.
"""

import dataclasses
import math

import numpy as np

from kerasreg._core import checks
from kerasreg.uncertainty.moments import Summary

# The share of an interval's width that follows the model's spread. The rest is constant, because
# the spread leaves out the noise in the data.
_SPREAD_SHARE = 1 / 3


@dataclasses.dataclass(frozen=True)
class Conformal:
    """One output's summary on the calibration examples, and their targets."""

    known: Summary
    targets: np.ndarray

    @classmethod
    def of(cls, known: Summary, targets: np.ndarray) -> Conformal:
        if targets.dtype.kind not in "biuf" or not np.isfinite(targets).all():
            raise ValueError("The targets in `calibration_data` must all be finite numbers.")
        shape = known.mean.shape
        if targets.size == known.mean.size:
            return cls(known, targets.reshape(shape).astype("float64"))
        if known.is_classifier and targets.size == math.prod(shape[:-1]):
            return cls(known, _one_hot(targets.reshape(shape[:-1]), shape[-1]))
        raise ValueError(
            f"The targets in `calibration_data` have shape {targets.shape}, which does not fit "
            f"the model's outputs, of shape {shape}. If those are logits, compile the model with "
            "its cross-entropy."
        )

    def interval(self, new: Summary, coverage: float) -> tuple[np.ndarray, np.ndarray]:
        if self.known.is_classifier:
            raise ValueError("This output is a classifier's. Use `.label_sets(coverage)`.")
        misses = np.abs(self.targets - self.known.mean) / self._scale(self.known)
        radius = (_bound(misses, coverage) * self._scale(new)).astype(new.mean.dtype)
        return new.mean - radius, new.mean + radius

    def label_sets(self, new: Summary, coverage: float) -> np.ndarray:
        known, chances = self.known.probability, new.probability
        if not self.known.is_classifier or known is None or chances is None:
            raise ValueError(
                "This output does not hold class probabilities. Use `.interval(coverage)`, or "
                "compile the model with its cross-entropy, so that logits are recognised."
            )
        is_binary = self.known.reading.binary
        if is_binary and (known.ndim == 1 or known.shape[-1] == 1):
            known, chances, truth = map(_both_classes, (known, chances, self.targets))
            is_true = truth >= 0.5
        elif is_binary:
            is_true = self.targets >= 0.5
        else:
            is_true = _one_hot(self.targets.argmax(axis=-1), known.shape[-1])
        # With several true labels, the set must reach down to the least likely of them.
        misses = -np.where(is_true, known, np.inf).min(axis=-1, keepdims=True)
        return chances >= -_bound(misses, coverage)

    def _scale(self, summary: Summary) -> np.ndarray:
        usual = self.known.std.mean(axis=0)
        relative = summary.std / np.where(usual > 0, usual, np.inf)
        return 1 - _SPREAD_SHARE + _SPREAD_SHARE * relative


def _bound(misses: np.ndarray, coverage: float) -> np.ndarray:
    """The least value that a new miss stays within, with a probability of at least `coverage`."""
    coverage = checks.number("coverage", coverage, "a share in (0, 1)", lambda c: 0 < c < 1)
    # Rounded first, because 0.9 * 10 and the like are not exact.
    rank = math.ceil(round((len(misses) + 1) * coverage, 9))
    if rank > len(misses):
        needed = math.ceil(round(coverage / (1 - coverage), 6))
        raise ValueError(
            f"A coverage of {coverage:g} needs at least {needed} calibration examples, and "
            f"`calibration_data` has {len(misses)}."
        )
    return np.sort(misses, axis=0)[rank - 1]


def _one_hot(labels: np.ndarray, classes: int) -> np.ndarray:
    if not np.isin(labels, np.arange(classes)).all():
        raise ValueError(
            f"`calibration_data` has labels from {labels.min()} to {labels.max()}, but the model "
            f"predicts classes 0 to {classes - 1}."
        )
    return labels[..., None] == np.arange(classes)


def _both_classes(positive: np.ndarray) -> np.ndarray:
    positive = positive[:, None] if positive.ndim == 1 else positive
    return np.concatenate([1 - positive, positive], axis=-1)
