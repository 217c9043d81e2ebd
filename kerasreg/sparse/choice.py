"""How many of the ranked groups to keep, by the one-standard-error rule."""

from collections.abc import Callable, Mapping

import numpy as np

_FIRST_SIZES = 10
_MOST_REFINEMENTS = 3
# As in an information criterion, each group must save this much, in examples' worth of loss.
# Otherwise one lucky run with all the columns could keep every one of them.
_PRICE = 0.5


def choose_size(count: int, score: Callable[[int], np.ndarray], examples: int) -> int:
    """`score(size)` gives the best `size` groups' loss on each part of the validation examples."""
    sizes = np.unique(np.geomspace(1, count, _FIRST_SIZES).round().astype(int))
    losses = {size: score(size) for size in sizes.tolist()}
    for _ in range(_MOST_REFINEMENTS):
        chosen = _smallest_as_good(losses, examples)
        too_few = max((size for size in losses if size < chosen), default=0)
        if chosen - too_few > 1:
            middle = (chosen + too_few) // 2
            losses[middle] = score(middle)
    return _smallest_as_good(losses, examples)


def _smallest_as_good(losses: Mapping[int, np.ndarray], examples: int) -> int:
    """The smallest size that trails the best by no more than the standard error of their gap."""
    finite = {size: parts for size, parts in losses.items() if np.isfinite(parts).all()}
    if not finite:
        raise ValueError("No set of columns had a finite validation loss. Check the targets.")
    price = _PRICE * abs(min(parts.mean() for parts in finite.values())) / examples
    costs = {size: parts + price * size for size, parts in finite.items()}
    best = min(costs.values(), key=lambda parts: parts.mean())
    gaps = {size: parts - best for size, parts in costs.items()}
    return min(size for size, gap in gaps.items() if gap.mean() <= gap.std() / np.sqrt(len(gap)))
