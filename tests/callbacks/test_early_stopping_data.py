"""EarlyStopping with validation and training data."""

import itertools

import keras
import numpy as np
import pandas as pd
import pytest
from keras import layers as kl
from scipy import optimize, sparse, special
from support import (
    BACKEND,
    INSTALLED_BACKENDS,
    assert_same_weights,
    classifier,
    noisy_classes,
    normal,
)

import kerasreg
from kerasreg.callbacks import EarlyStopping

TRAIN, VAL = noisy_classes()


class Recorder(keras.callbacks.Callback):
    def on_train_begin(self, logs=None):
        self.weights = []

    def on_epoch_end(self, epoch, logs=None):
        self.weights.append(self.model.get_weights())


class Jolt(keras.callbacks.Callback):
    """Harms the last epoch's weights, so that their average must win."""

    def on_epoch_begin(self, epoch, logs=None):
        if epoch == self.params["epochs"] - 1:
            self.model.layers[-1].bias.assign([6.0, 0, 0])


def fit(model, *callbacks, train=TRAIN, val=VAL, epochs=8, **options):
    options = {"validation_data": val, "shuffle": False, **options}
    return model.fit(*train, epochs=epochs, verbose=0, callbacks=list(callbacks), **options).history


def logits_of(weights, x):
    return np.maximum(x @ weights[0] + weights[1], 0) @ weights[2] + weights[3]


def cross_entropy(logits, labels):
    return -special.log_softmax(logits, axis=1)[np.arange(len(labels)), labels].mean()


def test_it_restores_the_best_of_all_calibrated_epochs_and_averages(tmp_path):
    model, recorder, stop = classifier(), Recorder(), EarlyStopping()
    history = fit(model, recorder, stop, epochs=12)
    options, average = [], recorder.weights[0]
    for t, live in enumerate(recorder.weights):
        average = [a + 4 / (t + 4) * (w - a) for a, w in zip(average, live)]
        for is_average, weights in enumerate((live, average)):
            logits = logits_of(weights, VAL[0])
            lowest = 0.125 if (logits.argmax(axis=1) != VAL[1]).sum() >= 20 else 1
            best = optimize.minimize_scalar(
                lambda t, z=logits: cross_entropy(z / t, VAL[1]), bounds=(lowest, 50)
            )
            options.append((best.fun, t, bool(is_average), best.x))
    loss, epoch, averaged, temperature = min(options)
    assert (stop.best_epoch, stop.averaged) == (epoch, averaged)
    assert (stop.best, stop.temperature) == pytest.approx((loss, temperature), rel=1e-3)
    assert loss < min(history["val_loss"])
    stop.restore()
    model.save(tmp_path / "model.keras")
    loaded = keras.saving.load_model(tmp_path / "model.keras")
    assert loaded.evaluate(*VAL, verbose=0) == pytest.approx(stop.best, rel=1e-5)


class Subclassed(keras.Model):
    def __init__(self):
        super().__init__()
        self.head, self.body = kl.Dense(3, "softmax"), kl.Dense(48, "relu")

    def call(self, x):
        return self.head(self.body(x))


def with_head(*head):
    return keras.Sequential([keras.Input((12,)), kl.Dense(48, "relu"), *head])


def one_hot(y):
    return np.eye(3, dtype="float32")[y]


SPARSE = "sparse_categorical_crossentropy"
L = keras.losses
HEADS = {
    "logits": (
        lambda: with_head(kl.Dense(3)),
        L.SparseCategoricalCrossentropy(from_logits=True),
        None,
    ),
    "softmax layer": (lambda: with_head(kl.Dense(3), kl.Softmax()), SPARSE, lambda y: y[:, None]),
    "smoothed": (
        lambda: with_head(kl.Dense(3, "softmax", use_bias=False)),
        L.CategoricalCrossentropy(label_smoothing=0.1),
        one_hot,
    ),
    "sigmoid": (lambda: with_head(kl.Dense(1, "sigmoid")), "binary_crossentropy", lambda y: y == 0),
    "multi-label": (
        lambda: with_head(kl.Dense(3)),
        L.BinaryCrossentropy(from_logits=True, label_smoothing=0.05),
        one_hot,
    ),
    "subclassed": (Subclassed, SPARSE, None),
    "dropconnect": (
        lambda: with_head(kerasreg.layers.DropConnectDense(3, 0.05, activation="softmax")),
        SPARSE,
        None,
    ),
}


