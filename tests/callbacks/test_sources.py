"""Input pipelines as people build them."""

import threading

import keras
import numpy as np
import pytest
from setups import TRAIN, VAL, Pages, compiled, dataset, mlp
from support import BACKEND

from kerasreg._core.data import Examples, ReadOptions
from kerasreg.callbacks import EarlyStopping


def records(data, path):
    import tensorflow as tf

    with tf.io.TFRecordWriter(str(path)) as writer:
        for row in np.column_stack(data).astype("float32"):
            writer.write(row.tobytes())
    rows = tf.data.TFRecordDataset(str(path)).map(lambda r: tf.io.decode_raw(r, "float32"))
    return rows.map(lambda row: (tf.reshape(row[:-1], [12]), row[-1])).batch(32)


def lines(data, path):
    import tensorflow as tf

    np.savetxt(path, np.column_stack(data))
    rows = tf.data.TextLineDataset(str(path)).map(tf.strings.split).map(tf.strings.to_number)
    return rows.map(lambda row: (tf.reshape(row[:-1], [12]), row[-1])).batch(32)


def filtered(data, path):
    return dataset(data).filter(lambda *_: True)


@pytest.mark.filterwarnings("ignore:Your input ran out of data")
@pytest.mark.parametrize(
    ("read", "steps"),
    [
        (records, None),
        *(
            pytest.param(*case, marks=pytest.mark.slow)
            for case in [(records, 4), (lines, None), (filtered, None)]
        ),
    ],
)
def test_a_dataset_of_unknown_length_is_scored(read, steps, tmp_path):
    train, val = read(TRAIN, tmp_path / "train"), read(VAL, tmp_path / "val")
    if steps:
        train, val = train.repeat(), val.repeat()
    model, stop = compiled(mlp()), EarlyStopping()
    options = {"steps_per_epoch": steps, "validation_steps": steps, "shuffle": False, "verbose": 0}
    model.fit(train, validation_data=val, epochs=2, callbacks=[stop], **options)
    assert (stop._fallbacks.scorer, stop._fallbacks.skipped) == ("joined batches", {})
    assert model.evaluate(*VAL, verbose=0) == pytest.approx(stop.best, rel=1e-5)


def test_a_py_dataset_is_read_by_its_workers_and_in_order():
    all_reading = threading.Barrier(4, timeout=20)

    class Slow(Pages):
        def __getitem__(self, index):
            all_reading.wait()
            return super().__getitem__(index)

    data = Slow(VAL)
    data.workers = 4
    (batch,) = Examples("data", data, ReadOptions()).batches(rows=128)
    np.testing.assert_array_equal(batch.x, VAL[0])


@pytest.mark.slow
def test_a_py_dataset_is_read_by_worker_processes():
    data = Pages(VAL)
    data.workers, data.use_multiprocessing = 2, True
    (batch,) = Examples("data", data, ReadOptions()).batches(rows=128)
    np.testing.assert_array_equal(batch.x, VAL[0])


class Reconstructor(keras.Sequential):
    """Its steps take `x` alone, as those of keras.io's autoencoders do."""

    def train_step(self, *arguments):
        return super().train_step(*arguments[:-1], (arguments[-1], arguments[-1]))

    def test_step(self, *arguments):
        assert not isinstance(arguments[-1], tuple)
        return super().test_step(*arguments[:-1], (arguments[-1], arguments[-1]))


@pytest.mark.skipif(BACKEND != "tensorflow", reason="elsewhere Keras needs targets to build a loss")
@pytest.mark.parametrize("is_given", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_a_step_of_the_users_own_gets_bare_inputs_bare(is_given):
    model = compiled(Reconstructor([keras.Input((12,)), keras.layers.Dense(12)]), "mse")
    train, val = dataset(TRAIN[0]), dataset(VAL[0])
    stop = EarlyStopping(**({"validation_data": val, "train_data": train} if is_given else {}))
    options = {"validation_data": val, "epochs": 2, "shuffle": False, "verbose": 0}
    history = model.fit(train, callbacks=[stop], **options).history
    assert (stop._fallbacks.scorer, stop._fallbacks.skipped) == ("evaluate", {})
    assert len(history["gap"]) == 2
    assert model.evaluate(val, verbose=0) == pytest.approx(stop.best, rel=1e-5)
