"""Proximal steps for any Keras optimizer."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import keras
from keras import ops

from kerasreg._core import checks
from kerasreg._core.anatomy import is_kernel
from kerasreg._core.keras_internals import FusedUpdate, variable_index
from kerasreg._core.optimizer_extension import Extension, base_class
from kerasreg._core.optimizer_parts import scaled_like
from kerasreg._core.penalties import TrainingPenalty, own_regularizer
from kerasreg._core.replicas import replica_count
from kerasreg._core.tensors import Tensor
from kerasreg.regularizers import ElasticNet, GroupLasso

__all__ = ["Proximal"]

# This is the normal-map method. A weight at zero has a hidden place inside a dead zone around zero,
# which estimates the penalty's subgradient, and minibatch noise averages out there.
# A narrower dead zone loses zeros to minibatch noise; a wider one is slow to cross.
_RADIUS_IN_STEPS = 10.0
_MIN_RADIUS = 1e-12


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

    def slope(self, subgradient: Tensor, w: Tensor) -> Tensor:
        """What the penalty's gradient lacks where weights are zero."""
        if self.autodiff_slope_at_zero:
            subgradient -= self.autodiff_slope_at_zero * ops.cast(ops.equal(w, 0), w.dtype)
        return subgradient * self.strength

    def offset(self, subgradient: Tensor, w: Tensor, radius: Tensor) -> Tensor:
        """The way from the weights to their hidden place. `shrink` goes back."""
        return radius * (subgradient + self.direction(w))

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


@dataclasses.dataclass(frozen=True)
class _SparseGroups:
    """A lasso and a group lasso on one weight. It shrinks by the first and then by the second.

    Their subgradients are stored as one sum. The group's is zero unless the lasso's is 1 or -1, and
    then has that sign, so clipping parts them again.
    """

    lasso: _Kink
    groups: _Kink

    def norms(self, w: Tensor) -> Tensor:
        return self.lasso.norms(w)

    def slope(self, subgradient: Tensor, w: Tensor) -> Tensor:
        single = ops.clip(subgradient, -1, 1)
        return self.lasso.slope(single, w) + self.groups.slope(subgradient - single, w)

    def offset(self, subgradient: Tensor, w: Tensor, radius: Tensor) -> Tensor:
        single = ops.clip(subgradient, -1, 1)
        grouped = self.groups.offset(subgradient - single, w, self._group_radius(w, radius))
        return self.lasso.offset(single, w, radius) + grouped

    def shrink(self, z: Tensor, radius: Tensor) -> tuple[Tensor, Tensor]:
        thinned, single = self.lasso.shrink(z, radius)
        weights, grouped = self.groups.shrink(thinned, self._group_radius(z, radius))
        return weights, single + ops.sign(thinned) - ops.sign(weights) + grouped

    def _group_radius(self, w: Tensor, radius: Tensor) -> Tensor:
        """The norm of a group in which each weight is `radius`."""
        return radius * self.groups.norms(ops.ones_like(w))


def _kink_of(regularizer: Any) -> _Kink | _SparseGroups | None:
    if isinstance(regularizer, TrainingPenalty):
        # Two open recipes can have a penalty on one weight. The training model's counts.
        inner = regularizer.own
        is_inner = isinstance(inner, TrainingPenalty) and inner.is_training()
        is_inner = is_inner and not regularizer.is_training()
        return _kink_of(inner if is_inner else regularizer.in_training)
    kink = _own_kink(regularizer)
    # A feature penalty holds the regularizer that it was added to.
    other = _own_kink(getattr(regularizer, "other", None))
    if kink is None or other is None:
        return kink
    if other.group_norms is None:
        return _SparseGroups(other, kink)
    if regularizer.other.axis not in ((1,), (-1,)):
        raise ValueError(
            "Proximal cannot combine `feature_penalty` with a GroupLasso over another axis of the "
            "same kernel, as their groups overlap. Leave one of them out."
        )
    return dataclasses.replace(kink, strength=kink.strength + other.strength)


def _own_kink(regularizer: Any) -> _Kink | None:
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


