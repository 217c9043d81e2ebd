"""Mixup, CutMix and augmentation: the labels must go on matching the inputs."""

import keras
import numpy as np
import pytest
from keras import layers as kl
from support import BACKEND, normal, numpy

import kerasreg
from kerasreg import recipe, regularize
from kerasreg.techniques.warping import affine_transform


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


def test_integers_that_no_layer_makes_floats_of_are_an_error():
    class Counts(keras.Model):
        def call(self, x):
            return keras.ops.cast(x, "float32")

    with pytest.raises(ValueError, match="integers or strings"), recipe(m := Counts(), mixup=0.2):
        m(np.ones((2, 5), "int32"), training=True)


@pytest.mark.parametrize("dtype", ["int32", "float32"])
@pytest.mark.parametrize("has_counts", [False, True])
def test_tokens_are_mixed_once_embedded_and_each_path_once(dtype, has_counts):
    inputs = [keras.Input((4,)), keras.Input((), dtype=dtype), keras.Input((4,), dtype="int32")]
    embedding = kl.Embedding(4, 4, embeddings_initializer="identity")
    counts = keras.ops.cast(inputs[2], "float32") if has_counts else inputs[0]
    joined = kl.Concatenate()([inputs[0], embedding(inputs[1]), counts])
    model = keras.Model(inputs[: 2 + has_counts], kl.Flatten()(joined))
    model.compile(loss="mae")
    x = [np.eye(4, dtype="float32"), np.arange(4), np.eye(4, dtype="int32")][: 2 + has_counts]
    y = np.tile(np.eye(4, dtype="float32"), 3)
    with recipe(model, mixup=2.0, seed=0):
        mixed = model(x, training=True)
        loss = numpy(model.compute_loss(x, y, mixed))
        np.testing.assert_array_equal(numpy(model(x)), y)
    share = numpy(mixed)[0, 3]
    assert 0.01 < share <= 0.5
    np.testing.assert_allclose(numpy(mixed), (1 - share) * y + share * y[::-1], atol=1e-6)
    assert loss == pytest.approx(share * (1 - share), rel=1e-4)


@pytest.mark.slow
def test_the_readmes_recipe_runs_on_a_recommender():
    user, item = keras.Input((), dtype="int32"), keras.Input((), dtype="int32")
    product = kl.Dot(1)([kl.Embedding(9, 4)(user), kl.Embedding(9, 4)(item)])
    model = keras.Model([user, item], product + kl.Embedding(9, 1)(item))
    model.compile(keras.optimizers.Adam(0.05), "mse")
    x = list(np.random.default_rng(0).integers(0, 9, (2, 64)))
    y = (x[0] % 2 == x[1] % 2).astype("float32")
    with recipe(model, dropout=0.2, mixup=0.2, weight_decay=0.05, seed=0):
        model.fit(x, y, epochs=20, verbose=0)
        sampled = kerasreg.predict_mc(model, x, 200, seed=0, verbose=0)
    assert model.evaluate(x, y, verbose=0) < 0.1
    np.testing.assert_allclose(sampled.mean, model.predict(x, verbose=0), atol=0.15)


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
    with recipe(model, augmentation=kl.RandomPerspective()):
        assert np.isfinite(model.train_on_batch(normal(2, 4, 4, 1), np.ones(2)))
    assert model.jit_compile == (BACKEND != "torch")


@pytest.mark.skipif(BACKEND != "tensorflow", reason="only TensorFlow's kernel does not compile")
@pytest.mark.parametrize("interpolation", ["bilinear", "nearest"])
@pytest.mark.parametrize("fill_mode", ["constant", "nearest", "reflect", "wrap"])
@pytest.mark.parametrize("data_format", ["channels_last", "channels_first"])
def test_our_warp_is_tensorflows(interpolation, fill_mode, data_format):
    transform = normal(16, 8, seed=1) * [1, 1, 9, 1, 1, 9, 0.01, 0.01]
    arguments = normal(16, 5, 7, 6), transform, interpolation, fill_mode, 0.5, data_format
    np.testing.assert_allclose(
        affine_transform(*arguments), keras.ops.image.affine_transform(*arguments), atol=1e-4
    )


@pytest.mark.slow
@pytest.mark.skipif(BACKEND != "tensorflow", reason="only TensorFlow's kernel does not compile")
@pytest.mark.parametrize("size", [8, None])
def test_shifts_rotations_and_zooms_stay_under_xla(size):
    x = normal(6, 8, 8, 3)
    model = keras.Sequential([keras.Input((size, size, 3)), kl.GlobalMaxPooling2D(), kl.Dense(1)])

    def losses(moves, jit_compile):
        model.compile(keras.optimizers.SGD(0.0), "mse", jit_compile=jit_compile)
        with recipe(model, augmentation=moves, seed=0):
            assert model.jit_compile is jit_compile
            return model.fit(x, np.ones(6), epochs=3, shuffle=False, verbose=0).history["loss"]

    # XLA draws other random numbers, so these moves leave no choice.
    fixed = [kl.RandomTranslation((0.2, 0.2), (0.1, 0.1)), kl.RandomRotation((0.1, 0.1))]
    fixed.append(kl.RandomZoom((0.2, 0.2)))
    np.testing.assert_allclose(losses(fixed, True), losses(fixed, False), rtol=1e-4)
    free = [kl.RandomFlip(), kl.RandomTranslation(0.2, 0.2), kl.RandomShear(0.2, 0.2)]
    assert len(set(losses(free, True))) == 3
