"""Models and `fit` calls as people really write them. Each feature is run over this table."""

import dataclasses
import functools
import importlib.util

import keras
import numpy as np
import pandas as pd
import pytest
from keras import layers as kl
from keras import ops
from support import BACKEND, noisy_classes, normal

TRAIN, VAL = noisy_classes()
SPARSE = "sparse_categorical_crossentropy"
BATCHES = "Keras's batches"
SETUPS = {}


@dataclasses.dataclass
class Setup:
    """A compiled model, and `(x, y)` or `(x, y, sample_weight)` to train and validate it on."""

    model: keras.Model
    train: tuple = TRAIN
    val: tuple = VAL
    # Further arguments of `fit`, which may replace the data by another form of it.
    options: dict = dataclasses.field(default_factory=dict)
    callbacks: list = dataclasses.field(default_factory=list)
    monitor: str = "val_loss"
    # The features that EarlyStopping is expected to skip, and the scorer that it should end with.
    skips: tuple = ()
    scorer: str | None = "joined batches"
    # How far two evaluations of one model may differ.
    noise: float = 1e-4

    def fit(self, *callbacks, epochs=4):
        data = dict(zip(("x", "y", "sample_weight"), self.train), validation_data=self.val)
        arguments = {**data, "shuffle": False, **self.options}
        callbacks = [*self.callbacks, *callbacks]
        return self.model.fit(**arguments, epochs=epochs, verbose=0, callbacks=callbacks)


def setup(*, slow=False, backends=None, needs=None):
    def register(build):
        marks = [pytest.mark.slow] * slow
        if backends and BACKEND not in backends:
            marks.append(pytest.mark.skip(reason=f"Keras runs it only on {backends}"))
        if needs and not importlib.util.find_spec(needs):
            marks.append(pytest.mark.skip(reason=f"{needs} is not installed"))
        SETUPS[build.__name__] = pytest.param(build, id=build.__name__, marks=marks)
        return build

    return register


def compiled(model, loss=SPARSE, optimizer=None, **options):
    model.compile(optimizer or keras.optimizers.Adam(0.05), loss, **options)
    return model


def mlp(*head, shape=(12,), **options):
    head = head or [kl.Dense(3, "softmax")]
    return keras.Sequential([keras.Input(shape), kl.Dense(32, "relu", **options), *head])


def binary(data, rare=False):
    x, y = data
    return x, ((y == 0) & (x[:, 3] > 0.3) if rare else y == 0).astype("float32")[:, None]


def images(data):
    return np.tile(data[0].reshape(-1, 2, 2, 3), (1, 4, 4, 1)), data[1]


def tokens(seed, rows=96, steps=8):
    """Padded sequences, sorted by length, and a tag for each token."""
    ids = np.random.default_rng(seed).integers(1, 20, (rows, steps))
    ids[np.arange(steps) > np.linspace(0, steps, rows)[:, None]] = 0
    flipped = np.random.default_rng(seed + 1).random(ids.shape) < np.linspace(0, 0.6, rows)[:, None]
    return ids, (ids + flipped) % 3


def dataset(data, batch=32):
    import tensorflow as tf

    return tf.data.Dataset.from_tensor_slices(data).batch(batch)


def streamed(train, val, **options):
    return {"x": train, "y": None, "validation_data": val, **options}


@setup()
def validation_split():
    x, y = (np.concatenate(parts) for parts in zip(TRAIN, VAL))
    options = {"x": pd.DataFrame(x.astype("float64")), "y": pd.Series(y), "validation_split": 0.5}
    columns = ((x, y[:, None]) for x, y in (TRAIN, VAL))
    return Setup(compiled(mlp()), *columns, {**options, "validation_data": None, "batch_size": 50})


@setup()
def batch_normalized_head():
    model = mlp(kl.Dense(3), kl.BatchNormalization(), kl.Softmax())
    return Setup(compiled(model), skips=("calibration",))


