"""What `predict_mc` returns."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import keras

from kerasreg.uncertainty.conformal import Conformal
from kerasreg.uncertainty.moments import Summary


@dataclasses.dataclass(frozen=True)
class MonteCarloPrediction:
    """Statistics over the samples, each in the structure of the model's outputs.

    ```python
    noisy = kerasreg.regularize(model, dropout=0.2)
    result = kerasreg.predict_mc(noisy, x, calibration_data=(x_val, y_val))
    is_plausible = result.label_sets(0.9)
    ```

    Attributes:
        mean: The mean output.
        std: Its standard deviation over the samples. This is the model's doubt alone, without
            the noise in the data, so `mean ± 2 * std` covers too few targets. Use `interval`.
        entropy: A classifier's total uncertainty in nats: the entropy of its mean probabilities,
            summed over labels for sigmoid outputs. None for other outputs.
        mutual_information: The part of `entropy` that comes from the samples disagreeing.
    """

    mean: Any
    std: Any
    entropy: Any
    mutual_information: Any
    _calibrated: Sequence[tuple[Conformal, Summary]] = dataclasses.field(default=(), repr=False)

    def interval(self, coverage: float = 0.9) -> tuple[Any, Any]:
        """`(low, high)`, shaped like `mean`. They hold this share of the targets, high or low."""
        bounds = self._each(Conformal.interval, coverage, for_classifiers=False)
        low, high = ([None if pair is None else pair[side] for pair in bounds] for side in (0, 1))
        return self._packed(low), self._packed(high)

    def label_sets(self, coverage: float = 0.9) -> Any:
        """A boolean for each example and class. This share of each class has its label marked."""
        return self._packed(self._each(Conformal.label_sets, coverage, for_classifiers=True))

    def _each(
        self, method: Callable[..., Any], coverage: float, for_classifiers: bool
    ) -> list[Any]:
        """`method`'s result for each output. Beside outputs that it suits, others get None."""
        if not self._calibrated:
            raise ValueError(
                f"`{method.__name__}` needs examples that the model was not trained on. Pass "
                "`calibration_data=(x_cal, y_cal)` to `predict_mc`."
            )
        suits = [c.known.is_classifier == for_classifiers for c, _ in self._calibrated]
        return [
            method(conformal, new, coverage) if is_suited or not any(suits) else None
            for (conformal, new), is_suited in zip(self._calibrated, suits)
        ]

    def _packed(self, parts: list[Any]) -> Any:
        return keras.tree.pack_sequence_as(self.mean, parts)
