"""Describes a model for the diagnosis."""

import contextlib
import dataclasses
import math
from typing import Any

import keras

from kerasreg._core.anatomy import (
    has_graph,
    has_plain_kernel,
    is_kernel,
    is_stock,
    kernels,
    takes_training,
    walk,
)
from kerasreg._core.graph import Graph, Node, input_specs
from kerasreg._core.optimizer_parts import constant_rate
from kerasreg._core.penalties import LayerPenalty, own_regularizer
from kerasreg._core.probe import abstract_call, recorded_calls
from kerasreg._core.scopes import preserved_generators
from kerasreg.layers._parts.kinds import dropout_rates, is_random, ramping_layers
from kerasreg.surgery.ensemble.model import Ensemble
from kerasreg.surgery.proof import refuse_if_paired
from kerasreg.techniques.edits import CannotCopy
from kerasreg.techniques.hooks import Hooks
from kerasreg.techniques.inputs import is_image, is_picture_of
from kerasreg.techniques.placement import up_to_next_kernels
from kerasreg.techniques.profile import Profile, flow_if_known

# Layers that leave the scale of their inputs as it is.
_REARRANGING = (
    keras.layers.Concatenate,
    keras.layers.Dropout,
    keras.layers.Flatten,
    keras.layers.Reshape,
)
# A regression with more outputs than this is more likely an autoencoder than a table's model.
_MOST_TARGETS = 16


@dataclasses.dataclass(frozen=True)
class ModelFacts(Profile):
    """What the advice needs to know of a model. The defaults stand for one that was not seen."""

    # Whether training runs with noise that inference lacks. None for an unseen model.
    is_noisy: bool | None = None
    # The arguments of the `recipe` that it is being trained in.
    recipe: dict[str, Any] | None = None
    penalized: bool = False
    recurrent: bool = False
    # Whether it has one trainable kernel, that of a `Dense`, and no other.
    is_linear: bool = False
    is_ensemble: bool = False
    # Whether it is a network of `Dense` layers on a table, which `regularize` can copy.
    suits_ensemble: bool = False
    has_frozen_kernels: bool = False
    # Whether it embeds sequences of tokens, rather than one ID at a time.
    reads_text: bool = False
    # Whether the inputs reach a kernel without being scaled or looked up.
    reads_raw_inputs: bool = False
    # Whether it has an output for each place in an image, as in segmentation.
    returns_pictures: bool = False
    # The learning rate, if the optimizer is Adam, at a constant rate and without decay.
    adam_rate: float | None = None
    widest: tuple[str, int] | None = None
    # The epoch by which any KL ramp is over.
    ramp_end: int = 0
    faults: tuple[str, ...] = ()


def describe(model: keras.Model, inputs: Any = None) -> ModelFacts:
    """`inputs` is an example batch, for models that do not declare their inputs."""
    parts, hooks = walk(model), Hooks.of(model)
    with contextlib.nullcontext() if hooks is None else hooks.suspended():
        flow, faults = flow_if_known(model, inputs), _training_leaks(model, parts, inputs)
    profile = Profile.of(model, flow)
    weighted = [p for p in parts if p.built and not isinstance(p, keras.Model) and kernels(p)]
    penalties = [own_regularizer(weight.regularizer) for weight in model.trainable_weights]
    images = list(filter(is_image, flow.inputs)) if flow else []
    is_adam = isinstance(getattr(model, "optimizer", None), keras.optimizers.Adam)
    return ModelFacts(
        **vars(profile),
        is_noisy=profile.augments or any(map(is_random, parts)) or bool(hooks and hooks.adds_noise),
        recipe=None if hooks is None else dict(hooks.arguments),
        penalized=any(p is not None and not isinstance(p, LayerPenalty) for p in penalties),
        recurrent=any(isinstance(part, keras.layers.RNN) for part in parts),
        is_linear=len(weighted) == 1 and isinstance(weighted[0], keras.layers.Dense),
        is_ensemble=any(isinstance(part, Ensemble) for part in parts),
        suits_ensemble=_suits_ensemble(model),
        has_frozen_kernels=any(map(is_kernel, model.non_trainable_weights)),
        reads_text=bool(flow and _reads_text(flow)),
        reads_raw_inputs=bool(flow and _reads_raw_inputs(flow)),
        returns_pictures=any(is_picture_of(y, x) for x in images for y in flow.outputs)
        if flow
        else False,
        adam_rate=constant_rate(model) if is_adam else None,
        widest=_widest(weighted[:-1]),
        ramp_end=max((math.ceil(p.ramp_epochs) for p in ramping_layers(model)), default=0),
        faults=faults,
    )


