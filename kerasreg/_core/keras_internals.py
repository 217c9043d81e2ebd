"""Every use of private or undocumented API.

Importing the package, loading a model and predicting need none of it. Each name is looked up when
it is used, and one that is gone raises `KerasChanged`.
"""

import contextlib
import functools
import importlib
import inspect
import types
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import keras


class KerasChanged(RuntimeError):
    """A private name that a feature cannot be right without is gone."""


def _gone(name: str) -> KerasChanged:
    return KerasChanged(
        f"kerasreg relies on `{name}` here, which is gone in Keras {keras.__version__}. "
        "Upgrade kerasreg, or install an earlier Keras"
    )


def _private(owner: Any, name: str) -> Any:
    if not hasattr(owner, name):
        raise _gone(name)
    return getattr(owner, name)


def _require(owner: Any, *names: str) -> None:
    """For names that we only set. Setting one that Keras no longer reads would fail silently."""
    for name in names:
        _private(owner, name)


def _imported(module: str, name: str) -> Any:
    try:
        return _private(importlib.import_module(module), name)
    except ImportError:
        raise _gone(module) from None


# Training


def running_fit_arguments(model: Any) -> dict[str, Any] | None:
    """The local variables of the innermost `fit` that is running on `model`, if one is.

    They hold `fit`'s arguments under their public names. `validation_split` has been applied, a
    KerasHub task has preprocessed the data, and `callbacks` is a `CallbackList`.
    """
    for frame in _frames():
        if frame.f_code.co_name == "fit":
            names = frame.f_locals
            if names.get("self") is model and "validation_data" in names:
                return dict(names)
    return None


def listed_callbacks(callbacks: keras.callbacks.CallbackList | None) -> list[Any]:
    return [] if callbacks is None else list(_private(callbacks, "callbacks"))


def relist_callbacks(callbacks: keras.callbacks.CallbackList, listed: list[Any]) -> None:
    """Gives it a new list, because Keras may be looping over the old one."""
    callbacks.callbacks = listed


def forget_compiled_steps(model: keras.Model, *kinds: str) -> None:
    """Makes Keras trace the `"train"`, `"test"` or `"predict"` step again."""
    for kind in kinds:
        swap_compiled_step(model, kind, None)


def swap_compiled_step(model: keras.Model, kind: str, function: Any) -> Any:
    """Gives the model this compiled step, and returns the one that it had."""
    previous = _private(model, f"{kind}_function")
    setattr(model, f"{kind}_function", function)
    return previous


def loss_function(loss: Any) -> Any:
    """The function inside one of Keras's loss objects. Any other loss is returned as it is."""
    _require(keras.losses.MeanSquaredError(), "fn")
    return getattr(loss, "fn", loss)


def model_in_keras_train_step() -> keras.Model | None:
    """The model whose training step is running, if that step is Keras's own."""
    for frame in _frames():
        if frame.f_code.co_name == "train_step":
            is_keras = frame.f_globals.get("__name__", "").startswith("keras.")
            return frame.f_locals.get("self") if is_keras else None
    return None


def losses_being_computed() -> list[tuple[Any, Any, Any]]:
    """The function, targets and outputs of each compiled loss that is being computed now."""
    for frame in _frames():
        # Any of Keras's own functions will do, so that it may rename or split `compute_loss`.
        is_keras = frame.f_globals.get("__name__", "").startswith("keras.")
        if not (is_keras or frame.f_code.co_name == "compute_loss"):
            continue
        names = frame.f_locals
        if not (isinstance(names.get("self"), keras.Model) and "y_pred" in names):
            continue
        compiled = _private(names["self"], "_compile_loss") if names["self"].compiled else None
        if compiled is not None and _private(compiled, "built"):
            return [
                (
                    loss_function(_private(part, "loss")),
                    *(_follow(_private(part, "path"), names.get(n)) for n in ("y", "y_pred")),
                )
                for part in _private(compiled, "_flat_losses")
            ]
    return []


