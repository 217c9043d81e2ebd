"""Regularises the training of any model, in place."""

import contextlib
import random
import warnings
from collections.abc import Iterator
from typing import Any

import keras

from kerasreg._core import checks
from kerasreg._core.anatomy import distinct, has_call, has_recorded_graph, walk
from kerasreg._core.graph import input_specs
from kerasreg._core.keras_internals import forget_compiled_steps, seed_generators
from kerasreg.layers._parts.random_layer import derive_seeds
from kerasreg.techniques.catalogue import requested
from kerasreg.techniques.flow import Untraceable, follow, is_block, units
from kerasreg.techniques.hooks import Handler, Hooks, routed
from kerasreg.techniques.target import Target
from kerasreg.techniques.technique import Changes, Technique

_NAMES_SHOWN = 6


def recipe(
    model: keras.Model,
    *,
    l1: float | None = None,
    l2: float | None = None,
    feature_penalty: float | None = None,
    weight_decay: float | None = None,
    dropout: float | None = None,
    dropconnect: float | None = None,
    augmentation: Any = None,
    mixup: float | None = None,
    cutmix: float | None = None,
    where: Any = None,
    seed: int | None = None,
    verbose: int = 1,
) -> contextlib.AbstractContextManager[keras.Model]:
    """Regularises the training of `model` inside a `with` block. Nothing is copied.

    It takes any model, and reaches inside blocks and subclassed code. Only training changes:
    `predict`, `evaluate` and saved files are those of the plain model, inside the block and after
    it. `None` leaves a technique as it is, a value replaces what is there, and 0 switches it off.
    A technique that finds no place, or never runs, is an error.

    ```python
    with kerasreg.recipe(model, dropout=0.2, mixup=0.2, weight_decay=0.05):
        model.fit(x, y, epochs=20)
    ```

    Args:
        model: Any Keras model. One that is not built yet is changed at its first training step.
        l1: Strength of `regularizers.L1` on the kernels. `l1` and `l2` make up one penalty, and
            giving either replaces all of it.
        l2: Strength of `regularizers.L2`, which equals `keras.regularizers.L2(l2 / 2)`.
        feature_penalty: Strength of a group lasso on the weights that leave each input column,
            which fades out columns that do not help. It adds to `l1` and `l2`.
        weight_decay: The optimizer's decoupled weight decay, on the kernels of all layers.
        dropout: The rate of the dropout that the model has, and of more where it has none.
            Stochastic depth keeps its own rates.
        dropconnect: Rate of DropConnect on each hidden layer.
        augmentation: One or several random layers, applied to the input. A model with several
            inputs has them applied to its images.
        mixup: Blends pairs of examples and their labels, in shares drawn from
            `Beta(mixup, mixup)`. Try 0.2 to 1. Tokens and categories are blended once embedded.
        cutmix: Pastes a box from one image into another, of an area drawn from
            `Beta(cutmix, cutmix)`, and mixes the labels. With `mixup`, each batch gets one of them.
        where: The layers that get penalties, dropout and DropConnect: a name, a regular
            expression, a layer, a class, a predicate or a list of these. By default all that are
            not frozen.
        seed: Makes the noise repeatable.
        verbose: 1 prints what is changed.
    """
    arguments = {
        name: value
        for name, value in dict(locals()).items()
        if value is not None and name not in ("model", "verbose")
    }
    techniques = requested(arguments)
    if not isinstance(model, keras.Model):
        raise checks.invalid("model", "a Keras model", model)
    if not techniques:
        raise ValueError("`recipe` needs a technique, such as `dropout=0.2`.")
    checks.optional_integer("seed", seed, minimum=0)
    return _Recipe(model, techniques, arguments, bool(verbose))


