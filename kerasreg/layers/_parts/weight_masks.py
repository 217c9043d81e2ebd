"""Products with a masked kernel, without building a batch x inputs x units mask.

Each weight draws a uniform `U`, and each example and input a phase `c` in `0..K-1`. The example
drops the weight when `U` lies in the arc of length `rate` that starts at `c / K` on the unit
circle. Its mask is exactly independent Bernoulli, and one product per phase serves the batch.

In a large kernel, a block of inputs shares its phase. Each product then takes only the examples in
its phase, so all of them together do the arithmetic of one.
"""

import math
from collections.abc import Callable, Iterator

import keras
import numpy as np
from keras import ops

from kerasreg._core.scopes import keeping_updates
from kerasreg._core.tensors import Tensor
from kerasreg.layers._parts.random_layer import RandomLayer, per_example_shape

MAX_CORRELATION = 0.17
MAX_PHASES = 6
_PLACE_BITS = 15
_PLACES = 2**_PLACE_BITS
# With fewer inputs or units, sorting the examples costs more than it saves.
_LARGE_SIDE = 512
# An example has `phases ** _BLOCKS` masks to draw from at each step. More blocks are slower.
_BLOCKS = 4
# Past this many masked weights, taking the blocks one by one is faster than all at once.
_WEIGHTS_AT_ONCE = 2**22


def mask_correlation(rate: float, phases: int) -> float:
    """The correlation between two examples' masks."""
    fraction = (phases * rate) % 1
    return fraction * (1 - fraction) / (phases**2 * rate * (1 - rate))


def phase_count(rate: float) -> int:
    """The fewest phases that keep examples nearly uncorrelated."""
    enough = (k for k in range(2, MAX_PHASES) if mask_correlation(rate, k) <= MAX_CORRELATION)
    return next(enough, MAX_PHASES)


