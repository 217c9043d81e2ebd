import concurrent.futures

import keras
import numpy as np
import pandas as pd
import pytest
from keras import layers as kl
from scipy import special, stats
from support import BACKEND, assert_same_weights, normal, numpy

from kerasreg import layers, predict_mc
from kerasreg._core.scopes import preserved_generators

X = normal(6, 4, 3)


class Block(keras.Model):
    def __init__(self):
        super().__init__()
        self.dropout, self.norm = kl.Dropout(0.5), kl.BatchNormalization()

    def call(self, x, training=None):
        return self.norm(self.dropout(x, training=training), training=training)


RANDOM = {
    "dropout": lambda: kl.Dropout(0.4),
    "spatial": lambda: kl.SpatialDropout1D(0.4),
    "noise": lambda: kl.GaussianNoise(0.5),
    "alpha": lambda: kl.AlphaDropout(0.2),
    "recurrent": lambda: kl.GRU(3, recurrent_dropout=0.4),
    "lstm": lambda: kl.Bidirectional(kl.LSTM(2, dropout=0.4)),
    "dropconnect": lambda: layers.DropConnect(kl.Conv1D(2, 2)),
    "dense": lambda: layers.DropConnectDense(3),
    "variational": lambda: layers.VariationalDropoutDense(3, train_size=9),
    "nested": lambda: keras.Sequential([kl.Dense(3), layers.VanillaDropout(0.4)]),
}


