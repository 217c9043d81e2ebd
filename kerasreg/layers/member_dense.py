"""A `Dense` layer for each member of an ensemble, at little more than the memory of one."""

from typing import Any

import keras
import numpy as np
from keras import ops

from kerasreg._core import checks
from kerasreg._core.penalties import MeanOverMembers
from kerasreg._core.tensors import Shape, Tensor, densify
from kerasreg.layers.member_rows import as_rows, by_member


@keras.saving.register_keras_serializable("kerasreg")
class MemberDense(keras.Layer):
    """Member `k` computes `((x * r[k]) @ kernel) * s[k] + bias[k]` (Wen et al. 2020).

    The rows are laid out by `MemberRows`. The scales `r` and `s` and the biases are stored flat,
    so that nothing takes them for kernels.

    Args:
        units: The width of each member's output.
        members: The number of members.
        shared: If False, each member has a kernel of its own and no scales.
        keeps_mask: False in the place of a layer that drops masks, as `TimeDistributed` can.
        activation: As in `Dense`, like the remaining arguments.
    """

    def __init__(
        self,
        units: int,
        members: int,
        shared: bool = True,
        keeps_mask: bool = True,
        activation: Any = None,
        use_bias: bool = True,
        kernel_regularizer: Any = None,
        bias_regularizer: Any = None,
        kernel_constraint: Any = None,
        bias_constraint: Any = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        self.units = checks.integer("units", units)
        self.members = checks.integer("members", members)
        self.shared = checks.flag("shared", shared)
        self.activation = keras.activations.get(activation)
        self.use_bias = checks.flag("use_bias", use_bias)
        self.kernel_regularizer = keras.regularizers.get(kernel_regularizer)
        self.bias_regularizer = keras.regularizers.get(bias_regularizer)
        self.kernel_constraint = keras.constraints.get(kernel_constraint)
        self.bias_constraint = keras.constraints.get(bias_constraint)
        self.supports_masking = checks.flag("keeps_mask", keeps_mask)

    def build(self, input_shape: Shape) -> None:
        width: Any = input_shape[-1]
        self.input_spec = keras.InputSpec(min_ndim=2, axes={-1: width})
        all_units = self.members * self.units
        penalty = self.kernel_regularizer
        self.kernel = self.add_weight(
            name="kernel",
            shape=(width, self.units if self.shared else all_units),
            initializer="zeros",
            regularizer=penalty if self.shared else self.averaged(penalty),
            constraint=self.kernel_constraint,
        )
        if self.shared:
            self.input_scale = self.add_weight((self.members * width,), "ones", name="input_scale")
            self.output_scale = self.add_weight((all_units,), "ones", name="output_scale")
        if self.use_bias:
            self.bias = self.add_weight(
                name="bias",
                shape=(all_units,),
                initializer="zeros",
                regularizer=self.averaged(self.bias_regularizer),
                constraint=self.bias_constraint,
            )
        if isinstance(self.activation, keras.Layer) and not self.activation.built:
            self.activation.build((*input_shape[:-1], self.units))

    def averaged(self, regularizer: Any) -> Any:
        return None if regularizer is None else MeanOverMembers(regularizer, self.members)

    def call(self, inputs: Tensor) -> Tensor:
        x = by_member(densify(inputs, self.compute_dtype), self.members)

        def spread(flat: Tensor) -> Tensor:
            return ops.reshape(flat, (self.members, *[1] * (len(x.shape) - 3), -1))

        if self.shared:
            # As rows, the product is one large matrix multiplication.
            rows = ops.matmul(as_rows(x * spread(self.input_scale)), self.kernel)
            outputs = by_member(rows, self.members) * spread(self.output_scale)
        else:
            kernels = ops.reshape(self.kernel, (-1, self.members, self.units))
            between = "tuvwxyz"[: len(x.shape) - 3]
            outputs = ops.einsum(f"bk{between}i,iko->bk{between}o", x, kernels)
        if self.use_bias:
            outputs = outputs + spread(self.bias)
        return self.activation(as_rows(outputs))

    def start_from(self, dense: keras.layers.Dense, signs: np.ndarray) -> None:
        """Makes member `k` the `dense` layer with its inputs multiplied by `signs[k]`."""
        kernel = ops.convert_to_numpy(dense.kernel)
        if self.shared:
            self.kernel.assign(kernel)
            self.input_scale.assign(signs.reshape(-1))
        else:
            self.kernel.assign(np.concatenate([row[:, None] * kernel for row in signs], axis=1))
        if self.use_bias:
            self.bias.assign(np.tile(dense.bias.numpy(), self.members))

    def weights_of(self, member: int) -> list[np.ndarray]:
        """The weights of a `Dense` layer that computes what this member does."""

        def own(weight: keras.Variable) -> np.ndarray:
            return np.split(weight.numpy(), self.members, axis=-1)[member]

        if self.shared:
            kernel = own(self.input_scale)[:, None] * self.kernel.numpy() * own(self.output_scale)
        else:
            kernel = own(self.kernel)
        return [kernel, own(self.bias)] if self.use_bias else [kernel]

    def compute_output_shape(self, input_shape: Shape) -> Shape:
        return (*input_shape[:-1], self.units)

    def get_config(self) -> dict[str, Any]:
        return {
            **super().get_config(),
            "units": self.units,
            "members": self.members,
            "shared": self.shared,
            "keeps_mask": self.supports_masking,
            "activation": keras.activations.serialize(self.activation),
            "use_bias": self.use_bias,
            "kernel_regularizer": keras.regularizers.serialize(self.kernel_regularizer),
            "bias_regularizer": keras.regularizers.serialize(self.bias_regularizer),
            "kernel_constraint": keras.constraints.serialize(self.kernel_constraint),
            "bias_constraint": keras.constraints.serialize(self.bias_constraint),
        }
