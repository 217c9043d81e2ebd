"""Augmentations are advised only where they keep the labels true."""

import keras
import numpy as np
import pytest
from keras import layers as kl
from setups import compiled
from support import numpy

import kerasreg
from kerasreg.diagnosis import trials

SIDE = 20
RNG = np.random.default_rng(0)
DOWN, ACROSS = np.mgrid[:SIDE, :SIDE] - (SIDE - 1) / 2


def moves_for(feature, images, gain=1.0, present=()):
    """The trials of a model whose output is `feature(images)`, with an error of 0.1 as it is."""
    labels = feature(images)

    def loss_after(change):
        return 0.1 + float(np.mean((feature(change(images)) - labels) ** 2) / labels.var())

    return trials.try_moves(loss_after, images.shape, gain, present)


def weighted(weights):
    return lambda images: (images[..., 0] * weights).sum(axis=(1, 2))


def smooth_images():
    slopes = RNG.normal(size=(3, 200, 1, 1))
    return (slopes[0] + slopes[1] * DOWN / SIDE + slopes[2] * ACROSS / SIDE)[..., None]


@pytest.mark.parametrize("gain", [1.0, None])
@pytest.mark.parametrize(
    ("weights", "expected"),
    [
        (np.ones_like(DOWN), ['RandomFlip("horizontal_and_vertical")', "RandomRotation(0.5"]),
        (DOWN, ['RandomFlip("horizontal")']),
        (ACROSS, ['RandomFlip("vertical")']),
        (DOWN + ACROSS, []),
    ],
)
def test_flips_and_turns_pass_only_where_labels_do_not_depend_on_them(weights, expected, gain):
    found = moves_for(weighted(weights), smooth_images(), gain, present={"RandomTranslation"})
    assert len(found.moves) == len(expected)
    assert all(text in move.code for text, move in zip(expected, found.moves))


@pytest.mark.parametrize(("error", "shift"), [(6.0, 0.1), (2.0, 0.04), (0.5, None)])
def test_the_largest_shift_that_a_position_can_bear_passes(error, shift):
    """Whole-pixel shifts of up to 2 and 0.8 pixels add 1.5 and 0.375 to the squared error."""
    images = np.tile((ACROSS == 0.5)[..., None], (2000, 1, 1, 1)).astype("float32")

    def loss_after(change):
        return error + np.mean((weighted(ACROSS)(change(images)) / SIDE - 0.5) ** 2)

    found = trials.try_moves(loss_after, images.shape, 100.0, {"RandomFlip"})
    assert [move.arguments for move in found.moves] == ([(shift, shift)] if shift else [])


def test_a_weak_model_proves_nothing():
    assert moves_for(weighted(DOWN * 0 + 1), smooth_images(), gain=0.004) == trials.Trials()


@pytest.mark.parametrize(
    ("weights", "channels", "expected"),
    [(DOWN, 3, True), (DOWN, 1, False), (ACROSS, 3, False), (np.ones_like(DOWN), 3, False)],
)
def test_photographs_are_coloured_upright_and_alike_when_mirrored(weights, channels, expected):
    found = moves_for(weighted(weights), smooth_images().repeat(channels, axis=-1))
    assert found.moves[0].arguments == (0.1, 0.1) and found.are_photographs == expected


def test_a_trial_moves_pixels_as_the_advised_layer_does():
    images = RNG.uniform(size=(1, SIDE, SIDE, 1)).astype("float32")
    rows, columns = np.ogrid[:SIDE, :SIDE]
    ours = trials._pixels_at(images, rows[None] - 2, columns[None] - 2)
    layer = trials.Move("RandomTranslation", ((0.1, 0.1), (0.1, 0.1))).layer()
    np.testing.assert_array_equal(ours, numpy(layer(images, training=True)))


def bars(count, seed):
    """A bright half on the left or on the right, under much noise."""
    rng = np.random.default_rng(seed)
    labels = rng.integers(2, size=count)
    signal = 0.07 * np.sign(ACROSS) * (2 * labels - 1)[:, None, None]
    return (signal[..., None] + rng.normal(size=(count, SIDE, SIDE, 3))).astype("float32"), labels


def advice_for(train, val, *head, loss="sparse_categorical_crossentropy"):
    keras.utils.set_random_seed(0)
    stack = [keras.Input((SIDE, SIDE, 3)), kl.AveragePooling2D(4), *head]
    model = compiled(keras.Sequential(stack), loss, keras.optimizers.Adam(0.02))
    stop = kerasreg.callbacks.EarlyStopping(report=False, patience=3)
    model.fit(*train, validation_data=val, epochs=30, callbacks=[stop], verbose=0)
    return stop.diagnosis.advice


@pytest.mark.thorough
def test_classes_that_differ_as_left_from_right_are_not_flipped():
    advice = advice_for(
        bars(96, 0), bars(512, 1), kl.Conv2D(8, 1), kl.Flatten(), kl.Dense(2, "softmax")
    )
    assert "RandomTranslation" in advice and '"horizontal' not in advice
    assert "horizontal flips" in advice.split("Ruled out")[1]


def test_masks_are_to_be_moved_in_the_pipeline():
    masks = [
        (x, np.random.default_rng(len(x)).normal(size=(len(x), 5, 5, 1)))
        for x, _ in (bars(8, 0), bars(64, 1))
    ]
    head = kl.Conv2D(64, 3, padding="same", activation="relu"), kl.Conv2D(1, 1)
    advice = advice_for(*[(x, y + 3 * x[:, 1::4, 1::4, :1]) for x, y in masks], *head, loss="mse")
    assert "input pipeline" in advice and "Random" not in advice


def test_moves_are_tried_through_a_frozen_base():
    frozen = kl.Conv2D(16, 1, trainable=False)
    head = frozen, kl.Flatten(), kl.Dense(2, "softmax")
    advice = advice_for(bars(96, 0), bars(512, 1), *head)
    assert "horizontal flips" in advice.split("Ruled out")[1]


@pytest.mark.thorough
def test_a_class_does_not_hide_what_a_flip_does_to_a_position():
    def labelled(count, seed):
        x, side = bars(count, seed)
        x, noise = (
            x + 0.1 * np.sign(ACROSS)[..., None] * (2 * side - 1)[:, None, None, None],
            x[:, 0, 0, 0],
        )
        classes = np.random.default_rng(seed).permutation(side)
        return x + 0.03 * classes[:, None, None, None], {
            "kind": classes,
            "side": 0.1 * side + 0.01 * noise,
        }

    keras.utils.set_random_seed(0)
    image = keras.Input((SIDE, SIDE, 3))
    features = kl.Flatten()(kl.AveragePooling2D(5)(image))
    heads = {
        "kind": kl.Dense(2, "softmax", name="kind"),
        "side": kl.Dense(1, name="side", kernel_initializer="zeros"),
    }
    model = keras.Model(image, {name: head(features) for name, head in heads.items()})
    losses = {"kind": "sparse_categorical_crossentropy", "side": "mse"}
    compiled(model, losses, keras.optimizers.Adam(0.02))
    stop = kerasreg.callbacks.EarlyStopping(report=False)
    model.fit(
        *labelled(96, 0), validation_data=labelled(512, 1), epochs=40, callbacks=[stop], verbose=0
    )
    advice = stop.diagnosis.advice
    assert "horizontal flips" in advice.split("Ruled out")[1] and "input pipeline" in advice
    assert "dropout" not in advice