@pytest.mark.thorough
@pytest.mark.parametrize("name", RANDOM)
def test_it_agrees_with_a_plain_loop(name):
    model = keras.Sequential(
        [keras.Input((4, 3)), kl.Dense(3), RANDOM[name](), kl.Flatten(), kl.Dense(2)]
    )
    result = predict_mc(model, X, samples=400, seed=0, verbose=0)
    calls = {"dropconnect": 400, "dense": 200}.get(name, 10)
    tiled = np.tile(X, (4000 // calls // 6 + 1, 1, 1))
    draws = np.concatenate([numpy(model(tiled, training=True)) for _ in range(calls)]).reshape(
        -1, 6, 2
    )
    assert (np.abs(result.mean - draws.mean(axis=0)) < 0.25 * draws.std(axis=0)).all()
    np.testing.assert_allclose(result.std, draws.std(axis=0), rtol=0.2)
    assert result.entropy is None
    again = predict_mc(model, X, samples=400, seed=0, verbose=0)
    np.testing.assert_array_equal(again.mean, result.mean)


@pytest.mark.parametrize("kind", ["graph", "subclassed", "nested"])
def test_normalisation_stays_in_inference_mode_and_nothing_changes(kind):
    model = {
        "graph": lambda: keras.Sequential([keras.Input((4, 3)), *Block().layers]),
        "subclassed": Block,
        "nested": lambda: keras.Sequential([keras.Input((4, 3)), Block()]),
    }[kind]()
    x = np.full((6, 4, 3), 10, "float32")
    expected = model.predict(x, verbose=0)
    before = [v.numpy() for v in model.variables]
    result = predict_mc(model, x, samples=300, verbose=0)
    assert (result.mean.mean(), result.std.mean()) == pytest.approx((10, 10), rel=0.03)
    assert_same_weights([v.numpy() for v in model.variables], before)
    np.testing.assert_array_equal(model.predict(x, verbose=0), expected)


def test_attention_dropout_masks_and_several_inputs_and_outputs():
    tokens, extra = keras.Input((4,), dtype="int32", name="tokens"), keras.Input((2,), name="extra")
    x = kl.Embedding(5, 3, mask_zero=True)(tokens)
    attended = kl.BatchNormalization()(kl.MultiHeadAttention(1, 2, dropout=1e-9)(x, x))
    pooled = kl.GlobalAveragePooling1D()(attended)
    attended = kl.MultiHeadAttention(1, 2, dropout=0.5)(attended, attended)
    outputs = {"pooled": pooled, "attended": attended, "fixed": kl.Dense(3, "softmax")(extra)}
    model = keras.Model({"tokens": tokens, "extra": extra}, outputs)
    data = {"tokens": np.array([[1, 2, 0, 0], [3, 4, 1, 0]]), "extra": normal(2, 2)}
    result, plain = predict_mc(model, data, 8, verbose=0), model.predict(data, verbose=0)
    for name in ("pooled", "fixed"):
        np.testing.assert_allclose(result.mean[name], plain[name], atol=1e-4)
    assert result.std["attended"].max() > 0
    assert result.std["fixed"].max() == 0
    assert result.entropy["pooled"] is None
    np.testing.assert_allclose(
        result.entropy["fixed"], stats.entropy(plain["fixed"], axis=1), atol=1e-5
    )


@pytest.mark.parametrize("head", ["softmax", "sigmoid", "logits"])
def test_entropy_and_mutual_information(head):
    # The one input is kept or dropped, so there are just two outcomes.
    kernel = np.array([[2.0]] if head == "sigmoid" else [[2.0, 0.0]])
    dense = kl.Dense(kernel.shape[1], None if head == "logits" else head)
    model = keras.Sequential([keras.Input((1,)), kl.Dropout(0.5), dense])
    dense.kernel.assign(kernel)
    if head == "logits":
        model.compile(loss=keras.losses.CategoricalCrossentropy(from_logits=True))
    result = predict_mc(model, np.ones((100, 1)), samples=200, seed=0, verbose=0)
    outcomes = stats.bernoulli([0.5, special.expit(4)])
    total = stats.bernoulli(outcomes.mean().mean()).entropy()
    assert result.entropy.mean() == pytest.approx(total, abs=0.01)
    assert result.mutual_information.mean() == pytest.approx(
        total - outcomes.entropy().mean(), abs=0.01
    )


def test_seeds_forms_of_data_and_the_progress_bar(capsys):
    import tensorflow as tf

    model = keras.Sequential([keras.Input((3,)), kl.Dropout(0.5, seed=0)])
    x = np.ones((8, 3))
    first = predict_mc(model, x, seed=1, batch_size=4).mean
    assert "2/2" in capsys.readouterr().out
    assert (first[:4] != first[4:]).any()
    for form, size in (
        (pd.DataFrame(x), 4),
        (tf.data.Dataset.from_tensor_slices(x).batch(4), None),
    ):
        np.testing.assert_array_equal(predict_mc(model, form, seed=1, batch_size=size).mean, first)
    whole = [predict_mc(model, form, seed=1, verbose=0).mean for form in (x, pd.DataFrame(x))]
    np.testing.assert_array_equal(*whole)
    assert (predict_mc(model, x, seed=2, batch_size=4).mean != first).any()
    assert (predict_mc(model, x).mean != predict_mc(model, x).mean).any()


def test_the_fixed_part_runs_once_and_is_not_traced_again():
    calls = []
    counted = kl.Lambda(lambda x: calls.append(1) or x, output_shape=(3,))
    model = keras.Sequential([keras.Input((3,)), keras.Sequential([counted, kl.Dropout(0.5)])])
    predict_mc(model, normal(4, 3), samples=5, verbose=0)
    calls.clear()
    predict_mc(model, normal(4, 3), samples=9, seed=4, verbose=0)
    assert len(calls) == (BACKEND == "torch")


@pytest.mark.parametrize(
    ("make", "name", "value", "std"),
    [
        (lambda: kl.GaussianNoise(0.1), "stddev", 2.0, 2.0),
        (lambda: kl.Dropout(0.1), "rate", 0.5, 1.0),
    ],
)
def test_a_changed_setting_is_used(make, name, value, std):
    layer = make()
    model, x = keras.Sequential([keras.Input((40,)), layer]), np.ones((5, 40))
    assert predict_mc(model, x, verbose=0).std.mean() < 0.4
    setattr(layer, name, value)
    assert predict_mc(model, x, verbose=0).std.mean() == pytest.approx(std, rel=0.06)


def test_a_model_without_noise_is_an_error():
    model = keras.Sequential(
        [keras.Input((4, 4, 3)), kl.RandomFlip(), kl.Dropout(0.0), kl.Dense(1)]
    )
    with pytest.raises(ValueError, match="no dropout"):
        predict_mc(model, normal(2, 4, 4, 3))


def test_dropout_that_is_never_reached_is_an_error():
    class Guarded(Block):
        def call(self, x, training=None):
            return self.norm(self.dropout(x) if training else x)

    model = Guarded()
    model(X)
    with pytest.raises(ValueError, match="skips its random layers"):
        predict_mc(model, X, verbose=0)


def test_a_dropout_subclass_that_is_always_on():
    class AlwaysOn(kl.Dropout):
        def call(self, inputs):
            return super().call(inputs, training=True)

    model = keras.Sequential([keras.Input((40,)), AlwaysOn(0.5)])
    assert predict_mc(model, np.ones((5, 40)), verbose=0).std.mean() == pytest.approx(1, rel=0.06)


@pytest.mark.parametrize("name", ["dropconnect", "dense", "variational"])
def test_a_row_of_nan_reaches_no_other_row_through_shared_noise(name):
    model = keras.Sequential([keras.Input((4, 3)), RANDOM[name]()])
    result = predict_mc(model, np.concatenate([X[:1] * np.nan, X]), 4, verbose=0)
    assert np.isfinite(result.std[1:]).all()


@pytest.mark.slow
def test_threads_get_what_they_would_get_alone():
    model = keras.Sequential([keras.Input((4, 3)), kl.Dense(3), Block()])
    attributes = [set(vars(layer)) for layer in model.layers[1].layers]

    def sample(seed):
        return predict_mc(model, X, 5 + seed, seed=seed, batch_size=2, verbose=0).std

    with concurrent.futures.ThreadPoolExecutor(4) as pool:
        together = list(pool.map(sample, range(12)))
    np.testing.assert_array_equal(together, list(map(sample, range(12))))
    assert [set(vars(layer)) for layer in model.layers[1].layers] == attributes


def test_another_thread_predicts_without_noise_meanwhile():
    dropout, seen = kl.Dropout(0.5), []

    def ask_meanwhile(x):
        with concurrent.futures.ThreadPoolExecutor(1) as pool:
            seen.append(pool.submit(lambda: numpy(dropout(np.ones((1, 40))))).result())
        return x

    model = keras.Sequential([keras.Input((40,)), dropout, kl.Lambda(ask_meanwhile, (40,))])
    model.compile(run_eagerly=True)
    assert predict_mc(model, np.ones((1, 40)), 2, verbose=0).std.max() > 0
    assert len(seen) >= 2 and np.all(seen[-2:])


@pytest.mark.skipif(BACKEND != "torch", reason="Only PyTorch has a generator on each device")
@pytest.mark.parametrize("kind", ["cuda", "mps", "xpu"])
def test_an_accelerators_generator_is_rewound(kind, monkeypatch):
    import torch

    states, devices = {0: "before"}, getattr(torch, kind)
    monkeypatch.setattr(torch.accelerator, "current_accelerator", lambda: torch.device(kind))
    monkeypatch.setattr(devices, "device_count", lambda: 1)
    monkeypatch.setattr(devices, "get_rng_state", states.get)
    monkeypatch.setattr(devices, "set_rng_state", lambda state, at: states.update({at: state}))
    if kind != "mps":
        monkeypatch.setattr(devices, "is_initialized", lambda: True)
    with preserved_generators():
        states[0] = "after"
    assert states == {0: "before"}
