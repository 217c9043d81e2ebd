import keras
import numpy as np
import pytest
from keras import layers as kl
from keras import ops
from support import BACKEND, assert_same_weights, gradients, normal, numpy

from kerasreg.layers import DropConnect
from kerasreg.layers._parts.weight_masks import drop_weights

SEQUENCE = normal(3, 5, 4)


class Mixer(keras.Layer):
    """A user's layer: no `build`, no `training`, and a loss of its own."""

    def __init__(self, **kwargs):
        super().__init__(**kwargs)
        self.dense = kl.Dense(3, kernel_regularizer="l2", activity_regularizer="l1")

    def call(self, x):
        self.add_loss(ops.sum(ops.square(x)))
        return self.dense(x)


CASES = {
    "lstm": (lambda: kl.LSTM(3, return_sequences=True), [SEQUENCE], 1),
    "gru": (lambda: kl.GRU(3), [SEQUENCE], 1),
    "simple_rnn": (lambda: kl.SimpleRNN(3), [SEQUENCE], 1),
    "bidirectional": (lambda: kl.Bidirectional(kl.LSTM(3)), [SEQUENCE], 2),
    "conv1d": (lambda: kl.Conv1D(3, 2), [SEQUENCE], 1),
    "conv2d": (lambda: kl.Conv2D(3, 2), [normal(2, 4, 4, 2)], 1),
    "conv3d": (lambda: kl.Conv3D(3, 2), [normal(2, 3, 3, 3, 2)], 1),
    "depthwise": (lambda: kl.DepthwiseConv2D(2), [normal(2, 4, 4, 2)], 1),
    "separable": (lambda: kl.SeparableConv2D(3, 2), [normal(2, 4, 4, 2)], 2),
    "embedding": (lambda: kl.Embedding(6, 3), [np.array([[1, 2, 5]])], 1),
    "einsum": (lambda: kl.EinsumDense("abc,cd->abd", (None, 3)), [SEQUENCE], 1),
    "attention": (lambda: kl.MultiHeadAttention(2, 3), [SEQUENCE, normal(3, 6, 2)], 4),
    "own": (Mixer, [SEQUENCE], 1),
}


def pinned_masks(wrapper):
    """The masks of the wrapper's next call."""
    state = wrapper.seed_generator.state.numpy()
    masks = {
        id(w): numpy(drop_weights(wrapper, ops.ones(w.shape), wrapper.rate))
        for w in wrapper.masked_weights()
    }
    wrapper.seed_generator.state.assign(state)
    return [masks.get(id(w), 1.0) for w in wrapper.layer.weights]


def masked_twin(wrapper, make, *inputs, **options):
    masks, twin = pinned_masks(wrapper), make()
    twin(*inputs, **options)
    twin.set_weights([w * m for w, m in zip(wrapper.layer.get_weights(), masks)])
    return twin, masks


@pytest.mark.parametrize("case", CASES)
def test_it_is_the_plain_layer_with_masked_weights(case):
    make, inputs, count = CASES[case]
    wrapper = DropConnect(make(), 0.4)
    np.testing.assert_array_equal(numpy(wrapper(*inputs)), numpy(wrapper.layer(*inputs)))
    assert len(wrapper.masked_weights()) == count
    stored = wrapper.get_weights()

    twin, masks = masked_twin(wrapper, make, *inputs)
    assert set(np.concatenate([np.ravel(m) for m in masks if np.ndim(m)]).round(3)) == {0, 1.667}
    np.testing.assert_allclose(
        numpy(wrapper(*inputs, training=True)), numpy(twin(*inputs)), atol=1e-5
    )

    twin, masks = masked_twin(wrapper, make, *inputs)
    actual = gradients(wrapper, lambda: ops.sum(ops.sin(wrapper(*inputs, training=True))))
    expected = gradients(twin, lambda: ops.sum(ops.sin(twin(*inputs))))
    for got, want, mask in zip(actual, expected, masks, strict=True):
        np.testing.assert_allclose(got, want * mask, atol=1e-4)
    assert_same_weights(wrapper.get_weights(), stored)


def test_initial_state_return_state_and_masks():
    def make():
        return kl.LSTM(3, return_state=True)

    state = [ops.convert_to_tensor(normal(3, 3, seed=s)) for s in (1, 2)]
    padded = np.concatenate([SEQUENCE, np.zeros((3, 2, 4), "float32")], axis=1)
    wrapper = DropConnect(make())
    wrapper(SEQUENCE)
    twin, _ = masked_twin(wrapper, make, SEQUENCE)
    actual = wrapper(padded, initial_state=state, mask=padded.any(axis=-1), training=True)
    for got, want in zip(actual, twin(SEQUENCE, initial_state=state), strict=True):
        np.testing.assert_allclose(numpy(got), numpy(want), atol=1e-5)


def test_options_and_masks_in_a_saved_functional_model(tmp_path):
    def build(wrap):
        tokens = keras.Input((5,), dtype="int32")
        x = wrap(kl.Embedding(7, 4, mask_zero=True))(tokens)
        x = wrap(kl.MultiHeadAttention(2, 2))(x, value=x, use_causal_mask=True)
        x, h, c = wrap(kl.LSTM(3, return_sequences=True, return_state=True))(x)
        return keras.Model(tokens, wrap(kl.LSTM(3))(x, initial_state=[h, c]))

    plain, wrapped = build(lambda layer: layer), build(DropConnect)
    wrapped.set_weights(plain.get_weights())
    wrapped.save(tmp_path / "model.keras")
    loaded = keras.saving.load_model(tmp_path / "model.keras")
    tokens = np.array([[1, 2, 3, 0, 0], [4, 5, 6, 1, 0]])
    np.testing.assert_allclose(numpy(loaded(tokens)), numpy(plain(tokens)), atol=1e-6)
    loaded.compile("adam", "mse")
    assert np.isfinite(loaded.train_on_batch(tokens, np.ones((2, 3))))


