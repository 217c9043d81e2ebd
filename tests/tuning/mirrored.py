"""Uses models built under `MirroredStrategy` outside its scope. It needs a process of its own."""

import tensorflow as tf

cpu = tf.config.list_physical_devices("CPU")[0]
tf.config.set_logical_device_configuration(cpu, [tf.config.LogicalDeviceConfiguration()] * 2)
STRATEGY = tf.distribute.MirroredStrategy(["CPU:0", "CPU:1"])


def main():
    import keras
    import numpy as np
    from sklearn import metrics
    from support import classifier, noisy_classes

    import kerasreg

    train, (x, y) = noisy_classes()
    options = {"validation_data": (x, y), "epochs": 2, "batch_size": 60, "verbose": 0}

    def build():
        with STRATEGY.scope():
            return classifier(keras.layers.Dense(8, "relu"), keras.layers.Dropout(0.2))

    result = kerasreg.tune(build, *train, trials=2, **options)
    assert [trial["state"] for trial in result.trials] == ["complete"] * 2, result.trials
    assert all(model.distribute_strategy is STRATEGY for model in (*result.models, result.ensemble))
    *each, joined = (m.predict(x, 60, verbose=0) for m in (*result.models, result.ensemble))
    np.testing.assert_allclose(metrics.log_loss(y, each[0]), result.score, rtol=1e-3)
    np.testing.assert_allclose(joined, np.mean(each, axis=0), atol=1e-5)

    with STRATEGY.scope():
        halved = keras.Sequential([keras.Input((40,)), keras.layers.Dropout(0.5)])
    sampled = kerasreg.predict_mc(halved, np.ones((8, 40)), verbose=0)
    np.testing.assert_allclose(sampled.std.mean(axis=1), np.ones(8), rtol=0.1)

    kerasreg.sparse.path._GROWTH, kerasreg.sparse.path._MOST_ROUNDS = 2.0, 3
    chosen = kerasreg.select_features(build, *train, max_features=3, **options)
    assert chosen.model.distribute_strategy is STRATEGY
    assert set(chosen.columns) <= {0, 1, 2}, chosen.columns


main()
