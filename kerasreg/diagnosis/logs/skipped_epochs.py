"""Places a history's validations, whose lists are shorter under `validation_freq`."""

from collections.abc import Sequence

import numpy as np

from kerasreg._core import checks

Frequency = int | Sequence[int] | None


def check_frequency(value: object) -> Frequency:
    if isinstance(value, list | tuple | set | range | np.ndarray):
        return [checks.integer("validation_freq", epoch) for epoch in value]
    return checks.optional_integer("validation_freq", value)


def is_due(epochs: np.ndarray, frequency: int | Sequence[int]) -> np.ndarray:
    if isinstance(frequency, int):
        return (epochs + 1) % frequency == 0
    return np.isin(epochs + 1, frequency)


def validated_rows(epochs: np.ndarray, count: int, validation_freq: Frequency) -> np.ndarray:
    """Which of the zero-based `epochs` the `count` validations belong to."""
    frequency = _guess_period(epochs, count) if validation_freq is None else validation_freq
    rows = None if frequency is None else np.flatnonzero(is_due(epochs, frequency))
    if rows is None or len(rows) != count:
        expected = f"the period or list that gives {count} validations in {len(epochs)} epochs"
        raise checks.invalid("validation_freq", expected, validation_freq)
    return rows


def _guess_period(epochs: np.ndarray, count: int) -> int | None:
    before, last = epochs[0], epochs[-1] + 1
    periods = np.arange(2, len(epochs) + 1)
    fitting = periods[last // periods - before // periods == count]
    # Of several, only one that validates the last epoch is a safe guess.
    if len(fitting) > 1:
        fitting = fitting[last % fitting == 0]
    return int(fitting[0]) if len(fitting) == 1 else None
