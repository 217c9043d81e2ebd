"""Split conformal prediction (Lei et al. 2018; Sadinle et al. 2019 for label sets).

Held-out examples are scored by how badly the model misses them. A new example from the same
source is as likely to take any rank among those scores, which is what gives the coverage. The same
holds within a group of examples (Vovk's Mondrian conformal prediction), so each class, and each
band of predicted values, gets a bound of its own.

In all arrays here the first axis counts examples, and each place along the others is calibrated
on its own.
"""

import dataclasses
import itertools
import math

import numpy as np

from kerasreg._core import checks
from kerasreg._core.batches import check_labels
from kerasreg.uncertainty.moments import Summary

# The share of an interval's width that follows the model's spread. The rest is constant, because
# the spread leaves out the noise in the data.
_SPREAD_SHARE = 1 / 3
# A band's bound is steady only if the band has this many examples, and this many lie beyond it.
_ROWS_PER_BAND, _MISSES_PER_BAND = 50, 5
_MOST_BANDS = 10


@dataclasses.dataclass(frozen=True)
class Conformal:
    """One output's summary on the calibration examples, and their targets.

    Class labels are held one-hot, with no class marked where the loss ignores the label.
    """

    known: Summary
    targets: np.ndarray
    by_group: bool = False

    @classmethod
    def of(cls, known: Summary, targets: np.ndarray, by_group: bool) -> Conformal:
        if targets.dtype.kind not in "biuf" or not np.isfinite(targets).all():
            raise ValueError("The targets in `calibration_data` must all be finite numbers.")
        if not np.isfinite(known.mean).all():
            row = np.argwhere(~np.isfinite(known.mean))[0, 0]
            raise ValueError(
                f"The prediction for row {row} of `calibration_data` is not finite. Look for "
                "missing values in its inputs."
            )
        shape = known.mean.shape
        if targets.size == known.mean.size:
            return cls(known, targets.reshape(shape).astype("float64"), by_group)
        if known.is_classifier and targets.size == math.prod(shape[:-1]):
            labels = targets.reshape(shape[:-1])
            counts = labels != getattr(known.reading.loss, "ignore_class", None)
            check_labels("calibration_data", labels[counts], shape[-1])
            return cls(known, _one_hot(labels, shape[-1]) & counts[..., None], by_group)
        raise ValueError(
            f"The targets in `calibration_data` have shape {targets.shape}, which does not fit "
            f"the model's outputs, of shape {shape}. If those are logits, compile the model with "
            "its cross-entropy."
        )

    def interval(self, new: Summary, coverage: float) -> tuple[np.ndarray, np.ndarray]:
        if self.known.is_classifier:
            raise ValueError("This output is a classifier's. Use `.label_sets(coverage)`.")
        coverage = _checked(coverage, len(self.targets))
        misses = np.abs(self.targets - self.known.mean) / self._scale(self.known)
        bound = _bound(misses, np.ones(misses.shape, bool), coverage)
        if self.by_group:
            bound = _band_bounds(misses, self.known.mean, new.mean, coverage, overall=bound)
        radius = (bound * self._scale(new)).astype(new.mean.dtype)
        return new.mean - radius, new.mean + radius

    def label_sets(self, new: Summary, coverage: float) -> np.ndarray:
        known, chances = self.known.probability, new.probability
        if not self.known.is_classifier or known is None or chances is None:
            raise ValueError(
                "This output does not hold class probabilities. Use `.interval(coverage)`, or "
                "compile the model with its cross-entropy, so that logits are recognised."
            )
        is_binary = self.known.reading.binary
        is_multilabel = is_binary and known.ndim > 1 and known.shape[-1] > 1
        if is_multilabel:
            is_true = self.targets >= 0.5
        elif is_binary:
            known, chances, truth = map(_both_classes, (known, chances, self.targets))
            is_true = truth >= 0.5
        else:
            is_true = _one_hot(self.targets.argmax(axis=-1), known.shape[-1]) & (self.targets > 0)
        counts = is_true.any(axis=-1, keepdims=True) | is_multilabel
        coverage = _checked(coverage, counts.sum(axis=0).max())
        # With several true labels, the set must reach down to the least likely of them.
        misses = np.where(is_true, -known, -np.inf).max(axis=-1, keepdims=True)
        bound = _bound(misses, counts, coverage)
        if self.by_group:
            by_class = _class_bounds(-known, is_true, coverage, overall=bound)
            bound = np.maximum(bound, by_class) if is_multilabel else by_class
        # A prediction that is NaN rules out no label.
        return (chances >= -bound) | np.isnan(chances)

    def _scale(self, summary: Summary) -> np.ndarray:
        """Each interval's relative width, which grows with the spread of the samples."""
        usual = self.known.std.mean(axis=0)
        relative = summary.std / np.where(usual > 0, usual, np.inf)
        return 1 - _SPREAD_SHARE + _SPREAD_SHARE * relative


