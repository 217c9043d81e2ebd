import functools
import json
import zipfile

import keras
import numpy as np
import pytest
from blocks import TwoHeads, dropouts, frozen_base, is_noisy, transformer
from keras import layers as kl
from support import BACKEND, classifier, noisy_classes, numpy

import kerasreg
from kerasreg import recipe
from kerasreg._core.keras_internals import graphs_keep_training_flags
from kerasreg.optimizers import Proximal
from kerasreg.techniques.hooks import Hooks

(X, Y), _ = noisy_classes()
TOKENS = np.random.default_rng(0).integers(0, 9, (len(Y), 5))
EVERYTHING = {"l1": 1e-3, "l2": 0.1, "weight_decay": 0.1, "dropout": 0.3, "dropconnect": 0.2}


def pass_through(*middle):
    """Two identity kernels, so that the output shows what was done between them."""
    identity = functools.partial(kl.Dense, 400, use_bias=False, kernel_initializer="identity")
    return keras.Sequential([keras.Input((400,)), identity(), *middle, identity()])


def saved_config(model, path):
    model.save(path)
    return json.loads(zipfile.ZipFile(path).read("config.json"))


@pytest.mark.parametrize("middle", [[], [0.0], [0.1]])
def test_dropout_has_the_rate_asked_for_and_is_not_stacked(middle):
    model, x = pass_through(*map(kl.Dropout, middle)), np.ones((50, 400), "float32")
    with recipe(model, dropout=0.4, seed=0):
        outputs = numpy(model(x, training=True))
        assert (numpy(model(x)) == 1).all()
    assert (outputs == 0).mean() == pytest.approx(0.4, abs=0.015)
    assert outputs.max() == pytest.approx(1 / 0.6)
    with recipe(model, dropout=0.4, seed=0):
        np.testing.assert_array_equal(numpy(model(x, training=True)), outputs)
    with recipe(model, dropout=0):
        assert (numpy(model(x, training=True)) == 1).all()


@pytest.mark.parametrize(
    "layer", [kl.Dense, lambda units, **k: kl.EinsumDense("ab,bc->ac", units, **k)]
)
def test_dropconnect_has_the_variance_of_its_formula(layer):
    model = keras.Sequential(
        [keras.Input((100,)), layer(500, kernel_initializer="ones", name="it")]
    )
    with recipe(model, dropconnect=0.3, where="it", seed=0):
        outputs = numpy(model(np.ones((4, 100), "float32"), training=True))
    assert outputs.mean() == pytest.approx(100, rel=0.01)
    assert outputs.var() == pytest.approx(100 * 0.3 / 0.7, rel=0.2)


@pytest.mark.thorough
def test_only_training_changes_and_no_trace_is_left(tmp_path):
    model = classifier(kl.Dense(8, "relu", kernel_regularizer="l1"), kl.Dropout(0.1), kl.Dense(8))
    model.fit(X, Y, verbose=0)
    config = saved_config(model, tmp_path / "before.keras")
    attributes = [set(vars(part)) for part in (*model.layers, model.optimizer)]
    variables = list(map(id, model.variables))
    block = recipe(model, **EVERYTHING, mixup=0.4, augmentation=kl.GaussianNoise(0.1))
    with pytest.raises(KeyboardInterrupt), block:
        model.fit(X, Y, verbose=0)
        inside = model.evaluate(X, Y, verbose=0), model.predict(X, verbose=0)
        assert (
            saved_config(model, tmp_path / "inside.keras")["compile_config"]
            == config["compile_config"]
        )
        raise KeyboardInterrupt
    loaded = keras.saving.load_model(tmp_path / "inside.keras")
    assert loaded.layers[1].rate == 0.1
    for plain in (model, loaded):
        assert plain.evaluate(X, Y, verbose=0) == pytest.approx(inside[0], rel=1e-6)
        np.testing.assert_array_equal(plain.predict(X, verbose=0), inside[1])
    assert [set(vars(part)) for part in (*model.layers, model.optimizer)] == attributes
    assert list(map(id, model.variables)) == variables
    assert not {"call", "compute_loss", "train_step", "compile"} & set(vars(model))
    assert type(model.layers[0].kernel.regularizer) is keras.regularizers.L1


