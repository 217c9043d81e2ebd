import keras
import numpy as np
import pytest
from keras import ops
from support import BACKEND, gradients, normal, numpy

from kerasreg.layers import DropConnectDense

SAMPLINGS = ["example", "batch", "gaussian"]
MODES = [
    *[({"sampling": sampling}, True) for sampling in SAMPLINGS],
    ({"sampling": "example", "rate": 0.3}, True),
    ({"inference": "mean"}, False),
    ({"inference": "gaussian"}, False),
    ({"inference": "gaussian", "inference_samples": 16}, False),
]


@pytest.fixture(autouse=True)
def large_from_256(monkeypatch):
    """Lets smaller, quicker kernels take the path of large ones."""
    monkeypatch.setattr("kerasreg.layers._parts.weight_masks._LARGE_SIDE", 256)


def layer_with(kernel, bias=None, **options):
    layer = DropConnectDense(kernel.shape[1], use_bias=bias is not None, seed=1, **options)
    layer.build((None, kernel.shape[0]))
    layer.set_weights([kernel] if bias is None else [kernel, bias])
    return layer


def drawn_masks(rate, calls, batch, inputs=6, units=37, **options):
    """Masks by call, example, input and unit, read off through one-hot steps of a sequence."""
    layer = layer_with(np.ones((inputs, units)), rate=rate, **options)
    x = np.tile(np.eye(inputs, dtype="float32"), (batch, 1, 1))
    masks = np.array([numpy(layer(x, training=True)) for _ in range(calls)]) * (1 - rate)
    np.testing.assert_allclose(masks, masks.round(), atol=1e-5)
    return masks.round()


def literal(x, kernel, bias, rate, rng):
    """The paper's method, with its batch x inputs x units mask."""
    mask = (rng.random((len(x), *kernel.shape)) >= rate) / (1 - rate)
    bias_mask = (rng.random((len(x), len(bias))) >= rate) / (1 - rate)
    return np.einsum("bi,io,bio->bo", x, kernel, mask) + bias * bias_mask, mask, bias_mask


@pytest.mark.parametrize("rate", [0.02, 0.1, 0.25, 0.37, 0.5, 0.8, 0.95])
def test_each_examples_mask_is_independent_bernoulli(rate):
    masks = drawn_masks(rate, calls=150, batch=1, units=200)
    first = masks[:, 0]
    assert set(np.unique(masks)) == {0, 1}
    assert abs(1 - first.mean() - rate) < 4 * np.sqrt(rate * (1 - rate) / first.size)
    # Any dependence among an example's weights would change the variance of their sums.
    for axis in (1, 2):
        variance = first.sum(axis=axis).var() / first.shape[axis]
        assert variance == pytest.approx(rate * (1 - rate), rel=0.15)


@pytest.mark.thorough
@pytest.mark.parametrize(("inputs", "units", "calls"), [(200, 40, 1), (257, 256, 2)])
@pytest.mark.parametrize("rate", [0.1, 0.15, 0.2, 0.3, 0.37, 0.4, 0.5, 0.6, 0.75, 0.9])
def test_examples_masks_are_no_more_alike_than_documented(rate, inputs, units, calls):
    for masks in drawn_masks(rate, calls, batch=40, inputs=inputs, units=units):
        correlations = np.corrcoef(masks.reshape(40, -1))[np.triu_indices(40, 1)]
        assert correlations.mean() < (0.01 if rate == 0.5 else 0.175)
        assert (correlations > 0.999).mean() < 0.02


@pytest.mark.parametrize(("rate", "batch"), [(0.1, 1), (0.3, 5)])
def test_a_large_kernels_masks_are_independent_bernoulli_too(rate, batch):
    masks = drawn_masks(rate, calls=4, batch=batch, inputs=259, units=256)
    np.testing.assert_allclose(1 - masks.mean(axis=(0, 2, 3)), rate, atol=0.004)
    for axis in (2, 3):
        variance = masks.sum(axis=axis).var() / masks.shape[axis]
        assert variance == pytest.approx(rate * (1 - rate), rel=0.15)


