"""Adds regularisation to a copy of a model."""

import functools
import random
from typing import Any

import keras

from kerasreg._core import checks
from kerasreg._core.anatomy import has_graph, is_stock, walk
from kerasreg._core.copying import Copier
from kerasreg._core.graph import input_specs
from kerasreg._core.optimizer_extension import with_saved_exclusions
from kerasreg.surgery.ensemble.build import share_kernels
from kerasreg.surgery.proof import Proof, require_built
from kerasreg.techniques.catalogue import requested
from kerasreg.techniques.edits import CannotCopy, Edits, is_open, was_added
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
        model: A built model. A subclassed one, or a KerasHub task, takes
            only `weight_decay` and new rates for its dropout.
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
    if ensemble is not None:
        return _ensemble(arguments, checks.integer("ensemble", ensemble, minimum=2), seed)
    try:
        require_built(model, "regularize")
        attempt = functools.partial(_regularized, model, techniques, where, seed)
        try:
            return attempt(keeps_class=True)
        except CannotCopy:
            if not _is_only_a_graph(model):
                raise
            return attempt(keeps_class=False)
    except CannotCopy as error:
        raise CannotCopy(
            f"`regularize` cannot make this copy of '{model.name}'. {error} Train the model itself "
            f"instead: `with {_recipe_call(arguments)}: model.fit(...)`."
        ) from error.__cause__


def _ensemble(arguments: dict[str, Any], members: int, seed: int) -> keras.Model:
    """Makes the other changes first, while the copy can still be checked against the model."""
    model = arguments["model"]
    if isinstance(model, keras.Model) and not _is_only_a_graph(model):
        raise no_place(
            "ensemble",
            "it needs a built Sequential or Functional model that has no training code of its own "
            "and is not an ensemble already.",
        )
    others: dict[str, Any] = {**arguments, "ensemble": None, "seed": seed}
    return share_kernels(regularize(**others), members, seed)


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
    if model.compiled:
        optimizer = vars(copy).pop("optimizer", None)
        copier.compile_like(model, with_saved_exclusions(optimizer, copy.trainable_variables))
    return copy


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


def _recipe_call(arguments: dict[str, Any]) -> str:
    """The `recipe` call as code. A value that has no literal is written as its argument's name."""
    words = ["model"]
    for name, value in arguments.items():
        if value is not None and name not in (
            "model",
            "normalization",
            "dropconnect_inference",
            "learning_rate",
        ):
            words.append(f"{name}={repr(value) if isinstance(value, str | int | float) else name}")
    return f"kerasreg.recipe({', '.join(words)})"
