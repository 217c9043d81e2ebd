import pickle

import keras
import numpy as np
import pytest
from keras import layers, ops
from setups import SETUPS
from support import BACKEND, classifier, noisy_classes, normal, numpy

import kerasreg
from kerasreg.layers.member_dense import MemberDense
from kerasreg.layers.member_rows import MemberRows

TRAIN, VAL = noisy_classes()
MEMBERS = 3
WITHOUT_MEMBERS = {
    *("vae_without_call", "own_compute_loss", "unbuilt_subclassed_model", "keras_hub_task"),
    *("segmentation", "pooled_convolutional_head"),
}


def ensemble(model, **options):
    """With every weight moved, so that no scale of 1 or bias of 0 can hide a mistake."""
    result = kerasreg.regularize(model, ensemble=MEMBERS, seed=0, **options)
    for seed, weight in enumerate(result.trainable_weights):
        weight.assign(weight.numpy() + 0.2 * normal(*weight.shape, seed=seed))
    return result


def members_by_hand(model, x):
    """Each member's probabilities, for the network of `support.classifier`."""
    kernel, r, s, bias = model.get_layer("hidden").get_weights()
    heads, head_bias = model.get_layer("output_members").get_weights()
    r, s, bias, head_bias = (w.reshape(MEMBERS, -1) for w in (r, s, bias, head_bias))
    results = []
    for k, head in enumerate(np.split(heads, MEMBERS, axis=1)):
        hidden = np.maximum((x * r[k]) @ kernel * s[k] + bias[k], 0)
        powers = np.exp(hidden.astype("float64") @ head + head_bias[k])
        results.append(powers / powers.sum(axis=1, keepdims=True))
    return np.array(results)


def member_layers(model):
    return [layer.name for layer in model.layers if isinstance(layer, MemberDense)]


def training_loss(model, x, y, weight=None):
    x, y, weight = keras.tree.map_structure(
        lambda t: None if t is None else ops.convert_to_tensor(t), (x, y, weight)
    )
    return float(numpy(model.compute_loss(x, y, model(x, training=True), weight)))


def test_it_predicts_the_members_mean_and_trains_on_their_mean_loss():
    model = ensemble(classifier(metrics=["accuracy"]))
    x, y = TRAIN
    members = members_by_hand(model, x)
    np.testing.assert_allclose(model.predict_on_batch(x), members.mean(axis=0), atol=1e-5)

    chances = members[:, np.arange(len(y)), y]
    scores = model.test_on_batch(x, y, return_dict=True)
    assert scores["loss"] == pytest.approx(-np.log(chances.mean(axis=0)).mean(), rel=1e-4)
    accuracy = np.mean(members.mean(axis=0).argmax(axis=1) == y)
    assert scores["accuracy"] == pytest.approx(accuracy)

    weights = {0: 1.0, 1: 3.0, 2: 0.5}
    logs = model.fit(x, y, batch_size=len(x), class_weight=weights, verbose=0).history
    expected = -(np.log(chances) * [weights[label] for label in y]).mean()
    assert logs["loss"][0] == pytest.approx(expected, rel=1e-4)
    assert logs["accuracy"][0] == pytest.approx(accuracy)


def test_the_members_start_apart_from_the_originals_kernels():
    original = classifier(layers.Dense(8, "relu", name="a"), layers.Dense(8, "relu", name="b"))
    before = original.predict_on_batch(TRAIN[0])
    model = kerasreg.regularize(original, ensemble=MEMBERS, seed=1)
    first, second = model.get_layer("a"), model.get_layer("b")
    np.testing.assert_array_equal(first.kernel.numpy(), original.get_layer("a").kernel.numpy())
    signs = first.input_scale.numpy().reshape(MEMBERS, 12)
    assert set(signs.flat) == {-1, 1} and len(np.unique(signs, axis=0)) == MEMBERS
    assert set(second.input_scale.numpy()) == set(second.output_scale.numpy()) == {1}
    again = kerasreg.regularize(original, ensemble=MEMBERS, seed=1)
    np.testing.assert_array_equal(again.get_layer("a").input_scale.numpy(), signs.reshape(-1))
    np.testing.assert_array_equal(original.predict_on_batch(TRAIN[0]), before)
    assert original.layers[-1].name == "output"


def batch_spread(y, predicted):
    return ops.std(predicted[:, 0])


