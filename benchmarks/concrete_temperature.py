"""`ConcreteDropout` on convolutions, at our temperature and at that of the authors' code."""

import argparse
import dataclasses

import keras
import numpy as np
from advice import measure
from advice_tasks import compiled, fashion
from common import header, row
from keras import layers

from kerasreg.layers import ConcreteDropout, concrete_dropout


def network() -> keras.Model:
    stack = [keras.Input((28, 28, 1)), layers.Conv2D(16, 3, activation="relu")]
    for filters in (32, 64):
        convolution = layers.Conv2D(filters, 3, activation="relu")
        stack += [layers.MaxPooling2D(), ConcreteDropout(convolution, train_size=1200)]
    return compiled(*stack, layers.Flatten(), layers.Dense(10, "softmax"))


if __name__ == "__main__":
    options = argparse.ArgumentParser(description=__doc__)
    options.add_argument("images", help="as `--images` elsewhere")
    images = options.parse_args().images
    tasks = [dataclasses.replace(next(fashion(images, seed)), build=network) for seed in range(4)]
    header("Temperature", "Test error %", "Test loss", "Validation loss")
    for temperature in (0.1, 2 / 3):
        concrete_dropout._TEMPERATURE = temperature
        runs = [measure(task, "ours", seed, 150)["ours"] for seed, task in enumerate(tasks)]
        row(f"{temperature:.2f}", *(f"{value:.3f}" for value in np.mean(runs, axis=0)[:3]))
