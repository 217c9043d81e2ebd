"""`recipe`, `regularize`, `strip` and `predict_mc` over the table of real set-ups."""

import keras
import numpy as np
import pytest
from setups import SETUPS

import kerasreg
from kerasreg.callbacks import EarlyStopping

pytestmark = [pytest.mark.slow, pytest.mark.parametrize("build", SETUPS.values())]
NOISE = {"dropout": 0.2, "dropconnect": 0.1}
PENALTIES = {"l2": 1e-3, "weight_decay": 0.01}


def predictions(model, x):
    for layer in model.layers:
        if getattr(getattr(layer, "layer", layer), "stateful", False):
            layer.reset_state()
    return np.concatenate([y.ravel() for y in keras.tree.flatten(model.predict(x, 20, verbose=0))])


def test_recipe(build):
    setup = build()
    model, has_call = setup.model, build.__name__ != "vae_without_call"
    noise = NOISE
    if build.__name__ == "transfer_learning":
        noise = {"dropout": 0.3}
    mixing = {"mixup": 0.2} if has_call else {}
    stop = EarlyStopping(setup.monitor, report=False)
    with kerasreg.recipe(model, **noise, **mixing, **PENALTIES, seed=0):
        losses = setup.fit(stop, epochs=3).history["loss"]
        assert np.isfinite(losses).all()
        # The callback checks its scores against Keras's, and drops any step that disagrees.
        assert any(
            note.startswith("No ") and "a temperature" not in note for note in stop.diagnosis.notes
        ) == bool(setup.skips)
        if not has_call:
            return
        inside = predictions(model, setup.val[0])
        sampled = kerasreg.predict_mc(model, setup.val[0], 3, batch_size=20, verbose=0)
        assert keras.tree.flatten(sampled.std)[0].max() > 0
    np.testing.assert_array_equal(predictions(model, setup.val[0]), inside)


def test_copies(build):
    setup = build()
    model = setup.model
    if build.__name__ in ("vae_without_call", "unbuilt_subclassed_model"):
        with pytest.raises(ValueError, match=r"kerasreg.recipe\(model, dropout=0.2\)"):
            kerasreg.regularize(model, dropout=0.2)
        return
    expected, arguments = predictions(model, setup.val[0]), {**NOISE, **PENALTIES}
    if build.__name__ in ("keras_hub_task", "transfer_learning"):
        arguments = {"dropout": 0.2, "weight_decay": 0.01}
    setup.model = copy = kerasreg.regularize(model, **arguments, seed=0)
    assert type(copy) is type(model)
    for other in (copy, kerasreg.strip(copy)):
        np.testing.assert_allclose(predictions(other, setup.val[0]), expected, atol=1e-6)
    assert np.isfinite(setup.fit(epochs=1).history["val_loss"]).all()
    assert (predictions(copy, setup.val[0]) != expected).any()
    np.testing.assert_array_equal(predictions(model, setup.val[0]), expected)
    sampled = kerasreg.predict_mc(copy, setup.val[0], 3, batch_size=20, verbose=0)
    assert keras.tree.flatten(sampled.std)[0].max() > 0
