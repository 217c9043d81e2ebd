"""Copies a model attribute by attribute.

`copy.deepcopy` saves and loads each layer, which needs `get_config`, zeroes LoRA factors and unties
shared weights. Here whatever was one object in the original is one object in the copy.
"""

import contextlib
import copy
import functools
import sys
import types
import warnings
from typing import Any

import keras

from kerasreg._core.anatomy import has_recorded_graph, is_stock, leaves, walk
from kerasreg._core.graph import Replacement, fresh_inputs, rewire, trace
from kerasreg._core.keras_internals import (
    bookkeeping_classes,
    compile_arguments,
    copy_variable,
    decay_exclusions,
    fill_layer,
    forgotten_calls,
    optimizer_map,
    set_decay_exclusions,
    variable_key,
)
from kerasreg._core.optimizer_extension import Extension, plain_config, public_class
from kerasreg._core.optimizer_parts import is_multi, rerouted, routed_by, scaled_like
from kerasreg._core.scopes import preserved_generators

_STATEFUL = (keras.Layer, keras.Variable, keras.random.SeedGenerator, keras.metrics.Metric)
_PLAIN = (str, bytes, int, float, type(None), type, types.ModuleType)


def duplicate(layer: keras.Layer) -> keras.Layer:
    """An independent, uncompiled layer or model of the same class, with the same values."""
    return Copier()(layer)


def reloaded(layer: keras.Layer) -> keras.Layer | None:
    """The layer as loading would make it again, from its config. None if it cannot be loaded."""
    parts = walk(layer)
    known = [*map(type, parts), *(x for part in parts for x in vars(part).values())]
    named = {x.__name__: x for x in known if isinstance(x, type | types.FunctionType)}
    own = {name: x for name, x in named.items() if x.__module__ and not is_stock(x)}
    with preserved_generators(), warnings.catch_warnings(action="ignore"):
        try:
            config = keras.saving.serialize_keras_object(layer)
            config.pop("compile_config", None)
            # The config is that of a live object, so its lambdas are no risk.
            return keras.saving.deserialize_keras_object(config, own, safe_mode=False)
        except Exception:  # A user's class can fail in any way.
            return None


def strategy_scope(model: keras.Model) -> contextlib.AbstractContextManager[Any]:
    """The scope of the `tf.distribute` strategy that the model was built under, if any."""
    strategy = getattr(model, "distribute_strategy", None)
    if strategy is None:
        return contextlib.nullcontext()
    import tensorflow as tf

    return (
        contextlib.nullcontext() if strategy is tf.distribute.get_strategy() else strategy.scope()
    )


