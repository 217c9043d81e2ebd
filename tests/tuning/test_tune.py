import dataclasses
import gc
import sys
import unittest.mock
import warnings
import weakref

import keras
import numpy as np
import pandas as pd
import pytest
from keras import layers
from scipy import sparse, special
from setups import SETUPS, Subclassed, binary, compiled, dataset
from sklearn import metrics
from support import (
    BACKEND,
    ROOT,
    assert_same_weights,
    classifier,
    noisy_classes,
    normal,
    numpy,
    python,
)

import kerasreg
from kerasreg.callbacks import early_stopping
from kerasreg.tuning.training import Trainer

TRAIN, VAL = noisy_classes()
FIT = {"batch_size": 60, "shuffle": False}


def tune(build=classifier, train=TRAIN, **options):
    defaults = {"validation_data": VAL, "epochs": 3, **FIT}
    return kerasreg.tune(build, *train, **{**defaults, **options})


def log_loss(model, data=VAL):
    return metrics.log_loss(data[1], numpy(model(data[0])))


def assert_call_reproduces(result, build, train=TRAIN, val=VAL):
    stop = kerasreg.callbacks.EarlyStopping(report=False)
    keras.utils.set_random_seed(result.seed)
    scope = {"keras": keras, "kerasreg": kerasreg, "model": build()}
    fit = {**dict(zip("xy", train)), "validation_data": val, "callbacks": [stop], **FIT}
    code = result.call if "fit" in result.call else f"model = {result.call}\nmodel.fit(...)"
    exec(code.replace("...", "**fit, epochs=3, verbose=0"), scope := {**scope, "fit": fit})
    assert stop.best == pytest.approx(result.score, rel=1e-4)
    for ours, theirs in zip(scope["model"].weights, result.model.weights, strict=True):
        np.testing.assert_allclose(ours.numpy(), theirs.numpy(), atol=1e-4)


@pytest.mark.thorough
def test_the_best_trials_are_kept_averaged_and_reproduced(capsys, tmp_path):
    trained = []
    watch = keras.callbacks.LambdaCallback()
    watch.set_model = lambda model: trained.append(weakref.ref(model))
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        result = tune(lambda: classifier(metrics=["acc"]), trials=3, keep=2, callbacks=[watch])
    assert not [w for w in caught if "Experimental" in w.category.__name__]
    assert "Trial 3/3" in capsys.readouterr().out
    assert all(trial["hit_cap"] for trial in result.trials) and "cap on `epochs`" in str(result)
    assert result.trials[0]["params"] == {}
    assert result.params["ensemble"] > 1 and result.call in str(result)

    # Whatever a trial's penalty, its score is the plain loss.
    scores = sorted(trial["score"] for trial in result.trials)
    assert result.score == scores[0]
    assert list(map(log_loss, result.models)) == pytest.approx(scores[:2], rel=1e-4)
    gc.collect()
    assert {id(ref()) for ref in trained if ref()} == set(map(id, result.models))

    expected = np.mean([numpy(model(VAL[0])) for model in result.models], axis=0)
    result.ensemble.save(tmp_path / "ensemble.keras")
    with warnings.catch_warnings(action="error", category=UserWarning):
        loaded = keras.saving.load_model(tmp_path / "ensemble.keras")
    stock = kerasreg.strip(loaded)
    assert "kerasreg" not in stock.to_json()
    for model in (result.ensemble, loaded, stock):
        np.testing.assert_allclose(numpy(model(VAL[0])), expected, atol=1e-5)
    accuracy = loaded.test_on_batch(*VAL, return_dict=True)["acc"]
    assert accuracy == pytest.approx(np.mean(expected.argmax(axis=1) == VAL[1]))
    assert_call_reproduces(result, classifier)


@pytest.mark.thorough
def test_a_metric_is_maximised_on_the_last_rows():
    def build():
        stack = [layers.Dense(8, "relu"), layers.Dense(1, "sigmoid")]  # With no `Input`.
        auc = keras.metrics.AUC(2000, name="auc")
        return compiled(keras.Sequential(stack), "binary_crossentropy", metrics=[auc])

    x, y = binary(TRAIN)
    options = {"validation_data": None, "validation_split": 0.25, "monitor": "val_auc"}
    result = tune(build, (x, y), trials=2, **options)
    assert result.trials[1]["params"]["ensemble"] == 16
    assert result.score == max(trial["score"] for trial in result.trials) == result.study.best_value
    expected = metrics.roc_auc_score(y[90:], numpy(result.model(x[90:])))
    assert result.score == pytest.approx(expected, abs=5e-3)


