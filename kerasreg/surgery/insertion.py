"""Walks a model for `regularize`, editing layers and inserting new ones."""

import collections
import dataclasses
import random
import re
from typing import Any

import keras

from kerasreg._core.anatomy import NORMALIZATIONS, has_graph, kernels
from kerasreg._core.graph import Node, trace
from kerasreg.layers._parts.random_layer import derive_seeds
from kerasreg.regularizers import ElasticNet
from kerasreg.surgery.copying import copy_layer
from kerasreg.surgery.layer_edits import LayerEdit
from kerasreg.surgery.placement import Placement, kernels_of
from kerasreg.surgery.rewriting import Replacement, class_to_keep, rewrite

NORMALIZATION_CLASSES = {
    "batch": keras.layers.BatchNormalization,
    "layer": keras.layers.LayerNormalization,
}


class NothingToRegularize(ValueError):
    """A technique has no place in this model."""


def _was_added(operation: Any, kind: str) -> bool:
    """Added layers are known by name, which survives saving."""
    return bool(re.search(rf"_added_{kind}_\d+$", operation.name))


@dataclasses.dataclass
class Rewriter:
    penalty: ElasticNet | None
    dropout: float | None
    dropconnect: float | None
    inference: str | None
    normalization: str | bool | None
    augmentation: list[keras.Layer] | None
    chosen: set[int] | None
    seeds: random.Random

    def __post_init__(self) -> None:
        self._copies: dict[int, Any] = {}
        self._applied: collections.Counter[str] = collections.Counter()

    def check_applied(self) -> None:
        wanted = {
            "penalty": self.penalty and self.penalty.strength,
            "dropout": self.dropout,
            "dropconnect": self.dropconnect,
            "normalization": self.normalization,
            "augmentation": self.augmentation,
        }
        for kind, value in wanted.items():
            if value and not self._applied[kind]:
                raise NothingToRegularize(
                    f"`regularize` found no place for {kind}. Frozen layers are spared unless "
                    "`where` names them, dropout and normalization go only after hidden layers, "
                    "and augmentation needs a single input or an image."
                )

    def copy_model(self, model: keras.Model, feeds_kernel: bool, is_outermost: bool) -> keras.Model:
        graph = trace(model)
        placement = Placement(graph, feeds_kernel)
        steps = {node: Replacement(None) for node in graph.nodes}
        outputs = {id(n.operation) for n in graph.nodes if not placement.is_hidden(n)}
        for node in graph.nodes:
            if not self._is_removed(node.operation):
                steps[node].operation = self._copy(
                    node.operation, id(node.operation) not in outputs
                )
        for node in graph.nodes:
            if kernels_of(node) and placement.is_hidden(node):
                self._place_normalization(placement.block(node), steps)
                if self._takes_dropout(node, placement):
                    self._place_dropout(placement.block(node), steps)
        single = len(keras.tree.flatten(graph.inputs)) == 1

        def in_front(x: keras.KerasTensor) -> list[keras.Layer]:
            wanted = is_outermost and (single or len(x.shape) == 4)
            return [self._augmenter(layer) for layer in self.augmentation or [] if wanted]

        return rewrite(model, graph, steps.__getitem__, in_front, class_to_keep(model))

    def _is_chosen(self, layer: Any) -> bool:
        if has_graph(layer) or not kernels(layer):
            return False
        if self.chosen is None:
            return bool(layer.trainable_weights)
        return id(layer) in self.chosen

    def _is_removed(self, operation: Any) -> bool:
        return self.augmentation is not None and _was_added(operation, "augmentation")

    def _copy(self, operation: Any, is_hidden: bool) -> Any:
        """Each layer is copied once, so shared layers stay shared."""
        if not isinstance(operation, keras.Layer):
            return operation
        if id(operation) not in self._copies:
            self._copies[id(operation)] = self._edited(operation, is_hidden)
        return self._copies[id(operation)]

    def _edited(self, layer: keras.Layer, is_hidden: bool) -> keras.Layer:
        if has_graph(layer):
            return self.copy_model(layer, feeds_kernel=is_hidden, is_outermost=False)
        if isinstance(layer, keras.layers.Dropout) and self.dropout == 0 and self.chosen is None:
            return self._rerated(layer)
        if not self._is_chosen(layer):
            return copy_layer(layer)
        takes_noise = is_hidden or self.chosen is not None or self.dropconnect == 0
        rate = self.dropconnect if takes_noise else None
        self._applied.update(penalty=1, dropconnect=rate is not None)
        return LayerEdit(self.penalty, rate, self.inference, self._seed()).apply(layer)

    def _takes_dropout(self, node: Node, placement: Placement) -> bool:
        if self.dropout is None:
            return False
        # The features of a frozen base are dropped where the trainable head takes them.
        is_frozen = self.chosen is None and not node.operation.trainable_weights
        return placement.feeds_trainable(node) if is_frozen else self._is_chosen(node.operation)

    def _place_dropout(self, block: list[Node], steps: dict[Node, Replacement]) -> None:
        present = [node for node in block if isinstance(node.operation, keras.layers.Dropout)]
        for node in present:
            is_gone = self.dropout == 0 and _was_added(node.operation, "dropout")
            steps[node].operation = None if is_gone else self._rerated(node.operation)
        if self.dropout and not present:
            options = self._options(block[0].operation, "dropout")
            dropout = keras.layers.Dropout(self.dropout, seed=self._seed(), **options)
            steps[block[-1]].after = [*steps[block[-1]].after, dropout]
        self._applied["dropout"] += 1

    def _place_normalization(self, block: list[Node], steps: dict[Node, Replacement]) -> None:
        layer = block[0].operation
        if self.normalization is None or not self._is_chosen(layer):
            return
        self._applied["normalization"] += 1
        cls = NORMALIZATION_CLASSES.get(str(self.normalization))
        for node in block[1:]:
            if _was_added(node.operation, "normalization") and type(node.operation) is not cls:
                steps[node].operation = None
            elif isinstance(node.operation, NORMALIZATIONS):
                return
        if cls is not None:
            axis = 1 if getattr(layer, "data_format", None) == "channels_first" else -1
            steps[block[0]].after = [cls(axis=axis, **self._options(layer, "normalization"))]

    def _rerated(self, dropout: keras.Layer) -> keras.Layer:
        config = {**dropout.get_config(), "rate": self.dropout, "seed": self._seed()}
        return type(dropout).from_config(config)

    def _augmenter(self, layer: keras.Layer) -> keras.Layer:
        self._applied["augmentation"] += 1
        config = layer.get_config()
        config["name"] = f"{layer.name}_added_augmentation_{self._applied['augmentation']}"
        if "seed" in config:
            config["seed"] = self._seed()
        return type(layer).from_config(config)

    def _options(self, follows: keras.Layer, kind: str) -> dict[str, Any]:
        name = f"{follows.name}_added_{kind}_{self._applied[kind]}"
        return {"name": name, "dtype": follows.dtype_policy}

    def _seed(self) -> int:
        return derive_seeds(self.seeds.getrandbits(32), 1)[0]
