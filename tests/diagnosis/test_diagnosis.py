import dataclasses
import json
import re

import keras
import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from keras import layers as kl
from support import classifier, noisy_classes, normal

import kerasreg
from kerasreg import diagnose
from kerasreg.callbacks import EarlyStopping

T = np.arange(60)
FALLING = 0.1 + np.exp(-T / 8)
LEVEL = 0.3 + np.exp(-T / 5)
RISING = LEVEL + 0.01 * np.maximum(T - 20, 0)
RUNS = {
    "overfitting": {"loss": FALLING, "val_loss": RISING, "val_accuracy": 1.1 - RISING},
    "overconfident": {"loss": FALLING, "val_loss": RISING, "val_accuracy": 1 - LEVEL / 2},
    "still_improving": {"loss": 1 / (1 + T / 30), "val_loss": 0.1 + 1 / (1 + T / 30)},
    "large_gap": {"loss": FALLING, "val_loss": LEVEL},
    "good_fit": {"loss": LEVEL - 0.03, "val_loss": LEVEL},
    "underfitting": {"loss": LEVEL + 1, "val_loss": LEVEL + 1.02},
    "diverged": {"loss": [1, 0.8, 5, np.inf, np.nan], "val_loss": [1, 0.9, 6, np.nan, np.nan]},
    "inconclusive": {"loss": [1, 0.5, 0.3], "val_loss": [1, 0.7, 0.9]},
}
TRAIN, VAL = noisy_classes()


@pytest.mark.parametrize("verdict", RUNS)
def test_each_verdict_with_its_report_and_pictures(verdict):
    import matplotlib.pyplot as plt

    diagnosis = diagnose(RUNS[verdict], target_loss=0.5)
    assert diagnosis.verdict == verdict
    assert re.search(r"\d", diagnosis.evidence)
    assert diagnosis.advice.split()[0] in str(diagnosis)
    assert json.loads(json.dumps(diagnosis.to_dict(), allow_nan=False))["verdict"] == verdict
    ax = plt.figure().subplots()
    assert diagnosis.plot(ax) is ax
    np.testing.assert_array_equal(ax.lines[1].get_ydata(), RUNS[verdict]["val_loss"])
    assert f"best (epoch {diagnosis.best_epoch + 1})" in ax.get_legend_handles_labels()[1]
    plt.close()


def test_epochs_and_gap():
    diagnosis = diagnose(RUNS["overfitting"])
    assert diagnosis.best_epoch == RISING.argmin()
    assert abs(diagnosis.onset_epoch - RISING.argmin()) <= 3
    assert diagnosis.gap == pytest.approx(RISING[-1] - FALLING[-1])


def verdicts(val, noise, train=FALLING, length=60):
    rng = np.random.default_rng(0)
    runs = (val * (1 + noise * rng.normal(size=60)) for _ in range(200))
    return np.array(
        [diagnose({"loss": train[:length], "val_loss": v[:length]}).verdict for v in runs]
    )


@pytest.mark.thorough
@pytest.mark.parametrize("noise", [0.02, 0.1, 0.25])
def test_noise_is_rarely_taken_for_overfitting(noise):
    assert (verdicts(LEVEL, noise) == "overfitting").mean() <= 0.03
    assert (verdicts(LEVEL, noise, length=12) == "overfitting").mean() <= 0.03
    assert (verdicts(LEVEL, noise) == "still_improving").mean() <= 0.05
    assert not (verdicts(RISING, noise) == "good_fit").any()


def test_overfitting_shows_through_moderate_noise():
    assert (verdicts(RISING, 0.1) == "overfitting").mean() >= 0.95


@pytest.mark.parametrize(
    ("logs", "verdict"),
    [
        ({"loss": LEVEL + 0.4, "val_loss": LEVEL}, "good_fit"),
        (
            {"loss": FALLING, "val_loss": LEVEL + 0.6 * np.exp(-(((T - 42) / 12) ** 2))},
            "inconclusive",
        ),
        ({"loss": LEVEL, "val_loss": LEVEL + 0.6 * np.exp(-(((T - 25) / 5) ** 2))}, "good_fit"),
        ({"loss": LEVEL, "val_loss": np.r_[LEVEL[:-1], 3]}, "good_fit"),
        ({"loss": RISING, "val_loss": RISING}, "inconclusive"),
        ({"loss": np.ones(20), "val_loss": np.ones(20)}, "inconclusive"),
        ({"loss": 1.3**T, "val_loss": 1.3**T}, "diverged"),
        ({"loss": FALLING - 3, "val_loss": RISING - 3}, "overfitting"),
        ({"loss": FALLING}, "inconclusive"),
        ({"loss": FALLING[:4], "val_loss": [np.nan, np.nan, 1, np.nan]}, "inconclusive"),
        ({"loss": [1, 1, 1, np.nan], "val_loss": [np.nan, 1, np.nan, np.nan]}, "diverged"),
    ],
)
def test_awkward_curves(logs, verdict):
    assert diagnose(logs, target_loss=None).verdict == verdict


