"""Verdicts that take more than the trend of the validation loss, and the truth of the report."""

import math

import keras
import numpy as np
import pytest

from kerasreg import diagnose
from kerasreg.diagnosis.advice import CallbackFindings
from kerasreg.diagnosis.curves import read_curves
from kerasreg.diagnosis.model_facts import ModelFacts
from kerasreg.diagnosis.report import build_diagnosis

T = np.arange(40)


def settles(start, end, pace=4):
    return end + (start - end) * np.exp(-T / pace)


RISES = settles(1.3, 0.7) + 0.025 * np.maximum(T - 8, 0)
MEMORISES = settles(1.3, 0.05, 6)
AT_CHANCE = {"loss": settles(0.9, math.log(2), 1), "val_loss": settles(0.8, math.log(2), 1)}
LANGUAGE = {"loss": settles(7, 2.56), "val_loss": settles(6, 3.69)}
CASES = {
    "flat far above": ({"loss": MEMORISES, "val_loss": settles(1.2, 0.8)}, "large_gap"),
    "creeping far above": ({"loss": MEMORISES, "val_loss": settles(1.2, 0.8, 20)}, "large_gap"),
    "falling far above": ({"loss": MEMORISES, "val_loss": 1.3 - T / 50}, "still_improving"),
    "a tiny gap": ({"loss": settles(0.6, 0.002, 3), "val_loss": settles(0.4, 0.02, 3)}, "good_fit"),
    "ln 2": (AT_CHANCE, "underfitting"),
    "accuracy at chance": ({**AT_CHANCE, "val_accuracy": np.full(40, 0.5)}, "underfitting"),
    "ln 2 by coincidence": ({**AT_CHANCE, "val_accuracy": settles(0.4, 0.75)}, "good_fit"),
    "the commonest class": (
        # 0.325 is the entropy of classes of 90% and 10%.
        {"loss": settles(0.6, 0.325), "val_loss": settles(0.5, 0.325), "val_acc": T * 0 + 0.9},
        "underfitting",
    ),
    "high accuracy from the start": (
        {"loss": settles(0.06, 0.03), "val_loss": settles(0.06, 0.035), "val_acc": T * 0 + 0.985},
        "good_fit",
    ),
    "high accuracy under label smoothing": (
        {"loss": settles(0.9, 0.55), "val_loss": settles(0.7, 0.56), "val_acc": T * 0 + 0.975},
        "good_fit",
    ),
    "a little memorised, and still at chance": (
        {"loss": settles(0.8, 0.6), "val_loss": T * 0 + 0.7, "val_acc": T * 0 + 0.5},
        "underfitting",
    ),
    "accuracy peaks early": (
        {
            "loss": MEMORISES,
            "val_loss": RISES,
            "val_accuracy": np.interp(T, [0, 3, 9, 39], [0.4, 0.703, 0.65, 0.64]),
        },
        "overfitting",
    ),
    "AUC falls under a calibrated loss": (
        {
            "loss": MEMORISES,
            "val_loss": RISES,
            "val_calibrated_loss": settles(0.69, 0.67),
            "val_accuracy": np.full(40, 0.9),
            "val_auc": np.linspace(0.655, 0.546, 40),
        },
        "overfitting",
    ),
    "the calibrated loss holds": (
        {"loss": MEMORISES, "val_loss": RISES, "val_calibrated_loss": settles(0.9, 0.6)},
        "overconfident",
    ),
    "class weights hide the gap": (
        {
            "loss": settles(1.3, 0.5),
            "val_loss": settles(0.7, 0.3, 30),
            "auc": settles(0.55, 0.96),
            "val_auc": settles(0.55, 0.61),
        },
        "large_gap",
    ),
    "accuracy holds, far below training's": (
        {
            "loss": MEMORISES,
            "val_loss": RISES,
            "val_calibrated_loss": settles(0.9, 0.6),
            "accuracy": settles(0.5, 0.96),
            "val_accuracy": settles(0.5, 0.63),
        },
        "overfitting",
    ),
    "the same, told by the training loss": (
        {"loss": MEMORISES, "val_loss": RISES, "val_accuracy": settles(0.5, 0.63)},
        "overfitting",
    ),
    "accuracy holds, near training's": (
        {"loss": MEMORISES, "val_loss": RISES, "acc": T * 0 + 0.96, "val_acc": settles(0.5, 0.9)},
        "overconfident",
    ),
    "a language model": (LANGUAGE, "large_gap"),
    "a language model at 4.5 against 5.4": (
        {"loss": settles(9, 4.5), "val_loss": settles(8, 5.4)},
        "large_gap",
    ),
    "a language model that fits": ({**LANGUAGE, "val_loss": settles(6, 2.9)}, "good_fit"),
    "a language model that still learns": (
        {**LANGUAGE, "val_loss": settles(6, 3.3, 20)},
        "still_improving",
    ),
    "a regression with those losses": ({**LANGUAGE, "val_mae": settles(2, 1.5)}, "good_fit"),
    "falling by fits and starts": (
        {
            "loss": [1.3, 0.42, 0.25, 0.17, 0.13, 0.1, 0.09, 0.07, 0.06, 0.05, 0.05, 0.05],
            "val_loss": [0.45, 0.26, 0.2, 0.18, 0.19, 0.14, 0.14, 0.15, 0.11, 0.11, 0.12, 0.095],
        },
        "still_improving",
    ),
    "swinging down to training loss": (
        {"loss": MEMORISES[:10], "val_loss": [3.3, 0.9, 1.4, 1.8, 0.6, 2.3, 0.2, 1.5, 0.1, 2.8]},
        "inconclusive",
    ),
    "mAP rises across a gap": (
        {"loss": settles(7, 3), "val_loss": settles(8, 4.6, 16), "val_map": T / 80},
        "still_improving",
    ),
    "a level mAP is no guess": (
        {"loss": settles(4, 3), "val_loss": settles(4, 3.2), "val_map": T * 0 + 0.5},
        "good_fit",
    ),
    "validation is always zero": ({"loss": MEMORISES, "val_loss": T * 0}, "inconclusive"),
    "validation is NaN": ({"loss": MEMORISES, "val_loss": T * np.nan}, "diverged"),
    "worse than it began": (
        {"loss": MEMORISES[:8], "val_loss": [0.5, 0.9, 0.75, 0.95, 0.8, 0.9, 0.85, 0.8]},
        "overfitting",
    ),
    "a short climb": (
        {"loss": MEMORISES[:6], "val_loss": [1.4, 0.8, 0.6, 0.62, 0.68, 0.72]},
        "overfitting",
    ),
    "down from a spike": (
        {"loss": MEMORISES[:9], "val_loss": [1, 0.7, 0.5, 0.6, 0.4, 5, 8, 2, 1.3]},
        "inconclusive",
    ),
}


