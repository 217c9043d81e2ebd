"""EarlyStopping on `fit`'s own data, with Keras as the judge."""

import copy
import gc
import pickle
import weakref

import keras
import numpy as np
import pandas as pd
import pytest
import setups
from keras import layers as kl
from scipy import optimize, special
from setups import SPARSE, TRAIN, VAL, Pages, compiled, dataset, mlp
from sklearn.base import clone
from support import assert_same_weights, classifier, normal

from kerasreg.callbacks import EarlyStopping


def fit(model, *callbacks, train=TRAIN, epochs=4, **options):
    options = {"validation_data": VAL, "shuffle": False, **options}
    return model.fit(*train, epochs=epochs, verbose=0, callbacks=list(callbacks), **options).history


def losses(model, x, y):
    return -np.log(model.predict_on_batch(x)[np.arange(len(y)), y])


def notes(stop):
    return " ".join(stop.diagnosis.notes)


def at_epoch_end(function):
    return keras.callbacks.LambdaCallback(on_epoch_end=function)


def test_false_keeps_to_the_logs():
    model, stop = classifier(), EarlyStopping(validation_data=False)
    history = fit(model, stop)
    assert set(history) == {"loss", "val_loss"}
    assert model.evaluate(*VAL, verbose=0) == pytest.approx(min(history["val_loss"]))
    assert "No averaging, calibration or true gap: `validation_data=False`" in notes(stop)


def test_class_weights_enter_the_gap_and_the_choice():
    by_class = np.array([5.0, 1.0, 0.5])
    model, seen = classifier(), []
    watch = at_epoch_end(lambda *_: seen.append([losses(model, *part) for part in (TRAIN, VAL)]))
    stop = EarlyStopping(average_weights=False, calibrate=False)
    history = fit(model, watch, stop, class_weight=dict(enumerate(by_class)), epochs=6)
    train = [np.average(pair[0], weights=by_class[TRAIN[1]]) for pair in seen]
    val = [np.average(pair[1], weights=by_class[VAL[1]]) for pair in seen]
    assert history["train_data_loss"] == pytest.approx(train, rel=1e-4)
    assert history["val_data_loss"] == pytest.approx(val, rel=1e-4)
    assert stop.best_epoch == np.argmin(val) != np.argmin(history["val_loss"])


@pytest.mark.thorough
@pytest.mark.parametrize("reduction", ["sum", "mean", "mean_with_sample_weight"])
def test_the_same_examples_have_no_gap(reduction):
    model = compiled(mlp(), keras.losses.SparseCategoricalCrossentropy(reduction=reduction))
    sizes = {"batch_size": 10, "validation_batch_size": 60}
    stop = EarlyStopping(train_data=dataset(TRAIN, 20))
    history = fit(model, stop, validation_data=(*TRAIN, np.full(120, 7.0)), epochs=1, **sizes)
    assert abs(history["gap"][0]) < 1e-4 * history["val_data_loss"][0]


@pytest.mark.thorough
@pytest.mark.parametrize("kind", ["generator", "unknown length", "repeated generator"])
def test_a_stream_that_fit_is_using_is_never_read(kind):
    def batches_drawn(callback):
        import tensorflow as tf

        starts = []

        def generate():
            starts.append(None)
            yield from [tuple(part[:40] for part in VAL)] * (99 if kind != "unknown length" else 2)

        spec = tf.TensorSpec((40, 12)), tf.TensorSpec((40,), "int64")
        data = tf.data.Dataset.from_generator(generate, output_signature=spec)
        data = {"generator": generate(), "repeated generator": data.repeat()}.get(kind, data)
        steps = {"validation_steps": 2, "steps_per_epoch": 2}
        history = fit(
            classifier(), callback, train=(data,), validation_data=data, epochs=1, **steps
        )
        return len(starts), set(history)

    stop = EarlyStopping()
    assert batches_drawn(stop) == batches_drawn(keras.callbacks.EarlyStopping())
    assert "unknown length" in notes(stop)


def test_data_found_in_one_fit_is_let_go():
    model, stop = classifier(), EarlyStopping()
    x = VAL[0].copy()
    fit(model, stop, validation_data=(x, VAL[1]), epochs=2)
    held, x = weakref.ref(x), None
    fit(classifier(), epochs=1)
    gc.collect()
    assert held() is None
    other = normal(60, 12, seed=3), VAL[1][:60]
    fit(model, stop, validation_data=other, epochs=2)
    assert model.evaluate(*other, verbose=0) == pytest.approx(stop.best, rel=1e-5)


