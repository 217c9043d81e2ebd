"""The promises in the manual, over random set-ups, each trained once under each callback."""

import dataclasses
import random

import keras
import numpy as np
import pytest
from keras import layers as kl
from setups import Pages
from sklearn.metrics import log_loss
from support import assert_same_weights, noisy_classes

from kerasreg.callbacks import EarlyStopping


class Jittered(Pages):
    """Draws from a generator of its own, and from the global one."""

    def __init__(self, data):
        super().__init__(data)
        self.generator = np.random.default_rng(0)

    def __getitem__(self, index):
        x, y = super().__getitem__(index)
        noise = self.generator.normal(size=x.shape) + np.random.normal(size=x.shape)
        return (x + 0.1 * noise).astype("float32"), y


def shuffled(data):
    import tensorflow as tf

    return tf.data.Dataset.from_tensor_slices(data).shuffle(len(data[0])).batch(32)


FORMS = [None, shuffled, Jittered]


@dataclasses.dataclass
class Case:
    seed: int

    def __post_init__(self):
        choose = random.Random(self.seed).choice
        self.form = FORMS[self.seed % len(FORMS)]
        self.l2, self.smoothing = choose([0, 0, 0.01]), choose([0, 0, 0.1])
        self.between = choose([kl.Identity, kl.BatchNormalization, lambda: kl.Dropout(0.3)])
        self.rate, self.is_frozen = choose([0.02, 0.1]), choose([False, False, True])
        self.by_class = choose([None, None, [4.0, 1.0, 0.5]])
        self.monitor = choose(["val_loss", "val_loss", "val_accuracy"])
        self.arguments = {
            "patience": choose([1, 2, 3]),
            "min_delta": choose([0, 0.03]),
            "start_from_epoch": choose([0, 0, 2]),
        }
        self.train, self.val = ((x, np.eye(3)[y]) for x, y in noisy_classes(seed=self.seed))

    def run(self, callback_class):
        """The restored model, the callback, and the weights at the end of each epoch."""
        keras.backend.clear_session(free_memory=False)
        keras.utils.set_random_seed(self.seed)
        penalty = keras.regularizers.L2(self.l2) if self.l2 else None
        hidden = kl.Dense(32, "relu", trainable=not self.is_frozen)
        head = kl.Dense(3, "softmax", kernel_regularizer=penalty)
        model = keras.Sequential([keras.Input((12,)), hidden, self.between(), head])
        loss = keras.losses.CategoricalCrossentropy(label_smoothing=self.smoothing)
        model.compile(keras.optimizers.Adam(self.rate), loss, metrics=["accuracy"])
        stop, path = callback_class(self.monitor, restore_best_weights=True, **self.arguments), []
        record = keras.callbacks.LambdaCallback(
            on_epoch_end=lambda *_: path.append(record.model.get_weights())
        )
        model.fit(
            *([self.form(self.train)] if self.form else self.train),
            validation_data=self.val,
            class_weight=self.by_class and dict(enumerate(self.by_class)),
            shuffle=self.form is None,
            epochs=12,
            verbose=0,
            callbacks=[stop, record],
        )
        return model, stop, path

    def cost(self, model):
        """The monitored value as the manual defines it, negated if it is an accuracy."""
        chances, labels = model.predict_on_batch(self.val[0]), self.val[1].argmax(axis=1)
        if self.monitor == "val_accuracy":
            return -np.mean(chances.argmax(axis=1) == labels)
        targets = self.val[1] * (1 - self.smoothing) + self.smoothing / 3
        weights = np.array(self.by_class or [1, 1, 1])[labels]
        return np.mean(-weights * (targets * np.log(chances)).sum(axis=1))

    def log_loss(self, chances):
        labels = self.val[1].argmax(axis=1)
        weights = np.array(self.by_class or [1, 1, 1])[labels]
        return log_loss(labels, chances / chances.sum(axis=1)[:, None], sample_weight=weights)


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(12))
def test_the_promises(seed):
    case = Case(seed)
    their_model, _, their_path = case.run(keras.callbacks.EarlyStopping)
    model, stop, path = case.run(EarlyStopping)

    assert len(path) >= len(their_path), "It stopped sooner."
    for ours, theirs in zip(path, their_path):
        assert_same_weights(ours, theirs)

    assert abs(case.cost(model)) == pytest.approx(stop.best, rel=1e-4)
    assert case.cost(model) <= case.cost(their_model) + 1e-5

    chances = model.predict_on_batch(case.val[0]).astype("float64")
    assert case.log_loss(chances) <= case.log_loss(chances**stop.temperature) + 1e-5
    assert stop._fallbacks.skipped == {}
