"""What a copy made by saving and loading would lose."""

import functools
import pickle

import keras
import numpy as np
import pytest
from blocks import TwoHeads, dropouts, frozen_base, is_noisy, transformer
from keras import layers as kl
from support import BACKEND, assert_same_weights, classifier, noisy_classes, normal, numpy

import kerasreg
from kerasreg import recipe, regularize, strip
from kerasreg._core.keras_internals import graphs_keep_training_flags
from kerasreg.optimizers import Proximal

(X, Y), _ = noisy_classes()
NO_DATA = np.zeros(len(X))


def reloaded(model, tmp_path, **options):
    model.save(tmp_path / "model.keras")
    return keras.saving.load_model(tmp_path / "model.keras", **options)


def assert_same_outputs(models, x):
    for model in models[1:]:
        np.testing.assert_allclose(numpy(model(x)), numpy(models[0](x)), atol=1e-6)


@pytest.mark.thorough
def test_a_block_without_get_config():
    model, tokens = transformer(), np.ones((len(Y), 5), "int32")
    before = model.get_weights()
    copy = regularize(model, weight_decay=0.1, dropout=0.3, l2=0.1, dropconnect=0.1)
    assert_same_outputs([model, copy, strip(copy)], tokens)
    assert sorted(layer.rate for layer in dropouts(copy)) == [0, 0.3, 0.3]
    assert sorted(layer.rate for layer in dropouts(model)) == [0, 0.1, 0.1]
    copy.train_on_batch(tokens, Y)
    assert_same_weights(model.get_weights(), before)
    assert all((old != new).any() for old, new in zip(before, copy.get_weights()) if old.ndim > 2)
    assert not is_noisy(regularize(model, dropout=0), tokens)


def test_a_new_rate_inside_a_block_is_saved(tmp_path):
    class Block(keras.Layer):
        def __init__(self, rate, **kwargs):
            super().__init__(**kwargs)
            self.dense, self.dropout = kl.Dense(4), kl.Dropout(rate)

        def call(self, x):
            return self.dropout(self.dense(x))

    copy = regularize(classifier(Block(0.1)), dropout=0.4)
    loaded = reloaded(copy, tmp_path, custom_objects={"Block": Block}, compile=False)
    assert [layer.rate for layer in dropouts(loaded)] == [0.4]


@pytest.mark.parametrize("arguments", [{"dropout": 0.2}, {"l2": 0.1}, {"dropconnect": 0.2}])
def test_lora_goes_on_training(arguments):
    inputs = keras.Input((3, 4))
    dense, attention = kl.Dense(4), kl.MultiHeadAttention(1, 4)
    hidden = dense(inputs)
    model = keras.Model(inputs, kl.Dense(1)(kl.Flatten()(attention(hidden, hidden))))
    for layer in (dense, attention.query_dense):
        layer.enable_lora(2)
        layer.lora_kernel_b.assign(normal(*layer.lora_kernel_b.shape))
    model.compile(keras.optimizers.SGD(0.1), "mse")
    x, copy = normal(8, 3, 4), regularize(model, **arguments)
    assert_same_outputs([model, copy, strip(copy)], x)
    assert [w.path for w in copy.trainable_weights] == [w.path for w in model.trainable_weights]
    copy.train_on_batch(x, normal(8, 1))
    for old, new in zip(model.weights, copy.weights):
        if old.name != "bias":
            assert (numpy(old) != numpy(new)).any() == old.trainable, old.path


class TiedHead(keras.Layer):
    def __init__(self, embedding):
        super().__init__()
        self.embedding = embedding

    def call(self, x):
        return keras.ops.matmul(x, keras.ops.transpose(self.embedding.embeddings))


@pytest.mark.parametrize("head", ["layer", "closure"])
def test_ties_hold_through_training(head):
    embedding, shared = kl.Embedding(9, 4), kl.Dense(4)
    tokens = keras.Input((5,), dtype="int32")
    x = shared(kl.GlobalAveragePooling1D()(kl.TimeDistributed(shared)(embedding(tokens))))
    tied = kl.Lambda(lambda x: keras.ops.matmul(x, keras.ops.transpose(embedding.embeddings)), (9,))
    model = keras.Model(tokens, (TiedHead(embedding) if head == "layer" else tied)(x))
    model.compile(keras.optimizers.SGD(1.0), "mse")
    data = np.arange(10).reshape(2, 5) % 9, normal(2, 9)
    copies = [regularize(model, dropconnect=1e-9, l2=1e-9), strip(model)]
    copies[1].compile(keras.optimizers.SGD(1.0), "mse")
    for each in (*copies, model):
        assert each.count_params() == 56
        each.train_on_batch(*data)
    assert_same_outputs([model, *copies], data[0])


