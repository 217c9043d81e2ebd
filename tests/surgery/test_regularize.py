import keras
import numpy as np
import pytest
from keras import layers as kl
from support import assert_same_weights, classifier, noisy_classes, normal, numpy, python

import kerasreg
from kerasreg import layers, regularize, strip

KERNELS = ("kernel", "recurrent_kernel", "embeddings", "depthwise_kernel", "pointwise_kernel")


@keras.saving.register_keras_serializable("tests")
class TransformerBlock(keras.Layer):
    def __init__(self, **kwargs):
        super().__init__(**kwargs)
        self.attention, self.norm = kl.MultiHeadAttention(2, 3), kl.LayerNormalization()
        self.dense = kl.Dense(6)

    def build(self, shape):
        self.attention.build(shape, shape)
        self.norm.build(shape)
        self.dense.build(shape)

    def call(self, x):
        return x + self.dense(self.norm(x + self.attention(x, x)))


def recurrent():
    stack = [kl.Bidirectional(kl.LSTM(3, return_sequences=True)), kl.TimeDistributed(kl.Dense(4))]
    stack += [kl.RNN(kl.GRUCell(3)), kl.Dense(2)]
    model = keras.Sequential(
        [keras.Input((5,), dtype="int32"), kl.Embedding(9, 4, mask_zero=True), *stack]
    )
    return model, np.array([[1, 2, 3, 0, 0], [4, 5, 6, 7, 8]])


def transformer():
    inputs = keras.Input((5, 6))
    x = kl.LayerNormalization()(
        inputs + kl.MultiHeadAttention(2, 3)(inputs, inputs, use_causal_mask=True)
    )
    outputs = kl.Dense(2)(keras.ops.mean(TransformerBlock()(x), axis=1))
    return keras.Model(inputs, outputs), normal(2, 5, 6)


def nested_and_shared():
    scaler = kl.Normalization()
    scaler.adapt(3 + normal(20, 4))
    tower = keras.Sequential([keras.Input((4,)), kl.Dense(5, "relu"), kl.BatchNormalization()])
    left, right = keras.Input((4,), name="left"), keras.Input((4,), name="right")
    shared = kl.Dense(3, "tanh")
    merged = kl.Concatenate()([shared(tower(scaler(left))), shared(tower(right))])
    model = keras.Model({"left": left, "right": right}, kl.Dense(2)(merged))
    return model, {"left": normal(2, 4), "right": normal(2, 4, seed=1)}


def application(name):
    model = getattr(keras.applications, name)(weights=None, input_shape=(32, 32, 3), classes=2)
    return model, normal(2, 32, 32, 3)


def half_squares(model):
    return sum((numpy(w) ** 2).sum() for w in model.trainable_weights if w.name in KERNELS) / 2


def varies_in_training(model, x):
    return (numpy(model(x, training=True)) != numpy(model(x, training=True))).any()


def names(model):
    return [type(layer).__name__ for layer in model.layers]


@pytest.mark.thorough
@pytest.mark.parametrize(
    "build",
    [
        recurrent,
        transformer,
        nested_and_shared,
        pytest.param(lambda: application("MobileNetV2"), marks=pytest.mark.slow),
        pytest.param(lambda: application("ResNet50"), marks=pytest.mark.slow),
    ],
)
def test_the_copy_predicts_the_same_and_its_penalty_is_in_the_loss(build, tmp_path):
    model, x = build()
    model.compile("adam", "mse")
    config, expected = model.to_json(), numpy(model(x))
    copy = regularize(
        regularize(model, l2=0.5, dropconnect=0.4), l2=0.01, dropout=0.2, dropconnect=0.1
    )
    assert model.to_json() == config
    assert not model.losses
    assert not set(map(id, model.weights)) & set(map(id, copy.weights))
    assert copy.count_params() == model.count_params()
    copy.save(tmp_path / "copy.keras")
    loaded = keras.saving.load_model(tmp_path / "copy.keras")
    for other in (copy, loaded, strip(loaded)):
        np.testing.assert_array_equal(numpy(other(x)), expected)
    assert loaded.test_on_batch(x, expected) == pytest.approx(0.01 * half_squares(model), rel=1e-3)
    # Each kind of noise must run without the other.
    for off in ({"dropout": 0}, {"dropconnect": 0}):
        assert varies_in_training(regularize(loaded, **off), x)
    assert not varies_in_training(regularize(loaded, dropout=0, dropconnect=0), x)


