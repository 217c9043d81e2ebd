import keras
import numpy as np
import pytest
from scipy import optimize, special
from support import normal, numpy

from kerasreg._core.compiled_loss import CompiledLoss

RNG = np.random.default_rng(0)
CLASSES = RNG.choice(3, 60, p=[0.6, 0.3, 0.1])
LOSSES = {
    "sparse": (keras.losses.SparseCategoricalCrossentropy(), CLASSES, special.softmax),
    "categorical": (
        keras.losses.CategoricalCrossentropy(label_smoothing=0.2),
        np.eye(3)[CLASSES],
        special.softmax,
    ),
    "binary": (
        keras.losses.BinaryCrossentropy(label_smoothing=0.1),
        1.0 * (RNG.random((60, 3)) < [0.1, 0.5, 0.7]),
        special.expit,
    ),
    "squared": (keras.losses.MeanSquaredError(), np.exp(normal(60, 3)), np.asarray),
    "absolute": (keras.losses.MeanAbsoluteError(), np.exp(normal(60, 3)), np.asarray),
}


@pytest.mark.parametrize("kind", LOSSES)
def test_the_best_constant_is_what_a_search_with_keras_loss_finds(kind):
    loss, labels, activate = LOSSES[kind]
    weights = np.random.default_rng(1).exponential(size=60) * (1 + CLASSES)
    model = keras.Sequential([keras.Input((1,)), keras.layers.Dense(3)])
    model.compile(loss=loss)

    def of(values):
        constant = np.tile(activate(values), (60, 1)).astype("float32")
        return np.average(numpy(loss.call(labels.astype("float32"), constant)), weights=weights)

    options = {"xtol": 1e-2, "ftol": 1e-4}
    lowest = optimize.minimize(of, np.zeros(3), method="Powell", options=options).fun
    assert CompiledLoss.of(model).of_constant(labels, weights) == pytest.approx(lowest, rel=3e-3)
