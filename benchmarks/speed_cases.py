"""The timings behind speed.py, for the current backend. Ratios are of median times."""

import sys
import time
import tracemalloc
from collections.abc import Callable
from functools import partial
from typing import Any

import keras
import numpy as np
from common import header, mlp, relus, row, seconds
from keras import layers as kl
from keras import ops

import kerasreg
from kerasreg import layers

Make = Callable[[], list[keras.Layer]]


class LiteralDropConnect(kl.Dense):
    """The only other way to get a mask per example: build all of it."""

    def __init__(self, units: int, activation: str) -> None:
        super().__init__(units, activation)
        self.seeds = keras.random.SeedGenerator()

    def call(self, x: Any, training: bool = False) -> Any:
        draws = keras.random.uniform((ops.shape(x)[0], *self.kernel.shape), seed=self.seeds)
        kernels = ops.cast(draws >= 0.5, "float32") * self.kernel
        return self.activation(2 * ops.matmul(x[:, None, :], kernels)[:, 0] + self.bias)


def data(rows: int, shape: tuple[int, ...]) -> tuple[np.ndarray, np.ndarray]:
    rng = np.random.default_rng(0)
    return rng.random((rows, *shape), "float32"), rng.integers(0, 10, rows)


def network(
    shape: tuple[int, ...], hidden: list[keras.Layer], optimizer: Any = "adam"
) -> keras.Model:
    model = keras.Sequential([keras.Input(shape), *hidden, kl.Dense(10, "softmax")])
    model.compile(optimizer, "sparse_categorical_crossentropy")
    return model


def step_seconds(
    models: dict[str, keras.Model], batch: int, steps: int, rounds: int = 5
) -> dict[str, float]:
    """Time a step inside `fit`, without what `fit` spends on setting up."""
    times: dict[str, list[float]] = {name: [] for name in models}
    x, y = data(batch * steps, next(iter(models.values())).input_shape[1:])
    for _ in range(rounds + 1):
        for name, model in models.items():
            marks: list[float] = []
            clock = epoch_clock(marks)
            model.fit(x, y, batch_size=batch, verbose=0, callbacks=[clock])
            times[name].append((marks[1] - marks[0]) / steps)
    return {name: float(np.median(taken[1:])) for name, taken in times.items()}


def epoch_clock(marks: list[float]) -> keras.callbacks.Callback:
    def mark(*_: Any) -> None:
        marks.append(time.perf_counter())

    return keras.callbacks.LambdaCallback(on_epoch_begin=mark, on_epoch_end=mark)


def compare(
    label: str, shape: tuple[int, ...], batch: int, steps: int, makers: dict[str, Make]
) -> None:
    models = {name: network(shape, make()) for name, make in makers.items()}
    compare_models(label, models, batch, steps)


def compare_models(label: str, models: dict[str, keras.Model], batch: int, steps: int) -> None:
    """Ratios to the first model through `fit`, `predict` and a direct training call."""
    x = data(batch * steps, next(iter(models.values())).input_shape[1:])[0]
    tensor = ops.convert_to_tensor(x[:batch])

    def call(model: keras.Model) -> None:
        for _ in range(3):
            ops.convert_to_numpy(model(tensor, training=True))

    timings = [
        step_seconds(models, batch, steps),
        seconds({n: partial(m.predict, x, batch_size=batch, verbose=0) for n, m in models.items()}),
        seconds({n: partial(call, m) for n, m in models.items()}),
    ]
    plain, *others = models
    for name in others:
        ratios = (f"{taken[name] / taken[plain]:.2f}" for taken in timings)
        row(f"{name}, {label}", f"{plain}, {1000 * timings[0][plain]:.1f} ms", *ratios)


def ratio_header() -> None:
    header("Feature", "Against, and its `fit` step", "`fit`", "`predict`", "call")


def dropconnects(width: int, rate: float = 0.5, **options: Any) -> list[keras.Layer]:
    return [layers.DropConnectDense(width, rate, activation="relu", **options) for _ in range(2)]


def headline() -> None:
    variants = {
        "Dense": relus(800, 800),
        "example, 0.5": dropconnects(800),
        "example, 0.3": dropconnects(800, 0.3),
        "example, 0.2": dropconnects(800, 0.2),
        "example, 0.1": dropconnects(800, 0.1),
        "batch, 0.3": dropconnects(800, 0.3, sampling="batch"),
        "gaussian": dropconnects(800, sampling="gaussian"),
    }
    taken = step_seconds({name: mlp(784, hidden, 10) for name, hidden in variants.items()}, 128, 25)
    literal = mlp(784, [LiteralDropConnect(800, "relu") for _ in range(2)], 10)
    taken |= step_seconds({"literal mask": literal}, 128, 1, rounds=3)
    header("784-800-800-10, batch 128", "ms a step", "x Dense", "Faster than literal")
    for name, step in taken.items():
        row(
            name,
            f"{1000 * step:.1f}",
            f"{step / taken['Dense']:.2f}",
            f"{taken['literal mask'] / step:.0f}x",
        )


