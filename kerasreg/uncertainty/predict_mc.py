"""Monte Carlo prediction."""

import random
from collections.abc import Iterator
from typing import Any

import keras
import numpy as np

from kerasreg._core import checks
from kerasreg._core.anatomy import fixed_batch_size
from kerasreg._core.batches import (
    KERAS_BATCH_SIZE,
    as_batch,
    is_numeric,
    suggest_batch_size,
    to_numpy,
)
from kerasreg._core.compiled_loss import by_output
from kerasreg._core.replicas import replica_count
from kerasreg._core.scopes import preserved_generators
from kerasreg.callbacks.scoring.examples import Examples, Reading
from kerasreg.uncertainty.conformal import Conformal
from kerasreg.uncertainty.moments import Summary
from kerasreg.uncertainty.prediction import MonteCarloPrediction
from kerasreg.uncertainty.preprocessing import has_preprocessor, preprocessed
from kerasreg.uncertainty.sampler import Sampler, Sums, sampler_of


def predict_mc(
    model: keras.Model,
    x: Any,
    samples: int = 50,
    *,
    calibration_data: Any = None,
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
    sampler = sampler_of(model)
    sampler.reset(samples, random.getrandbits(32) if seed is None else seed)
    with preserved_generators(torch_seed=sampler.torch_seed):
        # First, so that bad calibration data is refused before the long part.
        conformals = _calibrate(model, sampler, calibration_data, batch_size)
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
    if has_preprocessor(model):
        (x, steps), batch_size = preprocessed(model, x, batch_size, steps), None
    is_arrays = all(hasattr(part, "shape") for part in keras.tree.flatten(x) if part is not None)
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
    model: keras.Model, sampler: Sampler, data: Any, batch_size: int | None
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
    return list(map(Conformal.of, _summarise(sampler, means), targets))


def _labelled_batches(data: Any) -> Iterator[tuple[Any, Any]]:
    """A stream's inputs and targets are read together, so that a shuffle cannot part them."""
    name = "calibration_data"
    if isinstance(data, tuple | list):
        whole = as_batch(name, data)
        if len(data) != 2 or whole.y is None or whole.size == 0:
            raise ValueError(f"`{name}` must be `(x, y)`, with some examples and no weights.")
        yield data[0], whole.y
        return
    for batch in Examples(name, data, Reading(KERAS_BATCH_SIZE)).batches():
        if batch.y is None:
            raise ValueError(f"`{name}` must yield targets beside its inputs.")
        yield batch.x, batch.y


def _targets(model: keras.Model, structure: Any, y: Any) -> list[np.ndarray]:
    targets = [part for part in by_output(model, structure, y) if part is not None]
    if len(targets) != len(keras.tree.flatten(structure)):
        raise ValueError("`calibration_data` must have targets for each of the model's outputs.")
    return targets


def _is_one_batch(x: Any, batch_size: int | None) -> bool:
    rows = keras.tree.flatten(x)[0].shape[0]
    return is_numeric(x) and replica_count() == 1 and rows <= (batch_size or 0)
