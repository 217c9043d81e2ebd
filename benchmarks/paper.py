"""The comparison of Wan et al. (2013): no regulariser, Dropout and DropConnect on 784-800-800-10.

Each method's rate is chosen by validation error on the first seed, for each inference apart.
"""

import functools

import keras
import numpy as np
from common import header, load_images, mlp, parser, row, score, split

import kerasreg

BATCH_SIZE = 128
METHODS = ("none", "Dropout", "example", "batch", "gaussian")
LEARNING_RATES = {"relu": 0.03, "tanh": 0.03, "sigmoid": 0.1}


def hidden_layers(
    method: str, activation: str, rate: float, inference: str = "mean"
) -> list[keras.Layer]:
    if method in ("none", "Dropout"):
        return [
            part
            for _ in range(2)
            for part in (keras.layers.Dense(800, activation), keras.layers.Dropout(rate))
        ]
    options = {"sampling": method, "inference": inference, "activation": activation}
    return [kerasreg.layers.DropConnectDense(800, rate, **options) for _ in range(2)]


if __name__ == "__main__":
    options = parser(__doc__)
    options.add_argument("--train-size", type=int, default=55_000)
    options.add_argument("--epochs", type=int, default=60)
    options.add_argument("--rates", type=float, nargs="+", default=[0.1, 0.2, 0.3, 0.5])
    options.add_argument("--activations", nargs="+", default=list(LEARNING_RATES))
    options.add_argument("--methods", nargs="+", choices=METHODS, default=METHODS)
    arguments = options.parse_args()
    images, test = load_images(arguments.images)
    centre = images[0].mean(axis=0)
    images, test = (images[0] - centre, images[1]), (test[0] - centre, test[1])

    @functools.cache
    def run(activation: str, method: str, rate: float, seed: int) -> dict[str, list[float]]:
        """Validation error, test error and test loss, by inference."""
        keras.utils.set_random_seed(seed)
        train, val, _ = split(images, [arguments.train_size, 5000], seed)
        steps = arguments.epochs * -(-arguments.train_size // BATCH_SIZE)
        schedule = keras.optimizers.schedules.CosineDecay(LEARNING_RATES[activation], steps)
        model = mlp(
            784, hidden_layers(method, activation, rate), 10, keras.optimizers.SGD(schedule, 0.9)
        )
        model.fit(*train, batch_size=BATCH_SIZE, epochs=arguments.epochs, verbose=0)
        models = {"mean": model}
        if method not in ("none", "Dropout"):
            models["gaussian"] = mlp(784, hidden_layers(method, activation, rate, "gaussian"), 10)
            models["gaussian"].set_weights(model.get_weights())
        return {name: [score(m, val)[0], *score(m, test)] for name, m in models.items()}

    header("Activation", "Method", "Inference", "Rate", "Test error %", "Test log-loss")
    for activation in arguments.activations:
        for method in arguments.methods:
            first = {
                r: run(activation, method, r, 0)
                for r in ([0.0] if method == "none" else arguments.rates)
            }
            for inference in next(iter(first.values())):
                rate = min((scores[inference][0], r) for r, scores in first.items())[1]
                runs = np.array(
                    [run(activation, method, rate, s)[inference] for s in range(arguments.seeds)]
                )
                error = (
                    f"{runs[:, 1].mean():.2f} ± {runs[:, 1].std(ddof=1) / np.sqrt(len(runs)):.2f}"
                )
                is_ours = method not in ("none", "Dropout")
                label = f"DropConnect, {method}" if is_ours else method
                row(
                    activation,
                    label,
                    inference if is_ours else "",
                    rate or "",
                    error,
                    f"{runs[:, 2].mean():.3f}",
                )
