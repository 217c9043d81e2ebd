"""Monte Carlo prediction."""

import random
import threading
from collections.abc import Iterator
from typing import Any

import keras
import numpy as np

from kerasreg._core import checks
from kerasreg._core.anatomy import fixed_batch_size
from kerasreg._core.batches import (
    arrays_in,
    as_batch,
    is_numeric,
    is_text,
    map_arrays,
    suggest_batch_size,
    to_numpy,
)
from kerasreg._core.compiled_loss import by_output
from kerasreg._core.copying import strategy_scope
from kerasreg._core.data import Examples, ReadOptions, preprocessed_inputs, preprocessing_of
from kerasreg._core.replicas import replica_count
from kerasreg._core.scopes import preserved_generators
from kerasreg.uncertainty.conformal import Conformal
from kerasreg.uncertainty.moments import Summary
from kerasreg.uncertainty.prediction import MonteCarloPrediction
from kerasreg.uncertainty.sampler import Sampler, Sums, sampler_of

# A call changes how the model's layers run, and seeds PyTorch's one generator, so calls take turns.
_TURN = threading.RLock()


def predict_mc(
    model: keras.Model,
    x: Any,
    samples: int = 50,
    *,
    calibration_data: Any = None,
    by_group: bool = True,
    seed: int | None = None,
    batch_size: int | None = None,
    verbose: int | str = "auto",
    steps: int | None = None,
    callbacks: Any = None,
) -> MonteCarloPrediction:
    """Predicts with the random layers on and everything else in inference mode.

    In a Sequential or Functional model, whatever no random layer affects is computed once. The
    model's weights, statistics and seeds are left untouched, and memory does not grow with
    `samples`. Keras's augmentation layers stay off. Inside a `recipe` block, the recipe's dropout
    and DropConnect are sampled too.

    ```python
    with kerasreg.recipe(model, dropout=0.2):
        model.fit(x, y, epochs=20)
        spread = kerasreg.predict_mc(model, x_val).std
    ```

    For an ensemble, the members are the samples, and its noise stays off.

    Args:
        model: A model with dropout, noise or DropConnect somewhere in it.
        x: Anything that `predict` takes.
        samples: Number of random passes.
        calibration_data: `(x_cal, y_cal)`, or a dataset: examples like those in `x` that the model
            was not trained on. It gives the result `.interval()` and `.label_sets()`.
        by_group: Whether the coverage is to hold for each class, or for each band of predicted
            values. If False it holds only on average, with smaller sets and narrower intervals.
        seed: Makes the result repeatable.
        batch_size: As in `predict`, but by default 32 to 1024, by the examples' size.
        verbose: As in `predict`.
        steps: As in `predict`.
        callbacks: As in `predict`.
    """
    samples = checks.integer("samples", samples)
    seed = checks.optional_integer("seed", seed, minimum=0)
    if not isinstance(model, keras.Model) or not model.built:
        raise checks.invalid("model", "a built Keras model", model)
    by_group = checks.flag("by_group", by_group)
    with _TURN, strategy_scope(model):
        sampler = sampler_of(model)
        sampler.reset(samples, random.getrandbits(32) if seed is None else seed)
        with preserved_generators(torch_seed=sampler.torch_seed):
            # First, so that bad calibration data is refused before the long part.
            conformals = _calibrate(model, sampler, calibration_data, batch_size, by_group)
            means = _mean_terms(model, sampler, x, batch_size, verbose, steps, callbacks)
    summaries = _summarise(sampler, means)
    fields = {
        name: keras.tree.pack_sequence_as(sampler.structure, [getattr(s, name) for s in summaries])
        for name in ("mean", "std", "entropy", "mutual_information")
    }
    return MonteCarloPrediction(**fields, _calibrated=list(zip(conformals, summaries)))


def _mean_terms(
    model: keras.Model,
    sampler: Sampler,
    x: Any,
    batch_size: int | None,
    verbose: int | str = 0,
    steps: int | None = None,
    callbacks: Any = None,
) -> Sums:
    """Each output's `moments.terms` for each example, averaged over the samples."""
    if _is_arrays(x) and not arrays_in(x)[0].shape[0]:
        # Keras cannot predict on no rows. A blank batch shows what shapes the result has.
        blank = as_batch("x", (x,)).map(lambda part: _blank(part, fixed_batch_size(model) or 1))
        return map_arrays(lambda term: term[:0], _mean_terms(model, sampler, blank.x, batch_size))
    if preprocess := preprocessing_of(model):
        (x, steps), batch_size = preprocessed_inputs(x, preprocess, batch_size, steps), None
    is_arrays = _is_arrays(x)
    if is_arrays and batch_size is None:
        batch_size = fixed_batch_size(model) or suggest_batch_size(x)
    is_silent = verbose == 0 and not callbacks and steps is None
    if is_silent and is_arrays and _is_one_batch(x, batch_size):
        # `predict` takes longer to set up than one batch takes to sample.
        return sampler.probe.predict_on_batch(to_numpy(x))
    return sampler.probe.predict(x, batch_size, verbose, steps, callbacks)


def _summarise(sampler: Sampler, means: Sums) -> list[Summary]:
    return [Summary.of(terms, sampler.readings[index]) for index, terms in enumerate(means)]


def _calibrate(
    model: keras.Model, sampler: Sampler, data: Any, batch_size: int | None, by_group: bool
) -> list[Conformal]:
    if data is None:
        return []
    means, targets = [], []
    for x, y in _labelled_batches(data):
        means.append(_mean_terms(model, sampler, x, batch_size))
        targets.append(_targets(model, sampler.structure, y))
    means, targets = (
        keras.tree.map_structure(lambda *parts: np.concatenate(parts), *batches)
        for batches in (means, targets)
    )
    return [Conformal.of(*pair, by_group) for pair in zip(_summarise(sampler, means), targets)]


def _labelled_batches(data: Any) -> Iterator[tuple[Any, Any]]:
    """Pairs of inputs and targets. They are read together, so that a shuffle cannot part them."""
    name = "calibration_data"
    if isinstance(data, tuple | list):
        whole = as_batch(name, data)
        if len(data) != 2 or whole.y is None or whole.size == 0:
            raise ValueError(f"`{name}` must be `(x, y)`, with some examples and no weights.")
        yield data[0], whole.y
        return
    for batch in Examples(name, data, ReadOptions()).batches():
        if batch.y is None:
            raise ValueError(f"`{name}` must yield targets beside its inputs.")
        yield batch.x, batch.y


def _targets(model: keras.Model, structure: Any, y: Any) -> list[np.ndarray]:
    targets = [part for part in by_output(model, structure, y) if part is not None]
    if len(targets) != len(keras.tree.flatten(structure)):
        raise ValueError("`calibration_data` must have targets for each of the model's outputs.")
    return targets


def _is_arrays(x: Any) -> bool:
    return all(hasattr(part, "shape") for part in arrays_in(x))


def _blank(like: Any, rows: int) -> np.ndarray:
    shape = (rows, *like.shape[1:])
    return np.full(shape, "", object) if is_text(like) else np.zeros(shape, like.dtype)


def _is_one_batch(x: Any, batch_size: int | None) -> bool:
    rows = keras.tree.flatten(x)[0].shape[0]
    return is_numeric(x) and replica_count() == 1 and rows <= (batch_size or 0)
