import keras
import numpy as np
import pytest
from keras import layers as kl
from keras import ops
from scipy import optimize, special
from setups import SPARSE, TRAIN, VAL, Scale, compiled, mlp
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


def fit(model, stop, train=TRAIN, val=VAL, epochs=3):
    options = {"validation_data": val, "epochs": epochs, "shuffle": False, "verbose": 0}
    return model.fit(*train, callbacks=[stop], **options).history


@pytest.mark.slow
def test_a_sample_of_many_predictions_finds_the_temperature():
    generator = np.random.default_rng(0)
    tokens = generator.integers(0, 3, (400, 4))
    labels = np.where(generator.random(tokens.shape) < 0.3, (tokens + 1) % 3, tokens)
    model = keras.Sequential([keras.Input((4,)), kl.Embedding(3, 4), kl.Dense(2100)])
    loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
    model.compile(keras.optimizers.Adam(0.5), loss)
    stop = EarlyStopping(start_from_epoch=2)
    fit(model, stop, (tokens, tokens), (tokens, labels))
    logits = model.predict(np.tile(np.arange(3)[:, None], 4), verbose=0)[:, 0]

    def loss_at(temperature):
        return -special.log_softmax(logits / temperature, axis=1)[tokens, labels].mean()

    assert stop.temperature > 1.2
    assert stop.best == pytest.approx(loss_at(1), rel=1e-4)
    assert stop.best < 1.02 * optimize.minimize_scalar(loss_at, bounds=(0.2, 5)).fun


@pytest.mark.parametrize(
    "head",
    [
        lambda: [kl.Dense(3), kl.BatchNormalization(), kl.Softmax()],
        lambda: [kl.Dense(3, "tanh", kernel_initializer="zeros"), kl.Softmax()],
        lambda: [kl.Dense(3, "softmax", trainable=False)],
    ],
)
def test_required_calibration_fails_before_training(head):
    model = compiled(mlp(*head()))
    before = model.get_weights()
    with pytest.raises(ValueError, match="asked for calibration"):
        fit(model, EarlyStopping(calibrate=True))
    assert all((a == b).all() for a, b in zip(before, model.get_weights()))


@pytest.mark.slow
def test_required_calibration_changes_nothing_where_it_is_possible():
    results = []
    for calibrate_ in (True, "auto"):
        keras.utils.set_random_seed(0)
        stop = EarlyStopping(calibrate=calibrate_)
        fit(compiled(mlp(kl.Dense(3), Scale(1.0), kl.Softmax())), stop)
        results.append((stop.best, stop.temperature))
    assert results[0] == results[1]


@pytest.mark.parametrize(
    "form", ["first", *(pytest.param(f, marks=pytest.mark.slow) for f in ("last", "named"))]
)
def test_the_one_output_that_has_a_loss_is_calibrated(form):
    inputs = keras.Input((12,))
    hidden = kl.Dense(32, "relu")(inputs)
    outputs = [kl.Softmax()(kl.Dense(3)(hidden)), kl.Dense(3, "sigmoid")(hidden)]
    losses = [SPARSE, None]
    arrange = {
        "first": list,
        "last": lambda pair: pair[::-1],
        "named": lambda p: dict(zip("ba", p)),
    }
    model = compiled(keras.Model(inputs, arrange[form](outputs)), arrange[form](losses))
    train, val = ((x, y if form == "last" else arrange[form]([y, 0 * y])) for x, y in (TRAIN, VAL))
    stop = EarlyStopping(start_from_epoch=5)
    history = fit(model, stop, train, val, epochs=6)
    assert stop.temperature > 1.05
    logs = model.evaluate(*val, verbose=0, return_dict=True)
    assert history["val_loss"][-1] > logs["loss"] == pytest.approx(stop.best, rel=1e-5)


def test_the_bins_of_auc_do_not_cost_the_temperature():
    # Logits so large that Keras's bins tie most examples, and half of the ties are ranked wrongly.
    x = np.float32([[-9], [-8], [8], [9]]).repeat(10, axis=0)
    y = np.float32([0, 0, 0, 1, 1] + [0] * 5 + [1] * 5 + [0, 0, 0, 1, 1]).repeat(2)[:, None]
    model = keras.Sequential([keras.Input((1,)), kl.Dense(1, "sigmoid", kernel_initializer="ones")])
    compiled(model, "binary_crossentropy", keras.optimizers.SGD(0.0), metrics=["auc"])
    stop = EarlyStopping("val_auc")
    history = fit(model, stop, (x, y), (x, y), epochs=1)
    assert stop.temperature > 2
    assert history["val_auc"][0] > model.evaluate(x, y, verbose=0)[1] == pytest.approx(stop.best)


@pytest.mark.parametrize(("wrong", "is_kept"), [(3, False), (36, True)])
def test_under_label_smoothing_the_real_labels_decide(wrong, is_kept):
    labels = np.arange(90) % 3
    x = 4 * np.eye(3, dtype="float32")[np.where(np.arange(90) < wrong, (labels + 1) % 3, labels)]
    head = kl.Dense(3, "softmax", kernel_initializer="identity")
    model = keras.Sequential([keras.Input((3,)), head])
    loss = keras.losses.CategoricalCrossentropy(label_smoothing=0.2)
    data, stop = (x, np.eye(3)[labels]), EarlyStopping()
    fit(compiled(model, loss, keras.optimizers.SGD(0.0)), stop, data, data, epochs=1)
    assert (stop.temperature != 1) == is_kept != ("smoothed" in " ".join(stop.diagnosis.notes))
    before = log_loss(labels, special.softmax(x, axis=1))
    assert log_loss(labels, model.predict_on_batch(x)) <= before + 1e-6
    assert model.evaluate(*data, verbose=0) == pytest.approx(stop.best, rel=1e-5)