class _Recipe(contextlib.AbstractContextManager[keras.Model]):
    def __init__(
        self,
        model: keras.Model,
        techniques: list[Technique],
        arguments: dict[str, Any],
        verbose: bool,
    ) -> None:
        self._model, self._techniques, self._arguments = model, techniques, arguments
        self._where, self._seed = arguments.get("where"), arguments.get("seed")
        self._verbose = verbose
        self._was_entered = False

    def __del__(self) -> None:
        if not self._was_entered:
            warnings.warn("`recipe` did nothing: it acts only in a `with` block.", stacklevel=2)

    def __enter__(self) -> keras.Model:
        self._was_entered = True
        if any(map(Hooks.of, walk(self._model))):
            raise ValueError(f"'{self._model.name}' is inside a recipe already.")
        self._block = self._applied()
        return self._block.__enter__()

    def __exit__(self, *error: Any) -> bool | None:
        return self._block.__exit__(*error)

    @contextlib.contextmanager
    def _applied(self) -> Iterator[keras.Model]:
        model = self._model
        seed = random.getrandbits(32) if self._seed is None else self._seed
        noise_seed, self._plan_seed = derive_seeds(seed, 2)
        self._hooks = hooks = Hooks(model, noise_seed, self._arguments)
        self._inputs, self._printed, self._has_updated = input_specs(model), "", False
        self._knows_inputs = has_recorded_graph(model)
        self._jit = contextlib.ExitStack()
        hooks.before_pass = self._apply_late
        compile_anew = routed(model, "compile", self._compile)
        with _retraced(model), self._seeds_held(), hooks.installed(), compile_anew:
            try:
                self._apply_early()
                yield model
                # A loop of the user's own has no `train_step` after which to check.
                if self._has_updated:
                    hooks.check_used()
            finally:
                hooks.clear()
                self._jit.close()

    def _outside_layers(self) -> list[keras.Layer]:
        return [part for t in self._techniques for x in t.random_layers() for part in walk(x)]

    def _update(self, apply: Handler, /, *args: Any, **kwargs: Any) -> Any:
        self._has_updated = True
        return apply(*args, **kwargs)

    @contextlib.contextmanager
    def _seeds_held(self) -> Iterator[None]:
        """Lists the recipe's seeds among the model's, or JAX would repeat one mask at each step."""
        generators = [g for part in self._outside_layers() for g in seed_generators(part)]
        if self._seed is not None:
            for generator, start in zip(generators, derive_seeds(self._plan_seed, len(generators))):
                generator.state.assign([start, 0])
        listed = seed_generators(self._model)
        held = {id(v) for v in self._model.variables}
        added = [
            g for g in (self._hooks.noise.seed_generator, *generators) if id(g.state) not in held
        ]
        added = distinct(added)
        listed.extend(added)
        try:
            yield
        finally:
            listed[:] = [g for g in listed if not any(g is ours for ours in added)]

    def _compile(self, stock: Handler, /, *args: Any, **kwargs: Any) -> None:
        """Applies the recipe anew after `compile`, to the new optimizer and unfrozen layers."""
        self._hooks.clear()
        self._jit.close()
        stock(*args, **kwargs)
        self._apply_early()

    def _apply_early(self) -> None:
        """Applies the techniques now, unless that takes a look at a real batch."""
        model = self._model
        is_xla = keras.backend.backend() == "tensorflow" and model.jit_compile
        if is_xla and not all(technique.compiles() for technique in self._techniques):
            # As Keras does for a model with such a layer in it.
            self._jit.callback(setattr, model, "jit_compile", True)
            model.jit_compile = False
        if self._knows_inputs or not has_call(model):
            self._apply()
        elif all(layer.built for layer in walk(model)):
            with contextlib.suppress(Untraceable):
                self._apply()

    def _apply_late(self, batch: Any) -> None:
        """Applies the techniques at the first batch, for a model that declares no inputs."""
        if not (self._hooks.is_applied and self._knows_inputs):
            self._inputs, self._knows_inputs = input_specs(self._model, batch), True
            self._apply()

    def _apply(self) -> None:
        hooks = self._hooks
        hooks.clear()
        changes: Changes = []
        try:
            with hooks.suspended():
                if self._knows_inputs and not all(layer.built for layer in walk(self._model)):
                    with contextlib.suppress(Untraceable):
                        follow(self._model, self._inputs, is_block)  # This builds them.
                target = Target(self._model, self._inputs, self._where, self._plan_seed)
                for technique in self._techniques:
                    changes += technique.train(target, hooks)
            layers = units(self._model, is_block)
            hooks.mute_nested_calls([layer for layer in layers if not is_block(layer)])
            hooks.keep_noise_out_of_checkpoints()
        except BaseException:
            hooks.clear()
            raise
        hooks.is_applied = True
        optimizer = getattr(self._model, "optimizer", None)
        if optimizer is not None:
            hooks.route(optimizer, "apply", self._update)
        report = _report(self._model, changes)
        if self._verbose and report != self._printed:
            print(report, flush=True)
        self._printed = report


@contextlib.contextmanager
def _retraced(model: keras.Model) -> Iterator[None]:
    """Drops the compiled steps on entry and exit, as each keeps the hooks of its trace."""
    try:
        forget_compiled_steps(model, "train", "test", "predict")
        yield
    finally:
        forget_compiled_steps(model, "train", "test", "predict")


def _report(model: keras.Model, changes: Changes) -> str:
    lines = [f"Recipe for '{model.name}':"]
    for what, names in changes:
        if len(names) > _NAMES_SHOWN:
            names = [*names[:3], "...", f"{names[-1]} ({len(names)} layers)"]
        if names:
            lines.append(f"  {what}: {', '.join(names)}")
    return "\n".join(lines if len(lines) > 1 else [*lines, "  nothing to change"])