def test_placement_and_replacement():
    body = [kl.Conv2D(2, 2), kl.BatchNormalization(), kl.ReLU(), kl.MaxPooling2D(), kl.Flatten()]
    head = [kl.Dense(4, "relu"), kl.Dense(4), kl.Dropout(0.5), kl.Dense(2), kl.Softmax()]
    model = keras.Sequential([keras.Input((6, 6, 1)), *body, *head])
    options = {"dropconnect": 0.2, "augmentation": [kl.RandomFlip(), kl.RandomZoom(0.1)]}
    once = regularize(model, dropout=0.1, normalization="batch", **options)
    twice = regularize(once, dropout=0.3, normalization="layer", **options)
    assert names(twice) == [
        *("RandomFlip", "RandomZoom", "DropConnect", "BatchNormalization", "ReLU", "MaxPooling2D"),
        *("Flatten", "Dropout", "DropConnectDense", "LayerNormalization", "Dropout"),
        *("DropConnectDense", "LayerNormalization", "Dropout", "Dense", "Softmax"),
    ]
    assert {layer.rate for layer in twice.layers if isinstance(layer, kl.Dropout)} == {0.3}
    seeds = [layer.seed for layer in twice.layers if hasattr(layer, "seed")]
    assert len(set(seeds) - {None}) == 8
    undone = regularize(twice, dropout=0, dropconnect=0, normalization=False, augmentation=False)
    assert names(undone) == names(model)
    assert_same_weights(undone.get_weights(), model.get_weights())
    assert names(regularize(twice, l1=0.1)) == names(twice)


def test_a_frozen_base_is_spared_and_its_features_are_dropped():
    base = keras.Sequential(
        [keras.Input((4, 3)), kl.Conv1D(3, 2), kl.Conv1D(3, 2), kl.BatchNormalization()]
    )
    base.trainable = False
    model = keras.Sequential([keras.Input((4, 3)), base, kl.GlobalAveragePooling1D(), kl.Dense(2)])
    copy = regularize(model, l1=0.1, l2=0.3, dropout=0.2)
    assert names(copy) == ["Sequential", "GlobalAveragePooling1D", "Dropout", "Dense"]
    assert names(copy.layers[0]) == names(base)
    assert len(copy.trainable_weights) == 2
    kernel = model.layers[-1].get_weights()[0]
    assert numpy(sum(copy.losses)) == pytest.approx(
        0.1 * np.abs(kernel).sum() + 0.15 * (kernel**2).sum()
    )


def test_no_output_of_several_is_noisy():
    inputs = keras.Input((4,))
    early = kl.Dense(3, name="early")(kl.Dense(5, name="hidden")(inputs))
    model = keras.Model(inputs, [early, kl.Dense(2, name="late")(early)])
    model.compile("adam", {"early": "mse", "late": "mae"})
    copy = regularize(model, dropout=0.2, dropconnect=0.2)
    assert names(copy) == ["InputLayer", "DropConnectDense", "Dropout", "Dense", "Dense"]
    assert np.isfinite(copy.train_on_batch(normal(2, 4), [normal(2, 3), normal(2, 2)])).all()


@pytest.mark.parametrize(
    ("where", "expected"),
    [
        ("dense", ["dense"]),
        ("^de", ["dense", "dense_b"]),
        (kl.Conv1D, ["conv"]),
        (["conv", "dense_b"], ["conv", "dense_b"]),
        (lambda layer: getattr(layer, "units", 0) == 2, ["dense_b"]),
    ],
)
def test_where(where, expected):
    stack = [kl.Conv1D(3, 2, name="conv"), kl.Dense(3, name="dense"), kl.Dense(2, name="dense_b")]
    copy = regularize(keras.Sequential([keras.Input((4, 3)), *stack]), l2=0.1, where=where)
    assert [layer.name for layer in copy.layers if layer.kernel_regularizer] == expected


