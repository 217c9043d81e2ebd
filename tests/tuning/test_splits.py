import keras
import numpy as np
import pandas as pd
import pytest
from sklearn import model_selection as selection

import kerasreg
from kerasreg.tuning.splits import Split, make_splits

ROWS = np.arange(24)
SORTED_CLASSES, PATIENTS = ROWS // 8, np.array(list("abcdefgh"))[ROWS % 8]


def folds_of(folds, y=SORTED_CLASSES, loss="sparse_categorical_crossentropy", groups=None):
    """Each fold's training and validation rows."""
    model = keras.Sequential([keras.Input((1,)), keras.layers.Dense(3, "softmax")])
    model.compile("adam", loss)
    splits = make_splits(Split(ROWS, y, None, None), None, folds, groups, model)
    return [(split.x.tolist(), split.validation[0].tolist()) for split in splits]


def test_a_number_of_folds_does_not_shuffle_a_series_of_whole_numbers():
    held_out = [validation for _, validation in folds_of(4, ROWS % 2, "mse")]
    assert held_out == ROWS.reshape(4, 6).tolist()
    assert [rows for _, rows in folds_of(4, SORTED_CLASSES, "mse")] == held_out


@pytest.mark.parametrize(
    ("y", "loss"),
    [
        (pd.Series(SORTED_CLASSES), "sparse_categorical_crossentropy"),
        (np.eye(3)[SORTED_CLASSES], "categorical_crossentropy"),
        (np.eye(3)[SORTED_CLASSES], "categorical_focal_crossentropy"),
    ],
)
def test_each_fold_gets_a_run_of_each_class(y, loss):
    held_out = [validation for _, validation in folds_of(4, y, loss)]
    assert held_out == ROWS.reshape(3, 4, 2).transpose(1, 0, 2).reshape(4, 6).tolist()


@pytest.mark.parametrize("loss", ["mse", "sparse_categorical_crossentropy"])
@pytest.mark.parametrize("folds", [4, selection.LeaveOneGroupOut()])
def test_a_group_is_never_on_both_sides(folds, loss):
    pairs = folds_of(folds, loss=loss, groups=pd.Series(PATIENTS))
    assert sorted(row for _, validation in pairs for row in validation) == ROWS.tolist()
    assert all(set(PATIENTS[train]).isdisjoint(PATIENTS[rows]) for train, rows in pairs)


def test_a_splitter_and_its_pairs_train_only_on_the_past():
    splitter = selection.TimeSeriesSplit(2, gap=1)
    expected = [(list(range(7)), list(range(8, 16))), (list(range(15)), list(range(16, 24)))]
    masks = [[np.isin(ROWS, part) for part in pair] for pair in expected]
    for folds in (splitter, splitter.split(ROWS), expected, masks):
        assert folds_of(folds) == expected


@pytest.mark.parametrize(
    ("folds", "groups", "message"),
    [
        ([([0, 1], [1, 2])], None, "row 1 on both sides"),
        ([([0, 1], [8])], PATIENTS, "group a on both sides"),
        ([([0, 1], [24])], None, "must pick from the 24 examples"),
        ([(ROWS, ROWS[:0])], None, "none to score"),
        (iter([]), None, "holds no folds"),
        (4, PATIENTS[1:], "a label for each of the 24"),
        (25, None, "at most the number of examples"),
        (2.5, None, "a number, a splitter or pairs"),
    ],
)
def test_bad_folds_are_named(folds, groups, message):
    with pytest.raises(ValueError, match=message):
        folds_of(folds, groups=groups)


@pytest.mark.slow
def test_a_model_that_only_recognises_patients_scores_no_better_than_a_constant():
    x = np.eye(8, dtype="float32")[ROWS % 8]
    y = np.where(ROWS % 2, 1.0, -1.0)

    def build():
        head = keras.layers.Dense(1, use_bias=False, kernel_initializer="zeros")
        model = keras.Sequential([keras.Input((8,)), head])
        model.compile(keras.optimizers.SGD(2.0), "mse")
        return model

    options = {"folds": 2, "trials": 1, "epochs": 8}
    assert kerasreg.tune(build, x, y, groups=PATIENTS, **options).score == pytest.approx(1)
    assert kerasreg.tune(build, x, y, **options).score < 0.1
