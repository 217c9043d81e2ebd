"""Which scorer runs. A fallback gives the right score too, so only this shows a fast path fail."""

import keras
import numpy as np
import pytest
import setups
from keras import layers as kl
from setups import TRAIN, VAL, compiled, mlp

from kerasreg._core.probe import Probe
from kerasreg.callbacks import EarlyStopping, early_stopping
from kerasreg.callbacks.fallbacks import Cause

SLOW = pytest.mark.slow
JOINED, BATCHES = "joined batches", "Keras's batches"


def fit(model, *callbacks, epochs=2, **options):
    options = {"validation_data": VAL, "shuffle": False, "verbose": 0, **options}
    return model.fit(*TRAIN, epochs=epochs, callbacks=list(callbacks), **options).history


def step_downs(stop):
    return [(step.scorer, step.cause) for step in stop._fallbacks.step_downs]


def augmented_frozen_base():
    stack = [kl.Reshape((2, 2, 3)), kl.RandomFlip(), kl.Conv2D(4, 1, trainable=False), kl.Flatten()]
    return compiled(keras.Sequential([keras.Input((12,)), *stack, kl.Dense(3, "softmax")]))


@pytest.mark.parametrize(
    ("build", "scorer"),
    [
        (lambda: compiled(mlp(), metrics=["accuracy"]), JOINED),
        (lambda: compiled(mlp(kl.Dense(1), kernel_regularizer="l2"), "mse"), JOINED),
        (augmented_frozen_base, "frozen features"),
        (lambda: setups.summed_loss().model, BATCHES),
    ],
)
def test_an_ordinary_model_gets_the_fastest_scorer(build, scorer):
    stop = EarlyStopping()
    fit(build(), stop)
    assert (stop._fallbacks.scorer, step_downs(stop), stop._fallbacks.skipped) == (scorer, [], {})


def test_a_loss_over_the_whole_batch_steps_down_once():
    stop = EarlyStopping()
    setups.loss_over_the_whole_batch().fit(stop, epochs=1)
    assert (stop._fallbacks.scorer, step_downs(stop)) == (BATCHES, [(JOINED, Cause.DISAGREED)])


@pytest.mark.parametrize("failing_call", [1, *(pytest.param(n, marks=SLOW) for n in (2, 5, 6))])
def test_joined_batches_that_exhaust_memory_cost_only_speed(failing_call, monkeypatch):
    """The calls are the first score, the check of folding, an average, and the restored model."""
    predict, large = Probe.predict_on_batch, []

    def short_of_memory(probe, feed):
        if len(feed["x"]) > 32 and "inverses" in feed:
            large.append(None)
            if len(large) >= failing_call:
                raise MemoryError("out of memory")
        return predict(probe, feed)

    monkeypatch.setattr(Probe, "predict_on_batch", short_of_memory)
    model, stop = compiled(mlp()), EarlyStopping()
    fit(model, stop)
    assert (step_downs(stop), stop._fallbacks.skipped) == ([(JOINED, Cause.FAILED)], {})
    assert stop.temperature != 1
    assert model.evaluate(*VAL, verbose=0) == pytest.approx(stop.best, rel=1e-5)


def test_class_weights_in_a_loss_that_divides_by_each_batchs_weight():
    loss = keras.losses.SparseCategoricalCrossentropy(reduction="mean_with_sample_weight")
    model, stop, by_class = compiled(mlp(), loss), EarlyStopping(), np.array([9.0, 1.0, 0.5])
    fit(model, stop, class_weight=dict(enumerate(by_class)))
    weighted = model.evaluate(*VAL, sample_weight=by_class[VAL[1]], verbose=0)
    assert weighted == pytest.approx(stop.best, rel=1e-5)


def test_the_summary_gets_what_keras_would_restore_and_the_data(monkeypatch):
    seen, summarize_fit = {}, early_stopping.summarize_fit

    def spy(supervisor, outcome, monitor):
        seen.update(
            keras=supervisor.logs_of_keras_choice(),
            ours=supervisor.logs_of(outcome),
            sample=supervisor.evaluation.sources.validation.as_arrays(20),
            training=supervisor.training_data,
        )
        return summarize_fit(supervisor, outcome, monitor)

    monkeypatch.setattr(early_stopping, "summarize_fit", spy)
    model, stop = compiled(mlp(), metrics=["accuracy"]), EarlyStopping(min_delta=0.02, patience=2)
    stock = keras.callbacks.EarlyStopping(min_delta=0.02, patience=2)
    options = {"validation_data": None, "validation_split": 0.25, "class_weight": {0: 2.0}}
    history = fit(model, stock, stop, epochs=8, **options)
    epoch, logs = seen["keras"]
    assert (epoch, logs["val_accuracy"]) == (stock.best_epoch, history["val_accuracy"][epoch])
    evaluated = model.evaluate(TRAIN[0][90:], TRAIN[1][90:], verbose=0)
    assert [seen["ours"][key] for key in ("val_loss", "val_accuracy")] == pytest.approx(evaluated)
    x, y, weights = seen["sample"]
    rows = [np.flatnonzero((TRAIN[0] == row).all(axis=1))[0] for row in x]
    assert len(set(rows) & set(range(90, 120))) == 20
    np.testing.assert_array_equal([y, weights], [TRAIN[1][rows], 1 + (y == 0)])
    assert (seen["training"].size, seen["training"].uses_validation_split) == (90, True)


def test_a_failure_in_the_summary_loses_nothing(monkeypatch):
    def fail(supervisor, *_):
        supervisor.model.set_weights([0 * w for w in supervisor.model.get_weights()])
        raise TypeError("no advice")

    monkeypatch.setattr(early_stopping, "summarize_fit", fail)
    model, stop = compiled(mlp()), EarlyStopping()
    with pytest.warns(UserWarning, match="no advice"):
        fit(model, stop)
    assert model.evaluate(*VAL, verbose=0) == pytest.approx(stop.best, rel=1e-5)
