"""The tasks on which the advice is judged. The rules were written on `DESIGN` alone."""

import dataclasses
import functools
import pathlib
from collections.abc import Callable, Sequence
from typing import Any

import advice_data as data
import keras
import numpy as np
from common import Pair, mlp, relus, split
from keras import layers
from sklearn import datasets

CROSS_ENTROPY = "sparse_categorical_crossentropy"
Folder = pathlib.Path


@dataclasses.dataclass
class Task:
    build: Callable[[], keras.Model]
    train: Pair
    val: Pair
    test: Pair
    options: dict[str, Any] = dataclasses.field(default_factory=dict)
    epochs: int = 300


def compiled(*stack: keras.Layer, loss: Any = CROSS_ENTROPY, optimizer: Any = "adam") -> Any:
    model = keras.Sequential(list(stack))
    model.compile(optimizer, loss)
    return model


def convolutions(shape: tuple[int, ...], *widths: int) -> list[keras.Layer]:
    stack = [keras.Input(shape)]
    for width in widths:
        stack += [layers.Conv2D(width, 3, activation="relu"), layers.MaxPooling2D()]
    return [*stack[:-1], layers.Flatten()]


def in_order(pair: Pair, *sizes: int) -> list[Pair]:
    return list(zip(*(np.split(array, np.cumsum(sizes)) for array in pair)))


def standardised(parts: Sequence[Pair]) -> list[Pair]:
    """Scales the columns, and a target that is no class, by the training rows."""
    x, y = parts[0]
    shift, spread = (y.mean(), y.std()) if y.dtype.kind == "f" else (0, 1)
    scaled = [(((a - x.mean(0)) / (x.std(0) + 1e-6)).clip(-10, 10), b) for a, b in parts]
    return [(a.astype("float32"), ((b - shift) / spread).astype(y.dtype)) for a, b in scaled]


def small_classifier(shape: tuple[int, ...], classes: int, parts: list[Pair]) -> Task:
    def build() -> keras.Model:
        head = layers.Dense(classes, "softmax")
        return compiled(*convolutions(shape, 16, 32), *relus(64), head)

    return Task(build, *parts)


def convolutional(shape: tuple[int, ...]) -> keras.Model:
    return compiled(*convolutions(shape, 32, 64, 128), *relus(128), layers.Dense(10, "softmax"))


def cifar10(folder: Folder, seed: int) -> Task:
    (x, y), (x_test, y_test) = data.cifar10(folder, "train"), data.cifar10(folder, "test")
    parts = (x[:3000] / 255, y[:3000]), (x[-1000:] / 255, y[-1000:]), (x_test / 255, y_test)
    return Task(lambda: convolutional((32, 32, 3)), *parts, {"batch_size": 64})


def animals(folder: Folder, seed: int) -> Task:
    """Raw pixels, batch normalisation, and dropout of its own."""

    def build() -> keras.Model:
        stack = [keras.Input((32, 32, 3)), layers.Rescaling(1 / 255)]
        for width in (16, 32, 64):
            stack += [
                layers.Conv2D(width, 3, padding="same"),
                layers.BatchNormalization(momentum=0.9),
            ]
            stack += [layers.ReLU(), layers.MaxPooling2D()]
        loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
        return compiled(*stack, layers.Flatten(), layers.Dropout(0.25), layers.Dense(6), loss=loss)

    x, y = map(np.concatenate, zip(data.cifar10(folder, "train"), data.cifar10(folder, "test")))
    is_animal = (y >= 2) & (y <= 7)
    return Task(build, *split((x[is_animal], y[is_animal] - 2), [1500, 600], seed))


def fashion(folder: Folder, seed: int) -> Task:
    parts = split(data.fashion(folder), [1200, 500], seed)
    return Task(lambda: convolutional((28, 28, 1)), *parts, {"batch_size": 64})


def coloured_digits(folder: Folder, seed: int) -> Task:
    x, y = datasets.load_digits(return_X_y=True)
    images = data.coloured(np.random.default_rng(seed), x)
    return small_classifier(images.shape[1:], 10, split((images, y), [400, 200], seed))


