"""Turns a trained model into stock Keras layers."""

from typing import Any

import keras

from kerasreg import layers
from kerasreg._core.anatomy import children, is_ours, is_users, saves_graph, walk
from kerasreg._core.copying import duplicate, strategy_scope
from kerasreg._core.graph import Node, Replacement, rewire, trace
from kerasreg.layers._parts.inference_mode import InferenceMode
from kerasreg.layers._parts.noisy_dense import converted, dense_arguments
from kerasreg.layers._parts.wrapper import nesting
from kerasreg.surgery.ensemble.model import Ensemble
from kerasreg.surgery.ensemble.unrolling import unrolled
from kerasreg.surgery.proof import Proof, require_built
from kerasreg.techniques.edits import CannotCopy
from kerasreg.techniques.feature_penalty import ColumnLasso

_EXPORT = "Serve it with `model.export`, which needs no kerasreg."


def strip(model: keras.Model) -> keras.Model:
    """Returns an uncompiled copy with the same predictions that loads without `kerasreg`.

    Training-only parts go: noise, wrappers and this package's regularizers. Variational dropout
    becomes a `Dense` with its zeros, and a `TiedDense` becomes one `Dense` per direction.
    Gaussian inference has no stock form and is an error. The copy keeps the model's class, and its
    predictions are checked against the model's.

    ```python
    kerasreg.strip(model).save("stock.keras")
    ```

    Args:
        model: A built model.
    """
    try:
        require_built(model, "strip")
        _check_regularizers_are_arguments(model)
        with strategy_scope(model):
            copy = _Stripper().stock(duplicate(model))
            _check_nothing_is_left(copy)
            Proof(model).check_predictions(copy, may_round_otherwise=True)
    except CannotCopy as error:
        raise CannotCopy(
            f"`strip` cannot make this copy of '{model.name}'. {error} A model that is trained "
            "inside `with kerasreg.recipe(model, ...)` needs no stripping."
        ) from error.__cause__
    return copy


class _Stripper:
    """Converts a private copy to stock layers, each once, so that shared layers stay shared."""

    def __init__(self) -> None:
        self._done: dict[tuple[int, bool], tuple[keras.Layer, keras.Layer]] = {}

    def stock(self, layer: keras.Layer, variant: bool = False) -> keras.Layer:
        """The layer's stock form.

        `variant` picks that of a transposed `TiedDense`, or of a `StochasticDepth` that adds.
        """
        core = nesting(layer)[-1]
        if (id(core), variant) not in self._done:
            stock = self._convert(core, variant)
            stock.name = layer.name
            if (id(core), not variant) in self._done:
                stock.name = f"{layer.name}_{'transpose' if variant else 'forward'}"
            self._done[id(core), variant] = core, stock
        return self._done[id(core), variant][1]

    def _replace(self, node: Node) -> Replacement:
        layer = node.operation
        if not isinstance(layer, keras.Layer):
            return Replacement(layer)
        core = nesting(layer)[-1]
        if isinstance(core, layers.TiedDense):
            return Replacement(self.stock(layer, bool(node.kwargs.get("transpose"))), kwargs={})
        adds = isinstance(core, layers.StochasticDepth) and len(node.inputs) == 2
        held = {"training": False} if isinstance(layer, InferenceMode) else {}
        return Replacement(self.stock(layer, adds), kwargs={**node.kwargs, **held})

    def _convert(self, layer: keras.Layer, variant: bool) -> keras.Layer:
        options = {"name": layer.name, "dtype": keras.dtype_policies.serialize(layer.dtype_policy)}
        if isinstance(layer, Ensemble):
            layer = unrolled(layer)
        if isinstance(layer, layers.VanillaDropout):
            return keras.layers.Rescaling(1 - layer.rate, **options)
        if isinstance(layer, layers.StochasticDepth | layers.DropBlock2D):
            return keras.layers.Add(**options) if variant else keras.layers.Identity(**options)
        if isinstance(layer, layers.TiedDense):
            layer = _untied(layer, transpose=variant)
        elif isinstance(layer, layers.DropConnectDense):
            layer = _without_dropconnect(layer)
        elif isinstance(layer, layers.VariationalDropoutDense):
            layer = _dense(dense_arguments(layer), layer.pruned_kernel, layer.bias, layer.trainable)
        elif saves_graph(layer):
            graph = trace(layer)
            steps = {node: self._replace(node) for node in graph.nodes}
            if any(step.operation is not node.operation for node, step in steps.items()):
                rewire(layer, graph, steps.__getitem__)
        elif type(layer) is keras.layers.TimeDistributed:
            inner = self.stock(layer.layer)
            if inner is not layer.layer:
                layer = keras.layers.TimeDistributed(inner, **options)
        _remove_our_regularizers(layer)
        return layer


