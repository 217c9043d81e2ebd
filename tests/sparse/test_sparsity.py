import keras
import numpy as np
from keras import layers as kl

import kerasreg


def test_zeros_and_dead_parts():
    conv, dense = kl.Conv1D(3, 2, name="conv"), kl.Dense(2)
    wrapped = kerasreg.layers.DropConnect(conv)
    model = keras.Sequential(
        [keras.Input((4, 5)), wrapped, kl.LayerNormalization(), dense, kl.Dense(3), dense]
    )
    kernel = np.ones((2, 5, 3))
    kernel[:, [1, 4]] = kernel[..., 2] = kernel[0, 0] = 0
    conv.kernel.assign(kernel)
    report = kerasreg.sparsity(model)
    first = report.weights[0]
    assert (first.zeros, first.dead_inputs, first.dead_units) == (20, (1, 4), (2,))
    assert report.fraction == 20 / (30 + 6 + 6)
    assert str(report).splitlines()[-1].split() == ["total", "42", "20", "47.6%"]


def test_lora_counts_after_merging():
    dense = kl.Dense(2, kernel_initializer="zeros", lora_rank=1)
    dense.build((None, 3))
    dense.lora_kernel_b.assign([[1.0, 0.0]])
    assert kerasreg.sparsity(dense).fraction == 0.5
