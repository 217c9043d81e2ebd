"""Every use of private or undocumented API. Each has a test that fails when Keras changes it."""

import contextlib
import inspect
import os
import shutil
from collections.abc import Iterator
from typing import Any

import keras


def running_fit_arguments(model: Any) -> dict[str, Any] | None:
    """The local variables of the innermost `fit` that is running on `model`, if one is.

    They hold `fit`'s arguments under their public names. `validation_split` has been applied, a
    KerasHub task has preprocessed the data, and `callbacks` is a `CallbackList`.
    """
    frame = inspect.currentframe()
    while frame is not None:
        if frame.f_code.co_name == "fit":
            names = frame.f_locals
            if names.get("self") is model and "validation_data" in names:
                return dict(names)
        frame = frame.f_back
    return None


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
