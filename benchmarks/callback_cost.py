"""What `EarlyStopping()` adds to an epoch's time at a 4:1 split, and to the peak memory (Linux)."""

import argparse
import resource
import subprocess
import sys
import time
from collections.abc import Callable
from typing import Any

import keras
import numpy as np
from common import header, relus, row
from keras import layers as kl

import kerasreg


def timed(stop: keras.callbacks.Callback, spent: list[float]) -> None:
    """Adds the time in each hook to the last entry of `spent`, which each epoch starts anew."""

    def wrap(name: str, hook: Callable[..., None]) -> Callable[..., None]:
        def run(*arguments: Any, **options: Any) -> None:
            if name in ("on_epoch_begin", "on_train_end"):
                spent.append(0.0)
            start = time.perf_counter()
            hook(*arguments, **options)
            spent[-1] += time.perf_counter() - start

        return run

    for name in ("train_begin", "epoch_begin", "test_begin", "test_end", "epoch_end", "train_end"):
        setattr(stop, f"on_{name}", wrap(f"on_{name}", getattr(stop, f"on_{name}")))


def convolutions(normalized: bool = False) -> list[keras.Layer]:
    layers = []
    for filters in (16, 32):
        layers += [kl.Conv2D(filters, 3), *[kl.BatchNormalization()] * normalized]
        layers += [kl.ReLU(), kl.MaxPooling2D()]
    return [*layers, kl.Flatten()]


def frozen_base() -> list[keras.Layer]:
    base = keras.Sequential([kl.Conv2D(32, 3), *convolutions()])
    base.trainable = False
    return [base, *relus(32)]


# The layers, an example's shape, the training examples, the batch size and the monitor.
CASES: dict[str, tuple[Callable[[], list[keras.Layer]], tuple[int, ...], int, int, str]] = {
    "30-64-64-10": (lambda: relus(64, 64), (30,), 24_000, 32, "val_loss"),
    "The same, by `val_accuracy`": (lambda: relus(64, 64), (30,), 24_000, 32, "val_accuracy"),
    "784-800-800-10": (lambda: relus(800, 800), (784,), 10_000, 128, "val_loss"),
    "Convolutional": (convolutions, (28, 28, 1), 3000, 64, "val_loss"),
    "With BatchNormalization": (lambda: convolutions(True), (28, 28, 1), 3000, 64, "val_loss"),
    "Frozen base": (frozen_base, (32, 32, 3), 3000, 64, "val_loss"),
    "LSTM": (lambda: [kl.LSTM(32)], (30, 8), 3000, 32, "val_loss"),
}


def epoch_cost(name: str, epochs: int = 10) -> None:
    layers, shape, rows, batch_size, monitor = CASES[name]
    keras.utils.set_random_seed(0)
    x = np.random.default_rng(0).normal(size=(rows * 5 // 4, *shape)).astype("float32")
    y = x.reshape(len(x), -1)[:, -10:].argmax(axis=1)
    model = keras.Sequential([keras.Input(shape), *layers(), kl.Dense(10, "softmax")])
    model.compile("adam", "sparse_categorical_crossentropy", metrics=["accuracy"])
    stop = kerasreg.callbacks.EarlyStopping(monitor, patience=None, report=False)
    spent, starts = [0.0], []
    timed(stop, spent)
    clock = keras.callbacks.LambdaCallback(lambda *_: starts.append(time.perf_counter()))
    options = {"validation_split": 0.2, "batch_size": batch_size, "verbose": 0}
    model.fit(x, y, epochs=epochs, callbacks=[clock, stop], **options)
    # The first three epochs trace and compile.
    ours = np.mean(spent[4:-2])
    plain = np.mean(np.diff(starts)[3:]) - ours
    once = max(sum(spent) - ours * epochs, 0)
    row(name, f"{plain:.2f}", f"{100 * ours / plain:.0f}", f"{once:.1f}")


def peak_megabytes(is_ours: bool, sequences: int) -> int:
    """A language model with 20,000 classes and 32 tokens, on one batch of training data."""
    tokens = np.random.default_rng(0).integers(0, 20_000, (sequences + 32, 33))
    stack = [kl.Embedding(20_000, 16), kl.Dense(20_000, "softmax")]
    model = keras.Sequential([keras.Input((32,), dtype="int32"), *stack])
    model.compile("adam", "sparse_categorical_crossentropy")
    stop = keras.callbacks.EarlyStopping(restore_best_weights=True, patience=10)
    if is_ours:
        stop = kerasreg.callbacks.EarlyStopping(calibrate=True, report=False)
    val = tokens[32:, :-1], tokens[32:, 1:]
    options = {"validation_data": val, "epochs": 2, "verbose": 0, "callbacks": [stop]}
    model.fit(tokens[:32, :-1], tokens[:32, 1:], **options)
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss // 1024


def peak_in_new_process(is_ours: bool, sequences: int) -> int:
    command = [sys.executable, __file__, "--peak", str(int(is_ours)), str(sequences)]
    return int(subprocess.run(command, capture_output=True, text=True, check=True).stdout)


if __name__ == "__main__":
    options = argparse.ArgumentParser(description=__doc__)
    options.add_argument("--memory", nargs="+", type=int, help="numbers of validation sequences")
    options.add_argument("--cases", nargs="+", choices=CASES, default=CASES)
    options.add_argument("--peak", nargs=2, type=int, help=argparse.SUPPRESS)
    arguments = options.parse_args()
    if arguments.peak:
        print(peak_megabytes(*arguments.peak))
    elif arguments.memory:
        header("Validation sequences", "Keras's, MB", "Ours, MB")
        for count in arguments.memory:
            row(count, *(peak_in_new_process(is_ours, count) for is_ours in (False, True)))
    else:
        header("Network", "Epoch, s", "Added, %", "Once a `fit`, s")
        for case in arguments.cases:
            epoch_cost(case)
