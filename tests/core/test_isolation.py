import numpy as np
import pytest

from kerasreg._core.isolation import for_another_reader


@pytest.mark.parametrize("is_cached", [False, True])
def test_reading_a_copy_leaves_a_datasets_shuffles_alone(is_cached):
    import tensorflow as tf

    def passes(is_read):
        tf.random.set_seed(0)
        shuffled = tf.data.Dataset.range(20).shuffle(20).batch(20)
        list(shuffled)  # As a preprocessing layer's `adapt` does.
        dataset = shuffled.cache() if is_cached else shuffled
        if is_read:
            (batch,) = for_another_reader(dataset, steps=None, is_training=True)
            assert sorted(batch.numpy()) == list(range(20))
        return [batch.numpy() for _ in range(2) for batch in dataset]

    np.testing.assert_array_equal(passes(is_read=True), passes(is_read=False))
