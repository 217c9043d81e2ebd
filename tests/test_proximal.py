import keras
import numpy as np
import pytest
from keras import optimizers as ko
from sklearn import linear_model
from support import BACKEND, assert_same_weights, normal

import kerasreg
from kerasreg.optimizers import Proximal
from kerasreg.regularizers import L1, L2, ElasticNet, GroupLasso


def problem(n=256, features=30, scale=1.0, seed=0, outputs=1):
    """Correlated features, of which five matter."""
    rng = np.random.default_rng(seed)
    x = rng.normal(size=(n, features))
    x[:, 1:] += 0.6 * x[:, :-1]
    truth = np.zeros((features, outputs))
    truth[rng.choice(features, 5, replace=False)] = rng.uniform(0.5, 2, (5, outputs))
    y = scale * (x @ truth + 0.5 * rng.normal(size=(n, outputs)))
    return x.astype("float32"), y.astype("float32")


def linear(x, y, regularizer, optimizer, **options):
    dense = keras.layers.Dense(
        y.shape[1], kernel_regularizer=regularizer, **{"use_bias": False, **options}
    )
    model = keras.Sequential([keras.Input(x.shape[1:]), dense])
    model.compile(optimizer, "mse", steps_per_execution=1 if BACKEND == "torch" else 50)
    return model


