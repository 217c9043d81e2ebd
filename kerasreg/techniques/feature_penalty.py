"""A group lasso on each input column's weights, which fades out columns that do not help."""

import dataclasses
from typing import Any, ClassVar

import keras

from kerasreg._core import checks
from kerasreg._core.anatomy import distinct, has_plain_kernel, is_users, walk
from kerasreg._core.graph import Node
from kerasreg._core.tensors import Tensor
from kerasreg.layers import WeightPenalty
from kerasreg.layers._parts.wrapper import nesting
from kerasreg.layers.member_dense import MemberDense
from kerasreg.regularizers import GroupLasso
from kerasreg.techniques.edits import CannotCopy, Edits
from kerasreg.techniques.hooks import Hooks
from kerasreg.techniques.placement import back_to_last_kernels
from kerasreg.techniques.profile import Profile
from kerasreg.techniques.target import Target, no_place
from kerasreg.techniques.technique import Changes, Technique

# `tune` draws from one range, so that its sampler can weigh it together with the rest. The range's
# low end stands for no penalty.
_LOWEST, _OFF_BELOW, _HIGHEST = 2e-5, 5e-5, 5e-2


@keras.saving.register_keras_serializable("kerasreg")
class ColumnLasso(GroupLasso):
    """The group lasso on a kernel's rows, added to the `other` penalty that the kernel has."""

    def __init__(self, strength: float, other: Any = None) -> None:
        super().__init__(strength, axis=1)
        self.other = keras.regularizers.get(other)

    def __call__(self, x: Tensor) -> Tensor:
        own = super().__call__(x)
        return own if self.other is None else own + keras.ops.cast(self.other(x), own.dtype)

    def get_config(self) -> dict[str, Any]:
        return {"strength": self.strength, "other": keras.regularizers.serialize(self.other)}


def keeping_feature_penalty(old: Any, new: Any) -> Any:
    """The regularizer for a kernel whose other penalty changes to `new`."""
    return ColumnLasso(old.strength, new) if isinstance(old, ColumnLasso) else new


def fitted(penalty: Any, old: Any, weight: keras.Variable, layer: keras.Layer) -> Any:
    """What replaces a kernel's `old` regularizer: it keeps a feature penalty, and suits members."""
    for part in walk(layer):
        if isinstance(part, MemberDense) and part.kernel is weight and not part.shared:
            return part.averaged(penalty)
    return keeping_feature_penalty(old, penalty)


@dataclasses.dataclass
class FeaturePenalty(Technique):
    feature_penalty: float

    unused: ClassVar = {"feature_penalty": _LOWEST}

    def __post_init__(self) -> None:
        self.feature_penalty = checks.non_negative("feature_penalty", self.feature_penalty)

    def _layers(self, target: Target) -> list[keras.Layer]:
        first = (node.operation for node in target.flow.nodes if _reads_columns(node))
        layers = distinct(layer for layer in first if layer in target.chosen)
        if self.feature_penalty and not layers:
            raise no_place(
                "feature_penalty",
                "it goes on trainable `Dense` layers that take the input columns, with only "
                "preprocessing and embeddings in front.",
            )
        return layers

    def _added_to(self, regularizer: Any) -> Any:
        other = regularizer.other if isinstance(regularizer, ColumnLasso) else regularizer
        return ColumnLasso(self.feature_penalty, other) if self.feature_penalty else other

    def train(self, target: Target, hooks: Hooks) -> Changes:
        layers = self._layers(target)
        for layer in layers:
            kernel = nesting(layer)[-1].kernel
            hooks.penalize(kernel, self._added_to(hooks.penalty_of(kernel)))
        return [(f"feature penalty {self.feature_penalty:g} on", [x.name for x in layers])]

    def edit(self, target: Target, edits: Edits) -> None:
        for layer in self._layers(target):
            dense = nesting(layer)[-1]
            penalty = self._added_to(dense.kernel.regularizer)
            if penalty is dense.kernel.regularizer:
                continue
            if not edits.can_edit(layer):
                raise CannotCopy(f"A change of penalty on '{layer.name}' would be lost on saving.")
            dense.kernel_regularizer = dense.kernel.regularizer = penalty
            # On loading, a `WeightPenalty` has the last word, and a user's class may drop ours.
            wrappers = edits.stack(layer).wrappers
            if wrappers.pop(WeightPenalty, None) or is_users(dense):
                wrappers.update({WeightPenalty: {"regularizer": penalty}} if penalty else {})

    @staticmethod
    def suggest(trial: Any, profile: Profile) -> dict[str, Any]:
        strength = trial.suggest_float("feature_penalty", _LOWEST, _HIGHEST, log=True)
        return {"feature_penalty": strength} if strength >= _OFF_BELOW else {}


def _reads_columns(node: Node) -> bool:
    if not node.kernels:
        return False
    dense = nesting(node.operation)[-1]
    if isinstance(dense, MemberDense):
        is_plain = dense.shared
    else:
        is_plain = isinstance(dense, keras.layers.Dense) and has_plain_kernel(dense)
    if not (is_plain and all(kernel.trainable for kernel in node.kernels)):
        return False
    earlier = (kernel for source in back_to_last_kernels(node) for kernel in source.kernels)
    return all(kernel.name == "embeddings" for kernel in earlier)
