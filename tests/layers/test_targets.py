"""Priors are divided by the number of targets, as Keras divides the loss."""

import keras
import numpy as np
import pytest
from keras import layers as kl
from support import BACKEND, normal, numpy

import kerasreg
from kerasreg import layers

PRIORS = {
    "variational": lambda **k: layers.VariationalDropoutDense(6, train_size=9, ramp_epochs=0, **k),
    "concrete": lambda **k: layers.ConcreteDropout(kl.Dense(6), train_size=9, **k),
}


def penalty_in_loss(prior, shape, loss, labels):
    """The share of the penalty, as first published, that `evaluate` adds."""
    model = keras.Sequential([keras.Input(shape), prior, kl.Activation("softmax")])
    whole = numpy(sum(model.losses))
    model.compile("sgd", loss)
    x = normal(4, *shape)
    bare = numpy(keras.ops.mean(keras.losses.get(loss)(labels, model(x))))
    return (model.test_on_batch(x, labels) - bare) / whole


@pytest.mark.parametrize("prior", PRIORS)
@pytest.mark.parametrize(
    ("shape", "loss", "label_shape", "count"),
    [
        ((3,), "binary_crossentropy", (6,), 6),
        ((5, 3), keras.losses.Huber(), (5, 6), 30),
        ((3,), "categorical_crossentropy", (6,), 1),
        ((5, 3), "sparse_categorical_crossentropy", (5,), 5),
        ((3,), lambda y, p: keras.losses.sparse_categorical_crossentropy(y, p), (), 1),
    ],
)
def test_targets_are_counted(prior, shape, loss, label_shape, count):
    labels = np.ones((4, *label_shape), "float32")
    share = penalty_in_loss(PRIORS[prior](), shape, loss, labels)
    assert share == pytest.approx(1 / count, rel=1e-3)


def test_a_loss_of_ones_own_needs_the_count():
    def own(y, p):
        return keras.losses.mean_squared_error(y, p)

    with pytest.raises((ValueError, RuntimeError), match="`targets=6` if it averages"):
        penalty_in_loss(PRIORS["concrete"](), (3,), own, normal(4, 6))
    share = penalty_in_loss(PRIORS["concrete"](targets=6), (3,), own, normal(4, 6))
    assert share == pytest.approx(1, rel=1e-3)
    given, plain = PRIORS["concrete"](targets=6), PRIORS["concrete"]()
    for layer in (given, plain):
        layer.build((None, 3))
    given.set_weights(plain.get_weights())
    assert numpy(sum(given.losses)) == pytest.approx(numpy(sum(plain.losses)) / 6)


def test_outputs_of_different_sizes_need_the_count():
    inputs = keras.Input((3,))
    hidden = PRIORS["variational"]()(inputs)
    model = keras.Model(inputs, [kl.Dense(1, name="a")(hidden), kl.Dense(4, name="b")(hidden)])
    model.compile("sgd", {"a": "mse", "b": "mse"})
    with pytest.raises((ValueError, RuntimeError), match=r"\[1, 4\]. Pass `targets=4`"):
        model.fit(normal(4, 3), {"a": normal(4, 1), "b": normal(4, 4)}, verbose=0)


@pytest.mark.thorough
def test_fifty_labels_keep_their_true_weights():
    x = normal(1024, 20)
    truth = 3 * np.eye(20)[:, np.arange(50) % 20]
    y = (x @ truth + normal(1024, 50, seed=1) > 0).astype("float32")
    layer = layers.VariationalDropoutDense(50, train_size=768, activation="sigmoid", ramp_epochs=2)
    model = keras.Sequential([keras.Input((20,)), layer])
    steps = 1 if BACKEND == "torch" else 12
    model.compile(keras.optimizers.Adam(0.05), "binary_crossentropy", steps_per_execution=steps)
    stop = kerasreg.callbacks.EarlyStopping(report=False)
    model.fit(x, y, 64, epochs=25, validation_split=0.25, verbose=0, callbacks=[stop])
    kept = numpy(layer.pruned_kernel) != 0
    assert kept[truth != 0].all()
    assert kept[truth == 0].mean() < 0.7
    assert stop.best == pytest.approx(model.evaluate(x[768:], y[768:], verbose=0), rel=1e-3)