def _checked(coverage: float, examples: int) -> float:
    coverage = checks.number("coverage", coverage, "a share in (0, 1)", lambda c: 0 < c < 1)
    if _rank(examples, coverage) > examples:
        needed = math.ceil(round(coverage / (1 - coverage), 6))
        raise ValueError(
            f"A coverage of {coverage:g} needs at least {needed} calibration examples, and "
            f"`calibration_data` has {examples}."
        )
    return coverage


def _rank(examples: int | np.ndarray, coverage: float) -> np.ndarray:
    # Rounded first, because 0.9 * 10 and the like are not exact.
    return np.ceil(np.round((examples + 1) * coverage, 9)).astype(int)


def _bound(misses: np.ndarray, is_member: np.ndarray, coverage: float) -> np.ndarray:
    """The least value that a new member's miss stays within, with probability `coverage` or more.

    It is infinite where the group has too few members.
    """
    ordered = np.sort(np.where(is_member, misses, np.inf), axis=0)
    rank = _rank(is_member.sum(axis=0, keepdims=True), coverage)
    return np.take_along_axis(ordered, np.minimum(rank, len(ordered)) - 1, axis=0)[0]


def _band_bounds(
    misses: np.ndarray, known: np.ndarray, new: np.ndarray, coverage: float, overall: np.ndarray
) -> np.ndarray:
    """A bound for each `new` prediction, from the `known` ones in its band of values."""
    rows = max(_ROWS_PER_BAND, round(_MISSES_PER_BAND / (1 - coverage)))
    bands = min(max(len(known) // rows, 1), _MOST_BANDS)
    edges = np.quantile(known, np.arange(1, bands) / bands, axis=0)
    bounds = overall
    for low, high in itertools.pairwise([-np.inf, *edges, np.inf]):
        own = _bound(misses, (low < known) & (known <= high), coverage)
        # Equal predictions fall in one band, which can leave another too few examples.
        bounds = np.where((low < new) & (new <= high) & np.isfinite(own), own, bounds)
    return bounds


def _class_bounds(
    misses: np.ndarray, is_true: np.ndarray, coverage: float, overall: np.ndarray
) -> np.ndarray:
    """A bound for each class, along the last axis. Those with too few examples share one."""
    own = _bound(misses, is_true, coverage)
    is_rare = is_true & np.isinf(own)
    rare_misses = np.where(is_rare, misses, -np.inf).max(axis=-1, keepdims=True)
    pooled = _bound(rare_misses, is_rare.any(axis=-1, keepdims=True), coverage)
    # Where they are too few even together, every one of their examples is covered.
    pooled = np.where(np.isinf(pooled), np.maximum(rare_misses.max(axis=0), overall), pooled)
    return np.where(np.isinf(own), pooled, own)


def _one_hot(labels: np.ndarray, classes: int) -> np.ndarray:
    return labels[..., None] == np.arange(classes)


def _both_classes(positive: np.ndarray) -> np.ndarray:
    positive = positive[:, None] if positive.ndim == 1 else positive
    return np.concatenate([1 - positive, positive], axis=-1)