@pytest.mark.parametrize(
    "loss",
    [
        keras.losses.CategoricalCrossentropy(reduction="sum"),
        keras.losses.CategoricalCrossentropy(label_smoothing=0.1),
        "dice",
        batch_spread,
    ],
)
def test_any_loss_is_taken_member_by_member(loss):
    model = ensemble(classifier())
    model.compile("sgd", loss)
    x, y = TRAIN[0], np.eye(3, dtype="float32")[TRAIN[1]]
    members = members_by_hand(model, x).astype("float32")
    expected = np.mean([numpy(keras.losses.get(loss)(y, member)).mean() for member in members])
    assert model.train_on_batch(x, y) == pytest.approx(expected, rel=1e-4)


def test_a_penalty_weighs_on_each_member_as_on_one_network():
    original = kerasreg.regularize(classifier(), l2=0.1)
    model = kerasreg.regularize(classifier(), l2=0.1, ensemble=MEMBERS)
    model.get_layer("hidden").kernel.assign(original.get_layer("hidden").kernel)
    model.get_layer("output_members").kernel.assign(np.tile(original.get_weights()[2], MEMBERS))
    expected = numpy(sum(original.losses))
    assert numpy(sum(model.losses)) == pytest.approx(expected, rel=1e-5)
    doubled = kerasreg.regularize(model, l2=0.2)
    assert numpy(sum(doubled.losses)) == pytest.approx(2 * expected, rel=1e-5)


@pytest.mark.parametrize("activation", ["softmax", "sigmoid", None])
def test_a_temperature_folds_in_exactly_and_survives_strip(activation):
    parts = [keras.Input((12,)), layers.Dense(8, "relu"), layers.Dense(3)]
    model = ensemble(keras.Sequential([*parts, layers.Activation(activation)]))
    mean = model.predict_on_batch(VAL[0]).astype("float64")
    model.layers[-1].fold_temperature(2.0)
    if activation == "softmax":
        expected = np.sqrt(mean) / np.sqrt(mean).sum(axis=1, keepdims=True)
    elif activation == "sigmoid":
        expected = np.sqrt(mean) / (np.sqrt(mean) + np.sqrt(1 - mean))
    else:
        expected = mean / 2
    np.testing.assert_allclose(model.predict_on_batch(VAL[0]), expected, atol=1e-5)
    np.testing.assert_allclose(kerasreg.strip(model).predict_on_batch(VAL[0]), expected, atol=1e-5)


class Block(keras.Layer):
    def __init__(self, **kwargs):
        super().__init__(**kwargs)
        self.dense = layers.Dense(8, "relu")

    def build(self, shape):
        self.dense.build(shape)

    def call(self, x):
        return x + self.dense(x)


def wide_and_deep():
    """Embeddings, normalisation, a residual, a nested model and two outputs."""
    inputs = {
        "numbers": keras.Input((4,), name="numbers"),
        "city": keras.Input((1,), dtype="int32", name="city"),
    }
    city = layers.Flatten()(layers.Embedding(5, 3)(inputs["city"]))
    features = layers.Concatenate()(
        [layers.Normalization(mean=1, variance=4)(inputs["numbers"]), city]
    )
    x = layers.BatchNormalization()(layers.Dense(8, "relu", name="first")(features))
    x = x + keras.Sequential([layers.Dense(8, "relu", name="nested"), layers.Dropout(0.1)])(x)
    x = layers.Concatenate()([Block()(x), features])
    outputs = {
        "churn": layers.Dense(1, "sigmoid", name="churn")(x),
        "spend": layers.Dense(1, name="spend")(x),
    }
    model = keras.Model(inputs, outputs)
    model.compile(
        "adam",
        {"churn": "binary_crossentropy", "spend": "mse"},
        loss_weights={"churn": 1.0, "spend": 0.5},
        metrics={"churn": [keras.metrics.AUC(name="auc")]},
    )
    x = {"numbers": normal(24, 4), "city": np.arange(24)[:, None] % 5}
    y = {"churn": (normal(24, 1) > 0).astype("float32"), "spend": normal(24, 1, seed=1)}
    return model, x, y


def test_a_table_model_keeps_its_inputs_outputs_and_logs(tmp_path):
    original, x, y = wide_and_deep()
    model = ensemble(original, dropout=0.1)
    assert set(member_layers(model)) == {"first", "nested", "churn_members", "spend_members"}
    logs = model.fit(x, y, batch_size=24, verbose=0).history
    assert set(logs) == {"loss", "churn_loss", "spend_loss", "churn_auc"}
    assert logs["loss"][0] == pytest.approx(logs["churn_loss"][0] + 0.5 * logs["spend_loss"][0])

    expected = model.predict_on_batch(x)
    model.save(tmp_path / "model.keras")
    with keras.saving.custom_object_scope({"Block": Block}):
        loaded = keras.saving.load_model(tmp_path / "model.keras")
    stock = kerasreg.strip(model)
    assert "kerasreg" not in stock.to_json()
    assert type(loaded) is type(model)
    assert loaded.optimizer.iterations.numpy() == 1
    for other in (loaded, stock):
        for name, value in other(x).items():
            np.testing.assert_allclose(numpy(value), expected[name], atol=1e-5)


