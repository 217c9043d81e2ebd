"""DropConnect on the hidden layers."""

import dataclasses
import functools
from typing import Any, ClassVar

import keras

from kerasreg._core import checks
from kerasreg._core.anatomy import (
    children,
    float_kernels,
    has_graph,
    has_plain_kernel,
    is_users,
    walk,
)
from kerasreg._core.scopes import shadowed
from kerasreg._core.tensors import Tensor, densify
from kerasreg.layers import DropConnect, DropConnectDense
from kerasreg.layers._parts.kinds import DROPCONNECTS
from kerasreg.layers._parts.noisy_dense import converted
from kerasreg.layers._parts.random_layer import RandomLayer
from kerasreg.layers._parts.weight_masks import masked_affine, run_masked
from kerasreg.layers.drop_connect import default_weights
from kerasreg.techniques.edits import CannotCopy, Edits
from kerasreg.techniques.hooks import Handler, Hooks
from kerasreg.techniques.placement import hidden_layers
from kerasreg.techniques.profile import Profile
from kerasreg.techniques.target import Target, no_place
from kerasreg.techniques.technique import Changes, Technique


@dataclasses.dataclass
class DropConnectTechnique(Technique):
    dropconnect: float
    dropconnect_inference: str | None = None

    unused: ClassVar = {"dropconnect": 0.0}

    def __post_init__(self) -> None:
        checks.choice(
            "dropconnect_inference", self.dropconnect_inference, (None, "mean", "gaussian")
        )
        if self.dropconnect_inference and not self.dropconnect:
            expected = "a rate, to go with dropconnect_inference"
            raise checks.invalid("dropconnect", expected, self.dropconnect)
        self.dropconnect = checks.rate("dropconnect", self.dropconnect)

    def _layers(self, target: Target) -> list[keras.Layer]:
        layers = target.chosen_layers()
        if self.dropconnect == 0:
            return [layer for layer in layers if _own_dropconnects(layer)]
        # A quantised kernel cannot be masked.
        layers = [
            x for x in layers if set(map(id, default_weights(x))) <= set(map(id, float_kernels(x)))
        ]
        if target.chosen.is_default:
            hidden = set(map(id, hidden_layers(target.open_flow)))
            layers = [layer for layer in layers if id(layer) in hidden]
        if not layers:
            raise no_place(
                "dropconnect",
                "it goes on hidden layers that are not frozen, or on those that `where` names.",
            )
        return layers

    def train(self, target: Target, hooks: Hooks) -> Changes:
        layers = self._layers(target)
        for layer in layers:
            if _own_dropconnects(layer):
                for own in _own_dropconnects(layer):
                    self._check_inference(own)
                    handler = functools.partial(self._run_rerated, own)
                    hooks.on_layer(own, handler, adds_noise=self.dropconnect > 0)
            elif type(layer) is keras.layers.Dense and has_plain_kernel(layer):
                hooks.on_layer(layer, functools.partial(self._run_dense, layer, hooks.noise))
            else:
                handler = functools.partial(self._run, layer, default_weights(layer), hooks.noise)
                hooks.on_layer(layer, handler)
        return [(f"dropconnect {self.dropconnect:g} on", [layer.name for layer in layers])]

    def _check_inference(self, layer: keras.Layer) -> None:
        if layer.rate != self.dropconnect and not getattr(layer, "predicts_as_dense", True):
            raise no_place(
                "dropconnect",
                f"the Gaussian inference of '{layer.name}' assumes its own rate of {layer.rate:g}. "
                f"Change both with `regularize(model, dropconnect={self.dropconnect:g})`.",
            )

    def _run_rerated(self, layer: keras.Layer, call: Handler, /, *args: Any, **kwargs: Any) -> Any:
        with shadowed(layer, rate=self.dropconnect):
            return call(*args, **{**kwargs, "training": True})

    def _run_dense(
        self, layer: keras.Layer, noise: RandomLayer, _: Handler, /, inputs: Tensor, **__: Any
    ) -> Tensor:
        x = densify(inputs, layer.compute_dtype)
        return layer.activation(masked_affine(noise, x, layer, self.dropconnect))

    def _run(
        self,
        layer: keras.Layer,
        weights: list[keras.Variable],
        noise: RandomLayer,
        call: Handler,
        /,
        *args: Any,
        **kwargs: Any,
    ) -> Any:
        run = functools.partial(call, *args, **kwargs)
        return run_masked(noise, layer, weights, self.dropconnect, run, layer.add_loss)

    def edit(self, target: Target, edits: Edits) -> None:
        layers = self._layers(target)
        for layer in layers:
            if not edits.can_edit(layer) and self._other_rates(layer):
                raise CannotCopy(f"A copy cannot change the DropConnect inside '{layer.name}'.")
        layers = [layer for layer in layers if edits.can_edit(layer)]
        if self.dropconnect:
            layers = [layer for layer in layers if not edits.is_held_in_inference(layer)]
            if not layers:
                raise CannotCopy("DropConnect belongs on layers that a copy cannot change.")
        # A layer that a block holds too must stay the object it is, or saving would untie them.
        held = {id(c) for p in walk(target.model) if not has_graph(p) for c in children(p)}
        for layer in layers:
            stack = edits.stack(layer)
            old = stack.wrappers.pop(DropConnect, {})
            is_dense = type(stack.core) in (keras.layers.Dense, DropConnectDense)
            if is_dense and has_plain_kernel(stack.core) and id(layer) not in held:
                stack.core = self._converted(stack.core, target.seed(), edits)
            elif _own_dropconnects(stack.core):
                self._rerate(stack.core, edits)
                continue
            elif self.dropconnect:
                stack.wrappers[DropConnect] = {
                    **old,
                    "rate": self.dropconnect,
                    "seed": target.seed(),
                }
            if self.dropconnect:
                edits.noisy.append(stack.core)

    def _other_rates(self, layer: keras.Layer) -> list[keras.Layer]:
        return [own for own in _own_dropconnects(layer) if own.rate != self.dropconnect]

    def _rerate(self, layer: keras.Layer, edits: Edits) -> None:
        """Sets the rate of the DropConnect inside a layer such as `TimeDistributed`."""
        for own in self._other_rates(layer):
            if any(map(is_users, walk(layer))):
                raise CannotCopy(f"A copy cannot change the DropConnect inside '{layer.name}'.")
            edits.changes_predictions |= getattr(own, "inference", None) == "gaussian"
            own.rate = self.dropconnect

    def _converted(self, dense: keras.Layer, seed: int, edits: Edits) -> keras.Layer:
        if self.dropconnect:
            config = {**dense.get_config(), "rate": self.dropconnect, "seed": seed}
            if self.dropconnect_inference is not None:
                config.update(inference=self.dropconnect_inference, inference_samples=None)
            new = converted(dense, DropConnectDense, **config)
        else:
            new = converted(dense, keras.layers.Dense)
        if not all(getattr(layer, "predicts_as_dense", True) for layer in (dense, new)):
            edits.changes_predictions = True
        return new

    @staticmethod
    def suggest(trial: Any, profile: Profile) -> dict[str, Any]:
        if not profile.has_hidden_layer:
            return {}
        params = {"dropconnect": trial.suggest_float("dropconnect", 0.0, 0.5, step=0.1)}
        if params["dropconnect"]:
            inference = trial.suggest_categorical("dropconnect_inference", ["mean", "gaussian"])
            params["dropconnect_inference"] = inference
        return params


def _own_dropconnects(layer: keras.Layer) -> list[keras.Layer]:
    return [part for part in walk(layer) if isinstance(part, DROPCONNECTS)]
