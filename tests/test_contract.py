"""What must hold for every exported object. A new export joins through `exports.arguments`."""

import copy
import inspect
import json
import pickle

import keras
import numpy as np
import pytest
from exports import EXPORTS, IN_MODELS, INPUT_SHAPE, arguments, make, model_with
from support import BACKEND, INSTALLED_BACKENDS, ROOT, assert_same_weights, normal, numpy, python

from kerasreg import layers

X, Y = normal(16, *INPUT_SHAPE), normal(16, 2, seed=1)
RANDOM = [name for name in layers.__all__ if "seed" in inspect.signature(EXPORTS[name]).parameters]
LOAD = """
import sys, keras, kerasreg, numpy as np
model = keras.saving.load_model(sys.argv[1] + "/model.keras")
x, y, expected, loss = np.load(sys.argv[1] + "/io.npz").values()
np.testing.assert_allclose(model.predict_on_batch(x), expected, atol=1e-5)
np.testing.assert_allclose(model.evaluate(x, y, verbose=0), loss, rtol=1e-4)
assert isinstance(model.optimizer, kerasreg.optimizers.Proximal)
assert int(model.optimizer.iterations.numpy()) == 2
"""


def through_config(item):
    text = json.dumps(keras.saving.serialize_keras_object(item))
    return keras.saving.deserialize_keras_object(json.loads(text))


def comparable(value):
    return keras.saving.serialize_keras_object(value)


def test_every_export_has_an_example():
    assert set(arguments()) == set(EXPORTS)


@pytest.mark.parametrize("name", EXPORTS)
@pytest.mark.parametrize(
    "round_trip", [through_config, lambda item: pickle.loads(pickle.dumps(item)), copy.deepcopy]
)
def test_arguments_survive(name, round_trip):
    given = arguments()[name]
    restored = round_trip(EXPORTS[name](**given))
    assert isinstance(restored, EXPORTS[name])
    if name == "Proximal":
        assert isinstance(restored, keras.optimizers.SGD)
        assert (float(restored.learning_rate.numpy()), restored.momentum) == (0.25, 0.5)
        return
    for key, value in given.items():
        kept = getattr(restored, key)
        assert kept == value or comparable(kept) == comparable(value), key


@pytest.mark.parametrize("name", EXPORTS)
@pytest.mark.parametrize("bad", [float("nan"), -2.5, "0.3", True])
def test_bad_numbers_are_named(name, bad):
    signed = {"baseline", "target_loss", "min_delta", "verbose"}
    signed |= {"threshold"} if name == "VariationalDropoutDense" else set()
    for key, value in arguments()[name].items():
        if type(value) in (int, float) and not (key in signed and bad in (-2.5, True)):
            with pytest.raises(ValueError, match=rf"`{key}`: expected .*Received: {key}={bad!r}"):
                EXPORTS[name](**{**arguments()[name], key: bad})


@pytest.mark.parametrize("name", [name for name, given in arguments().items() if "rate" in given])
def test_a_rate_of_one_is_refused(name):
    with pytest.raises(ValueError, match=r"`rate`.*\[0, 1\)"):
        EXPORTS[name](**{**arguments()[name], "rate": 1.0})


@pytest.mark.parametrize("name", RANDOM)
def test_noise_under_fit_and_none_under_predict(name):
    def step_losses():
        keras.utils.set_random_seed(5)
        model = keras.Sequential([keras.Input(INPUT_SHAPE), make(name), keras.layers.Dense(1)])
        model.compile(keras.optimizers.SGD(0.0), "mse", metrics=["mae"])
        y = np.zeros((len(X), *model.output_shape[1:]))
        return model, model.fit(X, y, epochs=4, shuffle=False, verbose=0).history["mae"]

    model, losses = step_losses()
    assert len(set(losses)) == 4
    assert step_losses()[1] == losses
    np.testing.assert_array_equal(model.predict_on_batch(X), model.predict_on_batch(X))


@pytest.mark.parametrize("name", RANDOM)
def test_neighbouring_seeds_share_no_mask(name):
    draws = []
    for seed in (1, 2):
        keras.utils.set_random_seed(0)
        layer = EXPORTS[name](**{**arguments()[name], "seed": seed})
        draws += [numpy(layer(X, training=True)).tobytes() for _ in range(3)]
    assert len(set(draws)) == 6


