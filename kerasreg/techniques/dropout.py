"""Dropout: new rates for the model's own, and more where it has none."""

import contextlib
import dataclasses
import functools
import inspect
from typing import Any, ClassVar

import keras

from kerasreg._core import checks
from kerasreg._core.anatomy import takes_training, walk
from kerasreg._core.keras_internals import (
    constructor_arguments,
    seed_generators,
    with_mask_of,
)
from kerasreg._core.scopes import shadowed
from kerasreg._core.tensors import Tensor
from kerasreg.layers._parts.kinds import dropout_rates
from kerasreg.techniques.dropout_places import Places, find_places, rated_parts
from kerasreg.techniques.edits import CannotCopy, Edits, was_added
from kerasreg.techniques.hooks import Handler, Hooks
from kerasreg.techniques.profile import Profile
from kerasreg.techniques.target import Target, no_place
from kerasreg.techniques.technique import Changes, Technique


@dataclasses.dataclass
class Dropout(Technique):
    dropout: float

    unused: ClassVar = {"dropout": 0.0}

    def __post_init__(self) -> None:
        self.dropout = checks.rate("dropout", self.dropout)

    def _places(self, target: Target) -> Places:
        places = find_places(target, includes_frozen=self.dropout == 0)
        if self.dropout == 0:
            return Places(places.own, [], [])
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
            handler = functools.partial(self._run_rerated, layer, rated_parts(layer), generator)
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
        """The rates change only while the layer runs, so that a saved file has the model's own."""
        if takes_training(layer):
            kwargs["training"] = True
        with contextlib.ExitStack() as stack:
            for part in parts:
                values: dict[str, Any] = dict.fromkeys(dropout_rates(part), self.dropout)
                if part is layer and "rate" in values:
                    values["seed_generator"] = generator
                stack.enter_context(shadowed(part, **values))
            return call(*args, **kwargs)

    def edit(self, target: Target, edits: Edits) -> None:
        places = self._places(target)
        for layer in places.own:
            if self.dropout == 0 and was_added(layer, "dropout") and edits.can_edit(layer):
                edits.removed.add(id(layer))
        self._rerate(target, [part for layer in places.own for part in rated_parts(layer)])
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

    def _rerate(self, target: Target, parts: list[keras.Layer]) -> None:
        old = {id(part): set(dropout_rates(part).values()) for part in parts}
        # A block that makes its own layers does so again, from its arguments, when it is loaded.
        for block in walk(target.model):
            rates = {rate for part in walk(block)[1:] for rate in old.get(id(part), ())}
            names = inspect.signature(type(block).__init__).parameters if rates else []
            for name in (name for name in names if name == "rate" or "dropout" in name):
                for held in (vars(block), constructor_arguments(block)):
                    if isinstance(held.get(name), int | float) and held[name] in rates:
                        held[name] = self.dropout
        for part in parts:
            vars(part).update(dict.fromkeys(dropout_rates(part), self.dropout))
            if "rate" in dropout_rates(part):
                part.seed = target.seed()
                kind = type(getattr(part, "seed_generator", None) or keras.random.SeedGenerator(0))
                vars(part)["seed_generator"] = kind(part.seed)
                seed_generators(part)[:] = [part.seed_generator]

    @staticmethod
    def suggest(trial: Any, profile: Profile) -> dict[str, Any]:
        if not profile.has_hidden_layer:
            return {}
        return {"dropout": trial.suggest_float("dropout", 0.0, 0.7, step=0.1)}
