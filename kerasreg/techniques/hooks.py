"""Changes a model's training passes in place, and leaves every other pass as it was."""

import contextlib
import functools
import inspect
import threading
from collections.abc import Callable, Iterator
from typing import Any

import keras

from kerasreg._core.anatomy import children, walk
from kerasreg._core.keras_internals import inherited_training, no_checkpointing
from kerasreg._core.penalties import TrainingPenalty, own_regularizer
from kerasreg._core.scopes import shadowed
from kerasreg._core.tensors import Tensor
from kerasreg.layers._parts.random_layer import RandomLayer

Handler = Callable[..., Any]
# Takes a function of (x, y, sample_weight), then those three and the predictions.
LossHandler = Callable[..., Tensor]
type _Change = Callable[[], contextlib.AbstractContextManager[None]]
_KEY = "_kerasreg_hooks"
# What the open recipes have done to each attribute, by its owner's id and its name.
_CHANGES: dict[tuple[int, str], tuple[list[_Change], contextlib.ExitStack]] = {}


class _Mode(threading.local):
    """What is being traced or run. Each `MirroredStrategy` replica has a thread of its own."""

    in_train_step = False
    # True during a training pass, and in a `train_step` that calls the model's parts itself.
    is_noisy = False
    # True from the start of a training pass until the next inference pass, or the step's end.
    is_training = False
    # Ids of the layers whose hooks are off, because a layer that holds them is running.
    muted: frozenset[int] = frozenset()
    # In a pass on a mixed batch, the other example's share.
    share: Tensor = None
    # Each training pass's outputs, with the handlers of its loss.
    passes: tuple[tuple[Any, list[LossHandler]], ...] = ()


