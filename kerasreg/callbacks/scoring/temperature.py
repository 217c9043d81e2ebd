"""Temperature scaling (Guo et al. 2017) on NumPy logits."""

import numpy as np

MAX_TEMPERATURE = 100.0
_MAX_STEPS = 50


def fit_temperature(
    logits: np.ndarray, targets: np.ndarray, weights: np.ndarray
) -> tuple[float, float]:
    """The temperature that minimises `sum(weights * cross_entropy)`, and that minimum.

    `logits` has a row per prediction. `targets` holds class indices, or a row of class
    probabilities per prediction. The temperature is at least 1: unbounded, it runs to zero on a
    small validation set that happens to be perfectly separated.
    """
    if not np.isfinite(logits).all():
        return 1.0, float("nan")
    # Classes first: NumPy reduces a long axis much faster than a short one.
    shifted = np.ascontiguousarray(logits.T, dtype="float64")
    shifted = shifted - shifted.max(axis=0)
    if targets.ndim == 1:
        mass, matched = weights, weights @ shifted[targets, np.arange(len(targets))]
    else:
        mass, matched = weights * targets.sum(axis=1), weights @ (targets.T * shifted).sum(axis=0)

    # The loss is convex in 1 / temperature: Newton's method, kept inside a shrinking bracket.
    low, high, inverse = 1 / MAX_TEMPERATURE, 1.0, 1.0
    for _ in range(_MAX_STEPS):
        odds = np.exp(inverse * shifted)
        total = odds.sum(axis=0)
        result = 1 / inverse, float(mass @ np.log(total) - inverse * matched)
        odds *= shifted
        mean = odds.sum(axis=0) / total
        slope = mass @ mean - matched
        curvature = mass @ ((odds * shifted).sum(axis=0) / total - mean**2)
        low, high = (low, inverse) if slope > 0 else (inverse, high)
        step = slope / curvature if curvature > 1e-200 else np.inf
        if min(abs(step), high - low) < 1e-4 * inverse:
            break
        inverse = inverse - step if low < inverse - step < high else float(np.sqrt(low * high))
    return float(result[0]), result[1]
