"""Reads from a model's flow which layers are hidden, and which lie on a branch."""

from collections.abc import Callable, Iterable

import keras

from kerasreg import layers
from kerasreg._core.anatomy import NORMALIZATIONS, distinct
from kerasreg.techniques.flow import Flow, Step

_POOLINGS = tuple(
    getattr(keras.layers, f"{scope}{kind}Pooling{rank}D")
    for scope in ("", "Global")
    for kind in ("Max", "Average")
    for rank in (1, 2, 3)
)
_FINISHING = (
    *NORMALIZATIONS,
    *_POOLINGS,
    keras.layers.Activation,
    keras.layers.ReLU,
    keras.layers.LeakyReLU,
    keras.layers.PReLU,
    keras.layers.ELU,
    keras.layers.Flatten,
    keras.layers.Dropout,
    layers.VanillaDropout,
)


def finishing(step: Step) -> list[Step]:
    """The step with the normalisation, activation, pooling and dropout that finish it."""
    chain = [step]
    while len(chain[-1].consumers) == 1 and not chain[-1].is_output:
        if not isinstance(chain[-1].consumers[0].operation, _FINISHING):
            break
        chain.append(chain[-1].consumers[0])
    return chain


def _reach(
    starts: Iterable[Step], follow: Callable[[Step], list[Step]], stop_at_kernels: bool
) -> list[Step]:
    found: dict[Step, None] = {}
    pending = [near for start in starts for near in follow(start)]
    while pending:
        step = pending.pop()
        if step not in found:
            found[step] = None
            if not (stop_at_kernels and step.kernels):
                pending += follow(step)
    return list(found)


def up_to_next_kernels(step: Step) -> list[Step]:
    """The steps that follow, as far as the first with a kernel on each path."""
    return _reach([step], lambda s: s.consumers, stop_at_kernels=True)


def after_any(steps: Iterable[Step]) -> set[Step]:
    return set(_reach(steps, lambda s: s.consumers, stop_at_kernels=False))


def back_to_last_kernels(step: Step) -> list[Step]:
    return _reach([step], lambda s: s.sources, stop_at_kernels=True)


def is_hidden(step: Step) -> bool:
    """Whether the step feeds another kernel, and is not itself an output."""
    end = finishing(step)[-1]
    return not end.is_output and any(later.kernels for later in up_to_next_kernels(end))


def hidden_layers(flow: Flow) -> list[keras.Layer]:
    """The layers with a kernel that are hidden wherever they are called."""
    weighted = [step for step in flow.steps if step.kernels]
    final = {id(step.operation) for step in weighted if not is_hidden(step)}
    return distinct(step.operation for step in weighted if id(step.operation) not in final)


def body(flow: Flow) -> set[Step]:
    """All that leads up to the last skip connection or gate. Empty for a plain stack of layers."""
    ancestors: dict[Step, int] = {}
    rejoins = []
    for index, step in enumerate(flow.steps):
        lines = [ancestors[source] for source in step.sources]
        seen = 0
        for line in lines:
            if seen & line and not (step.is_output and step.is_guessed):
                rejoins.append(step)
            seen |= line
        ancestors[step] = seen | 1 << index
    upstream = {*rejoins, *_reach(rejoins, lambda s: s.sources, stop_at_kernels=False)}
    # Columns that are split and joined again before any layer make no skip connection.
    return upstream if any(step.kernels for step in upstream) else set()