def _frames() -> Iterator[types.FrameType]:
    """The running functions, innermost first."""
    frame = inspect.currentframe()
    while frame is not None:
        yield frame
        frame = frame.f_back


def _follow(path: tuple[Any, ...], structure: Any) -> Any:
    """Keras lets targets be nested differently from outputs. Then this stops short."""
    with contextlib.suppress(KeyError, IndexError, TypeError):
        for step in path:
            if keras.tree.is_nested(structure):
                structure = structure[step]
    return structure


def has_loss_weights(model: keras.Model) -> bool:
    """`get_compile_config` would say, but it raises on whatever it cannot serialise."""
    return _private(_private(model, "_compile_loss"), "_user_loss_weights") is not None


def chosen_cross_entropy(model: keras.Model) -> Any:
    """The function that Keras took `loss="crossentropy"` to mean. None before it has seen data."""
    chosen = _private(_private(model, "_compile_loss"), "_flat_losses")
    return loss_function(_private(chosen[0], "loss")) if chosen else None


def dataset_stages(dataset: Any) -> list[Any]:
    """A `tf.data` dataset and all those that it is made from."""
    sources = _private(dataset, "_inputs")()
    return [dataset, *(stage for source in sources for stage in dataset_stages(source))]


def is_lost(variable: keras.Variable) -> bool:
    """Whether an interrupted JAX step took the variable's value and did not hand it back."""
    if keras.backend.backend() != "jax":
        return False
    value = _private(variable, "_value")
    return value is None or value.is_deleted()


@contextlib.contextmanager
def values_at_hand(variables: Iterable[keras.Variable]) -> Iterator[None]:
    """In a JAX step the values are in the step's scope, but shape inference opens its own."""
    emptied = [
        (v, v.value)
        for v in variables
        if _private(v, "_value") is None and _private(v, "_initializer") is None
    ]
    try:
        for variable, value in emptied:
            variable._value = value
        yield
    finally:
        for variable, _ in emptied:
            variable._value = None


def forget_step(model: keras.Model) -> None:
    """Stops JAX's trainer from writing an interrupted step's state over the variables later."""
    if keras.backend.backend() == "jax":
        _require(model, "_jax_state_synced")
        model._jax_state, model._jax_state_synced = None, True


@contextlib.contextmanager
def kept_on_failure(model: keras.Model) -> Iterator[None]:
    """JAX's `evaluate` empties the variables, and leaves them so when the data does not fit."""
    held = [(variable, variable.value) for variable in model.variables]
    try:
        yield
    except BaseException:
        forget_step(model)
        for variable, value in held:
            if is_lost(variable) and not value.is_deleted():
                variable.assign(value)
        raise


# Calls and graphs

_GLOBAL_STATE, _CALL_CONTEXT = "keras.src.backend.common.global_state", "current_call_ctx"
_CALL_RECORDS = ("_inbound_nodes", "_outbound_nodes")


def inherited_training() -> bool | None:
    """The `training` flag that Keras would hand to a layer called now."""
    _check_call_context()
    return _training_in_context()


@contextlib.contextmanager
def own_call_context() -> Iterator[None]:
    """Layers called inside neither inherit a `training` flag nor leak one to later layers."""
    _check_call_context()
    with _without_call_context():
        yield


def _training_in_context() -> bool | None:
    context = _imported(_GLOBAL_STATE, "get_global_attribute")(_CALL_CONTEXT)
    return None if context is None else _private(context, "get_value")("training")


@contextlib.contextmanager
def _without_call_context() -> Iterator[None]:
    outer = _imported(_GLOBAL_STATE, "get_global_attribute")(_CALL_CONTEXT)
    set_attribute = _imported(_GLOBAL_STATE, "set_global_attribute")
    set_attribute(_CALL_CONTEXT, None)
    try:
        yield
    finally:
        set_attribute(_CALL_CONTEXT, outer)


