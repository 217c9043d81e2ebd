"""The compiled sampling loop behind `predict_mc`, which a model keeps for its next call."""

import numbers
import types
from typing import Any

import keras
from keras import ops

from kerasreg._core.anatomy import has_graph, seed_states, walk
from kerasreg._core.graph import trace
from kerasreg._core.keras_internals import rate_attributes
from kerasreg._core.probe import Probe
from kerasreg._core.scopes import all_variables, discarding_updates
from kerasreg._core.tensors import Tensor, widen
from kerasreg.layers._parts.random_layer import derive_seeds
from kerasreg.surgery.ensemble.model import Ensemble, member_moments
from kerasreg.techniques.hooks import Hooks
from kerasreg.uncertainty import moments
from kerasreg.uncertainty.passes import Noise, Passes, stacked
from kerasreg.uncertainty.readings import readings

Sums = list[dict[str, Tensor]]

_KEY = "_kerasreg_sampler"
_SETTING_TYPES = (numbers.Number, str, types.FunctionType)
# Set by `fit`, `evaluate` and `predict` as they go.
_BOOKKEEPING = ("_", "stop_", "train_function", "test_function", "predict_function")


class Sampler:
    """Draws the samples of one model, and averages `moments.terms` over them.

    `probe` predicts those averages for each flattened output. `structure` is how the model nests
    its outputs.
    """

    def __init__(self, model: keras.Model) -> None:
        self._model, self._noise = model, Noise(model)
        has_members = isinstance(model, Ensemble)
        if not (self._noise.is_in(model) or has_members):
            raise ValueError(
                f"Model '{model.name}' has no dropout, noise or DropConnect, so every sample would "
                "be the same. Train it, and call `predict_mc`, inside "
                "`with kerasreg.recipe(model, dropout=0.2):`."
            )
        graph = trace(model, inline=not self._noise.has_recipe) if has_graph(model) else None
        self._passes = Passes(model, graph, self._noise)
        self._seeds = seed_states(model)
        self.readings = readings(model, graph)
        self.structure: Any = None
        self.probe = Probe(model, self._ask_members if has_members else self._sample)
        # Variables, so that another count or seed needs no new trace.
        self._count = self._add_variable((), "int")
        self._streams = [self._add_variable(seed.shape, seed.dtype) for seed in self._seeds]

    def reset(self, samples: int, seed: int) -> None:
        self.torch_seed, *starts = derive_seeds(seed, len(self._streams) + 1)
        self._count.assign(samples)
        for stream, start in zip(self._streams, starts):
            stream.assign([start, 0])

    def _add_variable(self, shape: tuple[int, ...], dtype: str) -> keras.Variable:
        return self.probe.add_weight(
            shape=shape, initializer="zeros", dtype=dtype, trainable=False, aggregation="none"
        )

    def _flatten(self, outputs: Any) -> list[Tensor]:
        if self.structure is None:
            self.structure = keras.tree.map_structure(lambda _: 0, outputs)
        return keras.tree.flatten(outputs)

    def _ask_members(self, x: Any) -> Sums:
        with discarding_updates(all_variables(self._model)):
            outputs = self._flatten(self._model(x, training=False))
            return [
                member_moments(self._model, output, self.readings[index])
                for index, output in enumerate(outputs)
            ]

    def _sample(self, x: Any) -> Sums:
        variables = all_variables(self._model)

        def draw(streams: list[Tensor], copies: int) -> tuple[list[Tensor], list[Tensor]]:
            with discarding_updates(variables, dict(zip(map(id, self._seeds), streams))):
                outputs = self._flatten(run(copies))
                streams = [ops.convert_to_tensor(seed.value) for seed in self._seeds]
            return [widen(output) for output in outputs], streams

        def add(carry: tuple[Sums, list[Tensor]], copies: int) -> tuple[Sums, list[Tensor]]:
            totals, streams = carry
            outputs, streams = draw(streams, copies)
            pairs = zip(totals, self._terms(outputs, origins, copies))
            return [{key: total[key] + new[key] for key in total} for total, new in pairs], streams

        with self._noise.switched_on():
            run, most_copies = self._passes.prepare(x)
            origins, streams = draw([ops.convert_to_tensor(v.value) for v in self._streams], 1)
            self._noise.check_drawn()
            count = ops.cast(ops.convert_to_tensor(self._count.value), "int32")
            carry = self._terms(origins, origins, 1), streams
            if most_copies == 1:
                carry = ops.fori_loop(1, count, lambda _, carry: add(carry, 1), carry)
            else:
                for done in range(1, int(count), most_copies):
                    carry = add(carry, min(most_copies, int(count) - done))
        totals, streams = carry
        for variable, value in zip(self._streams, streams):
            variable.assign(value)
        return [
            {"origin": origin, **{k: v / ops.cast(count, v.dtype) for k, v in total.items()}}
            for origin, total in zip(origins, totals)
        ]

    def _terms(self, outputs: list[Tensor], origins: list[Tensor], copies: int) -> Sums:
        """What a pass adds to each output's sums."""
        sums = []
        for index, (output, origin) in enumerate(zip(outputs, origins)):
            terms = moments.terms(output, stacked(origin, copies), self.readings[index])
            if copies > 1:
                shapes = {key: (copies, -1, *term.shape[1:]) for key, term in terms.items()}
                terms = {k: ops.sum(ops.reshape(terms[k], shapes[k]), axis=0) for k in terms}
            sums.append(terms)
        return sums


def sampler_of(model: keras.Model) -> Sampler:
    """The sampler of the last call, or a new one if the model has changed since."""
    settings = _settings(model)
    cached = vars(model).get(_KEY)
    if cached is None or cached[0] != settings:
        # Straight into `vars`, so that Keras neither tracks nor saves it.
        cached = vars(model)[_KEY] = settings, Sampler(model)
    return cached[1]


def _settings(model: keras.Model) -> list[Any]:
    """Everything about the model that a traced function would not see change."""
    hooks = Hooks.of(model)
    return [
        [(id(part), part.trainable, _attributes(part)) for part in walk(model)],
        list(map(id, model.variables)),
        (id(getattr(model, "loss", None)), model.run_eagerly, model.jit_compile),
        hooks and (hooks, dict(hooks.noisy)),
    ]


def _attributes(layer: keras.Layer) -> dict[str, Any]:
    """Plain values such as `rate`, `stddev` and `activation`, which a user may have changed."""
    return rate_attributes(layer) | {
        name: value
        for name, value in vars(layer).items()
        if not name.startswith(_BOOKKEEPING)
        and (isinstance(value, _SETTING_TYPES) or name == "noise_shape")
    }