def test_a_step_is_that_of_the_penalty_and_decay_by_hand():
    model = classifier(optimizer=keras.optimizers.SGD(0.5))
    model.train_on_batch(X, Y)
    before, zero = model.get_weights(), np.zeros(len(X))
    with recipe(model, l2=0.2, weight_decay=0.4):
        model.reset_metrics()
        loss = model.train_on_batch(X, Y, zero)
    assert loss == pytest.approx(0.1 * sum((w**2).sum() for w in before[::2]), rel=1e-4)
    model.train_on_batch(X, Y, zero)
    for old, new in zip(before, model.get_weights()):
        np.testing.assert_allclose(new, old * (0.7 if old.ndim == 2 else 1), rtol=1e-5)


def test_it_reaches_inside_a_block_and_says_what_it_did(capsys):
    with recipe(model := transformer(), dropout=0.3):
        names = ", ".join(layer.name for layer in model.layers[2].dropouts)
        assert capsys.readouterr().out.splitlines()[1:] == [f"  dropout 0.3 set in: {names}"]
    with recipe(model, dropout=0):
        assert not is_noisy(model, TOKENS)
    with recipe(model := transformer(rate=0), dropout=0.3):
        expansion = model.layers[2].feed_forward.layers[0].name
        assert capsys.readouterr().out.splitlines()[-2:] == [
            "  dropout 0.3 added before: head",
            f"  dropout 0.3 added after: {expansion}",
        ]
        assert is_noisy(model, TOKENS)


@pytest.mark.parametrize("is_native", [False, True])
def test_a_subclassed_model_that_is_not_built_yet(is_native, capsys):
    model = TwoHeads(is_native)
    model.compile(keras.optimizers.SGD(0.0), ["sparse_categorical_crossentropy", "mse"])
    with recipe(model, dropout=0.5):
        losses = model.fit(X, [Y, Y], epochs=3, batch_size=len(X), verbose=0).history["loss"]
    assert capsys.readouterr().out.splitlines()[1:] == ["  dropout 0.5 added after: hidden"]
    assert np.abs(np.diff(losses)).min() > 1e-4


def test_a_frozen_base_and_unfreezing_inside_the_block(capsys):
    model = frozen_base(kl.BatchNormalization())
    base = model.get_layer("base")
    with recipe(model, dropout=0.3, l2=0.1):
        assert is_noisy(model, X)
        assert "l2 0.1 on: head" in capsys.readouterr().out
        base.trainable = True
        model.compile(keras.optimizers.SGD(1.0), "sparse_categorical_crossentropy")
        before = base.get_weights()
        model.train_on_batch(X, Y, np.zeros(len(X)))
    np.testing.assert_allclose(base.get_weights()[0], 0.9 * before[0], rtol=1e-5)
    if graphs_keep_training_flags():
        np.testing.assert_array_equal(base.get_weights()[-1], before[-1])


def test_padding_stays_masked():
    stack = [kl.Embedding(9, 4, mask_zero=True), kl.Dense(4), kl.GRU(4), kl.Dense(2)]
    model = keras.Sequential([keras.Input((None,), dtype="int32"), *stack])
    with recipe(model, dropout=1e-9, dropconnect=1e-9):
        short, padded = (model(np.array([x]), training=True) for x in ([1, 2], [1, 2, 0, 0]))
    np.testing.assert_allclose(numpy(short), numpy(padded), atol=1e-6)


def test_proximal_finds_zeros_and_its_state_is_saved(tmp_path):
    model = classifier(optimizer=Proximal(keras.optimizers.Adam(0.01)))
    with recipe(model, l1=0.03):
        model.fit(X, Y, epochs=15, batch_size=8, verbose=0)
        model.save(tmp_path / "model.keras")
    assert (model.get_weights()[0] == 0).mean() > 0.5
    assert keras.saving.load_model(tmp_path / "model.keras").optimizer.iterations.numpy() == 225


def test_predict_mc_samples_the_recipe_but_not_its_inputs():
    model, x = (
        pass_through(),
        np.arange(1, 3, dtype="float32")[:, None] * np.ones((2, 400), "float32"),
    )
    with recipe(model, dropout=0.2, mixup=1.0, augmentation=kl.GaussianNoise(1.0)):
        result = kerasreg.predict_mc(model, x, 100, seed=0, verbose=0)
    np.testing.assert_allclose(result.mean.mean(axis=1), [1, 2], rtol=0.02)
    np.testing.assert_allclose((result.std**2).mean(axis=1), [0.25, 1], rtol=0.05)
    with pytest.raises(ValueError, match="no dropout"):
        kerasreg.predict_mc(model, x)