def phase_masks(
    layer: RandomLayer,
    shape: tuple[int, ...],
    rate: float,
    phases: int,
    dtype: str,
    at_once: bool = False,
) -> Iterator[Tensor]:
    """The mask of each phase or, `at_once`, one tensor with all of them along `shape[-3]`.

    Drawing is what masks cost most, so one draw gives two weights their places on the circle. The
    arc is rounded to whole places at random, which keeps the rate exact and two weights'
    covariance under 3e-10: far below the rounding of a float32 draw.
    """
    rows, columns = math.prod(shape[:-1]), math.prod(shape[-1:])
    half_shape = ((rows + 1) // 2, columns)
    draws = keras.random.randint(half_shape, 0, _PLACES**2, seed=layer.seed_generator)
    halves = (draws, ops.right_shift(draws, _PLACE_BITS))
    places = ops.concatenate([ops.cast(half, "int16") for half in halves])
    places = places[:rows] if rows % 2 else places
    whole, fraction = divmod(rate * _PLACES, 1)
    last_dropped = ops.cast(layer.uniform(()) < fraction, "int16") + (int(whole) - 1)
    if len(shape) != 2:
        places = ops.reshape(places, shape)
    starts = [phase * _PLACES // phases for phase in range(phases)]
    if at_once:
        turns = [places - ops.convert_to_tensor(np.array(starts, "int16")[:, None, None])]
    else:
        turns = [places - start if start else places for start in starts]
    for turned in turns:
        yield ops.cast((turned & (_PLACES - 1)) > last_dropped, dtype)


def drop_weights(layer: RandomLayer, weights: Tensor, rate: float) -> Tensor:
    """The weights under one mask, scaled to keep their mean."""
    weights = ops.convert_to_tensor(weights)
    shape, dtype = tuple(weights.shape), keras.backend.standardize_dtype(weights.dtype)
    if rate == 0.5:
        return weights * layer.coin_flips(shape, (0, 2), dtype)
    (mask,) = phase_masks(layer, shape, rate, 1, dtype)
    return weights * (mask * (1 / (1 - rate)))


def masked_affine(
    layer: RandomLayer,
    x: Tensor,
    dense: keras.layers.Dense,
    rate: float,
    per_example: bool = True,
    drop_bias: bool = True,
) -> Tensor:
    """`x @ kernel + bias` of `dense` under DropConnect, with masks that `layer` draws."""
    kernel = ops.convert_to_tensor(dense.kernel)
    if per_example:
        product = _per_example_product(layer, x, kernel, rate)
    else:
        product = ops.matmul(x, drop_weights(layer, kernel, rate))
    if dense.bias is None:
        return product
    bias = ops.convert_to_tensor(dense.bias)
    if drop_bias:
        shape = per_example_shape(x, dense.units) if per_example else (dense.units,)
        dtype = keras.backend.standardize_dtype(bias.dtype)
        bias = layer.keep_mask(shape, rate, dtype) * (bias * (1 / (1 - rate)))
    return product + bias


def _per_example_product(layer: RandomLayer, x: Tensor, kernel: Tensor, rate: float) -> Tensor:
    """`x[b] @ (kernel * mask[b]) / (1 - rate)`, with a mask for each example `b`."""
    shape, dtype = tuple(kernel.shape), keras.backend.standardize_dtype(x.dtype)
    phase_shape = per_example_shape(x, shape[0])
    if rate == 0.5:
        # The two phases' masks are complements, so one sign per weight describes both.
        flipped = x * layer.coin_flips(phase_shape, (-1, 1), dtype)
        noise = ops.matmul(flipped, kernel * layer.coin_flips(shape, (-1, 1), dtype))
        return ops.matmul(x, kernel) + noise

    phases = phase_count(rate)
    # Across devices, the sorting would move examples from one to another.
    if phases > 2 and min(shape) >= _LARGE_SIDE and keras.distribution.distribution() is None:
        return _product_by_blocks(layer, x, kernel, rate, phases) * (1 / (1 - rate))
    phase = ops.floor(layer.uniform(phase_shape) * phases)
    total = 0.0
    for c, mask in enumerate(phase_masks(layer, shape, rate, phases, dtype)):
        total += ops.matmul(x * ops.cast(phase == c, dtype), kernel * mask)
    return total * (1 / (1 - rate))


def _product_by_blocks(
    layer: RandomLayer, x: Tensor, kernel: Tensor, rate: float, phases: int
) -> Tensor:
    """The unscaled product with a large kernel, in which a block of inputs shares its phase."""
    padding = -kernel.shape[0] % _BLOCKS
    if padding:
        x = ops.pad(x, [*[(0, 0)] * (len(x.shape) - 1), (0, padding)])
        kernel = ops.pad(kernel, [(0, padding), (0, 0)])
    if phases * math.prod(kernel.shape) <= _WEIGHTS_AT_ONCE:
        return _dealt_product(layer, x, kernel, rate, phases, _BLOCKS)
    total = 0.0
    for inputs, weights in zip(ops.split(x, _BLOCKS, axis=-1), ops.split(kernel, _BLOCKS)):
        total += _dealt_product(layer, inputs, weights, rate, phases, 1)
    return total


def _dealt_product(
    layer: RandomLayer, x: Tensor, kernel: Tensor, rate: float, phases: int, blocks: int
) -> Tensor:
    """The unscaled product, with each block's examples shuffled and dealt evenly to the phases."""
    dtype, (examples, *middle, _) = keras.backend.standardize_dtype(x.dtype), ops.shape(x)
    width, units = kernel.shape[0] // blocks, kernel.shape[1]
    hand = (examples + phases - 1) // phases
    block = ops.convert_to_tensor(np.arange(blocks, dtype="int32")[:, None])
    shuffles = ops.argsort(layer.uniform((blocks, phases * hand)), axis=1)

    # A row for each example and block. The last example fills up the hands.
    if middle:
        x = ops.moveaxis(ops.reshape(x, (examples, *middle, blocks, width)), -2, 1)
    rows = ops.reshape(x, (examples * blocks, *middle, width))
    rows = ops.take(rows, ops.minimum(shuffles, examples - 1) * blocks + block, axis=0)

    if blocks == 1:
        masks = phase_masks(layer, (width, units), rate, phases, dtype)
        kernels = ops.stack([kernel * mask for mask in masks])[None]
    else:
        shape = (blocks, 1, width, units)
        (mask,) = phase_masks(layer, shape, rate, phases, dtype, at_once=True)
        kernels = ops.reshape(kernel, shape) * mask
    products = ops.matmul(ops.reshape(rows, (blocks, phases, -1, width)), kernels)
    products = ops.reshape(products, (blocks * phases * hand, *middle, units))
    # The copies of the last example are left behind.
    ways_back = ops.argsort(shuffles, axis=1)[:, :examples] + block * (phases * hand)
    return ops.sum(ops.take(products, ways_back, axis=0), axis=0)


def run_masked(
    source: RandomLayer,
    layer: keras.Layer,
    weights: list[keras.Variable],
    rate: float,
    run: Callable[[], Tensor],
    add_loss: Callable[[Tensor], None],
) -> Tensor:
    """The result of `run` while these weights of `layer` are under one mask each."""
    # Not a comprehension, where `torch.compile` fails on `id`.
    masked = {}
    for weight in weights:
        masked[id(weight)] = drop_weights(source, weight, rate)
    with keeping_updates(layer, masked) as scope:
        outputs = run()
    for loss in scope.losses:
        if scope.original_scope is None:
            add_loss(loss)
        elif scope.original_scope.collect_losses:
            # The inner layer still claims this tensor, so `add_loss` would count it twice.
            scope.original_scope.add_loss(loss)
    return outputs