class Scale(keras.Layer):
    def __init__(self, start, **kwargs):
        super().__init__(**kwargs)
        self.start = start

    def build(self, shape):
        self.scale = self.add_weight(shape=(), initializer=keras.initializers.Constant(self.start))

    def call(self, x):
        return x * self.scale


@setup(slow=True)
def learned_scale():
    return Setup(compiled(mlp(kl.Dense(3), Scale(1.0), kl.Softmax())))


@setup()
def branch_that_starts_at_zero():
    inputs = keras.Input((12,))
    hidden = kl.Dense(3, "tanh")(inputs)
    outputs = kl.Dense(3)(hidden) + Scale(0.0)(hidden)
    loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
    return Setup(compiled(keras.Model(inputs, outputs), loss), skips=("calibration",))


@setup(backends=["tensorflow"])
def string_and_numeric_inputs():
    inputs = {"size": keras.Input((12,)), "colour": keras.Input((1,), dtype="string")}
    lookup = kl.StringLookup(vocabulary=["red", "green", "blue"], output_mode="one_hot")
    features = kl.Concatenate()([inputs["size"], ops.cast(lookup(inputs["colour"]), "float32")])
    model = keras.Model(inputs, kl.Dense(3, "softmax")(kl.Dense(16, "relu")(features)))
    colours = np.array(["red", "green", "blue"], dtype=object)
    train, val = (({"size": x, "colour": colours[(x[:, 0] > 0) * 1]}, y) for x, y in (TRAIN, VAL))
    return Setup(compiled(model), train, val)


@setup(slow=True, backends=["tensorflow"])
def feature_space():
    def columns(x, y):
        return {"a": x[:, 0], "b": x[:, 1], "kind": np.where(x[:, 2] > 0, "up", "down")}, y

    kinds = {"a": "float_normalized", "b": "float_discretized", "kind": "string_categorical"}
    space = keras.utils.FeatureSpace(kinds)
    train, val = dataset(columns(*TRAIN)), dataset(columns(*VAL))
    space.adapt(train.map(lambda x, y: x))
    hidden = kl.Dense(16, "relu")(space.get_encoded_features())
    model = keras.Model(space.get_inputs(), kl.Dense(3, "softmax")(hidden))
    whole = (next(iter(dataset(columns(*part), 120))) for part in (TRAIN, VAL))
    return Setup(compiled(model), *whole, options=streamed(train, val))


@setup()
def class_weights():
    model = compiled(mlp(kl.Dense(1, "sigmoid")), "binary_crossentropy", metrics=["auc"])
    parts = binary(TRAIN, rare=True), binary(VAL, rare=True)
    return Setup(model, *parts, options={"class_weight": {0: 0.6, 1: 5.0}})


@setup(slow=True)
def class_weights_on_a_dataset():
    options = streamed(dataset(TRAIN), dataset(VAL), class_weight={0: 4.0, 2: 0.5})
    return Setup(compiled(mlp()), options=options)


@setup()
def thresholded_f1():
    metric = keras.metrics.F1Score(threshold=0.9, name="f1")
    model = compiled(mlp(kl.Dense(1, "sigmoid")), "binary_crossentropy", metrics=[metric])
    return Setup(model, binary(TRAIN), binary(VAL), monitor="val_f1")


@setup(slow=True)
def weighted_auc():
    model = mlp(kl.Dense(1, "sigmoid"))
    compiled(model, "binary_crossentropy", weighted_metrics=[keras.metrics.AUC(name="auc")])
    train, val = ((*binary(part), np.linspace(1, 4, 120)) for part in (TRAIN, VAL))
    # AUC is promised before calibration, which moves Keras's binned estimate a little.
    return Setup(model, train, val, monitor="val_auc", noise=1e-3)


class Warmup(keras.optimizers.schedules.LearningRateSchedule):
    def __call__(self, step):
        return 0.05 * ops.minimum(ops.cast(step, "float32") / 3 + 0.1, 1.0)


