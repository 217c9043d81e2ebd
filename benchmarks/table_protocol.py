"""The splits, the plain network and the score that all methods on tables share."""

import dataclasses
from collections.abc import Iterable

import keras
import numpy as np
from common import Pair, mlp, relus, split

EPOCHS, PATIENCE, TRIALS = 200, 10, 30


@dataclasses.dataclass
class Task:
    train: Pair
    val: Pair
    test: Pair
    classes: int | None
    seed: int
    batch_size: int = 32

    def network(self, hidden: Iterable[keras.Layer] | None = None) -> keras.Model:
        """Two layers of 128 units under Adam at 1e-3."""
        return mlp(self.train[0].shape[1], hidden or relus(128, 128), self.classes)

    def fit(self, model: keras.Model, stop: keras.callbacks.Callback) -> keras.Model:
        model.fit(*self.train, **self.fit_arguments, callbacks=[stop])
        return model

    @property
    def fit_arguments(self) -> dict:
        return {
            "validation_data": self.val,
            "batch_size": self.batch_size,
            "epochs": EPOCHS,
            "verbose": 0,
        }

    def test_loss(self, predictions: np.ndarray) -> float:
        """Log-loss of probabilities, or the mean squared error."""
        y = self.test[1]
        if self.classes is None:
            return float(np.mean((predictions.reshape(-1) - y) ** 2))
        return -float(np.log(predictions[np.arange(len(y)), y].clip(1e-7)).mean())


def table_names(path: str) -> list[str]:
    return [key.removesuffix("/x") for key in np.load(path) if key.endswith("/x")]


def load_task(path: str, name: str, seed: int, rows: int = 800) -> Task:
    """`rows` to train on, a quarter as many to validate, and the rest to test."""
    tables = np.load(path)
    x, y = tables[f"{name}/x"].astype("float32"), tables[f"{name}/y"]
    classes = int(y.max()) + 1 if y.dtype.kind == "i" else None
    parts = split((x, y), (rows, rows // 4), seed)
    x_train, y_train = parts[0]

    def standardised(values: np.ndarray, by: np.ndarray) -> np.ndarray:
        spread = by.std(axis=0)
        return ((values - by.mean(axis=0)) / np.where(spread > 0, spread, 1)).astype("float32")

    train, val, test = (
        (
            standardised(a, x_train).clip(-10, 10),
            b.astype("int32") if classes else standardised(b, y_train),
        )
        for a, b in parts
    )
    return Task(train, val, test, classes, seed, batch_size=32 if rows < 5000 else 128)


def keras_stopper(monitor: str = "val_loss") -> keras.callbacks.Callback:
    return keras.callbacks.EarlyStopping(
        monitor, mode="min", patience=PATIENCE, restore_best_weights=True
    )
