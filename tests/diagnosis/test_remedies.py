"""The first line of advice against overfitting is a call that runs on that very model."""

import contextlib
import re

import keras
import numpy as np
import pytest
from keras import layers as kl
from setups import SETUPS
from support import classifier

import kerasreg
from kerasreg.diagnosis.model_facts import describe
from kerasreg.diagnosis.remedies import regularise, relax


def advised(model):
    """The call as text, and a block that gives the model to train."""
    call = re.search(r"`(?:with )?(kerasreg.*\)):?`", regularise(describe(model))[0])[1]
    names = {"kerasreg": kerasreg, "keras": keras, "model": model, "build_model": lambda: model}
    result = eval(call, names)
    return call, contextlib.nullcontext(result) if isinstance(result, keras.Model) else result


def frozen(layer):
    layer.trainable = False
    return layer


def pooled(*convolution):
    return [*convolution, kl.GlobalAveragePooling2D()]


@pytest.mark.parametrize(
    ("shape", "hidden", "present", "absent"),
    [
        ((4,), lambda: [kl.Dense(4)], "ensemble=", "augmentation"),
        ((4, 2), lambda: [kl.Conv1D(2, 2), kl.Dropout(0.2)], "dropout=0.4", "l2"),
        ((4,), lambda: [], "l2=", "dropout"),
        ((4, 2), lambda: [kl.LSTM(4)], "dropconnect=0.3", "dropout"),
        ((4, 4, 1), lambda: pooled(kl.Conv2D(2, 2)), "RandomTranslation", "Flip"),
        ((4, 4, 3), lambda: pooled(kl.Conv2D(2, 2)), "RandomFlip", "l2"),
        ((4, 4, 3), lambda: pooled(kl.RandomFlip(), kl.Conv2D(2, 2)), "mixup", "augmentation"),
        ((4, 4, 3), lambda: pooled(frozen(kl.Conv2D(2, 2))), "RandomFlip", "cutmix"),
        ((4, 4, 3), lambda: [kl.Conv2D(2, 2)], "dropout", "augmentation"),
    ],
)
def test_the_advice_fits_the_model(shape, hidden, present, absent):
    model = keras.Sequential([keras.Input(shape), *hidden(), kl.Dense(2)])
    model.compile("sgd", "mse")
    call, block = advised(model)
    assert present in call and absent not in call
    with block:
        pass


@pytest.mark.parametrize(("optimizer", "decays"), [("adam", True), ("sgd", False)])
def test_weight_decay_is_advised_only_where_its_strength_is_known(optimizer, decays):
    model = keras.Sequential([keras.Input((4, 4, 3)), *pooled(kl.Conv2D(2, 2)), kl.Dense(2)])
    model.compile(optimizer, "mse")
    call, block = advised(model)
    assert ("weight_decay=0.1" in call) == decays
    with block:
        pass


@pytest.mark.slow
@pytest.mark.parametrize("build", SETUPS.values())
def test_the_advice_trains_each_real_set_up(build):
    setup = build()
    with advised(setup.model)[1] as setup.model:
        assert np.isfinite(setup.fit(epochs=1).history["loss"]).all()


def test_a_model_inside_a_recipe_is_known_to_be_noisy():
    model = classifier()
    with kerasreg.recipe(model, mixup=0.2, l2=0.1):
        facts = describe(model)
    assert facts.is_noisy and "recipe" in relax(facts)[0]
    assert not describe(model).is_noisy and not relax(describe(model))
