"""What `EarlyStopping()` adds to an epoch's time at a 4:1 split, and to the peak memory (Linux)."""

import argparse
import pathlib
import resource
import subprocess
import sys
import tempfile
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
    report_cost(name, model, x, y, batch_size, monitor, epochs)


def report_cost(
    name: str, model: keras.Model, x: Any, y: Any, batch_size: int, monitor: str, epochs: int
) -> None:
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


def language_model() -> keras.Model:
    """An embedding and a softmax over 20,000 classes, on 32 tokens: nearly all output layer."""
    stack = [kl.Embedding(20_000, 16), kl.Dense(20_000, "softmax")]
    model = keras.Sequential([keras.Input((32,), dtype="int32"), *stack])
    model.compile("adam", "sparse_categorical_crossentropy")
    return model


def many_classes_cost() -> None:
    tokens = np.random.default_rng(0).zipf(1.3, (640, 33)) % 20_000
    report_cost(
        "20,000 classes", language_model(), tokens[:, :-1], tokens[:, 1:], 32, "val_loss", 7
    )


def callback(is_ours: bool, **options: Any) -> keras.callbacks.Callback:
    if is_ours:
        return kerasreg.callbacks.EarlyStopping(report=False, **options)
    return keras.callbacks.EarlyStopping(restore_best_weights=True, patience=10)


class SlowPages(keras.utils.PyDataset):
    """Waits 0.1 s for each batch, as for files on a network."""

    def __init__(self, batches: int, width: int) -> None:
        super().__init__(workers=8)
        self.batches, self.x = batches, np.random.default_rng(0).random((32, width), "float32")

    def __len__(self) -> int:
        return self.batches

    def __getitem__(self, index: int) -> tuple[np.ndarray, np.ndarray]:
        time.sleep(0.1)
        return self.x, np.arange(32) % 3


def slow_stream_seconds(is_ours: bool, width: int) -> str:
    model = keras.Sequential([keras.Input((width,)), kl.Dense(3, "softmax")])
    model.compile("adam", "sparse_categorical_crossentropy")
    train, val, start = SlowPages(24, width), SlowPages(24, width), time.perf_counter()
    model.fit(train, validation_data=val, epochs=4, verbose=0, callbacks=[callback(is_ours)])
    return f"{time.perf_counter() - start:.1f}"


def frozen_base_cost(is_ours: bool) -> str:
    """What a callback adds to the peak memory of a 240 MB frozen base, and the backup's cost."""
    frozen = [kl.Dense(2048, "relu", trainable=False, kernel_initializer="ones") for _ in range(15)]
    stack = [layer for dense in frozen for layer in (dense, kl.Rescaling(1 / 2048))]
    model = keras.Sequential([keras.Input((2048,)), *stack, kl.Dense(3, "softmax")])
    model.compile("adam", "sparse_categorical_crossentropy")
    data = np.random.default_rng(0).random((32, 2048), "float32"), np.zeros(32)
    options = {"validation_data": data, "verbose": 0}
    model.fit(*data, **options)
    before = peak()
    model.fit(*data, epochs=4, callbacks=[callback(is_ours)], **options)
    added, sizes, times = peak() - before, [], []
    with tempfile.TemporaryDirectory() as folder:

        def look(*_: Any) -> None:
            times.append(time.process_time())
            sizes.append(sum(path.stat().st_size for path in pathlib.Path(folder).rglob("*")))

        callbacks = [keras.callbacks.BackupAndRestore(f"{folder}/keras")]
        callbacks += [callback(is_ours, backup_dir=f"{folder}/ours")]
        callbacks += [keras.callbacks.LambdaCallback(on_epoch_end=look)]
        model.fit(*data, epochs=8, callbacks=callbacks, **options)
    return f"{added} | {max(sizes) // 1024**2} | {np.diff(times).round(1).tolist()}"


def peak() -> int:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss // 1024


def peak_megabytes(is_ours: bool, sequences: int) -> int:
    """The language model's peak memory, on one batch of training data."""
    tokens = np.random.default_rng(0).integers(0, 20_000, (sequences + 32, 33))
    model, stop = language_model(), callback(is_ours)
    val = tokens[32:, :-1], tokens[32:, 1:]
    options = {"validation_data": val, "epochs": 2, "verbose": 0, "callbacks": [stop]}
    model.fit(tokens[:32, :-1], tokens[:32, 1:], **options)
    return peak()


def in_new_process(*arguments: object) -> str:
    command = [sys.executable, __file__, *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, check=True).stdout.strip()


if __name__ == "__main__":
    options = argparse.ArgumentParser(description=__doc__)
    options.add_argument("--memory", nargs="+", type=int, help="numbers of validation sequences")
    options.add_argument("--cases", nargs="+", choices=CASES, default=CASES)
    options.add_argument("--many-classes", action="store_true", help="a language model's epoch")
    options.add_argument("--slow-stream", action="store_true", help="a PyDataset with 8 workers")
    options.add_argument("--frozen", action="store_true", help="a large frozen base")
    options.add_argument("--peak", nargs=2, type=int, help=argparse.SUPPRESS)
    options.add_argument("--frozen-peak", type=int, help=argparse.SUPPRESS)
    arguments = options.parse_args()
    if arguments.peak:
        print(peak_megabytes(*arguments.peak))
    elif arguments.frozen_peak is not None:
        print(frozen_base_cost(arguments.frozen_peak))
    elif arguments.frozen:
        header("Callback", "Added peak, MB", "Backup, MB", "Processor seconds of each epoch")
        for is_ours, name in enumerate(("Keras's", "Ours")):
            row(name, in_new_process("--frozen-peak", is_ours))
    elif arguments.slow_stream:
        header("Validation set, MB", "Keras's, s", "Ours, s")
        slow_stream_seconds(False, 1)  # Starts the backend.
        for width in (100, 32_768):
            seconds = [slow_stream_seconds(is_ours, width) for is_ours in (False, True)]
            row(24 * 32 * 4 * width // 1024**2, *seconds)
    elif arguments.memory:
        header("Validation sequences", "Keras's, MB", "Ours, MB")
        for count in arguments.memory:
            row(count, *(in_new_process("--peak", is_ours, count) for is_ours in (0, 1)))
    else:
        header("Network", "Epoch, s", "Added, %", "Once a `fit`, s")
        if arguments.many_classes:
            many_classes_cost()
        else:
            for case in arguments.cases:
                epoch_cost(case)
