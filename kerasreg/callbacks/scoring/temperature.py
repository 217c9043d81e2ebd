"""Temperature scaling (Guo et al. 2017) from a few sums, so that no logits need be kept.

The loss is convex in the inverse temperature. Its value and two derivatives are summed at a few
knots, and a polynomial through two neighbouring knots gives the minimum between them.
"""

import dataclasses
from collections.abc import Callable, Sequence

import numpy as np
from numpy.polynomial import Polynomial

MAX_TEMPERATURE = 100.0
# Knot `k` is the inverse temperature `STEP**k`. A step of 2 is too coarse for thousands of classes.
STEP = 2**0.5
KNOTS = range(-14, 7)
# On a validation set that is all but separated, the best temperature runs to zero.
ERRORS_TO_SHARPEN = 20

# The loss and its first two derivatives by the inverse temperature, at each knot.
Sums = dict[int, np.ndarray]

_POWERS = [Polynomial.basis(degree) for degree in range(6)]
_QUINTIC = np.linalg.inv([[p.deriv(n)(end) for p in _POWERS] for end in (0, 1) for n in range(3)])
_GRID = np.linspace(0, 1, 2049)
_GRID_POWERS = np.vander(_GRID, 6, increasing=True)


@dataclasses.dataclass(frozen=True)
class Calibration:
    temperature: float
    loss: float


def calibrate(sums: Sums, measure: Callable[[int], Sums], may_sharpen: bool) -> Calibration:
    """The best temperature. `sums` holds knot 0, and `measure(k)` gives those around knot `k`."""
    sums = dict(sums)
    highest = KNOTS[-1] if may_sharpen else 0
    while True:
        knots = sorted(k for k in sums if k <= highest)
        if not all(np.isfinite(sums[k]).all() for k in knots):
            return Calibration(1.0, float("nan"))
        if sums[0][1] == 0:
            return Calibration(1.0, float(sums[0][0]))
        above = min((k for k in knots if sums[k][1] > 0), default=highest + 1)
        below = max((k for k in knots if k < above), default=KNOTS[0] - 1)
        if above - below > 1:
            sums |= measure((above + below) // 2)
        elif above > highest:
            return Calibration(STEP**-highest, float(sums[highest][0]))
        elif below < KNOTS[0]:
            return _minimum_after(above, sums | ({} if above + 1 in sums else measure(above)))
        else:
            return _minimum_after(below, sums)


def _minimum_after(knot: int, sums: Sums) -> Calibration:
    """The minimum between a knot and the next, interpolated over the logarithm."""
    ends = []
    for k in (knot, knot + 1):
        loss, slope, curvature = sums[k] * [1, STEP**k, STEP ** (2 * k)]
        ends += [loss, slope * np.log(STEP), (slope + curvature) * np.log(STEP) ** 2]
    temperatures = STEP ** -(knot + _GRID)
    losses = np.where(temperatures <= MAX_TEMPERATURE, _GRID_POWERS @ (_QUINTIC @ ends), np.inf)
    best = losses.argmin()
    return Calibration(float(temperatures[best]), float(losses[best]))


def knots_around(knot: int, count: int) -> Sequence[int]:
    """Knot 0, then `count` neighbouring knots that include `knot`."""
    start = int(np.clip(knot - count // 2, KNOTS[0], KNOTS[-1] + 1 - count))
    return [0, *range(start, start + count)]
