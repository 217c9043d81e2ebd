"""Mixup (Zhang et al. 2018) and CutMix (Yun et al. 2019)."""

import contextlib
import dataclasses
import functools
from typing import Any

import keras
import numpy as np
from keras import ops

from kerasreg._core import checks
from kerasreg._core.anatomy import distinct, is_stock
from kerasreg._core.graph import Graph, Node, upstream
from kerasreg._core.scopes import shadowed
from kerasreg._core.tensors import Tensor, widen
from kerasreg.techniques.hooks import Handler, Hooks, LossHandler
from kerasreg.techniques.inputs import (
    LOOKUPS,
    is_image,
    is_picture_of,
    pixel_axes,
    token_inputs,
)
from kerasreg.techniques.target import Target, no_place
from kerasreg.techniques.technique import Changes, Technique

# `keras.random.beta` does not compile everywhere, so a batch picks one of this many ready draws.
_DRAWS = 4096


@dataclasses.dataclass
class Mixing(Technique):
    """Mixes each batch with its own reverse, and takes the loss against both labels."""

    mixup: float | None = None
    cutmix: float | None = None

    def __post_init__(self) -> None:
        self.mixup = checks.non_negative("mixup", 0 if self.mixup is None else self.mixup)
        self.cutmix = checks.non_negative("cutmix", 0 if self.cutmix is None else self.cutmix)

    def train(self, target: Target, hooks: Hooks) -> Changes:
        names = [name for name in ("mixup", "cutmix") if getattr(self, name)]
        if not names:
            return []
        flow = target.flow
        if not flow.inputs:
            raise no_place(names[0], "the model has no `call`, whose inputs could be mixed.")
        places, layers = _where_to_blend(flow, names[0])
        if self.cutmix:
            images = [flow.inputs[place] for place in places if is_image(flow.inputs[place])]
            if not images:
                raise no_place("cutmix", "the model takes no images. Use `mixup`.")
            if any(is_picture_of(output, images[0]) for output in flow.outputs):
                raise no_place("cutmix", "it cannot cut labels that are images. Use `mixup`.")
        draws = self._draws(np.random.default_rng(target.seed()))
        hooks.on_inputs(functools.partial(self._mix, hooks, draws, places))
        for layer in layers:
            hooks.around(layer, functools.partial(_run_blended, hooks))
        hooks.changes_labels = True
        what = " or ".join(f"{name} {getattr(self, name):g}" for name in names)
        blended = [layer.name for layer in layers]
        return [(what, ["each batch, with its labels"]), ("tokens mixed after", blended)]

    def _draws(self, rng: np.random.Generator) -> np.ndarray:
        """Random rows of five: the other example's share, and its box's top, bottom and sides."""
        rows = []
        if self.mixup:
            share = rng.beta(self.mixup, self.mixup, (_DRAWS, 1))
            rows.append(np.hstack([np.minimum(share, 1 - share), np.zeros((_DRAWS, 4))]))
        if self.cutmix:
            half = np.sqrt(rng.beta(self.cutmix, self.cutmix, _DRAWS)) / 2
            y, x = rng.uniform(size=(2, _DRAWS))
            rows.append(np.stack([0 * half, y - half, y + half, x - half, x + half], axis=1))
        return np.concatenate(rows).astype("float32")

    def _mix(
        self, hooks: Hooks, draws: np.ndarray, places: list[int], inputs: Any
    ) -> tuple[Any, LossHandler]:
        flat = keras.tree.flatten(inputs)
        given = {place: _dense(flat[place]) for place in places if flat[place] is not None}
        row = keras.random.randint((), 0, len(draws), seed=hooks.noise.seed_generator)
        draw = ops.take(draws, row, axis=0)
        share, masks = draw[0], {}
        if self.cutmix:
            masks = {i: _partner_mask(x, draw) for i, x in given.items() if is_image(x)}
            share = ops.mean(next(iter(masks.values())))
            # An example stays mostly itself, so that training metrics keep their meaning.
            masks = {i: ops.where(share > 0.5, 1 - mask, mask) for i, mask in masks.items()}
            share = ops.minimum(share, 1 - share)
        for place, x in given.items():
            flat[place] = _blend(x, masks.get(place, share))
        hooks.mode.share = share
        loss_handler = functools.partial(_mixed_loss, hooks.model, share)
        return keras.tree.pack_sequence_as(inputs, flat), loss_handler