@setup()
def unserialisable_compile_settings():
    top_two = functools.partial(keras.metrics.sparse_top_k_categorical_accuracy, k=2)
    optimizer = keras.optimizers.Adam(Warmup())
    return Setup(compiled(mlp(), "crossentropy", optimizer, metrics=[top_two]))


@setup()
def steps_per_execution():
    return Setup(compiled(mlp(), steps_per_execution=4), options={"batch_size": 16})


@setup()
def swapped_moving_average():
    optimizer = keras.optimizers.Adam(0.1, use_ema=True, ema_momentum=0.8)
    swap = keras.callbacks.SwapEMAWeights(swap_on_epoch=True)
    return Setup(compiled(mlp(), optimizer=optimizer), callbacks=[swap])


@setup(slow=True)
def several_optimizers_with_moving_averages():
    fast, slow = (keras.optimizers.Adam(r, use_ema=True, ema_momentum=0.8) for r in (0.1, 0.02))
    optimizer = keras.optimizers.MultiOptimizer(lambda v: fast if "bias" in v.path else slow)
    return Setup(compiled(mlp(), optimizer=optimizer), callbacks=[keras.callbacks.SwapEMAWeights()])


@setup(slow=True)
def summed_loss():
    return Setup(
        compiled(mlp(), keras.losses.SparseCategoricalCrossentropy(reduction="sum")), scorer=BATCHES
    )


@setup()
def masks_on_batches_sorted_by_length():
    stack = [kl.Embedding(20, 8, mask_zero=True), kl.TimeDistributed(kl.Dense(3, "softmax"))]
    model = keras.Sequential([keras.Input((8,), dtype="int32"), *stack])
    return Setup(compiled(model), tokens(0), tokens(5))


class TransformerBlock(keras.Layer):
    """No `get_config` and no `build`, as tutorials write it."""

    def __init__(self, width):
        super().__init__()
        self.attention = kl.MultiHeadAttention(2, width)
        self.feed_forward = keras.Sequential([kl.Dense(16, "relu"), kl.Dense(width)])
        self.norm, self.dropout = kl.LayerNormalization(), kl.Dropout(0.1)

    def call(self, x):
        x = self.norm(x + self.dropout(self.attention(x, x)))
        return x + self.feed_forward(x)


@setup(slow=True)
def language_model():
    inputs = keras.Input((8,), dtype="int32")
    model = keras.Model(inputs, kl.Dense(40)(TransformerBlock(8)(kl.Embedding(20, 8)(inputs))))
    loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True, ignore_class=0)
    return Setup(compiled(model, loss), tokens(0), tokens(5), scorer=BATCHES)


class VAE(keras.Model):
    """It has `train_step` and `test_step`, and no `call`."""

    def __init__(self):
        super().__init__()
        self.encoder, self.decoder = mlp(kl.Dense(4)), mlp(kl.Dense(12), shape=(2,))
        self.seed_generator = keras.random.SeedGenerator(1)
        self.tracker = keras.metrics.Mean(name="loss")

    @property
    def metrics(self):
        return [self.tracker]

    def elbo(self, x):
        mean, log_variance = ops.split(self.encoder(x), 2, axis=1)
        noise = keras.random.normal(ops.shape(mean), seed=self.seed_generator)
        decoded = self.decoder(mean + ops.exp(log_variance / 2) * noise)
        kl_term = ops.sum(mean**2 + ops.exp(log_variance) - log_variance - 1, axis=1) / 2
        return ops.mean(ops.sum((decoded - x) ** 2, axis=1) + kl_term)

    def train_step(self, x):
        import tensorflow as tf

        with tf.GradientTape() as tape:
            loss = self.elbo(x)
        self.optimizer.apply(tape.gradient(loss, self.trainable_weights), self.trainable_weights)
        self.tracker.update_state(loss)
        return {"loss": self.tracker.result()}

    def test_step(self, x):
        self.tracker.update_state(self.elbo(x))
        return {"loss": self.tracker.result()}