@pytest.mark.parametrize("is_nested", [False, True])
def test_a_convolutional_base_runs_once(is_nested):
    image = keras.Input((6, 6, 1))
    x = layers.Conv2D(4, 3, name="conv")(image)
    gate = layers.Dense(4, "sigmoid", name="gate")(layers.GlobalAveragePooling2D()(x))
    x = layers.Conv2D(4, 3)(x * layers.Reshape((1, 1, 4))(gate))
    x = layers.GlobalAveragePooling2D()(layers.Dense(4, name="pointwise")(x))
    base = keras.Model(image, x, name="base")
    if is_nested:
        base.trainable = False
        image = keras.Input((6, 6, 1))
        x = base(image, training=False)
    x = layers.Dense(1, name="output")(layers.Dense(8, "relu", name="hidden")(x))
    original = keras.Model(image, x)
    original.compile("sgd", "mse")
    model = ensemble(original)
    assert member_layers(model) == ["hidden", "output_members"]
    (rows,) = (layer for layer in model.layers if isinstance(layer, MemberRows))
    assert rows.input.shape == (None, 4)
    assert ("base" in [layer.name for layer in model.layers]) == is_nested

    x, y = normal(8, 6, 6, 1), normal(8, 1)
    members = numpy(keras.Model(model.input, model.get_layer("output_members").output)(x))
    expected = np.mean((members.reshape(8, MEMBERS) - y) ** 2)
    assert training_loss(model, x, y) == pytest.approx(expected, rel=1e-4)


@pytest.mark.parametrize("reduction", ["sum_over_batch_size", "sum"])
def test_padding_stays_masked(reduction):
    original = keras.Sequential(
        [
            keras.Input((None,), dtype="int32"),
            layers.Embedding(9, 4, mask_zero=True),
            layers.Dense(5, "relu"),
            layers.Dense(3, "softmax"),
        ]
    )
    original.compile("sgd", keras.losses.SparseCategoricalCrossentropy(reduction=reduction))
    model = ensemble(original)
    assert len(member_layers(model)) == 2
    tokens, tags = np.array([[3, 4, 0], [5, 0, 0]]), np.array([[1, 2, 0], [1, 0, 0]])
    other_padding = np.where(tokens == 0, 2, tags)
    assert training_loss(model, tokens, tags) == training_loss(model, tokens, other_padding)
    assert training_loss(model, tokens, tags) != training_loss(model, tokens, 2 - tags)
    assert model.test_on_batch(tokens, tags) == model.test_on_batch(tokens, other_padding)
    np.testing.assert_allclose(
        numpy(kerasreg.strip(model)(tokens)), numpy(model(tokens)), atol=1e-5
    )


def test_time_distributed_layers_become_members():
    parts = [layers.TimeDistributed(layers.Dense(units)) for units in (5, 3)]
    model = ensemble(keras.Sequential([keras.Input((4, 2)), *parts]))
    assert len(member_layers(model)) == 2
    x = normal(6, 4, 2)
    np.testing.assert_allclose(numpy(model(x[:, ::-1].copy())), numpy(model(x))[:, ::-1], atol=1e-5)


def test_predict_mc_gives_the_members_spread():
    model = ensemble(classifier(), dropout=0.3)
    members = members_by_hand(model, VAL[0])
    result = kerasreg.predict_mc(model, VAL[0], verbose=0)

    def entropy(p):
        return -(p * np.log(p)).sum(axis=-1)

    np.testing.assert_allclose(result.mean, members.mean(axis=0), atol=1e-5)
    np.testing.assert_allclose(result.std, members.std(axis=0), atol=1e-5)
    information = entropy(members.mean(axis=0)) - entropy(members).mean(axis=0)
    np.testing.assert_allclose(result.mutual_information, information, atol=1e-4)


def test_other_techniques_can_follow():
    model = ensemble(classifier(), dropconnect=0.2)
    expected = model.predict_on_batch(VAL[0])
    assert np.abs(numpy(model(VAL[0], training=True)) - expected).max() > 1e-3
    for other in (
        kerasreg.regularize(model, dropout=0.2, l2=0.1),
        pickle.loads(pickle.dumps(model)),
    ):
        assert type(other) is type(model)
        np.testing.assert_allclose(numpy(other(VAL[0])), expected, atol=1e-5)


