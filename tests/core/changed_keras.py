"""Features, each reduced to numbers, for test_changed_keras.py to run on a changed Keras."""

import json
import sys

import keras
import numpy as np
from keras import layers as kl
from support import ROOT, classifier, noisy_classes, normal, numpy

import kerasreg

TRAIN, VAL = noisy_classes()


def trained(model, **options):
    model.fit(*TRAIN, shuffle=False, verbose=0, **options)
    return numpy(model.weights[0]).ravel()[:8]


def saved_models():
    errors = []
    for path in sorted((ROOT / "tests/saved").glob("*.keras")):
        x, _, expected, _ = np.load(path.with_suffix(".npz")).values()
        errors.append(np.abs(keras.saving.load_model(path).predict_on_batch(x) - expected).max())
    return errors


def callback():
    """How far `best` is from the restored model's loss, and whether the report names Keras."""
    model, stop = classifier(), kerasreg.callbacks.EarlyStopping(report=False)
    trained(model, validation_data=VAL, epochs=5, callbacks=[stop])
    error = stop.best - model.evaluate(*VAL, verbose=0)
    return [error, f"Keras {keras.__version__}" in " ".join(stop.diagnosis.notes)]


def weight_decay():
    model = classifier()
    model.optimizer.exclude_from_weight_decay(var_names=["kernel"])
    with kerasreg.recipe(model, weight_decay=5.0, verbose=0):
        return trained(model)


def plain_decay():
    model = classifier()
    with kerasreg.recipe(model, weight_decay=5.0, verbose=0):
        return trained(model)


def priors():
    layer = kerasreg.layers.VariationalDropoutDense(6, train_size=9, ramp_epochs=0)
    model = keras.Sequential([keras.Input((3,)), layer])
    model.compile("sgd", "mse")
    return [model.evaluate(normal(4, 3), normal(4, 6), verbose=0)]


def recipe():
    model = classifier()
    with kerasreg.recipe(model, dropout=0.5, seed=0, verbose=0):
        return trained(model)


def copy():
    return trained(kerasreg.regularize(classifier(), dropconnect=0.2, seed=0))


def attention():
    inputs = keras.Input((4, 2))
    layer = kl.MultiHeadAttention(1, 2, dropout=0.1, name="attention")
    copied = kerasreg.regularize(keras.Model(inputs, layer(inputs, inputs)), dropout=0.4)
    return [copied.get_layer("attention").dropout]


def proximal():
    hidden = kl.Dense(8, kernel_regularizer=kerasreg.regularizers.L1(0.1))
    return trained(classifier(hidden, optimizer=kerasreg.optimizers.Proximal("adam")), epochs=3)


def dropconnect():
    return trained(classifier(kerasreg.layers.DropConnect(kl.Dense(8), seed=0)))


def result_of(feature):
    keras.backend.clear_session(free_memory=False)
    keras.utils.set_random_seed(0)
    try:
        return np.asarray(globals()[feature](), float).tolist()
    except Exception as error:
        return str(error)


if __name__ == "__main__":
    print(json.dumps({feature: result_of(feature) for feature in sys.argv[1:]}))