def test_a_copy_that_would_read_the_original_is_refused():
    embedding = kl.Embedding(9, 4)

    class Head(keras.Layer):
        def call(self, x):
            return keras.ops.matmul(x, keras.ops.transpose(embedding.embeddings))

    model = keras.Sequential([keras.Input((5,), dtype="int32"), embedding, Head()])
    with pytest.raises(ValueError, match=r"not predict.*kerasreg.recipe\(model, l2=0.1\)"):
        regularize(model, l2=0.1)
    with pytest.raises(ValueError, match="not predict"):
        strip(model)


def test_siamese_towers_share_what_is_added():
    left, right, tower = keras.Input((4,)), keras.Input((4,)), kl.Dense(5)
    model = keras.Model([left, right], kl.Dense(1)(kl.Subtract()([tower(left), tower(right)])))
    copy = regularize(model, normalization="batch")
    assert copy.count_params() == model.count_params() + 4 * 5


def test_a_frozen_base_called_with_training_false(tmp_path):
    model = frozen_base(kl.BatchNormalization(), kl.Dense(8))
    copy = regularize(regularize(model, dropout=0.1), dropout=0.3)
    loaded = reloaded(copy, tmp_path)
    assert [layer.rate for layer in dropouts(loaded)] == [0.3]
    assert_same_outputs([model, copy, loaded, strip(loaded)], X)
    assert is_noisy(loaded, X)
    assert not kerasreg.diagnosis.model_facts.describe(loaded).faults
    if not graphs_keep_training_flags():
        return
    base = loaded.get_layer("base")
    base.trainable = True
    assert len(loaded.trainable_weights) == 8
    statistics = base.layers[1].get_weights()[2:]
    loaded(X, training=True)
    assert_same_weights(base.layers[1].get_weights()[2:], statistics)


def test_a_subclassed_model_takes_what_a_copy_can_hold():
    model = TwoHeads()
    model(X)
    model.compile("adam", "mse")
    assert type(regularize(model, weight_decay=0.1)) is type(strip(model)) is TwoHeads
    with pytest.raises(ValueError, match=r"kerasreg.recipe\(model, dropout=0.2\)"):
        regularize(model, dropout=0.2)


def test_optional_inputs_a_dropout_used_twice_and_int8():
    given, extra = keras.Input((4,)), keras.Input((4,), optional=True)

    class AddIfGiven(keras.Layer):
        def call(self, x, extra=None):
            return x if extra is None else x + extra

    dropout, quantised = kl.Dropout(0.1), kl.Dense(4)
    x = dropout(kl.Dense(4)(dropout(quantised(AddIfGiven()(given, extra)))))
    model = keras.Model([given, extra], kl.Dense(2)(x))
    quantised.quantize("int8")
    arguments, batch = {"dropout": 0.3, "l2": 0.1, "dropconnect": 0.2}, [normal(3, 4), None]
    copy = regularize(model, **arguments)
    assert [layer.rate for layer in dropouts(copy)] == [0.3]
    assert_same_outputs([model, copy, strip(copy)], batch)
    assert kerasreg.predict_mc(copy, batch, 4, verbose=0).std.min() > 0
    with recipe(model, **arguments):
        assert is_noisy(model, batch)


def shrinkage(model):
    """The factor by which a step with no data multiplies each weight."""
    model.set_weights([np.ones(w.shape) for w in model.weights])
    model.train_on_batch(X, Y, NO_DATA)
    return [round(float(w.mean()), 4) for w in model.get_weights()]


@pytest.mark.parametrize("is_proximal", [False, True])
def test_weight_decay_exclusions_survive_copying_and_saving(is_proximal, tmp_path):
    optimizer = keras.optimizers.SGD(0.5, weight_decay=0.2)
    model = classifier(kl.Dense(4, kernel_regularizer=kerasreg.regularizers.L1(1e-12)))
    optimizer.exclude_from_weight_decay([model.layers[1].kernel], ["bias"])
    model.compile(Proximal(optimizer) if is_proximal else optimizer, model.loss)
    copy = regularize(model, dropconnect=0.1)
    for each in (reloaded(copy, tmp_path), pickle.loads(pickle.dumps(copy)), copy):
        assert isinstance(each.optimizer, keras.optimizers.SGD)
        assert shrinkage(each) == [0.9, 1, 1, 1]
    assert shrinkage(reloaded(reloaded(copy, tmp_path), tmp_path)) == [0.9, 1, 1, 1]
    with recipe(model, weight_decay=0.4):
        assert shrinkage(model) == [0.8, 1, 1, 1]


