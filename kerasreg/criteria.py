"""Stopping rules for `callbacks.EarlyStopping(criterion=...)`.

A rule is a pure function of the curves so far: `rule(train_loss, val_loss)` says whether to stop
after their last epoch. All but `Gap` are from Prechelt (1998). Validation losses that are NaN or
infinite count as infinitely bad.
"""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any, Self

import numpy as np

from kerasreg._core import checks

__all__ = ["Gap", "GeneralizationLoss", "ProgressQuotient", "SuccessiveIncreases"]

Curve = Sequence[float] | np.ndarray


@dataclasses.dataclass
class Criterion:
    def get_config(self) -> dict[str, Any]:
        return dataclasses.asdict(self)

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> Self:
        return cls(**config)


@dataclasses.dataclass
class GeneralizationLoss(Criterion):
    """Stops when the validation loss is more than `alpha` percent above its minimum.

    ```python
    rule = kerasreg.criteria.GeneralizationLoss(5)
    assert rule(train_loss=[0.9, 0.5], val_loss=[1.0, 1.1])
    stop = kerasreg.callbacks.EarlyStopping(criterion=rule)
    ```

    Args:
        alpha: Limit on `GL = 100 * (val_loss / min(val_loss) - 1)`.
    """

    alpha: float

    def __post_init__(self) -> None:
        self.alpha = checks.non_negative("alpha", self.alpha)

    def __call__(self, train_loss: Curve, val_loss: Curve) -> bool:
        return _generalization_loss(val_loss) > self.alpha


@dataclasses.dataclass
class ProgressQuotient(Criterion):
    """Stops at the end of a strip when `GL / P > alpha`, so fast training excuses a rise.

    ```python
    rule = kerasreg.criteria.ProgressQuotient(0.5, strip=2)
    assert rule(train_loss=[0.5, 0.499], val_loss=[1.0, 1.1])
    stop = kerasreg.callbacks.EarlyStopping(criterion=rule)
    ```

    Args:
        alpha: Limit on the quotient. `P = 1000 * (mean / min - 1)` over the strip's training
            losses, and `GL` is as in `GeneralizationLoss`.
        strip: Epochs in a strip, at least 2.
    """

    alpha: float
    strip: int = 5

    def __post_init__(self) -> None:
        self.alpha = checks.non_negative("alpha", self.alpha)
        self.strip = checks.integer("strip", self.strip, minimum=2)

    def __call__(self, train_loss: Curve, val_loss: Curve) -> bool:
        if len(val_loss) == 0 or len(val_loss) % self.strip:
            return False
        recent = _nan_as_worst(train_loss[-self.strip :])
        progress = 1000 * _excess(recent.mean(), recent.min())
        limit = self.alpha * progress if math.isfinite(progress) else 0.0
        return _generalization_loss(val_loss) > limit


@dataclasses.dataclass
class SuccessiveIncreases(Criterion):
    """Stops at the end of a strip when the validation loss has risen over `strips` strips in a row.

    ```python
    rule = kerasreg.criteria.SuccessiveIncreases(1, strip=2)
    assert rule(train_loss=[0.9, 0.8, 0.7, 0.6], val_loss=[1.0, 0.9, 1.0, 1.1])
    stop = kerasreg.callbacks.EarlyStopping(criterion=rule)
    ```

    Args:
        strips: Number of successive rises.
        strip: Epochs in a strip.
    """

    strips: int
    strip: int = 5

    def __post_init__(self) -> None:
        self.strips = checks.integer("strips", self.strips)
        self.strip = checks.integer("strip", self.strip)

    def __call__(self, train_loss: Curve, val_loss: Curve) -> bool:
        span = self.strips * self.strip
        if len(val_loss) % self.strip or len(val_loss) <= span:
            return False
        ends = _nan_as_worst(val_loss[-span - 1 :: self.strip])
        return bool(np.all((ends[1:] > ends[:-1]) | np.isinf(ends[1:])))


@dataclasses.dataclass
class Gap(Criterion):
    """Stops when the validation loss exceeds the training loss by more than `threshold`.

    Where the callback can score both sets, it measures them without dropout or penalties.

    ```python
    rule = kerasreg.criteria.Gap(0.5)
    assert rule(train_loss=[0.9, 0.2], val_loss=[1.0, 0.8])
    stop = kerasreg.callbacks.EarlyStopping(criterion=rule)
    ```

    Args:
        threshold: Limit on `val_loss - train_loss`.
    """

    threshold: float

    def __post_init__(self) -> None:
        self.threshold = checks.non_negative("threshold", self.threshold)

    def __call__(self, train_loss: Curve, val_loss: Curve) -> bool:
        if len(val_loss) == 0:
            return False
        return float(_nan_as_worst(val_loss[-1:])[0]) - float(train_loss[-1]) > self.threshold


def _nan_as_worst(curve: Curve) -> np.ndarray:
    values = np.asarray(curve, dtype=float)
    return np.where(np.isfinite(values), values, np.inf)


def _excess(value: float, lowest: float) -> float:
    """`value / lowest - 1`, extended to losses that reach zero or go below it."""
    if value == lowest:
        return 0.0
    return math.inf if lowest == 0 else (float(value) - float(lowest)) / abs(float(lowest))


def _generalization_loss(val_loss: Curve) -> float:
    values = _nan_as_worst(val_loss)
    return 100 * _excess(values[-1], values.min()) if len(values) else 0.0
