import numpy as np
import pytest
from scipy import optimize, special
from sklearn.metrics import log_loss

from kerasreg.callbacks.scoring.temperature import fit_temperature


@pytest.mark.parametrize("overconfidence", [1.5, 4, 40])
@pytest.mark.parametrize("one_hot", [False, True])
def test_it_finds_the_minimum(overconfidence, one_hot):
    rng = np.random.default_rng(0)
    honest, weights = 2 * rng.normal(size=(600, 4)), rng.random(600)
    labels = (honest + rng.gumbel(size=honest.shape)).argmax(axis=1)
    logits = overconfidence * honest

    def loss(t):
        return log_loss(labels, special.softmax(logits / t, axis=1), sample_weight=weights)

    best = optimize.minimize_scalar(loss, bounds=(1, 100), method="bounded")
    found = fit_temperature(
        logits, np.eye(4)[labels] if one_hot else labels, weights / weights.sum()
    )
    assert found == pytest.approx((best.x, best.fun), rel=1e-3)


def test_separated_data_is_not_sharpened():
    assert fit_temperature(np.eye(3), np.arange(3), np.ones(3))[0] == 1


def test_nan_logits_score_nan():
    assert np.isnan(fit_temperature(np.full((2, 2), np.nan), np.arange(2), np.ones(2))[1])
