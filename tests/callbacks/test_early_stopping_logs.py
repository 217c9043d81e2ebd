"""EarlyStopping from logs alone."""

import copy
import pickle
import warnings

import keras
import numpy as np
import pytest
from hypothesis import example, given
from hypothesis import strategies as st
from support import classifier, noisy_classes, normal

from kerasreg import criteria
from kerasreg.callbacks import EarlyStopping

NAN, INF = float("nan"), float("inf")
TRAIN, VAL = noisy_classes()


def play(callback, curve, key="val_loss"):
    """Feeds a curve to a callback. Returns the epochs run and the epoch whose weights remain."""
    model = keras.Sequential([keras.Input((1,)), keras.layers.Dense(1, use_bias=False)])
    model.set_weights([np.array([[-1.0]])])
    model.stop_training = False
    callbacks = keras.callbacks.CallbackList([callback], model=model, epochs=len(curve))
    callbacks.on_train_begin()
    for epoch, value in enumerate(curve):
        callbacks.on_epoch_begin(epoch)
        model.set_weights([np.array([[epoch]])])
        callbacks.on_epoch_end(epoch, {"loss": 1 / (epoch + 1), key: value})
        if model.stop_training:
            break
    callbacks.on_train_end()
    return epoch + 1, int(model.get_weights()[0].item())


@pytest.mark.parametrize(
    ("curve", "options", "ran", "restored"),
    [
        ([3, 2, 1, 2, 3, 4, 5], {"patience": 2}, 5, 2),
        ([3, 1, 2], {"patience": 9}, 3, 1),
        ([NAN, 3, 2, 1, 0.5, 0.4], {"patience": 3}, 6, 5),
        ([3, -INF, 2, INF, NAN, 1], {"patience": 2}, 5, 2),
        ([1, INF, 2, 1], {"mode": "max"}, 4, 2),
        ([NAN, NAN, NAN, NAN], {"patience": 2}, 2, -1),
        ([1, 0.97, 0.94, 0.91, 0.9], {"patience": 3, "min_delta": 0.1}, 4, 3),
        ([0.1, 2, 3], {"start_from_epoch": 5}, 3, 0),
        ([0.1, 2, 3, 4], {"start_from_epoch": 2}, 4, 2),
        ([2, 1, NAN, NAN], {"start_from_epoch": 2}, 4, 1),
        ([3, 1, 2], {"restore_best_weights": False}, 3, 2),
        (
            [2, 1, 1.04, 1.06, 9],
            {"patience": None, "criterion": criteria.GeneralizationLoss(5)},
            4,
            1,
        ),
        ([1, 1, 1, 1], {"criterion": [criteria.GeneralizationLoss(5), criteria.Gap(0.6)]}, 3, 0),
        ([3, 2, 1], {"criterion": lambda train, val: len(val) == 2}, 2, 1),
    ],
)
def test_outcomes(curve, options, ran, restored):
    assert play(EarlyStopping(**options), curve) == (ran, restored)


@given(
    st.lists(st.integers(0, 12), min_size=1, max_size=14),
    st.integers(0, 4),
    st.sampled_from([0, 1.5]),
    st.sampled_from(["min", "max"]),
    st.sampled_from([None, 6.2]),
    st.integers(0, 2),
)
@example([5, 4, 4, 3], 0, 0, "min", None, 0)
def test_it_stops_when_keras_does(curve, patience, min_delta, mode, baseline, start):
    positional = ("val_loss", min_delta, patience, 0, mode, baseline, True, start)
    ours, stock = EarlyStopping(*positional), keras.callbacks.EarlyStopping(*positional)
    ran, restored = play(ours, curve)
    assert ran == play(stock, curve)[0]
    assert (ours.stopped_epoch, ours.wait) == (stock.stopped_epoch, stock.wait)
    competing = curve[start:ran] or curve
    assert ours.best == curve[restored] == {"min": min, "max": max}[mode](competing)
    assert ours.get_config()["min_delta"] == min_delta


def test_mistakes_are_errors():
    with pytest.raises(ValueError, match=r"'val_los'.*\['loss', 'val_loss'\]"):
        play(EarlyStopping("val_los", mode="min"), [1, 2, 3])
    with pytest.raises(ValueError, match=r"`mode`.*'minimum'"):
        EarlyStopping(mode="minimum")
    with pytest.raises(ValueError, match="rise or fall"):
        play(EarlyStopping("bleu"), [1, 2], key="bleu")
    with pytest.raises(ValueError, match="No epoch was validated"):
        classifier().fit(*TRAIN, epochs=2, verbose=0, callbacks=[EarlyStopping()])
    with pytest.raises(ValueError, match="needs `validation_data`"):
        play(EarlyStopping(include_initial=True), [1])
    with pytest.raises(RuntimeError, match="no weights"):
        EarlyStopping().restore()