@pytest.mark.slow
@pytest.mark.parametrize("head", HEADS)
def test_calibration_is_exact_with_sample_weights(head):
    build, loss, encode = HEADS[head]
    weights = np.linspace(1, 5, 120, dtype="float32")
    train, val = ((x, encode(y) if encode else y, weights) for x, y in (TRAIN, VAL))
    model = build()
    model.compile(keras.optimizers.Adam(0.1), loss)
    stop = EarlyStopping(validation_data=val, start_from_epoch=5)
    fit(model, stop, train=train[:2], val=None)
    assert stop.temperature > 1.05
    assert model.evaluate(*val[:2], sample_weight=weights, verbose=0) == pytest.approx(
        stop.best, rel=1e-4
    )


def test_calibration_of_a_masked_sequence_model():
    tokens = np.random.default_rng(0).integers(1, 30, (60, 6))
    tokens[:, 4:] = 0
    labels = np.random.default_rng(1).integers(0, 3, (60, 6))
    head = kl.Dense(3, "softmax")
    model = keras.Sequential([keras.Input((6,)), kl.Embedding(30, 8, mask_zero=True), head])
    model.compile(keras.optimizers.Adam(0.2), SPARSE)
    val = tokens[30:], labels[30:]
    stop = EarlyStopping(validation_data=val, start_from_epoch=3)
    fit(model, stop, train=(tokens[:30], labels[:30]), val=None)
    assert stop.temperature > 1.05
    assert model.evaluate(*val, verbose=0) == pytest.approx(stop.best, rel=1e-4)


@pytest.mark.thorough
@pytest.mark.parametrize(
    ("head", "reason"),
    [
        (lambda: [kl.Dense(3, "tanh", kernel_initializer="zeros"), kl.Softmax()], "not just"),
        (
            lambda: [
                kl.Dense(3),
                kl.BatchNormalization(),
                kl.Rescaling(1, [0, 1, 2]),
                kl.Softmax(),
            ],
            "not just",
        ),
        (lambda: [kl.Dense(3, "softmax", trainable=False)], "frozen"),
        (
            lambda: [
                kerasreg.layers.DropConnectDense(3, activation="softmax", inference="gaussian")
            ],
            "Gaussian",
        ),
    ],
)
def test_where_no_temperature_folds_it_says_why(head, reason):
    model, stop = with_head(*head()), EarlyStopping(validation_data=VAL)
    model.compile(keras.optimizers.Adam(0.1), SPARSE)
    fit(model, stop, epochs=3, val=None)
    assert stop.temperature == 1
    assert reason in stop.diagnosis.notes[0]
    assert model.evaluate(*VAL, verbose=0) == pytest.approx(stop.best, rel=1e-5)
    with pytest.raises(ValueError, match=reason):
        fit(model, EarlyStopping(validation_data=VAL, calibrate=True))


@pytest.mark.thorough
def test_a_multi_output_model_with_dict_data_is_averaged():
    inputs = {"left": keras.Input((12,), name="left")}
    hidden = kl.Dense(16, "relu")(inputs["left"])
    model = keras.Model(inputs, {name: kl.Dense(1, name=name)(hidden) for name in "ab"})
    model.compile(
        keras.optimizers.RMSprop(0.1), {"a": "mse", "b": "mae"}, loss_weights={"a": 2, "b": 1}
    )
    train, val = (({"left": x}, {"a": x[:, 0], "b": x[:, 1]}) for x, _ in (TRAIN, VAL))
    stop = EarlyStopping(validation_data=val, train_data=train)
    history = fit(model, stop, train=train, val=val, epochs=10)
    assert stop.averaged
    assert stop.best < min(history["val_loss"])
    assert model.evaluate(*val, verbose=0)[0] == pytest.approx(stop.best, rel=1e-5)


