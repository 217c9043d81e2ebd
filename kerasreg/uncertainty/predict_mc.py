"""Monte Carlo prediction."""

import random
from typing import Any

import keras

from kerasreg._core import checks
from kerasreg._core.anatomy import fixed_batch_size
from kerasreg._core.batches import is_numeric, suggest_batch_size, to_numpy
from kerasreg._core.replicas import replica_count
from kerasreg._core.scopes import preserved_generators
from kerasreg.uncertainty.preprocessing import has_preprocessor, preprocessed
from kerasreg.uncertainty.sampler import MonteCarloPrediction, Sampler


def predict_mc(
    model: keras.Model,
    x: Any,
    samples: int = 50,
    *,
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
    sampler = Sampler.of(model)
    if has_preprocessor(model):
        (x, steps), batch_size = preprocessed(model, x, batch_size, steps), None
    is_arrays = all(hasattr(part, "shape") for part in keras.tree.flatten(x) if part is not None)
    if is_arrays and batch_size is None:
        batch_size = fixed_batch_size(model) or suggest_batch_size(x)
    sampler.reset(samples, random.getrandbits(32) if seed is None else seed)
    with preserved_generators(torch_seed=sampler.torch_seed):
        is_silent = verbose == 0 and not callbacks and steps is None
        if is_silent and is_arrays and _is_one_batch(x, batch_size):
            # `predict` takes longer to set up than one batch takes to sample.
            moments = sampler.probe.predict_on_batch(to_numpy(x))
        else:
            moments = sampler.probe.predict(x, batch_size, verbose, steps, callbacks)
    return sampler.summarise(moments)


def _is_one_batch(x: Any, batch_size: int | None) -> bool:
    rows = keras.tree.flatten(x)[0].shape[0]
    return is_numeric(x) and replica_count() == 1 and rows <= (batch_size or 0)
