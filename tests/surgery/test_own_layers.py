"""Each remedy, on a model that holds one of this package's layers."""

import keras
import numpy as np
import pytest
from keras import layers as kl
from support import normal, numpy

from kerasreg import layers, recipe, regularize, regularizers, strip

LAYERS = {
    "ConcreteDropout": lambda: layers.ConcreteDropout(kl.Dense(3), train_size=99),
    "DropBlock2D": lambda: layers.DropBlock2D(0.2, 2),
    "DropConnect": lambda: layers.DropConnect(kl.Conv2D(3, 1), 0.4),
    "DropConnectDense": lambda: layers.DropConnectDense(3, 0.4),
    "StochasticDepth": lambda: layers.StochasticDepth(0.3),
    "TiedDense": lambda: layers.TiedDense(3),
    "VanillaDropout": lambda: layers.VanillaDropout(0.6),
    "VariationalDropoutDense": lambda: layers.VariationalDropoutDense(3, train_size=99),
    "WeightPenalty": lambda: layers.WeightPenalty(kl.Dense(3), keras.regularizers.L2(0.3)),
}
REMEDIES = [
    *({"dropout": rate} for rate in (0.2, 0)),
    *({"dropconnect": rate} for rate in (0.2, 0)),
    {"l2": 0.1, "feature_penalty": 0.1},
    {"feature_penalty": 0.1},
]
X = np.ones((64, 2, 2, 3), "float32")


def linear_network(layer):
    """With positive weights and no activation, the mean training output is the prediction."""
    model = keras.Sequential([keras.Input((2, 2, 3)), layer, kl.Dense(8), kl.Dense(1)])
    for weight in model.trainable_weights:
        if weight.name in ("kernel", "bias"):
            weight.assign(np.full(weight.shape, 0.5))
    return model


def mean_in_training(model, passes=40):
    return np.mean([numpy(model(X, training=True)) for _ in range(passes)])


def penalty(model):
    return sum(float(numpy(term)) for term in model.losses)


def test_every_layer_is_covered():
    assert set(LAYERS) == set(layers.__all__)


@pytest.mark.parametrize(
    "name",
    [n if n == "VanillaDropout" else pytest.param(n, marks=pytest.mark.slow) for n in LAYERS],
)
@pytest.mark.parametrize("remedy", REMEDIES, ids=str)
def test_training_and_inference_agree_and_the_copy_reloads(name, remedy, tmp_path):
    model = linear_network(LAYERS[name]())
    expected = numpy(model(X))
    passes = 40 if name == "DropConnect" else 6
    if "feature_penalty" in remedy and name in ("DropConnect", "TiedDense"):
        with pytest.raises(ValueError, match="no place for feature_penalty"):
            regularize(model, **remedy)
        return
    with recipe(model, **remedy, seed=0, verbose=0):
        assert mean_in_training(model, passes) == pytest.approx(expected.mean(), rel=0.1)
        in_recipe = penalty(model)
    copy = regularize(model, **remedy, seed=0)
    copy.save(tmp_path / "copy.keras")
    loaded = keras.saving.load_model(tmp_path / "copy.keras")
    for other in (loaded, strip(loaded)):
        np.testing.assert_allclose(numpy(other(X)), expected, rtol=1e-5)
    assert penalty(loaded) == pytest.approx(penalty(copy))
    assert penalty(loaded) == pytest.approx(in_recipe, rel=1e-4)
    assert mean_in_training(loaded, passes) == pytest.approx(expected.mean(), rel=0.1)


def test_vanilla_dropout_drops_at_the_new_rate():
    stack = [kl.Dense(400, kernel_initializer="identity"), layers.VanillaDropout(0.6)]
    model, x = keras.Sequential([keras.Input((400,)), *stack]), np.ones((50, 400), "float32")
    with recipe(model, dropout=0.2, seed=0):
        in_recipe = numpy(model(x, training=True))
    for outputs in (in_recipe, numpy(regularize(model, dropout=0.2)(x, training=True))):
        assert (outputs == 0).mean() == pytest.approx(0.2, abs=0.015)
        assert outputs.max() == pytest.approx(0.4 / 0.8)


def test_a_recipe_cannot_change_the_rate_that_gaussian_inference_assumes():
    hidden = layers.DropConnectDense(3, 0.4, activation="relu", inference="gaussian")
    with (
        pytest.raises(ValueError, match=r"regularize\(model, dropconnect=0.1\)"),
        recipe(linear_network(hidden), dropconnect=0.1),
    ):
        pass


@pytest.mark.parametrize("rate", [0, 0.3])
def test_dropconnect_inside_time_distributed_is_set_and_not_stacked(rate):
    inner = layers.DropConnectDense(500, 0.6, kernel_initializer="ones", use_bias=False)
    model = keras.Sequential([keras.Input((1, 100)), kl.TimeDistributed(inner, name="it")])
    x = np.ones((4, 1, 100), "float32")
    with recipe(model, dropconnect=rate, where="it", seed=0):
        in_recipe = numpy(model(x, training=True))
    copy = regularize(model, dropconnect=rate, where="it")
    for outputs in (in_recipe, numpy(copy(x, training=True))):
        assert outputs.var() == pytest.approx(100 * rate / (1 - rate), rel=0.2)


def test_strip_keeps_the_users_own_penalty_under_a_feature_penalty(tmp_path):
    own = {"keras": keras.regularizers.L2(0.3), "ours": regularizers.L2(0.3)}
    for kind, regularizer in own.items():
        model = keras.Sequential([keras.Input((4,)), kl.Dense(3, kernel_regularizer=regularizer)])
        model.set_weights([normal(4, 3), normal(3)])
        stripped = strip(regularize(model, feature_penalty=0.1))
        stripped.save(tmp_path / "stock.keras")
        expected = 0.3 * (normal(4, 3) ** 2).sum() if kind == "keras" else 0
        for other in (stripped, keras.saving.load_model(tmp_path / "stock.keras")):
            assert penalty(other) == pytest.approx(expected, rel=1e-5)