def test_the_gap_is_free_of_dropout_penalties_and_weight_scale(tmp_path):
    penalties = {"kernel_regularizer": kerasreg.regularizers.L2(0.01), "activity_regularizer": "l1"}
    model = classifier(kl.Dense(48, "relu", **penalties), kl.Dropout(0.5))
    recorder, log = Recorder(), keras.callbacks.CSVLogger(tmp_path / "log.csv")
    stop = EarlyStopping(validation_data=VAL, train_data=(*TRAIN, np.full(120, 3.0)))
    history = fit(model, recorder, stop, log, epochs=4)
    for epoch, weights in enumerate(recorder.weights):
        train, val = (cross_entropy(logits_of(weights, x), y) for x, y in (TRAIN, VAL))
        logged = [
            history[key][epoch] for key in ("train_data_loss", "val_data_loss", "gap", "penalty")
        ]
        assert logged == pytest.approx(
            [train, val, val - train, history["val_loss"][epoch] - val], abs=1e-5
        )
    np.testing.assert_allclose(pd.read_csv(tmp_path / "log.csv")["gap"], history["gap"])
    assert stop.diagnosis.gap == pytest.approx(history["gap"][-1])
    score, penalty = map(
        float, stop.diagnosis.restored.split("val_loss ")[1].split(" plus penalty ")
    )
    assert model.evaluate(*VAL, verbose=0) == pytest.approx(score + penalty, rel=1e-4)


def test_train_data_alone_logs_the_gap():
    model, recorder = classifier(kl.Dense(48, "relu", kernel_regularizer="l2")), Recorder()
    stop = EarlyStopping(validation_data=False, train_data=TRAIN)
    history = fit(model, recorder, stop, epochs=2, val=(*VAL, np.full(120, 7.0)))
    train, val = (cross_entropy(logits_of(recorder.weights[-1], x), y) for x, y in (TRAIN, VAL))
    assert history["gap"][-1] == pytest.approx(val - train, abs=1e-5)


def test_another_monitor_chooses_by_that_metric():
    model = classifier(metrics=["accuracy"])
    stop = EarlyStopping("val_accuracy", validation_data=VAL)
    history = fit(model, stop, val=None)
    assert model.evaluate(*VAL, verbose=0)[1] == stop.best >= max(history["val_accuracy"])
    assert history["val_loss"] == pytest.approx(history["val_data_loss"], rel=1e-5)


@pytest.mark.slow
def test_training_is_bit_identical():
    runs = []
    for attached in (False, True):
        keras.utils.set_random_seed(3)
        model = classifier(
            kl.Reshape((3, 4)),
            kl.GRU(6, dropout=0.2, recurrent_dropout=0.3),
            kl.BatchNormalization(),
            kl.Dropout(0.3),
            kerasreg.layers.DropConnectDense(8, inference="gaussian", inference_samples=2),
        )
        stop = EarlyStopping(patience=None, restore_best_weights=False)
        history = fit(model, *[stop] * attached, epochs=3, shuffle=True, batch_size=40)
        runs.append((model.get_weights(), history["loss"], history["val_loss"]))
    assert_same_weights(runs[0][0], runs[1][0])
    assert runs[0][1:] == runs[1][1:]


@pytest.mark.thorough
def test_averaged_batch_statistics_come_from_the_training_data():
    norm = kl.BatchNormalization()
    model = classifier(kl.Dense(48), norm, kl.ReLU())
    stop = EarlyStopping(validation_data=VAL, train_data=TRAIN, start_from_epoch=5, batch_size=50)
    fit(model, Jolt(), stop, epochs=6)
    assert stop.averaged
    kernel, bias, _, _, mean, variance, *_ = model.get_weights()
    sample = TRAIN[0] @ kernel + bias
    np.testing.assert_allclose(mean, sample.mean(axis=0), atol=1e-4)
    np.testing.assert_allclose(variance, sample.var(axis=0), rtol=1e-3)
    assert norm.momentum == 0.99


class Paged(keras.utils.PyDataset):
    def __len__(self):
        return 3

    def __getitem__(self, index):
        return pages()[index]

    def on_epoch_end(self):
        raise AssertionError("Scoring must not reshuffle the user's dataset.")


