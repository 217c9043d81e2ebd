"""The base of layers that stand in for another layer."""

import inspect
from typing import Any, Self

import keras

from kerasreg._core import checks
from kerasreg._core.anatomy import takes_training
from kerasreg._core.tensors import Shape, Tensor


class Wrapper(keras.Layer):
    """Takes the arguments, masks and shapes of `layer`. Subclasses write `attach` and `run`."""

    def __init__(self, *, layer: keras.Layer, **kwargs: Any) -> None:
        if not isinstance(layer, keras.Layer):
            raise checks.invalid("layer", "a Keras layer", layer)
        signature = _with_training(inspect.signature(layer.call))
        inner_takes_training = takes_training(layer)
        first_name = next(iter(signature.parameters))

        def call(*args: Any, **kwargs: Any) -> Tensor:
            training = signature.bind(*args, **kwargs).arguments.get("training")
            if not inner_takes_training:
                kwargs.pop("training", None)
            if not args and first_name in kwargs:
                args = (kwargs.pop(first_name),)
            return self.run(bool(training), args, kwargs)

        # Keras reads `call`'s signature to route masks and to tell tensors from options.
        call.__signature__ = signature  # type: ignore[attr-defined]
        self.__dict__["call"] = call
        kwargs.setdefault("dtype", layer.dtype_policy)
        kwargs.setdefault("trainable", layer.trainable)
        # Casting is left to the inner layer, whose policy may differ.
        super().__init__(autocast=False, **kwargs)
        self.layer = layer
        self.supports_masking = layer.supports_masking
        if layer.trainable and not self.trainable:
            layer.trainable = False

    def __call__(self, *args: Any, **kwargs: Any) -> Tensor:
        if not self.layer.built:
            # A symbolic call builds any layer, however many inputs it has.
            inner_args, inner_kwargs = keras.tree.map_structure(_symbolic, (args, kwargs))
            inner_kwargs.pop("training", None)
            self.layer(*inner_args, **inner_kwargs)
        return super().__call__(*args, **kwargs)

    def build(self, input_shape: Shape) -> None:
        if not self.layer.built:
            self.layer.build(input_shape)
        self.attach(input_shape)

    def attach(self, input_shape: Shape) -> None:
        """Runs once the inner layer has its weights."""

    def run(self, training: bool, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Tensor:
        return self.layer(*args, **kwargs)

    def compute_output_spec(self, *args: Any, **kwargs: Any) -> Any:
        if not takes_training(self.layer):
            kwargs.pop("training", None)
        return self.layer.compute_output_spec(*args, **kwargs)

    def compute_output_shape(self, *args: Any, **kwargs: Any) -> Any:
        return self.layer.compute_output_shape(*args, **kwargs)

    def compute_mask(self, inputs: Tensor, previous_mask: Tensor) -> Tensor:
        return self.layer.compute_mask(inputs, previous_mask)

    def reset_state(self) -> None:
        """Resets a stateful recurrent layer."""
        self.layer.reset_state()

    def reset_states(self) -> None:
        self.reset_state()

    def get_config(self) -> dict[str, Any]:
        return {**super().get_config(), "layer": keras.saving.serialize_keras_object(self.layer)}

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> Self:
        # `Bidirectional` adds this key to the config of the layer that it is given.
        if "go_backwards" in config:
            raise cls._inside_bidirectional()
        return cls(**{**config, "layer": keras.saving.deserialize_keras_object(config["layer"])})

    @property
    def go_backwards(self) -> bool:
        raise self._inside_bidirectional()

    @classmethod
    def _inside_bidirectional(cls) -> Exception:
        name = cls.__name__
        return ValueError(f"{name} goes outside Bidirectional: {name}(Bidirectional(LSTM(...))).")


def nesting(layer: keras.Layer) -> list[keras.Layer]:
    """The layer, then whatever it wraps, down to the one that does the work."""
    return [layer, *nesting(layer.layer)] if isinstance(layer, Wrapper) else [layer]


def _with_training(signature: inspect.Signature) -> inspect.Signature:
    if "training" in signature.parameters:
        return signature
    training = inspect.Parameter("training", inspect.Parameter.KEYWORD_ONLY, default=None)
    parameters = sorted([*signature.parameters.values(), training], key=lambda p: p.kind)
    return signature.replace(parameters=parameters)


def _symbolic(value: Any) -> Any:
    if not hasattr(value, "shape"):
        return value
    return keras.KerasTensor(tuple(value.shape), keras.backend.standardize_dtype(value.dtype))
