import keras
import numpy as np
import pytest
from keras import ops
from scipy import optimize, special
from sklearn.metrics import log_loss
from support import numpy

from kerasreg._core.compiled_loss import CompiledLoss
from kerasreg.callbacks import EarlyStopping
from kerasreg.callbacks.calibration import KNOTS, STEP, LogitSums, calibrate, knots_around

EVERY_KNOT = len(KNOTS)


def calibrated(logits, labels, weights, may_sharpen=True, at_a_time=EVERY_KNOT):
    loss = CompiledLoss("sparse" if labels.ndim == 1 else "categorical", from_logits=True)
    summer = LogitSums(loss, one_at_a_time=False)
    logits, labels, weights = (
        ops.convert_to_tensor(a.astype("float32")) for a in (logits, labels, weights)
    )

    def measure(knot):
        knots = knots_around(knot, at_a_time)
        inverses = ops.convert_to_tensor(np.float32(STEP ** np.array(knots)))
        return dict(zip(knots, numpy(summer(logits, logits, labels, weights, inverses)["sums"])))

    found = calibrate(measure(0), measure, may_sharpen)
    return found.temperature, found.loss


@pytest.mark.parametrize("overconfidence", [0.3, 1.5, 4, 40, 400])
@pytest.mark.parametrize(("one_hot", "at_a_time"), [(False, 3), (True, EVERY_KNOT)])
def test_it_finds_the_minimum(overconfidence, one_hot, at_a_time):
    rng = np.random.default_rng(0)
    honest, weights = 2 * rng.normal(size=(600, 4)), rng.random(600)
    labels = (honest + rng.gumbel(size=honest.shape)).argmax(axis=1)
    logits = overconfidence * honest

    def loss(t):
        return log_loss(labels, special.softmax(logits / t, axis=1), sample_weight=weights)

    best = optimize.minimize_scalar(loss, bounds=(0.125, 100), method="bounded")
    targets = np.eye(4)[labels] if one_hot else labels
    found = calibrated(logits, targets, weights / weights.mean(), at_a_time=at_a_time)
    assert found == pytest.approx((best.x, best.fun), rel=1e-3)


def test_without_leave_to_sharpen_the_temperature_is_at_least_one():
    assert calibrated(np.eye(3), np.arange(3), np.ones(3), may_sharpen=False)[0] == 1


def test_nan_logits_score_nan():
    assert np.isnan(calibrated(np.full((2, 2), np.nan), np.arange(2), np.ones(2))[1])


def test_a_large_vocabulary_is_calibrated_one_example_at_a_time():
    tokens = np.random.default_rng(0).integers(0, 3, (24, 2))
    head = keras.layers.Dense(5000)
    model = keras.Sequential([keras.Input((2,)), keras.layers.Embedding(3, 4), head])
    loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
    model.compile(keras.optimizers.Adam(0.3), loss)
    stop, val = (
        EarlyStopping(average_weights=False),
        (tokens, np.where(tokens[::-1] > 0, tokens, 9)),
    )
    history = model.fit(tokens, tokens, validation_data=val, epochs=6, verbose=0, callbacks=[stop])
    assert stop.best == pytest.approx(min(history.history["val_calibrated_loss"]), rel=1e-3)
    assert model.evaluate(*val, verbose=0) == pytest.approx(stop.best, rel=1e-5)
    assert stop.best < min(history.history["val_loss"])