def test_a_large_kernel_keeps_each_example_with_its_own_mask():
    # One input an example, so an output is that example's masked row of the kernel.
    kernel, rows = normal(258, 256), np.arange(7) * 40
    x = np.eye(258, dtype="float32")[rows] * np.arange(1, 8)[:, None].astype("float32")
    outputs = numpy(layer_with(kernel, rate=0.3)(x, training=True))
    mask = outputs != 0
    np.testing.assert_allclose(outputs, x @ kernel * mask / 0.7, rtol=1e-5)
    twin = layer_with(kernel, rate=0.3)
    (gradient,) = gradients(twin, lambda: ops.sum(twin(x, training=True)))
    np.testing.assert_allclose(gradient, x.T @ mask / 0.7, rtol=1e-5)


@pytest.mark.slow
@pytest.mark.parametrize("jit", [False] if BACKEND == "torch" else [False, True])
def test_a_large_kernel_trains_on_uneven_batches(jit):
    layer = DropConnectDense(256, 0.2, dtype="mixed_bfloat16")
    model = keras.Sequential([keras.Input((256,)), layer, keras.layers.Dense(1)])
    model.compile(keras.optimizers.Adam(2e-4), "mse", jit_compile=jit)
    x = normal(21, 256)
    before = model.evaluate(x, x[:, :1], verbose=0)
    model.fit(x, x[:, :1], batch_size=10, epochs=30, verbose=0)
    # Not the logged loss, which the masks make too noisy on 21 rows.
    assert model.evaluate(x, x[:, :1], verbose=0) < before / 2


@pytest.mark.parametrize(("rate", "inputs"), [(0.3, 6), (0.3, 7), (0.5, 16)])
def test_weights_that_share_a_draw_are_uncorrelated(rate, inputs):
    masks = drawn_masks(rate, calls=10, batch=1, inputs=inputs, units=4000, sampling="batch")
    np.testing.assert_allclose(masks.mean(axis=(0, 1, 3)), 1 - rate, atol=0.012)
    by_input = np.moveaxis(masks[:, 0], 1, 0).reshape(inputs, -1)
    np.testing.assert_allclose(np.corrcoef(by_input), np.eye(inputs), atol=0.025)


def test_a_rate_finer_than_one_place_is_exact():
    # Rounding the arc down or up would drop no weights, or twice as many.
    rate = 2.0**-16
    masks = drawn_masks(rate, calls=200, batch=1, inputs=64, units=2048, sampling="batch")
    assert (masks == 0).mean() == pytest.approx(rate, rel=0.35)


@pytest.mark.parametrize("rate", [0.3, 0.5])
def test_batch_sampling_shares_one_mask(rate):
    masks = drawn_masks(rate, calls=60, batch=3, sampling="batch")
    assert (masks == masks[:, :1]).all()
    assert 1 - masks.mean() == pytest.approx(rate, abs=0.015)


@pytest.mark.thorough
@pytest.mark.parametrize("rate", [0.3, 0.5])
def test_the_expected_gradient_is_the_literal_methods(rate):
    x, kernel, bias = normal(4, 5), normal(5, 3, seed=1), normal(3, seed=2)
    # Copies of the batch give many masks a call.
    tiled, rng = np.tile(x, (50, 1)), np.random.default_rng(0)
    layer = layer_with(kernel, bias, rate=rate, activation="relu")
    ours = [
        gradients(layer, lambda: ops.sum(ops.square(layer(tiled, training=True))) / len(tiled))
        for _ in range(150)
    ]
    many = np.tile(x, (40_000, 1))
    z, mask, bias_mask = literal(many, kernel, bias, rate, rng)
    upstream = 2 * np.maximum(z, 0) / len(many)
    expected = np.einsum("bi,bo,bio->io", many, upstream, mask), (upstream * bias_mask).sum(axis=0)
    unmasked = x.T @ (2 * np.maximum(x @ kernel + bias, 0)) / len(x)
    for draws, want in zip(zip(*ours), expected):
        error = 4.5 * np.std(draws, axis=0) / np.sqrt(len(draws)) + 0.02
        assert (np.abs(np.mean(draws, axis=0) - want) < error).all()
        if want.ndim == 2:
            assert (np.abs(unmasked - want) > error).any()


@pytest.mark.parametrize("sampling", ["example", "gaussian"])
@pytest.mark.parametrize("drop_bias", [True, False])
def test_moments(sampling, drop_bias):
    x, kernel, bias = normal(1, 30), normal(30, 200, seed=1) / 5, normal(200, seed=2)
    layer = layer_with(kernel, bias, rate=0.3, sampling=sampling, drop_bias=drop_bias)
    draws = np.concatenate([numpy(layer(np.tile(x, (40, 1)), training=True)) for _ in range(60)])
    variance = 0.3 / 0.7 * (x**2 @ kernel**2 + drop_bias * bias**2)[0]
    assert np.abs((draws.mean(axis=0) - x @ kernel - bias) / np.sqrt(variance)).mean() < 0.05
    assert np.abs(draws.var(axis=0) / variance - 1).mean() < 0.06