@pytest.mark.parametrize("name", IN_MODELS)
def test_clone_and_pickle(name):
    model = model_with([name])
    clone = keras.models.clone_model(model)
    clone.set_weights(model.get_weights())
    for other in (clone, pickle.loads(pickle.dumps(model))):
        np.testing.assert_allclose(numpy(other(X)), numpy(model(X)), atol=1e-6)
        np.testing.assert_allclose(numpy(sum(other.losses)), numpy(sum(model.losses)), rtol=1e-5)


@pytest.mark.thorough
@pytest.mark.parametrize("policy", ["mixed_float16", "mixed_bfloat16"])
def test_mixed_precision(policy):
    reference = model_with(IN_MODELS)
    keras.config.set_dtype_policy(policy)
    for name in layers.__all__:
        for training in (True, False):
            output = make(name)(X, training=training)
            assert keras.backend.standardize_dtype(output.dtype) == policy.removeprefix("mixed_")
    model = model_with(IN_MODELS)
    model.set_weights(reference.get_weights())
    np.testing.assert_allclose(numpy(model(X)), numpy(reference(X)), atol=0.06)
    losses = model.fit(X, Y, epochs=12, verbose=0).history["loss"]
    assert losses[-1] < losses[0]
    assert all(np.isfinite(w).all() for w in model.get_weights())


@pytest.mark.slow
@pytest.mark.parametrize("jit", [False, True])
def test_training_with_an_unknown_batch_size(jit):
    import tensorflow as tf

    model = model_with(IN_MODELS)
    model.compile(model.optimizer, "mse", jit_compile=jit)
    assert model.jit_compile == jit
    data = tf.data.Dataset.from_tensor_slices((X, Y)).batch(16 if BACKEND == "torch" else 10)
    losses = model.fit(data, epochs=4, verbose=0, shuffle=False).history["loss"]
    assert losses[-1] < losses[0]


@pytest.mark.slow
@pytest.mark.parametrize("backend", INSTALLED_BACKENDS)
def test_a_saved_model_loads_in_a_fresh_process(backend, tmp_path):
    model = model_with(IN_MODELS)
    model.fit(X, Y, epochs=2, verbose=0)
    model.save(tmp_path / "model.keras")
    np.savez(tmp_path / "io.npz", X, Y, model.predict_on_batch(X), model.evaluate(X, Y, verbose=0))
    python("-c", LOAD, tmp_path, KERAS_BACKEND=backend)


@pytest.mark.thorough
def test_weights_files_and_checkpoints_load(tmp_path):
    model = model_with(IN_MODELS)
    checkpoints = [
        keras.callbacks.ModelCheckpoint(tmp_path / "model.keras"),
        keras.callbacks.ModelCheckpoint(tmp_path / "model.weights.h5", save_weights_only=True),
    ]
    model.fit(X, Y, verbose=0, callbacks=checkpoints)
    fresh = model_with(IN_MODELS)
    fresh.optimizer.build(fresh.trainable_variables)
    fresh.load_weights(tmp_path / "model.weights.h5")
    for other in (fresh, keras.saving.load_model(tmp_path / "model.keras")):
        assert_same_weights(other.get_weights(), model.get_weights())


@pytest.mark.parametrize(
    "path", sorted((ROOT / "tests/saved").glob("*.keras")), ids=lambda p: p.stem
)
def test_models_saved_by_releases_still_load(path):
    model = keras.saving.load_model(path)
    x, y, expected, loss = np.load(path.with_suffix(".npz")).values()
    np.testing.assert_allclose(model.predict_on_batch(x), expected, atol=1e-5)
    # The stored losses are means over batches of one.
    np.testing.assert_allclose(model.evaluate(x, y, batch_size=1, verbose=0), loss, rtol=1e-4)
    assert int(model.optimizer.iterations.numpy()) == 2


@pytest.mark.parametrize(
    "path", sorted((ROOT / "tests/saved").glob("*.json")), ids=lambda p: p.stem
)
def test_configs_saved_by_releases_still_load(path):
    for config in json.loads(path.read_text()):
        restored = keras.saving.deserialize_keras_object(config)
        assert config["config"].items() <= comparable(restored)["config"].items()
