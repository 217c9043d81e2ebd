"""Normalisation after the hidden layers. It adds weights, so only a copy takes it."""

import dataclasses
from typing import Any, ClassVar

import keras

from kerasreg._core import checks
from kerasreg._core.anatomy import NORMALIZATIONS
from kerasreg.techniques.edits import Edits, was_added
from kerasreg.techniques.placement import finishing, hidden_layers
from kerasreg.techniques.profile import Profile
from kerasreg.techniques.target import Target, no_place
from kerasreg.techniques.technique import Technique

_CLASSES = {"batch": keras.layers.BatchNormalization, "layer": keras.layers.LayerNormalization}


@dataclasses.dataclass
class Normalization(Technique):
    normalization: str | bool

    unused: ClassVar = {"normalization": "none"}

    def __post_init__(self) -> None:
        checks.choice("normalization", self.normalization, (False, *_CLASSES))

    def edit(self, target: Target, edits: Edits) -> None:
        cls, flow = _CLASSES.get(str(self.normalization)), target.open_flow
        layers = [x for x in hidden_layers(flow) if x in target.chosen and edits.can_edit(x)]
        if cls is not None and not layers:
            raise no_place(
                "normalization",
                "it goes after the hidden layers of a Sequential or Functional model that are "
                "not frozen.",
            )
        for layer in layers:
            following = [
                n.operation
                for node in flow.nodes
                if node.operation is layer
                for n in finishing(node)
            ]
            present = [other for other in following if isinstance(other, NORMALIZATIONS)]
            stale = [n for n in present if was_added(n, "normalization") and type(n) is not cls]
            edits.removed.update(map(id, stale))
            is_needed = cls is not None and len(stale) == len(present)
            if cls is not None and is_needed:
                axis = 1 if getattr(layer, "data_format", None) == "channels_first" else -1
                name = edits.name(layer, "normalization")
                edits.after[id(layer)].insert(
                    0, cls(axis=axis, name=name, dtype=edits.policy(layer))
                )
            edits.changes_predictions |= is_needed or bool(stale)

    @staticmethod
    def suggest(trial: Any, profile: Profile) -> dict[str, Any]:
        if not profile.has_hidden_layer:
            return {}
        choice = trial.suggest_categorical("normalization", ["none", *_CLASSES])
        return {} if choice == "none" else {"normalization": choice}
