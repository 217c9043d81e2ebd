"""What kind of model this is, as far as the choice of a technique goes."""

import dataclasses

import keras

from kerasreg._core.anatomy import children, is_keras_subclass, kernels, walk
from kerasreg._core.graph import Graph, input_specs
from kerasreg._core.keras_internals import seed_generators
from kerasreg.layers._parts.kinds import DROPCONNECTS, dropout_rates, is_random
from kerasreg.techniques.flow import follow, is_block
from kerasreg.techniques.inputs import channel_axis, is_image, is_picture_of
from kerasreg.techniques.placement import hidden_layers


@dataclasses.dataclass(frozen=True)
class Profile:
    """Facts about a model. The defaults stand for one that was not seen."""

    has_hidden_layer: bool = True
    dropout: float = 0.0
    dropconnect: float = 0.0
    # The number of channels, for a model that takes one image and does not return one.
    image_channels: int = 0
    augments: bool = False

    @classmethod
    def of(cls, model: keras.Model, flow: Graph | None) -> Profile:
        parts = walk(model)
        weighted = [p for p in parts if kernels(p) and not any(map(kernels, children(p)))]
        return cls(
            has_hidden_layer=bool(hidden_layers(flow)) if flow else len(weighted) > 1,
            dropout=max((rate for p in parts for rate in dropout_rates(p).values()), default=0.0),
            dropconnect=max((p.rate for p in parts if isinstance(p, DROPCONNECTS)), default=0.0),
            image_channels=_image_channels(flow) if flow else 0,
            augments=any(map(_is_augmentation, parts)),
        )


def profile(model: keras.Model, example: object = None) -> Profile:
    """The model's profile. `example` is a batch of inputs, for a model that declares none."""
    return Profile.of(model, flow_if_known(model, example))


def flow_if_known(model: keras.Model, example: object) -> Graph | None:
    try:
        return follow(model, input_specs(model, example), is_block) if model.built else None
    except Exception:
        # Not every model can be traced from shapes alone, and a hint must never end a run.
        return None


def _image_channels(flow: Graph) -> int:
    image = flow.inputs[0] if len(flow.inputs) == 1 else None
    if image is None or not is_image(image) or any(is_picture_of(y, image) for y in flow.outputs):
        return 0
    return image.shape[channel_axis()] or 0


def _is_augmentation(layer: keras.Layer) -> bool:
    """Whether it is one of Keras's random image layers, which can all move bounding boxes."""
    is_image_layer = is_keras_subclass(layer) and hasattr(layer, "transform_bounding_boxes")
    return is_image_layer and bool(seed_generators(layer)) and not is_random(layer)
