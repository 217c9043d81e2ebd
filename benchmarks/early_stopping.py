"""Test scores of the model that our EarlyStopping returns, against Keras's."""

import time
from collections.abc import Callable
from typing import Any

import keras
import numpy as np
from common import (
    Pair,
    classes_of,
    header,
    load_images,
    mlp,
    parser,
    relus,
    row,
    score,
    split,
    table_data,
)
from sklearn.metrics import roc_auc_score

import kerasreg

COLUMNS = "Task", "Keras: error % / loss", "Ours", "Points gained", "Loss lower by %", "Epochs"


class Shadow(keras.callbacks.Callback):
    """Runs Keras's callback inside our run, which is bit-identical to its own until it stops."""

    def on_train_begin(self, logs: Any = None) -> None:
        self.stock = keras.callbacks.EarlyStopping(patience=10, restore_best_weights=True)
        self.stock.set_model(self.model)
        self.stock.on_train_begin()
        self.stop_epoch: int | None = None

    def on_epoch_end(self, epoch: int, logs: Any = None) -> None:
        if self.stop_epoch is None:
            self.stock.on_epoch_end(epoch, logs)
            self.stop_epoch = self.stock.stopped_epoch or None
        # Ours is next in the list, and never stops sooner.
        self.model.stop_training = False


def compare(
    model: keras.Model,
    train: Pair,
    val: Pair,
    test: Pair,
    measure: Callable[[keras.Model, Pair], tuple[float, ...]] = score,
    **options: Any,
) -> list[float]:
    """The measures and the epochs trained under Keras's callback, then under ours."""
    shadow, ours = Shadow(), kerasreg.callbacks.EarlyStopping(report=False)
    options |= {"validation_data": val, "epochs": 500, "verbose": 0}
    epochs = len(model.fit(*train, callbacks=[shadow, ours], **options).epoch)
    result = [*measure(model, test), epochs]
    model.set_weights(shadow.stock.best_weights)
    return [*measure(model, test), (shadow.stop_epoch or epochs - 1) + 1, *result]


def convolutional() -> keras.Model:
    body = [keras.layers.Reshape((28, 28, 1))]
    body += [keras.layers.Conv2D(filters, 3, strides=2, activation="relu") for filters in (16, 32)]
    return mlp(784, [*body, keras.layers.Flatten(), *relus(128)], 10)


def lower_half_task(data: Pair) -> Pair:
    """A regression task: the brightness of an image's lower half, from its upper half."""
    return data[0][:, :392], 10 * data[0][:, 392:].mean(axis=1)


def report(label: str, runs: list[list[float]]) -> None:
    error, loss, epochs, our_error, our_loss, our_epochs = np.mean(runs, axis=0)
    gains = np.array([[run[0] - run[3], 100 * (run[1] - run[4]) / loss] for run in runs])
    spread = gains.std(axis=0, ddof=1) / np.sqrt(len(runs))
    row(
        label,
        f"{error:.2f} / {loss:.3f}".replace("nan", "-"),
        f"{our_error:.2f} / {our_loss:.3f}".replace("nan", "-"),
        "-" if np.isnan(error) else f"{error - our_error:.2f} ± {spread[0]:.2f}",
        f"{100 * (1 - our_loss / loss):.1f} ± {spread[1]:.1f}",
        f"{epochs:.0f} / {our_epochs:.0f}",
    )