class Copier:
    """Copies any value that it is called with, once. What training cannot change is shared."""

    def __init__(self) -> None:
        # The original is kept too, or Python could give its id to another object.
        self._copies: dict[int, tuple[Any, Any]] = {}
        self._always_copied = (*_STATEFUL, *bookkeeping_classes())

    def __call__(self, old: Any) -> Any:
        if isinstance(old, _PLAIN):
            return old
        if id(old) not in self._copies:
            self._remember(old, self._copy(old))
        return self._copies[id(old)][1]

    def plain_model(self, model: keras.Model) -> keras.Model:
        """A copy of a subclass's graph, as a Sequential or Functional model of Keras's own."""
        new = self(model)
        if isinstance(new, keras.Sequential):
            plain = keras.Sequential([fresh_inputs(new.inputs[0]), *new.layers], name=new.name)
        else:
            plain = keras.Model(new.input, new.output, name=new.name)
        plain.dtype_policy = new.dtype_policy
        return self._remember(model, plain)

    def into(self, blank: keras.Model, model: keras.Model) -> None:
        """Makes `blank` the copy of `model`, whatever it was before."""
        vars(blank).clear()
        object.__setattr__(blank, "__class__", type(model))
        self._layer(model, blank)

    def compile_like(self, model: keras.Model, optimizer: Any) -> None:
        """Compiles the copy as `model` is compiled, but for the optimizer."""
        new = self(model)
        arguments = {k: self(v) for k, v in compile_arguments(model).items() if k != "optimizer"}
        # A subclass's own `compile` has run already, and what it set has been copied.
        keras.Model.compile(new, optimizer, **arguments, auto_scale_loss=False)
        for metric in leaves(arguments):
            if isinstance(metric, keras.metrics.Metric):
                metric.reset_state()

    def _remember(self, old: Any, new: Any) -> Any:
        self._copies[id(old)] = old, new
        return new

    def _copy(self, old: Any) -> Any:
        if isinstance(old, keras.Layer):
            return self._layer(old, object.__new__(type(old)))
        if isinstance(old, keras.Variable):
            new = self._remember(old, copy_variable(old))
            new.regularizer, new.constraint = self(old.regularizer), self(old.constraint)
            return new
        if isinstance(old, keras.optimizers.Optimizer):
            return self._optimizer(old)
        if isinstance(old, dict | list | tuple | set):
            return self._container(old)
        if isinstance(old, types.MethodType):
            return types.MethodType(old.__func__, self(old.__self__))
        if isinstance(old, types.FunctionType):
            return self._function(old)
        if isinstance(old, functools.partial) and _holds_state([old.func, old.args, old.keywords]):
            return functools.partial(self(old.func), *self(old.args), **self(old.keywords))
        torch = sys.modules.get("torch")
        if torch is not None and isinstance(old, torch.nn.Module):
            return copy.deepcopy(old)
        return self._object(old) if self._needs_copy(old) else old

    def _needs_copy(self, old: Any) -> bool:
        if isinstance(old, self._always_copied):
            return True
        is_graph = isinstance(old, keras.KerasTensor | keras.Operation)
        return not is_graph and _holds_state(getattr(old, "__dict__", {}))

    def _object(self, old: Any) -> Any:
        new = self._remember(old, object.__new__(type(old)))
        vars(new).update({name: self(value) for name, value in vars(old).items()})
        return new

    def _layer(self, old: keras.Layer, new: keras.Layer) -> keras.Layer:
        self._remember(old, new)
        fill_layer(new, old, self)
        if has_recorded_graph(old):
            with forgotten_calls(old.layers):
                graph = trace(old)
            rewire(new, graph, lambda node: Replacement(self(node.operation)))
        return new

    def _container(self, old: Any) -> Any:
        if isinstance(old, dict):
            kind: Any = next(
                c for c in old.__class__.__mro__ if c.__module__ in ("builtins", "collections")
            )
            new = self._remember(old, copy.copy(old) if type(old) is kind else kind())
            new.clear()
            new.update({self(key): self(value) for key, value in old.items()})
            return new
        if isinstance(old, list):
            new = self._remember(old, [])
            new.extend(map(self, old))
            return new
        items = list(map(self, old))
        if isinstance(old, set):
            return set(items)
        return old.__class__(*items) if hasattr(old, "_fields") else tuple(items)

    def _function(self, old: types.FunctionType) -> Any:
        """The function, or if it refers to layers or weights, one that refers to their copies."""
        named = {n: old.__globals__[n] for n in old.__code__.co_names if n in old.__globals__}
        named = {name: value for name, value in named.items() if isinstance(value, _STATEFUL)}
        if not named and not _holds_state([_cell_contents(old), old.__defaults__]):
            return old
        cells = tuple(types.CellType() for _ in old.__closure__ or ())
        scope = dict(old.__globals__) if named else old.__globals__
        new = self._remember(
            old, types.FunctionType(old.__code__, scope, old.__name__, None, cells)
        )
        scope.update({name: self(value) for name, value in named.items()})
        for cell, value in zip(cells, _cell_contents(old)):
            cell.cell_contents = self(value)
        new.__defaults__, new.__kwdefaults__ = self(old.__defaults__), self(old.__kwdefaults__)
        vars(new).update(self(vars(old)))
        return new

    def _optimizer(self, old: Any) -> Any:
        """An optimizer with the same settings and fresh state. Copy the variables first."""
        if isinstance(old, keras.optimizers.LossScaleOptimizer):
            return scaled_like(old, self(old.inner_optimizer))
        if is_multi(old):
            routes = optimizer_map(old)
            if isinstance(routes, keras.optimizers.OptimizerMap):
                return rerouted(old, self)
            return routed_by(old, self._routes(routes))
        new = public_class(old)(**plain_config(old))
        keys, pattern = decay_exclusions(old)
        pairs = (p for p in self._copies.values() if isinstance(p[0], keras.Variable))
        keys = {
            variable_key(new, ours) for theirs, ours in pairs if variable_key(old, theirs) in keys
        }
        set_decay_exclusions(new, keys, pattern)
        return type(old).extension(new) if isinstance(old, Extension) else new

    def _routes(self, choose: Any) -> Any:
        """A `MultiOptimizer`'s function for the copy. It asks `choose` about each original."""
        chosen: dict[int, Any] = {}

        def route(variable: keras.Variable) -> Any:
            if id(variable) not in chosen:
                originals = (old for old, new in self._copies.values() if new is variable)
                chosen[id(variable)] = self(choose(next(originals, variable)))
            return chosen[id(variable)]

        return route


def _cell_contents(function: types.FunctionType) -> list[Any]:
    def read(cell: types.CellType) -> Any:
        try:
            return cell.cell_contents
        except ValueError:  # The name is not assigned yet.
            return None

    return [read(cell) for cell in function.__closure__ or ()]


def _holds_state(value: Any) -> bool:
    """Whether a layer or variable is in the value, or is the object of a method in it."""
    items = (
        getattr(x, "__self__", x) if isinstance(x, types.MethodType) else x for x in leaves(value)
    )
    return any(isinstance(item, _STATEFUL) for item in items)
