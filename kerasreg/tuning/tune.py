"""Searches for the mix of regularisers that scores best on held-out data."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

import keras

from kerasreg._core import checks
from kerasreg._core.anatomy import fixed_batch_size
from kerasreg._core.batches import is_numeric
from kerasreg._core.copying import strategy_scope
from kerasreg._core.data import Examples, ReadOptions, rereadable
from kerasreg._core.scopes import preserved_generators
from kerasreg._core.streaming import check_fit_arguments
from kerasreg._core.tensors import Shape
from kerasreg.callbacks import EarlyStopping
from kerasreg.callbacks.monitor import sign_of
from kerasreg.surgery.ensemble.averaging import average
from kerasreg.techniques.profile import profile
from kerasreg.tuning.journal import Journal
from kerasreg.tuning.proposals import Proposals
from kerasreg.tuning.result import TuneResult
from kerasreg.tuning.search import Search
from kerasreg.tuning.splits import Split, Splits, make_splits
from kerasreg.tuning.task import check_missing_values, fingerprint
from kerasreg.tuning.training import Trainer


def tune(
    build_model: Callable[[], keras.Model],
    x: Any,
    y: Any = None,
    *,
    validation_data: Any = None,
    validation_split: float | None = None,
    folds: Any = None,
    groups: Any = None,
    monitor: str = "val_loss",
    mode: str = "auto",
    trials: int = 30,
    keep: int = 5,
    epochs: int = 200,
    patience: int = 10,
    storage: Any = None,
    study_name: str = "kerasreg",
    seed: int = 0,
    verbose: int = 1,
    **fit_arguments: Any,
) -> TuneResult:
    """Searches for the best regularisation with Optuna, and averages the best few models.

    It tries ensembles, penalties, weight decay, dropout, DropConnect, normalisation, the learning
    rate and, for images, augmentation and mixing. Each trial trains a new model under
    `callbacks.EarlyStopping`, changed by `regularize` or, where no copy can be made, by `recipe`.
    Trial one is the unchanged model, and trial two follows the advice that was measured on it.
    Hopeless trials are pruned, and one that fails is skipped.
    Ctrl-C returns the best so far. The winner's score is optimistic, so judge it on test data.
    Needs the `tune` extra.

    ```python
    result = kerasreg.tune(build_model, x, y, validation_split=0.2, trials=3, epochs=5)
    predictions = result.ensemble.predict(x)
    ```

    Args:
        build_model: Returns a new, compiled model.
        x: Training inputs, or a dataset, as in `fit`.
        y: Training targets.
        validation_data: The data that scores the trials, as in `EarlyStopping`.
        validation_split: Instead, the share of the arrays to hold out from their end, as in `fit`.
        folds: Instead, cross-validate, which suits small data. As scikit-learn's `cv`: a number
            of folds, which are not shuffled, a splitter, or pairs of training and validation rows.
        groups: With `folds`, a label for each row, such as its patient. No group is both trained
            on and scored in one fold.
        monitor: `"val_loss"`, or a compiled metric such as `"val_auc"`.
        mode: As in `EarlyStopping`.
        trials: How many finished trials the study should hold, earlier ones included.
        keep: The most trials that make up the ensemble. No other stays in memory.
        epochs: The most epochs of a trial.
        patience: As in `EarlyStopping`.
        storage: An Optuna storage or its URL, to resume a study or share it between processes.
            A winner that was trained elsewhere is trained again here, from its seed. A study of
            other data, another model or other settings is refused.
        study_name: The study's name in `storage`.
        seed: Seed of the search. Each trial's own seed is derived from it.
        verbose: 1 prints a line per trial.
        **fit_arguments: Passed to `fit`, such as `batch_size` or `class_weight`. An
            `EarlyStopping` among the `callbacks` is left out.
    """
    optuna = checks.import_extra("optuna", "tune")
    if isinstance(x, Iterator) and "steps_per_epoch" not in fit_arguments:
        raise checks.invalid("x", "data that can be read again for each trial", x)
    if not (isinstance(monitor, str) and monitor.startswith("val_")):
        raise checks.invalid("monitor", "a validation score such as 'val_auc'", monitor)
    trials, keep = checks.integer("trials", trials), checks.integer("keep", keep)
    seed = checks.integer("seed", seed, minimum=0)
    fit_arguments["epochs"] = checks.integer("epochs", epochs)
    whole = Split(x, y, fit_arguments.pop("sample_weight", None), rereadable(validation_data))
    stopping: dict[str, Any] = {"monitor": monitor, "mode": mode, "patience": patience}
    stopping["validation_steps"] = fit_arguments.pop("validation_steps", None)
    EarlyStopping(**stopping)  # Checks them.

    with preserved_generators(), _quiet(optuna):
        model = checks.new_model(build_model)
        check_fit_arguments("tune", model, fit_arguments)
        splits = make_splits(whole, validation_split, folds, groups, model)
        with strategy_scope(model):
            example, input_shape = _build_on_example(model, splits)
        sign = sign_of(monitor, mode, model)
        trainer = Trainer(build_model, input_shape, splits, stopping, sign, fit_arguments)
        check_missing_values(trainer)
        proposals = Proposals.of(model, profile(model, example))
        journal = Journal(storage, study_name, monitor, sign, seed, len(proposals.openings()))
        if storage is not None:
            journal.check_task(fingerprint(model, trainer))
        del model
        search = Search(journal, proposals, trainer, keep, seed, bool(verbose))
        search.run(trials)
        return search.result(functools.partial(average, example=example))


def _build_on_example(model: keras.Model, splits: Splits) -> tuple[Any, Shape | None]:
    """Returns a batch of inputs, and their shape if the model is a Sequential without `Input`."""
    options = ReadOptions(fixed_batch_size(model) or 2, steps=1)
    batch = Examples("validation_data", next(iter(splits)).validation, options).first
    example = batch.x
    if model.built:
        return example, None
    if isinstance(model, keras.Sequential) and hasattr(example, "shape") and is_numeric(example):
        input_shape = (None, *example.shape[1:])
        model.build(input_shape)
        return example, input_shape
    model.evaluate(**batch._asdict(), verbose=0)
    return example, None


@contextlib.contextmanager
def _quiet(optuna: Any) -> Iterator[None]:
    level = optuna.logging.get_verbosity()
    optuna.logging.set_verbosity(optuna.logging.ERROR)
    try:
        yield
    finally:
        optuna.logging.set_verbosity(level)
