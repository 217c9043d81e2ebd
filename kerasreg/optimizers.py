"""Proximal steps for any Keras optimizer."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import keras
from keras import ops

from kerasreg._core import checks
from kerasreg._core.anatomy import is_stock
from kerasreg._core.replicas import replica_count
from kerasreg._core.tensors import Tensor
from kerasreg.regularizers import ElasticNet, GroupLasso

__all__ = ["Proximal"]

# A narrower dead zone loses zeros to minibatch noise; a wider one is slow to cross.
_RADIUS_IN_STEPS = 10.0
_MIN_RADIUS = 1e-12
_register = keras.saving.register_keras_serializable("kerasreg", "Proximal")


@dataclasses.dataclass(frozen=True)
class _Kink:
    """The part of a penalty that has a corner at zero: `strength * sum(norms(w))`."""

    strength: float
    group_norms: Callable[[Tensor], Tensor] | None = None
    autodiff_slope_at_zero: float = 0.0

    def norms(self, w: Tensor) -> Tensor:
        return ops.abs(w) if self.group_norms is None else self.group_norms(w)

    def direction(self, w: Tensor) -> Tensor:
        if self.group_norms is None:
            return ops.sign(w)
        return w * ops.divide_no_nan(1.0, self.norms(w))

    def shrink(self, z: Tensor, radius: Tensor) -> tuple[Tensor, Tensor]:
        """The weights, exactly zero in the dead zone, and the subgradient where they are zero."""
        if self.group_norms is None:
            offset = ops.clip(z, -radius, radius)
            weights = z - offset
            return weights, offset * (1 / radius) - ops.sign(weights)
        norms = self.norms(z)
        is_dead = ops.cast(norms <= radius, keras.backend.standardize_dtype(z.dtype))
        kept = (1 - is_dead) * (1 - radius / ops.maximum(norms, radius))
        return z * kept, z * (is_dead / radius)


def _kink_of(regularizer: Any) -> _Kink | None:
    if isinstance(regularizer, ElasticNet):
        kink = _Kink(regularizer.strength * regularizer.l1_ratio)
    elif isinstance(regularizer, GroupLasso):
        kink = _Kink(regularizer.strength, regularizer.norms)
    elif isinstance(regularizer, keras.regularizers.L1 | keras.regularizers.L1L2):
        slope = 1.0 if keras.backend.backend() == "jax" else 0.0
        kink = _Kink(regularizer.get_config()["l1"], autodiff_slope_at_zero=slope)
    else:
        return None
    return kink if kink.strength > 0 else None


@_register
class Proximal(keras.optimizers.Optimizer):
    """Wraps an optimizer so that L1 and group penalties reach exact zeros.

    It acts on weights regularised with `L1`, `ElasticNet`, `GroupLasso`, `keras.regularizers.L1`
    or `L1L2`. A weight at zero keeps a running estimate of the penalty's subgradient, and leaves
    zero only when the data's pull has outweighed the penalty over many steps (the normal-map
    method). Its fixed points are the penalised loss's minima. The result is an instance of the
    wrapped optimizer's class, with fresh state, so schedules and callbacks work as before.

    In a custom training loop, the gradients must include the penalties (`model.losses`).

    Args:
        optimizer: A Keras optimizer or its name.
    """

    def __new__(cls, optimizer: Any) -> Any:
        optimizer = _as_optimizer(optimizer)
        if isinstance(optimizer, keras.optimizers.LossScaleOptimizer):
            config = {**optimizer.get_config(), "inner_optimizer": cls(optimizer.inner_optimizer)}
            return keras.optimizers.LossScaleOptimizer(**config)
        return object.__new__(_proximal_subclass(_public_class(optimizer)))

    def __init__(self, optimizer: Any) -> None:
        optimizer = _as_optimizer(optimizer)
        config = optimizer.get_config()
        if isinstance(config["learning_rate"], dict):
            config["learning_rate"] = _learning_rate_schedule(optimizer)
        super().__init__(**config)
        copy_decay_exclusions(optimizer, self)

    def build(self, variables: Sequence[keras.Variable]) -> None:
        if self.built:
            return
        super().build(variables)
        self._kinks = [_kink_of(getattr(v, "regularizer", None)) for v in variables]
        # Where a weight is zero, the subgradient in units of the strength. Elsewhere zero.
        self._subgradients = [
            kink and self.add_variable_from_reference(variable, "subgradient")
            for variable, kink in zip(variables, self._kinks)
        ]
        self._radii = [
            kink and self.add_variable((), dtype=variable.dtype, name=f"radius_{index}")
            for index, (variable, kink) in enumerate(zip(variables, self._kinks))
        ]
        # Behind a function, because Keras would track them as the optimizer's own.
        known = list(variables)
        self._list_variables = lambda: known

    def add_optimizer_variables(self, variables: Any, name: Any, *args: Any, **kwargs: Any) -> Any:
        created = super().add_optimizer_variables(variables, name, *args, **kwargs)
        if name == "average":
            self._averages = created
        return created

    def apply(
        self, grads: Sequence[Tensor], trainable_variables: Sequence[keras.Variable] | None = None
    ) -> None:
        if trainable_variables is not None:
            self.build(list(trainable_variables))
        if not any(self._kinks):
            raise ValueError(
                "Proximal has nothing to act on: no trainable weight has an L1, ElasticNet, L1L2 "
                "or GroupLasso regularizer. Pass one to a layer when you create it, or use "
                "`kerasreg.regularize(model, l1=...)`."
            )
        variables = self._list_variables() if trainable_variables is None else trainable_variables
        grads = [self._with_subgradient(g, v) for g, v in zip(grads, variables, strict=True)]
        super().apply(grads, trainable_variables)

    def _with_subgradient(self, gradient: Tensor, variable: keras.Variable) -> Tensor:
        index = self._get_variable_index(variable)
        kink = self._kinks[index]
        if kink is None or gradient is None:
            return gradient
        slope = ops.convert_to_tensor(self._subgradients[index])
        if kink.autodiff_slope_at_zero:
            slope -= kink.autodiff_slope_at_zero * ops.cast(ops.equal(variable, 0), variable.dtype)
        # Keras scales the penalty's share of a gradient in the same way.
        scale = (self.loss_scale_factor or 1.0) / replica_count()
        return ops.add(ops.convert_to_tensor(gradient), slope * (kink.strength * scale))

    def update_step(self, gradient: Tensor, variable: Any, learning_rate: Tensor) -> None:
        index = self._get_variable_index(variable)
        kink = self._kinks[index]
        if kink is None:
            super().update_step(gradient, variable, learning_rate)
            return
        before = ops.copy(variable)
        super().update_step(gradient, variable, learning_rate)
        stepped = ops.convert_to_tensor(variable)

        # The dead zone follows the largest step so far, which suits any optimizer and data scale.
        step = ops.mean(kink.norms(stepped - before))
        radius = ops.maximum(self._radii[index], _RADIUS_IN_STEPS * step + _MIN_RADIUS)
        z = stepped + radius * ops.add(self._subgradients[index], kink.direction(before))
        weights, subgradient = kink.shrink(z, radius)
        self.assign(variable, weights)
        self.assign(self._subgradients[index], subgradient)
        self.assign(self._radii[index], radius)
        if self.use_ema:
            average = self._averages[index]
            self.assign(average, ops.multiply(average, ops.abs(ops.sign(weights))))

    def __reduce__(self) -> tuple[Any, ...]:
        # Pickle can find `Proximal` by name, but not the subclass made for this optimizer.
        load, arguments = super().__reduce__()
        return getattr(Proximal, load.__name__), arguments

    def get_config(self) -> dict[str, Any]:
        wrapped = _public_class(self)
        return {
            "optimizer": {
                "module": "keras.optimizers" if is_stock(wrapped) else wrapped.__module__,
                "class_name": wrapped.__name__,
                "config": super().get_config(),
                "registered_name": keras.saving.get_registered_name(wrapped),
            }
        }

    @classmethod
    def from_config(cls, config: dict[str, Any], custom_objects: Any = None) -> "Proximal":
        return Proximal(keras.optimizers.deserialize(config["optimizer"], custom_objects))


def copy_decay_exclusions(source: Any, target: Any) -> None:
    """Carries over `exclude_from_weight_decay`, which an optimizer's config omits."""
    for name, value in vars(source).items():
        if "exclude_from_weight_decay" in name:
            setattr(target, name, value)


