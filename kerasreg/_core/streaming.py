"""The calls to `fit` that `tune` and `select_features` make for the user: checked, and fast.

On TensorFlow, `fit` builds a new iterator for each epoch and returns to Python after each batch,
which on a small table takes several times as long as the arithmetic.
"""

import contextlib
import difflib
import inspect
import logging
import math
import random
from collections.abc import Iterator
from typing import Any

import keras
import numpy as np

from kerasreg._core.anatomy import is_stock
from kerasreg._core.batches import KERAS_BATCH_SIZE, map_arrays
from kerasreg._core.keras_internals import forget_compiled_steps
from kerasreg._core.replicas import replica_count

# Beyond this there is little to gain, and Ctrl-C would wait for a long epoch to end.
_MOST_BYTES = 2**25
_BATCH_HOOKS = ("on_batch_begin", "on_batch_end", "on_train_batch_begin", "on_train_batch_end")


def check_fit_arguments(function: str, model: keras.Model, arguments: dict[str, Any]) -> None:
    """Refuses now, before a long search, the names that `fit` would refuse after it."""
    known = inspect.signature(model.fit).parameters
    if any(parameter.kind is parameter.VAR_KEYWORD for parameter in known.values()):
        return
    for name in sorted(arguments.keys() - known.keys()):
        hint = "".join(f" Did you mean `{n}`?" for n in difflib.get_close_matches(name, known, 1))
        raise TypeError(f"`{name}` is not an argument of `{function}` or of `fit`.{hint}")


@contextlib.contextmanager
def streamed(model: keras.Model, arguments: dict[str, Any]) -> Iterator[dict[str, Any]]:
    """Yields arguments for `fit` that give the same batches, each epoch in one call."""
    parts = tuple(arguments[name] for name in ("x", "y", "sample_weight"))
    if not (_suits(model, arguments) and _are_small_arrays(parts)):
        yield arguments
        return
    import tensorflow as tf

    x, y, weights = parts
    # On a dataset, `class_weight` cannot read boolean labels.
    y = map_arrays(lambda labels: labels.astype("int32") if labels.dtype == bool else labels, y)
    data = _for_tensorflow(keras.utils.pack_x_y_sample_weight(x, y, weights))
    count = len(keras.tree.flatten(data)[0])
    batch_size = arguments.get("batch_size") or KERAS_BATCH_SIZE
    steps = math.ceil(count / batch_size)
    seed = random.getrandbits(31) if arguments.get("shuffle", True) else None
    whole_epochs = _WholeEpochs(model.steps_per_execution, steps)
    model.steps_per_execution = steps
    if not model.optimizer.built:
        # TensorFlow traces a function twice if it creates variables.
        model.optimizer.build(model.trainable_variables)
    tf.get_logger().addFilter(_is_no_false_alarm)
    try:
        yield {
            **arguments,
            **dict.fromkeys(("y", "sample_weight", "batch_size")),
            "x": _epochs_of(data, batch_size, arguments["epochs"], seed),
            "steps_per_epoch": steps,
            "validation_batch_size": arguments.get("validation_batch_size") or batch_size,
            "shuffle": False,
            "callbacks": [whole_epochs, *arguments["callbacks"]],
        }
    finally:
        tf.get_logger().removeFilter(_is_no_false_alarm)
        model.steps_per_execution = whole_epochs.own
        forget_compiled_steps(model, "train")


def _epochs_of(data: Any, batch_size: int, epochs: int, seed: int | None) -> Any:
    """A dataset of every epoch's batches, shuffled unless `seed` is None.

    The order depends on the seed alone. That of `Dataset.shuffle` changes whenever a callback
    takes a sample, and with how far the sample's reader had prefetched.
    """
    import tensorflow as tf

    tensors = tf.nest.map_structure(tf.constant, data)
    count = len(keras.tree.flatten(data)[0])
    steps = math.ceil(count / batch_size)

    @tf.autograph.experimental.do_not_convert
    def rows_of(epoch: Any) -> Any:
        order = tf.range(count)
        if seed is not None:
            order = tf.random.experimental.stateless_shuffle(order, tf.stack([seed, epoch]))
        # The last batch is filled up with -1.
        padded = tf.pad(order, [[0, steps * batch_size - count]], constant_values=-1)
        return tf.reshape(padded, (steps, batch_size))

    @tf.autograph.experimental.do_not_convert
    def batch_of(padded: Any) -> Any:
        rows = padded[: tf.math.count_nonzero(padded + 1, dtype="int32")]
        return tf.nest.map_structure(lambda tensor: tf.gather(tensor, rows), tensors)

    batches = tf.data.Dataset.range(epochs).map(rows_of).unbatch().map(batch_of)
    return batches.apply(tf.data.experimental.assert_cardinality(epochs * steps))


class _WholeEpochs(keras.callbacks.Callback):
    """Raises `steps_per_execution` only for training: it makes `evaluate` slow to trace."""

    def __init__(self, own: int, steps: int) -> None:
        super().__init__()
        self.own, self._steps = own, steps

    def on_epoch_begin(self, epoch: int, logs: Any = None) -> None:
        self.model.steps_per_execution = self._steps

    def on_epoch_end(self, epoch: int, logs: Any = None) -> None:
        self.model.steps_per_execution = self.own

    def on_train_begin(self, logs: Any = None) -> None:
        self.model.steps_per_execution = self.own


def _is_no_false_alarm(record: logging.LogRecord) -> bool:
    """TensorFlow takes each new model's first trace for a retrace of the last model's function."""
    return "triggered tf.function retracing" not in record.getMessage()


def _suits(model: keras.Model, arguments: dict[str, Any]) -> bool:
    if keras.backend.backend() != "tensorflow" or model.run_eagerly or replica_count() > 1:
        return False
    hooks = (getattr(type(c), name) for c in arguments["callbacks"] for name in _BATCH_HOOKS)
    is_plain_fit = is_stock(type(model).fit) and not arguments.get("steps_per_epoch")
    return is_plain_fit and model.built and all(map(is_stock, hooks))


def _are_small_arrays(parts: tuple[Any, ...]) -> bool:
    arrays = keras.tree.flatten([part for part in parts if part is not None])
    if not all(isinstance(part, np.ndarray) and part.dtype.kind in "biuf" for part in arrays):
        return False
    return sum(part.nbytes for part in arrays) <= _MOST_BYTES


def _for_tensorflow(data: Any) -> Any:
    def cast(part: np.ndarray) -> np.ndarray:
        return part.astype(keras.config.floatx(), copy=False) if part.dtype.kind == "f" else part

    return keras.tree.lists_to_tuples(keras.tree.map_structure(cast, data))