@given(st.lists(st.tuples(st.floats(width=32), st.floats(width=32)), min_size=1, max_size=30))
def test_any_curve_gets_a_report(pairs):
    train, val = map(list, zip(*pairs))
    diagnosis = diagnose({"loss": train, "val_loss": val})
    json.dumps(diagnosis.to_dict(), allow_nan=False)
    if diagnosis.best_epoch is not None:
        assert val[diagnosis.best_epoch] == min(filter(np.isfinite, val))


@given(st.sampled_from(list(RUNS)), st.integers(-20, 20))
def test_verdicts_do_not_depend_on_units(verdict, power):
    scale = 2.0**power
    logs = {k: np.multiply(v, scale if "loss" in k else 1) for k, v in RUNS[verdict].items()}
    assert diagnose(logs, target_loss=0.5 * scale).verdict == verdict


@pytest.mark.thorough
@pytest.mark.parametrize("freq", [1, 3])
def test_a_history_its_dict_and_its_csv_agree(freq, tmp_path):
    log = keras.callbacks.CSVLogger(tmp_path / "log.csv")
    options = {"validation_data": VAL, "validation_freq": freq, "epochs": 22, "verbose": 0}
    history = classifier().fit(*TRAIN, callbacks=[log], **options)
    for form in (history, history.history, pd.read_csv(tmp_path / "log.csv")):
        diagnosis = diagnose(form)
        assert diagnosis.verdict == "overfitting"
        assert diagnosis.best_epoch == freq * (np.argmin(history.history["val_loss"]) + 1) - 1


def test_unreadable_histories():
    with pytest.raises(ValueError, match=r"neither.*\['accuracy'\]"):
        diagnose({"accuracy": [1]})
    with pytest.raises(ValueError, match="history"):
        diagnose([1, 2])
    with pytest.raises(ValueError, match="validation_freq"):
        diagnose({"loss": np.ones(11), "val_loss": [2, 1]})
    assert diagnose({"loss": np.ones(11), "val_loss": [2, 1]}, validation_freq=5).best_epoch == 9


def test_users_text_stays_text_in_html():
    text = "<script>`<b>`</script>"
    page = dataclasses.replace(
        diagnose(RUNS["good_fit"]), evidence=text, notes=(text,)
    )._repr_html_()
    assert "<script>" not in page
    assert "<b>" not in page
    assert "&lt;script&gt;" in page
    assert "data:image/png;base64," in page


def test_underfitting_is_measured_against_a_constant_and_the_advice_runs():
    hidden = kl.Dense(4, "relu", kernel_regularizer=kerasreg.regularizers.L2(50), name="narrow")
    model, stop = classifier(hidden), EarlyStopping(patience=None, validation_data=VAL)
    model.fit(*TRAIN, epochs=25, verbose=0, callbacks=[stop])
    shares = np.bincount(VAL[1]) / len(VAL[1])
    assert stop.diagnosis.verdict == "underfitting"
    assert f"{-shares @ np.log(shares):.4g}" in stop.diagnosis.evidence
    assert "widen 'narrow' from 4" in stop.diagnosis.advice
    assert "`with kerasreg.recipe(model, l2=0):`" in stop.diagnosis.advice


@pytest.mark.parametrize("mode", [None, False, True])
def test_a_leaked_training_flag_is_named(mode):
    inputs = keras.Input((12,))
    base = keras.Sequential([kl.Dense(8), kl.Dropout(0.1, name="meant")])
    x = base(inputs) if mode is None else base(inputs, training=mode)
    x = kl.BatchNormalization(name="norm")(kl.Dropout(0.5, name="late")(x))
    model = keras.Model(inputs, kl.Dense(1)(x))
    model.compile(keras.optimizers.SGD(0.0), "mse")
    history = model.fit(normal(8, 12), normal(8, 1), epochs=2, verbose=0, shuffle=False)
    advice = diagnose(history).advice
    # Whether the flag leaks depends on the Keras release, so look at what really happens.
    is_off = history.history["loss"][0] == history.history["loss"][1]
    before = model.get_layer("norm").moving_mean.numpy()
    model.predict_on_batch(normal(8, 12))
    overwrites = (model.get_layer("norm").moving_mean.numpy() != before).any()
    assert ("switched off during training in ['late']" in advice) == is_off
    assert ("moving statistics of ['norm']" in advice) == overwrites


def test_stage_two_of_fine_tuning_keeps_its_flag_and_gets_its_dropout_back():
    inputs = keras.Input((12,))
    base = keras.Sequential([kl.Dense(8), kl.BatchNormalization(name="norm")])
    x = kl.Dropout(0.5, name="late")(base(inputs, training=False))
    model = keras.Model(inputs, kl.Dense(1)(x))
    model.compile(keras.optimizers.SGD(0.0), "mse")

    def fit():
        return model.fit(normal(8, 12), normal(8, 1), epochs=2, verbose=0, shuffle=False)

    history = fit()
    if len(set(history.history["loss"])) > 1:
        pytest.skip("the flag does not leak in this Keras")
    advice = diagnose(history).advice
    assert "Remove it" not in advice
    with eval(re.search(r"`with (.*?):`", advice)[1]):
        assert len(set(fit().history["loss"])) == 2
    assert not base.get_layer("norm").moving_mean.numpy().any()