@setup(backends=["tensorflow"])
def vae_without_call():
    return Setup(compiled(VAE(), None), TRAIN[:1], VAL[:1], scorer="evaluate", noise=0.05)


class KLTerm(keras.Layer):
    def call(self, x):
        self.add_loss(ops.mean(x**2))
        return x


@setup(slow=True)
def added_loss_and_penalties():
    model = mlp(KLTerm(), kl.Dense(3, "softmax"), kernel_regularizer="l2")
    return Setup(compiled(model))


class OwnLoss(keras.Sequential):
    def compute_loss(self, x, y, y_pred, sample_weight=None, training=True):
        return ops.mean((y_pred[:, 0] - ops.cast(y, "float32")) ** 2) + sum(self.losses)


@setup(slow=True)
def own_compute_loss():
    stack = [keras.Input((12,)), kl.Dense(16, "relu", kernel_regularizer="l2"), kl.Dense(1)]
    return Setup(compiled(OwnLoss(stack), None))


@setup()
def unit_norm():
    return Setup(compiled(mlp(kernel_constraint=keras.constraints.UnitNorm())))


class Subclassed(keras.Model):
    def __init__(self):
        super().__init__()
        self.head, self.body, self.dropout = kl.Dense(3), kl.Dense(32, "relu"), kl.Dropout(0.2)
        self.unused = kl.Dense(2)

    def call(self, x, training=False):
        return ops.softmax(self.head(self.dropout(self.body(x), training=training)))


@setup()
def unbuilt_subclassed_model():
    return Setup(compiled(Subclassed(), metrics=["accuracy"]), monitor="val_accuracy")


@setup(slow=True)
def transfer_learning():
    base = keras.Sequential([keras.Input((8, 8, 3)), kl.Conv2D(8, 3), kl.BatchNormalization()])
    base.trainable = False
    inputs = keras.Input((8, 8, 3))
    features = base(kl.RandomFlip()(inputs), training=False)
    outputs = kl.Dense(3, "softmax")(kl.Dropout(0.2)(kl.Flatten()(features)))
    callbacks = [keras.callbacks.ReduceLROnPlateau(patience=1), keras.callbacks.TerminateOnNaN()]
    model = compiled(keras.Model(inputs, outputs))
    return Setup(model, images(TRAIN), images(VAL), callbacks=callbacks, scorer="frozen features")


@setup(backends=["tensorflow", "jax"])
def segmentation():
    stack = [kl.Conv2D(8, 3, padding="same"), kl.BatchNormalization(), kl.ReLU()]
    model = keras.Sequential(
        [keras.Input((4, 4, 2)), *stack, kl.Conv2D(3, 1, activation="softmax")]
    )
    xs = (normal(40, 4, 4, 2, seed=seed) for seed in (0, 1))
    train, val = ((x, np.digitize(x[..., :1] + x[::-1, ..., 1:], [-1, 1])) for x in xs)
    return Setup(compiled(model), train, val)


@setup(slow=True)
def pooled_convolutional_head():
    stack = [kl.Conv2D(8, 2, activation="relu"), kl.Conv2D(3, 1), kl.GlobalAveragePooling2D()]
    model = keras.Sequential([keras.Input((8, 8, 3)), *stack, kl.Activation("softmax")])
    return Setup(compiled(model), images(TRAIN), images(VAL))


@setup(slow=True)
def several_inputs_and_outputs():
    left, right = keras.Input((6,)), keras.Input((6,))
    tower = kl.Dense(8, "relu")
    hidden = kl.Concatenate()([tower(left), tower(right)])
    outputs = [kl.Dense(3, "softmax", name="kind")(hidden), kl.Dense(1, name="size")(hidden)]
    model = keras.Model([left, right], outputs)
    compiled(model, [SPARSE, "huber"], loss_weights=[1, 0.2], metrics=[["accuracy"], ["mae"]])
    train, val = (([x[:, :6], x[:, 6:]], [y, x[:, 7]]) for x, y in (TRAIN, VAL))
    # On TensorFlow, joined batches do not give the value that Keras logs for one output's loss.
    scorer = BATCHES if BACKEND == "tensorflow" else "joined batches"
    return Setup(model, train, val, monitor="val_kind_loss", skips=("calibration",), scorer=scorer)