@pytest.mark.slow
@pytest.mark.parametrize("policy", ["float32", "mixed_float16", "mixed_bfloat16"])
def test_compiled_and_in_mixed_precision(policy, request):
    keras.config.set_dtype_policy(policy)
    request.addfinalizer(lambda: keras.config.set_dtype_policy("float32"))
    model = keras.Sequential(
        [keras.Input((4, 3, 1)), kl.Conv2D(4, 2), kl.Flatten(), kl.Dense(16), kl.Dense(3)]
    )
    loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
    compiles = BACKEND != "torch" or policy == "float32"
    model.compile(
        keras.optimizers.Adam(0.02),
        loss,
        jit_compile=compiles,
        steps_per_execution=1 if BACKEND == "torch" else 2,
    )
    x = X.reshape(-1, 4, 3, 1)
    with recipe(model, **{**EVERYTHING, "l2": 1e-3}, mixup=0.2, cutmix=0.2, seed=0):
        model.fit(x, Y, epochs=12, batch_size=30, verbose=0)
    assert (model.predict(x, verbose=0).argmax(axis=1) == Y).mean() > 0.55


@pytest.mark.slow
def test_gradient_checkpointing_gives_the_same_step():
    def step(mode):
        keras.utils.set_random_seed(0)
        with keras.RematScope(mode=mode):
            model = classifier(optimizer=keras.optimizers.SGD(1.0))
        # On TensorFlow, Keras checkpoints only in eager mode.
        model.run_eagerly = BACKEND == "tensorflow"
        with recipe(model, dropout=0.5, seed=1):
            model.train_on_batch(X, Y)
        return model.get_weights()[0]

    np.testing.assert_allclose(step("full"), step(None), atol=1e-5)


class OwnStep(keras.Sequential):
    """Takes no gradient, and logs the loss that `compute` gives."""

    def train_step(self, *arguments):
        if BACKEND != "jax":
            return {"loss": self.compute(*arguments[0][:2])}
        state, data = arguments
        with keras.StatelessScope(
            list(zip(self.trainable_variables + self.non_trainable_variables, state[0] + state[1]))
        ):
            return {"loss": self.compute(*data[:2])}, state


def own_step(compute):
    model = OwnStep([keras.Input((12,)), kl.Dense(4), kl.Dense(1)])
    model.compile("sgd", "mse")
    vars(model)["compute"] = functools.partial(compute, model)
    return model


def test_a_custom_train_step_must_use_the_model_and_its_loss():
    model = own_step(lambda m, x, y: m.compute_loss(y=y, y_pred=m(x, training=True)))
    plain = model.train_on_batch(X, Y)
    with recipe(model, mixup=9.0):
        assert abs(model.train_on_batch(X, Y) - plain) > 0.01
    model = own_step(lambda m, x, y: keras.ops.mean(m(x, training=True)))
    with pytest.raises(ValueError, match="without `compute_loss`"), recipe(model, mixup=0.2):
        model.train_on_batch(X, Y)
    model = own_step(lambda m, x, y: keras.ops.mean(m.layers[0](x) ** 2))
    plain = model.train_on_batch(X, Y)
    with recipe(model, dropout=0.5):
        assert model.train_on_batch(X, Y) == pytest.approx(2 * plain, rel=0.2)
    with pytest.raises(ValueError, match="never ran"), recipe(model, mixup=0.2):
        model.train_on_batch(X, Y)


def test_mistakes_are_errors_and_leave_the_model_as_it_was():
    linear = keras.Sequential([keras.Input((3,)), kl.Dense(1)])
    for arguments, message in [
        ({"l2": 0.1, "dropout": 0.2}, "no place for dropout"),
        ({"dropconnect": 0.2}, "no place for dropconnect"),
        ({"cutmix": 1.0}, "takes no images"),
        ({"weight_decay": 0.1}, "compile the model first"),
        ({"l2": 0.1, "where": "nope"}, "`where`"),
        ({"mixup": -1}, "`mixup`"),
        ({"dropout": 1}, "`dropout`"),
        ({}, "needs a technique"),
    ]:
        with pytest.raises(ValueError, match=message), recipe(linear, **arguments):
            pass
        assert not linear.losses
        assert "call" not in vars(linear)
    with recipe(linear, l2=0.1):
        with pytest.raises(ValueError, match="already"), recipe(linear, l1=0.1):
            pass
        with pytest.raises(ValueError, match="inside its `recipe` block"):
            kerasreg.strip(linear)


