"""Data, models and tables that the benchmarks share."""

import argparse
import gzip
import pathlib
import time
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import keras
import numpy as np
from sklearn import datasets

Pair = tuple[np.ndarray, np.ndarray]


def parser(description: str | None) -> argparse.ArgumentParser:
    result = argparse.ArgumentParser(description=description)
    result.add_argument(
        "--images",
        default="fashion_mnist",
        help="fashion_mnist or mnist to download, or a folder with the four IDX files of either",
    )
    result.add_argument("--seeds", type=int, default=5)
    return result


def load_images(source: str) -> tuple[Pair, Pair]:
    """Training and test sets, as rows of 784 pixels in [0, 1]."""

    def read(name: str, offset: int) -> np.ndarray:
        data = gzip.decompress((pathlib.Path(source) / f"{name}-ubyte.gz").read_bytes())
        return np.frombuffer(data, "uint8", offset=offset)

    if source in ("fashion_mnist", "mnist"):
        parts = getattr(keras.datasets, source).load_data()
    else:
        parts = [
            (read(f"{p}-images-idx3", 16), read(f"{p}-labels-idx1", 8)) for p in ("train", "t10k")
        ]
    train, test = (
        (x.reshape(-1, 784).astype("float32") / 255, y.astype("int32")) for x, y in parts
    )
    return train, test


def split(data: Pair, sizes: Sequence[int], seed: int) -> list[Pair]:
    """Random parts of these sizes, and then the rest."""
    order = np.random.default_rng(seed).permutation(len(data[0]))
    return [(data[0][rows], data[1][rows]) for rows in np.split(order, np.cumsum(sizes))]


def table_data(name: str, sizes: Sequence[int], seed: int) -> list[Pair]:
    """A scikit-learn data set, standardised by its training part."""
    parts = split(getattr(datasets, f"load_{name}")(return_X_y=True), sizes, seed)
    x, y = parts[0]
    # Some pixels of the digits are nearly constant, so they share one scale.
    scale = x.std() if name == "digits" else x.std(axis=0)
    shift, spread = (y.mean(), y.std()) if name == "diabetes" else (0, 1)
    return [
        (((a - x.mean(axis=0)) / scale).astype("float32"), (b - shift) / spread) for a, b in parts
    ]


def mlp(
    features: int, hidden: Iterable[keras.Layer], classes: int | None, optimizer: Any = "adam"
) -> keras.Model:
    """A compiled classifier, or a regressor where `classes` is None."""
    head = keras.layers.Dense(classes or 1, "softmax" if classes else None)
    model = keras.Sequential([keras.Input((features,)), *hidden, head])
    model.compile(optimizer, "sparse_categorical_crossentropy" if classes else "mse")
    return model


def relus(*widths: int, **options: Any) -> list[keras.Layer]:
    return [keras.layers.Dense(width, "relu", **options) for width in widths]


def classes_of(name: str) -> int | None:
    return {"wine": 3, "breast_cancer": 2, "diabetes": None}.get(name, 10)


def score(model: keras.Model, data: Pair) -> tuple[float, float]:
    """Error in percent (NaN for a regressor) and loss without penalties."""
    x, y = data
    outputs = np.concatenate(
        [model.predict_on_batch(x[i : i + 1000]) for i in range(0, len(x), 1000)]
    )
    return score_outputs(outputs, y)


def score_outputs(outputs: np.ndarray, y: np.ndarray) -> tuple[float, float]:
    if outputs.shape[1] == 1:
        return float("nan"), float(np.mean((outputs[:, 0] - y) ** 2))
    chances = outputs[np.arange(len(y)), y.astype(int)]
    return 100 * float(np.mean(outputs.argmax(axis=1) != y)), -float(
        np.log(chances.clip(1e-7)).mean()
    )


def seconds(jobs: dict[str, Callable[[], Any]], rounds: int = 5) -> dict[str, float]:
    """Median times after a warm-up. The jobs take turns, so that drift hits them alike."""
    times: dict[str, list[float]] = {name: [] for name in jobs}
    for _ in range(rounds + 1):
        for name, job in jobs.items():
            start = time.perf_counter()
            job()
            times[name].append(time.perf_counter() - start)
    return {name: float(np.median(taken[1:])) for name, taken in times.items()}


def header(*cells: str) -> None:
    print()
    row(*cells)
    row(*["---"] * len(cells))


def row(*cells: object) -> None:
    print("| " + " | ".join(map(str, cells)) + " |", flush=True)
