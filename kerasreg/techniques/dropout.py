"""Dropout: new rates for the model's own, and more where it has none.

A plain stack of layers gets it after each hidden layer that has none. A network with skip
connections that has dropout already has it where its designer wanted it. Otherwise it gets some in
its head and between the dense layers of a branch, but none on a shortcut or in a gate.
"""

import collections
import contextlib
import dataclasses
import functools
import inspect
from typing import Any, ClassVar

import keras

from kerasreg._core import checks
from kerasreg._core.anatomy import (
    children,
    distinct,
    has_lora,
    is_users,
    saves_graph,
    takes_training,
    walk,
)
from kerasreg._core.copying import reloaded
from kerasreg._core.graph import Node, downstream
from kerasreg._core.keras_internals import (
    constructor_arguments,
    seed_generators,
    with_mask_of,
)
from kerasreg._core.scopes import shadowed
from kerasreg._core.tensors import Tensor
from kerasreg.layers import VanillaDropout
from kerasreg.layers._parts.kinds import dropout_rates
from kerasreg.layers._parts.wrapper import nesting
from kerasreg.techniques.edits import CannotCopy, Edits, was_added
from kerasreg.techniques.hooks import Handler, Hooks
from kerasreg.techniques.placement import (
    back_to_last_kernels,
    finishing,
    is_hidden,
    skipping_part,
    up_to_next_kernels,
)
from kerasreg.techniques.profile import Profile
from kerasreg.techniques.target import Target, no_place
from kerasreg.techniques.technique import Changes, Technique

_DENSE = (keras.layers.Dense, keras.layers.EinsumDense)
_GATES = (keras.activations.sigmoid, keras.activations.hard_sigmoid, keras.activations.softmax)


@dataclasses.dataclass
class _Places:
    """The layers that have dropout, and those that are to get some before or after them."""

    own: list[keras.Layer]
    before: list[keras.Layer]
    after: list[keras.Layer]


