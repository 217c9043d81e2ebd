"""Argument checks. Each returns a plain Python value, which is safe to put in a config."""

import importlib
import math
import numbers
from collections.abc import Callable, Sequence
from types import ModuleType
from typing import Any

import keras
import numpy as np


def invalid(name: str, expected: str, value: object) -> ValueError:
    return ValueError(f"Invalid `{name}`: expected {expected}. Received: {name}={value!r}")


def number(
    name: str,
    value: Any,
    expected: str = "a finite number",
    accept: Callable[[float], bool] = lambda _: True,
) -> float:
    is_real = isinstance(value, numbers.Real) and not isinstance(value, bool)
    if not (is_real and math.isfinite(value) and accept(value)):
        raise invalid(name, expected, value)
    return float(value)


def rate(name: str, value: Any) -> float:
    return number(name, value, "a probability of dropping in [0, 1)", lambda v: 0 <= v < 1)


def non_negative(name: str, value: Any) -> float:
    return number(name, value, "a finite number >= 0", lambda v: v >= 0)


def integer(name: str, value: Any, minimum: int = 1) -> int:
    if not isinstance(value, numbers.Integral) or isinstance(value, bool) or value < minimum:
        raise invalid(name, f"an integer >= {minimum}", value)
    return int(value)


def optional_integer(name: str, value: Any, minimum: int = 1) -> int | None:
    return None if value is None else integer(name, value, minimum)


def flag(name: str, value: Any) -> bool:
    if not isinstance(value, bool | np.bool_):
        raise invalid(name, "True or False", value)
    return bool(value)


def choice[T](name: str, value: T, options: Sequence[object]) -> T:
    if value not in options:
        raise invalid(name, "one of " + ", ".join(map(repr, options)), value)
    return value


def rows_before_split(validation_split: Any, count: int) -> int:
    """How many of `count` rows `fit` would train on."""
    share = number(
        "validation_split",
        validation_split,
        f"a share that leaves some of the {count} examples on either side",
        lambda share: 0 < math.floor(count * (1 - share)) < count,
    )
    return math.floor(count * (1 - share))


def new_model(build_model: Any) -> keras.Model:
    if isinstance(build_model, keras.Model) or not callable(build_model):
        raise invalid("build_model", "a function that returns a new model", build_model)
    model = build_model()
    if not isinstance(model, keras.Model) or not model.compiled:
        raise ValueError("`build_model` must return a compiled model.")
    if build_model() is model:
        raise ValueError("`build_model` must return a new model each time that it is called.")
    return model


def import_extra(module: str, extra: str) -> ModuleType:
    """Imports an optional dependency, or says how to install it."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        package = module.partition(".")[0]
        raise ImportError(
            f"This feature needs {package}. Run `pip install {package}`, "
            f'or `pip install ".[{extra}]"` in a clone of kerasreg.'
        ) from error
