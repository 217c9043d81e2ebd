"""Coverage and size of `predict_mc`'s 90% intervals and label sets on tables, beside MAPIE's.

Every method gets the same Monte Carlo predictions and the same calibration rows.
"""

import argparse

import keras
import numpy as np
from common import header, row, split
from mapie.classification import SplitConformalClassifier
from mapie.regression import SplitConformalRegressor
from sklearn import base
from table_protocol import PATIENCE, Task, load_task, table_names

import kerasreg

COVERAGE = 0.9
METHODS = ("MAPIE", "`by_group=False`", "Default")


class GivenValues(base.RegressorMixin, base.BaseEstimator):
    """Shows MAPIE predictions that were made already: its inputs are those predictions."""

    def fit(self, x: np.ndarray, y: np.ndarray) -> GivenValues:
        self.fitted_ = True
        return self

    def predict(self, x: np.ndarray) -> np.ndarray:
        return x[:, 0]


class GivenChances(base.ClassifierMixin, base.BaseEstimator):
    def fit(self, x: np.ndarray, y: np.ndarray) -> GivenChances:
        self.classes_ = np.arange(x.shape[1])
        return self

    def predict(self, x: np.ndarray) -> np.ndarray:
        return x.argmax(axis=1)

    def predict_proba(self, x: np.ndarray) -> np.ndarray:
        return x


def by_mapie(known: np.ndarray, y: np.ndarray, new: np.ndarray, is_classifier: bool) -> np.ndarray:
    if is_classifier:
        mapie = SplitConformalClassifier(GivenChances().fit(known, y), COVERAGE)
        return mapie.conformalize(known, y).predict_set(new)[1][..., 0]
    # Its own checks fail in single precision.
    known, y, new = (array.astype("float64") for array in (known, y, new))
    mapie = SplitConformalRegressor(GivenValues().fit(known, y), COVERAGE)
    return mapie.conformalize(known, y).predict_interval(new)[1][..., 0]


def measure(task: Task, calibration_rows: int, draws: int) -> np.ndarray:
    """For each method: its coverage, that of its worst group, and its mean size."""
    keras.utils.set_random_seed(task.seed)
    model = kerasreg.regularize(task.network(), dropout=0.2, seed=task.seed)
    task.fit(model, kerasreg.callbacks.EarlyStopping(patience=PATIENCE, report=False))
    covered, sizes, groups = [], [], []
    for draw in range(draws):
        known, (x, y) = split(task.test, [calibration_rows], draw)
        options = {"samples": 30, "seed": draw, "verbose": 0}
        ours = [
            kerasreg.predict_mc(model, x, calibration_data=known, by_group=by_group, **options)
            for by_group in (False, True)
        ]
        centres = kerasreg.predict_mc(model, known[0], **options).mean
        theirs = by_mapie(centres, known[1], ours[0].mean, bool(task.classes))
        if task.classes:
            sets = np.array([theirs, *(result.label_sets(COVERAGE) for result in ours)])
            covered.append(sets[:, np.arange(len(y)), y])
            sizes.append(sets.sum(axis=2))
            groups.append(y)
        else:
            bounds = np.array([theirs, *(np.hstack(result.interval(COVERAGE)) for result in ours)])
            covered.append((bounds[..., 0] <= y) & (y <= bounds[..., 1]))
            sizes.append(bounds[..., 1] - bounds[..., 0])
            groups.append(5 * ours[0].mean[:, 0].argsort().argsort() // len(y))
    covered, sizes, groups = map(np.hstack, (covered, sizes, groups))
    worst = np.min([covered[:, groups == g].mean(axis=1) for g in np.unique(groups)], axis=0)
    return np.column_stack([100 * covered.mean(axis=1), 100 * worst, sizes.mean(axis=1)])


def main() -> None:
    options = argparse.ArgumentParser(description=__doc__)
    options.add_argument("tables", help="as for tables.py")
    options.add_argument("--only", nargs="*", help="names of tables")
    options.add_argument("--rows", type=int, default=1000, help="the most calibration rows")
    options.add_argument("--draws", type=int, default=10, help="calibration sets for each table")
    arguments = options.parse_args()
    header("Table", "Groups", "Calibration rows", *METHODS)
    for name in arguments.only or table_names(arguments.tables):
        task = load_task(arguments.tables, name, 0)
        rows = min(arguments.rows, len(task.test[1]) // 2)
        results = measure(task, rows, arguments.draws)
        cells = (f"{mean:.1f} / {worst:.1f} / {size:.2f}" for mean, worst, size in results)
        row(name, f"{task.classes} classes" if task.classes else "fifths", rows, *cells)


if __name__ == "__main__":
    main()
