"""Random changes to the inputs, made by Keras's layers or a user's own."""

import contextlib
import dataclasses
import functools
from typing import Any

import keras
import numpy as np
from keras import ops

from kerasreg._core import checks
from kerasreg._core.anatomy import takes_training, walk
from kerasreg._core.copying import duplicate
from kerasreg._core.keras_internals import (
    KerasChanged,
    own_call_context,
    seed_generators,
    with_affine_transform,
)
from kerasreg._core.replicas import eagerly
from kerasreg._core.scopes import all_variables, discarding_updates, preserved_generators, shadowed
from kerasreg._core.tensors import Tensor
from kerasreg.techniques.edits import CannotCopy, Edits, was_added
from kerasreg.techniques.flow import units
from kerasreg.techniques.hooks import Hooks
from kerasreg.techniques.inputs import channel_axis, is_image, is_picture_of, pixel_axes
from kerasreg.techniques.target import Target, no_place
from kerasreg.techniques.technique import Changes, Technique
from kerasreg.techniques.warping import affine_transform

_MIXERS = tuple(
    getattr(keras.layers, name)
    for name in ("MixUp", "CutMix", "Mosaic")
    if hasattr(keras.layers, name)  # Mosaic is new in Keras 3.16.
)
# These compile once they warp through `warping.affine_transform`.
_WARPS = (
    keras.layers.RandomTranslation,
    keras.layers.RandomRotation,
    keras.layers.RandomZoom,
    keras.layers.RandomShear,
)
_TRIAL_EXAMPLES = 32


