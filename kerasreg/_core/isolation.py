"""Lets us read a stream that `fit` reads too, without changing the batches that `fit` gets."""

import contextlib
import inspect
import math
import random
import sys
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import keras
import numpy as np

from kerasreg._core import keras_internals
from kerasreg._core.anatomy import distinct, seed_states
from kerasreg._core.data import is_stream, stream_length

# A `tf.data` dataset's description includes the arrays that it was made from.
_MOST_BYTES_DESCRIBED = 256 * 1024**2
# How far inside a stream to look for random generators, and in containers of what length.
_SEARCH_DEPTH = 5
_SEARCH_LENGTH = 64


def for_another_reader(stream: Any, steps: int | None, is_training: bool) -> Any:
    """The stream or a copy, to read beside a `fit` that takes `steps` batches of it, or all.

    None if reading it could take batches away from `fit`. Training data is guarded more closely:
    no generator of unknown length is run, and no cache is filled, as neither can be undone.
    """
    if isinstance(stream, Iterator):
        return None
    length = stream_length(stream)
    is_finite = length not in (None, math.inf)
    # What `fit` reads to its end in every epoch must start afresh for each reader.
    is_read_whole = length is None and not steps
    is_generator_safe = is_finite or (is_read_whole and not is_training)
    if not _is_tf_dataset(stream):
        # Grain's datasets hold no state.
        return stream if is_generator_safe or type(stream).__module__.startswith("grain.") else None
    graph = _graph_of(stream)
    if graph is None:
        lengths = map(stream_length, keras_internals.dataset_stages(stream))
        return stream if is_finite or is_read_whole or None not in lengths else None
    operations = {node.op for function in graph.library.function for node in function.node_def}
    if "GeneratorDataset" in operations and not is_generator_safe:
        return None
    if is_training:
        _bypass_caches(graph)
    return _with_own_shuffles(stream, graph)


def _is_tf_dataset(stream: Any) -> bool:
    tf = sys.modules.get("tensorflow")
    return tf is not None and isinstance(stream, tf.data.Dataset)


def _graph_of(dataset: Any) -> Any:
    """TensorFlow's description of a dataset. None if it has none, or that would be large."""
    import tensorflow as tf

    try:
        if _array_bytes(dataset) > _MOST_BYTES_DESCRIBED:
            return None
        serialized = tf.raw_ops.DatasetToGraphV2(
            input_dataset=tf.data.experimental.to_variant(dataset),
            external_state_policy=tf.data.experimental.ExternalStatePolicy.IGNORE.value,
        )
    except Exception:
        return None
    return tf.compat.v1.GraphDef.FromString(serialized.numpy())


def _array_bytes(dataset: Any) -> int:
    """About how large the arrays are that a dataset was made from. A string counts as 256 bytes."""
    stages = keras_internals.dataset_stages(dataset)
    sources = [stage for stage in stages if len(keras_internals.dataset_stages(stage)) == 1]
    return sum(
        max(int(source.cardinality()), 1)
        * math.prod(length or 1 for length in getattr(spec, "shape", ()))
        * (256 if spec.dtype.name == "string" else spec.dtype.size)
        for source in sources
        for spec in keras.tree.flatten(source.element_spec)
    )


def _bypass_caches(graph: Any) -> None:
    sources = {
        node.name: node.input[0] for node in graph.node if node.op.startswith("CacheDataset")
    }
    for node in graph.node:
        node.input[:] = [sources.get(name, name) for name in node.input]


def _with_own_shuffles(dataset: Any, graph: Any) -> Any:
    """A copy of the dataset. Each pass over the original would use up one of its shuffles."""
    import tensorflow as tf

    seeds = graph.node.add(name="own_seeds", op="DummySeedGenerator")
    for node in graph.node:
        if node.op == "ShuffleDatasetV3":
            node.input[-1] = seeds.name
    try:
        variant = tf.raw_ops.DatasetFromGraph(graph_def=graph.SerializeToString())
    except tf.errors.OpError:
        return dataset
    return tf.data.experimental.from_variant(variant, dataset.element_spec)


def generators_in(streams: Iterable[Any]) -> list[Any]:
    """The random generators that these streams hold, or that their `__getitem__` names."""
    found, level = [], [stream for stream in streams if is_stream(stream)]
    for _ in range(_SEARCH_DEPTH):
        found += [item for item in level if _is_generator(item)]
        level = distinct(p for item in level if not _is_generator(item) for p in _parts_of(item))
    return distinct(found)


def _is_generator(item: Any) -> bool:
    kinds = np.random.Generator, np.random.RandomState, keras.random.SeedGenerator, keras.Layer
    is_torch = isinstance(item, getattr(sys.modules.get("torch"), "Generator", ()))
    return is_torch or isinstance(item, kinds) or type(item) is random.Random


def _parts_of(item: Any) -> list[Any]:
    if isinstance(item, dict | list | tuple):
        parts = item.values() if isinstance(item, dict) else item
        return list(parts) if len(item) <= _SEARCH_LENGTH else []
    if inspect.ismodule(item) or isinstance(item, type) or _is_tf_dataset(item):
        return []
    parts = list(getattr(item, "__dict__", {}).values())
    getter = getattr(type(item), "__getitem__", None)
    # It raises for a function that is not Python's, or that names a variable without a value.
    with contextlib.suppress(TypeError, ValueError):
        named = inspect.getclosurevars(getter)  # type: ignore[arg-type]
        parts += [
            x for x in (*named.globals.values(), *named.nonlocals.values()) if _is_generator(x)
        ]
    return parts


@contextlib.contextmanager
def rewound(generators: Iterable[Any]) -> Iterator[None]:
    """Puts the generators that `generators_in` found back as they were."""
    with contextlib.ExitStack() as stack:
        for generator in generators:
            stack.callback(_rewinder(generator))
        yield


def _rewinder(generator: Any) -> Callable[[], Any]:
    """A function that takes the generator back to the state that it has now."""
    if isinstance(generator, np.random.Generator):
        bits = generator.bit_generator.state
        return lambda: setattr(generator.bit_generator, "state", bits)
    if isinstance(generator, random.Random):
        python_state = generator.getstate()
        return lambda: generator.setstate(python_state)
    if isinstance(generator, keras.Layer | keras.random.SeedGenerator):
        seeds = seed_states(generator) if isinstance(generator, keras.Layer) else [generator.state]
        values = [seed.numpy() for seed in seeds]
        return lambda: [seed.assign(value) for seed, value in zip(seeds, values)]
    state = generator.get_state()
    return lambda: generator.set_state(state)