@dataclasses.dataclass
class Dropout(Technique):
    dropout: float

    unused: ClassVar = {"dropout": 0.0}

    def __post_init__(self) -> None:
        self.dropout = checks.rate("dropout", self.dropout)

    def _places(self, target: Target) -> _Places:
        places = _find_places(target, includes_frozen=self.dropout == 0)
        if self.dropout == 0:
            return _Places(places.own, [], [])
        if not (places.own or places.before or places.after):
            raise no_place(
                "dropout",
                "it goes only after hidden layers, and frozen ones are spared unless `where` "
                "names them.",
            )
        return places

    def train(self, target: Target, hooks: Hooks) -> Changes:
        places = self._places(target)
        generator = hooks.noise.seed_generator

        def drop(tensors: Any) -> Any:
            first, *rest = keras.tree.flatten(tensors)
            first = with_mask_of(first, keras.random.dropout(first, self.dropout, seed=generator))
            return keras.tree.pack_sequence_as(tensors, [first, *rest])

        for layer in places.own:
            handler = functools.partial(self._run_rerated, layer, _rated_parts(layer), generator)
            hooks.on_layer(layer, handler, adds_noise=self.dropout > 0)
        for layer in places.before:
            hooks.on_layer(layer, lambda call, x, *args, **kwargs: call(drop(x), *args, **kwargs))
        for layer in places.after:
            hooks.on_layer(layer, lambda call, *args, **kwargs: drop(call(*args, **kwargs)))
        lines = {"set in": places.own, "added before": places.before, "added after": places.after}
        return [
            (f"dropout {self.dropout:g} {how}", [layer.name for layer in layers])
            for how, layers in lines.items()
        ]

    def _run_rerated(
        self,
        layer: keras.Layer,
        parts: list[keras.Layer],
        generator: Any,
        call: Handler,
        /,
        *args: Any,
        **kwargs: Any,
    ) -> Tensor:
        """Runs a layer at the recipe's rate, and puts its own back, for files saved meanwhile."""
        if takes_training(layer):
            kwargs["training"] = True
        with contextlib.ExitStack() as stack:
            for part in parts:
                values: dict[str, Any] = dict.fromkeys(dropout_rates(part), self.dropout)
                if part is layer and "rate" in values:
                    values["seed_generator"] = generator
                if isinstance(part, VanillaDropout):
                    values["training_scale"] = self._scale_for(part)
                stack.enter_context(shadowed(part, **values))
            return call(*args, **kwargs)

    def _scale_for(self, layer: VanillaDropout) -> float:
        """The factor that gives the layer, at the new rate, the mean output that it has now."""
        return (1 - layer.rate) / (1 - self.dropout)

    def edit(self, target: Target, edits: Edits) -> None:
        places = self._places(target)
        for layer in places.own:
            if self.dropout == 0 and was_added(layer, "dropout") and edits.can_edit(layer):
                edits.removed.add(id(layer))
        parts = distinct(part for layer in places.own for part in _rated_parts(layer))
        for part in parts:
            if isinstance(part, VanillaDropout) and part.rate != self.dropout:
                self._keep_scale(part, edits)
        self._rerate(target, parts)
        if not self.dropout:
            return
        noisy = [layer for layer in places.own if not edits.is_held_in_inference(layer)]
        for side, layers in ((edits.before, places.before), (edits.after, places.after)):
            for layer in layers:
                if edits.can_put_noise_beside(layer):
                    options = {"name": edits.name(layer, "dropout"), "dtype": edits.policy(layer)}
                    noisy.append(keras.layers.Dropout(self.dropout, seed=target.seed(), **options))
                    side[id(layer)].append(noisy[-1])
        if not noisy:
            raise CannotCopy("Dropout belongs inside layers that a copy cannot change.")
        edits.noisy += noisy

    def _keep_scale(self, layer: VanillaDropout, edits: Edits) -> None:
        """Puts a factor in front of a layer whose rate also scales the predictions."""
        if not edits.can_edit(layer):
            raise CannotCopy(f"A new rate in '{layer.name}' would change the predictions.")
        options = {"name": edits.name(layer, "scale"), "dtype": edits.policy(layer)}
        edits.before[id(layer)].append(keras.layers.Rescaling(self._scale_for(layer), **options))

    def _rerate(self, target: Target, parts: list[keras.Layer]) -> None:
        old = {id(part): set(dropout_rates(part).values()) - {self.dropout} for part in parts}
        for part in parts:
            vars(part).update(dict.fromkeys(dropout_rates(part), self.dropout))
            if "rate" in dropout_rates(part):
                part.seed = target.seed()
                kind = type(getattr(part, "seed_generator", None) or keras.random.SeedGenerator(0))
                vars(part)["seed_generator"] = kind(part.seed)
                seed_generators(part)[:] = [part.seed_generator]
        blocks = _rebuilt_blocks(target.model)
        inner = {id(part) for block in blocks for part in walk(block)[1:]}
        for block in reversed(blocks):
            rates = {rate for part in walk(block) for rate in old.get(id(part), ())}
            if rates and not self._set_arguments(block, rates) and id(block) not in inner:
                raise CannotCopy(
                    f"'{block.name}' would lose the new dropout rate on loading: its config has no "
                    "argument that sets this rate and nothing else."
                )

    def _set_arguments(self, block: keras.Layer, old_rates: set[float]) -> bool:
        """Sets the block's arguments that stand for its dropout. True if it then loads as it is.

        Names say little, so each argument that holds an old rate is tried, on a block that is
        made from the config.
        """
        stale = _stale_settings(block)
        if stale is None:
            return True  # It could not be loaded before either.
        saved = constructor_arguments(block)
        parameters = inspect.signature(type(block).__init__).parameters
        defaults = {name: parameter.default for name, parameter in parameters.items()}
        for name, value in {**defaults, **vars(block), **saved}.items():
            if not (stale and isinstance(value, int | float) and value in old_rates):
                continue
            holders = [saved] if name in parameters else []
            if isinstance(vars(block).get(name), int | float):
                holders.append(vars(block))
            before = [dict(holder) for holder in holders]
            for holder in holders:
                holder[name] = self.dropout
            left = _stale_settings(block)
            if left is not None and left < stale:
                stale = left
                continue
            for holder, items in zip(holders, before):
                holder.clear()
                holder.update(items)
        return not any(is_rate for is_rate, *_ in stale)

    @staticmethod
    def suggest(trial: Any, profile: Profile) -> dict[str, Any]:
        if not profile.has_hidden_layer:
            return {}
        return {"dropout": trial.suggest_float("dropout", 0.0, 0.7, step=0.1)}


def _rebuilt_blocks(model: keras.Model) -> list[keras.Layer]:
    """The blocks of a user's class whose layers are made again on loading, by their `__init__`."""
    return [part for part in walk(model) if is_users(part) and not saves_graph(part)]


def _stale_settings(block: keras.Layer) -> collections.Counter[Any] | None:
    """The numbers that the block's layers would have after loading, and do not have now.

    Each is counted under whether it is a dropout rate, its layer's class, its name and its value.
    """

    def settings(layer: keras.Layer) -> collections.Counter[Any]:
        found: collections.Counter[Any] = collections.Counter()
        for part in walk(layer):
            rates = dropout_rates(part)
            numbers = {} if children(part) or part is layer else vars(part)
            for name, value in {**numbers, **rates}.items():
                if isinstance(value, float) or name in rates:
                    found[name in rates, type(part), name, value] += 1
        return found

    loaded = reloaded(block)
    return None if loaded is None else settings(loaded) - settings(block)


def _rated_parts(operation: object) -> list[keras.Layer]:
    """The layers in this one that hold a dropout rate."""
    # Attention skips its inner `Dropout` at rate 0, so that one does not count.
    parts = walk(operation) if isinstance(operation, keras.Layer) else []
    return [p for p in parts if any(rate or p is operation for rate in dropout_rates(p).values())]


