"""AutoGraph rewrites our code under a user's `tf.function`, and gets some syntax wrong."""

import keras
import numpy as np
import pytest
from exports import IN_MODELS, INPUT_SHAPE, make, model_with
from support import BACKEND, classifier, noisy_classes, normal, numpy

import kerasreg

pytestmark = pytest.mark.skipif(BACKEND != "tensorflow", reason="AutoGraph is TensorFlow's")


@pytest.fixture
def traced(monkeypatch):
    import tensorflow as tf

    monkeypatch.setenv("AUTOGRAPH_STRICT_CONVERSION", "1")  # It raises where it would give up.
    return tf.function


@pytest.mark.parametrize("name", kerasreg.regularizers.__all__)
def test_regularizers(name, traced):
    penalty, weights = make(name), normal(3, 4)
    assert numpy(traced(lambda w: penalty(w))(weights)) == pytest.approx(numpy(penalty(weights)))


def ensemble():
    (x, y), _ = noisy_classes()
    return kerasreg.regularize(classifier(), ensemble=3, dropconnect=0.2, l2=0.1), x, y


def every_layer():
    return model_with(IN_MODELS), normal(4, *INPUT_SHAPE), normal(4, 2)


@pytest.mark.slow
@pytest.mark.parametrize("build", [ensemble, every_layer])
@pytest.mark.parametrize("training", [False, True])
def test_the_loss_is_that_of_eager_code(build, training, traced):
    model, *batch = build()
    x, y = map(keras.ops.convert_to_tensor, batch)
    start = [variable.numpy() for variable in model.variables]

    def loss():
        return model.compute_loss(x, y, model(x, training=training), training=training)

    expected = numpy(loss())
    for variable, value in zip(model.variables, start):
        variable.assign(value)
    np.testing.assert_allclose(numpy(traced(loss)()), expected, rtol=1e-5)
