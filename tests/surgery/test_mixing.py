"""Mixup, CutMix and augmentation: the labels must go on matching the inputs."""

import keras
import numpy as np
import pytest
from blocks import transformer
from keras import layers as kl
from support import BACKEND, normal, numpy

from kerasreg import recipe, regularize


def shown(shape, **compile_arguments):
    """A model whose output is its input, flattened."""
    model = keras.Sequential([keras.Input(shape), kl.Flatten()])
    model.compile(**compile_arguments)
    return model


def log_softmax(x):
    return x - np.log(np.exp(x).sum(axis=1, keepdims=True))


@pytest.mark.parametrize("kind", ["sparse", "one-hot", "regression"])
def test_the_loss_is_that_of_mixed_labels_and_weights(kind):
    x, labels, weights = np.eye(4, dtype="float32"), np.array([2, 0, 3, 3]), np.arange(1.0, 5)
    loss, y = {
        "sparse": (keras.losses.SparseCategoricalCrossentropy(from_logits=True), labels),
        "one-hot": (keras.losses.CategoricalCrossentropy(from_logits=True), np.eye(4)[labels]),
        "regression": ("mse", normal(4, 4)),
    }[kind]
    model = shown((4,), loss=loss)
    with recipe(model, mixup=2.0, seed=0):
        mixed = model(x, training=True)
        actual = numpy(model.compute_loss(x, y, mixed, weights))
        assert numpy(model(x, training=False)).tolist() == x.tolist()
    # Row i of the output holds the share of each example in input i.
    shares = numpy(mixed)
    assert 0.5 <= shares[0, 0] < 0.99
    np.testing.assert_allclose(shares.sum(axis=1), 1, rtol=1e-6)
    if kind == "regression":
        losses = ((shares[:, None] - y[None]) ** 2).mean(axis=2)
    else:
        losses = -log_softmax(shares)[:, labels]
    assert actual == pytest.approx((shares * losses * weights).sum() / 4, rel=1e-5)


def test_shares_follow_the_beta_distribution():
    model, x = shown((2,)), np.eye(2, dtype="float32")
    with recipe(model, mixup=0.4, seed=0):
        shares = np.array([numpy(model(x, training=True))[0, 0] for _ in range(400)])
    assert np.mean((shares - 0.5) ** 2) == pytest.approx(1 / (4 * (2 * 0.4 + 1)), rel=0.1)


def test_cutmix_pastes_a_box_and_weighs_the_labels_by_its_area():
    x = np.stack([np.zeros((6, 8, 1)), np.ones((6, 8, 1))]).astype("float32")
    model, areas = shown((6, 8, 1), loss="mae"), set()
    with recipe(model, cutmix=1.0, seed=0):
        for _ in range(20):
            mixed = model(x, training=True)
            image = numpy(mixed)[0].reshape(6, 8)
            assert set(image.flat) <= {0, 1}
            assert min(np.linalg.matrix_rank(box) for box in (image, 1 - image)) <= 1
            # The error is the area against the image's own label, and the rest against the other.
            area, loss = image.mean(), model.compute_loss(x, x.reshape(2, -1), mixed)
            assert numpy(loss) == pytest.approx(2 * area * (1 - area), abs=1e-6)
            areas.add(area)
    assert len(areas) > 5


def test_each_output_logs_its_loss_once_and_the_penalty_counts_once():
    inputs = keras.Input((3,))
    heads = [
        kl.Dense(1, kernel_initializer="zeros", bias_regularizer="l2", name=n)(inputs) for n in "ab"
    ]
    model = keras.Model(inputs, heads)
    model.get_layer("a").bias.assign([2.0])
    model.compile(keras.optimizers.SGD(0.0), "mse")
    with recipe(model, mixup=1.0):
        logs = model.train_on_batch(normal(4, 3), [np.ones(4), 3 * np.ones(4)], return_dict=True)
    assert logs == pytest.approx({"a_loss": 1, "b_loss": 9, "loss": 10.04})
    assert [numpy(metric.count) for metric in model.metrics] == [4, 4, 4]


