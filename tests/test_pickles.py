import gzip
import pickle

import numpy as np
import pytest
from pickled import numbers_in
from support import ROOT


@pytest.mark.parametrize(
    "path", sorted((ROOT / "tests/saved").glob("*.pickle.gz")), ids=lambda p: p.name
)
def test_results_pickled_by_releases_give_the_same_numbers(path):
    saved = pickle.loads(gzip.decompress(path.read_bytes()))
    expected = np.load(str(path).replace(".pickle.gz", ".npz"))
    actual = numbers_in(saved)
    for name, value in expected.items():
        if value.dtype.kind == "f":
            np.testing.assert_allclose(actual[name], value, atol=1e-5, err_msg=name)
        else:
            np.testing.assert_array_equal(actual[name], value, err_msg=name)
    assert saved["search"].call in str(saved["search"])
    assert saved["diagnosis"].title in str(saved["diagnosis"])
    assert str(saved["selection"]).startswith(f"Kept {len(expected['columns'])} of 3")
