"""The compiled sampling loop behind `predict_mc`."""

import contextlib
import dataclasses
import inspect
from typing import Any

import keras
import numpy as np
from keras import ops

from kerasreg._core.anatomy import has_graph, takes_training, walk
from kerasreg._core.graph import Values, lookup, replay, trace
from kerasreg._core.probe import Probe
from kerasreg._core.scopes import all_variables, intercepted, stateless
from kerasreg._core.tensors import Tensor, widen
from kerasreg.layers._parts.kinds import is_random
from kerasreg.layers._parts.random_layer import derive_seeds
from kerasreg.surgery.ensemble.model import Ensemble
from kerasreg.surgery.ensemble.spread import member_moments
from kerasreg.techniques.hooks import Hooks
from kerasreg.uncertainty.readings import readings


@dataclasses.dataclass(frozen=True)
class MonteCarloPrediction:
    """Statistics over the samples, each in the structure of the model's outputs.

    Attributes:
        mean: The mean output.
        std: Its standard deviation over the samples.
        entropy: A classifier's total uncertainty in nats: the entropy of its mean probabilities,
            summed over labels for sigmoid outputs. None for other outputs.
        mutual_information: The part of `entropy` that comes from the samples disagreeing.
    """

    mean: Any
    std: Any
    entropy: Any
    mutual_information: Any


class _CopyWithMask(keras.Layer):
    def __init__(self) -> None:
        super().__init__(dtype="float32", autocast=False)
        self.supports_masking = self.built = True
        self._saw_mask = False

    def call(self, x: Tensor, mask: Tensor = None) -> Tensor:
        self._saw_mask = mask is not None
        return ops.copy(x)

    def is_needed(self, x: Any) -> bool:
        """Whether `x` is a tensor that carries a mask."""
        if not ops.is_tensor(x):
            return False
        self(x)
        return self._saw_mask