def test_tokens_are_an_error_whatever_their_type():
    class Counts(keras.Model):
        def call(self, x):
            return keras.ops.cast(x, "float32")

    floats = keras.Sequential([keras.Input((5,)), kl.Embedding(9, 2), kl.Flatten(), kl.Dense(1)])
    for model in (transformer(), floats, Counts()):
        with pytest.raises(ValueError, match="integers or strings"), recipe(model, mixup=0.2):
            model(np.ones((2, 5), "int32"), training=True)


@pytest.mark.parametrize("apply", [regularize, lambda *a, **k: recipe(*a, **k).__enter__()])
def test_augmentation_that_would_spoil_the_labels_is_an_error(apply):
    class Mirror(keras.Layer):
        def call(self, x, training=False):
            return keras.ops.flip(x, 2) if training else x

    def segmenter():
        return keras.Sequential([keras.Input((8, 8, 3)), kl.Conv2D(2, 1)])

    for mixer in (kl.MixUp(), keras.Sequential([kl.CutMix()])):
        with pytest.raises(ValueError, match="leave the labels"):
            apply(shown((8, 8, 3)), augmentation=mixer)
    for mover in (kl.RandomFlip(), kl.RandomRotation(0.1), Mirror()):
        with pytest.raises(ValueError, match="move pixels"):
            apply(segmenter(), augmentation=mover)
    with pytest.raises(ValueError, match="outside training"):
        apply(shown((8, 8, 3)), augmentation=[kl.Rescaling(1 / 255), kl.RandomFlip()])
    apply(segmenter(), augmentation=[kl.RandomBrightness(0.1, (0, 1)), kl.GaussianNoise(0.1)])


def test_each_step_is_augmented_anew():
    model = keras.Sequential([keras.Input((4, 4, 1)), kl.Flatten(), kl.Dense(1)])
    model.compile(keras.optimizers.SGD(0.0), "mse")
    with recipe(model, augmentation=kl.RandomFlip()):
        history = model.fit(normal(16, 4, 4, 1), np.zeros(16), epochs=4, shuffle=False, verbose=0)
    assert len(set(history.history["loss"])) == 4


def test_a_subclassed_image_model_is_planned_at_its_first_step(capsys):
    class Gain(keras.Layer):
        def build(self, shape):
            self.gain = self.add_weight(shape=(), initializer="ones")

        def call(self, x):
            return x * self.gain

    class Net(keras.Model):
        def __init__(self):
            super().__init__()
            self.stack = [kl.Conv2D(2, 2), Gain(), kl.Flatten(), kl.Dense(1)]

        def call(self, x, training=False):
            x = keras.ops.cast(x, "float32")
            for layer in self.stack:
                x = layer(x)
            return x

    model = Net()
    model.compile("sgd", "mse")
    pixels = np.random.default_rng(0).integers(0, 2, (8, 4, 4, 1)).astype("uint8")
    with recipe(model, augmentation=kl.RandomFlip(), cutmix=1.0, dropout=0.1, l2=0.1):
        assert np.isfinite(model.fit(pixels, np.ones(8), verbose=0).history["loss"]).all()
    assert len(capsys.readouterr().out.splitlines()) == 5


@pytest.mark.slow
def test_augmentation_that_xla_cannot_compile():
    model = keras.Sequential([keras.Input((4, 4, 1)), kl.Flatten(), kl.Dense(1)])
    model.compile("sgd", "mse", jit_compile=BACKEND != "torch")
    with recipe(model, augmentation=kl.RandomRotation(0.1)):
        assert np.isfinite(model.train_on_batch(normal(2, 4, 4, 1), np.ones(2)))
    assert model.jit_compile == (BACKEND != "torch")
