"""Causes in the data are named first, with their column or class, and only with a symptom."""

import keras
import numpy as np
import pandas as pd
import pytest
from keras import layers as kl
from setups import compiled, mlp
from support import noisy_classes

import kerasreg
from kerasreg.diagnosis.data_faults import find_faults

TRAIN, VAL = noisy_classes()
NAMES = [f"c{i}" for i in range(12)]


def first_step(model, *train, **options):
    stop = kerasreg.callbacks.EarlyStopping(report=False, patience=3)
    model.fit(*train, epochs=8, callbacks=[stop], verbose=0, **options)
    return stop.diagnosis.advice.splitlines()[0]


def frame(x, **columns):
    return pd.DataFrame(x, columns=NAMES).assign(**columns)


@pytest.mark.parametrize("part", ["training", "validation"])
def test_a_missing_value_is_named_with_its_column(part):
    x, x_val = frame(TRAIN[0]), frame(VAL[0])
    (x if part == "training" else x_val).loc[[3, 110], "c7"] = np.nan
    step = first_step(compiled(mlp()), x, TRAIN[1], validation_data=(x_val, VAL[1]))
    assert f"column 'c7' of the {part} inputs: 2 of 120 values" in step


def test_an_infinite_target_is_named():
    y = np.where(np.arange(120) == 5, np.inf, 1.0)
    step = first_step(compiled(mlp(kl.Dense(1)), "mse"), TRAIN[0], y, validation_data=VAL)
    assert "the training targets: 1 of 120" in step


@pytest.mark.thorough
@pytest.mark.parametrize("is_scaled_inside", [False, True])
def test_a_wild_column_is_named_unless_the_model_scales_it(is_scaled_inside):
    x, x_val = (frame(a, c4=5000 + 1000 * a[:, 4]) for a, _ in (TRAIN, VAL))
    scaling = kl.Normalization(mean=x.mean().to_numpy(), variance=x.var().to_numpy())
    stack = [
        keras.Input((12,)),
        *[scaling] * is_scaled_inside,
        kl.Dense(32, "relu"),
        kl.Dense(3, "softmax"),
    ]
    step = first_step(
        compiled(keras.Sequential(stack)), x, TRAIN[1], validation_data=(x_val, VAL[1])
    )
    named = f"about {np.sqrt(np.mean(x.c4**2)):.3g} in column 'c4' of the training inputs"
    assert (named in step) != is_scaled_inside


def test_targets_in_dollars_are_named():
    (x, y), val = ((a, 2e5 + 5e4 * a[:, 0]) for a, _ in (TRAIN, VAL))
    step = first_step(compiled(mlp(kl.Dense(1)), "mse"), x, y, validation_data=val)
    assert f"about {np.sqrt(np.mean(y**2)):.3g} in the training targets" in step


@pytest.mark.thorough
@pytest.mark.parametrize("varies_later", [True, False])
def test_a_constant_column_under_normalization_is_named_if_it_does_harm(varies_later):
    x, x_val = frame(TRAIN[0], c9=0.0), frame(VAL[0], c9=varies_later * (VAL[0][:, 9] > 0.0))
    scaling = kl.Normalization(name="scale")
    scaling.adapt(x.to_numpy())
    model = compiled(keras.Sequential([keras.Input((12,)), scaling, kl.Dense(3, "softmax")]))
    step = first_step(model, x, TRAIN[1], validation_data=(x_val.astype("float32"), VAL[1]))
    assert ("'scale' found no variance in column 'c9'" in step) == varies_later


@pytest.mark.thorough
@pytest.mark.parametrize("is_sorted", [True, False])
def test_sorted_rows_under_validation_split_are_named_with_their_class(is_sorted):
    order = np.argsort(TRAIN[1]) if is_sorted else np.arange(120)
    step = first_step(compiled(mlp()), TRAIN[0][order], TRAIN[1][order], validation_split=0.25)
    assert ("Class 2 is" in step and "100% of the validation" in step) == is_sorted
    assert ("shuffle the rows" in step) == is_sorted


@pytest.mark.parametrize("loss", ["sparse_categorical_crossentropy", "mse"])
def test_random_splits_are_hardly_ever_said_to_differ(loss):
    model, rng = compiled(mlp(), loss), np.random.default_rng(0)

    def differ(shift):
        labels = rng.geometric(0.5, 230) if "sparse" in loss else rng.lognormal(size=230)
        x, y = np.zeros((230, 1)), labels + shift * (np.arange(230) >= 200)
        options = {"is_whole": True, "is_split": False, "reads_raw_inputs": False}
        return bool(
            find_faults(model, (x[:200], y[:200]), (x[200:], y[200:]), **options).other_labels
        )

    assert sum(differ(0) for _ in range(300)) <= 1
    assert sum(differ(5) for _ in range(50)) >= 40
