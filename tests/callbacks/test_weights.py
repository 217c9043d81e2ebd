import keras
import numpy as np
import pytest
from setups import TRAIN, VAL, compiled, mlp
from support import assert_same_weights

from kerasreg.callbacks import EarlyStopping
from kerasreg.callbacks.weights import copy_weights, put_weights


@pytest.mark.parametrize("at_a_time", [100, 10**6])
def test_copies_share_a_frozen_kernel_until_it_changes(at_a_time, monkeypatch):
    monkeypatch.setattr("kerasreg.callbacks.weights._NUMBERS_AT_A_TIME", at_a_time)
    model = mlp(trainable=False)
    first = copy_weights(model)
    assert [a is b for a, b in zip(copy_weights(model, first), first)] == [True] + [False] * 3
    changed = first[0].copy()
    changed[-1, -1] += 1
    model.weights[0].assign(changed)
    np.testing.assert_array_equal(copy_weights(model, first)[0], changed)
    put_weights(model, first)
    assert_same_weights(model.get_weights(), first)


def test_a_frozen_kernel_that_a_callback_changes_is_restored():
    model, stop = compiled(mlp(trainable=False)), EarlyStopping()
    kernel = model.weights[0]
    before = kernel.numpy()
    spoil = keras.callbacks.LambdaCallback(lambda epoch, _: kernel.assign(before * (epoch < 2)))
    model.fit(*TRAIN, validation_data=VAL, epochs=3, verbose=0, callbacks=[spoil, stop])
    np.testing.assert_array_equal(kernel.numpy(), before)
    assert model.evaluate(*VAL, verbose=0) == pytest.approx(stop.best, rel=1e-5)
