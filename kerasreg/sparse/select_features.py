"""Finds the columns of a table that a network needs."""

from collections.abc import Callable
from typing import Any

import keras
import numpy as np

from kerasreg._core import checks
from kerasreg._core.batches import Batch, as_batch, is_finite, is_numeric
from kerasreg._core.copying import strategy_scope
from kerasreg._core.scopes import preserved_generators
from kerasreg._core.streaming import check_fit_arguments, streamed
from kerasreg.callbacks import EarlyStopping
from kerasreg.callbacks.early_stopping import companions
from kerasreg.sparse.columns import Columns
from kerasreg.sparse.framing import framed
from kerasreg.sparse.path import PenaltyPath, choose_size
from kerasreg.sparse.result import FeatureSelection


def select_features(
    build_model: Callable[[], keras.Model],
    x: Any,
    y: Any,
    *,
    validation_data: Any = None,
    validation_split: float | None = None,
    groups: Any = None,
    max_features: int | None = None,
    epochs: int = 200,
    patience: int = 10,
    seed: int = 0,
    verbose: int = 1,
    **fit_arguments: Any,
) -> FeatureSelection:
    """Chooses the columns that help a model, and trains it on those.

    A penalty on the columns grows until all have been dropped, which ranks them. The best few are
    then tried in several numbers, and the fewest that do as well as any on the validation data
    are kept. Columns that matter only in combination are found too.

    ```python
    chosen = kerasreg.select_features(build_model, x, y, validation_data=(x_val, y_val))
    print(chosen)
    predictions = chosen.model.predict(x_val)
    ```

    Args:
        build_model: Returns a new, compiled model that takes all the columns.
        x: A table of numbers, as an array or a data frame.
        y: Its targets.
        validation_data: `(x_val, y_val)`, or with sample weights. It decides how many columns stay.
        validation_split: Instead, the share of the rows to hold out from the end, as in `fit`.
        groups: Columns to keep or drop together, such as a category's one-hot columns: lists of
            names or positions, a dict of such lists, or a label for each column.
        max_features: The most columns to keep. Fewer stay if they do as well. Each column of a
            group counts.
        epochs: The most epochs for the final model.
        patience: As in `EarlyStopping`, for the final model.
        seed: Makes the result repeatable.
        verbose: 1 shows progress.
        **fit_arguments: Passed to the final model's `fit`, such as `batch_size`. A `class_weight`
            or `sample_weight` also counts in the choice of columns.
    """
    seed = checks.integer("seed", seed, minimum=0)
    fit_arguments["epochs"] = checks.integer("epochs", epochs)
    checks.optional_integer("batch_size", fit_arguments.get("batch_size"))
    stop = EarlyStopping(patience=patience, report=False)
    stop._measures_advice = False
    columns = Columns.of(x, groups)
    max_features = checks.optional_integer("max_features", max_features)
    if max_features and max_features < columns.group_sizes.min():
        expected = f"at least the size of the smallest group, {columns.group_sizes.min()}"
        raise checks.invalid("max_features", expected, max_features)
    train = _table("x", columns, (x, y, fit_arguments.pop("sample_weight", None)))
    train, validation = _held_out(columns, train, validation_data, validation_split)

    def new_model(support: np.ndarray) -> keras.Model:
        keras.utils.set_random_seed(seed)
        return framed(build_model(), train, support)

    with preserved_generators(), strategy_scope(checks.new_model(build_model)):
        model = new_model(np.ones(len(columns.names), bool))
        check_fit_arguments("select_features", model, fit_arguments)
        class_weight = fit_arguments.get("class_weight")
        weighted = (
            part._replace(sample_weight=part.weights(class_weight)) for part in (train, validation)
        )
        path = PenaltyPath(model, columns, *weighted, seed=seed)
        ranking, support, losses = _search(path, columns, max_features, bool(verbose))
        if verbose:
            print(f"Training on the best {support.sum()} columns", flush=True)
        model = new_model(support)
        _fit(model, train, validation, stop, fit_arguments)
    return FeatureSelection(support, ranking, columns.names, model, losses)


def _table(argument: str, columns: Columns, parts: Any) -> Batch:
    if not isinstance(parts, tuple | list) or len(parts) < 2 or parts[1] is None:
        raise ValueError(f"`{argument}` must be a table with its targets, as arrays or frames.")
    batch = as_batch(argument, (columns.read(argument, parts[0]), *parts[1:]))
    if not (is_numeric(batch) and is_finite(batch)):
        raise ValueError(
            f"The targets and weights that go with `{argument}` must be finite numbers. Number "
            "the classes first if they are strings."
        )
    return batch.for_keras()


def _held_out(columns: Columns, data: Batch, given: Any, share: Any) -> tuple[Batch, Batch]:
    if (given is None) == (share is None):
        raise ValueError("`select_features` needs either `validation_data` or `validation_split`.")
    if given is not None:
        return data, _table("validation_data", columns, given)
    kept = checks.rows_before_split(share, data.size)
    return data.take(slice(kept)), data.take(slice(kept, None))


def _search(
    path: PenaltyPath, columns: Columns, max_features: int | None, verbose: bool
) -> tuple[np.ndarray, np.ndarray, dict[int, float]]:
    """Each column's rank and whether it is kept, and the loss by the number of columns."""
    count = len(columns.group_sizes)
    if verbose:
        print("Ranking the columns", flush=True)
    bar = keras.utils.Progbar(count, verbose=int(verbose), unit_name="column", interval=0.5)
    order = path.rank(lambda closed: bar.update(closed, finalize=False))
    bar.update(count)
    allowed = _best_that_fit(order, columns.group_sizes, max_features or len(columns.names))
    losses: dict[int, float] = {}

    def score(size: int) -> np.ndarray:
        parts, width = path.score(allowed[:size]), int(columns.group_sizes[allowed[:size]].sum())
        losses[width] = float(parts.mean())
        if verbose:
            print(f"The best {width}: validation loss {losses[width]:.4g}", flush=True)
        return parts

    size = choose_size(len(allowed), score, path.validation.size)
    ranking = np.argsort(order)[columns.group_of] + 1
    return ranking, np.isin(columns.group_of, allowed[:size]), dict(sorted(losses.items()))


def _best_that_fit(order: np.ndarray, group_sizes: np.ndarray, room: int) -> np.ndarray:
    """The groups, best first, without any that would take the columns past `room`."""
    fitting = []
    for group in order:
        if group_sizes[group] <= room:
            fitting.append(group)
            room -= group_sizes[group]
    return np.array(fitting)


def _fit(
    model: keras.Model, train: Batch, validation: Batch, stop: Any, fit_arguments: dict[str, Any]
) -> None:
    arguments = {
        **fit_arguments,
        **train._asdict(),
        "validation_data": keras.utils.pack_x_y_sample_weight(*validation),
        "callbacks": [stop, *companions(fit_arguments.get("callbacks"))],
        "verbose": 0,
    }
    with streamed(model, arguments) as fast:
        model.fit(**fast)