@pytest.mark.slow
def test_each_fold_is_scored_by_a_model_that_did_not_see_it():
    x = np.eye(12, dtype="float32")
    y = np.repeat([0, 1, 2], 4)

    def build():
        head = layers.Dense(3, "softmax", use_bias=False, kernel_initializer="zeros")
        return compiled(keras.Sequential([keras.Input((12,)), head]))

    result = tune(build, (x, y), validation_data=None, folds=4, trials=1)
    # Each example has a row of the kernel to itself, which moves only if it is trained on.
    unseen = np.array([~model.get_weights()[0].any(axis=1) for model in result.models])
    assert unseen.sum(axis=0).tolist() == [1] * 12
    assert all(sorted(y[rows]) == [0, 1, 2] for rows in unseen)
    assert result.score == pytest.approx(np.log(3))
    assert (numpy(result.ensemble(x)).argmax(axis=1) == y).all()


@pytest.mark.slow
def test_a_subclassed_model_is_tuned_in_place():
    def build():
        return compiled(Subclassed(), optimizer=keras.optimizers.Adam(0.003))

    result = tune(build, trials=4)
    assert {trial["state"] for trial in result.trials} == {"complete"}
    assert isinstance(result.model, Subclassed)
    assert result.trials[3]["params"] == {
        "dropout": 0.1,
        "feature_penalty": 1e-3,
        "learning_rate": 0.009,
    }
    assert "with kerasreg.recipe(model, " in result.call
    assert_call_reproduces(result, build)
    expected = np.mean([numpy(model(VAL[0])) for model in result.models], axis=0)
    np.testing.assert_allclose(result.ensemble.predict_on_batch(VAL[0]), expected, atol=1e-5)


@pytest.mark.slow
def test_trial_two_is_what_the_report_advises_and_nothing_else_is_measured(monkeypatch):
    options = {"validation_data": VAL, "epochs": 12, **FIT}
    stop = kerasreg.callbacks.EarlyStopping(report=False)
    classifier().fit(*TRAIN, callbacks=[stop], verbose=0, **options)
    measure = unittest.mock.Mock(wraps=early_stopping.summarize_fit)
    monkeypatch.setattr(early_stopping, "summarize_fit", measure)
    result = tune(trials=3, **options)
    assert result.trials[1]["params"] == stop.diagnosis._remedy.arguments
    assert measure.call_count == 1


@pytest.mark.slow
def test_images_get_the_moves_that_keep_their_labels(monkeypatch):
    def build():
        stack = [layers.Conv2D(8, 3, padding="same"), layers.Flatten(), layers.Dense(2, "softmax")]
        return compiled(keras.Sequential([keras.Input((8, 8, 3)), *stack]))

    def bright_above_or_below(rows, seed):
        y = np.arange(rows) % 2
        signal = np.outer(2 * y - 1, np.repeat([0.15, -0.15], 4))[:, :, None, None]
        return (signal + normal(rows, 8, 8, 3, seed=seed)).astype("float32"), y

    def with_handicap(trainer, plan, train=Trainer.train, **options):
        """So that an augmented trial wins, though it has only three epochs."""
        trained = train(trainer, plan, **options)
        return trained if plan.params else dataclasses.replace(trained, score=9.0)

    monkeypatch.setattr(Trainer, "train", with_handicap)
    train, val = bright_above_or_below(120, 0), bright_above_or_below(400, 1)
    result = tune(build, train, validation_data=val, trials=3)
    moves = [move for trial in result.trials[1:] for move in trial["params"]["augmentation"]]
    assert 'keras.layers.RandomFlip("horizontal")' in moves
    assert not any("vertical" in move or "Rotation" in move for move in moves)
    assert result.trials[2]["params"]["mixup"] == 0.4
    assert "RandomFlip" in result.call
    assert_call_reproduces(result, build, train, val)


@pytest.mark.slow
def test_the_search_goes_on_after_the_unchanged_model_diverges():
    class FailFirst(keras.callbacks.Callback):
        def on_train_begin(self, logs=None):
            if not hasattr(self, "has_run"):
                self.model.set_weights([w * np.nan for w in self.model.get_weights()])
            self.has_run = True

    def build():
        return compiled(keras.Sequential([keras.Input((12,)), layers.Dense(3, "softmax")]))

    result = tune(build, trials=2, callbacks=[FailFirst()])
    assert [trial["state"] for trial in result.trials] == ["diverged", "complete"]


@pytest.mark.slow
def test_proximal_keeps_its_penalty():
    def build():
        stack = [keras.Input((12,)), layers.Dense(3, "softmax", kernel_regularizer="l1")]
        return compiled(keras.Sequential(stack), optimizer=kerasreg.optimizers.Proximal("adam"))

    result = tune(build, trials=4, epochs=1)
    assert [trial["state"] for trial in result.trials] == ["complete"] * 4


@pytest.mark.slow
def test_another_stopper_does_not_undo_the_scored_weights():
    theirs = keras.callbacks.EarlyStopping(
        "loss", mode="max", patience=9, restore_best_weights=True
    )
    result = tune(trials=1, callbacks=[theirs])
    assert log_loss(result.model) == pytest.approx(result.score, rel=1e-4)


