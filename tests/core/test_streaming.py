import numpy as np
import pytest
from support import BACKEND, classifier, noisy_classes

from kerasreg._core.streaming import streamed


@pytest.mark.skipif(BACKEND != "tensorflow", reason="Other backends get the arrays as they are")
def test_each_epoch_has_every_row_in_a_new_order_whoever_reads_it():
    (x, _), _ = noisy_classes()
    arguments = {"x": x, "y": np.arange(120), "sample_weight": None, "callbacks": []}
    with streamed(classifier(), {**arguments, "batch_size": 50, "epochs": 2}) as fast:
        first, again = (list(fast["x"].as_numpy_iterator()) for _ in range(2))
    assert [len(rows) for _, rows in first] == [50, 50, 20] * 2
    for (inputs, rows), (_, rows_again) in zip(first, again):
        np.testing.assert_array_equal(inputs, x[rows])
        np.testing.assert_array_equal(rows, rows_again)
    one, two = np.concatenate([rows for _, rows in first]).reshape(2, 120).tolist()
    assert sorted(one) == sorted(two) == list(range(120))
    assert sorted(one) != one != two
