import keras
import numpy as np
import pandas as pd
import pytest
from keras import layers as kl
from scipy import special
from setups import dataset
from support import normal

from kerasreg import predict_mc
from kerasreg.uncertainty.conformal import Conformal
from kerasreg.uncertainty.moments import Summary
from kerasreg.uncertainty.readings import Reading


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
    overall = sample(line(np.ones((1, 2))), x[2000:], (x[:2000], y[:2000]), by_group=False)
    assert (
        np.corrcoef(overall.interval(0.9)[1][:, 0] - result.mean[:, 0], result.std[:, 0])[0, 1]
        > 0.99
    )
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
        ((np.where(x == x[5, 1], np.nan, x), np.zeros(12)), "row 5 of"),
        ((x, np.zeros(11)), "one length"),
        ((x, np.zeros((12, 3))), "does not fit"),
        ((x,), r"must be `\(x, y\)`"),
        (x, "Invalid `calibration_data`"),
    ):
        with pytest.raises(ValueError, match=message):
            sample(model, x, data)


def summary(mean, binary=False, is_classifier=True):
    return Summary(Reading(binary), mean, np.zeros_like(mean), mean if is_classifier else None)


def mean_coverage(draw, by_group, draws=40):
    """By group, and then over all, for 1,000 calibration rows and 2,000 new ones in each draw."""
    rng, shares = np.random.default_rng(0), []
    for _ in range(draws):
        covered, group = draw(rng, by_group)
        shares.append([*(covered[group == g].mean() for g in np.unique(group)), covered.mean()])
    return np.mean(shares, axis=0)


def classes_with(shares):
    def draw(rng, by_group):
        logits = rng.normal(size=(3000, len(shares))) / 2 + np.log(shares)
        y = (logits + rng.gumbel(size=logits.shape)).argmax(axis=1)
        chances = special.softmax(logits, axis=1)
        conformal = Conformal.of(summary(chances[:1000]), y[:1000], by_group)
        sets = conformal.label_sets(summary(chances[1000:]), 0.9)
        return sets[np.arange(2000), y[1000:]], np.minimum(y[1000:], 2)

    return draw


def prices(rng, by_group):
    predicted = rng.lognormal(size=(3000, 1))
    y = predicted * (1 + 0.2 * rng.normal(size=predicted.shape))
    known, new = (summary(part, is_classifier=False) for part in np.split(predicted, [1000]))
    low, high = Conformal.of(known, y[:1000], by_group).interval(new, 0.9)
    return (low <= y[1000:]) & (y[1000:] <= high), new.mean.argsort(axis=0).argsort(axis=0) // 400


@pytest.mark.parametrize(
    "draw",
    [classes_with([0.92, 0.08]), classes_with([0.5, 0.44, *[0.003] * 20]), prices],
    ids=["a rare class", "classes too small to stand alone", "fifths of the predictions"],
)
def test_each_group_is_covered(draw):
    np.testing.assert_allclose(mean_coverage(draw, by_group=True), 0.905, atol=0.02)
    *groups, average = mean_coverage(draw, by_group=False)
    assert min(groups) < 0.65
    assert average == pytest.approx(0.9, abs=0.01)


def test_a_class_with_too_few_examples_covers_all_that_it_has():
    chances = np.r_[np.linspace(0.001, 0.1, 97), 0.02, 0.2, 0.3][:, None]
    conformal = Conformal.of(summary(chances, binary=True), np.arange(100) >= 97, by_group=True)
    sets = conformal.label_sets(summary(np.array([[0.019], [0.02], [0.5]]), binary=True), 0.9)
    assert sets.tolist() == [[True, False], [True, True], [False, True]]


def test_a_rare_label_among_several_is_covered():
    x = normal(8000, 3) + np.array([1, 1, -3.5], "float32")
    y = np.random.default_rng(1).random(x.shape) < special.expit(x)
    sets = sample(line(np.eye(3), "sigmoid"), x[4000:], (x[:4000], y[:4000])).label_sets(0.9)
    assert sets[y[4000:, 2], 2].mean() > 0.85
    assert (sets >= y[4000:]).all(axis=1).mean() > 0.89


def test_equal_predictions_share_a_band():
    # Sorted targets would bias any band that cut through the tie.
    y, constant = np.arange(1.0, 1000)[:, None], summary(np.zeros((999, 1)), is_classifier=False)
    new = summary(np.array([[-1.0], [0], [1]]), is_classifier=False)
    _, high = Conformal.of(constant, y, by_group=True).interval(new, 0.9)
    np.testing.assert_allclose(high - new.mean, 900)


@pytest.mark.parametrize("ignored", [-1, 0, 255])
def test_ignored_labels_do_not_count(ignored):
    x = 1.5 * normal(3000, 2, 4)
    y = (x + np.random.default_rng(1).gumbel(size=x.shape)).argmax(axis=-1)
    y[::2, 1] = ignored
    model = keras.Sequential([keras.Input((2, 4)), kl.Dropout(0.1), kl.Softmax()])
    model.compile(loss=keras.losses.SparseCategoricalCrossentropy(ignore_class=ignored))
    sets = sample(model, x[1500:], (x[:1500], y[:1500])).label_sets(0.8)
    covered = (sets & (y[1500:, :, None] == np.arange(4))).any(axis=-1)
    for step in range(2):
        assert covered[y[1500:, step] != ignored, step].mean() == pytest.approx(0.8, abs=0.05)


@pytest.mark.parametrize("activation", [None, "softmax"])
def test_a_row_of_nan_spoils_no_other_and_no_rows_give_no_results(activation):
    model, x = line(np.eye(3), activation), normal(60, 3)
    data = x, x.argmax(axis=1) if activation else x
    spoilt = np.where(np.arange(60)[:, None] == 0, np.nan, x)

    def fields(rows):
        result = sample(model, rows, data)
        bounds = [result.label_sets(), result.entropy] if activation else result.interval()
        return [result.mean, result.std, *bounds]

    for clean, with_nan, empty in zip(fields(x), fields(spoilt), fields(x[:0])):
        np.testing.assert_array_equal(with_nan[1:], clean[1:])
        assert with_nan[0].all() if clean.dtype == bool else np.isnan(with_nan[0]).all()
        assert (empty.shape, empty.dtype) == ((0, *clean.shape[1:]), clean.dtype)
