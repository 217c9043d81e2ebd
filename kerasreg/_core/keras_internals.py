"""Every use of private or undocumented API. Each has a test that fails when Keras changes it."""

import contextlib
import functools
import inspect
import os
import shutil
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import keras
from keras.src.backend.common import global_state, masking
from keras.src.saving.serialization_lib import SerializableDict
from keras.src.utils.tracking import Tracker


def running_fit_arguments(model: Any) -> dict[str, Any] | None:
    """The local variables of the innermost `fit` that is running on `model`, if one is.

    They hold `fit`'s arguments under their public names. `validation_split` has been applied, a
    KerasHub task has preprocessed the data, and `callbacks` is a `CallbackList`.
    """
    for names in _running("fit"):
        if names.get("self") is model and "validation_data" in names:
            return dict(names)
    return None


def loss_function(loss: Any) -> Any:
    """The function inside one of Keras's loss objects. Any other loss is returned as it is."""
    return getattr(loss, "fn", loss)


def losses_being_computed() -> list[tuple[Any, Any, Any]]:
    """Each compiled loss of the `compute_loss` that is running, with its targets and outputs."""
    for names in _running("compute_loss"):
        compiled = getattr(names.get("self"), "_compile_loss", None)
        if compiled is not None and compiled.built and "y_pred" in names:
            return [
                (
                    loss_function(part.loss),
                    *(_follow(part.path, names.get(name)) for name in ("y", "y_pred")),
                )
                for part in compiled._flat_losses
            ]
    return []


def _running(function: str) -> Iterator[dict[str, Any]]:
    """The local variables of each running function of this name, innermost first."""
    frame = inspect.currentframe()
    while frame is not None:
        if frame.f_code.co_name == function:
            yield frame.f_locals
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
    return model._compile_loss._user_loss_weights is not None


def chosen_cross_entropy(model: keras.Model) -> Any:
    """The function that Keras took `loss="crossentropy"` to mean. None before it has seen data."""
    chosen = model._compile_loss._flat_losses
    return chosen[0].loss.fn if chosen else None


def dataset_stages(dataset: Any) -> list[Any]:
    """A `tf.data` dataset and all those that it is made from."""
    return [dataset, *(stage for item in dataset._inputs() for stage in dataset_stages(item))]


def is_lost(variable: keras.Variable) -> bool:
    """Whether an interrupted JAX step took the variable's value and did not hand it back."""
    if keras.backend.backend() != "jax":
        return False
    return variable._value is None or variable._value.is_deleted()


@contextlib.contextmanager
def values_at_hand(variables: Iterable[keras.Variable]) -> Iterator[None]:
    """In a JAX step the values are in the step's scope, but shape inference opens its own."""
    emptied = [(v, v.value) for v in variables if v._value is None and v._initializer is None]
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


def back_up_atomically(backup: keras.callbacks.BackupAndRestore, epoch: int, logs: Any) -> None:
    """`backup.on_epoch_end`, which by itself leaves half a file when it is killed."""
    paths = backup._weights_path, backup._training_metadata_path
    spares = backup._prev_weights_path, backup._prev_training_metadata_path
    partials = [os.path.join(backup.backup_dir, f"partial.{os.path.basename(p)}") for p in paths]
    keeps_spares, backup.double_checkpoint = backup.double_checkpoint, False
    for path, spare, partial in zip(paths, spares, partials):
        if keeps_spares and os.path.exists(path):
            os.replace(shutil.copy(path, partial), spare)
    backup._weights_path, backup._training_metadata_path = partials
    try:
        backup.on_epoch_end(epoch, logs)
    finally:
        backup._weights_path, backup._training_metadata_path = paths
        backup.double_checkpoint = keeps_spares
    for partial, path in zip(partials, paths):
        os.replace(partial, path)


# Calls and graphs

_CALL_CONTEXT = "current_call_ctx"


def inherited_training() -> bool | None:
    """The `training` flag that Keras would hand to a layer called now."""
    context = global_state.get_global_attribute(_CALL_CONTEXT)
    return None if context is None else context.get_value("training")


