"""Copies one layer with a new penalty or DropConnect rate."""

import dataclasses
from typing import Any

import keras

from kerasreg._core.anatomy import kernels
from kerasreg.layers import DropConnect, DropConnectDense, WeightPenalty
from kerasreg.layers.drop_connect import RECURRENT
from kerasreg.surgery.copying import copy_layer, dense_config, reconfigure

_KERNEL_KEYS = {
    f"{name}_regularizer"
    for name in ("kernel", "recurrent", "embeddings", "depthwise", "pointwise")
}


@dataclasses.dataclass(frozen=True)
class LayerEdit:
    """None leaves a setting as it is. A `penalty` of strength 0 removes the penalty."""

    penalty: Any = None
    rate: float | None = None
    inference: str | None = None
    seed: int | None = None

    def apply(self, layer: keras.Layer) -> keras.Layer:
        wrappers: dict[type, keras.Layer] = {}
        core = layer
        while isinstance(core, DropConnect | WeightPenalty) and type(core) not in wrappers:
            wrappers[type(core)], core = core, core.layer
        is_dense = type(core) in (keras.layers.Dense, DropConnectDense)
        new = self._edited_core(core, is_dense)
        new = self._with_penalty(new, wrappers.get(WeightPenalty), layer.name)
        if is_dense and self.rate is not None:
            return _renamed(new, layer.name)
        return _renamed(
            self._with_dropconnect(new, core, wrappers.get(DropConnect), layer.name), layer.name
        )

    @property
    def _regularizer(self) -> Any:
        return self.penalty if self.penalty is not None and self.penalty.strength else None

    def _edited_core(self, core: keras.Layer, is_dense: bool) -> keras.Layer:
        cls, original = type(core), core.get_config()
        config = original
        if is_dense and self.rate == 0:
            cls, config = keras.layers.Dense, dense_config(core)
        elif is_dense and self.rate is not None:
            cls, config = DropConnectDense, {**config, "rate": self.rate, "seed": self.seed}
            if self.inference is not None:
                config.update(inference=self.inference, inference_samples=None)
        if self.penalty is not None:
            serialized = self._regularizer and keras.regularizers.serialize(self._regularizer)
            config = _with_regularizer(config, serialized)
        return copy_layer(core) if config == original else reconfigure(core, cls, config)

    def _with_penalty(self, new: keras.Layer, old: Any, name: str) -> keras.Layer:
        if self.penalty is None:
            wanted = old and old.regularizer
        else:
            is_set = all(_same(k.regularizer, self.penalty) for k in kernels(new))
            wanted = None if is_set else self._regularizer
        return WeightPenalty(new, wanted, name=name) if wanted else new

    def _with_dropconnect(
        self, new: keras.Layer, core: keras.Layer, old: Any, name: str
    ) -> keras.Layer:
        rate, seed = (
            (old and old.rate, old and old.seed) if self.rate is None else (self.rate, self.seed)
        )
        if not rate:
            return new
        names = sorted({kernel.name for kernel in kernels(core)})
        if isinstance(core, RECURRENT) and "recurrent_kernel" in names:
            names = ["recurrent_kernel"]
        names = (old and old.weight_names) or names
        return DropConnect(new, rate, weight_names=names, seed=seed, name=name)


def _renamed(layer: keras.Layer, name: str) -> keras.Layer:
    """Losses and `get_layer` go by name, so an unwrapped layer takes its wrapper's."""
    layer.name = name
    return layer


def _same(regularizer: Any, penalty: Any) -> bool:
    return type(regularizer) is type(penalty) and regularizer.get_config() == penalty.get_config()


def _with_regularizer(config: Any, serialized: Any) -> Any:
    """Sets every kernel regularizer in a config, including those of nested layers and cells."""
    if isinstance(config, dict):
        return {
            key: serialized if key in _KERNEL_KEYS else _with_regularizer(value, serialized)
            for key, value in config.items()
        }
    if isinstance(config, list):
        return [_with_regularizer(item, serialized) for item in config]
    return config
