"""Scores a model's current weights through `evaluate`, which suits any model that Keras can fit."""

import contextlib
import math
from collections.abc import Iterator
from typing import Any

import keras

from kerasreg._core.anatomy import is_stock
from kerasreg._core.compiled_loss import evaluates_as_compiled
from kerasreg._core.data import Examples
from kerasreg._core.keras_internals import kept_on_failure, swap_compiled_step
from kerasreg._core.scopes import preserved_state
from kerasreg._core.tensors import widen
from kerasreg.callbacks.scoring.score import Score, is_close


class KerasScorer:
    """`is_raw` says that the examples have not been through the model's own `fit`."""

    def __init__(self, model: keras.Model, examples: Examples, is_raw: bool) -> None:
        self._model, self.examples, self._is_raw = model, examples, is_raw
        self._test_function: Any = None

    def score(self) -> Score:
        model, examples = self._model, self.examples
        logs = self.logs()
        weighted = self.logs(with_class_weights=True) if examples.has_class_weights else logs
        penalty = 0.0
        # A step of the user's own may add the penalties or leave them out.
        if is_stock(type(model).test_step) and evaluates_as_compiled(model):
            terms = (w.regularizer(w) for w in model.trainable_weights if w.regularizer)
            penalty = sum(float(keras.ops.convert_to_numpy(widen(term)).sum()) for term in terms)
        loss = float(weighted.get("loss", math.nan)) - penalty
        return Score(logs, loss, penalty, loss / examples.weight_scale(model))

    def logs(self, with_class_weights: bool = False) -> dict[str, Any]:
        with self._testing():
            return self._evaluate(with_class_weights)

    def first_batch_logs(self, times: int = 1) -> list[dict[str, Any]]:
        model, batch = self._model, self.examples.first
        is_own = self._is_raw and not self.examples.options.preprocess
        evaluate = type(model).evaluate if is_own else keras.Model.evaluate
        arguments = {**batch._asdict(), "batch_size": batch.size, "return_dict": True}
        with self._testing():
            return [evaluate(model, **arguments, verbose=0) for _ in range(times)]

    def is_random(self) -> bool:
        """Whether the model scores the same examples differently each time, as a VAE does."""
        first, second = self.first_batch_logs(times=2)
        return not all(is_close(first[key], second[key], 1e-7) for key in first)

    def _evaluate(self, with_class_weights: bool) -> dict[str, Any]:
        model, examples = self._model, self.examples
        # A model's own `evaluate` may preprocess, which must happen once. Ours cannot add
        # class weights to a raw stream, so there the preprocessing is ours too.
        is_own = self._is_raw and not (with_class_weights and examples.options.preprocess)
        arguments = examples.evaluate_arguments(with_class_weights, is_preprocessed=not is_own)
        evaluate = type(model).evaluate if is_own else keras.Model.evaluate
        return evaluate(model, **arguments, verbose=0, return_dict=True)

    @contextlib.contextmanager
    def _testing(self) -> Iterator[None]:
        """Evaluates through a function of our own, and puts back the model's state and metrics.

        On TensorFlow, a function that has seen labels both as a column and flat forgets their
        rank, which would break `fit`'s validation.
        """
        model = self._model
        metrics = [(variable, variable.numpy()) for variable in model.metrics_variables]
        theirs = swap_compiled_step(model, "test", self._test_function)
        try:
            with preserved_state(model), kept_on_failure(model), _unsharded():
                yield
        finally:
            self._test_function = swap_compiled_step(model, "test", theirs)
            for variable, value in metrics:
                variable.assign(value)


@contextlib.contextmanager
def _unsharded() -> Iterator[None]:
    """Every process scores all the examples, because Keras refuses to shard arrays."""
    distribution = keras.distribution.distribution()
    if distribution is None:
        yield
        return
    shards, distribution.auto_shard_dataset = distribution.auto_shard_dataset, False
    try:
        yield
    finally:
        distribution.auto_shard_dataset = shards