@functools.cache
def _check_call_context() -> None:
    """A context under another name would look like none at all, so a real call is tried."""
    seen = []

    class Spy(keras.Layer):
        def call(self, x: None) -> None:
            seen.append(_training_in_context())

    spy = Spy(name="spy")
    spy.built = True
    with _without_call_context():
        _training_in_context()  # Keras would reword an error that is raised inside the call.
        spy(None, training=True)
    if seen != [True]:
        raise _gone(_CALL_CONTEXT)


@functools.cache
def graphs_keep_training_flags() -> bool:
    """Until 3.16 a graph noted each layer's default flag, and overrode all of them when it ran."""
    output = keras.layers.Dropout(0, name="probe")(keras.KerasTensor((1,), name="x"))
    return "training" not in _private(_private(_node_of(output), "arguments"), "kwargs")


def _node_of(tensor: keras.KerasTensor) -> Any:
    """Keras's record of the call that made the tensor."""
    history = _private(tensor, "_keras_history")
    nodes = _private(_private(history, "operation"), "_inbound_nodes")
    return nodes[_private(history, "node_index")]


def producer(tensor: keras.KerasTensor) -> tuple[Any, list[keras.KerasTensor]]:
    """The operation that made a symbolic tensor, if any, and the tensors that it took."""
    if not hasattr(tensor, "_keras_history"):
        _node_of(keras.Input((1,), name="probe"))  # Tells a bare tensor from a renamed history.
        return None, []
    node = _node_of(tensor)
    return _private(node, "operation"), _private(node, "input_tensors")


def symbolic_call_count(layer: keras.Layer) -> int:
    """How often the layer has been called on shapes, as it is for each graph that it joins."""
    return len(_private(layer, "_inbound_nodes"))


def is_optional(model_input: keras.KerasTensor) -> bool:
    return bool(getattr(producer(model_input)[0], "optional", False))


@contextlib.contextmanager
def rerouted_symbolic_calls(
    layers: Iterable[keras.Layer], handler: Callable[..., Any]
) -> Iterator[None]:
    """Routes each layer's calls on shapes through `handler(layer, call, *args, **kwargs)`."""
    producer(keras.KerasTensor((1,), name="probe"))  # Fails here, not inside a user's `call`.
    calls = [(layer, _private(layer, "symbolic_call")) for layer in layers]
    try:
        for layer, call in calls:
            vars(layer)["symbolic_call"] = functools.partial(handler, layer, call)
        yield
    finally:
        for layer, _ in calls:
            vars(layer).pop("symbolic_call", None)


@contextlib.contextmanager
def forgotten_calls(operations: Iterable[Any]) -> Iterator[None]:
    """Drops the record that Keras keeps of each symbolic call made inside."""
    records = [_private(op, name) for op in operations for name in _CALL_RECORDS]
    lengths = list(map(len, records))
    try:
        yield
    finally:
        for nodes, length in zip(records, lengths):
            del nodes[length:]


def seed_generators(layer: keras.Layer) -> list[keras.random.SeedGenerator]:
    """The layer's own list. JAX's trainer carries the state of whatever is in it."""
    return _private(layer, "_seed_generators")


def no_checkpointing(layer: keras.Layer) -> dict[str, Any]:
    """The attributes, with their values, that switch gradient checkpointing off for the layer."""
    _require(layer, "_remat_mode")
    return {"_remat_mode": None}


def rate_attributes(layer: keras.Layer) -> dict[str, Any]:
    """The attributes in which an attention layer or a recurrent cell keeps its dropout rates."""
    if isinstance(layer, keras.layers.MultiHeadAttention):
        _require(layer, "_dropout")
    own = vars(layer)
    return {name: own[name] for name in ("dropout", "_dropout", "recurrent_dropout") if name in own}


# Optimizers


def decay_only(optimizer: Any, variables: Iterable[keras.Variable]) -> dict[str, Any]:
    """The attributes, with their values, that make even a built optimizer decay only these."""
    _require(optimizer, "_use_weight_decay")
    keys = {variable_key(optimizer, variable) for variable in variables}
    return {"_use_weight_decay": lambda variable: variable_key(optimizer, variable) in keys}


