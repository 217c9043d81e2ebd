"""Describes a model for the diagnosis."""

import dataclasses
import math
from typing import Any

import keras

from kerasreg._core.anatomy import has_graph, kernels, takes_training, walk
from kerasreg._core.scopes import intercepted, preserved_generators
from kerasreg._core.tensors import Tensor
from kerasreg.layers._parts.kinds import DROPCONNECTS, is_random, ramping_layers
from kerasreg.layers._parts.layer_penalty import LayerPenalty


@dataclasses.dataclass(frozen=True)
class ModelFacts:
    """The little that advice needs to know of a model. The defaults stand for an unseen one."""

    rewritable: bool = True
    has_hidden_layer: bool = True
    # Whether training runs with noise that inference lacks. None for an unseen model.
    is_noisy: bool | None = None
    dropout: float = 0.0
    dropconnect: float = 0.0
    penalized: bool = False
    recurrent: bool = False
    classifies_images: bool = False
    widest: tuple[str, int] | None = None
    # The epoch by which any KL ramp is over.
    ramp_end: int = 0
    faults: tuple[str, ...] = ()


def describe(model: keras.Model, inputs: Any = None) -> ModelFacts:
    """`inputs` is an example batch, for models that do not declare their inputs."""
    parts = walk(model)
    weighted = [p for p in parts if p.built and not isinstance(p, keras.Model) and kernels(p)]
    widths = [(p.name, getattr(p, "units", None) or getattr(p, "filters", 0)) for p in weighted]
    hidden_widths = [pair for pair in widths[:-1] if pair[1]]
    rewritable = has_graph(model)
    ranks = [len(t.shape) for t in (*model.inputs, *model.outputs)] if rewritable else []
    augments = any(type(p).__name__.startswith("Rand") for p in parts)
    penalties = [w.regularizer for w in model.trainable_weights if w.regularizer is not None]
    return ModelFacts(
        rewritable=rewritable,
        has_hidden_layer=len(weighted) > 1,
        is_noisy=any(map(is_random, parts)),
        dropout=max((p.rate for p in parts if isinstance(p, keras.layers.Dropout)), default=0.0),
        dropconnect=max((p.rate for p in parts if isinstance(p, DROPCONNECTS)), default=0.0),
        penalized=any(not isinstance(penalty, LayerPenalty) for penalty in penalties),
        recurrent=any(isinstance(p, keras.layers.RNN) for p in parts),
        classifies_images=ranks == [4, 2] and not augments,
        widest=max(hidden_widths, key=lambda pair: pair[1], default=None),
        ramp_end=max((math.ceil(p.ramp_epochs) for p in ramping_layers(model)), default=0),
        faults=_training_leaks(model, parts, inputs),
    )


def _training_leaks(model: keras.Model, parts: list[keras.Layer], inputs: Any) -> tuple[str, ...]:
    """An explicit `training=` also reaches the layers that run after the one it was given to."""
    noisy = [p for p in parts if p.trainable and is_random(p)]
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


class _Pass(keras.Layer):
    def __init__(self, model: keras.Model, mode: bool) -> None:
        super().__init__(autocast=False)
        self.model, self.mode = model, mode

    def call(self, inputs: Any) -> Tensor:
        return self.model(inputs, training=self.mode)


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
            _Pass(model, training).compute_output_spec(_input_specs(model, inputs))
    except Exception:
        # Not every model can be traced from shapes alone, and a hint must never end a run.
        return set()
    # What is inside the first such layer was meant to run in that mode.
    intended = walk(wrong[0])[1:] if wrong else []
    return set(map(id, wrong)) - set(map(id, intended))


def _input_specs(model: keras.Model, inputs: Any) -> Any:
    if has_graph(model):
        inputs = model.inputs[0] if isinstance(model, keras.Sequential) else model.input
    if inputs is None:
        shapes = model.get_build_config()["input_shape"]
        return keras.tree.map_shape_structure(keras.KerasTensor, shapes)
    return keras.tree.map_structure(
        lambda x: keras.KerasTensor((x.shape[0] or 2, *x.shape[1:]), x.dtype), inputs
    )