def dice(y, p):
    return 1 - 2 * ops.sum(y * p) / (ops.sum(y) + ops.sum(p) + 1)


@setup(slow=True)
def loss_over_the_whole_batch():
    model = compiled(mlp(kl.Dense(1, "sigmoid")), dice)
    return Setup(model, binary(TRAIN), binary(VAL), skips=("calibration",), scorer=BATCHES)


@setup(slow=True)
def mixed_precision():
    half = {"dtype": "mixed_bfloat16"}
    model = mlp(kl.Dense(3, **half), kl.Activation("softmax", dtype="float32"), **half)
    return Setup(compiled(model), noise=2e-2)


@setup(slow=True)
def stateful_forecaster():
    stack = [keras.Input(batch_shape=(20, 4, 3)), kl.LSTM(4, stateful=True), kl.Dense(1)]
    train, val = ((x.reshape(-1, 4, 3), x[:, -1]) for x, _ in (TRAIN, VAL))
    model = compiled(keras.Sequential(stack), "mse")
    scorer = BATCHES if BACKEND == "jax" else "evaluate"  # JAX keeps no state between steps.
    return Setup(model, train, val, options={"batch_size": 20}, scorer=scorer, noise=0.1)


@setup(slow=True)
def lora():
    model = mlp()
    model.layers[0].enable_lora(2)
    return Setup(compiled(model))


class Pages(keras.utils.PyDataset):
    def __init__(self, data):
        super().__init__()
        self.data, self.order = data, np.arange(len(data[0]))

    def __len__(self):
        return -(-len(self.order) // 32)

    def __getitem__(self, index):
        return tuple(part[self.order[32 * index : 32 * (index + 1)]] for part in self.data)

    def on_epoch_end(self):
        np.random.shuffle(self.order)


@setup(slow=True)
def py_dataset():
    return Setup(compiled(mlp()), options=streamed(Pages(TRAIN), Pages(VAL)))


@setup(slow=True)
def repeated_datasets():
    steps = {"steps_per_epoch": 4, "validation_steps": 4}
    options = streamed(dataset(TRAIN).repeat(), dataset(VAL).repeat(), **steps)
    return Setup(compiled(mlp()), options=options)


@setup()
def generators():
    def endless(data):
        while True:
            yield data

    options = streamed(endless(TRAIN), endless(VAL), steps_per_epoch=3, validation_steps=3)
    return Setup(
        compiled(mlp()),
        options=options,
        skips=("averaging", "calibration", "true gap"),
        scorer=None,
    )


@setup(slow=True, needs="torch")
def data_loader():
    from torch import tensor
    from torch.utils.data import DataLoader, TensorDataset

    train, val = (DataLoader(TensorDataset(*map(tensor, part)), 32) for part in (TRAIN, VAL))
    return Setup(compiled(mlp()), options=streamed(train, val))


@setup(slow=True, needs="keras_hub")
def keras_hub_task():
    import keras_hub

    backbone = keras_hub.models.ResNetBackbone(
        input_conv_filters=[64],
        input_conv_kernel_sizes=[3],
        stackwise_num_filters=[64],
        stackwise_num_blocks=[1],
        stackwise_num_strides=[1],
        block_type="basic_block",
    )
    converter = keras_hub.layers.ResNetImageConverter(image_size=(8, 8), scale=1 / 50, offset=-2.5)
    preprocessor = keras_hub.models.ResNetImageClassifierPreprocessor(converter)
    model = keras_hub.models.ResNetImageClassifier(backbone, 3, preprocessor=preprocessor)
    loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
    train, val = ((50 * x + 125, y) for x, y in map(images, (TRAIN, VAL)))
    return Setup(compiled(model, loss), train, val)
