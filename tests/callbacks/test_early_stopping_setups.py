"""EarlyStopping beside Keras's own, over the table of real set-ups."""

import keras
import numpy as np
import pytest
from setups import SETUPS

from kerasreg.callbacks import EarlyStopping


def evaluate(case):
    """The monitored value from `evaluate`: a loss with class weights, and without penalties."""
    model, arguments = case.model, dict(zip(("x", "y", "sample_weight"), case.val))
    if "class_weight" in case.options:
        by_class = case.options["class_weight"]
        arguments["sample_weight"] = np.array([by_class.get(c, 1) for c in case.val[1].ravel()])
    batch_size = case.options.get("batch_size")
    logs = model.evaluate(**arguments, batch_size=batch_size, verbose=0, return_dict=True)
    value = logs[case.monitor.removeprefix("val_")]
    if case.monitor == "val_loss":
        value -= sum(w.regularizer(w) for w in model.trainable_weights if w.regularizer)
    return keras.ops.convert_to_numpy(value).item()


def check_beside_keras(case, stop):
    mode = "min" if case.monitor.endswith("loss") else "max"
    stock = keras.callbacks.EarlyStopping(case.monitor, 0, 10, mode=mode, restore_best_weights=True)
    # Last, it would restore its weights over ours. First, it sees the same run as ours does.
    case.fit(stock, stop)
    assert set(stop._fallbacks.skipped) == set(case.skips)
    assert stop._fallbacks.scorer == case.scorer
    assert evaluate(case) == pytest.approx(stop.best, rel=case.noise)
    case.model.set_weights(stock.best_weights)
    theirs = evaluate(case)
    assert (stop.best - theirs) * (1 if mode == "min" else -1) <= case.noise * theirs


@pytest.mark.slow
@pytest.mark.parametrize("build", SETUPS.values())
def test_it_agrees_with_evaluate_and_is_no_worse_than_keras(build):
    case = build()
    check_beside_keras(case, EarlyStopping(case.monitor, report=False))


GIVEN = ["string_and_numeric_inputs", "class_weights", "masks_on_batches_sorted_by_length"]
GIVEN += ["steps_per_execution", "vae_without_call", "unbuilt_subclassed_model", "keras_hub_task"]


@pytest.mark.slow
@pytest.mark.parametrize("build", [SETUPS[name] for name in GIVEN])
def test_the_same_with_data_of_its_own(build):
    case = build()
    stop = EarlyStopping(
        case.monitor, validation_data=case.val, train_data=case.train, report=False
    )
    check_beside_keras(case, stop)
    assert case.noise > 1e-3 or not any("disagrees" in note for note in stop.diagnosis.notes)