def test_a_recipe_mixes_the_members_losses():
    model = ensemble(classifier())
    # Equal inputs mix to themselves, and in the mean over the batch so do the labels' losses.
    x, y = np.tile(TRAIN[0][:1], (3, 1)), np.arange(3)
    expected = -np.log(members_by_hand(model, x[:1])).mean()
    with kerasreg.recipe(model, mixup=1.0, verbose=0):
        assert model.train_on_batch(x, y) == pytest.approx(expected, rel=1e-4)


def test_each_layer_keeps_its_optimizer():
    routes = keras.optimizers.OptimizerMap(keras.optimizers.SGD(0.1))
    routes[".*output/.*"] = keras.optimizers.SGD(0.0)
    model = ensemble(classifier(optimizer=keras.optimizers.MultiOptimizer(routes)))
    before = [weight.numpy() for weight in model.trainable_weights]
    model.optimizer.apply([ops.ones_like(value) for value in before], model.trainable_weights)
    moved = [not np.array_equal(w.numpy(), old) for w, old in zip(model.trainable_weights, before)]
    assert moved == [True] * 4 + [False] * 2


def test_weight_decay_reaches_only_the_kernels():
    original = classifier(optimizer=keras.optimizers.SGD(0.1))
    model = ensemble(original, weight_decay=1.0)
    before = [weight.numpy() for weight in model.trainable_weights]
    model.optimizer.apply([ops.zeros_like(value) for value in before], model.trainable_weights)
    for weight, old in zip(model.trainable_weights, before):
        factor = 0.9 if weight.name == "kernel" else 1
        np.testing.assert_allclose(weight.numpy(), factor * old, rtol=1e-5)


def test_the_callback_averages_and_calibrates_it():
    model = kerasreg.regularize(classifier(), ensemble=MEMBERS, l2=1e-3, learning_rate=0.1, seed=0)
    options = {"average_weights": True, "calibrate": True, "start_from_epoch": 5, "report": False}
    stop = kerasreg.callbacks.EarlyStopping(**options)
    model.fit(*TRAIN, validation_data=VAL, batch_size=60, epochs=8, callbacks=[stop], verbose=0)
    mean = members_by_hand(model, VAL[0]).mean(axis=0)

    def loss_at(temperature):
        powers = mean ** (1 / temperature)
        return -np.log(powers[np.arange(len(mean)), VAL[1]] / powers.sum(axis=1)).mean()

    assert stop.temperature > 1.1
    assert stop.best == pytest.approx(loss_at(stop.temperature), rel=1e-3)
    assert stop.best == pytest.approx(min(map(loss_at, np.linspace(1, 5, 200))), rel=1e-3)


@pytest.mark.slow
@pytest.mark.parametrize("build", SETUPS.values())
def test_real_setups(build):
    setup = build()
    if build.__name__ in WITHOUT_MEMBERS:
        with pytest.raises(ValueError, match=r"ensemble"):
            ensemble(setup.model)
        return
    model = setup.model = kerasreg.regularize(setup.model, ensemble=MEMBERS, seed=0)
    head = [layer for layer in model.layers if isinstance(layer, MemberDense)][-1]
    before = head.kernel.numpy()
    logs = setup.fit(epochs=1).history
    assert np.isfinite(logs[setup.monitor][0]) and np.isfinite(logs["loss"][0])
    for old, new in zip(*(np.split(k, MEMBERS, axis=1) for k in (before, head.kernel.numpy()))):
        assert not np.array_equal(old, new)


def test_mistakes_are_errors():
    for bad in (1, 0, 2.5, True):
        with pytest.raises(ValueError, match="`ensemble`: expected an integer >= 2"):
            kerasreg.regularize(classifier(), ensemble=bad)
    with pytest.raises(ValueError, match="an ensemble already"):
        kerasreg.regularize(ensemble(classifier()), ensemble=2)
    with pytest.raises(ValueError, match="no trainable `Dense`"):
        kerasreg.regularize(keras.Sequential([keras.Input((5, 2)), layers.GRU(2)]), ensemble=2)


@pytest.mark.slow
@pytest.mark.parametrize("policy", ["mixed_float16", "mixed_bfloat16"])
def test_it_learns_in_mixed_precision(policy):
    keras.config.set_dtype_policy(policy)
    try:
        model = kerasreg.regularize(classifier(), ensemble=MEMBERS)
    finally:
        keras.config.set_dtype_policy("float32")
    losses = model.fit(*TRAIN, epochs=8, verbose=0).history["loss"]
    assert losses[-1] < 0.7 * losses[0]


