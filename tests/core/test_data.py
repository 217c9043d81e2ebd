import keras
import numpy as np
import pytest
from sklearn.utils import compute_sample_weight

from kerasreg._core.batches import Batch, check_labels
from kerasreg._core.data import Examples, ReadOptions, preprocessed_inputs, preprocessing_of

TEXTS = ["a", "bb", "ccc", "dddd", "eeeee"]


class Task(keras.Model):
    """Preprocesses as a KerasHub task does: text comes in as a list."""

    preprocessor = "lengths"

    def preprocess_samples(self, x, y=None, sample_weight=None):
        assert isinstance(x, list)
        return keras.utils.pack_x_y_sample_weight(np.array([len(text) for text in x]), y)


@pytest.mark.parametrize(
    "x", [TEXTS, np.array(TEXTS), iter([np.array(TEXTS[:3]), (np.array(TEXTS[3:]),)])]
)
def test_inputs_are_preprocessed_in_any_form(x):
    batches, _ = preprocessed_inputs(x, preprocessing_of(Task()), batch_size=3, steps=None)
    assert [batch.tolist() for (batch,) in batches] == [[1, 2, 3], [4, 5]]


def test_examples_are_preprocessed_with_their_targets():
    options = ReadOptions(2, preprocess=preprocessing_of(Task()))
    (batch,) = Examples("data", (TEXTS, np.arange(5)), options).batches(rows=6)
    assert (batch.x.tolist(), batch.y.tolist()) == ([1, 2, 3, 4, 5], [0, 1, 2, 3, 4])


@pytest.mark.parametrize("encode", [lambda y: y, lambda y: y[:, None], lambda y: np.eye(3)[y]])
def test_class_weights_are_those_of_scikit_learn(encode):
    labels, by_class = np.array([0, 2, 1, 2]), {0: 3.0, 2: 0.5}
    weights = Batch(labels, encode(labels)).weights(by_class)
    np.testing.assert_array_equal(weights, compute_sample_weight(by_class, labels))


@pytest.mark.parametrize("label", [-1, 3, 0.5])
def test_a_label_that_is_no_class_is_refused(label):
    check_labels("data", np.array([0.0, 2.0]), classes=3)
    with pytest.raises(ValueError, match="classes 0 to 2"):
        check_labels("data", np.array([0, label]), classes=3)