class FusedUpdate:
    """For an optimizer that must see each update. PyTorch's do them all without `update_step`."""

    is_fused = keras.backend.backend() == "torch"

    def around_update(self, variables: list[Any], update: Callable[[], None]) -> None:
        """Runs `update`, which changes these variables."""
        raise NotImplementedError

    def apply(self, grads: Any, trainable_variables: Any = None) -> None:
        _require(keras.optimizers.Optimizer, "_backend_update_step")
        super().apply(grads, trainable_variables)  # type: ignore[misc]

    def update_step(self, gradient: Any, variable: Any, learning_rate: Any) -> None:
        stock = super().update_step  # type: ignore[misc]
        update = functools.partial(stock, gradient, variable, learning_rate)
        self.around_update([] if self.is_fused else [variable], update)

    def _backend_update_step(self, grads: Any, variables: list[Any], learning_rate: Any) -> None:
        stock = super()._backend_update_step  # type: ignore[misc]
        update = functools.partial(stock, grads, variables, learning_rate)
        self.around_update(variables if self.is_fused else [], update)


def variable_index(optimizer: Any, variable: Any) -> int:
    return int(_private(optimizer, "_get_variable_index")(variable))


def variable_key(optimizer: Any, variable: Any) -> Any:
    """What tells variables apart, also where TensorFlow has unwrapped or mirrored them."""
    return _private(optimizer, "_var_key")(variable)


def optimizer_config(optimizer: Any, get_config: Any = None) -> dict[str, Any]:
    """The config with the schedule itself in it: a user's own may not survive serialisation."""
    get_config = get_config or optimizer.get_config
    schedule = getattr(optimizer, "_learning_rate", None)
    if isinstance(schedule, keras.Variable) or not callable(schedule):
        config = get_config()
        # Loading must work without the private name. A loaded schedule survives serialisation.
        if isinstance(config.get("learning_rate"), dict):
            config["learning_rate"] = keras.saving.deserialize_keras_object(config["learning_rate"])
        return config
    vars(optimizer)["_learning_rate"] = None
    try:
        return {**get_config(), "learning_rate": schedule}
    finally:
        vars(optimizer)["_learning_rate"] = schedule


def decay_exclusions(optimizer: Any) -> tuple[set[Any], str | None]:
    """The keys and name pattern given to `exclude_from_weight_decay`. The config has neither."""
    _check_decay_exclusions()
    pattern = getattr(optimizer, "_exclude_from_weight_decay_pattern", None)
    keys = set(getattr(optimizer, "_exclude_from_weight_decay", ()))
    return keys, None if pattern is None else pattern.pattern


def set_decay_exclusions(optimizer: Any, keys: set[Any], pattern: str | None) -> None:
    optimizer.exclude_from_weight_decay(var_names=None if pattern is None else [pattern])
    _require(optimizer, "_exclude_from_weight_decay")
    optimizer._exclude_from_weight_decay = keys


def _check_decay_exclusions() -> None:
    """An optimizer without exclusions lacks these names too, so they are tried on a blank one."""
    blank = object.__new__(keras.optimizers.Optimizer)
    vars(blank).update(built=False, _lock=False)
    blank.exclude_from_weight_decay()
    _require(blank, "_exclude_from_weight_decay", "_exclude_from_weight_decay_pattern")


def optimizer_map(multi_optimizer: Any) -> Any:
    """The `OptimizerMap` or function that gives each variable its optimizer."""
    return _private(multi_optimizer, "_optimizer_map")


# Layers' own attributes

# Where Keras's layers keep the regularizers of their kernels. Attention adds an underscore.
KERNEL_REGULARIZER_ATTRIBUTES = {
    f"{name}_regularizer"
    for name in ("kernel", "_kernel", "recurrent", "embeddings", "depthwise", "pointwise")
}


def with_mask_of(source: Any, tensor: Any) -> Any:
    """The tensor, marked with the padding mask that `source` carries."""
    masking = "keras.src.backend.common.masking"
    mask = _imported(masking, "get_keras_mask")(source)
    if mask is not None:
        _imported(masking, "set_keras_mask")(tensor, mask)
    return tensor


