"""Test error against sparsity on 784-300-100-10: Proximal L1, variational dropout, pruning."""

from collections.abc import Callable
from typing import Any

import keras
import numpy as np
from common import Pair, header, load_images, parser, row, score, split

import kerasreg

BATCH_SIZE = 128


class Pruning(keras.callbacks.Callback):
    """Gradual magnitude pruning (Zhu and Gupta 2017), with one threshold for all layers."""

    def __init__(self, share: float) -> None:
        super().__init__()
        self.share = share

    def on_epoch_begin(self, epoch: int, logs: Any = None) -> None:
        progress = np.clip((epoch / self.params["epochs"] - 0.1) / 0.6, 0, 1)
        kernels = [layer.kernel.numpy() for layer in self.model.layers]
        sizes = np.abs(np.concatenate([kernel.ravel() for kernel in kernels]))
        threshold = np.quantile(sizes, self.share * (1 - (1 - progress) ** 3))
        for layer, kernel in zip(self.model.layers, kernels):
            layer.mask.assign(np.abs(kernel) > threshold)
            layer.kernel.assign(kernel * layer.mask.numpy())

    def on_train_end(self, logs: Any = None) -> None:
        for layer in self.model.layers:
            layer.kernel.assign(layer.kernel.numpy() * layer.mask.numpy())


class MaskedDense(keras.layers.Dense):
    def build(self, input_shape: Any) -> None:
        super().build(input_shape)
        self.mask = self.add_weight(
            shape=self.kernel.shape, initializer="ones", trainable=False, name="scale"
        )

    def call(self, inputs: Any) -> Any:
        return self.activation(inputs @ (self.kernel * self.mask) + self.bias)


def train(method: str, value: float, rate: float, data: Pair, epochs: int) -> keras.Model:
    method, _, with_dropout = method.partition(" + ")
    makers: dict[str, Callable[..., keras.Layer]] = {
        "dense": keras.layers.Dense,
        "Proximal L1": lambda units, **kw: keras.layers.Dense(
            units, kernel_regularizer=kerasreg.regularizers.L1(value), **kw
        ),
        "variational dropout": lambda units, **kw: kerasreg.layers.VariationalDropoutDense(
            units, train_size=len(data[0]), kl_weight=value, **kw
        ),
        "magnitude pruning": MaskedDense,
    }
    shape = ((300, "relu"), (100, "relu"), (10, "softmax"))
    model = keras.Sequential(
        [keras.Input((784,)), *[makers[method](u, activation=a) for u, a in shape]]
    )
    if with_dropout:
        model = kerasreg.regularize(model, dropout=0.1)
    steps = epochs * -(-len(data[0]) // BATCH_SIZE)
    optimizer = keras.optimizers.Adam(keras.optimizers.schedules.CosineDecay(rate, steps))
    if method == "Proximal L1":
        optimizer = kerasreg.optimizers.Proximal(optimizer)
    model.compile(optimizer, "sparse_categorical_crossentropy")
    callbacks = [Pruning(value)] if method == "magnitude pruning" else []
    model.fit(*data, batch_size=BATCH_SIZE, epochs=epochs, verbose=0, callbacks=callbacks)
    return model


if __name__ == "__main__":
    options = parser(__doc__)
    options.add_argument("--train-size", type=int, default=55_000)
    options.add_argument("--epochs", type=int, default=40)
    options.add_argument("--only", default="", help="run the methods whose name contains this")
    options.set_defaults(seeds=2)
    arguments = options.parse_args()
    images, test = load_images(arguments.images)
    # Penalty strength, KL weight or share pruned, and the peak learning rate.
    settings = {
        "dense": [(0, 2e-3), (0, 6e-3)],
        "Proximal L1": [(3e-5, 6e-3), (6e-5, 6e-3), (1.2e-4, 6e-3)],
        "dense + dropout": [(0, 2e-3)],
        "Proximal L1 + dropout": [(7e-5, 6e-3), (6e-5, 9e-3)],
        "variational dropout": [(0.1, 6e-3), (0.3, 6e-3)],
        "magnitude pruning": [(0.9, 6e-3), (0.95, 6e-3), (0.975, 6e-3)],
    }
    header("Method", "Setting", "Learning rate", "Fewer weights", "Validation %", "Test error %")
    results = {}
    for method, pairs in settings.items():
        for value, rate in pairs if arguments.only in method else []:
            runs = []
            for seed in range(arguments.seeds):
                keras.utils.set_random_seed(seed)
                data, val = split(images, [arguments.train_size], seed)
                model = train(method, value, rate, data, arguments.epochs)
                kept = 1 - kerasreg.sparsity(model).fraction
                runs.append((1 / kept, score(model, val)[0], score(model, test)[0]))
            ratio, val_error, test_error = results[method, value] = np.mean(runs, axis=0)
            row(method, value or "", rate, f"{ratio:.1f}x", f"{val_error:.2f}", f"{test_error:.2f}")
    ours = [key for key in results if results[key][0] >= 20 and key[0] != "magnitude pruning"]
    print(
        "\nLowest validation error at 20x or more:",
        min(ours, key=lambda k: results[k][1], default=None),
    )