class Hooks:
    """The changes that a `recipe` makes to a model's training passes. `clear` undoes them all."""

    def __init__(self, model: keras.Model, seed: int, arguments: dict[str, Any]) -> None:
        self.model = model
        # The keyword arguments that `recipe` was given, apart from `verbose`.
        self.arguments = arguments
        self.noise = RandomLayer(seed=seed, name="recipe")
        self.mode = _Mode()
        # Each layer that takes part in the noise, with whether it adds any.
        self.noisy: dict[int, bool] = {}
        self.is_applied = self.changes_labels = False
        self._has_run_layer = self._has_run_model = self._has_scored = False
        # Called with the inputs at the start of each training pass.
        self.before_pass: Callable[[Any], None] = lambda _: None
        self._is_suspended = False
        self._on_inputs: list[Callable[[Any], tuple[Any, LossHandler | None]]] = []
        self._hooked: set[int] = set()
        self._penalties: dict[int, Any] = {}
        self._undo = contextlib.ExitStack()

    @staticmethod
    def of(model: keras.Layer) -> Hooks | None:
        """The hooks of the `recipe` block that the model is in."""
        return vars(model).get(_KEY)

    def clear(self) -> None:
        self._undo.close()
        self._on_inputs, self.noisy, self._hooked, self._penalties = [], {}, set(), {}
        self.is_applied = self.changes_labels = False

    def shadow(self, item: Any, /, **values: Any) -> None:
        """Sets these attributes of `item`."""
        for name, value in values.items():
            change = functools.partial(shadowed, item, **{name: value})
            self._undo.enter_context(_stacked(item, name, change))

    def route(self, item: Any, name: str, handler: Handler) -> None:
        """Routes a method of `item` through `handler(method, *args, **kwargs)`."""
        self._undo.enter_context(routed(item, name, handler))

    def penalty_of(self, weight: keras.Variable) -> Any:
        """The regularizer that the weight has in training."""
        return self._penalties.get(id(weight), own_regularizer(weight.regularizer))

    def penalize(self, weight: keras.Variable, regularizer: Any) -> None:
        """Gives the weight this regularizer, or None, in training."""

        @contextlib.contextmanager
        def change() -> Iterator[None]:
            own = weight.regularizer
            weight.regularizer = TrainingPenalty(regularizer, own, lambda: self.mode.is_training)
            yield
            weight.regularizer = own

        self._penalties[id(weight)] = regularizer
        self._undo.enter_context(_stacked(weight, "regularizer", change))

    def on_inputs(self, change: Callable[[Any], tuple[Any, LossHandler | None]]) -> None:
        """Adds a change to training batches. It returns new inputs, and a loss handler or None."""
        self._on_inputs.append(change)

    def on_layer(self, layer: keras.Layer, handler: Handler, adds_noise: bool = True) -> None:
        """Adds noise to a layer, or with `adds_noise=False` takes its own away. See `around`."""

        def noted(*args: Any, **kwargs: Any) -> Any:
            self._has_run_layer = True
            return handler(*args, **kwargs)

        self.around(layer, noted)
        self.noisy[id(layer)] = adds_noise or self.noisy.get(id(layer), False)

    def around(self, layer: keras.Layer, handler: Handler) -> None:
        """Routes the layer's training passes through `handler(call, *args, **kwargs)`."""

        def hooked(call: Handler, /, *args: Any, **kwargs: Any) -> Any:
            if not self.mode.is_noisy or id(layer) in self.mode.muted:
                return call(*args, **kwargs)
            return handler(call, *args, **kwargs)

        self.route(layer, "quantized_call" if layer.quantization_mode else "call", hooked)
        self._hooked.add(id(layer))

    def mute_nested_calls(self, layers: list[keras.Layer]) -> None:
        """Keeps the hooks on each of these layers off while another of them calls it.

        A layer that is also inside `TimeDistributed` would otherwise get its noise twice there.
        """
        hooked = self._hooked & set(map(id, layers))
        for layer in layers:
            inside = hooked & set(map(id, walk(layer)[1:]))
            if inside:
                self.around(layer, functools.partial(self._run_muted, inside))

    def _run_muted(self, ids: set[int], call: Handler, /, *args: Any, **kwargs: Any) -> Any:
        with shadowed(self.mode, muted=self.mode.muted | ids):
            return call(*args, **kwargs)

    def keep_noise_out_of_checkpoints(self) -> None:
        """Exempts noisy layers from gradient checkpointing, which would draw a second mask."""
        affected = {id(self.model), *self._hooked}
        for layer in reversed(walk(self.model)):
            if id(layer) in affected or affected & set(map(id, children(layer))):
                affected.add(id(layer))
                self.shadow(layer, **no_checkpointing(layer))

    @contextlib.contextmanager
    def sampling(self) -> Iterator[None]:
        """Switches the layers' noise on in inference passes. The inputs are left as they are."""
        with shadowed(self.mode, is_noisy=True), self.suspended():
            yield

    def suspended(self) -> contextlib.AbstractContextManager[None]:
        """Makes the model's passes plain ones for a while, for code that only looks at it."""
        return shadowed(self, _is_suspended=True)

    @property
    def adds_noise(self) -> bool:
        return any(self.noisy.values()) or bool(self._on_inputs)

    @contextlib.contextmanager
    def installed(self) -> Iterator[None]:
        """Intercepts the model's own methods, which is how the hooks learn the mode."""
        handlers: dict[str, Handler] = {
            "call": self._forward,
            "compute_loss": self._loss,
            "train_step": functools.partial(self._step, True),
            "test_step": functools.partial(self._step, False),
        }
        with shadowed(self.model, **{_KEY: self}), contextlib.ExitStack() as stack:
            for name, handler in handlers.items():
                stack.enter_context(routed(self.model, name, handler))
            yield

    def _forward(self, call: Handler, /, *args: Any, **kwargs: Any) -> Any:
        if self._is_suspended or not self.model.built:
            return call(*args, **kwargs)
        mode = self.mode
        training = kwargs.get("training", inherited_training())
        # Keras passes no flag to a `call` that does not ask for one.
        mode.is_training = mode.in_train_step if training is None else bool(training)
        was_noisy, mode.is_noisy = mode.is_noisy, False
        try:
            if mode.is_training:
                return self._train(call, *args, **kwargs)
            return call(*args, **kwargs)
        finally:
            mode.is_noisy, mode.share = was_noisy, None

    def _train(self, call: Handler, /, *args: Any, **kwargs: Any) -> Any:
        mode = self.mode
        if not args:
            args = (kwargs.pop(next(iter(inspect.signature(call).parameters))),)
        inputs, loss_handlers = args[0], []
        self.before_pass(inputs)
        self._has_run_model = True
        for change in self._on_inputs:
            inputs, loss_handler = change(inputs)
            if loss_handler is not None:
                loss_handlers.append(loss_handler)
        mode.is_noisy = True
        outputs = call(inputs, *args[1:], **kwargs)
        mode.passes = (*mode.passes[-3:], (outputs, loss_handlers))
        return outputs

    def _loss(self, compute_loss: Handler, /, *args: Any, **kwargs: Any) -> Tensor:
        mode = self.mode
        given = dict(zip(("x", "y", "y_pred", "sample_weight", "training"), args), **kwargs)
        if not given.get("training", True):
            mode.is_training = False
        y_pred = given.get("y_pred")
        handlers = self._loss_handlers(y_pred) if mode.is_training else []
        if not handlers:
            return compute_loss(*args, **kwargs)
        self._has_scored = True
        options = {
            name: given[name] for name in given.keys() - {"x", "y", "y_pred", "sample_weight"}
        }

        def plain(x: Any, y: Any, sample_weight: Any) -> Tensor:
            return compute_loss(x, y, y_pred, sample_weight, **options)

        loss: Handler = plain
        for handler in handlers:
            loss = functools.partial(handler, loss, y_pred=y_pred)
        return loss(given.get("x"), given.get("y"), given.get("sample_weight"))

    def _loss_handlers(self, y_pred: Any) -> list[LossHandler]:
        """The loss handlers of the training pass that made `y_pred`, or else of the last pass."""
        passes = self.mode.passes
        for outputs, handlers in passes:
            if outputs is y_pred:
                return handlers
        return passes[-1][1] if passes else []

    def _step(self, is_training: bool, step: Handler, /, *args: Any, **kwargs: Any) -> Any:
        mode = self.mode
        mode.in_train_step = mode.is_training = mode.is_noisy = is_training
        try:
            result = step(*args, **kwargs)
        finally:
            mode.in_train_step = mode.is_training = mode.is_noisy = False
            mode.passes = ()
        if is_training:
            self.check_used()
        return result

    def check_used(self) -> None:
        """Raises if the model has been trained in a way that skipped the recipe."""
        name = self.model.name
        misses_layers = any(self.noisy.values()) and not self._has_run_layer
        misses_inputs = bool(self._on_inputs) and not self._has_run_model
        if misses_layers or misses_inputs or not self.is_applied:
            raise ValueError(
                f"The recipe never ran: '{name}' was trained without being called in training "
                "mode. Call it as `model(x, training=True)`."
            )
        if self.changes_labels and not self._has_scored:
            raise ValueError(
                f"The recipe changes the loss, but '{name}' was trained without `compute_loss`. "
                "Take the loss from `model.compute_loss(x, y, y_pred, sample_weight)`."
            )


def routed(item: Any, name: str, handler: Handler) -> contextlib.AbstractContextManager[None]:
    """Replaces a method by `handler(method, *args, **kwargs)` for a while, signature and all."""

    def change() -> contextlib.AbstractContextManager[None]:
        method = getattr(item, name)

        @functools.wraps(method)
        def stand_in(*args: Any, **kwargs: Any) -> Any:
            return handler(method, *args, **kwargs)

        return shadowed(item, **{name: stand_in})

    return _stacked(item, name, change)


@contextlib.contextmanager
def _stacked(item: Any, name: str, change: _Change) -> Iterator[None]:
    """Makes a change to an attribute, which can be undone before later changes to it are.

    Two models can share a layer, and their recipes can end in either order. So all changes to the
    attribute are undone, and those that still hold are made again.
    """
    key = id(item), name
    changes, made = _CHANGES.setdefault(key, ([], contextlib.ExitStack()))
    made.enter_context(change())
    changes.append(change)
    try:
        yield
    finally:
        made.close()
        changes.remove(change)
        for other in changes:
            made.enter_context(other())
        if not changes:
            del _CHANGES[key]