def with_affine_transform(layer: keras.Layer, function: Callable[..., Any]) -> dict[str, Any]:
    """The attributes, with their values, that make an image layer warp through `function`."""
    return {"backend": _WarpingBackend(_private(layer, "backend"), function)}


class _WarpingBackend:
    """A layer's backend, or a module in it, with another `affine_transform`."""

    def __init__(self, module: Any, function: Callable[..., Any]) -> None:
        self._module, self.affine_transform = module, function

    def __getattr__(self, name: str) -> Any:
        value = getattr(self._module, name)
        return _WarpingBackend(value, self.affine_transform) if name in ("ops", "image") else value


def constructor_arguments(layer: keras.Layer) -> dict[str, Any]:
    """What a layer without `get_config` is saved with. Changes to the dict are saved too."""
    _require(keras.Operation(name="probe"), "_auto_config")
    recorded = vars(layer).get("_auto_config")
    return {} if recorded is None else _private(recorded, "config")


def take_weights(layer: keras.Layer, source: keras.Layer) -> None:
    """Makes a built layer use the very variables of another of the same shape."""
    swaps = dict(zip(map(id, layer.weights), source.weights, strict=True))
    for name, value in vars(layer).items():
        vars(layer)[name] = swaps.get(id(value), value)
    for name in ("_trainable_variables", "_non_trainable_variables"):
        store = _private(layer, name)
        store[:] = [swaps[id(weight)] for weight in store]
    retrack(layer)


def retrack(layer: keras.Layer) -> None:
    """Brings Keras's and PyTorch's indexes of what a layer holds up to date."""
    tracker = _private(layer, "_tracker")
    for name, (_, store) in _private(tracker, "config").items():
        _private(tracker, "stored_ids")[name] = set(map(id, store))
    # PyTorch's is made again when it is next needed.
    vars(layer).get("_modules", {}).pop("_torch_params", None)


# Copying

# What a Functional model knows of its graph, beside `output_names`.
_GRAPH = (
    *("_inputs", "_outputs", "_inputs_struct", "_outputs_struct"),
    *("_nodes", "_nodes_by_depth", "_operations", "_operations_by_depth"),
)
# What a copy of a layer starts without: records of calls, and all that `compile` and `fit` leave.
_EMPTIED = (*_CALL_RECORDS, "_losses", "_losses_override", "_loss_ids")
_RESET = (
    *("train_function", "test_function", "predict_function", "ddp_model", "_functional"),
    *("loss", "_compile_loss", "_compile_metrics", "_loss_tracker", "_eval_epoch_iterator"),
)
_DROPPED = (
    *(*_GRAPH, "_tracker", "_torch_params", "_backend_generators", "optimizer", "history"),
    *("_compile_config", "_compiled_trainable_state", "_jax_state", "_kerasreg_sampler"),
    # TensorFlow's own tracking, which it sets up again.
    *("_self_unconditional_checkpoint_dependencies", "_self_unconditional_dependency_names"),
    *("_self_unconditional_deferred_dependencies", "_self_update_uid"),
    *("_self_name_based_restores", "_self_saveable_object_factories"),
)
_STORES = ("trainable_variables", "non_trainable_variables", "layers", "metrics", "seed_generators")


def bookkeeping_classes() -> tuple[type, ...]:
    """Keras's helper objects that belong to one layer or metric, and so must be copied with it."""
    return (
        _imported("keras.src.saving.serialization_lib", "SerializableDict"),
        _imported("keras.src.utils.tracking", "Tracker"),
    )


