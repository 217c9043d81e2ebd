"""`regularize` on a `Sequential` that does not start with `keras.Input`."""

import keras
import numpy as np
import pytest
from keras import layers as kl
from support import BACKEND, noisy_classes, normal, numpy

import kerasreg
from kerasreg.surgery.ensemble.model import Ensemble

(X, Y), VAL = noisy_classes()
ADVICE = {"ensemble": 3, "dropout": 0.1, "feature_penalty": 1e-3, "learning_rate": 0.05, "seed": 0}


def bare(*front):
    model = keras.Sequential([*front, kl.Dense(8, "relu", name="hidden"), kl.Dense(3, "softmax")])
    model.compile("adam", "sparse_categorical_crossentropy", metrics=["accuracy"])
    return model


def batches():
    return ((X[i : i + 40], Y[i : i + 40]) for i in (0, 40, 80))


@pytest.mark.slow
def test_it_is_finished_at_the_first_fit(tmp_path):
    original = bare()
    model = kerasreg.regularize(original, **ADVICE)
    stop = kerasreg.callbacks.EarlyStopping(report=False)
    logs = model.fit(X, Y, validation_data=VAL, epochs=5, callbacks=[stop], verbose=0).history
    assert type(model) is Ensemble and model.get_layer("hidden").members == 3
    assert numpy(model.optimizer.learning_rate) == pytest.approx(0.05)
    assert logs["accuracy"][-1] > 0.6
    assert not original.built
    model.save(tmp_path / "model.keras")
    loaded = keras.saving.load_model(tmp_path / "model.keras")
    np.testing.assert_allclose(numpy(loaded(X)), model.predict(X, verbose=0), atol=1e-6)


@pytest.mark.parametrize("first_use", ["generator", "dataset", "call", "build"])
def test_any_first_use_finishes_it_and_loses_no_batch(first_use):
    model = kerasreg.regularize(bare(), l2=0.1, where="hidden")
    if first_use == "generator":
        model.fit(batches(), steps_per_epoch=3, shuffle=False, verbose=0)
        assert model.optimizer.iterations.numpy() == 3
    elif first_use == "dataset":
        import tensorflow as tf

        model.evaluate(tf.data.Dataset.from_tensor_slices((X, Y)).batch(60), verbose=0)
    else:
        model(X) if first_use == "call" else model.build((None, 12))
    assert type(model) is keras.Sequential and len(model.losses) == 1
    assert model.input_shape == (None, 12)


def test_errors_name_their_cause_and_leave_it_usable(tmp_path):
    model = kerasreg.regularize(bare(), l2=0.1)
    with pytest.raises(ValueError, match="before saving"):
        model.save(tmp_path / "model.keras")
    with pytest.raises(ValueError, match=r"model\.build"), kerasreg.recipe(model, mixup=0.2):
        model.fit(X, Y, verbose=0)
    with pytest.raises(ValueError, match="one array"):
        model.predict({"a": X})
    assert model(X).shape == (len(X), 3)
    with pytest.raises(ValueError, match="`dropout`"):
        kerasreg.regularize(bare(), dropout=2)


@pytest.mark.slow
def test_one_that_fit_built_keeps_taking_any_batch_size():
    original = bare()
    original.fit(X, Y, batch_size=40, verbose=0)
    model = kerasreg.regularize(original, **ADVICE)
    assert np.isfinite(model.fit(X, Y, batch_size=50, verbose=0).history["loss"]).all()
    np.testing.assert_allclose(numpy(kerasreg.strip(model)(X[:7])), numpy(model(X[:7])), atol=1e-5)


@pytest.mark.parametrize("is_built", [False, True])
def test_sequences_keep_their_freedom_of_length(is_built):
    original = bare(kl.GlobalAveragePooling1D())
    if is_built:
        original(normal(2, 4, 3))
    model = kerasreg.regularize(original, ensemble=2)
    for length in (4, 6):
        assert model(normal(2, length, 3)).shape == (2, 3)
    with pytest.raises(ValueError, match="axis -1 of input shape to have value 3"):
        model(normal(2, 4, 5))


@pytest.mark.slow
@pytest.mark.skipif(BACKEND != "tensorflow", reason="strings are TensorFlow's")
@pytest.mark.parametrize("is_built", [False, True])
def test_texts(is_built):
    import tensorflow as tf

    words = kl.TextVectorization(vocabulary=["a", "b"], output_sequence_length=2)
    original, texts = bare(words, kl.Embedding(4, 3), kl.Flatten()), tf.constant(["a b", "b c"])
    if is_built:
        original.fit(texts, np.arange(2), verbose=0)
    model = kerasreg.regularize(original, **ADVICE)
    assert np.isfinite(model.fit(texts, np.arange(2), verbose=0).history["loss"]).all()
