import keras
import numpy as np
import pytest
from sklearn.linear_model import Ridge
from support import gradients, normal, numpy

from kerasreg.regularizers import L1, L2, ElasticNet, GroupLasso

CASES = [
    (L1(0.3), lambda w: 0.3 * np.abs(w).sum()),
    (L2(0.3), lambda w: 0.15 * (w**2).sum()),
    (ElasticNet(0.3, 0.2), lambda w: 0.3 * (0.2 * np.abs(w).sum() + 0.4 * (w**2).sum())),
    (GroupLasso(0.3, axis=-1), lambda w: 0.3 * np.linalg.norm(w, axis=-1).sum()),
]


@pytest.mark.parametrize(("regularizer", "formula"), CASES)
@pytest.mark.parametrize("dtype", ["float32", "float16"])
def test_formulas(regularizer, formula, dtype):
    w = (400 * normal(30, 20)).astype(dtype)
    assert numpy(regularizer(w)) == pytest.approx(formula(w.astype("float64")), rel=1e-5)


@pytest.mark.parametrize(("regularizer", "formula"), CASES)
def test_every_slot_of_a_recurrent_layer(regularizer, formula):
    slots = {f"{s}_regularizer": regularizer for s in ("kernel", "recurrent", "bias", "activity")}
    layer = keras.layers.LSTM(3, **slots)
    outputs = numpy(layer(normal(1, 2, 5)))
    expected = sum(map(formula, layer.get_weights())) + formula(outputs)
    assert numpy(sum(layer.losses)) == pytest.approx(expected, rel=1e-5)


@pytest.mark.parametrize("regularizer", [case[0] for case in CASES])
def test_the_gradient_at_zero_is_zero(regularizer):
    layer = keras.layers.Dense(3, use_bias=False, kernel_initializer="zeros")
    layer.build((None, 2))
    assert (gradients(layer, lambda: regularizer(layer.kernel))[0] == 0).all()


def test_l2_converges_to_ridge():
    x = normal(50, 6)
    y = x @ normal(6, 1, seed=1) + 1 + normal(50, 1, seed=2)
    model = keras.Sequential([keras.Input((6,)), keras.layers.Dense(1, kernel_regularizer=L2(0.8))])
    model.compile(keras.optimizers.SGD(0.2), "mse")
    for _ in range(60):
        model.train_on_batch(x, y)
    ridge = Ridge(alpha=50 * 0.8 / 2).fit(x, y)
    np.testing.assert_allclose(model.get_weights()[0].ravel(), ridge.coef_.ravel(), atol=1e-4)


def test_group_axes_are_checked():
    with pytest.raises(ValueError, match="axis"):
        GroupLasso(0.1, axis=None)
    with pytest.raises(ValueError, match=r"axis.*\(3, 2\)"):
        GroupLasso(0.1, axis=2)(normal(3, 2))
