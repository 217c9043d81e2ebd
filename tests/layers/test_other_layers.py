import keras
import numpy as np
import pytest
from scipy import integrate, ndimage, special, stats
from support import normal, numpy

import kerasreg
from kerasreg import layers


def test_vanilla_dropout_scales_only_at_inference():
    layer, x = layers.VanillaDropout(0.3), np.full((200, 100), 2)
    trained = numpy(layer(x, training=True))
    assert set(np.unique(trained)) == {0, 2}
    assert (trained == 0).mean() == pytest.approx(0.3, abs=0.01)
    np.testing.assert_allclose(numpy(layer(x)), 1.4, rtol=1e-6)


def test_vanilla_dropout_with_one_coin_for_the_whole_input():
    layer, x = layers.VanillaDropout(0.5, noise_shape=(), seed=0), np.ones((3, 4), "float32")
    assert {numpy(layer(x, training=True)).sum() for _ in range(30)} == {0, 12}


def test_vanilla_dropout_noise_shape():
    x = np.ones((8, 5, 6), "float32")
    outputs = numpy(layers.VanillaDropout(0.5, noise_shape=(None, 1, None))(x, training=True))
    assert (outputs == outputs[:, :1]).all()
    assert (outputs != outputs[:1]).any()
    with pytest.raises(ValueError, match="noise_shape"):
        layers.VanillaDropout(0.5, noise_shape=(None, 4, None))(x)


@pytest.mark.parametrize(
    ("rate", "size", "side"), [(0.1, 3, 14), (0.5, 5, 8), (0.8, 7, 9), (0.3, 1, 4)]
)
@pytest.mark.parametrize("data_format", ["channels_last", "channels_first"])
def test_drop_block_drops_its_rate_in_whole_blocks(rate, size, side, data_format):
    x = np.ones((120, side, side + 1, 50), "float32")
    first = data_format == "channels_first"
    layer = layers.DropBlock2D(rate, size, data_format=data_format)
    outputs = numpy(layer(np.moveaxis(x, -1, 1) if first else x, training=True))
    dropped = (np.moveaxis(outputs, 1, -1) if first else outputs) == 0
    assert dropped.mean() == pytest.approx(rate, abs=0.015)
    assert outputs.mean() == pytest.approx(1, abs=1e-3)
    np.testing.assert_array_equal(
        ndimage.binary_opening(dropped, np.ones((1, size, size, 1))), dropped
    )


def test_drop_block_with_unknown_image_size():
    import tensorflow as tf

    model = keras.Sequential([keras.Input((None, None, 40)), layers.DropBlock2D(0.4, 3)])
    model.add(keras.layers.Rescaling(1.0))
    model.add(keras.layers.PReLU(shared_axes=(1, 2)))
    model.compile("sgd", "mse", metrics=[lambda _, p: keras.ops.cast(p == 0, "float32")])
    x = np.ones((50, 6, 7, 40), "float32")
    spec = tf.TensorSpec((None, None, None, 40))
    data = tf.data.Dataset.from_generator(lambda: [(x, x)], output_signature=(spec, spec)).repeat()
    logs = model.fit(data, steps_per_epoch=1, verbose=0, shuffle=False).history
    assert logs["lambda"][0] == pytest.approx(0.4, abs=0.025)
    with pytest.raises(ValueError, match="block_size"):
        layers.DropBlock2D(0.1, 7)(x)


def test_stochastic_depth_drops_whole_examples():
    layer, branch = layers.StochasticDepth(0.2), np.ones((4000, 2, 3), "float32")
    outputs = numpy(layer([10 * branch, branch], training=True))
    assert (outputs == outputs[:, :1, :1]).all()
    assert set(np.unique(outputs)) == {10, 11.25}
    assert (outputs == 10).mean() == pytest.approx(0.2, abs=0.02)
    np.testing.assert_array_equal(numpy(layer(branch)), branch)


def test_concrete_dropout_matches_its_formulas():
    options = {"initial_rate": 0.3, "weight_strength": 0.5, "entropy_strength": 2.0}
    dense = keras.layers.Dense(4, kernel_initializer="identity")
    layer = layers.ConcreteDropout(dense, train_size=50, **options)
    outputs = numpy(layer(np.ones((5000, 4), "float32"), training=True))
    u = np.linspace(0, 1, 100_001)[1:-1]
    mask = 1 - special.expit((special.logit(0.3) + special.logit(u)) / 0.1)
    assert (outputs.mean(), outputs.std()) == pytest.approx(
        (mask.mean() / 0.7, mask.std() / 0.7), abs=0.015
    )
    penalty = (0.5 * 4 / 0.7 + 2.0 * 4 * (0.3 * np.log(0.3) + 0.7 * np.log(0.7))) / 50
    assert numpy(sum(layer.losses)) == pytest.approx(penalty, rel=1e-5)
    assert layer.rate == pytest.approx(0.3)


