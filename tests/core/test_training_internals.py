"""The private parts of Keras's training loop that `keras_internals.py` relies on."""

import keras
import pytest
from setups import TRAIN, VAL, compiled, dataset, mlp
from support import BACKEND, assert_same_weights

from kerasreg._core import keras_internals

only_jax = pytest.mark.skipif(BACKEND != "jax", reason="only JAX empties variables in a step")


def test_running_fit_arguments():
    model, seen = compiled(mlp()), {}
    spy = keras.callbacks.LambdaCallback(
        on_train_begin=lambda _: seen.update(keras_internals.running_fit_arguments(model))
    )
    options = {"class_weight": {0: 2.0}, "batch_size": 9, "validation_batch_size": 7}
    options |= {"validation_steps": 1, "steps_per_epoch": 2}
    model.fit(*TRAIN, validation_split=0.25, verbose=0, callbacks=[spy], **options)
    assert options.items() <= {name: seen[name] for name in options}.items()
    assert_same_weights([seen["x"], seen["y"]], [part[:90] for part in TRAIN])
    assert_same_weights(seen["validation_data"][:2], [part[90:] for part in TRAIN])
    assert seen["sample_weight"] is None
    assert spy in seen["callbacks"].callbacks
    assert keras_internals.running_fit_arguments(model) is None


def test_loss_function():
    for loss in (keras.losses.Huber(2.0), keras.losses.huber):
        assert keras_internals.loss_function(loss) is keras.losses.huber


def test_losses_being_computed():
    model, seen = compiled(mlp()), []

    class Spy(keras.regularizers.Regularizer):
        def __call__(self, x):
            seen.append(keras_internals.losses_being_computed())
            return keras.ops.zeros(())

    model.weights[0].regularizer = Spy()
    outputs = model(VAL[0])
    model.compute_loss(VAL[0], VAL[1], outputs)
    ((loss, y, y_pred),) = seen[-1]
    assert loss is keras.losses.sparse_categorical_crossentropy
    assert y is VAL[1] and y_pred is outputs
    assert keras_internals.losses_being_computed() == []


def test_has_loss_weights():
    assert keras_internals.has_loss_weights(compiled(mlp(), loss_weights=[2.0]))
    assert not keras_internals.has_loss_weights(compiled(mlp()))


def test_chosen_cross_entropy():
    model = compiled(mlp(), "crossentropy")
    assert keras_internals.chosen_cross_entropy(model) is None
    model.test_on_batch(*VAL)
    chosen = keras_internals.chosen_cross_entropy(model)
    assert chosen is keras.losses.sparse_categorical_crossentropy


def test_dataset_stages():
    stages = keras_internals.dataset_stages(dataset(VAL, 40).repeat())
    assert [int(stage.cardinality()) for stage in stages] == [-1, 3, 120]


@only_jax
def test_is_lost_and_forget_step():
    model = compiled(mlp())
    model.test_on_batch(*VAL)
    before = model.get_weights()
    assert not any(map(keras_internals.is_lost, model.weights))
    with pytest.raises(ValueError, match="incompatible"):
        model.evaluate(VAL[0][:, :5], VAL[1], verbose=0)
    assert all(map(keras_internals.is_lost, model.weights))
    assert not model._jax_state_synced
    keras_internals.forget_step(model)
    assert model._jax_state_synced
    model.set_weights(before)
    model.weights[0].value.delete()
    assert keras_internals.is_lost(model.weights[0])


@only_jax
def test_kept_on_failure():
    model = compiled(mlp())
    before = model.test_on_batch(*VAL)
    with pytest.raises(ValueError, match="incompatible"), keras_internals.kept_on_failure(model):
        model.evaluate(VAL[0][:, :5], VAL[1], verbose=0)
    assert model.test_on_batch(*VAL) == before