@contextlib.contextmanager
def restored_training() -> Iterator[None]:
    """A `training` flag that is given inside does not reach the layers that are called after."""
    training = inherited_training()
    try:
        yield
    finally:
        context = global_state.get_global_attribute(_CALL_CONTEXT)
        if context is not None:
            context.set_value("training", training)


@contextlib.contextmanager
def own_call_context() -> Iterator[None]:
    """Layers called inside neither inherit a `training` flag nor leak one to later layers."""
    outer = global_state.get_global_attribute(_CALL_CONTEXT)
    global_state.set_global_attribute(_CALL_CONTEXT, None)
    try:
        yield
    finally:
        global_state.set_global_attribute(_CALL_CONTEXT, outer)


@functools.cache
def graphs_keep_training_flags() -> bool:
    """Until 3.16 a graph noted each layer's default flag, and overrode all of them when it ran."""
    history = keras.layers.Dropout(0, name="probe")(
        keras.KerasTensor((1,), name="x")
    )._keras_history
    return "training" not in history.operation._inbound_nodes[0].arguments.kwargs


def producer(tensor: keras.KerasTensor) -> tuple[Any, list[keras.KerasTensor]]:
    """The operation that made a symbolic tensor, if any, and the tensors that it took."""
    history = getattr(tensor, "_keras_history", None)
    if history is None:
        return None, []
    return history.operation, history.operation._inbound_nodes[history.node_index].input_tensors


def is_optional(model_input: keras.KerasTensor) -> bool:
    return bool(getattr(producer(model_input)[0], "optional", False))


@contextlib.contextmanager
def forgotten_calls(operations: Iterable[Any]) -> Iterator[None]:
    """Drops the record that Keras keeps of each symbolic call made inside."""
    records = [nodes for op in operations for nodes in (op._inbound_nodes, op._outbound_nodes)]
    lengths = list(map(len, records))
    try:
        yield
    finally:
        for nodes, length in zip(records, lengths):
            del nodes[length:]


def seed_generators(layer: keras.Layer) -> list[keras.random.SeedGenerator]:
    """The layer's own list. JAX's trainer carries the state of whatever is in it."""
    return layer._seed_generators


def seed_states(layer: keras.Layer) -> list[keras.Variable]:
    """The variables of every `SeedGenerator` in the layer, at any depth."""
    return [variable for variable in layer.variables if variable.name == "seed_generator_state"]


def is_keras_subclass(layer: keras.Layer) -> bool:
    """Whether the layer is, or extends, one of Keras's concrete layers."""
    stock = (cls for cls in type(layer).__mro__ if cls.__module__.startswith("keras.src.layers."))
    return next(stock) is not keras.Layer


# Setting these attributes to these values switches gradient checkpointing off for a layer.
NO_REMAT = {"_remat_mode": None}
# Where attention and recurrent layers keep their dropout rates.
RATE_ATTRIBUTES = ("dropout", "_dropout", "recurrent_dropout")


# Optimizers

# The method that tells an optimizer whether to decay a variable.
DECAY_TEST = "_use_weight_decay"


class FusedUpdate:
    """For an optimizer that must see each update. PyTorch's do them all without `update_step`."""

    is_fused = keras.backend.backend() == "torch"

    def around_update(self, variables: list[Any], update: Callable[[], None]) -> None:
        """Runs `update`, which changes these variables."""
        raise NotImplementedError

    def update_step(self, gradient: Any, variable: Any, learning_rate: Any) -> None:
        stock = super().update_step  # type: ignore[misc]
        update = functools.partial(stock, gradient, variable, learning_rate)
        self.around_update([] if self.is_fused else [variable], update)

    def _backend_update_step(self, grads: Any, variables: list[Any], learning_rate: Any) -> None:
        stock = super()._backend_update_step  # type: ignore[misc]
        update = functools.partial(stock, grads, variables, learning_rate)
        self.around_update(variables if self.is_fused else [], update)


def variable_index(optimizer: Any, variable: Any) -> int:
    return int(optimizer._get_variable_index(variable))


def variable_key(optimizer: Any, variable: Any) -> Any:
    """What tells variables apart, also where TensorFlow has unwrapped or mirrored them."""
    return optimizer._var_key(variable)


