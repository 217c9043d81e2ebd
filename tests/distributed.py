"""Checks on several virtual CPU devices. Run by test_distribution.py, one process per engine."""

import json
import os
import sys

ENGINE = sys.argv[1]
if ENGINE == "mirrored":
    import tensorflow as tf

    cpu = tf.config.list_physical_devices("CPU")[0]
    tf.config.set_logical_device_configuration(cpu, [tf.config.LogicalDeviceConfiguration()] * 2)
elif ENGINE == "processes":
    import keras

    keras.distribution.initialize(sys.argv[2], int(sys.argv[3]), int(sys.argv[4]))
else:
    os.environ["XLA_FLAGS"] = "--xla_force_host_platform_device_count=2"

import contextlib

import keras
import numpy as np
from exports import IN_MODELS, INPUT_SHAPE, model_with
from support import classifier, noisy_classes, normal
from test_proximal import assert_lasso, decay, problem

import kerasreg
from kerasreg.callbacks import EarlyStopping
from kerasreg.surgery.ensemble.averaging import average

# One for the process: two would give their collective operations the same keys.
STRATEGY = tf.distribute.MirroredStrategy(["CPU:0", "CPU:1"]) if ENGINE == "mirrored" else None


def engine_scope():
    if STRATEGY:
        return STRATEGY.scope()
    if ENGINE == "model":
        mesh = keras.distribution.DeviceMesh((1, 2), ("batch", "model"))
        layouts = keras.distribution.LayoutMap(mesh)
        layouts["hidden/kernel"] = (None, "model")
        layouts["lasso/kernel"] = ("model", None)
        keras.distribution.set_distribution(keras.distribution.ModelParallel(layout_map=layouts))
    else:
        keras.distribution.set_distribution(keras.distribution.DataParallel())
    return contextlib.nullcontext()


def dataset(x, y, batch):
    import tensorflow as tf

    return tf.data.Dataset.from_tensor_slices((x, y)).batch(batch)


def every_layer_trains():
    model = model_with(IN_MODELS)
    data = dataset(normal(16, *INPUT_SHAPE), normal(16, 2), 16)
    losses = model.fit(data, epochs=6, verbose=0).history["loss"]
    assert losses[-1] < losses[0]
    counter = next(w for w in model.weights if w.name == "examples_seen")
    assert counter.numpy() == 96


def replicas_draw_different_masks():
    class AlwaysOn(keras.Layer):
        def __init__(self, layer):
            super().__init__()
            self.layer = layer

        def call(self, x):
            return self.layer(x, training=True)

    for layer in (kerasreg.layers.VanillaDropout(0.5), kerasreg.layers.DropConnectDense(8, seed=1)):
        model = keras.Sequential([keras.Input((32,)), AlwaysOn(layer)])
        outputs = model.predict(np.ones((8, 32), "float32"), batch_size=8, verbose=0)
        assert len(np.unique(outputs, axis=0)) == 8


def proximal_finds_the_lasso():
    x, y = problem()
    dense = keras.layers.Dense(
        1, use_bias=False, kernel_regularizer=kerasreg.regularizers.L1(0.3), name="lasso"
    )
    model = keras.Sequential([keras.Input((30,)), dense])
    model.compile(kerasreg.optimizers.Proximal(keras.optimizers.Adam(decay(0.05, 800))), "mse")
    model.fit(dataset(np.tile(x, (200, 1)), np.tile(y, (200, 1)), 64), verbose=0)
    assert_lasso(model.get_weights()[0], x, y, 0.3)


def a_recipe_is_the_step_by_hand():
    """With no weight on the data, only the penalty and the decay move the kernels."""
    (x, y), _ = noisy_classes()
    model = classifier(optimizer=keras.optimizers.SGD(0.5))
    before = model.get_weights()
    with kerasreg.recipe(model, l2=0.2, weight_decay=0.4, dropout=0.2, mixup=0.4, verbose=0):
        model.fit(x, y, sample_weight=np.zeros(len(x)), batch_size=len(x), verbose=0)
    for old, new in zip(before, model.get_weights()):
        np.testing.assert_allclose(new, old * (0.7 if old.ndim == 2 else 1), rtol=1e-5)
    stack = [keras.layers.Dense(48, "relu", name="hidden"), keras.layers.BatchNormalization()]
    model = classifier(*stack, keras.layers.Dropout(0.1), keras.layers.Dense(8))
    with kerasreg.recipe(model, dropout=0.2, dropconnect=0.1, mixup=0.4, verbose=0):
        model.fit(x, y, epochs=10, batch_size=24, verbose=0)
        inside = model.evaluate(x, y, batch_size=24, verbose=0)
    assert inside == model.evaluate(x, y, batch_size=24, verbose=0) < 0.8
    assert model.layers[2].rate == 0.1


def copies_keep_the_strategy():
    """They are made, and trained, outside its scope."""
    (x, y), _ = noisy_classes()
    with engine_scope():
        model = classifier(keras.layers.Dense(16, "relu"), keras.layers.BatchNormalization())
        bare = keras.Sequential([keras.layers.Dense(16, "relu"), keras.layers.Dense(3, "softmax")])
        bare.compile(keras.optimizers.Adam(0.03), model.loss)
    copies = [
        kerasreg.regularize(model, dropout=0.1, dropconnect=0.1, normalization="layer"),
        kerasreg.regularize(model, ensemble=2, weight_decay=0.1),
        kerasreg.regularize(bare, ensemble=2),
    ]
    for copy in copies:
        losses = copy.fit(x, y, epochs=3, batch_size=24, verbose=0).history["loss"]
        assert losses[-1] < losses[0]
    with kerasreg.recipe(model, dropout=0.2, mixup=0.2, verbose=0):
        model.fit(x, y, batch_size=24, verbose=0)
    for copy in (*copies, kerasreg.strip(copies[1]), average([copies[0], model], x[:2])):
        assert copy.distribute_strategy.num_replicas_in_sync == 2
        assert all(len(weight.value.values) == 2 for weight in copy.weights)


def stop_decisions():
    train, val = noisy_classes()
    decisions = []
    for data in ({"validation_data": False}, {}, {"validation_data": val, "train_data": train}):
        model = classifier(keras.layers.Dense(48, "relu", name="hidden", kernel_regularizer="l2"))
        model.set_weights([0.3 * normal(*w.shape) for w in model.weights])
        stop = EarlyStopping(patience=3, report=False, **data)
        model.fit(
            dataset(*train, 24),
            validation_data=dataset(*val, 24),
            epochs=30,
            verbose=0,
            callbacks=[stop],
        )
        decisions += [stop.best_epoch, stop.stopped_epoch, stop.best, stop.temperature]
    return decisions


alone = None if ENGINE == "processes" else stop_decisions()
if ENGINE == "mirrored":
    copies_keep_the_strategy()
keras.utils.set_random_seed(0)
with engine_scope():
    every_layer_trains()
    proximal_finds_the_lasso()
    if ENGINE != "processes":
        replicas_draw_different_masks()
        a_recipe_is_the_step_by_hand()
    print(json.dumps({"alone": alone, "together": stop_decisions()}))