@pytest.mark.parametrize("name", CASES)
def test_verdicts(name):
    logs, verdict = CASES[name]
    assert diagnose(logs).verdict == verdict


@pytest.mark.parametrize("offset", [-1000, 0, 90, 110])
@pytest.mark.parametrize(
    ("train", "val", "verdict"),
    [
        (settles(-100, -120, 8), np.interp(T, [0, 15, 39], [-100, -107, -105]), "overfitting"),
        (settles(-100, -120), settles(-100, -107), "large_gap"),
        (settles(-100, -120), settles(-100, -119.5), "good_fit"),
        (-100 - T / 2, -100 - T / 2.2, "still_improving"),
        (np.r_[settles(-100, -120)[:36], [-60] * 4], settles(-100, -119), "diverged"),
    ],
)
def test_a_negative_loss_is_judged_alike_wherever_it_lies(train, val, verdict, offset):
    assert diagnose({"loss": train + offset, "val_loss": val + offset}).verdict == verdict


def test_a_constant_does_not_call_a_model_that_ranks_its_training_data_underfit():
    curves = read_curves(CASES["class weights hide the gap"][0], T)
    assert build_diagnosis(curves, ModelFacts(), constant_loss=0.3).verdict == "large_gap"


@pytest.mark.parametrize(
    ("reference", "verdict"),
    [
        ({}, "inconclusive"),
        ({"target_loss": 0.6}, "good_fit"),
        ({"constant_loss": 2.3}, "good_fit"),
        ({"constant_loss": 0.5}, "large_gap"),
        ({"constant_loss": 0.41}, "underfitting"),
    ],
)
def test_a_reference_settles_a_run_that_never_moved(reference, verdict):
    curves = read_curves({"loss": T * 0 + 0.4, "val_loss": T * 0 + 0.5}, T)
    assert build_diagnosis(curves, ModelFacts(), **reference).verdict == verdict