def pages():
    return [(VAL[0][i : i + 50], VAL[1][i : i + 50]) for i in (0, 50, 100)]


def tf_dataset():
    import tensorflow as tf

    return tf.data.Dataset.from_tensor_slices(VAL).batch(50)


def data_loader():
    import torch

    tensors = torch.utils.data.TensorDataset(*map(torch.tensor, VAL))
    return torch.utils.data.DataLoader(tensors, batch_size=50, shuffle=True)


FORMS = {
    "pandas": lambda: (pd.DataFrame(VAL[0], index=range(500, 380, -1)), pd.Series(VAL[1])),
    "float64 and a column": lambda: [VAL[0].astype("float64"), VAL[1][:, None].astype("float64")],
    "list of labels": lambda: (VAL[0], VAL[1].tolist()),
    "scipy": lambda: (sparse.coo_matrix(VAL[0]), VAL[1]),
    "tensors": lambda: tuple(map(keras.ops.convert_to_tensor, VAL)),
    "tf.data": tf_dataset,
    "filtered tf.data": lambda: tf_dataset().filter(lambda *_: True),
    "PyDataset": Paged,
    "generator": lambda: (page for page in pages()),
    **({"DataLoader": data_loader} if "torch" in INSTALLED_BACKENDS else {}),
}


@pytest.mark.thorough
@pytest.mark.parametrize("form", FORMS)
def test_data_as_users_hold_it(form):
    model, recorder = classifier(), Recorder()
    stop = EarlyStopping(validation_data=FORMS[form](), train_data=FORMS[form]())
    history = fit(model, recorder, stop, epochs=2, val=None)
    expected = [cross_entropy(logits_of(w, VAL[0]), VAL[1]) for w in recorder.weights]
    for key in ("val_loss", "val_data_loss", "train_data_loss"):
        assert history[key] == pytest.approx(expected, rel=1e-5)


def test_labels_may_be_flat_in_one_place_and_a_column_in_another():
    stop = EarlyStopping(validation_data=(VAL[0], pd.Series(VAL[1])), train_data=TRAIN)
    history = fit(classifier(metrics=["accuracy"]), stop, epochs=2)
    assert history["val_data_loss"] == pytest.approx(history["val_loss"], rel=1e-5)


def test_a_frame_of_mixed_types():
    frame = pd.DataFrame(VAL[0]).astype({0: "int64", 1: "bool"})
    model, recorder = classifier(), Recorder()
    history = fit(
        model, recorder, EarlyStopping(validation_data=(frame, VAL[1])), epochs=1, val=None
    )
    logits = logits_of(recorder.weights[0], frame.to_numpy(dtype="float32"))
    assert history["val_loss"] == pytest.approx([cross_entropy(logits, VAL[1])], rel=1e-5)


@pytest.mark.skipif(BACKEND != "tensorflow", reason="only TensorFlow has string tensors")
def test_text_inputs():
    texts, labels = pd.Series(["a b c", "b c d", "e f", "a f"] * 4), np.array([0, 1, 0, 1] * 4)
    vectorizer = kl.TextVectorization(output_sequence_length=3, vocabulary=list("abcdef"))
    stack = [vectorizer, kl.Embedding(9, 4), kl.Flatten(), kl.Dense(1, "sigmoid")]
    model = keras.Sequential([keras.Input((1,), dtype="string"), *stack])
    model.compile("adam", "binary_crossentropy", metrics=["accuracy"])
    data = texts.to_numpy(dtype=object), labels
    stop = EarlyStopping(validation_data=(texts, labels))
    fit(model, stop, train=data, val=None, epochs=2)
    assert model.evaluate(*data, verbose=0)[0] == pytest.approx(stop.best, rel=1e-5)
    assert not stop.diagnosis.notes


def test_an_endless_stream_needs_a_bound():
    for endless in (tf_dataset().repeat(), (page for page in itertools.cycle(pages()))):
        with pytest.raises(ValueError, match="validation_steps"):
            fit(classifier(), EarlyStopping(validation_data=endless))
    stop = EarlyStopping(validation_data=tf_dataset().repeat(), validation_steps=3)
    history = fit(classifier(), stop, epochs=2)
    assert history["val_data_loss"] == pytest.approx(history["val_loss"], rel=1e-5)