class Sampler:
    """One compiled function that loops over the samples. The model keeps it for the next call."""

    @classmethod
    def of(cls, model: keras.Model) -> "Sampler":
        parts = walk(model)
        settings: list[Any] = [(id(p), p.trainable, vars(p).get("rate")) for p in parts]
        settings += [(id(getattr(model, "loss", None)), model.run_eagerly, model.jit_compile)]
        hooks = Hooks.of(model)
        settings += [tuple(map(id, model.variables)), hooks and dict(hooks.noisy)]
        cached = vars(model).get("_kerasreg_sampler")
        if cached is None or cached.settings != settings:
            # Straight into `vars`, so that Keras neither tracks nor saves it.
            cached = vars(model)["_kerasreg_sampler"] = cls(model, parts, settings)
        return cached

    def __init__(self, model: keras.Model, parts: list[keras.Layer], settings: Any) -> None:
        self.settings, self._model = settings, model
        self._hooks = Hooks.of(model)
        by_recipe = {} if self._hooks is None else self._hooks.noisy
        rerated = {id(p) for part in parts if by_recipe.get(id(part)) is False for p in walk(part)}
        self._own = {id(part) for part in parts if is_random(part)} - rerated
        self._random = self._own | {key for key, adds_noise in by_recipe.items() if adds_noise}
        has_members = isinstance(model, Ensemble)
        if not (self._random or has_members):
            raise ValueError(
                f"Model '{model.name}' has no dropout, noise or DropConnect, so every sample would "
                "be the same. Train it, and call `predict_mc`, inside "
                "`with kerasreg.recipe(model, dropout=0.2):`."
            )
        self._moded = [part for part in parts if takes_training(part)]
        self._seeds = [v for v in model.variables if v.name == "seed_generator_state"]
        self._graph = trace(model, inline=not by_recipe) if has_graph(model) else None
        self._readings = readings(model, self._graph)
        self._has_drawn = self._random != self._own
        self._copy = _CopyWithMask()
        self.probe = Probe(model, self._ask_members if has_members else self._sample)
        # Variables, so that another count or seed needs no new trace.
        self._count, *self._streams = (
            self.probe.add_weight(
                shape=shape, initializer="zeros", dtype=dtype, trainable=False, aggregation="none"
            )
            for shape, dtype in [((), "int"), *[(v.shape, v.dtype) for v in self._seeds]]
        )
        if self._graph is not None:
            inputs = self._graph.inputs
            # Converts and orders the inputs just as the model would.
            self._entry = keras.Model(inputs, keras.tree.flatten(inputs))
            self._split_graph()

    def _split_graph(self) -> None:
        assert self._graph is not None
        noisy: set[int] = set()
        self._once, self._repeated = [], []
        for node in self._graph.nodes:
            inside = walk(node.operation) if isinstance(node.operation, keras.Layer) else []
            if self._random & set(map(id, inside)) or noisy & set(map(id, node.inputs)):
                noisy.update(map(id, node.outputs))
                self._repeated.append(node)
            else:
                self._once.append(node)

    def reset(self, samples: int, seed: int) -> None:
        self.torch_seed, *starts = derive_seeds(seed, len(self._streams) + 1)
        self._count.assign(samples)
        for stream, start in zip(self._streams, starts):
            stream.assign([start, 0])

    def _set_mode(self, layer: keras.Layer, call: Any, *args: Any, **kwargs: Any) -> Tensor:
        """Each layer is told its own mode, so none can leak to the next."""
        is_noisy = id(layer) in self._own
        self._has_drawn |= is_noisy
        if len(args) <= 1:  # Then `training` is not among them, and binding is slow.
            return call(*args, **{**kwargs, "training": is_noisy})
        bound = inspect.signature(call).bind(*args, **kwargs)
        bound.arguments["training"] = is_noisy
        return call(*bound.args, **bound.kwargs)

    def _ask_members(self, x: Any) -> list[dict[str, Tensor]]:
        with stateless(all_variables(self._model)):
            outputs = self._model(x, training=False)
            self._structure = keras.tree.map_structure(lambda _: 0, outputs)
            return [
                member_moments(self._model, output, self._readings[index])
                for index, output in enumerate(keras.tree.flatten(outputs))
            ]

    def _sample(self, x: Any) -> list[dict[str, Tensor]]:
        graph, variables = self._graph, all_variables(self._model)
        shared: Values = {}
        masked: list[int] = []

        def draw(streams: list[Tensor]) -> tuple[list[Tensor], list[Tensor]]:
            seeds = dict(zip(map(id, self._seeds), streams))
            with stateless(variables, seeds):
                if graph is None:
                    outputs = self._model(x, training=False)
                else:
                    # Attention removes the mask from its query, and the next sample needs it.
                    values = shared | {key: self._copy(shared[key]) for key in masked}
                    outputs = lookup(graph.outputs, replay(self._repeated, values))
                self._structure = keras.tree.map_structure(lambda _: 0, outputs)
                after = [ops.convert_to_tensor(v.value) for v in self._seeds]
            return [widen(output) for output in keras.tree.flatten(outputs)], after

        def add(index: Tensor, carry: Any) -> Any:
            outputs, streams = draw(carry[1])
            pairs = zip(carry[0], self._terms(outputs, origins))
            return [{k: total[k] + terms[k] for k in total} for total, terms in pairs], streams

        recipe = contextlib.nullcontext() if self._hooks is None else self._hooks.sampling()
        with recipe, intercepted(self._moded, self._set_mode):
            if graph is not None:
                with stateless(variables):
                    shared = replay(self._once, graph.bind(self._entry(x)))
                    used = {id(t) for node in self._repeated for t in node.inputs} & shared.keys()
                    masked = [key for key in used if self._copy.is_needed(shared[key])]
            origins, streams = draw([ops.convert_to_tensor(v.value) for v in self._streams])
            if not self._has_drawn:
                raise ValueError(
                    f"Model '{self._model.name}' skips its random layers outside training. Call "
                    "them unconditionally, not under `if training:`."
                )
            count = ops.cast(ops.convert_to_tensor(self._count.value), "int32")
            totals, streams = ops.fori_loop(1, count, add, (self._terms(origins, origins), streams))
        for variable, value in zip(self._streams, streams):
            variable.assign(value)
        return [
            {"origin": origin, **{k: v / ops.cast(count, v.dtype) for k, v in total.items()}}
            for origin, total in zip(origins, totals)
        ]

    def _terms(self, outputs: list[Tensor], origins: list[Tensor]) -> list[dict[str, Tensor]]:
        """What one sample adds to the sums. Measuring from the first sample avoids cancellation."""
        terms = []
        for index, (output, origin) in enumerate(zip(outputs, origins)):
            shift = output - origin
            probability = self._readings[index].probabilities(output)
            entropy = self._readings[index].entropy(ops, probability)
            terms.append(
                {
                    "shift": shift,
                    "square": shift * shift,
                    "probability": probability,
                    "entropy": entropy,
                }
            )
        return terms

    def summarise(self, moments: list[dict[str, np.ndarray]]) -> MonteCarloPrediction:
        rows = []
        for index, moment in enumerate(moments):
            std = np.sqrt(np.maximum(moment["square"] - moment["shift"] ** 2, 0))
            entropy = information = None
            reading = self._readings[index]
            if reading.fits(moment["probability"]):
                entropy = reading.entropy(np, moment["probability"])
                information = np.maximum(entropy - moment["entropy"], 0)
            rows.append((moment["origin"] + moment["shift"], std, entropy, information))
        fields = (keras.tree.pack_sequence_as(self._structure, list(c)) for c in zip(*rows))
        return MonteCarloPrediction(*fields)