@pytest.mark.slow
def test_a_stored_winner_is_trained_again(tmp_path):
    storage = f"sqlite:///{tmp_path}/study.db"
    first, again = (tune(trials=1, storage=storage, shuffle=True) for _ in range(2))
    assert len(again.study.trials) == 1
    assert_same_weights(again.model.get_weights(), first.model.get_weights())


@pytest.mark.slow
@pytest.mark.parametrize(
    "build",
    [
        SETUPS[name]
        for name in (
            *("validation_split", "string_and_numeric_inputs", "feature_space", "class_weights"),
            *("several_inputs_and_outputs", "vae_without_call", "generators", "keras_hub_task"),
        )
    ],
)
def test_real_setups(build):
    setup = build()
    data = dict(zip(("x", "y", "sample_weight"), setup.train), validation_data=setup.val)
    options = {**data, "callbacks": setup.callbacks, "monitor": setup.monitor, **setup.options}
    result = kerasreg.tune(lambda: build().model, **options, trials=2, epochs=1)
    assert [trial["state"] for trial in result.trials] == ["complete"] * 2
    if build.__name__ == "vae_without_call":
        with pytest.raises(ValueError, match="cannot be joined"):
            result.ensemble  # noqa: B018
        return
    predictions = [keras.tree.flatten(m.predict(setup.val[0], verbose=0)) for m in result.models]
    averaged = keras.tree.flatten(result.ensemble.predict(setup.val[0], verbose=0))
    for actual, *parts in zip(averaged, *predictions):
        if getattr(result.model.loss, "from_logits", False):  # Probabilities are averaged.
            actual, parts = special.softmax(actual, axis=-1), special.softmax(parts, axis=-1)
        np.testing.assert_allclose(actual, np.mean(parts, axis=0), atol=setup.noise)


def test_a_trial_that_patience_stops_did_not_hit_the_cap():
    result = tune(trials=1, epochs=50, patience=1)
    assert not result.trials[0]["hit_cap"] and "*" not in str(result)


def with_nan(array, column=...):
    array = array.astype("float32")
    array[77, column] = np.nan
    return array


def regressor(*first):
    stack = [keras.Input((12,)), *first, layers.Dense(4, "relu"), layers.Dense(1)]
    return compiled(keras.Sequential(stack), "mse")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"train": (with_nan(TRAIN[0], 5), TRAIN[1])}, "inputs of the training .* in column 5"),
        ({"validation_data": (VAL[0], with_nan(VAL[1]))}, "targets of the validation data"),
        ({"train": (pd.DataFrame(with_nan(TRAIN[0], 2)), TRAIN[1])}, "in column 2"),
        ({"train": (sparse.csr_array(with_nan(TRAIN[0], 3)), TRAIN[1])}, "in column 3"),
    ],
)
def test_nan_is_named_before_any_trial(options, message, capsys):
    with pytest.raises(ValueError, match=message):
        tune(regressor, **options)
    assert capsys.readouterr().out == ""


@pytest.mark.slow
def test_nan_is_found_in_a_dataset_and_allowed_where_the_model_fills_it_in():
    x, y = with_nan(TRAIN[0], 5), TRAIN[1]
    with pytest.raises(ValueError, match="in column 5"):
        tune(regressor, (dataset((x, y), 20),), batch_size=None)
    result = tune(lambda: regressor(layers.Lambda(keras.ops.nan_to_num)), (x, y), trials=1)
    assert np.isfinite(result.score)


def test_mistakes_are_errors(monkeypatch):
    model = classifier()
    for options, message in [
        ({"build": model}, "build_model"),
        ({"build": lambda: model}, "a new model each time"),
        ({"build": lambda: keras.Sequential([keras.Input((12,)), layers.Dense(3)])}, "compiled"),
        ({"validation_data": None}, "none of them"),
        ({"folds": 3}, "validation_data and folds"),
        ({"validation_data": None, "folds": 1}, "`folds`"),
        ({"validation_data": None, "validation_split": 1.0}, "`validation_split`"),
        ({"groups": np.arange(120)}, "`groups` needs `folds`"),
        ({"monitor": "loss"}, "`monitor`"),
        ({"keep": 0}, "`keep`"),
    ]:
        with pytest.raises(ValueError, match=message):
            tune(**options)
    monkeypatch.setitem(sys.modules, "optuna", None)
    with pytest.raises(ImportError, match="pip install optuna"):
        tune()


@pytest.mark.slow
@pytest.mark.skipif(BACKEND != "tensorflow", reason="MirroredStrategy is TensorFlow's")
def test_models_built_under_a_strategy_are_used_outside_its_scope():
    python("-m", "tuning.mirrored", cwd=ROOT / "tests")
