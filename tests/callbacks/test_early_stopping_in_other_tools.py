"""The callback inside KerasTuner and scikit-learn, which copy it and call `fit` themselves."""

import keras
import numpy as np
import pytest
from sklearn.base import clone
from sklearn.metrics import log_loss
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import Pipeline
from sklearn.preprocessing import StandardScaler
from support import classifier, noisy_classes

from kerasreg.callbacks import EarlyStopping

TRAIN, VAL = noisy_classes()
X, Y = (np.concatenate(parts) for parts in zip(TRAIN, VAL))
NAMES = np.array(["a", "b", "c"])[Y]


def build(X, y, units=48):
    model = classifier(keras.layers.Dense(units, "relu"))
    model.compile(keras.optimizers.Adam(0.03), "categorical_crossentropy")
    return model


def pipeline(**options):
    network = keras.wrappers.SKLearnClassifier(build, **options)
    return Pipeline([("scale", StandardScaler()), ("network", network)])


def fit_arguments():
    stop = EarlyStopping(patience=2, report=False)
    return stop, {"validation_split": 0.5, "epochs": 40, "verbose": 0, "callbacks": [stop]}


def held_out_loss(fitted, x=VAL[0]):
    x = fitted["scale"].transform(x)
    return log_loss(VAL[1], fitted["network"].model_.predict(x, verbose=0))


def test_in_a_pipeline():
    stop, arguments = fit_arguments()
    fitted = pipeline(fit_kwargs=arguments).fit(50 + 9 * X, NAMES)
    history = fitted["network"].history_
    assert len(history.epoch) < 40
    loss = held_out_loss(fitted, 50 + 9 * VAL[0])
    assert loss == pytest.approx(stop.best, rel=1e-4)
    assert loss < min(history.history["val_loss"])
    assert set(fitted.predict(50 + 9 * X)) == {"a", "b", "c"}


@pytest.mark.slow
def test_under_a_grid_search_the_arguments_go_to_fit():
    stop, arguments = fit_arguments()
    # If this starts to fail, Keras keeps them, and the manual's detour is no longer needed.
    assert clone(pipeline(fit_kwargs=arguments))["network"].fit_kwargs is None
    grid = {"network__model_kwargs": [{"units": 32}]}
    search = GridSearchCV(pipeline(), grid, cv=2, error_score="raise")
    search.fit(X, NAMES, **{f"network__{name}": value for name, value in arguments.items()})
    assert held_out_loss(search.best_estimator_) == pytest.approx(stop.best, rel=1e-4)
    assert stop.temperature != 1


@pytest.mark.slow
def test_in_keras_tuner(tmp_path):
    keras_tuner = pytest.importorskip("keras_tuner")

    def build_trial(hp):
        return classifier(keras.layers.Dense(hp.Choice("units", [32, 64]), "relu"))

    class Tuner(keras_tuner.GridSearch):
        def run_trial(self, trial, *args, **kwargs):
            model = self.hypermodel.build(trial.hyperparameters)
            stop = EarlyStopping(patience=2, report=False)
            model.fit(*args, **kwargs, callbacks=[stop])
            model.save(tmp_path / f"{trial.trial_id}.keras")
            return stop.best

    tuner = Tuner(build_trial, directory=tmp_path)
    tuner.search(*TRAIN, validation_data=VAL, epochs=40, verbose=0)
    (best,) = tuner.oracle.get_best_trials()
    model = keras.saving.load_model(tmp_path / f"{best.trial_id}.keras")
    assert log_loss(VAL[1], model.predict(VAL[0], verbose=0)) == pytest.approx(best.score, rel=1e-4)


def test_keras_tuner_can_rank_by_the_calibrated_loss(tmp_path):
    keras_tuner = pytest.importorskip("keras_tuner")
    objective = keras_tuner.Objective("val_calibrated_loss", "min")
    tuner = keras_tuner.RandomSearch(lambda _: classifier(), objective, 1, directory=tmp_path)
    stop = EarlyStopping(patience=2, report=False, checkpoint=tmp_path / "best.keras")
    tuner.search(*TRAIN, validation_data=VAL, epochs=40, verbose=0, callbacks=[stop])
    (trial,) = tuner.oracle.get_best_trials()
    restored = keras.saving.load_model(tmp_path / "best.keras").evaluate(*VAL, verbose=0)
    raw = tuner.get_best_models()[0].evaluate(*VAL, verbose=0)
    assert restored <= trial.score + 1e-3 < raw
