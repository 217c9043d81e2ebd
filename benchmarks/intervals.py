"""Coverage and width of `predict_mc`'s 90% intervals on the regression tables."""

import argparse
import itertools

import keras
import numpy as np
from common import header, row, split
from table_protocol import PATIENCE, Task, load_task, table_names

import kerasreg

COVERAGE, CALIBRATION_ROWS = 0.9, 200
NOISES = {"dropout": {"dropout": 0.2}, "DropConnect": {"dropconnect": 0.2}}


def measure(task: Task, noise: str, draws: int) -> list[list[float]]:
    """For each draw of calibration rows from the test rows: three coverages, and a width."""
    keras.utils.set_random_seed(task.seed)
    model = kerasreg.regularize(task.network(), **NOISES[noise], seed=task.seed)
    task.fit(model, kerasreg.callbacks.EarlyStopping(patience=PATIENCE, report=False))
    results = []
    for draw in range(draws):
        known, (x, y) = split(task.test, [CALIBRATION_ROWS], draw)
        result = kerasreg.predict_mc(model, x, calibration_data=known, seed=draw, verbose=0)
        low, high = (bound[:, 0] for bound in result.interval(COVERAGE))
        centre = kerasreg.predict_mc(model, known[0], seed=draw, verbose=0).mean[:, 0]
        rank = int(np.ceil((CALIBRATION_ROWS + 1) * COVERAGE))
        constant = np.sort(np.abs(known[1] - centre))[rank - 1]
        misses = np.abs(y - result.mean[:, 0])
        covered = misses <= 1.645 * result.std[:, 0], misses <= constant, (low <= y) & (y <= high)
        results.append([*(100 * c.mean() for c in covered), (high - low).mean() / (2 * constant)])
    return results


def main() -> None:
    options = argparse.ArgumentParser(description=__doc__)
    options.add_argument("tables", help="as for tables.py")
    options.add_argument("--splits", type=int, default=3, help="models for each table")
    options.add_argument("--draws", type=int, default=10, help="calibration sets for each model")
    arguments = options.parse_args()
    path, rows = arguments.tables, []
    names = [name for name in table_names(path) if load_task(path, name, 0).classes is None]
    header("Table", "Noise", "1.645 std %", "Constant width %", "Ours %", "Our relative width")
    for name, noise in itertools.product(names, NOISES):
        tasks = (load_task(path, name, seed) for seed in range(arguments.splits))
        rows.append(np.mean([measure(task, noise, arguments.draws) for task in tasks], axis=(0, 1)))
        row(name, noise, *(f"{value:.1f}" for value in rows[-1][:3]), f"{rows[-1][3]:.3f}")
    means = np.mean(rows, axis=0)
    row("Mean", "", *(f"{value:.1f}" for value in means[:3]), f"{means[3]:.3f}")


if __name__ == "__main__":
    main()