def test_concrete_dropout_learns_a_lower_rate_from_more_data():
    rates = []
    for size in (16, 256, 4096):
        keras.utils.set_random_seed(0)
        x = normal(size, 1)
        y = 2 * x + normal(size, 1, seed=1)
        layer = layers.ConcreteDropout(keras.layers.Dense(1), train_size=size, entropy_strength=2)
        model = keras.Sequential([keras.Input((1,)), keras.layers.Dense(32, "relu"), layer])
        model.compile(keras.optimizers.Adam(0.03), "mse", steps_per_execution=32)
        model.fit(np.resize(x, (2**15, 1)), np.resize(y, (2**15, 1)), batch_size=128, verbose=0)
        rates.append(layer.rate)
    assert rates[0] > rates[1] + 0.03 > rates[2] + 0.06


def variational(**options):
    layer = layers.VariationalDropoutDense(40, train_size=20, **options)
    layer.build((None, 6))
    layer.kernel.assign(normal(6, 40))
    layer.log_sigma2.assign(3 * normal(6, 40, seed=1))
    log_alpha = (3 * normal(6, 40, seed=1) - np.log(normal(6, 40) ** 2)).clip(-8, 8)
    return layer, log_alpha


def kl_by_integration(log_alpha):
    """From a weight's normal posterior to the log-uniform prior, less its limit for pure noise."""

    def mean_log_size(centre):
        def integrand(w):
            return np.log(abs(w)) * stats.norm.pdf(w, centre)

        return integrate.quad(integrand, -10, centre + 10, points=[0, centre])[0]

    return mean_log_size(np.exp(-log_alpha / 2)) - mean_log_size(0)


@pytest.mark.parametrize("log_alpha", [-7, -3, -1.5, -0.5, 0.5, 2, 7])
def test_variational_dropout_penalty_is_the_kl_divergence(log_alpha):
    layer = layers.VariationalDropoutDense(1, train_size=1, ramp_epochs=0)
    layer.build((None, 1))
    layer.kernel.assign([[-0.5]])
    layer.log_sigma2.assign([[log_alpha + np.log(0.25)]])
    # The paper's closed form is within 0.009 of the integral.
    assert numpy(sum(layer.losses)) == pytest.approx(kl_by_integration(log_alpha), abs=0.01)


def test_variational_dropout_penalty_ramps_in():
    whole = numpy(sum(variational(ramp_epochs=0)[0].losses))
    layer, _ = variational(kl_weight=0.5, ramp_epochs=2)
    layer.train_size *= 4
    for share in (0.25, 0.5, 0.75, 1, 1):
        layer(normal(10, 6), training=True)
        layer(normal(10, 6))
        assert numpy(sum(layer.losses)) == pytest.approx(share * 0.5 * whole / 4, rel=1e-4)


def test_variational_dropout_noise_and_pruning():
    layer, log_alpha = variational()
    np.testing.assert_allclose(numpy(layer.log_alpha).clip(-8, 8), log_alpha, atol=1e-4)
    x, kernel = normal(1, 6, seed=2), normal(6, 40)
    draws = numpy(layer(np.tile(x, (4000, 1)), training=True))
    np.testing.assert_allclose(
        draws.var(axis=0), (x**2 @ np.exp(numpy(layer.log_sigma2)))[0], rtol=0.1
    )
    np.testing.assert_allclose(numpy(layer(x)), x @ (kernel * (log_alpha < 3)), atol=1e-5)
    assert kerasreg.sparsity(layer).zeros == (log_alpha >= 3).sum() > 0


def test_tied_dense_stays_tied_when_cloned():
    tied = layers.TiedDense(3, "tanh", transpose_activation="sigmoid")
    inputs = keras.Input((5,))
    model = keras.models.clone_model(keras.Model(inputs, tied(tied(inputs), transpose=True)))
    kernel, bias, transpose_bias = normal(5, 3), normal(3, seed=1), normal(5, seed=2)
    model.set_weights([kernel, bias, transpose_bias])
    x = normal(4, 5, seed=3)
    expected = special.expit(np.tanh(x @ kernel + bias) @ kernel.T + transpose_bias)
    np.testing.assert_allclose(numpy(model(x)), expected, atol=1e-6)
    with pytest.raises(ValueError, match="must encode"):
        layers.TiedDense(3)(normal(2, 3), transpose=True)


def test_concrete_dropout_takes_its_input_by_keyword():
    def output(call):
        keras.utils.set_random_seed(0)
        attention = keras.layers.MultiHeadAttention(2, 3)
        return numpy(call(layers.ConcreteDropout(attention, train_size=9, seed=1)))

    x = keras.ops.convert_to_tensor(normal(4, 5, 6))
    by_keyword = output(lambda layer: layer(query=x, value=x, training=True))
    np.testing.assert_array_equal(by_keyword, output(lambda layer: layer(x, x, training=True)))
    assert not np.allclose(by_keyword, output(lambda layer: layer(query=x, value=x)))
