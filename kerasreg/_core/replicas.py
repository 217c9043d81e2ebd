"""Where we are inside a `tf.distribute` strategy or a trace, which Keras does not say."""

import contextlib

import keras

from kerasreg._core.tensors import Tensor


def replica_count() -> int:
    """How many replicas run this step. JAX shards one global batch, so it has one."""
    if keras.backend.backend() != "tensorflow":
        return 1
    import tensorflow as tf

    return int(tf.distribute.get_strategy().num_replicas_in_sync)


def replica_id() -> Tensor:
    if replica_count() == 1:
        return 0
    import tensorflow as tf

    context = tf.distribute.get_replica_context()
    return 0 if context is None else context.replica_id_in_sync_group


def eagerly() -> contextlib.AbstractContextManager[None]:
    """Computes at once, even while a function is being traced."""
    if keras.backend.backend() == "tensorflow":
        import tensorflow as tf

        return tf.init_scope()
    if keras.backend.backend() == "jax":
        import jax

        return jax.ensure_compile_time_eval()
    return contextlib.nullcontext()
