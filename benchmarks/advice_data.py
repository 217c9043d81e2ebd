"""The data on which the advice is judged: four public sets, and some that are made up here.

The public ones are in one folder:
    cifar10_sample.npz  JPEG files joined in `train_bytes` and `test_bytes`, with `*_ends` and `*_y`
    tables.npz          `NAME/x` and `NAME/y` for each table. An integer `y` is a class
    fashion/            the two `t10k` IDX files of Fashion-MNIST
    fortunes/           the files of Debian's `fortunes` package
"""

import collections
import functools
import gzip
import io
import pathlib
import re

import keras
import numpy as np
from common import Pair

SIDE = 24


@functools.cache
def cifar10(folder: pathlib.Path, part: str) -> Pair:
    """Pixels from 0 to 255."""
    archive = np.load(folder / "cifar10_sample.npz")
    files = np.split(archive[f"{part}_bytes"], archive[f"{part}_ends"][:-1])
    images = [keras.utils.load_img(io.BytesIO(file.tobytes())) for file in files]
    return np.stack(images).astype("float32"), archive[f"{part}_y"].astype("int32")


def fashion(folder: pathlib.Path) -> Pair:
    def read(name: str, offset: int) -> np.ndarray:
        data = gzip.decompress((folder / f"fashion/t10k-{name}-ubyte.gz").read_bytes())
        return np.frombuffer(data, "uint8", offset=offset)

    images = read("images-idx3", 16).reshape(-1, 28, 28, 1).astype("float32") / 255
    return images, read("labels-idx1", 8).astype("int32")


def table(folder: pathlib.Path, name: str) -> Pair:
    archive = np.load(folder / "tables.npz")
    return archive[f"{name}/x"].astype("float32"), archive[f"{name}/y"]


def quotations(folder: pathlib.Path, topics: list[str], words: int, length: int) -> Pair:
    """Quotations as tokens, where 0 pads and 1 is a rare word, and the number of their topic."""
    files = [(folder / "fortunes" / topic).read_text(errors="ignore") for topic in topics]
    quotes = [(quote, topic) for topic, file in enumerate(files) for quote in file.split("\n%\n")]
    texts = [re.findall(r"[a-z]+", quote.lower())[:length] for quote, _ in quotes]
    common = collections.Counter(word for text in texts for word in text).most_common(words - 2)
    number = {word: place + 2 for place, (word, _) in enumerate(common)}
    tokens = np.zeros((len(texts), length), "int32")
    for row, text in zip(tokens, texts):
        row[: max(len(text), 1)] = [number.get(word, 1) for word in text] or [1]
    return tokens, np.array([topic for _, topic in quotes], "int32")


def _offsets(rng: np.random.Generator, count: int, margin: float) -> tuple[np.ndarray, ...]:
    """A random centre in each picture, and each pixel's distance from it, down and across."""
    centres = rng.uniform(margin, SIDE - margin, (count, 2))
    down, across = np.mgrid[:SIDE, :SIDE] + 0.5
    return centres, down - centres[:, :1, None], across - centres[:, 1:, None]


def _painted(rng: np.random.Generator, masks: np.ndarray, noise: float) -> np.ndarray:
    """Each mask in a random colour, on a noisy ground of another."""
    ink, ground = rng.uniform(0.5, 1, (len(masks), 3)), rng.uniform(0, 0.4, (len(masks), 3))
    images = ground[:, None, None] + masks[..., None] * (ink - ground)[:, None, None]
    return (images + rng.normal(0, noise, images.shape)).astype("float32")


def arrows(rng: np.random.Generator, count: int) -> Pair:
    """Triangles that point left, right, up or down."""
    _, down, across = _offsets(rng, count, 7)
    labels = rng.integers(4, size=count)
    angle = (labels * np.pi / 2 + rng.normal(0, 0.2, count))[:, None, None]
    along = across * np.cos(angle) + down * np.sin(angle)
    aside = down * np.cos(angle) - across * np.sin(angle)
    size = rng.uniform(3, 6, (count, 1, 1))
    masks = (along > -size) & (np.abs(aside) < (size - along) * 0.4)
    return _painted(rng, masks, 0.2), labels


def discs(rng: np.random.Generator, count: int) -> tuple[np.ndarray, ...]:
    """Pictures of a disc, its centre, and its mask."""
    centres, down, across = _offsets(rng, count, 5)
    masks = np.hypot(down, across) < rng.uniform(2, 5, (count, 1, 1))
    return _painted(rng, masks, 0.35), (centres / SIDE).astype("float32"), masks.astype("float32")


def stars(rng: np.random.Generator, count: int, arms: tuple[int, ...], noise: float) -> Pair:
    """Shapes that lie any way round, classed by their number of arms."""
    _, down, across = _offsets(rng, count, 9)
    labels = rng.integers(len(arms), size=count)
    angle = np.arctan2(down, across) + rng.uniform(0, 2 * np.pi, (count, 1, 1))
    outline = 1 + 0.4 * np.cos(np.array(arms)[labels, None, None] * angle)
    masks = np.hypot(down, across) < rng.uniform(4, 6.5, (count, 1, 1)) * outline
    return _painted(rng, masks, noise), labels


def coloured(rng: np.random.Generator, digits: np.ndarray) -> np.ndarray:
    """scikit-learn's digits, at twice the size and in colour."""
    large = digits.reshape(-1, 8, 8).repeat(2, axis=1).repeat(2, axis=2) / 16
    return _painted(rng, np.pad(large, [(0, 0), (2, 2), (2, 2)]), 0.15)


def series(rng: np.random.Generator, count: int, steps: int, channels: int) -> Pair:
    """Windows of seasonal, autoregressive series, in order, and the first one's next value."""
    time = np.arange(count + steps)[:, None]
    drift = np.zeros((count + steps, channels))
    for t in range(1, len(drift)):
        drift[t] = (
            0.6 * drift[t - 1] + 0.3 * np.roll(drift[t - 1], 1) + rng.normal(0, 0.3, channels)
        )
    periods = rng.uniform(5, 30, channels)
    values = np.sin(2 * np.pi * time / periods) + drift + rng.normal(0, 0.2, drift.shape)
    values = ((values - values.mean(axis=0)) / values.std(axis=0)).astype("float32")
    return np.stack([values[t : t + steps] for t in range(count)]), values[steps:, :1]


def ratings(rng: np.random.Generator, count: int, users: int, items: int, rank: int) -> Pair:
    """Pairs of a user and an item, and how much one likes the other, around zero."""
    pairs = np.stack([rng.integers(users, size=count), rng.integers(items, size=count)], axis=1)
    tastes, traits = rng.normal(size=(users, rank)), rng.normal(size=(items, rank))
    match = (tastes[pairs[:, 0]] * traits[pairs[:, 1]]).sum(axis=1) / np.sqrt(rank)
    bias = rng.normal(0, 0.4, users)[pairs[:, 0]] + rng.normal(0, 0.4, items)[pairs[:, 1]]
    return pairs.astype("int32"), (0.7 * match + bias + rng.normal(0, 0.6, count)).astype("float32")