def test_compile_settings_and_unregistered_objects_carry_over():
    def swish2(x):
        return 2 * keras.ops.silu(x)

    def hits(y_true, y_pred):
        return y_pred[:, 0]

    (x, y), _ = noisy_classes()
    hidden = [kl.Dense(8, swish2), kl.Lambda(lambda x: keras.ops.tanh(x))]
    model = classifier(*hidden, optimizer=keras.optimizers.SGD(0.5, momentum=0.5), metrics=[hits])
    model.train_on_batch(x, y)
    copy = regularize(model, dropconnect=0.2, weight_decay=0.2)
    assert copy.evaluate(x, y, return_dict=True) == model.evaluate(x, y, return_dict=True)
    assert (copy.optimizer.iterations.numpy(), copy.optimizer.momentum) == (0, 0.5)
    before = copy.get_weights()
    copy.train_on_batch(x, y, sample_weight=np.zeros(len(x)))
    for old, new in zip(before, copy.get_weights()):
        np.testing.assert_allclose(new, old * (0.9 if old.ndim == 2 else 1), rtol=1e-5)


def test_a_custom_loss_is_kept_or_refused():
    class Constant(keras.Model):
        def compute_loss(self, *args, **kwargs):
            return 0 * super().compute_loss(*args, **kwargs) + 7

    class Built(Constant):
        def __init__(self, inputs):
            super().__init__(inputs, kl.Dense(1)(inputs))

    inputs = keras.Input((2,))
    model = Constant(inputs, kl.Dense(1)(inputs))
    model.compile("sgd", "mse")
    assert regularize(model, l2=0.1).test_on_batch(normal(3, 2), normal(3, 1)) == 7
    with pytest.raises(ValueError, match=r"recipe\(model, l2=0.1\)"):
        regularize(Built(inputs), l2=0.1)


def test_mistakes_are_errors():
    class Custom(keras.Model):
        def call(self, x):
            return x

    with pytest.raises(ValueError, match=r"`where`.*\['hidden', 'output'\]"):
        regularize(classifier(), l2=0.1, where="nope")
    with pytest.raises(ValueError, match="no place for dropout"):
        regularize(classifier(), dropout=0.1, where="output")
    with pytest.raises(ValueError, match="subclassed"):
        regularize(Custom(), l2=0.1)
    with pytest.raises(ValueError, match=r"keras\.Input"):
        strip(keras.Sequential([kl.Dense(1)]))
    for name, bad in {
        "l1": -1,
        "dropout": 1,
        "normalization": "group",
        "augmentation": "flip",
    }.items():
        with pytest.raises(ValueError, match=f"`{name}`"):
            regularize(classifier(), **{name: bad})


@pytest.mark.slow
def test_a_stripped_model_loads_without_kerasreg(tmp_path):
    from exports import IN_MODELS, INPUT_SHAPE, make

    inputs = keras.Input(INPUT_SHAPE)
    x = layers.DropConnectDense(3, kernel_regularizer=make("GroupLasso"))(inputs)
    x = layers.StochasticDepth(0.2)([inputs, x])
    tied = make("TiedDense")
    x = tied(tied(x), transpose=True)
    x = kl.TimeDistributed(layers.DropConnectDense(3, activity_regularizer=make("L1")))(x)
    branches = [
        make(name)(x) for name in IN_MODELS if name in layers.__all__ and name != "DropConnectDense"
    ]
    rnn = kl.Bidirectional(kl.GRU(2, recurrent_regularizer=make("L2")))
    branches.append(rnn(kl.Reshape((16, 3))(x)))
    model = keras.Model(inputs, kl.Concatenate()([kl.Flatten()(b) for b in branches]))
    for weight in model.trainable_weights:
        weight.assign(np.random.default_rng(0).normal(size=weight.shape))
    data = normal(3, *INPUT_SHAPE)
    stripped = strip(model)
    assert kerasreg.sparsity(stripped).zeros == kerasreg.sparsity(model).zeros > 0
    stripped.save(tmp_path / "stock.keras")
    np.savez(tmp_path / "io.npz", data, numpy(model(data)))
    script = """
import sys, keras, numpy as np
x, expected = np.load("io.npz").values()
np.testing.assert_allclose(keras.saving.load_model("stock.keras").predict(x), expected, atol=1e-5)
assert "kerasreg" not in sys.modules
"""
    python("-c", script, cwd=tmp_path)


def test_what_has_no_stock_form_is_an_error():
    class Holder(keras.Layer):
        def __init__(self, **kwargs):
            super().__init__(**kwargs)
            self.inner = layers.VanillaDropout(0.2)

        def call(self, x):
            return self.inner(x)

    gaussian = layers.DropConnectDense(3, activation="relu", inference="gaussian")
    with pytest.raises(ValueError, match=r"Gaussian inference.*model\.export"):
        strip(classifier(gaussian))
    with pytest.raises(ValueError, match="VanillaDropout in its own code"):
        strip(classifier(Holder()))
