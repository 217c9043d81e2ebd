"""Checks the callback's arguments, and takes all that Keras's callback takes."""

import math
import numbers
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from kerasreg._core import checks
from kerasreg._core.data import Replay

Rule = Callable[..., bool]


def epoch_count(name: str, value: Any) -> int:
    """Keras only compares with it, so 5.0 and 2.5 are counts too."""
    return math.ceil(checks.number(name, value, "a number of epochs >= 0", lambda v: v >= 0))


def patience(value: Any) -> int | None:
    return None if value is None or value == math.inf else epoch_count("patience", value)


def switch(name: str, value: Any) -> bool:
    is_bit = isinstance(value, numbers.Integral) and value in (0, 1)
    return bool(value) if is_bit else checks.flag(name, value)


def rules(criterion: Rule | Sequence[Rule] | None) -> list[Rule]:
    if criterion is None:
        return []
    found: list[Any] = list(criterion) if isinstance(criterion, list | tuple) else [criterion]
    if not all(callable(rule) and not isinstance(rule, type) for rule in found):
        raise checks.invalid("criterion", "rules such as GeneralizationLoss(5)", criterion)
    return found


def data(value: Any) -> Any:
    """A generator is wrapped at once, so that every copy of the callback can read it."""
    return Replay(value) if isinstance(value, Iterator) else value
