"""Decides where dropout belongs.

A plain stack of layers gets it after each hidden layer that has none. A network with skip
connections that has dropout already has it where its designer wanted it. Otherwise it gets some in
its head and between the dense layers of a branch, but none on a shortcut or in a gate.
"""

import collections
import dataclasses

import keras

from kerasreg._core.anatomy import distinct, walk
from kerasreg.layers._parts.kinds import dropout_rates
from kerasreg.layers._parts.wrapper import nesting
from kerasreg.techniques.flow import Step
from kerasreg.techniques.placement import (
    after_any,
    back_to_last_kernels,
    body,
    finishing,
    is_hidden,
    up_to_next_kernels,
)
from kerasreg.techniques.target import Target

_DENSE = (keras.layers.Dense, keras.layers.EinsumDense)
_GATES = (keras.activations.sigmoid, keras.activations.hard_sigmoid, keras.activations.softmax)


@dataclasses.dataclass
class Places:
    """The layers that have dropout, and those that are to get some before or after them."""

    own: list[keras.Layer]
    before: list[keras.Layer]
    after: list[keras.Layer]


def rated_parts(operation: object) -> list[keras.Layer]:
    """The layers in this one that hold a dropout rate. Attention never runs its own at rate 0."""
    parts = walk(operation) if isinstance(operation, keras.Layer) else []
    return [p for p in parts if any(rate or p is operation for rate in dropout_rates(p).values())]


def find_places(target: Target, includes_frozen: bool) -> Places:
    steps, chosen = target.flow.steps, target.chosen
    weighted = [step for step in steps if step.kernels]
    rated = [step for step in steps if rated_parts(step.operation)]
    finishers = {s for step in weighted if step.operation in chosen for s in finishing(step)}
    # LoRA marks all but its own layers as frozen, though training goes on between them.
    trained = (
        after_any(s for s in weighted if s.operation in chosen) if chosen.is_default else set()
    )
    takes_all = includes_frozen and chosen.is_default
    taken = finishers | trained
    own = [step for step in rated if takes_all or step.operation in chosen or step in taken]
    skipping = body(target.flow)

    def is_wanted(step: Step) -> bool:
        if chosen.names(step.operation):
            return True
        if skipping and own:
            return False
        if step in skipping:
            return step.operation in chosen and _feeds_dense_in_branch(step)
        # The features of a frozen base are dropped where the trainable head takes them.
        feeds_chosen = any(s.kernels and s.operation in chosen for s in up_to_next_kernels(step))
        return step.operation in chosen or (chosen.is_default and feeds_chosen)

    chains = [
        finishing(step)
        for step in weighted
        if is_hidden(step) and is_wanted(step) and not _is_dropped(step)
    ]
    heads = (
        [] if own else [s for s in weighted if _starts_head(s, skipping) and s.operation in chosen]
    )
    if not (own or heads or chains):
        # The output itself is the last join, so the layers that feed its branches stand for a head.
        chains = [
            finishing(s) for s in weighted if s.operation in chosen and _feeds_output_layer(s)
        ]
    return Places(
        own=distinct([step.operation for step in own]),
        before=_always(steps, heads),
        after=_ends(steps, chains),
    )


def _is_dropped(step: Step) -> bool:
    """Whether a dropout layer, or the next layer's own input dropout, already follows."""
    return any(
        "rate" in dropout_rates(part)
        if part is later.operation
        else "dropout" in dropout_rates(part)
        for later in up_to_next_kernels(step)
        for part in rated_parts(later.operation)
    )


def _is_dense(step: Step) -> bool:
    return bool(step.kernels) and isinstance(nesting(step.operation)[-1], _DENSE)


def _feeds_dense_in_branch(step: Step) -> bool:
    following = up_to_next_kernels(step)
    if not _is_dense(step) or any(
        len(s.sources) > 1 or len(s.consumers) > 1 for s in following[:-1]
    ):
        return False
    if len(step.consumers) > 1 or not _is_dense(following[-1]):
        return False
    return not any(
        getattr(s.operation, "activation", None) in _GATES for s in finishing(following[-1])
    )


def _feeds_output_layer(step: Step) -> bool:
    return is_hidden(step) and any(s.kernels and not is_hidden(s) for s in up_to_next_kernels(step))


def _starts_head(step: Step, skipping: set[Step]) -> bool:
    """Whether this is the first dense or output layer after the last skip connection."""
    if step in skipping or not (_is_dense(step) or not is_hidden(step)):
        return False
    return any(earlier in skipping for earlier in back_to_last_kernels(step))


def _always(steps: list[Step], wanted: list[Step]) -> list[keras.Layer]:
    """The layers of the wanted steps that are not also called elsewhere."""
    elsewhere = {id(step.operation) for step in set(steps) - set(wanted)}
    return distinct([step.operation for step in wanted if id(step.operation) not in elsewhere])


def _ends(steps: list[Step], chains: list[list[Step]]) -> list[keras.Layer]:
    """The last layer or block of each chain that is not also called outside the chains."""
    calls: dict[int, set[Step]] = collections.defaultdict(set)
    for step in steps:
        for layer in (step.operation, *step.ends):
            calls[id(layer)].add(step)
    found = []
    for length in sorted({len(chain) for chain in chains}):
        group = [chain for chain in chains if len(chain) == length]
        for chain in group:
            for depth in reversed(range(length)):
                peers = {other[depth] for other in group}
                options = (chain[depth].operation, *chain[depth].ends)
                usable = [layer for layer in options if calls[id(layer)] <= peers]
                if usable:
                    found.append(usable[-1])
                    break
    order = {id(layer): i for i, step in enumerate(steps) for layer in (step.operation, *step.ends)}
    return sorted(distinct(found), key=lambda layer: order[id(layer)])