def _where_to_blend(flow: Graph, argument: str) -> tuple[list[int], list[keras.Layer]]:
    """The places of the inputs to blend, and the layers whose outputs are blended.

    Nothing lies between two tokens or categories, so these are blended once a layer has made floats
    of them (Guo et al. 2019). Every path through the model must be blended exactly once.
    """
    tokens = [flow.entries[place] for place in token_inputs(flow)]
    if not tokens:
        return list(range(len(flow.inputs))), []
    lookups = [node for node in flow.nodes if isinstance(node.operation, LOOKUPS)]
    raw = {*tokens, *upstream(lookups)}
    while True:
        edge = []
        for node in flow.nodes:
            if node not in raw and raw.intersection(node.sources):
                if _gives_floats(node):
                    edge.append(node)
                else:
                    raw.add(node)
        # What meets raw data must be raw itself, and a layer is blended at all its calls or none.
        elsewhere = {id(node.operation) for node in set(flow.nodes) - set(edge)}
        shared = [node for node in edge if id(node.operation) in elsewhere]
        grown = {*raw, *shared, *upstream([*raw, *edge])}
        if grown == raw:
            break
        raw = grown
    if any(node.is_output for node in (*raw, *edge)):
        raise no_place(
            argument,
            "an input holds integers or strings, and no layer before the output makes floats of "
            "them that could be blended. Use `dropout`, or give measurements as floats.",
        )
    places = [place for place, entry in enumerate(flow.entries) if entry not in raw]
    return places, distinct(node.operation for node in edge)


def _gives_floats(node: Node) -> bool:
    if not isinstance(node.operation, keras.Layer):
        return False
    dtypes = (getattr(x, "dtype", "int32") for x in keras.tree.flatten(node.result))
    return all(keras.backend.is_float_dtype(dtype) for dtype in dtypes)


def _run_blended(hooks: Hooks, call: Handler, /, *args: Any, **kwargs: Any) -> Any:
    outputs, share = call(*args, **kwargs), hooks.mode.share
    if share is None:  # `predict_mc` samples the noise, and mixes nothing.
        return outputs
    return keras.tree.map_structure(lambda x: _blend(_dense(x), share), outputs)


def _dense(x: Any) -> Tensor:
    return ops.convert_to_tensor(x, sparse=False)


def _partner_mask(image: Tensor, draw: Tensor) -> Tensor:
    """The partner's share of each pixel: the blend's, or all of it inside the box."""
    inside = 1.0
    for axis, (start, end) in zip(pixel_axes(), ((1, 2), (3, 4))):
        size = ops.shape(image)[axis]
        centres = (ops.arange(size, dtype="float32") + 0.5) / ops.cast(size, "float32")
        is_inside = ops.cast((centres >= draw[start]) & (centres < draw[end]), "float32")
        inside = inside * ops.reshape(is_inside, [-1 if a == axis else 1 for a in range(4)])
    return ops.maximum(inside, draw[0])


def _blend(x: Tensor, share: Tensor) -> Tensor:
    if not keras.backend.is_float_dtype(x.dtype):
        x = widen(x)
    return x + ops.cast(share, x.dtype) * (ops.flip(x, 0) - x)


def _reversed(batch: Any) -> Any:
    if batch is None or ops.is_tensor(batch):  # The usual cases, and `keras.tree` is slow.
        return batch if batch is None else ops.flip(batch, 0)
    return keras.tree.map_structure(lambda x: x if x is None else ops.flip(_dense(x), 0), batch)


def _mixed_loss(
    model: keras.Model, share: Tensor, loss: Any, x: Any, y: Any, sample_weight: Any, y_pred: Any
) -> Tensor:
    own = loss(x, y, sample_weight)
    if is_stock(type(model).compute_loss) and ops.is_tensor(y_pred):
        # With one output, Keras's own `compute_loss` reads no inputs and updates no metric.
        partner = loss(x, _reversed(y), _reversed(sample_weight))
    else:
        with contextlib.ExitStack() as stack:
            # Metrics count each batch once.
            for metric in model.metrics:
                stack.enter_context(shadowed(metric, update_state=lambda *_, **__: None))
            partner = loss(*map(_reversed, (x, y, sample_weight)))
    return own + ops.cast(share, own.dtype) * (partner - own)