def fill_layer(new: keras.Layer, old: keras.Layer, copy: Callable[[Any], Any]) -> None:
    """Gives a blank layer a copy of each attribute of `old`: uncompiled, and without a graph."""
    _require(old, *_EMPTIED, *(f"_{name}" for name in _STORES), "_initialize_tracker")
    _require(_private(old, "_tracker"), "locked", "_lock_violation_msg")
    if isinstance(old, keras.Model) and old.compiled:
        _require(old, "train_function", "test_function", "predict_function", "_compile_config")
        _require(old, "_compile_loss", "_compile_metrics", "_loss_tracker")
    if keras.backend.backend() == "torch":
        import torch

        torch.nn.Module.__init__(new)
    new._initialize_tracker()
    own = vars(new)
    stores = {f"_{name}": own[f"_{name}"] for name in _STORES}
    state = {**vars(old), **vars(old).get("_modules", {})}
    is_model = isinstance(old, keras.Model)
    for name, value in state.items():
        if name in stores:
            stores[name].extend(copy(list(value)))
        elif name in _EMPTIED:
            own[name] = set() if isinstance(value, set) else []
        elif name in _RESET and is_model:
            own[name] = None
        elif name in vars(old).get("_modules", {}) and name != "_torch_params":
            own["_modules"][name] = copy(value)
        elif name != "_modules" and (name not in _DROPPED or not (is_model or name[0] == "_")):
            own[name] = copy(value)
    retrack(new)
    _track_like(new, old, own.keys() - {*_EMPTIED, *stores})
    if is_model:
        own.update(compiled=False, _jax_state_synced=True)
        if keras.backend.backend() == "tensorflow":
            import tensorflow as tf

            if tf.distribute.has_strategy():  # The copy's variables are made under it.
                _require(old, "_distribute_strategy")
                own["_distribute_strategy"] = tf.distribute.get_strategy()
    new._tracker.locked = old._tracker.locked
    new._tracker._lock_violation_msg = old._tracker._lock_violation_msg


def _track_like(layer: keras.Layer, source: keras.Layer, names: Iterable[str]) -> None:
    """TensorFlow finds what to checkpoint and export only among attributes that it saw set."""
    listed = list(layer._non_trainable_variables)
    for name in vars(source).get("_self_unconditional_dependency_names", {}).keys() & names:
        super(keras.Layer, layer).__setattr__(name, vars(layer).pop(name))
    # Setting them also makes weights of variables that Keras keeps apart, such as an RNN's state.
    layer._non_trainable_variables[:] = listed
    retrack(layer)


def copy_variable(old: keras.Variable) -> keras.Variable:
    """A variable with the same value and path. Optimizers and layouts are assigned by path."""
    with contextlib.ExitStack() as stack:
        for name in old.path.split("/")[:-1]:
            stack.enter_context(keras.name_scope(name))
        new = keras.Variable(
            old.numpy(),
            shape=old.shape,
            dtype=old.dtype,
            trainable=old.trainable,
            autocast=_private(old, "_autocast"),
            aggregation=old.aggregation,
            name=old.name,
        )
    new.overwrite_with_gradient = old.overwrite_with_gradient
    return new


def take_graph(model: keras.Model, source: keras.Model) -> None:
    """Makes a model of any class run the graph of a plain one of its kind."""
    own = vars(model)
    _require(
        source, "_layers", *(["_functional"] if isinstance(model, keras.Sequential) else _GRAPH)
    )
    if isinstance(model, keras.Sequential):
        # Not the list that Keras adds each attribute to, which a Sequential leaves unused.
        own["_layers"] = list(source._layers)
        own.pop("_functional", None)
        own.get("_modules", own)["_functional"] = source._functional
        _track_like(model, source, ["_functional"])
    else:
        replaced = {id(layer) for layer in (*own.get("_operations", ()), *source._layers)}
        others = [x for x in model._layers if id(x) not in replaced]
        own.update({name: vars(source)[name] for name in (*_GRAPH, "output_names")})
        _track_like(model, source, _GRAPH)
        inputs = keras.layers.InputLayer
        model._layers[:] = [*source._layers, *(x for x in others if not isinstance(x, inputs))]
    retrack(model)


def compile_arguments(model: keras.Model) -> dict[str, Any]:
    """The objects given to `compile`. `get_compile_config` raises on any it cannot serialise."""
    return dict(_private(_private(model, "_compile_config"), "config"))