@pytest.mark.thorough
def test_a_large_stream_is_read_again_and_a_small_one_is_not(monkeypatch):
    class Counted(Pages):
        reads = 0

        def __getitem__(self, index):
            self.reads += 1
            return super().__getitem__(index)

    reads = []
    for limit in (10**6, 1000):
        monkeypatch.setattr("kerasreg._core.data.SMALL_BYTES", limit)
        model, data = classifier(), Counted(VAL)
        stop = EarlyStopping(validation_data=data)
        fit(model, stop, epochs=3)
        assert model.evaluate(*VAL, verbose=0) == pytest.approx(stop.best, rel=1e-5)
        reads.append(data.reads)
    assert reads[0] == 4 < reads[1]


def test_when_keras_disagrees_midway_its_choice_is_restored():
    class Drifting(Pages):
        shift = 0

        def __getitem__(self, index):
            x, y = super().__getitem__(index)
            return x + self.shift, y

    model, data, stop = classifier(), Drifting(VAL), EarlyStopping()
    drift = at_epoch_end(lambda epoch, logs: setattr(data, "shift", 1.0 if epoch > 1 else 0))
    stock = keras.callbacks.EarlyStopping(patience=10, restore_best_weights=True)
    history = fit(model, stock, stop, drift, validation_data=data, epochs=5)
    assert_same_weights(model.get_weights(), stock.best_weights)
    assert stop.best == stock.best
    assert "where `fit` logged" in notes(stop)
    assert list(pd.DataFrame(history)) == ["loss", "val_loss"]


def test_when_calibration_fails_midway_earlier_scores_are_discarded():
    offset = setups.Scale(0.0, trainable=False)
    inputs = keras.Input((12,))
    outputs = kl.Softmax()(kl.Dense(3)(inputs) + offset(inputs[:, :3]))
    model, stop = compiled(keras.Model(inputs, outputs)), EarlyStopping()
    wake = keras.callbacks.LambdaCallback(lambda epoch, _: offset.scale.assign(0.5 * (epoch > 1)))
    history = fit(model, wake, stop, epochs=5)
    assert "not just" in notes(stop)
    assert "val_calibrated_loss" not in history
    assert model.evaluate(*VAL, verbose=0) == pytest.approx(stop.best, rel=1e-5)
    assert stop.best <= min(history["val_loss"]) + 1e-6


def test_given_data_wins_and_its_difference_is_reported():
    model, stop = classifier(), EarlyStopping(validation_data=TRAIN)
    fit(model, stop)
    assert model.evaluate(*TRAIN, verbose=0) == pytest.approx(stop.best, rel=1e-4)
    assert "disagrees with `fit`'s" in notes(stop)


@pytest.mark.thorough
def test_patience_waits_for_both_the_logged_value_and_our_score():
    stops = []
    # On the training data, our score goes on falling. On wrong labels, it stalls at once.
    for data in (False, TRAIN, (VAL[0], (VAL[1] + 1) % 3)):
        keras.utils.set_random_seed(0)
        stop = EarlyStopping(patience=2, validation_data=data, calibrate=False)
        stops.append(len(fit(classifier(), stop, epochs=12)["loss"]))
    assert stops[2] == stops[0] < stops[1] == 12


def test_without_restoring_it_stops_when_keras_does():
    stock = keras.callbacks.EarlyStopping(patience=2)
    stop = EarlyStopping(patience=2, restore_best_weights=False, validation_data=TRAIN)
    fit(classifier(), stock, stop, epochs=12)
    assert stop.stopped_epoch == stock.stopped_epoch > 0


@pytest.mark.parametrize(("wrong", "sharpens"), [(19, False), (20, True)])
def test_a_temperature_below_one_needs_twenty_errors(wrong, sharpens):
    labels = np.arange(300) % 3
    x = np.eye(3, dtype="float32")[np.where(np.arange(300) < wrong, (labels + 1) % 3, labels)]
    model = keras.Sequential(
        [keras.Input((3,)), kl.Dense(3, "softmax", kernel_initializer="identity")]
    )
    stop = EarlyStopping()
    compiled(model, SPARSE, keras.optimizers.SGD(0.0))
    fit(model, stop, train=(x, labels), validation_data=(x, labels), epochs=1)
    best = optimize.minimize_scalar(
        lambda t: -special.log_softmax(x / t, axis=1)[np.arange(300), labels].mean(),
        bounds=(0.1, 2),
    )
    assert stop.temperature == pytest.approx(best.x if sharpens else 1, rel=1e-3)


def test_a_temperature_that_harms_the_monitor_is_left_out():
    case = setups.thresholded_f1()
    stop = EarlyStopping("val_f1", start_from_epoch=10)
    history = case.fit(stop, epochs=12).history
    assert stop.temperature == 1
    assert stop.best >= np.max(history["val_f1"][10:])
    assert "would take val_f1" in notes(stop)


