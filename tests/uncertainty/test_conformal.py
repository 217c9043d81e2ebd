import keras
import numpy as np
import pandas as pd
import pytest
from keras import layers as kl
from scipy import special
from setups import dataset
from support import normal

from kerasreg import predict_mc


def line(kernel, activation=None, rate=0.2):
    dense = kl.Dense(kernel.shape[1], activation, use_bias=False)
    model = keras.Sequential([keras.Input(kernel.shape[:1]), kl.Dropout(rate), dense])
    dense.kernel.assign(kernel)
    return model


def sample(model, x, data, **options):
    return predict_mc(model, x, 20, calibration_data=data, verbose=0, seed=0, **options)


def test_intervals_cover_where_the_spread_does_not():
    x = normal(6000, 1)
    y = x * [1, 1] + normal(6000, 2, seed=1) * (0.3 + np.abs(x)) * [1, 10]
    result = sample(line(np.ones((1, 2))), x[2000:], (x[:2000], y[:2000]))
    assert (np.abs(y[2000:] - result.mean) < 1.645 * result.std).mean(axis=0).max() < 0.7
    for coverage in (0.5, 0.9):
        low, high = result.interval(coverage)
        covered = ((low <= y[2000:]) & (y[2000:] <= high)).mean(axis=0)
        np.testing.assert_allclose(covered, coverage, atol=0.03)
    assert np.corrcoef((high - low)[:, 0], result.std[:, 0])[0, 1] > 0.99
    constant = 2 * np.quantile(np.abs(y - x), 0.9, axis=0)
    assert ((high - low).mean(axis=0) < constant).all()


def test_the_bound_is_the_finite_sample_rank():
    # With no spread, the 19 misses are 1 to 19, and rank `ceil(20 * coverage)` is the answer.
    x, y = np.zeros((19, 1)), pd.Series(np.arange(1.0, 20))
    result = sample(line(np.ones((1, 1))), x[:2], (x, y))
    for coverage, radius in ((0.5, 10), (0.9, 18), (0.91, 19), (0.95, 19)):
        np.testing.assert_array_equal(result.interval(coverage)[1], [[radius]] * 2)
    with pytest.raises(ValueError, match=r"at least 24 calibration examples.* has 19"):
        result.interval(0.96)
    with pytest.raises(ValueError, match="`coverage`"):
        result.interval(90)
    with pytest.raises(ValueError, match=r"Use `.interval"):
        result.label_sets(0.9)


@pytest.mark.parametrize("form", ["sparse", "one-hot", "logits", "shuffled dataset"])
def test_label_sets_cover(form):
    x = 1.5 * normal(5000, 4)
    y = (x + np.random.default_rng(1).gumbel(size=x.shape)).argmax(axis=1)
    # The model is far too sure of itself.
    model = line(3 * np.eye(4), None if form == "logits" else "softmax")
    if form == "logits":
        model.compile(loss=keras.losses.SparseCategoricalCrossentropy(from_logits=True))
    data = x[:1500], np.eye(4)[y[:1500]] if form == "one-hot" else y[:1500]
    if form == "shuffled dataset":
        data = dataset(data, 500).shuffle(3)
    result = sample(model, x[1500:], data)
    sets = result.label_sets(0.9)
    assert sets[np.arange(3500), y[1500:]].mean() == pytest.approx(0.9, abs=0.025)
    assert 1.5 < sets.sum(axis=1).mean() < 2.6
    with pytest.raises(ValueError, match=r"Use `.label_sets"):
        result.interval(0.9)


@pytest.mark.parametrize("labels", [1, 3])
def test_label_sets_of_sigmoids(labels):
    x = 2 * normal(5000, labels)
    y = np.random.default_rng(1).random(x.shape) < special.expit(x)
    result = sample(line(np.eye(labels), "sigmoid"), x[1500:], (x[:1500], y[:1500]))
    truth = np.hstack([~y, y]) if labels == 1 else y
    covered = (result.label_sets(0.9) >= truth[1500:]).all(axis=1)
    assert covered.mean() == pytest.approx(0.9, abs=0.025)


def test_a_regression_and_a_classifier_in_one_model():
    inputs = keras.Input((3,))
    hidden = kl.Dropout(0.2)(inputs)
    outputs = [kl.Dense(1, name="size")(hidden), kl.Dense(3, name="kind")(hidden)]
    model = keras.Model(inputs, outputs)
    cross_entropy = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
    model.compile(loss={"kind": cross_entropy, "size": "mse"})
    x, size, kind = normal(900, 3), 9 * normal(900, 1, seed=1), np.arange(900) % 3
    result = sample(model, x, (x, {"kind": kind, "size": size}))
    (low, no_low), (high, _) = result.interval(0.8)
    no_sets, sets = result.label_sets(0.8)
    assert no_low is None and no_sets is None
    assert ((low <= size) & (size <= high)).mean() == pytest.approx(0.8, abs=0.03)
    assert sets[np.arange(900), kind].mean() == pytest.approx(0.8, abs=0.03)


def test_bad_calibration_data_is_named():
    model, x = line(np.eye(2), "softmax"), normal(12, 2)
    with pytest.raises(ValueError, match="calibration_data="):
        sample(model, x, None).label_sets(0.9)
    for data, message in (
        ((x, np.arange(12)), "labels from 0 to 11"),
        ((x, np.full(12, np.nan)), "finite"),
        ((x, np.zeros(11)), "one length"),
        ((x, np.zeros((12, 3))), "does not fit"),
        ((x,), r"must be `\(x, y\)`"),
        (x, "Invalid `calibration_data`"),
    ):
        with pytest.raises(ValueError, match=message):
            sample(model, x, data)