def train(model, x, y, steps, batch=32):
    rng = np.random.default_rng(0)
    rows = np.concatenate([rng.permutation(len(x)) for _ in range(-(-steps * batch // len(x)))])
    model.fit(x[rows], y[rows], batch_size=batch, shuffle=False, verbose=0)
    return model.get_weights()[0]


def assert_lasso(weights, x, y, strength, l1_ratio=1.0, tolerance=0.01):
    options = {"l1_ratio": l1_ratio, "fit_intercept": False, "tol": 1e-10, "max_iter": 100_000}
    expected = (
        linear_model.ElasticNet(strength / 2, **options).fit(x.astype(float), y.ravel()).coef_
    )
    assert 0 < (expected == 0).sum() < len(expected)
    np.testing.assert_array_equal(weights.ravel() == 0, expected == 0)
    assert np.abs(weights.ravel() - expected).max() < tolerance * np.abs(expected).max()


@pytest.mark.parametrize(
    ("penalty", "reference"),
    [(L1(0.1), linear_model.Lasso), (GroupLasso(0.1, axis=1), linear_model.MultiTaskLasso)],
)
def test_scikit_learns_strength_grows_with_the_targets(penalty, reference):
    x, y = problem(outputs=4)
    weights = train(linear(x, y, penalty, Proximal(ko.Adam(decay(0.05)))), x, y, steps=1500)
    expected = reference(alpha=4 * 0.1 / 2, fit_intercept=False, tol=1e-8).fit(x, y).coef_.T
    np.testing.assert_allclose(weights, expected, atol=0.02)


def decay(rate, steps=1500):
    return ko.schedules.CosineDecay(rate, steps)


@pytest.mark.parametrize("name", ["SGD", "Adam", "RMSprop"])
@pytest.mark.parametrize(
    ("features", "scale", "strength", "l1_ratio"),
    [(30, 1, 0.3, 1), (120, 100, 40, 1), (60, 0.01, 0.005, 0.7)],
)
def test_it_finds_scikit_learns_zeros(name, features, scale, strength, l1_ratio):
    x, y = problem(features=features, scale=scale)
    optimizer = getattr(ko, name)(decay(0.03 if name == "SGD" else 0.03 * scale))
    model = linear(
        x, y, ElasticNet(strength, l1_ratio), Proximal(optimizer), kernel_initializer="zeros"
    )
    assert_lasso(train(model, x, y, 1500), x, y, strength, l1_ratio)


OPTIMIZERS = {
    "momentum": lambda: ko.SGD(decay(0.005, 800), momentum=0.9, nesterov=True),
    "nadam": lambda: ko.Nadam(decay(0.05, 800)),
    "adamax": lambda: ko.Adamax(decay(0.05, 800)),
    "adagrad": lambda: ko.Adagrad(0.5),
    "adadelta": lambda: ko.Adadelta(decay(10.0, 800), epsilon=1e-6),
    "clipped": lambda: ko.SGD(decay(0.05, 800), clipnorm=6.0),
    "accumulated": lambda: ko.Adam(decay(0.1, 800), gradient_accumulation_steps=2),
    "static scale": lambda: ko.SGD(decay(0.05, 800), loss_scale_factor=64.0),
    "dynamic scale": lambda: ko.LossScaleOptimizer(ko.Adam(decay(0.05, 800))),
    "moving average": lambda: ko.Adam(decay(0.05, 800), use_ema=True, ema_momentum=0.95),
}


@pytest.mark.thorough
@pytest.mark.parametrize("name", OPTIMIZERS)
def test_optimizer_features_keep_the_solution(name):
    x, y = problem()
    model = linear(x, y, L1(0.3), Proximal(OPTIMIZERS[name]()))
    assert_lasso(train(model, x, y, 800, batch=64), x, y, 0.3)


@pytest.mark.parametrize(
    ("regularizer", "l1_ratio"),
    [(keras.regularizers.L1(0.4), 1), (keras.regularizers.L1L2(0.3, 0.05), 0.75)],
)
def test_keras_own_penalties(regularizer, l1_ratio):
    x, y = problem()
    model = linear(x, y, regularizer, Proximal(ko.Adam(decay(0.05, 800))))
    assert_lasso(train(model, x, y, 800), x, y, 0.4, l1_ratio)


def test_weight_decay_acts_as_l2_and_keeps_its_exclusions():
    x, y = problem()
    model = linear(x, y, L1(0.3), Proximal(ko.SGD(decay(0.03, 800), weight_decay=0.1)))
    assert_lasso(train(model, x, y, 800), x, y, 0.4, 0.75)
    optimizer = ko.SGD(decay(0.03, 800), weight_decay=0.1)
    optimizer.exclude_from_weight_decay(var_names=["kernel"])
    # Keras on PyTorch needs some weight to decay, so add a bias that is held at zero.
    bias = {"use_bias": True, "bias_constraint": keras.constraints.MaxNorm(0)}
    assert_lasso(train(linear(x, y, L1(0.3), Proximal(optimizer), **bias), x, y, 800), x, y, 0.3)


@pytest.mark.parametrize("name", ["SGD", "Adam"])
def test_group_lasso_meets_its_optimality_conditions(name):
    x, y = problem(outputs=3)
    model = linear(x, y, GroupLasso(0.25, axis=1), Proximal(getattr(ko, name)(decay(0.05))))
    w = train(model, x, y, 1500)
    pull, norms = -2 * x.T @ (x @ w - y) / y.size, np.linalg.norm(w, axis=1)
    assert 5 <= (norms > 0).sum() < 10
    assert np.linalg.norm(pull[norms == 0], axis=1).max() < 0.25
    np.testing.assert_allclose(
        pull[norms > 0], 0.25 * (w / (norms[:, None] + 1e-30))[norms > 0], atol=0.01
    )
    assert kerasreg.sparsity(model).weights[0].dead_inputs == tuple(np.flatnonzero(norms == 0))


def test_constraints_plateaus_and_float16():
    keras.config.set_dtype_policy("mixed_float16")
    x, y = problem()
    optimizer = Proximal(ko.Adam(0.05, gradient_accumulation_steps=2))
    model = linear(x, y, L1(0.3), optimizer, kernel_constraint=keras.constraints.MaxNorm(1.5))
    plateau = keras.callbacks.ReduceLROnPlateau("loss", patience=1, min_delta=100.0, factor=0.5)
    model.fit(np.tile(x, (10, 1)), np.tile(y, (10, 1)), epochs=3, verbose=0, callbacks=[plateau])
    assert optimizer.learning_rate.numpy() == pytest.approx(0.0125)
    assert np.linalg.norm(model.get_weights()[0]) < 1.501
    assert (model.get_weights()[0] == 0).mean() > 0.3


def test_sparse_gradients_of_embeddings():
    tokens = np.arange(640) % 10
    embedding = keras.layers.Embedding(12, 1, embeddings_regularizer=L1(0.1))
    model = keras.Sequential([keras.Input((), dtype="int32"), embedding])
    model.compile(Proximal(ko.SGD(1.0)), "mse")
    model.fit(tokens, tokens / 4.5, batch_size=10, epochs=3, shuffle=False, verbose=0)
    # Each used row minimises (w - y)**2 / 10 + 0.1 * |w|.
    expected = np.r_[np.maximum(np.arange(10) / 4.5 - 0.5, 0), 0, 0]
    np.testing.assert_allclose(model.get_weights()[0].ravel(), expected, atol=0.01)
    np.testing.assert_array_equal(model.get_weights()[0].ravel() == 0, expected == 0)


def test_training_resumes_exactly(tmp_path):
    x, y = problem()
    model = linear(x, y, L1(0.3), Proximal(ko.Adam(decay(0.05))))
    assert (train(model, x, y, 200) == 0).any()
    model.save(tmp_path / "model.keras")
    loaded = keras.saving.load_model(tmp_path / "model.keras")
    assert_same_weights([train(loaded, x, y, 50)], [train(model, x, y, 50)])


def test_mistakes_are_errors():
    with pytest.raises(ValueError, match="nothing to act on"):
        linear(normal(4, 2), normal(4, 1), L2(0.1), Proximal("adam")).fit(
            normal(4, 2), normal(4, 1)
        )
    for bad in ("adamm", None, 3, Proximal("sgd")):
        with pytest.raises(ValueError, match="`optimizer`"):
            Proximal(bad)


def sparse_group_lasso(x, y, l1, group):
    """By proximal gradient descent on the whole data (Simon et al. 2013)."""
    step, w = y.size / (2 * np.linalg.norm(x, 2) ** 2), np.zeros((x.shape[1], y.shape[1]))
    for _ in range(2000):
        w = w - step * 2 * x.T @ (x @ w - y) / y.size
        w = np.sign(w) * np.maximum(np.abs(w) - step * l1, 0)
        w *= np.maximum(1 - step * group / (np.linalg.norm(w, axis=1, keepdims=True) + 1e-30), 0)
    return w


@pytest.mark.parametrize(
    ("l1", "group"),
    [(0.1, 0.1), *(pytest.param(*p, marks=pytest.mark.slow) for p in [(0.2, 1e-4), (1e-6, 0.2)])],
)
def test_a_lasso_and_a_feature_penalty_both_give_their_zeros(l1, group):
    x, y = problem(outputs=4)
    y[:, :2] = problem(outputs=2)[0][:, [3, 9]] + 0.3 * normal(len(x), 2)
    model = linear(x, y, None, Proximal(ko.Adam(decay(0.05))))
    weights = train(kerasreg.regularize(model, l1=l1, feature_penalty=group), x, y, steps=1500)
    expected = sparse_group_lasso(x, y, l1, group)
    np.testing.assert_allclose(weights, expected, atol=0.02)
    assert (expected == 0).mean() > 0.5
    assert ((weights == 0) == (expected == 0)).mean() > 0.98


def test_groups_that_overlap_are_an_error():
    x, y = problem(outputs=4)
    model = linear(x, y, GroupLasso(0.1, axis=0), Proximal("sgd"))
    with pytest.raises(ValueError, match="overlap"):
        train(kerasreg.regularize(model, feature_penalty=0.1), x, y, steps=1)
