"""A trial's arguments, as changes to a model and as the code that makes those changes."""

import contextlib
import dataclasses
from typing import Any

import keras

from kerasreg.surgery.recipe import recipe
from kerasreg.surgery.regularize import regularize
from kerasreg.techniques.edits import CannotCopy
from kerasreg.techniques.learning_rate import set_rate

# Studies stored by release 0.2.0 hold augmentation by name, such as "shift and flip".
_NAMED_MOVES = {"shift": ("RandomTranslation", (0.1, 0.1)), "flip": ("RandomFlip", ("horizontal",))}

ONLY_IN_A_COPY = ("ensemble", "normalization", "dropconnect_inference")
_ONLY_IN_A_RECIPE = ("mixup", "cutmix")


@dataclasses.dataclass(frozen=True)
class Plan:
    """How one trial changes a new model.

    `regularize` makes a copy with the `params` that it takes, and `recipe` adds the rest. With
    `in_place`, no copy is made and `recipe` gets them all.

    A study stores plain values. So `params` holds augmentation as a list of code, and `moves` has
    the serialised layer for each piece of code.
    """

    params: dict[str, Any]
    seed: int
    in_place: bool = False
    moves: dict[str, Any] | None = None

    def _for_copy(self) -> dict[str, Any]:
        if self.in_place:
            return {}
        return {k: v for k, v in self.params.items() if k not in _ONLY_IN_A_RECIPE}

    def _for_recipe(self) -> dict[str, Any]:
        left_out = {*self._for_copy(), "learning_rate"}
        return {k: v for k, v in self.params.items() if k not in left_out}

    def arguments(self) -> dict[str, Any]:
        """The arguments of `regularize`, or of `recipe` if the model is trained in place."""
        return self._with_layers(self._for_recipe() if self.in_place else self._for_copy())

    def prepare(self, model: keras.Model) -> tuple[Plan, keras.Model]:
        """The model to train, and the plan that was followed: in place if no copy can be made."""
        if self._for_copy():
            try:
                return self, regularize(model, **self.arguments(), seed=self.seed)
            except CannotCopy:
                if any(name in self.params for name in ONLY_IN_A_COPY):
                    raise
                return dataclasses.replace(self, in_place=True).prepare(model)
        if "learning_rate" in self.params:
            set_rate(model, self.params["learning_rate"])
        return self, model

    def training(self, model: keras.Model) -> contextlib.AbstractContextManager[Any]:
        if not self._for_recipe():
            return contextlib.nullcontext()
        return recipe(model, **self._with_layers(self._for_recipe()), seed=self.seed, verbose=0)

    def code(self, input_shape: tuple[int | None, ...] | None = None) -> str:
        """The plan as Python, which first builds the model if it needs an `input_shape`."""
        lines = []
        if self.in_place and "learning_rate" in self.params:
            lines.append(f"model.optimizer.learning_rate = {self.params['learning_rate']!r}")
        elif not self.in_place:
            lines += [f"model.build({input_shape})"] if input_shape else []
            call = self._call("regularize", self._for_copy())
            lines.append(f"model = {call}" if lines or self._for_recipe() else call)
        if self._for_recipe():
            lines += [f"with {self._call('recipe', self._for_recipe())}:", "    model.fit(...)"]
        return "\n".join(lines) or "model"

    def _with_layers(self, params: dict[str, Any]) -> dict[str, Any]:
        """The arguments, with new layers for the augmentation."""
        if "augmentation" not in params:
            return params
        if self.moves is None:
            layers = [getattr(keras.layers, c)(*args) for c, args in _named(params["augmentation"])]
        else:
            configs = (self.moves[code] for code in params["augmentation"])
            layers = list(map(keras.saving.deserialize_keras_object, configs))
        return {**params, "augmentation": layers}

    def _call(self, function: str, params: dict[str, Any]) -> str:
        words = [f"{name}={_as_code(name, value)}" for name, value in params.items()]
        words += [f"seed={self.seed}"] if params else []
        return f"kerasreg.{function}({', '.join(['model', *words])})"


def label(params: dict[str, Any]) -> str:
    return ", ".join(f"{name}={_as_code(name, v)}" for name, v in params.items()) or "unchanged"


def _as_code(name: str, value: Any) -> str:
    if name != "augmentation":
        return repr(value)
    if isinstance(value, str):
        value = [f"keras.layers.{c}({', '.join(map(repr, args))})" for c, args in _named(value)]
    return f"[{', '.join(value)}]"


def _named(augmentation: str) -> list[Any]:
    return [_NAMED_MOVES[name] for name in augmentation.split(" and ")]
