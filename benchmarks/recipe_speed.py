"""A training step inside `recipe`, against the same technique written into the model by hand."""

import argparse
import functools
from typing import Any

import keras
import numpy as np
from common import header, mlp, row, seconds
from keras import layers

import kerasreg


def dense(width: int, technique: str | None) -> keras.Model:
    hidden = []
    for _ in range(2):
        if technique == "dropconnect":
            hidden.append(kerasreg.layers.DropConnectDense(width, 0.3, activation="relu"))
        else:
            penalty = kerasreg.regularizers.L2(1e-3) if technique == "l2" else None
            hidden.append(layers.Dense(width, "relu", kernel_regularizer=penalty))
        if technique == "dropout":
            hidden.append(layers.Dropout(0.3))
    model = mlp(64, hidden, 10)
    if technique == "l2":
        model.layers[-1].kernel.regularizer = penalty
    if technique == "weight_decay":
        model.optimizer.weight_decay = 0.1
        model.optimizer.exclude_from_weight_decay(var_names=["bias"])
    return model


def shift_and_flip() -> list[keras.Layer]:
    return [layers.RandomTranslation(0.1, 0.1), layers.RandomFlip("horizontal")]


def convolutional(technique: str | None) -> keras.Model:
    stack = shift_and_flip() if technique == "augmentation" else []
    for filters in (32, 64):
        stack += [layers.Conv2D(filters, 3, activation="relu"), layers.MaxPooling2D()]
    model = keras.Sequential(
        [keras.Input((32, 32, 3)), *stack, layers.Flatten(), layers.Dense(10, "softmax")]
    )
    model.compile("adam", "sparse_categorical_crossentropy")
    return model


def ratio(build: Any, shape: tuple[int, ...], steps: int, name: str, value: Any) -> float:
    rng = np.random.default_rng(0)
    x = rng.normal(size=(steps * shape[0], *shape[1:])).astype("float32")
    y = rng.integers(0, 10, len(x))
    models = {"by hand": build(name), "recipe": build(None)}
    jobs = {
        key: functools.partial(model.fit, x, y, batch_size=shape[0], shuffle=False, verbose=0)
        for key, model in models.items()
    }
    with kerasreg.recipe(models["recipe"], **{name: value}, verbose=0):
        times = seconds(jobs, rounds=9)
    return times["recipe"] / times["by hand"]


def main() -> None:
    argparse.ArgumentParser(description=__doc__).parse_args()
    on_tables = {"dropout": 0.3, "dropconnect": 0.3, "l2": 1e-3, "weight_decay": 0.1, "mixup": 0.4}
    on_images = {"augmentation": shift_and_flip(), "mixup": 0.4, "cutmix": 1.0}
    cases = [
        ("64-128-128-10, batch 32", functools.partial(dense, 128), (32, 64), 150, on_tables),
        ("64-1024-1024-10, batch 256", functools.partial(dense, 1024), (256, 64), 8, on_tables),
        ("Two convolutions, batch 64", convolutional, (64, 32, 32, 3), 6, on_images),
    ]
    header(
        "Model", "Technique", f"Time against by hand, or a plain step ({keras.backend.backend()})"
    )
    for label, build, shape, steps, techniques in cases:
        for name, value in techniques.items():
            row(label, name, f"{ratio(build, shape, steps, name, value):.2f}")


if __name__ == "__main__":
    main()
