"""The results that each release pickles. A pickle of `tune`'s result refers to `build` by name."""

import keras
import numpy as np
from support import normal

import kerasreg

X = normal(120, 3)
CLASSES = (X[:, :2] + normal(120, 2, seed=1)).argmax(axis=1)
SIZES = X[:, 0] + 0.3 * normal(120, seed=2)


def build(units=2, activation="softmax", loss="sparse_categorical_crossentropy"):
    stack = [keras.layers.Dense(4, "relu"), keras.layers.Dropout(0.2)]
    model = keras.Sequential([keras.Input((3,)), *stack, keras.layers.Dense(units, activation)])
    model.compile(keras.optimizers.Adam(0.03), loss)
    return model


def results():
    options = {"validation_split": 0.25, "epochs": 3, "verbose": 0}
    classifier, regressor = build(), build(1, None, "mse")
    history = classifier.fit(X, CLASSES, **{**options, "epochs": 12})
    regressor.fit(X, SIZES, **options)
    sampling = {"x": X[:6], "samples": 8, "seed": 0, "verbose": 0}
    return {
        "diagnosis": kerasreg.diagnose(history),
        "search": kerasreg.tune(build, X, CLASSES, trials=2, **options),
        "selection": kerasreg.select_features(build, X, CLASSES, **options),
        "uncalibrated": kerasreg.predict_mc(classifier, **sampling),
        "classes": kerasreg.predict_mc(classifier, calibration_data=(X, CLASSES), **sampling),
        "sizes": kerasreg.predict_mc(regressor, calibration_data=(X, SIZES), **sampling),
    }


def numbers_in(saved):
    diagnosis, search, selection = saved["diagnosis"], saved["search"], saved["selection"]
    numbers = {
        "verdict": diagnosis.verdict.value,
        "evidence": diagnosis.evidence,
        "advice": diagnosis.advice,
        "best_epoch": diagnosis.best_epoch,
        "val_loss": diagnosis.curves.val,
        "call": search.call,
        "scores": [trial["score"] for trial in search.trials],
        "best_value": search.study.best_value,
        "winner": search.model.predict_on_batch(X[:6]),
        "leaders": [model.predict_on_batch(X[:6]) for model in search.models],
        "ensemble": search.ensemble.predict_on_batch(X[:6]),
        "columns": selection.columns,
        "ranking": selection.ranking,
        "selected": selection.model.predict_on_batch(X[:6]),
        "mean": saved["uncalibrated"].mean,
        "std": saved["uncalibrated"].std,
        "entropy": saved["uncalibrated"].entropy,
        "mutual_information": saved["uncalibrated"].mutual_information,
        "label_sets": saved["classes"].label_sets(0.9),
        "interval": saved["sizes"].interval(0.9),
    }
    return {name: np.asarray(value) for name, value in numbers.items()}