@dataclasses.dataclass
class Augmentation(Technique):
    augmentation: Any = None

    def __post_init__(self) -> None:
        given = self.augmentation
        listed = given if isinstance(given, list | tuple) else [] if given is False else [given]
        if not all(isinstance(layer, keras.Layer) for layer in listed):
            raise checks.invalid("augmentation", "layers such as keras.layers.RandomFlip()", given)
        self.layers: list[keras.Layer] = [
            inner
            for layer in listed
            for inner in (layer.layers if isinstance(layer, keras.Sequential) else [layer])
        ]
        parts = [part for layer in self.layers for part in walk(layer)]
        if any(isinstance(part, _MIXERS) for part in parts):
            raise ValueError(
                "Inside a model, Keras's MixUp, CutMix and Mosaic layers mix the images and leave "
                "the labels. Use `kerasreg.recipe(model, mixup=0.4, cutmix=1.0)`, which mixes both."
            )
        if any(layer.trainable_weights for layer in self.layers):
            raise checks.invalid("augmentation", "layers without trainable weights", given)

    def random_layers(self) -> list[keras.Layer]:
        return self.layers

    def compiles(self) -> bool:
        parts = (part for layer in self.layers for part in walk(layer))
        return all(part.supports_jit or _warps_alike(part) for part in parts)

    def train(self, target: Target, hooks: Hooks) -> Changes:
        if not self.layers:
            return []
        places = self._places(target)
        parts = [part for layer in self.layers for part in walk(layer)]
        if keras.backend.backend() == "tensorflow" and target.model.jit_compile:
            warps = [part for part in parts if type(part) in _WARPS]
        else:
            warps = []

        def augment(inputs: Any) -> tuple[Any, None]:
            flat = keras.tree.flatten(inputs)
            with contextlib.ExitStack() as stack:
                for warp in warps:
                    stack.enter_context(
                        shadowed(warp, **with_affine_transform(warp, affine_transform))
                    )
                for place in places:
                    if flat[place] is not None:
                        flat[place] = _apply(self.layers, flat[place], training=True)
            return keras.tree.pack_sequence_as(inputs, flat), None

        hooks.on_inputs(augment)
        return [("augmentation", [layer.name for layer in self.layers])]

    def edit(self, target: Target, edits: Edits) -> None:
        earlier = (u for u in units(target.model, target.opens) if was_added(u, "augmentation"))
        edits.removed.update(map(id, earlier))
        for place in self._places(target) if self.layers else []:
            if not edits.can_edit(target.model):
                raise CannotCopy("Augmentation goes in front of a graph that a copy cannot change.")
            copies = [duplicate(layer) for layer in self.layers]
            for layer in copies:
                layer.name = edits.name(layer, "augmentation")
                for part in filter(seed_generators, walk(layer)):
                    part.seed = target.seed()
                    for generator in seed_generators(part):
                        generator.state.assign([part.seed, 0])
            edits.in_front[place] = copies
            edits.noisy += filter(takes_training, copies)

    def _places(self, target: Target) -> list[int]:
        """Which of the flattened inputs are augmented."""
        inputs, outputs = target.flow.inputs, target.flow.outputs
        places = [place for place, x in enumerate(inputs) if is_image(x) or len(inputs) == 1]
        if not places:
            raise no_place("augmentation", "it needs a single input or an image.")
        for image in filter(is_image, inputs):
            self._check_on(image, any(is_picture_of(output, image) for output in outputs))
        is_rescaled = getattr(target.model, "preprocessor", None) is not None
        for part in (part for layer in self.layers for part in walk(layer)):
            if is_rescaled and tuple(getattr(part, "value_range", ())) == (0, 255):
                raise no_place(
                    "augmentation",
                    f"'{part.name}' expects pixels from 0 to 255, but runs after the model's "
                    "preprocessor. Give it the `value_range` of the preprocessed images.",
                )
        return places

    def _check_on(self, image: Any, labels_are_images: bool) -> None:
        """Refuses layers that would change the predictions, or part images from their labels."""
        shape = [_TRIAL_EXAMPLES, *(size or 64 for size in image.shape[1:])]
        grey = np.full(shape, 0.5, "float32")
        run = functools.partial(_trial, self.layers)
        at_rest = run(grey[:1], training=False)
        if not np.allclose(
            at_rest[0, at_rest.shape[1] // 2, at_rest.shape[2] // 2], 0.5, atol=0.01
        ):
            raise no_place(
                "augmentation",
                "these layers also change images outside training. Put rescaling in the model.",
            )
        if labels_are_images and _moves_pixels(run, grey):
            raise no_place(
                "augmentation",
                "these layers move pixels, and the model's labels are images that would stay put. "
                "Transform both together in the data pipeline, or keep to changes of colour.",
            )


def _apply(layers: list[keras.Layer], x: Any, training: bool) -> Tensor:
    with own_call_context():
        for layer in layers:
            x = layer(x, training=training)
    return x


def _trial(layers: list[keras.Layer], batch: np.ndarray, training: bool = True) -> np.ndarray:
    """What the layers make of a batch, with channels last. The random numbers never change."""
    variables = [v for layer in layers for v in all_variables(layer)]
    generators = (g for layer in layers for part in walk(layer) for g in seed_generators(part))
    seeds = {id(generator.state): [i + 1, 0] for i, generator in enumerate(generators)}
    with eagerly(), preserved_generators(torch_seed=0), discarding_updates(variables, seeds):
        result = ops.cast(_apply(layers, ops.convert_to_tensor(batch), training), "float32")
        return np.moveaxis(ops.convert_to_numpy(result), channel_axis(), -1)


def _warps_alike(layer: keras.Layer) -> bool:
    """Whether the layer takes our `affine_transform`, and gives the same images with it."""
    if type(layer) not in _WARPS:
        return False
    batch, calls = np.random.default_rng(0).random((4, 5, 7, 6), "float32"), []

    def noted(*args: Any, **kwargs: Any) -> Tensor:
        calls.append(args)
        return affine_transform(*args, **kwargs)

    try:
        with shadowed(layer, **with_affine_transform(layer, noted)):
            ours = _trial([layer], batch)
    except KerasChanged, TypeError:  # Keras has renamed its backend, or added an argument.
        return False
    return bool(calls) and np.allclose(ours, _trial([layer], batch), atol=0.02)


def _moves_pixels(run: Any, grey: np.ndarray) -> bool:
    """Whether a spot that is added to the images shows up somewhere else."""
    row, column = (grey.shape[axis] // 4 for axis in pixel_axes())
    spotted = grey.copy()
    np.moveaxis(spotted, channel_axis(), -1)[:, row, column] = 1.0
    change = np.abs(run(spotted) - run(grey)).sum(axis=-1)
    if change.shape[1:] != tuple(grey.shape[axis] for axis in pixel_axes()):
        return True
    return bool((change.max(axis=(1, 2)) > 1.5 * change[:, row, column] + 1e-3).any())
