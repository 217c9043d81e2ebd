"""Chooses the data to score: what the callback was given, or else what `fit` was."""

import dataclasses
import math
from collections.abc import Mapping
from typing import Any

import keras
import numpy as np

from kerasreg._core.anatomy import fixed_batch_size
from kerasreg._core.batches import ELEMENTS_PER_CALL, KERAS_BATCH_SIZE, example_width
from kerasreg._core.data import (
    Examples,
    ReadOptions,
    is_stream,
    preprocessing_of,
    stream_length,
)
from kerasreg._core.isolation import for_another_reader
from kerasreg._core.keras_internals import KerasChanged
from kerasreg.callbacks.fallbacks import brief


class Unreadable(Exception):
    """Says why `fit`'s data cannot be scored."""


@dataclasses.dataclass(frozen=True)
class Given:
    """The callback's arguments that concern data."""

    validation: Any
    train: Any
    validation_steps: int | None
    batch_size: int | None
    wants_gap: bool = True


@dataclasses.dataclass(frozen=True)
class TrainingData:
    """What is known of `fit`'s training data without reading it."""

    # `(x, y, sample_weight)` as the user holds them, less any `validation_split`. None of a stream.
    arrays: tuple[Any, Any, Any] | None = None
    # The number of examples in the arrays.
    size: int | None = None
    # The number of batches in a stream, where that is known and finite.
    batches: int | None = None
    uses_validation_split: bool = False

    @classmethod
    def of(cls, fit: Mapping[str, Any] | None) -> TrainingData:
        x = fit.get("x") if fit else None
        if fit is None or x is None:
            return cls()
        if is_stream(x):
            length = stream_length(x)
            return cls(batches=None if length in (None, math.inf) else int(length or 0))
        shapes = [part.shape for part in keras.tree.flatten(x) if hasattr(part, "shape")]
        arrays = x, fit.get("y"), fit.get("sample_weight")
        size = int(shapes[0][0]) if shapes else None
        return cls(arrays, size, uses_validation_split=bool(fit.get("validation_split")))


@dataclasses.dataclass
class Sources:
    """The examples to score, and where they came from."""

    validation: Examples | None = None
    train: Examples | None = None
    # Why either is None. Empty where the user asked for that.
    no_validation: str = ""
    no_train: str = ""
    validation_is_given: bool = False
    train_is_given: bool = False
    fit_validates: bool = False
    # Without a gap to measure, `train` still gives an average its BatchNormalization statistics.
    wants_gap: bool = True
    # `fit`'s validation data under `validation_data=False`, to put a gap on the right scale.
    unscored: Examples | None = None


def find_sources(model: keras.Model, given: Given, fit: Mapping[str, Any] | None) -> Sources:
    """Reads the data to score. `fit` holds the arguments of the running `fit`, if there is one."""
    sources = Sources(
        validation_is_given=given.validation is not None and given.validation is not False,
        train_is_given=given.train is not None,
        fit_validates=fit is not None and fit["validation_data"] is not None,
        wants_gap=given.wants_gap,
    )
    if sources.validation_is_given or sources.train_is_given:
        options = _options_for_given(model, given, fit or {})
    if sources.validation_is_given:
        steps = given.validation_steps
        sources.validation = Examples(
            "validation_data",
            _copy_if_possible(given.validation),
            dataclasses.replace(options, steps=steps),
        )
    elif given.validation is None or sources.train_is_given:
        try:
            found = _fit_validation(model, fit)
        except Unreadable as reason:
            sources.no_validation = str(reason) if given.validation is None else ""
        else:
            is_wanted = given.validation is None
            sources.validation, sources.unscored = (found, None) if is_wanted else (None, found)

    validation = sources.validation
    if sources.train_is_given:
        if validation is None:
            # The logged validation loss, which it is compared with, has no class weights.
            options = dataclasses.replace(options, class_weight=None)
        size = int(np.clip(validation.size if validation else 1024, 256, 2048))
        sources.train = Examples.sample(
            "train_data", _copy_if_possible(given.train, is_training=True), options, size
        )
    elif validation is not None:
        try:
            sources.train = _fit_sample(fit, validation)
        except Unreadable as reason:
            sources.no_train = str(reason)
    return sources


def _options_for_given(model: keras.Model, given: Given, fit: Mapping[str, Any]) -> ReadOptions:
    batch_size = (
        given.batch_size
        or fixed_batch_size(model)
        or fit.get("validation_batch_size")
        or fit.get("batch_size")
        or KERAS_BATCH_SIZE
    )
    preprocess = preprocessing_of(model)
    return ReadOptions(batch_size, class_weight=fit.get("class_weight"), preprocess=preprocess)


def _fit_validation(model: keras.Model, fit: Mapping[str, Any] | None) -> Examples:
    if fit is None:
        raise Unreadable("the callback was not run by `fit`")
    if fit["validation_data"] is None:
        raise Unreadable("`fit` has no validation data")
    parts = keras.utils.unpack_x_y_sample_weight(fit["validation_data"])
    steps = fit.get("validation_steps")
    data = _shared("validation", parts, steps)
    try:
        batch_size = fit.get("validation_batch_size") or fit.get("batch_size")
        if not batch_size and steps and data is parts:
            batch_size = math.ceil(keras.tree.flatten(parts[0])[0].shape[0] / steps)
        if steps:
            steps = math.ceil(steps / model.steps_per_execution) * model.steps_per_execution
        options = ReadOptions(batch_size or KERAS_BATCH_SIZE, steps, fit.get("class_weight"))
        # Without steps, Keras reads it to its end.
        options = dataclasses.replace(options, is_finite=not steps)
        return Examples("validation_data", data, options)
    except Exception as error:
        # The callback must run wherever Keras's does.
        raise Unreadable(f"`fit`'s validation data could not be read ({brief(error)})") from error


def _fit_sample(fit: Mapping[str, Any] | None, validation: Examples) -> Examples:
    if fit is None:
        raise Unreadable("the callback was not run by `fit`")
    parts = fit.get("x"), fit.get("y"), fit.get("sample_weight")
    data = _shared("training", parts, fit.get("steps_per_epoch"))
    # An eighth of the validation set keeps the cost low. Small examples cost next to nothing.
    least = np.clip(ELEMENTS_PER_CALL // max(example_width(validation.first.x), 1), 64, 256)
    size = int(np.clip(validation.size // 8, least, 2048))
    options = ReadOptions(validation.options.batch_size, class_weight=fit.get("class_weight"))
    try:
        return Examples.sample("train_data", data, options, size)
    except Exception as error:
        raise Unreadable(f"`fit`'s training data could not be read ({brief(error)})") from error


def _shared(kind: str, parts: tuple[Any, ...], steps: int | None) -> Any:
    """`fit`'s arrays, or its stream if reading that does `fit` no harm."""
    if not is_stream(parts[0]):
        return parts
    try:
        stream = for_another_reader(parts[0], steps, is_training=kind == "training")
    except KerasChanged as error:
        raise Unreadable(str(error)) from error
    if stream is None:
        argument = "validation_data" if kind == "validation" else "train_data"
        raise Unreadable(
            f"`fit`'s {kind} data is a generator or a stream of unknown length, so reading it "
            f"could use it up; give the callback `{argument}=` of its own"
        )
    return stream


def _copy_if_possible(data: Any, is_training: bool = False) -> Any:
    """A copy of a `tf.data` dataset, because `fit` may have been given the same one."""
    copy = for_another_reader(data, None, is_training) if hasattr(data, "element_spec") else None
    return data if copy is None else copy