def test_the_report_fits_the_task():
    regression, stop = compiled(mlp(kl.Dense(1)), "mse"), EarlyStopping()
    fit(regression, stop, epochs=1)
    assert "calibration" not in notes(stop)
    fit(classifier(), stop, validation_data=(VAL[0], (VAL[1] + 1) % 3), epochs=1)
    assert f"A temperature of {stop.temperature:.3g} means" in notes(stop)


@pytest.mark.thorough
@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda stop: clone(stop, safe=False)])
def test_copies_keep_the_data(duplicate):
    original = EarlyStopping(patience=3, validation_data=(page for page in [TRAIN]))
    for _ in range(2):
        model, stop = classifier(), duplicate(original)
        fit(model, stop, epochs=1)
        assert model.evaluate(*TRAIN, verbose=0) == pytest.approx(stop.best, rel=1e-5)
    assert (stop.patience, original.best) == (3, None)


def test_a_pickle_keeps_arrays_and_warns_of_streams():
    stop = EarlyStopping(validation_data=VAL, train_data=Pages(TRAIN))
    with pytest.warns(UserWarning, match="train_data"):
        loaded = pickle.loads(pickle.dumps(stop))
    assert_same_weights(loaded.validation_data, VAL)


@pytest.mark.thorough
@pytest.mark.parametrize("name", ["best.keras", "new/best.weights.h5"])
def test_the_checkpoint_is_always_the_model_that_would_be_restored(name, tmp_path):
    path, scores = tmp_path / name, []
    model, spare, stop = classifier(), classifier(), EarlyStopping(checkpoint=path)
    spare.optimizer.build(spare.trainable_variables)

    def read(epoch, logs):
        spare.load_weights(path)
        scores.append((losses(spare, *VAL).mean(), stop.best))

    fit(model, stop, at_epoch_end(read), epochs=6)
    np.testing.assert_allclose(*zip(*scores), rtol=1e-4)
    assert stop.temperature != 1
    assert_same_weights(spare.get_weights(), model.get_weights())
    assert list(path.parent.iterdir()) == [path]


def test_a_failed_checkpoint_leaves_the_last_one(tmp_path, monkeypatch):
    path = tmp_path / "best.keras"
    path.write_bytes(b"earlier")

    def half_save(self, partial):
        partial.write_bytes(b"half")
        raise OSError("disk full")

    monkeypatch.setattr(keras.Sequential, "save", half_save)
    with pytest.raises(OSError, match="disk full"):
        fit(classifier(), EarlyStopping(checkpoint=path))
    assert [file.read_bytes() for file in tmp_path.iterdir()] == [b"earlier"]


@pytest.mark.parametrize("path", ["best.h5", "{epoch}.keras", "gs://bucket/best.keras"])
def test_checkpoint_paths_that_cannot_work_are_refused(path):
    with pytest.raises(ValueError, match="`checkpoint`"):
        EarlyStopping(checkpoint=path)


@pytest.mark.thorough
@pytest.mark.parametrize(("data", "best_only"), [(None, True), (False, True), (False, False)])
def test_the_report_says_when_a_model_checkpoint_differs(data, best_only, tmp_path):
    model, stop = classifier(), EarlyStopping(validation_data=data)
    saver = keras.callbacks.ModelCheckpoint(tmp_path / "raw.keras", save_best_only=best_only)
    fit(model, stop, saver, epochs=6)
    saved = keras.saving.load_model(tmp_path / "raw.keras").get_weights()
    differs = any((a != b).any() for a, b in zip(saved, model.get_weights()))
    assert ("holds other weights" in notes(stop)) == differs == (data is None or not best_only)


def test_a_frozen_base_runs_once_until_it_changes():
    class Counting(kl.Dense):
        examples = 0

        def call(self, x):
            if isinstance(x.shape[0], int):
                Counting.examples += x.shape[0]
            return super().call(x)

    base, seen = Counting(16, "relu", trainable=False), []
    model = compiled(
        keras.Sequential([keras.Input((12,)), base, kl.Dense(3, "softmax")]), run_eagerly=True
    )
    count = at_epoch_end(lambda *_: seen.append(Counting.examples))
    nudge = keras.callbacks.LambdaCallback(lambda epoch, _: base.bias.assign([epoch // 3] * 16))
    stop = EarlyStopping(start_from_epoch=3)
    fit(model, nudge, stop, count, epochs=5, batch_size=120)
    # Keras itself runs it on the training and the validation set.
    assert np.diff(seen)[1] == 240 < np.diff(seen)[3]
    assert not notes(stop).startswith("No")
    assert model.evaluate(*VAL, verbose=0) == pytest.approx(stop.best, rel=1e-5)