@keras.saving.register_keras_serializable("kerasreg")
class Proximal(FusedUpdate, Extension):
    """Wraps an optimizer so that L1 and group penalties reach exact zeros.

    It acts on weights regularised with `L1`, `ElasticNet`, `GroupLasso`, `keras.regularizers.L1`
    or `L1L2`. A weight that reaches zero stays there until the data has pulled on it harder than
    the penalty for many steps, so one noisy batch does not revive it. Training still converges to
    a minimum of the penalised loss. The result is an instance of the wrapped optimizer's class,
    with fresh state, so schedules and callbacks work as before.

    In a custom training loop, the gradients must include the penalties (`model.losses`).

    ```python
    model.compile(kerasreg.optimizers.Proximal("adam"), "sparse_categorical_crossentropy")
    with kerasreg.recipe(model, l1=1e-3):
        model.fit(x, y, epochs=20)
    ```

    Args:
        optimizer: A Keras optimizer or its name.
    """

    def __new__(cls, optimizer: Any) -> Any:
        optimizer = _as_optimizer(optimizer)
        if isinstance(optimizer, keras.optimizers.LossScaleOptimizer):
            return scaled_like(optimizer, cls(optimizer.inner_optimizer))
        return cls.blank(base_class(optimizer))

    def __init__(self, optimizer: Any) -> None:
        super().__init__(_as_optimizer(optimizer))

    def build(self, variables: Sequence[keras.Variable]) -> None:
        if self.built:
            return
        super().build(variables)
        regularizers = [getattr(v, "regularizer", None) for v in variables]
        has_state = [_kink_of(regularizer) is not None for regularizer in regularizers]
        if not any(_kink_of(own_regularizer(regularizer)) for regularizer in regularizers):
            # The penalty is a recipe's, which may come later and is not in a saved file.
            has_state = list(map(is_kernel, variables))
        # Where a weight is zero, the subgradient in units of the strength. Elsewhere zero.
        self._subgradients = [
            self.add_variable_from_reference(variable, "subgradient") if needed else None
            for variable, needed in zip(variables, has_state)
        ]
        self._radii = [
            self.add_variable((), dtype=variable.dtype, name=f"radius_{index}") if needed else None
            for index, (variable, needed) in enumerate(zip(variables, has_state))
        ]

    def _kink(self, index: int) -> _Kink | _SparseGroups | None:
        """The corner in a variable's penalty. It is not cached, because a recipe changes it."""
        variable = self.known_variables()[index]
        kink = _kink_of(getattr(variable, "regularizer", None))
        if kink is not None and self._subgradients[index] is None:
            raise ValueError(
                f"Proximal was built before '{variable.path}' had its penalty. Compile the model "
                "with a new one."
            )
        return kink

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
        if not any(map(self._kink, range(len(self._subgradients)))):
            raise ValueError(
                "Proximal has nothing to act on: no trainable weight has an L1, ElasticNet, L1L2 "
                "or GroupLasso regularizer. Pass one to a layer when you create it, or use "
                "`kerasreg.recipe(model, l1=...)`."
            )
        variables = self.known_variables() if trainable_variables is None else trainable_variables
        grads = [self._with_subgradient(g, v) for g, v in zip(grads, variables, strict=True)]
        super().apply(grads, trainable_variables)

    def _with_subgradient(self, gradient: Tensor, variable: keras.Variable) -> Tensor:
        index = variable_index(self, variable)
        kink = self._kink(index)
        if kink is None or gradient is None:
            return gradient
        slope = kink.slope(ops.convert_to_tensor(self._subgradients[index]), variable)
        # Keras scales the penalty's share of a gradient in the same way.
        scale = (self.loss_scale_factor or 1.0) / replica_count()
        return ops.add(ops.convert_to_tensor(gradient), slope * scale)

    def around_update(self, variables: list[Any], update: Callable[[], None]) -> None:
        kinks = [(variable, self._kink(variable_index(self, variable))) for variable in variables]
        penalized = [(v, kink, ops.copy(_value(v))) for v, kink in kinks if kink is not None]
        update()
        for variable, kink, before in penalized:
            self._shrink(variable, kink, before)

    def _shrink(self, variable: Any, kink: _Kink | _SparseGroups, before: Tensor) -> None:
        index, stepped = variable_index(self, variable), _value(variable)
        # The dead zone follows the largest step so far, which suits any optimizer and data scale.
        step = ops.mean(kink.norms(stepped - before))
        radius = ops.maximum(self._radii[index], _RADIUS_IN_STEPS * step + _MIN_RADIUS)
        z = stepped + kink.offset(ops.convert_to_tensor(self._subgradients[index]), before, radius)
        weights, subgradient = kink.shrink(z, radius)
        self.assign(variable, weights)
        self.assign(self._subgradients[index], subgradient)
        self.assign(self._radii[index], radius)
        if self.use_ema:
            average = self._averages[index]
            self.assign(average, ops.multiply(average, ops.abs(ops.sign(weights))))


def _value(variable: Any) -> Tensor:
    """The variable as a constant, so that PyTorch records nothing for a backward pass."""
    return ops.stop_gradient(ops.convert_to_tensor(variable))


def _as_optimizer(optimizer: Any) -> keras.optimizers.Optimizer:
    try:
        resolved = keras.optimizers.get(optimizer)
    except ValueError, TypeError:
        resolved = None
    if resolved is None or isinstance(resolved, Proximal):
        raise checks.invalid("optimizer", "a plain Keras optimizer or its name", optimizer)
    if hasattr(resolved, "optimizers"):
        raise checks.invalid("optimizer", "one optimizer: wrap each part on its own", optimizer)
    return resolved
