"""Mixup (Zhang et al. 2018) and CutMix (Yun et al. 2019)."""

import contextlib
import dataclasses
import functools
from typing import Any

import keras
import numpy as np
from keras import ops

from kerasreg._core import checks
from kerasreg._core.anatomy import is_stock
from kerasreg._core.scopes import shadowed
from kerasreg._core.tensors import Tensor, widen
from kerasreg.techniques.hooks import Hooks, LossHandler
from kerasreg.techniques.inputs import (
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
        tokens = token_inputs(flow)
        if tokens:
            raise no_place(
                names[0],
                f"input {tokens[0]} holds integers or strings, such as tokens or categories, and "
                "nothing lies between two of those. Use `dropout`, or give measurements as floats.",
            )
        if self.cutmix:
            images = list(filter(is_image, flow.inputs))
            if not images:
                raise no_place("cutmix", "the model takes no images. Use `mixup`.")
            if any(is_picture_of(output, images[0]) for output in flow.outputs):
                raise no_place("cutmix", "it cannot cut labels that are images. Use `mixup`.")
        draws = self._draws(np.random.default_rng(target.seed()))
        hooks.on_inputs(functools.partial(self._mix, hooks, draws))
        hooks.changes_labels = True
        what = " or ".join(f"{name} {getattr(self, name):g}" for name in names)
        return [(what, ["each batch, with its labels"])]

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

    def _mix(self, hooks: Hooks, draws: np.ndarray, inputs: Any) -> tuple[Any, LossHandler]:
        flat = [x if x is None else _dense(x) for x in keras.tree.flatten(inputs)]
        row = keras.random.randint((), 0, len(draws), seed=hooks.noise.seed_generator)
        draw = ops.take(draws, row, axis=0)
        share, masks = draw[0], {}
        if self.cutmix:
            masks = {i: _partner_mask(x, draw) for i, x in enumerate(flat) if is_image(x)}
            share = ops.mean(next(iter(masks.values())))
            # An example stays mostly itself, so that training metrics keep their meaning.
            masks = {i: ops.where(share > 0.5, 1 - mask, mask) for i, mask in masks.items()}
            share = ops.minimum(share, 1 - share)
        mixed = [x if x is None else _blend(x, masks.get(i, share)) for i, x in enumerate(flat)]
        return keras.tree.pack_sequence_as(inputs, mixed), functools.partial(
            _mixed_loss, hooks.model, share
        )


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
