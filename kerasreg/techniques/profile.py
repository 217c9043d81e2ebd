"""What kind of model this is, as far as the choice of a technique goes."""

import dataclasses

import keras

from kerasreg._core.anatomy import children, is_keras_subclass, is_kernel, kernels, walk
from kerasreg._core.graph import Graph, input_specs
from kerasreg._core.keras_internals import seed_generators
from kerasreg._core.optimizer_parts import constant_rate
from kerasreg._core.penalties import LayerPenalty, own_regularizer
from kerasreg.layers._parts.kinds import DROPCONNECTS, dropout_rates, is_random
from kerasreg.techniques.flow import follow, is_block
from kerasreg.techniques.inputs import channel_axis, is_image, is_picture_of, token_inputs
from kerasreg.techniques.placement import hidden_layers

# Hardly anyone trains more layers than this from scratch on data that is small enough to overfit.
_LAYERS_OF_A_BASE = 16


@dataclasses.dataclass(frozen=True)
class Profile:
    """Facts about a model. The defaults stand for one that was not seen."""

    has_hidden_layer: bool = True
    dropout: float = 0.0
    dropconnect: float = 0.0
    penalized: bool = False
    recurrent: bool = False
    reads_tokens: bool = False
    # The number of channels, for a model that takes one image and does not return one.
    image_channels: int = 0
    augments: bool = False
    has_base: bool = False
    # The learning rate, if the optimizer is Adam and the rate is constant.
    adam_rate: float | None = None

    @property
    def learns_photographs(self) -> bool:
        """Whether it learns from colour images, from the start."""
        return self.image_channels == 3 and not self.has_base


def profile(model: keras.Model, example: object = None) -> Profile:
    """The model's profile. `example` is a batch of inputs, for a model that declares none."""
    parts = walk(model)
    weighted = [part for part in parts if kernels(part) and not any(map(kernels, children(part)))]
    penalties = [own_regularizer(w.regularizer) for w in model.trainable_weights]
    try:
        flow = follow(model, input_specs(model, example), is_block) if model.built else None
    except Exception:
        # Not every model can be traced from shapes alone, and a hint must never end a run.
        flow = None
    is_frozen = any(is_kernel(weight) for weight in model.non_trainable_weights)
    is_adam = isinstance(getattr(model, "optimizer", None), keras.optimizers.Adam)
    return Profile(
        has_hidden_layer=bool(hidden_layers(flow)) if flow else len(weighted) > 1,
        dropout=max((rate for p in parts for rate in dropout_rates(p).values()), default=0.0),
        dropconnect=max((p.rate for p in parts if isinstance(p, DROPCONNECTS)), default=0.0),
        penalized=any(p is not None and not isinstance(p, LayerPenalty) for p in penalties),
        recurrent=any(isinstance(part, keras.layers.RNN) for part in parts),
        reads_tokens=bool(flow and token_inputs(flow)),
        image_channels=_image_channels(flow) if flow else 0,
        augments=any(map(_is_augmentation, parts)),
        has_base=is_frozen or len(weighted) >= _LAYERS_OF_A_BASE,
        adam_rate=constant_rate(model) if is_adam else None,
    )


def _image_channels(flow: Graph) -> int:
    image = flow.inputs[0] if len(flow.inputs) == 1 else None
    if image is None or not is_image(image) or any(is_picture_of(y, image) for y in flow.outputs):
        return 0
    return image.shape[channel_axis()] or 0


def _is_augmentation(layer: keras.Layer) -> bool:
    """Whether it is one of Keras's random image layers, which can all move bounding boxes."""
    is_image_layer = is_keras_subclass(layer) and hasattr(layer, "transform_bounding_boxes")
    return is_image_layer and bool(seed_generators(layer)) and not is_random(layer)