def test_a_stateful_layer_carries_its_state():
    wrapper, whole = DropConnect(kl.GRU(3, stateful=True), 1e-9), kl.GRU(3)
    wrapper(SEQUENCE[:, :2], training=True)
    whole.build(SEQUENCE.shape)
    whole.set_weights(wrapper.get_weights())
    in_two_parts = numpy(wrapper(SEQUENCE[:, 2:], training=True))
    np.testing.assert_allclose(in_two_parts, numpy(whole(SEQUENCE)), atol=1e-5)
    assert not np.allclose(in_two_parts, numpy(whole(SEQUENCE[:, 2:])), atol=1e-3)


def test_gradient_checkpointing_uses_the_forward_mask():
    with keras.RematScope(mode="full"):
        wrapper = DropConnect(kl.Dense(50, use_bias=False, kernel_initializer="ones"), 0.5)
    front = kl.Dense(1, use_bias=False, kernel_initializer="ones")
    model, x = keras.Sequential([keras.Input((1,)), front, wrapper]), np.ones((1, 1), "float32")

    def loss():
        return ops.sum(ops.square(model(x, training=True))) / 2

    # A kept weight acts as 2, and adds 4 to both gradients. Run again unmasked, it would add 2.
    to_front, to_kernel = gradients(model, loss)
    assert set(to_kernel.ravel()) == {0, 4}
    assert to_front.item() == to_kernel.sum()


def test_statistics_and_inner_dropout_advance_under_fit():
    inner = keras.Sequential([kl.GRU(3, stateful=True, dropout=0.5), kl.BatchNormalization()])
    wrapper = DropConnect(inner, 1e-9)
    model = keras.Sequential([keras.Input((5, 4), batch_size=3), wrapper])
    model.compile(keras.optimizers.SGD(0.0), "mse")
    model.train_on_batch(SEQUENCE, np.zeros((3, 3)))
    if BACKEND != "jax":  # There, Keras's own layers keep no state between compiled steps.
        assert numpy(inner.layers[0].states[0]).any()
    assert numpy(inner.layers[1].moving_mean).any()
    recurrent = DropConnect(kl.LSTM(3, dropout=0.5, stateful=True), 1e-9)
    first = numpy(recurrent(SEQUENCE, training=True))
    recurrent.reset_state()
    assert (numpy(recurrent(SEQUENCE, training=True)) != first).any()


def test_losses_count_once_under_fit():
    losses = []
    for wrap in (lambda layer: layer, lambda layer: DropConnect(layer, 1e-9)):
        keras.utils.set_random_seed(1)
        model = keras.Sequential([keras.Input((5, 4)), wrap(Mixer())])
        model.compile(keras.optimizers.SGD(0.01), "mse")
        losses.append([model.train_on_batch(SEQUENCE, np.zeros((3, 5, 3))) for _ in range(2)])
    np.testing.assert_allclose(*losses, rtol=1e-5)


def test_constraints_and_freezing():
    constrained = DropConnect(kl.Dense(3, kernel_constraint="non_neg"))
    frozen = DropConnect(kl.Dense(3), trainable=False)
    model = keras.Sequential([keras.Input((5, 4)), constrained, frozen])
    model.compile("adam", "mse")
    before = frozen.get_weights()
    model.train_on_batch(SEQUENCE, np.ones((3, 5, 3)))
    assert constrained.get_weights()[0].min() == 0
    assert_same_weights(frozen.get_weights(), before)
    x = normal(2, 5, 3)
    assert (numpy(frozen(x, training=True)) != numpy(frozen(x))).any()


def test_weight_names():
    wrapper = DropConnect(kl.LSTM(3), weight_names=["kernel", "bias"])
    wrapper(SEQUENCE)
    assert [w.name for w in wrapper.masked_weights()] == ["kernel", "bias"]
    with pytest.raises(ValueError, match=r"weight_names.*recurrent_kernel"):
        DropConnect(kl.LSTM(3), weight_names=["kernel", "kernal"])(SEQUENCE)
    with pytest.raises(ValueError, match="weight_names"):
        DropConnect(kl.LayerNormalization())(SEQUENCE)


def test_inside_bidirectional_is_an_error():
    with pytest.raises((ValueError, TypeError), match="goes outside Bidirectional"):
        kl.Bidirectional(DropConnect(kl.LSTM(3)))
    with pytest.raises(ValueError, match="goes outside Bidirectional"):
        kl.Bidirectional(DropConnect(kl.LSTM(3)), backward_layer=kl.LSTM(3, go_backwards=True))


def test_a_quantized_layer_is_an_error():
    wrapper = DropConnect(kl.Dense(3))
    wrapper(SEQUENCE)
    wrapper.layer.quantize("int8")
    with pytest.raises(ValueError, match="quantized"):
        wrapper(SEQUENCE, training=True)