def arrows(folder: Folder, seed: int) -> Task:
    parts = in_order(data.arrows(np.random.default_rng(seed), 4000), 600, 300)
    return small_classifier((24, 24, 3), 4, parts)


def stars(folder: Folder, seed: int) -> Task:
    parts = in_order(data.stars(np.random.default_rng(seed), 4000, (2, 3, 4), 0.12), 600, 300)
    return small_classifier((24, 24, 3), 3, parts)


def grey_stars(folder: Folder, seed: int) -> Task:
    x, y = data.stars(np.random.default_rng(seed), 4000, (0, 2, 3, 5), 0.3)
    parts = in_order((x.mean(axis=-1, keepdims=True), y), 500, 250)
    return small_classifier((24, 24, 1), 4, parts)


def _disc_regression(images: np.ndarray, targets: np.ndarray, loss: str) -> Task:
    def build() -> keras.Model:
        head = layers.Dense(targets.shape[1])
        return compiled(*convolutions((24, 24, 3), 16, 32), *relus(64), head, loss=loss)

    return Task(build, *in_order((images, targets), 500, 250))


def position(folder: Folder, seed: int) -> Task:
    images, centres, _ = data.discs(np.random.default_rng(seed), 4000)
    return _disc_regression(images, centres, "mse")


def area(folder: Folder, seed: int) -> Task:
    images, _, masks = data.discs(np.random.default_rng(seed), 4000)
    return _disc_regression(images, masks.sum(axis=(1, 2))[:, None] / 40, "mae")


def masks(folder: Folder, seed: int) -> Task:
    def build() -> keras.Model:
        image = keras.Input((24, 24, 3))
        conv = functools.partial(layers.Conv2D, kernel_size=3, padding="same", activation="relu")
        fine = conv(16)(image)
        coarse = layers.UpSampling2D()(conv(32)(conv(32)(layers.MaxPooling2D()(fine))))
        joined = conv(16)(layers.Concatenate()([fine, coarse]))
        model = keras.Model(image, layers.Conv2D(1, 1, activation="sigmoid")(joined))
        model.compile("adam", "binary_crossentropy")
        return model

    images, _, labels = data.discs(np.random.default_rng(seed), 1200)
    return Task(build, *in_order((images, labels[..., None]), 64, 64), {"batch_size": 16})


def _fine_tuning(source: Pair, parts: list[Pair], frozen: bool, rate: float) -> Task:
    """A base that has learned five other classes, under a new head."""

    def new_base() -> keras.Model:
        return keras.Sequential([*convolutions(source[0].shape[1:], 16, 32, 64), *relus(128)])

    def build() -> keras.Model:
        base = new_base()
        base.set_weights(pretrained.get_weights())
        base.trainable = not frozen
        head = [*(relus(128) if frozen else []), layers.Dense(5, "softmax")]
        return compiled(base, *head, optimizer=keras.optimizers.Adam(rate))

    keras.utils.set_random_seed(0)
    pretrained = new_base()
    compiled(pretrained, layers.Dense(5, "softmax")).fit(*source, 64, epochs=8, verbose=0)
    return Task(build, *parts)