def on_images(source: str, sizes: list[int], seeds: int) -> None:
    header(*COLUMNS)
    images, test = load_images(source)
    builders: dict[str, Callable[[], keras.Model]] = {
        "784-800-800-10": lambda: mlp(784, relus(800, 800), 10),
        "convolutional": convolutional,
        "regression": lambda: mlp(392, relus(256, 128), None),
    }
    for name, build in builders.items():
        for size in sizes:
            runs = []
            for seed in range(seeds):
                keras.utils.set_random_seed(seed)
                parts = [*split(images, [size, min(size // 2, 2000)], seed)[:2], test]
                if name == "regression":
                    parts = list(map(lower_half_task, parts))
                runs.append(compare(build(), *parts, batch_size=128))
            report(f"{name}, {size:,}", runs)


def on_small_tables(splits: int) -> None:
    header(*COLUMNS)
    sizes = {"wine": (80, [20, 50]), "breast_cancer": (200, [20, 150])}
    sizes |= {"digits": (300, [20, 150]), "diabetes": (200, [20, 150])}
    for name, (train_size, val_sizes) in sizes.items():
        for val_size in val_sizes:
            runs = []
            for seed in range(splits):
                keras.utils.set_random_seed(seed)
                parts = table_data(name, (train_size, val_size), seed)
                model = mlp(
                    parts[0][0].shape[1],
                    relus(64, 64),
                    classes_of(name),
                    keras.optimizers.Adam(3e-3),
                )
                runs.append(compare(model, *parts, batch_size=32))
            report(f"{name}, {val_size} to validate", runs)


def rare_class(x: np.ndarray, y: np.ndarray, seed: int) -> list[Pair]:
    """Odd classes against even ones, thinned to 7% positives, and split 50 : 15 : 35."""
    rng = np.random.default_rng(seed)
    positive, negative = (rng.permutation(np.flatnonzero(y % 2 == side)) for side in (1, 0))
    positive = positive[: round(len(negative) * 0.07 / 0.93)]
    halves = [
        np.split(rows, [len(rows) // 2, len(rows) * 65 // 100]) for rows in (positive, negative)
    ]
    parts = [rng.permutation(np.concatenate(pair)) for pair in zip(*halves)]
    mean, spread = x[parts[0]].mean(axis=0), x[parts[0]].std(axis=0)
    scaled = ((x - mean) / np.where(spread > 0, spread, 1)).clip(-10, 10).astype("float32")
    return [(scaled[rows], y[rows] % 2) for rows in parts]


def auc(model: keras.Model, data: Pair) -> tuple[float]:
    return (roc_auc_score(data[1], model.predict_on_batch(data[0])[:, 0]),)


def on_rare_classes(path: str, seeds: int) -> None:
    tables, everything = np.load(path), []
    header("Table", "Keras: test AUC", "Ours", "Gain")

    def report_auc(label: str, runs: Any) -> None:
        theirs, _, ours, _ = np.transpose(runs)
        error = np.std(ours - theirs, ddof=1) / np.sqrt(len(runs))
        gain = f"{np.mean(ours - theirs):+.3f} ± {error:.3f}"
        row(label, f"{theirs.mean():.3f}", f"{ours.mean():.3f}", gain)

    for name in (
        key[:-2] for key in tables if key.endswith("/y") and tables[key].dtype.kind in "iu"
    ):
        runs = []
        for seed in range(seeds):
            keras.utils.set_random_seed(seed)
            parts = rare_class(tables[f"{name}/x"], tables[f"{name}/y"], seed)
            stack = [keras.Input(parts[0][0].shape[1:]), *relus(128, 128)]
            model = keras.Sequential([*stack, keras.layers.Dense(1, "sigmoid")])
            model.compile("adam", "binary_crossentropy")
            balanced = dict(enumerate(len(parts[0][1]) / 2 / np.bincount(parts[0][1])))
            runs.append(compare(model, *parts, auc, batch_size=32, class_weight=balanced))
        report_auc(name, runs)
        everything.append(runs)
    report_auc("mean", np.mean(everything, axis=0))


if __name__ == "__main__":
    options = parser(__doc__)
    options.add_argument("--train-sizes", type=int, nargs="+", default=[2000, 10_000])
    options.add_argument("--small", action="store_true", help="small tables, over --seeds splits")
    options.add_argument("--rare", help="an .npz of tables, as NAME/x and NAME/y, to make rare")
    arguments = options.parse_args()
    start = time.perf_counter()
    if arguments.rare:
        on_rare_classes(arguments.rare, arguments.seeds)
    elif arguments.small:
        on_small_tables(arguments.seeds)
    else:
        on_images(arguments.images, arguments.train_sizes, arguments.seeds)
    print(f"\n{time.perf_counter() - start:.0f} s on {keras.backend.backend()}")