def test_added_weight_decay_spares_biases_after_loading(tmp_path):
    copy = regularize(classifier(optimizer=keras.optimizers.SGD(0.5)), weight_decay=0.2)
    assert shrinkage(reloaded(copy, tmp_path)) == [0.9, 1, 0.9, 1]


@pytest.mark.parametrize("routes", ["map", "function"])
def test_each_part_of_a_multi_optimizer_keeps_its_layers(routes):
    model = classifier()
    still, moving = keras.optimizers.SGD(0.0), keras.optimizers.SGD(0.5)
    hidden = set(map(id, model.layers[0].weights))
    routes = {
        "map": keras.optimizers.OptimizerMap(moving, {"sequential/hidden/.*": still}),
        "function": lambda variable: still if id(variable) in hidden else moving,
    }[routes]
    model.compile(keras.optimizers.MultiOptimizer(routes), model.loss)
    assert shrinkage(regularize(model, weight_decay=0.2, dropconnect=0.1)) == [1, 1, 0.9, 1]
    with recipe(model, weight_decay=0.2):
        assert shrinkage(model) == [1, 1, 0.9, 1]


def test_muon_decays_the_kernels_that_it_leaves_to_adam():
    optimizer = keras.optimizers.Muon(0.5, weight_decay=0.0, adam_weight_decay=0.0)
    model = classifier(kl.Reshape((4, 3)), kl.Conv1D(2, 2), kl.Flatten(), optimizer=optimizer)
    assert shrinkage(regularize(model, weight_decay=0.2)) == [0.9, 1, 0.9, 1]
    with recipe(model, weight_decay=0.2):
        assert shrinkage(model) == [0.9, 1, 0.9, 1]


def test_compile_settings_that_keras_cannot_serialise():
    class Halving(keras.optimizers.schedules.LearningRateSchedule):
        def __call__(self, step):
            return 0.5 / (1 + keras.ops.cast(step, "float32"))

    def share(y_true, y_pred, column):
        return y_pred[:, column]

    metric = functools.partial(share, column=0)
    metric.__name__ = "share"
    model = classifier()
    model.compile(Proximal(keras.optimizers.SGD(Halving())), "crossentropy", metrics=[metric])
    copy = regularize(model, dropout=0.2, l1=1e-12, weight_decay=0.2)
    assert copy.evaluate(X, Y, verbose=0) == pytest.approx(model.evaluate(X, Y, verbose=0))
    assert kerasreg.predict_mc(copy, X, 4, verbose=0).entropy.shape == (len(X),)
    assert [shrinkage(copy)[0] for _ in range(2)] == [0.9, 0.95]


def test_a_model_that_drops_out_in_inference_too():
    inputs = keras.Input((12,))
    model = keras.Model(inputs, kl.Dense(1)(kl.Dropout(0.1)(kl.Dense(9)(inputs), training=True)))
    assert [layer.rate for layer in dropouts(regularize(model, dropout=0.5))] == [0.5]


def test_a_subclass_that_only_builds_a_graph_becomes_a_plain_model(tmp_path):
    class Net(keras.Model):
        def __init__(self):
            inputs = keras.Input((12,))
            super().__init__(inputs, kl.Dense(3)(kl.Dense(4)(inputs)))

    model = Net()
    loaded = reloaded(regularize(model, l2=0.1, dropout=0.2), tmp_path)
    assert_same_outputs([model, loaded], X)
    assert is_noisy(loaded, X) and len(loaded.losses) == 2


@pytest.mark.slow
@pytest.mark.skipif(BACKEND != "tensorflow", reason="strings and SavedModel are TensorFlow's")
def test_a_copy_with_a_vocabulary_is_exported(tmp_path):
    import tensorflow as tf

    words = kl.TextVectorization(vocabulary=["a", "b"], output_sequence_length=2)
    body = [words, kl.Embedding(4, 3), kl.Flatten(), kl.Dense(1)]
    model = keras.Sequential([keras.Input((), dtype="string"), *body])
    texts = tf.constant(["a b", "b c"])
    copy = strip(regularize(model, dropout=0.2, dropconnect=0.2))
    assert_same_outputs([model, reloaded(copy, tmp_path)], texts)
    copy(texts)
    copy.export(tmp_path / "served", verbose=False)
    stored = tf.train.list_variables(tf.train.Checkpoint(copy).save(tmp_path / "checkpoint"))
    assert [4, 3] in [shape for _, shape in stored]
    served = tf.saved_model.load(tmp_path / "served")
    np.testing.assert_allclose(served.serve(texts), model(texts))


