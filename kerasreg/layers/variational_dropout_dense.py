"""`Dense` that learns which of its weights to drop."""

from typing import Any, NoReturn

import keras
from keras import ops

from kerasreg._core import checks
from kerasreg._core.penalties import LayerPenalty
from kerasreg._core.replicas import replica_count
from kerasreg._core.tensors import Shape, Tensor, densify, widen
from kerasreg.layers._parts.gaussian import noise_std
from kerasreg.layers._parts.noisy_dense import NoisyDense
from kerasreg.layers._parts.prior_layer import PriorLayer

_K1, _K2, _K3 = 0.63576, 1.87320, 1.48695
_LOG_ALPHA_LIMIT = 8.0


@keras.saving.register_keras_serializable("kerasreg")
class VariationalDropoutDense(PriorLayer, NoisyDense):
    """`Dense` with sparse variational dropout (Molchanov et al. 2017).

    Each weight learns a noise level `log_alpha = log_sigma2 - log(w**2)`, and inference drops
    those that are all noise. The KL penalty ramps in by itself, and `callbacks.EarlyStopping`
    waits for the ramp. The layer takes `Dense`'s other arguments by keyword.

    ```python
    layer = kerasreg.layers.VariationalDropoutDense(10, train_size=len(x), activation="softmax")
    model = keras.Sequential([keras.Input((64,)), layer])
    model.compile("adam", "sparse_categorical_crossentropy")
    model.fit(x, y, epochs=50)
    print(kerasreg.sparsity(model))
    ```

    Args:
        units: Size of the output's last axis.
        train_size: Number of training examples, which divides the KL penalty.
        targets: Number of targets in one example, such as 50 for 50 labels. It divides the
            penalty too. By default they are counted in the compiled loss. Pass it if you
            compute the loss yourself.
        kl_weight: Factor on the KL penalty. 1 is the paper's; less keeps more weights.
        ramp_epochs: Passes over `train_size` examples until the penalty has its full weight.
        threshold: Inference drops the weights with `log_alpha >= threshold`.
        seed: Seed of the noise.
    """

    def __init__(
        self,
        units: int,
        *,
        train_size: int,
        targets: int | None = None,
        kl_weight: float = 1.0,
        ramp_epochs: float = 10,
        threshold: float = 3.0,
        seed: int | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(
            units=checks.integer("units", units),
            train_size=train_size,
            targets=targets,
            seed=seed,
            **kwargs,
        )
        self.kl_weight = checks.non_negative("kl_weight", kl_weight)
        self.ramp_epochs = checks.number(
            "ramp_epochs",
            ramp_epochs,
            "a number >= 0 that spans at most 2e9 examples",
            lambda epochs: 0 <= epochs * self.train_size <= 2e9,
        )
        self.threshold = checks.number("threshold", threshold)
        self._ramp_examples = round(self.ramp_epochs * self.train_size)
        if self.lora_rank:
            self.enable_lora()

    def enable_lora(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise NotImplementedError(
            "VariationalDropoutDense does not support LoRA, which would refill the dropped weights."
        )

    def build(self, input_shape: Shape) -> None:
        super().build(input_shape)
        self.log_sigma2 = self.add_weight(
            name="log_sigma2",
            shape=self.kernel.shape,
            initializer=keras.initializers.Constant(-10.0),
            regularizer=LayerPenalty(self._penalty),
            autocast=False,
        )
        # An integer, so that weight averaging leaves it alone.
        self.examples_seen = self.add_weight(
            name="examples_seen",
            shape=(),
            initializer="zeros",
            dtype="int",
            trainable=False,
            aggregation="only_first_replica",
        )

    @property
    def is_ramping(self) -> bool:
        """Whether the KL penalty is still growing."""
        return self.trainable and int(self.examples_seen.numpy()) < self._ramp_examples

    @property
    def log_alpha(self) -> Tensor:
        """Each weight's log noise-to-signal ratio."""
        return -self._log_signal_to_noise()

    def _log_signal_to_noise(self) -> Tensor:
        return ops.log(ops.square(widen(self.kernel)) + 1e-16) - widen(self.log_sigma2)

    @property
    def pruned_kernel(self) -> Tensor:
        """The kernel that inference uses."""
        kernel = ops.convert_to_tensor(self.kernel)
        # `log_alpha < threshold`, in fewer passes over the weights.
        keep = ops.square(widen(kernel)) > ops.exp(widen(self.log_sigma2) - self.threshold)
        return kernel * ops.cast(keep, kernel.dtype)

    def _penalty(self) -> Tensor:
        signal = ops.clip(self._log_signal_to_noise(), -_LOG_ALPHA_LIMIT, _LOG_ALPHA_LIMIT)
        # The clip keeps `exp` in range, so this is softplus at a fraction of its cost.
        softplus = ops.log(1 + ops.exp(signal))
        kl = _K1 * ops.sum(ops.sigmoid(_K3 * signal - _K2)) + 0.5 * ops.sum(softplus)
        if self._ramp_examples:
            seen = ops.cast(self.examples_seen, keras.backend.standardize_dtype(kl.dtype))
            kl *= seen / self._ramp_examples
        return kl * (self.kl_weight / self.target_count())

    def call(self, inputs: Tensor, training: bool | None = None) -> Tensor:
        x = densify(inputs, self.compute_dtype)
        if not training:
            return self.activation(self.affine(x, self.pruned_kernel))
        if self.trainable:
            batch = ops.cast(ops.shape(x)[0] * replica_count(), self.examples_seen.dtype)
            seen = ops.add(self.examples_seen, batch)
            self.examples_seen.assign(ops.minimum(seen, self._ramp_examples))
        std = noise_std(x, ops.exp(widen(self.log_sigma2)))
        return self.activation(self.sample_affine(x, self.kernel, std))

    # `Dense` would save only its kernel and bias.
    def save_own_variables(self, store: Any) -> None:
        keras.Layer.save_own_variables(self, store)

    def load_own_variables(self, store: Any) -> None:
        keras.Layer.load_own_variables(self, store)

    def get_config(self) -> dict[str, Any]:
        return {
            **super().get_config(),
            "kl_weight": self.kl_weight,
            "ramp_epochs": self.ramp_epochs,
            "threshold": self.threshold,
        }
