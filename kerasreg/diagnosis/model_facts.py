"""Describes a model for the diagnosis."""

import contextlib
import dataclasses
import math
from typing import Any

import keras

from kerasreg._core.anatomy import kernels, takes_training, walk
from kerasreg._core.graph import input_specs
from kerasreg._core.probe import abstract_call
from kerasreg._core.scopes import intercepted, preserved_generators
from kerasreg._core.tensors import Tensor
from kerasreg.diagnosis.tables import ensemble_arguments
from kerasreg.layers._parts.kinds import is_random, ramping_layers
from kerasreg.techniques.hooks import Hooks
from kerasreg.techniques.profile import Profile, profile


@dataclasses.dataclass(frozen=True)
class ModelFacts(Profile):
    """The little that advice needs to know of a model. The defaults stand for an unseen one."""

    # Whether training runs with noise that inference lacks. None for an unseen model.
    is_noisy: bool | None = None
    # Whether it is being trained inside `recipe`.
    has_recipe: bool = False
    # For a network on a table, the arguments of `regularize` to advise.
    ensemble: str | None = None
    widest: tuple[str, int] | None = None
    # The epoch by which any KL ramp is over.
    ramp_end: int = 0
    faults: tuple[str, ...] = ()


def describe(model: keras.Model, inputs: Any = None) -> ModelFacts:
    """`inputs` is an example batch, for models that do not declare their inputs."""
    parts, hooks = walk(model), Hooks.of(model)
    weighted = [p for p in parts if p.built and not isinstance(p, keras.Model) and kernels(p)]
    widths = [(p.name, getattr(p, "units", None) or getattr(p, "filters", 0)) for p in weighted]
    hidden_widths = [pair for pair in widths[:-1] if pair[1]]
    with contextlib.nullcontext() if hooks is None else hooks.suspended():
        kind, faults = profile(model, inputs), _training_leaks(model, parts, inputs)
    return ModelFacts(
        **vars(kind),
        is_noisy=kind.augments or any(map(is_random, parts)) or bool(hooks and hooks.adds_noise),
        has_recipe=hooks is not None,
        ensemble=ensemble_arguments(model, kind),
        widest=max(hidden_widths, key=lambda pair: pair[1], default=None),
        ramp_end=max((math.ceil(p.ramp_epochs) for p in ramping_layers(model)), default=0),
        faults=faults,
    )


def _training_leaks(model: keras.Model, parts: list[keras.Layer], inputs: Any) -> tuple[str, ...]:
    """An explicit `training=` also reaches the layers that run after the one it was given to."""
    # A recipe runs the layers that it has taken over, whatever flag they get.
    taken = hooks.noisy if (hooks := Hooks.of(model)) else {}
    noisy = [p for p in parts if p.trainable and is_random(p) and id(p) not in taken]
    if not noisy or not _may_pass_training(parts):
        return ()
    faults = []
    off = _in_wrong_mode(model, parts, inputs, training=True)
    names = [p.name for p in noisy if id(p) in off]
    if names:
        faults.append(
            f"Dropout is switched off during training in {names}: an explicit `training=False` "
            "also reaches the layers after it. Remove it; `trainable = False` is enough to "
            "freeze a base's BatchNormalization."
        )
    norms = [p for p in parts if p.trainable and isinstance(p, keras.layers.BatchNormalization)]
    on = _in_wrong_mode(model, parts, inputs, training=False) if norms else set()
    names = [p.name for p in norms if id(p) in on]
    if names:
        faults.append(
            f"`predict` overwrites the moving statistics of {names}: an explicit `training=True` "
            "also reaches the layers after it. Remove it and use `kerasreg.predict_mc`."
        )
    return tuple(faults)


def _may_pass_training(parts: list[keras.Layer]) -> bool:
    """A Sequential of Keras's layers and ours has no place to write `training=`."""
    return any(
        isinstance(part, keras.Function)
        or not type(part).__module__.startswith(("keras.", "kerasreg."))
        for part in parts
    )


def _in_wrong_mode(
    model: keras.Model, parts: list[keras.Layer], inputs: Any, training: bool
) -> set[int]:
    """Ids of the layers that get the opposite mode, from an abstract pass that changes nothing."""
    wrong: list[keras.Layer] = []

    def record(layer: keras.Layer, call: Any, *args: Any, **kwargs: Any) -> Tensor:
        if kwargs.get("training") is (not training):
            wrong.append(layer)
        return call(*args, **kwargs)

    try:
        with preserved_generators(), intercepted(filter(takes_training, parts), record):
            abstract_call(lambda x: model(x, training=training), input_specs(model, inputs))
    except Exception:
        # Not every model can be traced from shapes alone, and a hint must never end a run.
        return set()
    # What is inside the first such layer was meant to run in that mode.
    intended = walk(wrong[0])[1:] if wrong else []
    return set(map(id, wrong)) - set(map(id, intended))
