"""Turns a trained model into stock Keras layers."""

from typing import Any

import keras

from kerasreg import layers
from kerasreg._core.anatomy import has_graph, leaves, walk
from kerasreg._core.graph import Node, trace
from kerasreg.layers._parts.wrapper import nesting
from kerasreg.surgery.copying import copy_layer, custom_objects, dense_config, reconfigure
from kerasreg.surgery.rewriting import Replacement, require_graph, rewrite


def strip(model: keras.Model) -> keras.Model:
    """Returns an uncompiled copy with the same predictions that loads without `kerasreg`.

    Training-only parts go: noise, wrappers and this package's regularizers. Variational dropout
    becomes a `Dense` with its zeros, and a `TiedDense` becomes one `Dense` per direction.
    Gaussian inference has no stock form and is an error.

    Args:
        model: A built Sequential or Functional model.
    """
    require_graph(model, "strip")
    with keras.saving.custom_object_scope(custom_objects(model)):
        return _strip_model(model, {})


def _strip_model(model: keras.Model, copies: dict[Any, keras.Layer]) -> keras.Model:
    def replace(node: Node) -> Replacement:
        layer = node.operation
        if not isinstance(layer, keras.Layer):
            return Replacement(layer)
        core = nesting(layer)[-1]
        is_tied = isinstance(core, layers.TiedDense)
        # The two layers whose stock form depends on how they are called.
        variant = (
            bool(node.kwargs.get("transpose"))
            if is_tied
            else isinstance(core, layers.StochasticDepth) and len(node.inputs) == 2
        )
        if (id(layer), variant) not in copies:
            stock = _stock(core, variant, copies)
            other_exists = (id(layer), not variant) in copies
            stock.name = (
                f"{layer.name}_{'transpose' if variant else 'forward'}"
                if other_exists
                else layer.name
            )
            copies[id(layer), variant] = stock
        return Replacement(copies[id(layer), variant], kwargs={} if is_tied else None)

    return rewrite(model, trace(model), replace)


def _stock(layer: keras.Layer, variant: bool, copies: dict[Any, keras.Layer]) -> keras.Layer:
    options = {"name": layer.name, "dtype": keras.dtype_policies.serialize(layer.dtype_policy)}
    if has_graph(layer):
        return _strip_model(layer, copies)
    if type(layer) is keras.layers.TimeDistributed:
        return keras.layers.TimeDistributed(
            _stock(nesting(layer.layer)[-1], False, copies), **options
        )
    if isinstance(layer, layers.VanillaDropout):
        return keras.layers.Rescaling(1 - layer.rate, **options)
    if isinstance(layer, layers.StochasticDepth | layers.DropBlock2D):
        return keras.layers.Add(**options) if variant else keras.layers.Identity(**options)
    if isinstance(layer, layers.TiedDense):
        return _untied(layer, transpose=variant)
    if isinstance(layer, layers.DropConnectDense):
        if not layer.predicts_as_dense:
            raise ValueError(
                f"'{layer.name}' uses Gaussian inference, which no stock layer computes. Serve it "
                "with `model.export`, which needs no kerasreg, or accept other predictions with "
                f"`regularize(model, dropconnect=0, where='{layer.name}')`."
            )
        return reconfigure(layer, keras.layers.Dense, _without_ours(dense_config(layer)))
    if isinstance(layer, layers.VariationalDropoutDense):
        config = _without_ours(dense_config(layer))
        return _dense(config, layer.pruned_kernel, layer.bias)

    config = layer.get_config()
    cleaned = _without_ours(config)
    stock = copy_layer(layer) if cleaned == config else reconfigure(layer, type(layer), cleaned)
    for part in walk(stock):
        held = [part, *leaves(vars(part)), *(w.regularizer for w in part.weights)]
        ours = next((item for item in held if type(item).__module__.startswith("kerasreg.")), None)
        if ours is not None:
            raise ValueError(
                f"'{layer.name}' makes a {type(ours).__name__} in its own code, which `strip` "
                "cannot rewrite. Serve it with `model.export`, which needs no kerasreg."
            )
    return stock


def _untied(layer: layers.TiedDense, transpose: bool) -> keras.Layer:
    kernel = keras.ops.transpose(layer.kernel) if transpose else layer.kernel
    config = {
        "units": kernel.shape[1],
        "activation": layer.transpose_activation if transpose else layer.activation,
        "use_bias": layer.use_bias,
        "dtype": layer.dtype_policy,
    }
    bias = getattr(layer, "transpose_bias" if transpose else "bias", None)
    return _dense(config, kernel, bias)


def _dense(config: dict[str, Any], kernel: Any, bias: Any) -> keras.Layer:
    dense = keras.layers.Dense.from_config(config)
    dense.build((None, kernel.shape[0]))
    dense.set_weights([keras.ops.convert_to_numpy(w) for w in (kernel, bias) if w is not None])
    return dense


def _without_ours(config: Any) -> Any:
    """The config with this package's regularizers set to None."""
    if isinstance(config, dict):
        if config.get("module") == "kerasreg.regularizers":
            return None
        return {key: _without_ours(value) for key, value in config.items()}
    return [_without_ours(item) for item in config] if isinstance(config, list) else config