def widths() -> None:
    ratio_header()
    for width, steps in ((64, 100), (512, 20), (2048, 2)):
        makers = {
            "Dense": partial(relus, width, width),
            "example 0.3": partial(dropconnects, width, 0.3),
            "example 0.1": partial(dropconnects, width, 0.1),
        }
        compare(f"{width} wide", (width,), 128, steps, makers)


def other_layers() -> None:
    ratio_header()
    for label, width, side, steps in (("small", 64, 8, 100), ("large", 768, 32, 12)):

        def dense(width: int = width, **options: Any) -> keras.Layer:
            return kl.Dense(width, "relu", **options)

        def conv(width: int = 32) -> keras.Layer:
            return kl.Conv2D(width, 3, padding="same", activation="relu")

        run = partial(compare, label, (width,), 128, steps)
        run(
            {
                "Dropout": lambda: [dense(), kl.Dropout(0.3), dense()],
                "VanillaDropout": lambda: [dense(), layers.VanillaDropout(0.3), dense()],
                "StochasticDepth": lambda: [dense(), layers.StochasticDepth(0.3), dense()],
                "ConcreteDropout": lambda: [
                    dense(),
                    layers.ConcreteDropout(dense(), train_size=999),
                ],
            }
        )
        run(
            {
                "Dense": lambda: [dense()],
                "DropConnect(Dense)": lambda: [layers.DropConnect(dense(), 0.3)],
                "TiedDense": lambda width=width: [layers.TiedDense(width, "relu")],
                "VariationalDropoutDense": lambda width=width: [
                    layers.VariationalDropoutDense(width, train_size=999, activation="relu")
                ],
            }
        )
        run(
            {
                "Keras's L1L2": lambda: [
                    dense(kernel_regularizer=keras.regularizers.L1L2(1e-4, 1e-4))
                ],
                "ElasticNet": lambda: [
                    dense(kernel_regularizer=kerasreg.regularizers.ElasticNet(1e-4))
                ],
                "WeightPenalty": lambda: [
                    layers.WeightPenalty(dense(), kerasreg.regularizers.ElasticNet(1e-4))
                ],
                "GroupLasso": lambda: [
                    dense(kernel_regularizer=kerasreg.regularizers.GroupLasso(1e-4, 1))
                ],
            }
        )
        pool = kl.GlobalAveragePooling2D
        makers: dict[str, Make] = {
            "Conv2D + Dropout": lambda pool=pool: [conv(), kl.Dropout(0.1), conv(), pool()],
            "DropBlock2D": lambda pool=pool: [conv(), layers.DropBlock2D(0.1, 3), conv(), pool()],
            "DropConnect(Conv2D)": lambda pool=pool: [
                conv(),
                layers.DropConnect(conv(), 0.1),
                pool(),
            ],
        }
        compare(label, (side, side, 3), 32, steps // 3, makers)


def recurrent() -> None:
    header("Layer", "Plain step, ms", "DropConnect", "`recurrent_dropout`")
    for cls in (kl.LSTM, kl.GRU):
        for units, length, steps in ((32, 20, 40), (256, 60, 4)):
            variants = (
                cls(units),
                layers.DropConnect(cls(units), 0.3),
                cls(units, recurrent_dropout=0.3),
            )
            models = {str(i): network((length, 32), [layer]) for i, layer in enumerate(variants)}
            plain, *others = step_seconds(models, 64, steps).values()
            label = f"{cls.__name__}({units}), {length} steps"
            row(label, f"{1000 * plain:.1f}", *(f"{step / plain:.2f}" for step in others))


def optimizer() -> None:
    header("Network", "Penalty", "Adam step, ms", "Proximal")
    penalties = {
        "L1": kerasreg.regularizers.L1(1e-4),
        "GroupLasso": kerasreg.regularizers.GroupLasso(1e-4, 1),
    }
    for sizes, steps in (((32, 32), 150), ((300, 100), 80), ((800, 800), 25)):
        for name, penalty in penalties.items():
            optimizers = {"plain": "adam", "proximal": kerasreg.optimizers.Proximal("adam")}
            models = {
                k: mlp(784, relus(*sizes, kernel_regularizer=penalty), 10, o)
                for k, o in optimizers.items()
            }
            plain, proximal = step_seconds(models, 128, steps).values()
            row(
                "-".join(map(str, (784, *sizes, 10))),
                name,
                f"{1000 * plain:.1f}",
                f"{proximal / plain:.2f}",
            )


def remedies() -> None:
    ratio_header()
    for label, width, batch, steps in (("small", 128, 32, 100), ("large", 512, 256, 4)):
        plain = partial(network, (width,))
        models = {"the plain model": plain(relus(width, width))}
        for arguments in ({"ensemble": 16}, {"feature_penalty": 1e-3}):
            models[next(iter(arguments))] = kerasreg.regularize(
                models["the plain model"], **arguments
            )
        models["recipe"] = plain(relus(width, width))
        with kerasreg.recipe(models["recipe"], dropout=0.2, mixup=0.2, verbose=0):
            compare_models(label, models, batch, steps)


def intervals() -> None:
    header("Rows, and as many to calibrate", "`predict_mc`, ms", "With label sets")
    model = network((784,), [*relus(256), kl.Dropout(0.3)])
    for rows in (32, 2000):
        x, y = data(rows, (784,))
        sample = partial(kerasreg.predict_mc, model, x, verbose=0)

        def with_sets(sample: Any = sample, known: Any = (x, y)) -> None:
            sample(calibration_data=known).label_sets(0.9)

        plain, ours = seconds({"plain": sample, "sets": with_sets}, rounds=3).values()
        row(rows, f"{1000 * plain:.0f}", f"{ours / plain:.1f}x")


def monte_carlo() -> None:
    header("Network", "Rows", "Loop, ms", "`predict_mc` is faster by")
    convs = [
        part for n in (32, 64) for part in (kl.Conv2D(n, 3, activation="relu"), kl.MaxPooling2D())
    ]
    models = {
        "convolutional": network((28, 28, 1), [*convs, kl.Flatten(), *relus(128), kl.Dropout(0.5)]),
        "perceptron": network((784,), [*relus(256), kl.Dropout(0.3), *relus(256), kl.Dropout(0.3)]),
    }
    for name, model in models.items():
        for rows in (32, 500 if name == "convolutional" else 4000):
            x = data(rows, model.input_shape[1:])[0]

            def loop(model: keras.Model = model, x: np.ndarray = x) -> None:
                draws = np.stack([ops.convert_to_numpy(model(x, training=True)) for _ in range(50)])
                draws.mean(axis=0), draws.std(axis=0)

            ours = partial(kerasreg.predict_mc, model, x, samples=50, verbose=0)
            plain, fast = seconds({"loop": loop, "ours": ours}, rounds=2).values()
            row(name, rows, f"{1000 * plain:.0f}", f"{plain / fast:.1f}x")


def tools() -> None:
    header("Layers", "`clone_model` and copy, ms", "`regularize`", "`strip`", "`sparsity`")
    for depth in (5, 50):
        model = mlp(256, relus(*[256] * depth), 10)
        regularised = kerasreg.regularize(model, dropconnect=0.2)
        jobs = {
            "clone": lambda m=model: keras.models.clone_model(m).set_weights(m.get_weights()),
            "regularize": partial(kerasreg.regularize, model, l2=1e-4, dropout=0.2),
            "strip": partial(kerasreg.strip, regularised),
            "sparsity": partial(kerasreg.sparsity, model),
        }
        clone, *others = seconds(jobs).values()
        row(depth, f"{1000 * clone:.0f}", *(f"{taken / clone:.2f}" for taken in others))
    header("Epochs", "`diagnose`, ms")
    for epochs in (100, 1000, 10_000):
        curve = 1 / np.arange(1, epochs + 1)
        job = partial(kerasreg.diagnose, {"loss": curve, "val_loss": curve + curve[::-1]})
        row(f"{epochs:,}", f"{1000 * seconds({'': job})['']:.1f}")


def scaling() -> None:
    """Ten times the job should cost at most ten times the time and memory."""

    def epochs(count: int) -> Callable[[], Any]:
        model = mlp(8, relus(8), 10)
        rules = [kerasreg.criteria.GeneralizationLoss(1e9)]
        stop = kerasreg.callbacks.EarlyStopping(patience=None, criterion=rules, report=False)

        def job() -> None:
            callbacks = keras.callbacks.CallbackList([stop], model=model, epochs=count)
            callbacks.on_train_begin()
            for epoch in range(count):
                callbacks.on_epoch_end(epoch, {"loss": 1.0, "val_loss": 1 / (epoch + 1)})
            callbacks.on_train_end()
            str(stop.diagnosis)

        return job

    def validation_rows(count: int) -> Callable[[], Any]:
        model = mlp(784, relus(128), 10)
        stop, val = kerasreg.callbacks.EarlyStopping(report=False), data(count, (784,))
        return partial(
            model.fit, *data(32, (784,)), validation_data=val, verbose=0, callbacks=[stop]
        )

    def depth(count: int) -> Callable[[], Any]:
        return partial(kerasreg.regularize, mlp(64, relus(*[64] * count), 10), dropconnect=0.1)

    def samples(count: int) -> Callable[[], Any]:
        model = mlp(784, [*relus(256), kl.Dropout(0.3)], 10)
        return partial(kerasreg.predict_mc, model, data(500, (784,))[0], count, verbose=0)

    header("Ten times the", "From", "Time", "Peak Python and NumPy memory")
    for make, size in ((epochs, 200), (validation_rows, 5000), (depth, 10), (samples, 50)):
        jobs, peaks = {"small": make(size), "large": make(10 * size)}, []
        small, large = seconds(jobs).values()
        for job in jobs.values():
            tracemalloc.start()
            job()
            peaks.append(tracemalloc.get_traced_memory()[1])
            tracemalloc.stop()
        label = make.__name__.replace("_", " ")
        row(label, f"{size:,}", f"{large / small:.1f}x", f"{peaks[1] / peaks[0]:.1f}x")


if __name__ == "__main__":
    for group in sys.argv[1:]:
        globals()["other_layers" if group == "layers" else group]()
