"""Each private or undocumented part of Keras that `recipe` and copying rely on."""

import keras
import numpy as np
import pytest
from keras import layers as kl
from support import BACKEND, classifier, normal, numpy

from kerasreg._core import keras_internals as internals
from kerasreg._core.anatomy import is_keras_subclass, seed_states
from kerasreg._core.copying import duplicate


def modes_seen(scope):
    """What a layer inherits inside `scope`, and after an explicit `training=False` in it."""
    seen = []

    class Spy(keras.Layer):
        def call(self, x):
            with scope():
                seen.append(internals.inherited_training())
                kl.Identity()(x, training=False)
            seen.append(internals.inherited_training())
            return x

    Spy()(normal(1, 1), training=True)
    return seen[-2:]


def test_seed_states():
    inner = keras.layers.Dropout(0.5)
    model = keras.Sequential([keras.Input((2,)), keras.Sequential([inner, keras.layers.Dense(1)])])
    (state,) = seed_states(model)
    assert state is inner.seed_generator.state


def test_own_call_context():
    assert modes_seen(internals.own_call_context) == [None, True]


def test_graphs_keep_training_flags():
    inputs = keras.Input((99,))
    model = keras.Model(inputs, kl.Dropout(0.5)(inputs, training=False))
    is_kept = numpy(model(np.ones((1, 99)), training=True)).all()
    assert internals.graphs_keep_training_flags() == is_kept


def test_producer_and_is_optional():
    x, layer = keras.Input((2,), optional=True), kl.Dense(1)
    assert internals.producer(layer(x)) == (layer, [x])
    assert internals.producer(keras.KerasTensor((1,))) == (None, [])
    assert internals.is_optional(x) and not internals.is_optional(keras.Input((2,)))


def test_forgotten_calls():
    layer = kl.ReLU()
    with internals.forgotten_calls([layer]):
        layer(keras.Input((2,)))
    assert layer(keras.Input((3,))) is layer.output


def test_rerouted_symbolic_calls():
    layer, result = kl.ReLU(), keras.KerasTensor((7,))
    with internals.rerouted_symbolic_calls([layer], lambda *_: result):
        assert layer(keras.Input((2,))) is result
    assert layer(keras.Input((2,))).shape == (None, 2)


def test_seed_generators():
    layer, generator = kl.ReLU(), keras.random.SeedGenerator(0)
    internals.seed_generators(layer).append(generator)
    assert list(map(id, layer.non_trainable_variables)) == [id(generator.state)]


def test_is_keras_subclass():
    own, dense = (type("Own", (base,), {}) for base in (keras.Layer, kl.Dense))
    assert is_keras_subclass(dense(1)) and not is_keras_subclass(own())


@pytest.mark.skipif(BACKEND != "jax", reason="only JAX's trainer empties variables")
def test_values_at_hand():
    model, x = classifier(), normal(2, 12)
    expected, values = numpy(model(x)), [(v, v.value) for v in model.variables]
    model._purge_model_variables(trainable_variables=True)
    step, inner = keras.StatelessScope(values), keras.StatelessScope()
    with step, internals.values_at_hand(model.variables), inner:
        outputs = model(x)
    np.testing.assert_array_equal(numpy(outputs), expected)


def test_rate_attributes():
    for layer in (kl.MultiHeadAttention(1, 1, dropout=0.25), kl.LSTMCell(1, dropout=0.25)):
        vars(layer).update(dict.fromkeys(internals.rate_attributes(layer), 0.5))
        assert layer.get_config()["dropout"] == 0.5


def test_kernel_regularizer_attributes():
    for layer in (kl.MultiHeadAttention(1, 1), kl.Dense(1), kl.SeparableConv1D(1, 1)):
        names = internals.KERNEL_REGULARIZER_ATTRIBUTES & vars(layer).keys()
        vars(layer).update(dict.fromkeys(names, keras.regularizers.L1(0.5)))
        assert "0.5" in str(layer.get_config())


def test_decay_only_variable_key_and_variable_index():
    variables = [keras.Variable([1.0]), keras.Variable([1.0])]
    optimizer = keras.optimizers.SGD(1.0, weight_decay=0.5)
    vars(optimizer).update(internals.decay_only(optimizer, variables[1:]))
    optimizer.apply([keras.ops.zeros((1,))] * 2, variables)
    assert [numpy(v).item() for v in variables] == [1, 0.5]
    assert internals.variable_index(optimizer, variables[1]) == 1


def test_decay_exclusions_and_set_decay_exclusions():
    variables = [keras.Variable([1.0], name=name) for name in ("listed", "named", "other")]
    source, target = (keras.optimizers.SGD(1.0, weight_decay=0.5) for _ in range(2))
    source.exclude_from_weight_decay(variables[:1], ["named"])
    internals.set_decay_exclusions(target, *internals.decay_exclusions(source))
    target.apply([keras.ops.zeros((1,))] * 3, variables)
    assert [numpy(v).item() for v in variables] == [1, 1, 0.5]


def test_optimizer_config():
    schedule = keras.optimizers.schedules.CosineDecay(0.1, 10)
    assert internals.optimizer_config(keras.optimizers.SGD(schedule))["learning_rate"] is schedule


def test_optimizer_map():
    routes = keras.optimizers.OptimizerMap(keras.optimizers.SGD())
    assert internals.optimizer_map(keras.optimizers.MultiOptimizer(routes)) is routes


def test_with_mask_of():
    masked = kl.Masking()(np.array([[[1.0], [0.0]]]))
    marked = internals.with_mask_of(masked, keras.ops.add(masked, 1.0))
    assert numpy(kl.GlobalAveragePooling1D()(marked)).item() == 2


def test_constructor_arguments():
    class Block(keras.Layer):
        def __init__(self, rate):
            super().__init__()

    layer = Block(0.1)
    internals.constructor_arguments(layer)["rate"] = 0.5
    assert layer.get_config()["rate"] == 0.5


def test_take_weights_and_retrack():
    layer, source, x = kl.Dense(2), kl.Dense(2), normal(1, 3)
    layer(x), source(x)
    internals.take_weights(layer, source)
    assert list(map(id, layer.weights)) == list(map(id, source.weights))
    np.testing.assert_array_equal(numpy(layer(x)), numpy(source(x)))


def test_fill_layer_bookkeeping_copy_variable_and_take_graph():
    inputs = keras.Input((12,))
    model = keras.Model(inputs, classifier()(inputs))
    model.compile("sgd", "mse")
    model.fit(normal(4, 12), normal(4, 3), verbose=0)
    copy, fresh = duplicate(model), keras.Model(inputs, model.output)
    np.testing.assert_array_equal(numpy(copy(normal(4, 12))), numpy(model(normal(4, 12))))
    assert [w.path for w in copy.weights] == [w.path for w in model.weights]
    # Nothing that `compile` or `fit` left is there, and nothing of a new model is missing.
    left = {name for name, value in vars(copy).items() if value is not None} - vars(fresh).keys()
    assert left <= {"stop_training", "_jax_state_synced", "_initial_step", "stop_evaluating"}
    assert {
        name for name in vars(fresh).keys() - vars(copy).keys() if "_self_" not in name
    } == set()


def test_compile_arguments():
    model = classifier(metrics=[metric := keras.metrics.Mean()])
    assert internals.compile_arguments(model)["metrics"][0] is metric