@pytest.mark.thorough
@pytest.mark.parametrize("samples", [None, 3001])
@pytest.mark.parametrize("activation", ["relu", "tanh", "sigmoid", "softmax"])
def test_gaussian_inference_is_the_mean_over_literal_masks(activation, samples):
    x, kernel, bias = normal(2, 300), normal(300, 5, seed=1) / 12, normal(5, seed=2) / 4
    z = literal(np.repeat(x, 8000, axis=0), kernel, bias, 0.5, np.random.default_rng(0))[0]
    function = keras.activations.get(activation)
    expected = numpy(function(z.astype("float32"))).reshape(2, -1, 5).mean(axis=1)
    options = {"inference": "gaussian", "inference_samples": samples, "activation": activation}
    tolerance = 0.03 if activation in ("softmax", "sigmoid") else 0.07
    assert np.abs(numpy(layer_with(kernel, bias, **options)(x)) - expected).max() < tolerance
    assert np.abs(numpy(function(x @ kernel + bias)) - expected).max() > 2 * tolerance


def test_closed_form_relu_matches_the_normal_integral():
    from scipy.stats import norm

    x, kernel = normal(50, 3), normal(3, 20, seed=1)
    mean, std = x @ kernel, np.sqrt(x**2 @ kernel**2 / 9)
    expected = mean * norm.cdf(mean / std) + std * norm.pdf(mean / std)
    layer = layer_with(kernel, rate=0.1, inference="gaussian", activation="relu")
    np.testing.assert_allclose(numpy(layer(x)), expected, atol=3e-6)


def test_sampled_inference_varies_under_predict():
    layer = DropConnectDense(4, activation="relu", inference="gaussian", inference_samples=24)
    model = keras.Sequential([keras.Input((3,)), layer])
    assert (model.predict_on_batch(normal(5, 3)) != model.predict_on_batch(normal(5, 3))).any()


def test_mean_inference_is_dense():
    dense, layer = keras.layers.Dense(4, activation="tanh"), DropConnectDense(4, activation="tanh")
    x = normal(3, 2, 5)
    expected = numpy(dense(x))
    layer.build(x.shape)
    layer.set_weights(dense.get_weights())
    np.testing.assert_array_equal(numpy(layer(x)), expected)


@pytest.mark.parametrize("sampling", SAMPLINGS)
def test_middle_axes_share_the_examples_mask(sampling):
    layer = layer_with(normal(5, 4), normal(4), sampling=sampling)
    outputs = numpy(layer(np.tile(normal(6, 1, 1, 5), (1, 2, 3, 1)), training=True))
    np.testing.assert_allclose(outputs, np.tile(outputs[:, :1, :1], (1, 2, 3, 1)), atol=1e-5)


def test_keras_masks_pass_through():
    embedding, layer = keras.layers.Embedding(5, 3, mask_zero=True), DropConnectDense(4)
    steps = layer(embedding(np.array([[1, 2, 0, 0]])), training=True)
    pooled = keras.layers.GlobalAveragePooling1D()(steps)
    np.testing.assert_allclose(numpy(pooled), numpy(steps)[:, :2].mean(axis=1), atol=1e-6)


@pytest.mark.parametrize(("options", "training"), MODES)
def test_blank_rows_give_zeros_and_finite_gradients(options, training):
    layer = layer_with(normal(5, 4), np.zeros(4), activation="relu", **options)
    x = normal(3, 5) * np.array([[0], [1], [1]], dtype="float32")
    assert (numpy(layer(x, training=training))[0] == 0).all()
    grads = gradients(layer, lambda: ops.sum(layer(x, training=training)))
    assert all(np.isfinite(g).all() for g in grads)


@pytest.mark.parametrize(("options", "training"), MODES)
@pytest.mark.parametrize("dtype", ["int32", "uint8", "bool", "float64"])
def test_other_dtypes_give_the_float_result(options, training, dtype):
    x = (np.arange(15).reshape(3, 5) % 3).astype(dtype)
    outputs = [
        numpy(layer_with(normal(5, 4), activation="relu", **options)(given, training=training))
        for given in (x, x.astype("float32"))
    ]
    np.testing.assert_allclose(*outputs, atol=1e-6)