def optimizer_config(optimizer: Any, get_config: Any = None) -> dict[str, Any]:
    """The config with the schedule itself in it: a user's own may not survive serialisation."""
    get_config = get_config or optimizer.get_config
    schedule = optimizer._learning_rate
    if isinstance(schedule, keras.Variable) or not callable(schedule):
        return get_config()
    vars(optimizer)["_learning_rate"] = None
    try:
        return {**get_config(), "learning_rate": schedule}
    finally:
        vars(optimizer)["_learning_rate"] = schedule


def decay_exclusions(optimizer: Any) -> tuple[set[Any], str | None]:
    """The keys and name pattern given to `exclude_from_weight_decay`. The config has neither."""
    pattern = getattr(optimizer, "_exclude_from_weight_decay_pattern", None)
    keys = set(getattr(optimizer, "_exclude_from_weight_decay", ()))
    return keys, None if pattern is None else pattern.pattern


def set_decay_exclusions(optimizer: Any, keys: set[Any], pattern: str | None) -> None:
    optimizer.exclude_from_weight_decay(var_names=None if pattern is None else [pattern])
    optimizer._exclude_from_weight_decay = keys


def optimizer_map(multi_optimizer: Any) -> Any:
    """The `OptimizerMap` or function that gives each variable its optimizer."""
    return multi_optimizer._optimizer_map


# Layers' own attributes

# Where Keras's layers keep the regularizers of their kernels. Attention adds an underscore.
KERNEL_REGULARIZER_ATTRIBUTES = {
    f"{name}_regularizer"
    for name in ("kernel", "_kernel", "recurrent", "embeddings", "depthwise", "pointwise")
}


def with_mask_of(source: Any, tensor: Any) -> Any:
    """The tensor, marked with the padding mask that `source` carries."""
    mask = masking.get_keras_mask(source)
    if mask is not None:
        masking.set_keras_mask(tensor, mask)
    return tensor


def constructor_arguments(layer: keras.Layer) -> dict[str, Any]:
    """What a layer without `get_config` is saved with. Changes to the dict are saved too."""
    recorded = vars(layer).get("_auto_config")
    return {} if recorded is None else recorded.config


def take_weights(layer: keras.Layer, source: keras.Layer) -> None:
    """Makes a built layer use the very variables of another of the same shape."""
    swaps = dict(zip(map(id, layer.weights), source.weights, strict=True))
    for name, value in vars(layer).items():
        vars(layer)[name] = swaps.get(id(value), value)
    for store in (layer._trainable_variables, layer._non_trainable_variables):
        store[:] = [swaps[id(weight)] for weight in store]
    retrack(layer)


def retrack(layer: keras.Layer) -> None:
    """Brings Keras's and PyTorch's indexes of what a layer holds up to date."""
    for name, (_, store) in layer._tracker.config.items():
        layer._tracker.stored_ids[name] = set(map(id, store))
    # PyTorch's is made again when it is next needed.
    vars(layer).get("_modules", {}).pop("_torch_params", None)


# Copying

# What a Functional model knows of its graph, beside `output_names`.
_GRAPH = (
    *("_inputs", "_outputs", "_inputs_struct", "_outputs_struct"),
    *("_nodes", "_nodes_by_depth", "_operations", "_operations_by_depth"),
)
# What a copy of a layer starts without: records of calls, and all that `compile` and `fit` leave.
_EMPTIED = ("_inbound_nodes", "_outbound_nodes", "_losses", "_losses_override", "_loss_ids")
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
# Objects of Keras's that belong to one layer or metric.
BOOKKEEPING = (SerializableDict, Tracker)
_STORES = ("trainable_variables", "non_trainable_variables", "layers", "metrics", "seed_generators")


def fill_layer(new: keras.Layer, old: keras.Layer, copy: Callable[[Any], Any]) -> None:
    """Gives a blank layer a copy of each attribute of `old`: uncompiled, and without a graph."""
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
            autocast=old._autocast,
            aggregation=old.aggregation,
            name=old.name,
        )
    new.overwrite_with_gradient = old.overwrite_with_gradient
    return new


def take_graph(model: keras.Model, source: keras.Model) -> None:
    """Makes a model of any class run the graph of a plain one of its kind."""
    own = vars(model)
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
    return dict(model._compile_config.config)
