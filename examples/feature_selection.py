"""Finds 4 useful columns among 40 of noise, through a hidden layer: by hand, and in one call."""

import keras
import numpy as np

import kerasreg
from kerasreg.regularizers import L2, GroupLasso

rng = np.random.default_rng(0)
x = rng.normal(size=(1000, 44)).astype("float32")
# Columns 2 and 3 matter only together, so a linear lasso cannot find them.
y = x[:, 0] + np.sin(2 * x[:, 1]) + x[:, 2] * x[:, 3] + rng.normal(0, 0.5, 1000)


def show(label: str, kept: np.ndarray) -> None:
    print(f"{label:<32} real columns {kept[:4].sum()}, noise columns {kept[4:].sum()}")


def by_hand(later_penalty: L2 | None) -> np.ndarray:
    keras.utils.set_random_seed(0)
    first = keras.layers.Dense(64, "relu", kernel_regularizer=GroupLasso(0.1, axis=1))
    last = keras.layers.Dense(1, kernel_regularizer=later_penalty)
    model = keras.Sequential([keras.Input((44,)), first, last])
    schedule = keras.optimizers.schedules.CosineDecay(0.02, decay_steps=100 * 20)
    model.compile(kerasreg.optimizers.Proximal(keras.optimizers.Adam(schedule)), "mse")
    model.fit(x, y, batch_size=50, epochs=100, verbose=0)
    return ~np.isin(np.arange(44), kerasreg.sparsity(model).weights[0].dead_inputs)


def build_model() -> keras.Model:
    layers = [keras.Input((44,)), keras.layers.Dense(64, "relu"), keras.layers.Dense(1)]
    model = keras.Sequential(layers)
    model.compile("adam", "mse")
    return model


# On its own, the group lasso fails: the last layer grows to make up for a shrinking first one.
show("Group lasso", by_hand(None))
show("Group lasso, and L2 after it", by_hand(L2(0.1)))
chosen = kerasreg.select_features(build_model, x, y, validation_split=0.2, verbose=0)
show("select_features", chosen.support)
