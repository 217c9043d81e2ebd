"""What a model is made of: its layers at any depth, and their kernels."""

import inspect
from collections.abc import Iterable
from typing import Any

import keras

NORMALIZATIONS = (
    keras.layers.BatchNormalization,
    keras.layers.LayerNormalization,
    keras.layers.GroupNormalization,
    keras.layers.RMSNormalization,
)
_CONTAINERS = (dict, list, tuple)
# Weights that can have two or more axes without connecting inputs to units.
_NOT_KERNELS = {
    *("bias", "gamma", "beta", "scale", "alpha", "mean", "variance", "log_sigma2"),
    *("kernel_scale", "kernel_zero", "embeddings_scale", "embeddings_zero"),
}


def is_stock(class_or_function: Any) -> bool:
    return bool(class_or_function.__module__.startswith("keras."))


def is_ours(cls: type) -> bool:
    return cls.__module__.startswith("kerasreg.")


def is_users(layer: keras.Layer) -> bool:
    """Whether the layer's class is neither Keras's nor ours, so its config may leave things out."""
    return not (is_stock(type(layer)) or is_ours(type(layer)))


def distinct[T](items: Iterable[T]) -> list[T]:
    """The items in order, each once. By identity, as variables and tensors cannot be hashed."""
    return list({id(item): item for item in items}.values())


def leaves(value: Any) -> list[Any]:
    """Flattens nested containers. Unlike `keras.tree`, it copes with keys that do not sort."""
    found, pending = [], [value]
    while pending:
        item = pending.pop()
        if not isinstance(item, _CONTAINERS):
            found.append(item)
        elif item:
            pending.extend(item.values() if isinstance(item, dict) else item)
    return found[::-1]


def children(layer: keras.Layer) -> list[keras.Layer]:
    held = layer.layers if isinstance(layer, keras.Model) else leaves(vars(layer))
    return distinct(item for item in held if isinstance(item, keras.Layer))


def walk(layer: keras.Layer) -> list[keras.Layer]:
    """The layer and every layer inside it, each once, parents first."""
    found: dict[int, keras.Layer] = {}
    pending = [layer]
    while pending:
        current = pending.pop()
        if id(current) not in found:
            found[id(current)] = current
            pending.extend(reversed(children(current)))
    return list(found.values())


def is_kernel(weight: keras.Variable) -> bool:
    """Whether these are connection weights: not biases, normalisation scales or state."""
    return len(weight.shape) >= 2 and weight.name not in _NOT_KERNELS


def kernels(layer: keras.Layer) -> list[keras.Variable]:
    return list(filter(is_kernel, layer.weights))


def float_kernels(layer: keras.Layer) -> list[keras.Variable]:
    """The kernels that can be penalised or masked, which quantised ones cannot."""
    return [kernel for kernel in kernels(layer) if keras.backend.is_float_dtype(kernel.dtype)]


def has_plain_kernel(layer: keras.Layer) -> bool:
    """Whether the layer computes with its kernel as it is stored: no LoRA, and no quantisation."""
    return not (getattr(layer, "lora_enabled", False) or layer.quantization_mode)


def has_lora(layer: keras.Layer) -> bool:
    """Whether this layer, or any inside it, is under LoRA."""
    return any(getattr(part, "lora_enabled", False) for part in walk(layer))


def recurrent_states(layer: keras.Layer) -> list[keras.Variable]:
    """The state of stateful RNNs, which `layer.variables` leaves out."""
    recurrent = (part for part in walk(layer) if isinstance(part, keras.layers.RNN))
    return [state for part in recurrent for state in keras.tree.flatten(part.states or [])]


def takes_training(layer: keras.Layer) -> bool:
    return "training" in inspect.signature(layer.call).parameters


def has_call(model: keras.Model) -> bool:
    return type(model).call is not keras.Model.call


def has_recorded_graph(layer: keras.Layer) -> bool:
    """Whether the layer was made from a graph, which a subclass's `call` need not follow."""
    if isinstance(layer, keras.Sequential):
        return hasattr(layer, "inputs")
    return isinstance(layer, keras.Function)


def has_graph(layer: keras.Layer) -> bool:
    """Whether this is a Sequential or Functional model that runs just as its graph says."""
    return is_stock(type(layer).call) and has_recorded_graph(layer)


def saves_graph(layer: keras.Layer) -> bool:
    """Whether it is loaded from its saved graph, rather than built again by its own `__init__`."""
    if not has_graph(layer):
        return False
    takes_graph = list(inspect.signature(type(layer).__init__).parameters)[1:3] == [
        "inputs",
        "outputs",
    ]
    return is_stock(type(layer).get_config) and (is_stock(type(layer).__init__) or takes_graph)


def fixed_batch_size(model: keras.Model) -> int | None:
    """The batch size that the model insists on, as stateful RNNs do."""
    if has_graph(model):
        return model.inputs[0].shape[0]
    return next((state.shape[0] for state in recurrent_states(model)), None)


def seed_states(layer: keras.Layer) -> list[keras.Variable]:
    """The variables of every `SeedGenerator` in the layer, which `weights` leaves out."""
    weights = set(map(id, layer.weights))
    return [variable for variable in layer.variables if id(variable) not in weights]


def is_keras_subclass(layer: keras.Layer) -> bool:
    """Whether the layer is, or extends, one of Keras's concrete layers."""
    bases = keras.Model.__mro__
    return not isinstance(layer, keras.Model) and any(
        is_stock(cls) and cls not in bases for cls in type(layer).__mro__
    )
