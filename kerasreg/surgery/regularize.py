"""Adds regularisation to a model that already exists."""

import random
from typing import Any

import keras

from kerasreg._core import checks
from kerasreg._core.anatomy import kernels
from kerasreg.optimizers import copy_decay_exclusions
from kerasreg.regularizers import L1, L2, ElasticNet
from kerasreg.surgery.copying import compile_settings, custom_objects
from kerasreg.surgery.insertion import NORMALIZATION_CLASSES, Rewriter
from kerasreg.surgery.rewriting import require_graph
from kerasreg.surgery.selection import select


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
    seed: int | None = None,
) -> keras.Model:
    """Returns a copy of `model` with its weights, and with regularisation added.

    `None` leaves a technique as it is; a value replaces what is there, and 0 or `False` removes
    it. Biases and normalisation scales are spared, and no noise follows an output layer. The copy
    is compiled like the original, with a fresh optimizer.

    Args:
        model: A built Sequential or Functional model.
        l1: Strength of `regularizers.L1` on the kernels. `l1` and `l2` make up one penalty, and
            giving either replaces all of it.
        l2: Strength of `regularizers.L2`, which equals `keras.regularizers.L2(l2 / 2)`.
        dropout: Rate of the `Dropout` after each hidden layer's activation and pooling. A
            `Dropout` that is already there takes this rate.
        dropconnect: Rate of DropConnect on each hidden layer.
        normalization: `"batch"` or `"layer"`, after each hidden layer that has none. This changes
            the predictions, so train the copy.
        augmentation: One or several of Keras's random layers, copied in front of the input.
            A model with several inputs gets them in front of its images.
        where: The layers to change: a name, a regular expression, a layer, a class, a predicate
            or a list of these. By default all that are not frozen.
        dropconnect_inference: `"mean"` or `"gaussian"`, for `Dense` layers given `dropconnect`.
        weight_decay: The optimizer's decoupled weight decay, on the kernels of all layers.
        seed: Each added layer's seed is derived from it.
    """
    require_graph(model, "regularize")
    checks.choice("dropconnect_inference", dropconnect_inference, (None, "mean", "gaussian"))
    if dropconnect_inference and not dropconnect:
        raise checks.invalid("dropconnect", "a rate, to go with dropconnect_inference", dropconnect)
    if weight_decay is not None:
        weight_decay = checks.non_negative("weight_decay", weight_decay)
        if getattr(model, "optimizer", None) is None:
            raise ValueError("`weight_decay` belongs to the optimizer: compile the model first.")
    rewriter = Rewriter(
        penalty=_penalty(l1, l2),
        dropout=None if dropout is None else checks.rate("dropout", dropout),
        dropconnect=None if dropconnect is None else checks.rate("dropconnect", dropconnect),
        inference=dropconnect_inference,
        normalization=checks.choice(
            "normalization", normalization, (None, False, *NORMALIZATION_CLASSES)
        ),
        augmentation=_augmentation_layers(augmentation),
        chosen=None if where is None else select(model, where),
        seeds=random.Random(
            random.getrandbits(32) if seed is None else checks.integer("seed", seed, minimum=0)
        ),
    )
    with keras.saving.custom_object_scope(custom_objects(model)):
        copy = rewriter.copy_model(model, feeds_kernel=False, is_outermost=True)
        rewriter.check_applied()
        if model.compiled:
            _compile_like(model, copy, weight_decay)
    return copy


def _penalty(l1: float | None, l2: float | None) -> ElasticNet | None:
    if l1 is None and l2 is None:
        return None
    l1 = 0.0 if l1 is None else checks.non_negative("l1", l1)
    l2 = 0.0 if l2 is None else checks.non_negative("l2", l2)
    if l1 and l2:
        return ElasticNet(l1 + l2, l1_ratio=l1 / (l1 + l2))
    return L1(l1) if l1 else L2(l2)


def _augmentation_layers(augmentation: Any) -> list[keras.Layer] | None:
    if augmentation is None or augmentation is False:
        return None if augmentation is None else []
    if isinstance(augmentation, keras.Sequential):
        augmentation = augmentation.layers
    layers = list(augmentation) if isinstance(augmentation, list | tuple) else [augmentation]
    if not all(isinstance(layer, keras.Layer) for layer in layers):
        raise checks.invalid(
            "augmentation", "layers such as keras.layers.RandomFlip()", augmentation
        )
    return layers


def _compile_like(model: keras.Model, copy: keras.Model, weight_decay: float | None) -> None:
    settings = compile_settings(model)
    if settings["optimizer"] is not None:
        old, new = (
            getattr(o, "inner_optimizer", o) for o in (model.optimizer, settings["optimizer"])
        )
        copy_decay_exclusions(old, new)
        if weight_decay is not None:
            new.weight_decay = weight_decay
            decayed = set(map(id, kernels(copy)))
            new.exclude_from_weight_decay([w for w in copy.weights if id(w) not in decayed])
    copy.compile(**settings)