def _learning_rate_schedule(optimizer: Any) -> Any:
    """The schedule or function itself: a user's own may not survive serialisation."""
    return next(value for name, value in vars(optimizer).items() if name.endswith("learning_rate"))


def _as_optimizer(optimizer: Any) -> keras.optimizers.Optimizer:
    try:
        resolved = keras.optimizers.get(optimizer)
    except (ValueError, TypeError):
        resolved = None
    if resolved is None or isinstance(resolved, Proximal):
        raise checks.invalid("optimizer", "a plain Keras optimizer or its name", optimizer)
    if hasattr(resolved, "optimizers"):
        raise checks.invalid("optimizer", "one optimizer: wrap each part on its own", optimizer)
    return resolved


def _public_class(optimizer: keras.optimizers.Optimizer) -> type:
    """On PyTorch an optimizer's own type is a fused subclass that skips `update_step`."""
    cls = type(optimizer).__bases__[1] if isinstance(optimizer, Proximal) else type(optimizer)
    return getattr(keras.optimizers, cls.__name__) if is_stock(cls) else cls


@functools.cache
def _proximal_subclass(wrapped: type) -> type:
    subclass = _register(type("Proximal", (Proximal, wrapped), {"__module__": __name__}))
    # Every subclass saves under the one name, which must load as `Proximal` itself.
    _register(Proximal)
    return subclass
