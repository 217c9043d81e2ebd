import keras
import numpy as np
import pytest
from keras import layers
from setups import Subclassed
from support import classifier, noisy_classes, normal, numpy

import kerasreg

TRAIN, _ = noisy_classes()


def column_norms(layer):
    return np.linalg.norm(layer.kernel.numpy(), axis=1)


def squares(model):
    return sum((w.numpy() ** 2).sum() for w in model.weights if w.name == "kernel")


def penalty(model):
    return sum(float(numpy(term)) for term in model.losses)


def test_it_adds_to_other_penalties_and_survives_saving(tmp_path):
    model = kerasreg.regularize(classifier(), feature_penalty=0.3, l2=0.1)
    lasso, ridge = column_norms(model.get_layer("hidden")).sum(), squares(model) / 2
    model.save(tmp_path / "model.keras")
    loaded = keras.saving.load_model(tmp_path / "model.keras", compile=False)
    for changes, expected in [
        ({}, 0.3 * lasso + 0.1 * ridge),
        ({"feature_penalty": 0.5}, 0.5 * lasso + 0.1 * ridge),
        ({"feature_penalty": 0}, 0.1 * ridge),
        ({"l2": 0}, 0.3 * lasso),
    ]:
        assert penalty(kerasreg.regularize(loaded, **changes)) == pytest.approx(expected, rel=1e-5)
    assert "kerasreg" not in kerasreg.strip(model).to_json()


def test_it_goes_on_the_layers_that_read_the_columns():
    numbers, city = keras.Input((4,)), keras.Input((1,), dtype="int32")
    columns = layers.Concatenate()([numbers, layers.Flatten()(layers.Embedding(5, 2)(city))])
    deep = layers.Dense(5, name="deep")(layers.BatchNormalization()(columns))
    wide = layers.Dense(2, name="wide")(numbers)
    model = keras.Model([numbers, city], layers.Dense(2)(layers.Dense(3)(deep)) + wide)
    expected = sum(column_norms(model.get_layer(name)).sum() for name in ("deep", "wide"))
    assert penalty(kerasreg.regularize(model, feature_penalty=1)) == pytest.approx(expected)

    stack = [keras.Input((4, 4, 1)), layers.Conv2D(2, 2), layers.Flatten(), layers.Dense(2)]
    with pytest.raises(ValueError, match="no place for feature_penalty"):
        kerasreg.regularize(keras.Sequential(stack), feature_penalty=1e-3)
    with pytest.raises(ValueError, match="`feature_penalty`: expected"):
        kerasreg.regularize(model, feature_penalty=-1)


def test_a_recipe_has_it_only_in_training():
    model = Subclassed()
    model.dropout.rate = 0.0
    model.compile(keras.optimizers.SGD(0.0), "sparse_categorical_crossentropy")
    plain = model.test_on_batch(*TRAIN)
    with kerasreg.recipe(model, feature_penalty=0.3, l2=0.1, verbose=0):
        trained = model.fit(*TRAIN, batch_size=120, verbose=0).history["loss"][0]
        assert model.evaluate(*TRAIN, batch_size=120, verbose=0) == pytest.approx(plain)
    expected = plain + 0.3 * column_norms(model.body).sum() + 0.05 * squares(model)
    assert trained == pytest.approx(expected, rel=1e-5)
    assert model.body.kernel.regularizer is None


def test_proximal_steps_remove_the_columns_that_are_noise():
    x = normal(200, 8)
    model = keras.Sequential([keras.Input((8,)), layers.Dense(8, "tanh"), layers.Dense(1)])
    optimizer = kerasreg.optimizers.Proximal(keras.optimizers.Adam(0.02))
    model.compile(optimizer, "mse", steps_per_execution=200)
    model = kerasreg.regularize(model, feature_penalty=0.05)
    model.fit(np.tile(x, (200, 1)), np.tile(x[:, 0] - x[:, 1], 200), batch_size=200, verbose=0)
    assert np.flatnonzero(column_norms(model.layers[0])).tolist() == [0, 1]


def test_the_learning_rate_is_the_copys_alone():
    model = classifier()
    copy = kerasreg.regularize(model, learning_rate=0.25)
    assert numpy(copy.optimizer.learning_rate) == 0.25
    assert numpy(model.optimizer.learning_rate) == pytest.approx(0.03)
    schedule = keras.optimizers.schedules.CosineDecay(0.1, 10)
    with pytest.raises(ValueError, match="one constant rate"):
        kerasreg.regularize(classifier(optimizer=keras.optimizers.SGD(schedule)), learning_rate=1)
