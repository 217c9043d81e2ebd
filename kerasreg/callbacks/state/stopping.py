"""Decides when to stop."""

import dataclasses
import math
from collections.abc import Callable, Sequence


@dataclasses.dataclass
class Progress:
    """The state of patience and of the criteria. Costs are signed so that lower is better."""

    wait: int = 0
    # The last cost that improved by more than `min_delta`.
    reference: float = math.inf
    train_loss: list[float] = dataclasses.field(default_factory=list)
    val_loss: list[float] = dataclasses.field(default_factory=list)

    def update(self, cost: float, min_delta: float, baseline: float | None) -> bool:
        """Counts one epoch as Keras does, and says whether it improved."""
        self.wait += 1
        if not (math.isfinite(cost) and cost + min_delta < self.reference):
            return False
        self.reference = cost
        if baseline is None or cost + min_delta < baseline:
            self.wait = 0
        return True

    def first_met(
        self, criteria: Sequence[Callable[..., bool]], train_loss: float, val_loss: float
    ) -> Callable[..., bool] | None:
        """Extends the curves by one epoch and returns a criterion that says stop, if any does."""
        self.train_loss.append(train_loss)
        self.val_loss.append(val_loss)
        return next((rule for rule in criteria if rule(self.train_loss, self.val_loss)), None)