def _find_places(target: Target, includes_frozen: bool) -> _Places:
    nodes, chosen = target.flow.nodes, target.chosen
    weighted = [node for node in nodes if node.kernels]
    rated = [node for node in nodes if _rated_parts(node.operation)]
    finishers = {n for node in weighted if node.operation in chosen for n in finishing(node)}
    # LoRA marks all but its own layers as frozen, though training goes on between them.
    trained = downstream(n for n in weighted if n.operation in chosen) if chosen.is_default else []
    takes_all = includes_frozen and chosen.is_default
    adapted = _in_backbones_under_lora(target.model) if chosen.is_default else set()
    taken = {*finishers, *trained, *(node for node in rated if id(node.operation) in adapted)}
    own = [node for node in rated if takes_all or node.operation in chosen or node in taken]
    skipping = skipping_part(target.flow)

    def is_wanted(node: Node) -> bool:
        if chosen.names(node.operation):
            return True
        if skipping and own:
            return False
        if node in skipping:
            return node.operation in chosen and _feeds_dense_in_branch(node)
        # The features of a frozen base are dropped where the trainable head takes them.
        feeds_chosen = any(n.kernels and n.operation in chosen for n in up_to_next_kernels(node))
        return node.operation in chosen or (chosen.is_default and feeds_chosen)

    chains = [
        finishing(node)
        for node in weighted
        if is_hidden(node) and is_wanted(node) and not _is_dropped(node)
    ]
    heads = (
        [] if own else [n for n in weighted if _starts_head(n, skipping) and n.operation in chosen]
    )
    if not (own or heads or chains):
        # The output itself is the last join, so the layers that feed its branches stand for a head.
        chains = [
            finishing(n) for n in weighted if n.operation in chosen and _feeds_output_layer(n)
        ]
    if not (own or heads or chains):
        # A recommender has no hidden layer, and multiplies its embeddings with each other.
        chains = [finishing(n) for n in weighted if n.operation in chosen and _embeds_features(n)]
    return _Places(
        own=distinct([node.operation for node in own]),
        before=_called_only_in(nodes, heads),
        after=_chain_ends(nodes, chains),
    )


def _in_backbones_under_lora(model: keras.Model) -> set[int]:
    """The ids of their layers. Such a class saves one rate for all, its frozen stem's included."""
    found: set[int] = set()
    for block in _rebuilt_blocks(model):
        if isinstance(block, keras.Model):
            layers = [layer for layer in block.layers if not isinstance(layer, keras.Model)]
            if any(map(has_lora, layers)):
                found.update(map(id, layers))
    return found


def _is_dropped(node: Node) -> bool:
    """Whether a dropout layer, or the next layer's own input dropout, already follows."""
    return any(
        "rate" in dropout_rates(part)
        if part is later.operation
        else "dropout" in dropout_rates(part)
        for later in up_to_next_kernels(node)
        for part in _rated_parts(later.operation)
    )


def _is_dense(node: Node) -> bool:
    return bool(node.kernels) and isinstance(nesting(node.operation)[-1], _DENSE)


def _feeds_dense_in_branch(node: Node) -> bool:
    following = up_to_next_kernels(node)
    if not _is_dense(node) or any(
        len(n.sources) > 1 or len(n.consumers) > 1 for n in following[:-1]
    ):
        return False
    if len(node.consumers) > 1 or not _is_dense(following[-1]):
        return False
    return not any(
        getattr(n.operation, "activation", None) in _GATES for n in finishing(following[-1])
    )


def _feeds_output_layer(node: Node) -> bool:
    return is_hidden(node) and any(n.kernels and not is_hidden(n) for n in up_to_next_kernels(node))


def _embeds_features(node: Node) -> bool:
    """Whether this is an embedding that is neither a bias nor an output."""
    layer = nesting(node.operation)[-1]
    is_wide = isinstance(layer, keras.layers.Embedding) and layer.output_dim > 1
    return is_wide and not finishing(node)[-1].is_output


def _starts_head(node: Node, skipping: set[Node]) -> bool:
    """Whether this is the first dense or output layer after the last skip connection."""
    if node in skipping or not (_is_dense(node) or not is_hidden(node)):
        return False
    return any(earlier in skipping for earlier in back_to_last_kernels(node))


def _called_only_in(nodes: list[Node], wanted: list[Node]) -> list[keras.Layer]:
    """The layers of the wanted nodes that are not also called elsewhere."""
    elsewhere = {id(node.operation) for node in set(nodes) - set(wanted)}
    return distinct([node.operation for node in wanted if id(node.operation) not in elsewhere])


def _chain_ends(nodes: list[Node], chains: list[list[Node]]) -> list[keras.Layer]:
    """The last layer or block of each chain that is not also called outside the chains."""
    calls: dict[int, set[Node]] = collections.defaultdict(set)
    for node in nodes:
        for layer in (node.operation, *node.ends):
            calls[id(layer)].add(node)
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
    order = {id(layer): i for i, node in enumerate(nodes) for layer in (node.operation, *node.ends)}
    return sorted(distinct(found), key=lambda layer: order[id(layer)])