def test_direction_of_a_multi_output_models_metrics():
    inputs = keras.Input((3,))
    model = keras.Model(inputs, {n: keras.layers.Dense(1, "sigmoid", name=n)(inputs) for n in "ab"})
    metrics = {"a": ["mae"], "b": [keras.metrics.AUC(name="area")]}
    model.compile(keras.optimizers.Adam(0.1), "mse", metrics=metrics)
    x = normal(40, 3)
    y = dict.fromkeys("ab", (x[:, :1] > 0).astype("float32"))
    best = {"a_loss": min, "a_mae": min, "b_area": max}
    stops = [EarlyStopping(name) for name in best]
    history = model.fit(x, y, epochs=4, verbose=0, callbacks=stops).history
    assert [stop.best for stop in stops] == [pick(history[name]) for name, pick in best.items()]


def test_validation_freq_initial_epoch_and_a_second_fit(capsys):
    model, stop = classifier(), EarlyStopping(patience=2, validation_data=False)
    for start in (0, 40):
        with warnings.catch_warnings():
            warnings.filterwarnings("error", message=".*[Ee]arly ?[Ss]topping.*")
            history = model.fit(
                *TRAIN,
                validation_data=VAL,
                validation_freq=2,
                initial_epoch=start,
                epochs=start + 30,
                verbose=0,
                callbacks=[stop],
            )
        losses = history.history["val_loss"]
        assert stop.best_epoch == start + 2 * np.argmin(losses) + 1 == stop.stopped_epoch - 4
        assert model.evaluate(*VAL, verbose=0) == pytest.approx(min(losses))
        printed = capsys.readouterr().out
        assert f"Restored   epoch {stop.best_epoch + 1}," in printed
        assert ("no saved state" in printed) == (start > 0)
    assert pickle.loads(pickle.dumps(stop)).model is None


@pytest.mark.thorough
@pytest.mark.parametrize(
    ("swap", "first"), [(None, True), (False, True), (False, False), (True, True), (True, False)]
)
def test_with_keras_moving_average_the_scored_weights_come_back(swap, first):
    model = classifier(optimizer=keras.optimizers.Adam(0.05, use_ema=True, ema_momentum=0.8))
    callbacks = [EarlyStopping(patience=2, validation_data=False)]
    if swap is not None:
        callbacks.insert(first, keras.callbacks.SwapEMAWeights(swap_on_epoch=swap))
    history = model.fit(*TRAIN, validation_data=VAL, epochs=12, verbose=0, callbacks=callbacks)
    assert model.evaluate(*VAL, verbose=0) == pytest.approx(min(history.history["val_loss"]))


def test_nan_weights_never_win_on_a_finite_metric():
    model = classifier()

    def spoil(epoch, logs):
        logs["score"] = epoch
        if epoch == 2:
            model.set_weights([w * NAN for w in model.get_weights()])

    stop = EarlyStopping("score", mode="max")
    spoiler = keras.callbacks.LambdaCallback(on_epoch_end=spoil)
    model.fit(*TRAIN, epochs=5, verbose=0, callbacks=[spoiler, stop])
    assert stop.best_epoch == 1
    assert all(np.isfinite(w).all() for w in model.get_weights())


def test_it_stands_in_for_keras_own():
    stop = EarlyStopping("score", patience=2.0, mode="max", restore_best_weights=1)
    assert isinstance(stop, keras.callbacks.EarlyStopping)
    assert play(stop, [np.array([1.0]), 3, 2, 2, 9], key="score") == (4, 1)
    assert (stop.monitor_op, stop.best, stop.wait) == (keras.ops.greater, 3, 2)
    assert EarlyStopping(patience=INF).patience is None


def test_its_state_can_be_set_during_fit():
    class Restless(EarlyStopping):
        def on_epoch_end(self, epoch, logs=None):
            super().on_epoch_end(epoch, logs)
            if epoch == 1:
                self.wait = 0
            if epoch == 2:
                self.best = 10

    assert play(Restless(patience=2), [1, 2, 2, 5, 6, 7, 8]) == (6, 3)


def test_a_subclass_may_compute_its_own_value():
    class Worst(EarlyStopping):
        def get_monitor_value(self, logs):
            return -logs["val_loss"]

    model, stop = classifier(), copy.deepcopy(Worst())
    history = model.fit(*TRAIN, validation_data=VAL, epochs=3, verbose=0, callbacks=[stop]).history
    assert model.evaluate(*VAL, verbose=0) == pytest.approx(max(history["val_loss"]))
