"""Searches for the mix of regularisers that gives the lowest validation loss."""

import types
from collections.abc import Callable
from typing import Any

import keras

from kerasreg._core import checks
from kerasreg._core.scopes import preserved_generators
from kerasreg.callbacks import EarlyStopping
from kerasreg.tuning.search import Search, TuneResult


def tune(
    build_model: Callable[[], keras.Model],
    x: Any,
    y: Any = None,
    *,
    validation_data: Any,
    trials: int = 30,
    epochs: int = 200,
    patience: int = 10,
    storage: Any = None,
    study_name: str = "kerasreg",
    seed: int = 0,
    verbose: int = 1,
    **fit_arguments: Any,
) -> TuneResult:
    """Searches penalties, weight decay, dropout, DropConnect and normalisation with Optuna.

    Each trial trains `regularize(build_model(), ...)` under `callbacks.EarlyStopping` with
    averaging and calibration. Trial one is the unchanged model, and hopeless trials are pruned.
    Ctrl-C returns the best so far. The winner's validation loss is optimistic, so judge it on
    test data. Needs the `tune` extra.

    Args:
        build_model: Returns a new, compiled Sequential or Functional model.
        x: Training inputs, or a dataset, as in `fit`.
        y: Training targets.
        validation_data: As in `EarlyStopping`.
        trials: How many trials the study should hold in all, earlier ones included.
        epochs: The most epochs of a trial.
        patience: As in `EarlyStopping`.
        storage: An Optuna storage or its URL, to resume a study or share it between processes.
            A winner that was trained elsewhere is trained again here, from its seed.
        study_name: The study's name in `storage`.
        seed: Seed of the search, and of every trial's starting weights and shuffling.
        verbose: 1 prints a line per trial.
        **fit_arguments: Passed to `fit`, such as `batch_size`.
    """
    optuna = checks.import_extra("optuna", "tune")
    if isinstance(build_model, keras.Model) or not callable(build_model):
        raise checks.invalid("build_model", "a function that returns a new model", build_model)
    if isinstance(x, types.GeneratorType) and "steps_per_epoch" not in fit_arguments:
        raise checks.invalid("x", "data that can be read again for each trial", x)
    if validation_data is None:
        raise checks.invalid("validation_data", "data to score the trials on", None)
    trials, seed = checks.integer("trials", trials), checks.integer("seed", seed, minimum=0)
    stopper = EarlyStopping(
        patience=patience,
        validation_data=validation_data,
        train_data=_train_data(x, y, fit_arguments.get("sample_weight")),
        validation_steps=fit_arguments.pop("validation_steps", None),
        report=False,
    )
    fit_arguments = {"x": x, "y": y, "epochs": checks.integer("epochs", epochs), **fit_arguments}
    search = Search(optuna, build_model, stopper, fit_arguments, seed, bool(verbose))
    level = optuna.logging.get_verbosity()
    optuna.logging.set_verbosity(optuna.logging.WARNING)
    try:
        with preserved_generators():
            return search.run(trials, storage, study_name)
    finally:
        optuna.logging.set_verbosity(level)


def _train_data(x: Any, y: Any, sample_weight: Any) -> Any:
    """Only arrays: reading a shuffled stream would make the first trial differ from the rest."""
    return None if y is None else (x, y, sample_weight)
