"""Adds regularisation to a copy of a model."""

import functools
import inspect
import itertools
import random
from collections.abc import Iterator
from typing import Any

import keras

from kerasreg._core import checks
from kerasreg._core.anatomy import has_graph, is_stock, walk
from kerasreg._core.copying import Copier, strategy_scope
from kerasreg._core.data import is_stream, read_stream
from kerasreg._core.graph import input_specs
from kerasreg._core.optimizer_extension import with_saved_exclusions
from kerasreg.surgery.ensemble.build import share_kernels
from kerasreg.surgery.proof import Proof, refuse_if_paired, require_built, require_no_recipe
from kerasreg.surgery.recipe import recipe
from kerasreg.techniques.catalogue import requested
from kerasreg.techniques.edits import CannotCopy, Edits, is_open, was_added
from kerasreg.techniques.hooks import Hooks
from kerasreg.techniques.target import Target, no_place
from kerasreg.techniques.technique import Technique


def regularize(
    model: keras.Model,
    *,
    l1: float | None = None,
    l2: float | None = None,
    dropout: float | None = None,
    dropconnect: float | None = None,
    normalization: str | bool | None = None,
    augmentation: Any = None,
    where: Any = None,
    dropconnect_inference: str | None = None,
    weight_decay: float | None = None,
    feature_penalty: float | None = None,
    ensemble: int | None = None,
    learning_rate: float | None = None,
    seed: int | None = None,
) -> keras.Model:
    """Returns a copy of `model` with its weights, and with regularisation added.

    `None` leaves a technique as it is; a value replaces what is there, and 0 or `False` removes
    it. Biases and normalisation scales are spared, and no noise follows an output layer. The copy
    is compiled like the original, with a fresh optimizer, and what was added survives saving.

    The copy is checked: its predictions, weights, ties and frozen parts are the original's, and its
    noise runs. What a copy cannot hold is an error that gives the `recipe` call to use instead.

    ```python
    copy = kerasreg.regularize(model, dropout=0.3, l2=1e-3)
    copy.fit(x, y, epochs=20)
    ```

    Args:
        model: A built model, or a `Sequential`, whose copy is finished when it first gets data.
            A subclassed model or a KerasHub task takes only `weight_decay` and new dropout rates.
        l1: Strength of `regularizers.L1` on the kernels. `l1` and `l2` make up one penalty, and
            giving either replaces all of it.
        l2: Strength of `regularizers.L2`, which equals `keras.regularizers.L2(l2 / 2)`.
        dropout: The rate of the dropout that the model has, and of a new `Dropout` where it has
            none. Stochastic depth keeps its own rates.
        dropconnect: Rate of DropConnect on each hidden layer.
        normalization: `"batch"` or `"layer"`, after each hidden layer that has none. This changes
            the predictions, so train the copy.
        augmentation: One or several of Keras's random layers, copied in front of the input.
            A model with several inputs gets them in front of its images.
        where: The layers to change: a name, a regular expression, a layer, a class, a predicate
            or a list of these. By default all that are not frozen.
        dropconnect_inference: `"mean"` or `"gaussian"`, for `Dense` layers given `dropconnect`.
        weight_decay: The optimizer's decoupled weight decay, on the kernels of all layers.
        feature_penalty: Strength of a group lasso on the weights that leave each input column,
            which fades out columns that do not help. It adds to `l1` and `l2`.
        ensemble: Turns the `Dense` layers into this many members that share their kernels, and
            averages their outputs. This changes the predictions, so train the copy.
        learning_rate: The optimizer's rate. Ensembles do best at about three times the usual one.
        seed: Each added layer's seed is derived from it.
    """
    arguments = dict(locals())
    techniques = requested(arguments)
    seed = random.getrandbits(32) if seed is None else checks.integer("seed", seed, minimum=0)
    members = checks.optional_integer("ensemble", ensemble, minimum=2)
    if type(model) is keras.Sequential and not model.built:
        require_no_recipe(model, "regularize")
        return _Unbuilt.copy_of(model, {**arguments, "seed": seed})
    if members and isinstance(model, keras.Model) and not _is_only_a_graph(model):
        raise no_place(
            "ensemble",
            "it needs a built Sequential or Functional model that has no training code of its own "
            "and is not an ensemble already.",
        )
    with strategy_scope(model):
        try:
            copy = _proved_copy(model, techniques, where, seed)
        except CannotCopy as error:
            raise CannotCopy(
                f"`regularize` cannot make this copy of '{model.name}'. {error}"
                + _recipe_advice(arguments)
            ) from error.__cause__
        # An ensemble changes the predictions, so it is made after the proof.
        return share_kernels(copy, members, seed) if members else copy


def _proved_copy(
    model: keras.Model, techniques: list[Technique], where: Any, seed: int
) -> keras.Model:
    require_built(model, "regularize")
    refuse_if_paired(model)
    try:
        return _regularized(model, techniques, where, seed, keeps_class=True)
    except CannotCopy:
        if not _is_only_a_graph(model):
            raise
        return _regularized(model, techniques, where, seed, keeps_class=False)


def _is_only_a_graph(model: keras.Model) -> bool:
    """Whether a plain Keras model with the same layers would train and predict the same."""
    methods = ("__call__", "fit", "evaluate", "predict", "compute_loss", "compute_metrics")
    methods_and_steps = (*methods, "train_step", "test_step", "predict_step")
    return has_graph(model) and all(is_stock(getattr(type(model), m)) for m in methods_and_steps)