def _widest(layers: list[keras.Layer]) -> tuple[str, int] | None:
    widths = [(x.name, getattr(x, "units", None) or getattr(x, "filters", None)) for x in layers]
    known = [(name, width) for name, width in widths if isinstance(width, int)]
    return max(known, key=lambda pair: pair[1], default=None)


def _reads_text(flow: Graph) -> bool:
    embeds = any(isinstance(node.operation, keras.layers.Embedding) for node in flow.nodes)
    # A pair of IDs, such as a user's and an item's, often comes as one input.
    is_long = (len(x.shape) == 2 and (x.shape[1] or math.inf) > 3 for x in flow.inputs)
    vectorizes = (isinstance(n.operation, keras.layers.TextVectorization) for n in flow.nodes)
    return embeds and (any(is_long) or any(vectorizes))


def _reads_raw_inputs(flow: Graph) -> bool:
    def keeps_scale(node: Node) -> bool:
        operation = node.operation
        if node.kernels:
            return is_stock(type(operation)) and not isinstance(operation, keras.layers.Embedding)
        is_conversion = operation.name.startswith(("convert_to_tensor", "cast"))
        return is_conversion or isinstance(operation, _REARRANGING)

    return all(keeps_scale(node) for entry in flow.entries for node in up_to_next_kernels(entry))


def _suits_ensemble(model: keras.Model) -> bool:
    if not (is_stock(type(model)) and has_graph(model) and all(map(_is_columns, model.inputs))):
        return False
    weighted = [layer for layer in model.layers if kernels(layer)]
    dense = [layer for layer in weighted if type(layer) is not keras.layers.Embedding]
    is_plain = (
        type(x) is keras.layers.Dense and x.trainable and has_plain_kernel(x) for x in dense
    )
    if len(dense) < 2 or not all(is_plain):
        return False
    widths = {x.shape[-1] for x in model.inputs} & {y.shape[-1] for y in model.outputs}
    if max(widths, default=0) > _MOST_TARGETS:
        return False
    try:
        refuse_if_paired(model)
    except CannotCopy:
        return False
    return True


def _is_columns(x: keras.KerasTensor) -> bool:
    """Several integers or strings in a row are more likely a text than columns."""
    is_float = keras.backend.is_float_dtype(x.dtype)
    return len(x.shape) < 2 or (len(x.shape) == 2 and (is_float or x.shape[1] == 1))


def _training_leaks(model: keras.Model, parts: list[keras.Layer], inputs: Any) -> tuple[str, ...]:
    """An explicit `training=` also reaches the layers that run after the one it was given to."""
    # A recipe runs the layers that it has taken over, whatever flag they get.
    taken = hooks.noisy if (hooks := Hooks.of(model)) else {}
    noisy = [p for p in parts if p.trainable and is_random(p) and id(p) not in taken]
    if not noisy or not _may_pass_training(parts):
        return ()
    faults = []
    norms = [p for p in parts if p.trainable and isinstance(p, keras.layers.BatchNormalization)]
    meant, leaked = _in_wrong_mode(model, parts, inputs, training=True)
    silenced = [p for p in noisy if id(p) in leaked]
    if silenced:
        names = [p.name for p in silenced]
        cure = (
            "Remove it, as `trainable = False` is enough for a frozen base. When you unfreeze the "
            "base, leave its BatchNormalization layers frozen."
        )
        if any(id(norm) in meant for norm in norms):
            rate = max((rate for p in silenced for rate in dropout_rates(p).values()), default=0.2)
            cure = (
                "The base's BatchNormalization needs it, so keep it, and train this very model "
                f"`with kerasreg.recipe(model, dropout={rate}, where={names}):`"
            )
        faults.append(
            f"Dropout is switched off during training in {names}: an explicit `training=False` "
            f"also reaches the layers after it. {cure}"
        )
    leaked = _in_wrong_mode(model, parts, inputs, training=False)[1] if norms else set()
    names = [p.name for p in norms if id(p) in leaked]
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
) -> tuple[set[int], set[int]]:
    """Ids of the layers that get the opposite mode: on purpose, and by a leak. Nothing is run."""
    try:
        with preserved_generators(), recorded_calls(filter(takes_training, parts)) as calls:
            abstract_call(lambda x: model(x, training=training), input_specs(model, inputs))
    except Exception:
        # Not every model can be traced from shapes alone, and a hint must never end a run.
        return set(), set()
    wrong = [call.layer for call in calls if call.training is (not training)]
    # What is inside the first such layer was meant to run in that mode.
    meant = set(map(id, walk(wrong[0])[1:] if wrong else []))
    return meant, set(map(id, wrong)) - meant