@pytest.mark.skipif(BACKEND == "torch", reason="Keras has no sparse tensors on PyTorch")
@pytest.mark.parametrize(("options", "training"), MODES)
def test_sparse_inputs_give_the_dense_result(options, training):
    x = normal(3, 5).clip(0)
    if BACKEND == "jax":
        from jax.experimental.sparse import BCOO

        sparse = BCOO.fromdense(x)
    else:
        import tensorflow as tf

        sparse = tf.sparse.from_dense(x)
    outputs = [
        numpy(layer_with(normal(5, 4), activation="relu", **options)(given, training=training))
        for given in (sparse, x)
    ]
    np.testing.assert_allclose(*outputs, atol=1e-5)


@pytest.mark.parametrize(("options", "training"), MODES)
@pytest.mark.parametrize(
    ("policy", "scale"),
    [
        ("mixed_float16", 1e3),
        ("mixed_float16", 1e-4),
        ("mixed_bfloat16", 1e25),
        ("mixed_bfloat16", 1e-25),
    ],
)
def test_extreme_values_in_half_precision(options, training, policy, scale):
    x, kernel = normal(6, 8), normal(8, 4, seed=1)
    half = layer_with(kernel, activation="relu", dtype=policy, **options)
    expected = numpy(layer_with(kernel, activation="relu", **options)(x, training=training))
    actual = numpy(half(x * np.float32(scale), training=training)) / scale
    np.testing.assert_allclose(actual, expected, atol=0.12)


def test_a_small_rate_is_kept_in_bfloat16():
    layer = layer_with(np.ones((1, 200_000)), rate=0.001, dtype="mixed_bfloat16")
    assert (numpy(layer(np.ones((1, 1)), training=True)) == 0).mean() == pytest.approx(
        0.001, rel=0.3
    )


def test_lora_masks_the_merged_kernel():
    layer = layer_with(np.ones((1, 500)))
    layer.enable_lora(1)
    layer.lora_kernel_a.assign(np.ones((1, 1)))
    layer.lora_kernel_b.assign(np.ones((1, 500)))
    assert set(numpy(layer(np.ones((1, 1)), training=True)).ravel()) == {0, 4}


def test_quantization_is_an_error():
    with pytest.raises(NotImplementedError, match="strip"):
        layer_with(normal(3, 4)).quantize("int8")
    with pytest.raises(NotImplementedError, match="quantized"):
        DropConnectDense(4, dtype="int8_from_float32")


def test_gradient_checkpointing_uses_the_forward_mask():
    with keras.RematScope(mode="full"):
        layer = layer_with(np.ones((1, 50)))
    x = np.ones((1, 1), "float32")
    expected = numpy(layer_with(np.ones((1, 50)))(x, training=True))
    np.testing.assert_allclose(
        gradients(layer, lambda: ops.sum(layer(x, training=True)))[0], expected
    )


@pytest.mark.parametrize("name", ["sampling", "inference", "inference_samples", "drop_bias"])
def test_unknown_modes_are_named(name):
    with pytest.raises(ValueError, match=f"`{name}`: expected .*'other'"):
        DropConnectDense(3, **{name: "other"})


@pytest.mark.parametrize("at_once", [2**22, 0])
def test_a_large_kernels_blocks_all_at_once_or_one_by_one(at_once, monkeypatch):
    monkeypatch.setattr("kerasreg.layers._parts.weight_masks._WEIGHTS_AT_ONCE", at_once)
    kernel, x = normal(258, 256), normal(5, 258, seed=1)
    # The last step is a real input, and those before it read off the example's mask.
    steps = np.concatenate([np.tile(np.eye(258, dtype="float32"), (5, 1, 1)), x[:, None]], axis=1)
    outputs = numpy(layer_with(kernel, rate=0.1)(steps, training=True))
    masks = outputs[:, :-1] != 0
    assert masks.mean(axis=(1, 2)) == pytest.approx(0.9, abs=0.005)
    assert (masks[0] != masks[1:]).any()
    expected = np.einsum("bi,io,bio->bo", x, kernel, masks) / 0.9
    np.testing.assert_allclose(outputs[:, -1], expected, atol=1e-3)