@pytest.mark.slow
def test_efficientnet_keeps_its_stochastic_depth(capsys):
    model = keras.applications.EfficientNetB0(weights=None, input_shape=(32, 32, 3), classes=2)
    with recipe(model, dropout=0.3):
        assert capsys.readouterr().out.splitlines()[1:] == ["  dropout 0.3 set in: top_dropout"]
    rates = {layer.name: layer.rate for layer in dropouts(model)}
    copy = kerasreg.regularize(model, dropout=0.3)
    assert {layer.name: layer.rate for layer in dropouts(copy)} == {**rates, "top_dropout": 0.3}


def test_no_dropout_goes_on_a_shortcut_or_in_a_gate(capsys):
    inputs = keras.Input((4, 4, 2))
    x = kl.Conv2D(4, 1, activation="relu")(inputs)
    squeezed = kl.Dense(2, "relu")(kl.GlobalAveragePooling2D(keepdims=True)(x))
    x = x + kl.Conv2D(4, 1)(x * kl.Dense(4, "sigmoid")(squeezed))
    x = kl.Dense(4, "relu", name="neck")(kl.GlobalAveragePooling2D()(x))
    with recipe(keras.Model(inputs, kl.Dense(2)(x)), dropout=0.2):
        assert capsys.readouterr().out.splitlines()[1:] == [
            "  dropout 0.2 added before: neck",
            "  dropout 0.2 added after: neck",
        ]


def test_a_recipe_outside_a_with_block_says_so():
    with pytest.warns(UserWarning, match="only in a `with` block"):
        recipe(classifier(), dropout=0.2)


def test_a_loop_of_ones_own_is_checked_when_the_block_ends():
    model = classifier()
    gradients = [keras.ops.zeros(w.shape) for w in model.trainable_weights]
    with pytest.raises(ValueError, match="never ran"), recipe(model, dropout=0.2):
        model(X)
        model.optimizer.apply(gradients, model.trainable_weights)
    with recipe(model, dropout=0.2):
        model(X, training=True)
        model.optimizer.apply(gradients, model.trainable_weights)


def test_an_open_recipe_tells_its_arguments():
    with recipe(model := classifier(), dropout=0.2, l2=0, where="hidden", verbose=0):
        assert Hooks.of(model).arguments == {"dropout": 0.2, "l2": 0, "where": "hidden"}
    assert Hooks.of(model) is None


@pytest.mark.parametrize("steps", [3, None])
@pytest.mark.parametrize("noise", [{"dropconnect": 0.3}, {"dropout": 0.3}], ids=str)
def test_a_layer_that_is_also_inside_time_distributed(noise, steps):
    shared = kl.Dense(300, use_bias=False, kernel_initializer="ones")
    sequence, row = keras.Input((steps, 100)), keras.Input((100,))
    head = kl.Dense(1)(shared(row))
    model = keras.Model([sequence, row], [kl.TimeDistributed(shared)(sequence), head])
    model.compile(keras.optimizers.SGD(0.0), "mse")
    x = [np.ones((2, 3, 100), "float32"), np.ones((2, 100), "float32")]
    with recipe(model, **noise, seed=0):
        # Inside `TimeDistributed` it makes an output, which gets no noise.
        assert (numpy(model(x, training=True)[0]) == 100).all()
    with recipe(model, dropconnect=0.3, where=[shared, kl.TimeDistributed], seed=0):
        assert numpy(model(x, training=True)[0]).var() == pytest.approx(100 * 0.3 / 0.7, rel=0.25)
        assert np.isfinite(model.train_on_batch(x, [np.ones((2, 3, 300)), np.ones((2, 1))])).all()


def test_recipes_on_models_that_share_a_layer_close_in_any_order():
    shared = kl.Dense(16, name="shared")
    first, second = classifier(shared), classifier(shared)
    attributes = set(vars(shared))
    blocks = [
        recipe(first, dropout=0.5, l2=0.1, verbose=0),
        recipe(second, dropconnect=0.5, feature_penalty=0.3, verbose=0),
    ]
    for block in blocks:
        block.__enter__()
    blocks[0].__exit__(None, None, None)
    assert not is_noisy(first, X) and is_noisy(second, X)
    lasso = np.linalg.norm(shared.kernel.numpy(), axis=1).sum()
    assert numpy(sum(second.losses)) == pytest.approx(0.3 * lasso, rel=1e-5)
    blocks[1].__exit__(None, None, None)
    assert set(vars(shared)) == attributes
    assert shared.kernel.regularizer is None