def test_a_frozen_run_names_its_learning_rate_and_gets_the_remedies():
    logs = {"loss": settles(0.6, 0.14), "val_loss": settles(0.5, 0.31)}
    frozen = diagnose({**logs, "learning_rate": 1e-3 * 0.1 ** (T // 10)})
    assert frozen.verdict == "large_gap"
    assert "learning rate fell from 0.001 to 1e-06" in frozen.evidence
    assert "EarlyStopping()" in frozen.advice
    assert "learning rate" not in str(diagnose({**logs, "learning_rate": np.full(40, 1e-3)}))


@pytest.mark.parametrize("noise", [0.05, 0.1])
@pytest.mark.parametrize(("train", "verdict"), [(0.1, "large_gap"), (0.48, "good_fit")])
def test_noise_hides_neither_a_gap_nor_a_plateau(noise, train, verdict):
    rng = np.random.default_rng(0)
    runs = settles(1.1, 0.5) * (1 + noise * rng.normal(size=(100, 40)))
    found = [diagnose({"loss": settles(1.2, train), "val_loss": val}).verdict for val in runs]
    assert found.count(verdict) >= 85


def test_skipping_early_validations_does_not_shrink_what_was_learned():
    logs = {"loss": settles(2, 0.02, 1), "val_loss": settles(1, 0.06, 1)[4::5]}
    assert diagnose(logs, validation_freq=5).verdict == "good_fit"


@pytest.mark.parametrize(
    ("logs", "differ"),
    [
        ({"loss": settles(1, 0.2), "val_loss": settles(1.6, 0.8)}, True),
        ({"loss": settles(1, 0.2), "val_loss": settles(0.9, 0.8)}, False),
        # A small validation set can be this much easier by chance.
        ({"train_data_loss": settles(1, 0.5), "val_data_loss": settles(1, 0.3)}, False),
        # One epoch can fit a small training set this much better.
        ({"train_data_loss": settles(0.28, 0.01), "val_data_loss": settles(0.38, 0.17)}, False),
        # Dropout explains this one.
        ({"loss": settles(1, 0.5), "val_loss": settles(1, 0.3)}, False),
    ],
)
def test_sets_that_may_differ(logs, differ):
    logs = {"loss": logs.get("train_data_loss"), "val_loss": logs.get("val_data_loss"), **logs}
    assert ("two sets may differ" in str(diagnose(logs))) == differ


@pytest.mark.parametrize("has_dropout", [False, True])
def test_the_gap_blames_dropout_only_where_there_is_some(has_dropout):
    history = keras.callbacks.History()
    hidden = keras.layers.Dropout(0.5) if has_dropout else keras.layers.ReLU()
    history.set_model(keras.Sequential([keras.Input((2,)), hidden, keras.layers.Dense(1)]))
    history.history = CASES["a tiny gap"][0]
    assert ("dropout" in dict(diagnose(history).rows())["Gap"]) == has_dropout
    assert "dropout" not in dict(diagnose(history.history).rows())["Gap"]


@pytest.mark.parametrize("verdict", ["overfitting", "overconfident"])
def test_only_a_history_is_sent_to_the_callback(verdict):
    accuracy = settles(0.5, 0.9) if verdict == "overconfident" else 0.8 - T / 100
    logs = {"loss": MEMORISES, "val_loss": RISES, "val_accuracy": accuracy}
    assert diagnose(logs).verdict == verdict
    assert "EarlyStopping()" in diagnose(logs).advice
    reported = build_diagnosis(read_curves(logs, T), ModelFacts(), found=CallbackFindings())
    assert "EarlyStopping" not in reported.advice


def test_a_measurement_that_stops_in_mid_run_is_no_divergence():
    logs = CASES["flat far above"][0]
    stopped = np.where(T < 5, 1.0, np.nan)
    curves = read_curves({**logs, "train_data_loss": stopped, "val_data_loss": stopped}, T)
    np.testing.assert_array_equal(curves.val, logs["val_loss"])