def frozen_base(folder: Folder, seed: int) -> Task:
    x, y = data.fashion(folder)
    odd = y % 2 == 1
    parts = split((x[~odd], y[~odd] // 2), [400, 300], seed)
    return _fine_tuning((x[odd], y[odd] // 2), parts, frozen=True, rate=1e-3)


def fine_tuning(folder: Folder, seed: int) -> Task:
    x, y = map(np.concatenate, zip(data.cifar10(folder, "train"), data.cifar10(folder, "test")))
    x, odd = x / 255, y % 2 == 1
    parts = split((x[~odd], y[~odd] // 2), [600, 400], seed)
    return _fine_tuning((x[odd], y[odd] // 2), parts, frozen=False, rate=5e-4)


def autoencoder(folder: Folder, seed: int) -> Task:
    def build() -> keras.Model:
        stack = [keras.Input((784,)), *relus(256, 32, 256), layers.Dense(784, "sigmoid")]
        return compiled(*stack, loss="mse")

    x = data.fashion(folder)[0].reshape(-1, 784)[:3000]
    return Task(build, *split((x, x), [400, 200], seed))


def topics_lstm(folder: Folder, seed: int) -> Task:
    def build() -> keras.Model:
        body = [layers.Embedding(5000, 32, mask_zero=True), layers.LSTM(32, use_cudnn=False)]
        return compiled(keras.Input((24,), dtype="int32"), *body, layers.Dense(5, "softmax"))

    topics = ["computers", "definitions", "men-women", "politics", "science"]
    return Task(build, *split(data.quotations(folder, topics, 5000, 24), [1600, 600], seed))


def topics_pooled(folder: Folder, seed: int) -> Task:
    def build() -> keras.Model:
        body = [layers.Embedding(4000, 32), layers.GlobalAveragePooling1D(), *relus(32)]
        return compiled(keras.Input((32,), dtype="int32"), *body, layers.Dense(4, "softmax"))

    topics = ["computers", "men-women", "songs-poems", "work"]
    return Task(build, *split(data.quotations(folder, topics, 4000, 32), [1200, 500], seed))


def topics_attention(folder: Folder, seed: int) -> Task:
    def build() -> keras.Model:
        tokens = keras.Input((32,), dtype="int32")
        x = layers.Embedding(4000, 32)(tokens)
        x = layers.LayerNormalization()(x + layers.MultiHeadAttention(2, 16)(x, x))
        x = layers.LayerNormalization()(x + layers.Dense(32)(layers.Dense(32, "relu")(x)))
        x = layers.Dropout(0.1)(layers.GlobalAveragePooling1D()(x))
        model = keras.Model(tokens, layers.Dense(5, "softmax")(x))
        model.compile("adam", CROSS_ENTROPY)
        return model

    topics = ["art", "linux", "people", "songs-poems", "work"]
    return Task(build, *split(data.quotations(folder, topics, 4000, 32), [1500, 500], seed))


def rows_gru(folder: Folder, seed: int) -> Task:
    """Fashion-MNIST read as a sequence, two rows of pixels a step."""

    def build() -> keras.Model:
        return compiled(keras.Input((14, 56)), layers.GRU(64), layers.Dense(10, "softmax"))

    x, y = data.fashion(folder)
    return Task(build, *split((x.reshape(-1, 14, 56), y), [1000, 500], seed))


def forecast_lstm(folder: Folder, seed: int) -> Task:
    def build() -> keras.Model:
        return compiled(keras.Input((16, 4)), layers.LSTM(48), layers.Dense(1), loss="mse")

    return Task(build, *in_order(data.series(np.random.default_rng(seed), 4000, 16, 4), 600, 300))


def forecast_conv(folder: Folder, seed: int) -> Task:
    def build() -> keras.Model:
        body = [layers.Conv1D(32, 3, activation="relu"), layers.Flatten(), *relus(64)]
        return compiled(keras.Input((24, 3)), *body, layers.Dense(1), loss="mse")

    return Task(build, *in_order(data.series(np.random.default_rng(seed), 4000, 24, 3), 800, 300))


def _factorisation(users: int, items: int, size: int, biases: bool, loss: Any) -> keras.Model:
    pairs = keras.Input((2,), dtype="int32")

    def looked_up(width: int) -> list[Any]:
        return [layers.Embedding(n, width)(pairs[:, i]) for i, n in enumerate((users, items))]

    score = layers.Dot(axes=1)(looked_up(size))
    model = keras.Model(pairs, layers.Add()([score, *looked_up(1)]) if biases else score)
    model.compile(keras.optimizers.Adam(5e-3), loss)
    return model


def recommender(folder: Folder, seed: int) -> Task:
    pairs, liking = data.ratings(np.random.default_rng(seed), 30_000, 300, 200, rank=3)
    parts = in_order((pairs, liking + 3), 10_000, 2000)
    return Task(lambda: _factorisation(300, 200, 32, False, "mse"), *parts, {"batch_size": 256})


def clicks(folder: Folder, seed: int) -> Task:
    pairs, liking = data.ratings(np.random.default_rng(seed), 35_000, 200, 250, rank=2)
    parts = in_order((pairs, (liking > 0).astype("float32")), 15_000, 2500)
    loss = keras.losses.BinaryCrossentropy(from_logits=True)
    return Task(lambda: _factorisation(200, 250, 16, True, loss), *parts, {"batch_size": 256})


def wide_logistic(folder: Folder, seed: int) -> Task:
    x, y = datasets.make_classification(4000, 150, n_informative=10, random_state=seed)
    return Task(lambda: mlp(150, [], 2), *standardised(in_order((x, y), 500, 250)))


def softmax_pixels(folder: Folder, seed: int) -> Task:
    x, y = data.fashion(folder)
    return Task(lambda: mlp(784, [], 10), *split((x.reshape(-1, 784), y), [600, 300], seed))


def linear(folder: Folder, seed: int) -> Task:
    parts = standardised(split(data.table(folder, "ames"), [500, 300], seed))
    return Task(lambda: mlp(199, [], None), *parts)


def _perceptron(pair: Pair, rows: int, seed: int, widths: Sequence[int], **options: Any) -> Task:
    x, y = pair
    classes = None if y.dtype.kind == "f" else int(y.max()) + 1
    parts = standardised(split(pair, [rows, max(rows // 4, 200)], seed))
    return Task(lambda: mlp(x.shape[1], relus(*widths), classes), *parts, options)


def on_table(name: str, rows: int, *widths: int, **options: Any) -> Callable[[Folder, int], Task]:
    return lambda folder, seed: _perceptron(data.table(folder, name), rows, seed, widths, **options)


def friedman(folder: Folder, seed: int) -> Task:
    pair = datasets.make_friedman1(20_000, 20, noise=1.0, random_state=seed)
    return _perceptron(pair, 10_000, seed, (128, 128), batch_size=256)


def smooth(folder: Folder, seed: int) -> Task:
    """A function without noise, as a simulation gives."""
    pair = datasets.make_friedman2(4000, random_state=seed)
    return _perceptron(pair, 500, seed, (64, 64))


def rugged(folder: Folder, seed: int) -> Task:
    """Many rows, few columns, and more detail than the network can hold."""
    rng = np.random.default_rng(seed)
    x = rng.normal(size=(20_000, 6))
    waves = np.cos(x @ rng.normal(0, 0.7, (6, 40)) + rng.uniform(0, 2 * np.pi, 40))
    y = waves.sum(axis=1) + rng.normal(0, 2, len(x))
    return _perceptron((x, y), 10_000, seed, (64, 64), batch_size=256)


def clusters(folder: Folder, seed: int) -> Task:
    pair = datasets.make_classification(
        20_000, 30, n_informative=12, n_classes=4, n_clusters_per_class=4, random_state=seed
    )
    return _perceptron(pair, 10_000, seed, (256, 128), batch_size=256)


def house_prices(folder: Folder, seed: int) -> Task:
    """Square feet and dollars, as they come."""
    x, log_price = data.table(folder, "ames")
    parts = split((x, np.exp(log_price)), [1200, 300], seed)
    return Task(lambda: mlp(199, relus(64, 64), None), *parts)


def _named(*tasks: Any, **tables: Any) -> dict[str, Callable[[Folder, int], Task]]:
    return {**{task.__name__: task for task in tasks}, **tables}


DESIGN = _named(
    *(cifar10, fashion, arrows, stars, position, masks, frozen_base, topics_lstm, topics_pooled),
    *(
        forecast_lstm,
        recommender,
        wide_logistic,
        softmax_pixels,
        friedman,
        smooth,
        rugged,
        house_prices,
    ),
    spambase=on_table("spambase", 500, 128, 128),
    texture=on_table("texture", 800, 128, 128),
    communities=on_table("communities", 800, 64, 64),
    phoneme=on_table("phoneme", 2000, 128, 64, batch_size=64),
)
HELD_OUT = _named(
    *(animals, coloured_digits, grey_stars, area, fine_tuning, autoencoder, topics_attention),
    *(rows_gru, forecast_conv, clicks, linear, clusters),
    letter=on_table("letter", 2000, 256, 128, batch_size=64),
    credit=on_table("credit", 1000, 64, 32),
    airfoil=on_table("airfoil", 700, 128, 128),
    optdigits=on_table("optdigits", 500, 256),
    chess=on_table("chess", 600, 64, 64, 64),
    skillcraft=on_table("skillcraft", 1500, 128, 64),
)