def _is_ours(item: Any) -> bool:
    return is_ours(type(item))


def _remove_our_regularizers(layer: keras.Layer) -> None:
    for part in walk(layer):
        for name, value in vars(part).items():
            if isinstance(value, keras.regularizers.Regularizer):
                vars(part)[name] = _stock_part(value)
    for weight in layer.weights:
        weight.regularizer = _stock_part(weight.regularizer)


def _stock_part(regularizer: Any) -> Any:
    """What is left of a regularizer without ours. A feature penalty holds the user's own."""
    if isinstance(regularizer, ColumnLasso):
        regularizer = regularizer.other
    return None if _is_ours(regularizer) else regularizer


def _check_nothing_is_left(model: keras.Model) -> None:
    for part in walk(model):
        ours = next(filter(_is_ours, children(part)), None)
        if ours is not None:
            raise _made_in_own_code(part, ours)


def _check_regularizers_are_arguments(model: keras.Model) -> None:
    """Refuses a block that makes one of our regularizers itself, and would again on loading."""
    for block in filter(is_users, walk(model)):
        given = {id(value) for value in vars(block).values()}
        for child in () if saves_graph(block) else children(block):
            for value in vars(child).values():
                is_regularizer = isinstance(value, keras.regularizers.Regularizer)
                if is_regularizer and _is_ours(value) and id(value) not in given:
                    raise _made_in_own_code(block, value)


def _made_in_own_code(block: keras.Layer, ours: Any) -> ValueError:
    return ValueError(
        f"'{block.name}' makes a {type(ours).__name__} in its own code, which `strip` cannot "
        f"rewrite. {_EXPORT}"
    )


def _without_dropconnect(layer: layers.DropConnectDense) -> keras.Layer:
    if not layer.predicts_as_dense:
        raise ValueError(
            f"'{layer.name}' uses Gaussian inference, which no stock layer computes. {_EXPORT} Or "
            "accept other predictions with "
            f"`regularize(model, dropconnect=0, where='{layer.name}')`."
        )
    return converted(layer, keras.layers.Dense)


def _untied(layer: layers.TiedDense, transpose: bool) -> keras.Layer:
    kernel = keras.ops.transpose(layer.kernel) if transpose else layer.kernel
    arguments = {
        "units": kernel.shape[1],
        "activation": layer.transpose_activation if transpose else layer.activation,
        "use_bias": layer.use_bias,
        "dtype": layer.dtype_policy,
        "kernel_regularizer": None if transpose else layer.kernel_regularizer,
    }
    bias = getattr(layer, "transpose_bias" if transpose else "bias", None)
    return _dense(arguments, kernel, bias, layer.trainable)


def _dense(arguments: dict[str, Any], kernel: Any, bias: Any, trainable: bool) -> keras.Layer:
    dense = keras.layers.Dense.from_config({**arguments, "trainable": trainable})
    dense.build((None, kernel.shape[0]))
    dense.set_weights([keras.ops.convert_to_numpy(w) for w in (kernel, bias) if w is not None])
    return dense
