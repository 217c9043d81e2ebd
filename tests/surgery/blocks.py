"""Models as people write them, and ways to see what a training pass does."""

import keras
import numpy as np
from keras import layers as kl
from support import BACKEND, numpy


class Encoder(keras.Layer):
    """A transformer block with no `get_config`, no `build`, no `training` and no `**kwargs`."""

    def __init__(self, width, rate=0.1):
        super().__init__()
        self.attention = kl.MultiHeadAttention(2, width)
        self.feed_forward = keras.Sequential([kl.Dense(8, "relu"), kl.Dense(width)])
        self.norms = [kl.LayerNormalization(), kl.LayerNormalization()]
        self.dropouts = [kl.Dropout(rate), kl.Dropout(rate)] if rate else [kl.Identity()] * 2

    def call(self, x):
        x = self.norms[0](x + self.dropouts[0](self.attention(x, x)))
        return self.norms[1](x + self.dropouts[1](self.feed_forward(x)))


def transformer(rate=0.1):
    tokens = keras.Input((5,), dtype="int32")
    x = Encoder(4, rate)(kl.Embedding(9, 4)(tokens))
    model = keras.Model(tokens, kl.Dense(3, "softmax", name="head")(kl.GlobalAveragePooling1D()(x)))
    model.compile("adam", "sparse_categorical_crossentropy")
    return model


class TwoHeads(keras.Model):
    """Declares its layers out of order, takes no `training`, and may use the backend's own ops."""

    def __init__(self, is_native=False):
        super().__init__()
        self.heads = [kl.Dense(3, name="first"), kl.Dense(1, name="second")]
        self.hidden = kl.Dense(16, name="hidden")
        self.is_native = is_native

    def call(self, x):
        x = self.hidden(x)
        x = _native_tanh(x) if self.is_native else keras.ops.tanh(x)
        return [keras.ops.softmax(self.heads[0](x)), self.heads[1](x)]


def _native_tanh(x):
    module = {"tensorflow": "tensorflow", "jax": "jax.numpy", "torch": "torch"}[BACKEND]
    return __import__(module, fromlist=["tanh"]).tanh(x)


def frozen_base(*base_layers):
    """Transfer learning as Keras's guide does it."""
    base = keras.Sequential([keras.Input((12,)), kl.Dense(32, "relu"), *base_layers], name="base")
    base.trainable = False
    inputs = keras.Input((12,))
    model = keras.Model(inputs, kl.Dense(3, "softmax", name="head")(base(inputs, training=False)))
    model.compile("adam", "sparse_categorical_crossentropy")
    return model


def is_noisy(model, x):
    first, second = (keras.tree.flatten(model(x, training=True))[0] for _ in range(2))
    return not np.array_equal(numpy(first), numpy(second))


def dropouts(model):
    return [layer for layer in model._flatten_layers() if isinstance(layer, kl.Dropout)]