class Residual(keras.Layer):
    def __init__(self, dropout=0.1, path_dropout=0.1, **kwargs):
        super().__init__(**kwargs)
        self.dense, self.inner = kl.Dense(12), kl.Dropout(dropout)
        self.skip = kl.Dropout(path_dropout, noise_shape=(None, 1))

    def call(self, x, training=False):
        return x + self.skip(self.inner(self.dense(x)))


class Stored(Residual):
    """Has a config of its own, from attributes with other names."""

    def __init__(self, dropout, path_dropout, **kwargs):
        super().__init__(dropout, path_dropout, **kwargs)
        self.p, self.q = dropout, path_dropout

    def get_config(self):
        return {"name": self.name, "dropout": self.p, "path_dropout": self.q}


@pytest.mark.parametrize(
    "block", [Residual, lambda: Residual(dropout=0.1, path_dropout=0.1), lambda: Stored(0.1, 0.1)]
)
def test_a_reloaded_block_has_the_new_dropout_and_its_old_stochastic_depth(block, tmp_path):
    copy = regularize(classifier(block()), dropout=0.4)
    classes = {"Residual": Residual, "Stored": Stored}
    for each in (copy, reloaded(copy, tmp_path, custom_objects=classes, compile=False)):
        assert (each.layers[0].inner.rate, each.layers[0].skip.rate) == (0.4, 0.1)


def test_a_rate_that_would_not_reload_is_refused():
    class HardCoded(Residual):
        def __init__(self, **kwargs):
            super().__init__(0.1, 0.2, **kwargs)

    class OneForBoth(Residual):
        def __init__(self, rate, **kwargs):
            super().__init__(rate, rate, **kwargs)

    for block in (HardCoded(), OneForBoth(0.1)):
        with pytest.raises(ValueError, match=r"on loading.*recipe\(model, dropout=0.4\)"):
            regularize(classifier(block), dropout=0.4)


def test_a_hard_coded_penalty_stays_off_after_loading(tmp_path):
    class Penalized(keras.Layer):
        def __init__(self, **kwargs):
            super().__init__(**kwargs)
            self.dense = kl.Dense(4, kernel_regularizer="l2")

        def build(self, shape):
            self.dense.build(shape)

        def call(self, x):
            return self.dense(x)

    copy = regularize(classifier(Penalized()), l2=0)
    loaded = reloaded(copy, tmp_path, custom_objects={"Penalized": Penalized}, compile=False)
    assert sum(map(numpy, loaded.losses)) == 0


def test_a_refusal_suggests_only_a_recipe_that_runs():
    model = TwoHeads()
    for arguments in ({"learning_rate": 0.1}, {"normalization": "batch", "seed": 1}):
        with pytest.raises(ValueError, match="not built") as refusal:
            regularize(model, **arguments)
        assert "recipe" not in str(refusal.value)
    with pytest.raises(ValueError, match=r"without `normalization`.*recipe\(model, l2=0.1\)"):
        regularize(model, l2=0.1, normalization="batch")


@pytest.mark.parametrize("is_nested", [False, True])
def test_a_copy_that_would_leave_an_inference_model_untrained_is_refused(is_nested):
    raw = keras.Input((12,))
    features = kl.Normalization(mean=1, variance=4)(raw)
    if is_nested:
        training = classifier()
        inference = keras.Model(raw, training(features), name="served")
    else:
        outputs = kl.Dense(3)(kl.Dense(8)(features))
        training, inference = (
            keras.Model(features, outputs),
            keras.Model(raw, outputs, name="served"),
        )
    with pytest.raises(ValueError, match=r"'served'.*untrained.*recipe\(model, l2=0.1\)"):
        regularize(training, l2=0.1, ensemble=2)
    assert_same_outputs([inference, regularize(inference, l2=0.1)], X)
    del inference
    copy = regularize(training, l2=0.1)
    assert keras.Model(raw, copy(features))(X).shape == (len(X), 3)
