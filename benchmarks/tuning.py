"""Seconds for a search by `tune`, and for one of as many trials by KerasTuner."""

import argparse
import os
import pathlib
import subprocess
import sys

from common import header, row
from table_protocol import TRIALS

# Each search gets a fresh process, so that none profits from another's warm caches.
SEARCH = """
import sys, time, keras, kerasreg, table_protocol, table_rivals
_, path, table, trials, search = sys.argv
task = table_protocol.load_task(path, table, 0)
keras.utils.set_random_seed(0)
start = time.perf_counter()
if search == "KerasTuner":
    table_rivals.keras_tuner(task, int(trials))
else:
    kerasreg.tune(task.network, *task.train, **task.fit_arguments, trials=int(trials))
print(time.perf_counter() - start)
"""


def seconds_of(search: str, path: str, table: str, trials: int) -> float:
    command = [sys.executable, "-c", SEARCH, os.path.abspath(path), table, str(trials), search]
    folder = pathlib.Path(__file__).parent
    output = subprocess.run(command, cwd=folder, capture_output=True, text=True, check=True).stdout
    return float(output.split()[-1])


if __name__ == "__main__":
    options = argparse.ArgumentParser(description=__doc__)
    options.add_argument("tables", help="as for tables.py")
    options.add_argument("table", help="the name of the one to search on")
    options.add_argument("--trials", type=int, default=TRIALS)
    arguments = options.parse_args()
    ours, theirs = (
        seconds_of(search, arguments.tables, arguments.table, arguments.trials)
        for search in ("tune", "KerasTuner")
    )
    header("Table", "`tune`, s", "KerasTuner, s", "Ratio")
    row(arguments.table, f"{ours:.0f}", f"{theirs:.0f}", f"{ours / theirs:.2f}")
