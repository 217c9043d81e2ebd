"""Context managers that change how layers run for a while, and always undo it."""

import contextlib
import random
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import partial
from typing import Any

import keras
import numpy as np

from kerasreg._core.anatomy import recurrent_states
from kerasreg._core.tensors import Tensor

# A frozen base holds most of a model's bytes under these names, and need not be copied.
_NEVER_STATE = {"kernel", "recurrent_kernel", "embeddings", "bias", "gamma", "beta"}


def all_variables(layer: keras.Layer) -> list[keras.Variable]:
    return [*layer.variables, *layer.metrics_variables, *recurrent_states(layer)]


def discarding_updates(
    variables: list[keras.Variable], values: Mapping[int, Tensor] | None = None
) -> Any:
    """A scope that collects losses and state updates instead of applying them.

    `values` stands in for variables, keyed by `id`. All others are mapped to themselves,
    because a nested scope does not inherit from the one that JAX's trainer opens.
    """
    values = values or {}
    return keras.StatelessScope([(v, values.get(id(v), v)) for v in variables], collect_losses=True)


@contextlib.contextmanager
def keeping_updates(
    layer: keras.Layer, values: Mapping[int, Tensor] | None = None
) -> Iterator[Any]:
    """`values` stands in for variables too, but seeds, moving statistics and RNN state move on."""
    variables = all_variables(layer)
    with discarding_updates(variables, values) as scope:
        before = [scope.get_current_value(v) for v in variables]
        yield scope
    for variable, old in zip(variables, before):
        new = scope.get_current_value(variable)
        if new is not old:
            variable.assign(new)


@contextlib.contextmanager
def intercepted(layers: Iterable[keras.Layer], handler: Callable[..., Any]) -> Iterator[None]:
    """Routes each layer's forward pass through `handler(layer, call, *args, **kwargs)`.

    This reaches layers inside subclassed models and users' blocks, which have no graph to rewrite.
    """
    originals = [(layer, vars(layer).get("call")) for layer in layers]
    try:
        for layer, _ in originals:
            vars(layer)["call"] = partial(handler, layer, layer.call)
        yield
    finally:
        for layer, original in originals:
            vars(layer).pop("call", None)
            if original is not None:
                vars(layer)["call"] = original


@contextlib.contextmanager
def shadowed(item: Any, /, **values: Any) -> Iterator[None]:
    """Sets attributes or methods of one object, unseen by Keras's tracking."""
    own = vars(item)
    before = {name: own[name] for name in values if name in own}
    own.update(values)
    try:
        yield
    finally:
        for name in values:
            own.pop(name, None)
        own.update(before)


@contextlib.contextmanager
def preserved_state(model: keras.Model) -> Iterator[None]:
    """Rewinds what inference can advance: seeds, RNN state and leaked moving statistics."""
    state = [v for v in model.non_trainable_variables if v.name not in _NEVER_STATE]
    state += recurrent_states(model)
    values = [v.numpy() for v in state]
    try:
        yield
    finally:
        for variable, value in zip(state, values):
            variable.assign(value)


@contextlib.contextmanager
def preserved_generators(torch_seed: int | None = None) -> Iterator[None]:
    """Rewinds the global generators that shuffling and PyTorch's dropout draw from."""
    python_state, numpy_state = random.getstate(), np.random.get_state()
    torch = sys.modules.get("torch")
    try:
        if torch is None:
            yield
        else:
            with torch.random.fork_rng(devices=_accelerators_in_use(torch)):
                if torch_seed is not None:
                    torch.manual_seed(torch_seed)
                yield
    finally:
        random.setstate(python_state)
        np.random.set_state(numpy_state)


def _accelerators_in_use(torch: Any) -> range:
    """The numbers of PyTorch's devices, from NVIDIA, Apple or Intel. Asking starts none of them."""
    accelerator = torch.accelerator.current_accelerator()
    if accelerator is None:
        return range(0)
    devices = torch.get_device_module(accelerator.type)
    # Apple's device needs no starting.
    is_started = not hasattr(devices, "is_initialized") or devices.is_initialized()
    return range(devices.device_count() if is_started else 0)