@pytest.mark.slow
@pytest.mark.skipif(BACKEND == "torch", reason="SavedModel export needs TensorFlow or JAX")
def test_it_exports(tmp_path):
    import tensorflow as tf

    model = ensemble(classifier())
    model.fit(*TRAIN, verbose=0)
    model.export(tmp_path / "served", verbose=False)
    served = tf.saved_model.load(tmp_path / "served")
    for rows in (1, 7):
        expected = members_by_hand(model, VAL[0][:rows]).mean(axis=0)
        np.testing.assert_allclose(served.serve(VAL[0][:rows]), expected, atol=1e-5)


@pytest.mark.parametrize("is_compiled_first", [True, pytest.param(False, marks=pytest.mark.slow)])
@pytest.mark.parametrize("activation", ["softmax", "sigmoid"])
def test_logits_are_averaged_as_probabilities(activation, is_compiled_first, tmp_path):
    kind = {"softmax": "CategoricalCrossentropy", "sigmoid": "BinaryCrossentropy"}[activation]
    x, y = VAL[0], np.eye(3, dtype="float32")[VAL[1]]
    models = []
    for from_logits in (False, True):
        keras.utils.set_random_seed(0)
        head = layers.Dense(3, None if from_logits else activation)
        model = keras.Sequential([keras.Input((12,)), layers.Dense(8, "relu"), head])
        loss = getattr(keras.losses, kind)(from_logits=from_logits)
        if is_compiled_first:
            model.compile("sgd", loss)
        models.append(ensemble(model))
        if not is_compiled_first:
            models[-1].compile("sgd", loss)
    twin, model = models
    for each in models:
        each.layers[-1].fold_temperature(2.0)
    model.save(tmp_path / "model.keras")
    loaded = keras.saving.load_model(tmp_path / "model.keras", compile=False)
    kerasreg.strip(model).save(tmp_path / "stock.keras")
    for other in (model, loaded, keras.saving.load_model(tmp_path / "stock.keras")):
        probabilities = numpy(keras.activations.get(activation)(other(x)))
        np.testing.assert_allclose(probabilities, numpy(twin(x)), atol=1e-5)
    assert training_loss(model, x, y) == pytest.approx(training_loss(twin, x, y), rel=1e-4)
    if is_compiled_first:
        spreads = (kerasreg.predict_mc(m, x, verbose=0).mutual_information for m in models)
        np.testing.assert_allclose(*spreads, atol=1e-4)


class Holder(keras.Model):
    def __init__(self, inner):
        super().__init__()
        self.inner = inner

    def call(self, x):
        return self.inner(x)


@pytest.mark.parametrize(
    "around",
    [
        lambda inner: keras.Sequential([keras.Input((12,)), layers.Rescaling(2.0), inner]),
        lambda inner: keras.Model(inner.input, inner.output),
        Holder,
    ],
)
def test_inside_another_model_it_predicts_but_is_not_trained_on_its_mean(around):
    outer = around(ensemble(classifier()))
    outer.compile("sgd", "sparse_categorical_crossentropy")
    assert np.isfinite(outer.test_on_batch(*VAL))
    with pytest.raises(ValueError, match="loss of its mean"):
        outer.train_on_batch(*TRAIN)


def test_a_frozen_ensemble_can_be_a_base():
    base = ensemble(classifier())
    base.trainable = False
    assert np.isfinite(classifier(base).train_on_batch(*TRAIN))


@pytest.mark.parametrize("precision", ["mixed_float16", "mixed_bfloat16", "tf32"])
def test_strip_allows_for_rounding_and_for_nothing_more(precision, monkeypatch):
    policy = None if precision == "tf32" else precision
    hidden = [layers.Dense(64, "relu", dtype=policy) for _ in range(3)]
    model = ensemble(classifier(*hidden))
    if precision == "tf32":
        # Such a GPU rounds the factors of each product to the 10 bits of float16.
        def rounded(layer, inputs, call=MemberDense.call):
            return call(layer, ops.cast(ops.cast(inputs, "float16"), "float32"))

        monkeypatch.setattr(MemberDense, "call", rounded)
    error = np.abs(numpy(kerasreg.strip(model)(VAL[0])) - numpy(model(VAL[0])))
    assert error.mean() < 0.01
    weights_of = MemberDense.weights_of
    monkeypatch.setattr(MemberDense, "weights_of", lambda layer, _: weights_of(layer, 0))
    with pytest.raises(ValueError, match="not predict"):
        kerasreg.strip(model)
