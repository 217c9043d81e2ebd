"""Properties over arbitrary rates, shapes and configs."""

import json

import keras
import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st
from support import normal, numpy

from kerasreg import layers, regularizers
from kerasreg.layers._parts.weight_masks import mask_correlation, phase_count

rates = st.floats(0, 0.99) | st.just(0.5)
shapes = st.lists(st.integers(1, 4), min_size=2, max_size=4)


@given(st.floats(0.1, 0.9))
def test_four_phases_keep_examples_nearly_uncorrelated(rate):
    phases = phase_count(rate)
    # Two arcs of the unit circle, a uniformly random number of phases apart.
    distances = np.minimum(np.arange(phases), phases - np.arange(phases)) / phases
    both = np.maximum(rate - distances, 0) + np.maximum(rate - (1 - distances), 0)
    correlation = (both.mean() - rate**2) / (rate * (1 - rate))
    assert abs(correlation - mask_correlation(rate, phases)) < 1e-9
    assert phases <= 4
    assert correlation <= 0.17 + 1e-9


@settings(max_examples=15)
@given(rates, shapes, st.integers(1, 9), st.sampled_from(["example", "batch"]), st.booleans())
def test_outputs_are_scaled_sums_of_kept_weights(rate, shape, units, sampling, use_bias):
    ones = {"kernel_initializer": "ones", "bias_initializer": "ones"}
    layer = layers.DropConnectDense(units, rate, sampling=sampling, use_bias=use_bias, **ones)
    config = json.loads(json.dumps(keras.saving.serialize_keras_object(layer)))
    layer = keras.saving.deserialize_keras_object(config)
    kept = numpy(layer(np.ones(shape, "float32"), training=True)) * (1 - rate)
    assert kept.shape == (*shape[:-1], units)
    np.testing.assert_allclose(kept, kept.round().clip(0, shape[-1] + use_bias), atol=1e-4)


@settings(max_examples=15)
@given(rates, shapes, st.sampled_from([layers.VanillaDropout, layers.StochasticDepth]))
def test_a_kept_unit_has_the_inference_value_over_its_chance(rate, shape, cls):
    layer, x = cls(rate), normal(*shape)
    trained, predicted = numpy(layer(x, training=True)), numpy(layer(x))
    kept = trained != 0
    np.testing.assert_allclose(trained[kept] * (1 - rate), predicted[kept], rtol=1e-5)


@settings(max_examples=15)
@given(st.floats(1e-6, 1e3), st.sampled_from([0, 0.25, 0.9, 1]), shapes)
def test_elastic_net_is_keras_l1l2_with_half_the_l2(strength, ratio, shape):
    w = keras.ops.convert_to_tensor(normal(*shape))
    stock = keras.regularizers.L1L2(strength * ratio, strength * (1 - ratio) / 2)
    ours = regularizers.ElasticNet(strength, ratio)
    np.testing.assert_allclose(numpy(ours(w)), numpy(stock(w)), rtol=1e-5)