@pytest.mark.parametrize(
    ("data", "message"),
    [
        ((normal(120, 5), VAL[1]), "does not fit the model"),
        ((VAL[0], one_hot(VAL[1])), "does not fit the model"),
        ((VAL[0], VAL[1][:7]), "one length"),
        pytest.param(
            (VAL[0], VAL[1] + 1),
            "validation_data",
            marks=pytest.mark.skipif(
                BACKEND == "torch" and keras.ops.zeros(1).is_cuda,
                reason="after a label out of range, CUDA fails for the rest of the process",
            ),
        ),
        ((VAL[0], VAL[1], np.full(120, np.nan)), "NaN"),
        ((VAL[0][:0], VAL[1][:0]), "no examples"),
        (VAL[0], r"expected \(x, y\)"),
    ],
)
def test_unfit_data_fails_before_training(data, message):
    model = classifier()
    before = model.get_weights()
    with pytest.raises(ValueError, match=message):
        fit(model, EarlyStopping(validation_data=data))
    assert_same_weights(model.get_weights(), before)


def test_include_initial_keeps_a_model_that_fine_tuning_only_harms():
    model = classifier()
    fit(model, epochs=2)
    before = model.get_weights()
    stop = EarlyStopping(patience=2, validation_data=VAL, include_initial=True, calibrate=False)
    history = fit(model, stop, train=(TRAIN[0], (TRAIN[1] + 1) % 3), batch_size=8)
    assert (stop.best_epoch, len(history["loss"])) == (-1, 3)
    assert_same_weights(model.get_weights(), before)


@pytest.mark.thorough
@pytest.mark.parametrize("swap", [[], [keras.callbacks.SwapEMAWeights]])
def test_the_optimizers_moving_average_competes(swap):
    model = classifier(optimizer=keras.optimizers.Adam(0.1, use_ema=True, ema_momentum=0.9))
    stop = EarlyStopping(validation_data=VAL, calibrate=False)
    history = fit(model, *[make() for make in swap], stop)
    assert model.evaluate(*VAL, verbose=0) == pytest.approx(stop.best, rel=1e-5)
    assert stop.best <= min(history["val_loss"]) + 1e-6


def test_an_average_keeps_a_constraint():
    model = classifier(kl.Dense(48, "relu", kernel_constraint=keras.constraints.UnitNorm()))
    stop = EarlyStopping(start_from_epoch=5)
    fit(model, Jolt(), stop, epochs=6)
    assert stop.averaged
    np.testing.assert_allclose(np.linalg.norm(model.get_weights()[0], axis=0), 1, rtol=1e-5)


def test_averaging_keeps_exact_zeros():
    hidden = kl.Dense(48, "relu", kernel_regularizer=kerasreg.regularizers.L1(0.02))
    model = classifier(
        hidden, optimizer=kerasreg.optimizers.Proximal(keras.optimizers.RMSprop(0.05))
    )
    recorder, stop = Recorder(), EarlyStopping(validation_data=VAL, start_from_epoch=5)
    fit(model, Jolt(), recorder, stop, epochs=6, batch_size=8)
    assert stop.averaged
    live_zeros = recorder.weights[stop.best_epoch][0] == 0
    assert live_zeros.mean() > 0.3
    np.testing.assert_array_equal(model.get_weights()[0] == 0, live_zeros)


@pytest.mark.thorough
@pytest.mark.parametrize("data", [False, None])
def test_a_kl_ramp_is_not_overfitting(data):
    hidden = kerasreg.layers.VariationalDropoutDense(
        16, train_size=120, ramp_epochs=8, activation="relu"
    )
    model, stop = classifier(hidden), EarlyStopping(patience=3, validation_data=data)
    history = fit(model, stop, epochs=16)
    assert history["val_loss"][4] > history["val_loss"][0]
    assert stop.best_epoch >= 12
    assert stop.diagnosis.verdict not in ("overfitting", "overconfident", "diverged")
    assert hidden.examples_seen.numpy() == 960