def _regularized(
    model: keras.Model, techniques: list[Technique], where: Any, seed: int, keeps_class: bool
) -> keras.Model:
    copier = Copier()
    copy = copier(model) if keeps_class else copier.plain_model(model)
    if getattr(model, "optimizer", None) is not None:
        vars(copy)["optimizer"] = copier(model.optimizer)
    edits = Edits(copy)
    target = Target(copy, input_specs(model), _translated(where, model, copier), seed, is_open)
    for technique in techniques:
        technique.edit(target, edits)
    normalizations = _added_normalizations(copy)
    edits.apply()

    proof = Proof(model)
    proof.check_weights(copy, copier, may_differ=normalizations | _added_normalizations(copy))
    if not edits.changes_predictions:
        proof.check_predictions(copy)
    proof.check_noise(copy, edits.noisy)
    _compile_copy(model, copier)
    return copy


def _compile_copy(model: keras.Model, copier: Copier) -> None:
    if model.compiled:
        copy = copier(model)
        vars(copy).pop("optimizer", None)
        optimizer = with_saved_exclusions(copier(model.optimizer), copy.trainable_variables)
        copier.compile_like(model, optimizer)


def _translated(where: Any, model: keras.Model, copier: Copier) -> Any:
    """`where` for the copy's layers, given one that names the original's."""
    if isinstance(where, list | tuple | set):
        return [_translated(rule, model, copier) for rule in where]
    originals = {id(copier(layer)): layer for layer in walk(model)}
    if isinstance(where, keras.Layer):
        return copier(where)
    if callable(where) and not isinstance(where, type):
        return lambda layer: where(originals.get(id(layer), layer))
    return where


def _added_normalizations(model: keras.Model) -> set[int]:
    return {
        id(w) for layer in walk(model) if was_added(layer, "normalization") for w in layer.weights
    }


def _recipe_advice(arguments: dict[str, Any]) -> str:
    """A sentence with the `recipe` call that does what it can of the job. Empty if none does."""
    given = {name: value for name, value in arguments.items() if value is not None}
    taken = {name: given[name] for name in given if name in inspect.signature(recipe).parameters}
    if not requested(taken):
        return ""
    # A value that has no literal is written as its argument's name.
    words = (
        f"{name}={repr(value) if isinstance(value, str | int | float) else name}"
        for name, value in taken.items()
        if name != "model"
    )
    lost = " or ".join(f"`{name}`" for name in given if name not in taken)
    return (
        f" Train the model itself instead{f', without {lost}' if lost else ''}: "
        f"`with kerasreg.recipe(model, {', '.join(words)}): model.fit(...)`."
    )


class _Unbuilt(keras.Sequential):
    """The copy of a `Sequential` that has no `Input`. Given a shape, it turns into the real one."""

    @classmethod
    def copy_of(cls, model: keras.Sequential, arguments: dict[str, Any]) -> keras.Model:
        copier = Copier()
        with strategy_scope(model):
            copy = copier(model)
            _compile_copy(model, copier)
        arguments = {**arguments, "where": _translated(arguments["where"], model, copier)}
        del arguments["model"]
        copy.__class__ = cls
        # Keras keeps each layer's `build` as an attribute, which would hide this class's.
        vars(copy).update(_stock_build=vars(copy).pop("build"), _arguments=arguments)
        return copy

    def build(self, input_shape: Any = None) -> None:
        if Hooks.of(self):
            raise ValueError(
                f"'{self.name}' has no `keras.Input`, so `regularize` has not finished it yet. "
                "Call `model.build((None, ...))` before opening the recipe."
            )
        with strategy_scope(self):
            # A copy is built, so that after an error this model is still as it was.
            copier = Copier()
            plain = copier(self)
            _compile_copy(self, copier)
            where = _translated(self._arguments["where"], self, copier)
            own = vars(plain)
            plain.__class__, own["build"] = keras.Sequential, own.pop("_stock_build")
            del own["_arguments"]
            plain.build(input_shape)
            finished = regularize(plain, **{**self._arguments, "where": where})
            copier = Copier()
            copier.into(self, finished)
            _compile_copy(finished, copier)

    def _build_and_run(self, method: str, x: Any = None, *args: Any, **kwargs: Any) -> Any:
        first = x
        if isinstance(x, Iterator):
            item = next(x)
            first = keras.utils.unpack_x_y_sample_weight(item)[0]
            x = (batch for batch in itertools.chain([item], x))
        elif hasattr(x, "element_spec"):
            first = keras.utils.unpack_x_y_sample_weight(x.element_spec)[0]
        elif is_stream(x):
            first = next(read_stream("x", x)).x
        if not hasattr(first, "shape"):
            raise ValueError(
                f"`regularize` can finish '{self.name}' only for one array of inputs, and got a "
                f"{type(first).__name__}. Start the model with `keras.Input`, or use `recipe`."
            )
        self.build((None, *tuple(first.shape)[1:]))
        return getattr(self, method)(x, *args, **kwargs)

    __call__ = functools.partialmethod(_build_and_run, "__call__")
    fit = functools.partialmethod(_build_and_run, "fit")
    evaluate = functools.partialmethod(_build_and_run, "evaluate")
    predict = functools.partialmethod(_build_and_run, "predict")
    train_on_batch = functools.partialmethod(_build_and_run, "train_on_batch")
    test_on_batch = functools.partialmethod(_build_and_run, "test_on_batch")
    predict_on_batch = functools.partialmethod(_build_and_run, "predict_on_batch")

    def get_config(self) -> dict[str, Any]:
        raise ValueError(f"Build '{self.name}' before saving it: `regularize` needs its shape.")
