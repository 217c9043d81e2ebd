"""The data and models on which the advice is judged."""

import dataclasses
import io
import pathlib
from collections.abc import Callable, Iterator

import keras
import numpy as np
from common import Pair, load_images, mlp, relus, split
from keras import layers

CROSS_ENTROPY = "sparse_categorical_crossentropy"
TOPICS = ("computers", "definitions", "men-women", "politics", "science", "songs-poems", "work")


@dataclasses.dataclass
class Task:
    build: Callable[[], keras.Model]
    train: Pair
    val: Pair
    test: Pair
    batch_size: int = 32
    patience: int = 10


def compiled(*stack: keras.Layer) -> keras.Model:
    model = keras.Sequential(list(stack))
    model.compile("adam", CROSS_ENTROPY)
    return model


def convolutional(shape: tuple[int, ...]) -> keras.Model:
    return compiled(
        keras.Input(shape),
        layers.Conv2D(32, 3, activation="relu"),
        layers.MaxPooling2D(),
        layers.Conv2D(64, 3, activation="relu"),
        layers.MaxPooling2D(),
        layers.Conv2D(128, 3, activation="relu"),
        layers.Flatten(),
        *relus(128),
        layers.Dense(10, "softmax"),
    )


def load_cifar10(path: str) -> tuple[Pair, Pair]:
    """JPEG files joined in `train_bytes` and `test_bytes`, with `*_ends` offsets and `*_y`."""
    archive = np.load(path)

    def read(part: str) -> Pair:
        files = np.split(archive[f"{part}_bytes"], archive[f"{part}_ends"][:-1])
        images = [keras.utils.load_img(io.BytesIO(file.tobytes())) for file in files]
        return np.stack(images).astype("float32"), archive[f"{part}_y"].astype("int32")

    return read("train"), read("test")


def cifar10(path: str, seed: int) -> Iterator[Task]:
    (x, y), (x_test, y_test) = load_cifar10(path)
    parts = (x[:3000] / 255, y[:3000]), (x[-1000:] / 255, y[-1000:]), (x_test / 255, y_test)
    yield Task(lambda: convolutional((32, 32, 3)), *parts, batch_size=64)


def fine_tuning(path: str, seed: int) -> Iterator[Task]:
    import keras_hub

    def build() -> keras.Model:
        model = keras_hub.models.ImageClassifier.from_preset(
            "hf://timm/resnet18.a1_in1k", num_classes=10, activation="softmax"
        )
        model.preprocessor.image_size = (64, 64)
        model.compile(keras.optimizers.Adam(1e-3), CROSS_ENTROPY)
        return model

    (x, y), test = load_cifar10(path)
    yield Task(build, (x[:1000], y[:1000]), (x[-500:], y[-500:]), test, patience=3)


def _fashion(path: str, seed: int, shape: tuple[int, ...]) -> list[Pair]:
    full, test = load_images(path)
    return [(x.reshape(-1, *shape), y) for x, y in (*split(full, [1200, 500], seed)[:2], test)]


def fashion(path: str, seed: int) -> Iterator[Task]:
    shape = (28, 28, 1)
    yield Task(lambda: convolutional(shape), *_fashion(path, seed, shape), batch_size=64)


def rows(path: str, seed: int) -> Iterator[Task]:
    """Fashion-MNIST read by an LSTM, two rows of pixels a step."""

    def build() -> keras.Model:
        return compiled(keras.Input((14, 56)), layers.LSTM(128), layers.Dense(10, "softmax"))

    yield Task(build, *_fashion(path, seed, (14, 56)))


def text(path: str, seed: int) -> Iterator[Task]:
    """The topic of a quotation, from the folder of the `fortunes` package."""
    files = [(pathlib.Path(path) / topic).read_text(errors="ignore") for topic in TOPICS]
    quotes = [(quote, label) for label, file in enumerate(files) for quote in file.split("\n%\n")]
    train, *others = split(tuple(map(np.array, zip(*quotes))), [2000, 700], seed)
    tokens = layers.TextVectorization(5000, output_sequence_length=32)
    tokens.adapt(train[0])

    def build() -> keras.Model:
        body = [layers.Embedding(5000, 32, mask_zero=True), layers.LSTM(32)]
        return compiled(keras.Input((32,), dtype="int32"), *body, layers.Dense(7, "softmax"))

    yield Task(build, *[(keras.ops.convert_to_numpy(tokens(x)), y) for x, y in (train, *others)])


def tables(path: str, seed: int) -> Iterator[Task]:
    """Each table in an archive of `NAME/x` and `NAME/y`. An integer `y` is a class."""
    archive = np.load(path)
    for name in sorted({key.partition("/")[0] for key in archive}):
        x, y = archive[f"{name}/x"], archive[f"{name}/y"]
        classes = int(y.max()) + 1 if y.dtype.kind in "iu" else None
        parts = split((x, y), [800, 200], seed)
        known_x, known_y = parts[0]
        centre, scale = known_x.mean(axis=0), known_x.std(axis=0) + 1e-6
        shift, spread = (0, 1) if classes else (known_y.mean(), known_y.std())
        parts = [(((a - centre) / scale).clip(-10, 10), (b - shift) / spread) for a, b in parts]
        parts = [(a.astype("float32"), b.astype("float32")) for a, b in parts]
        yield Task(lambda n=x.shape[1], c=classes: mlp(n, relus(128, 128), c), *parts)


TASKS = {task.__name__: task for task in (cifar10, fashion, fine_tuning, rows, text, tables)}
