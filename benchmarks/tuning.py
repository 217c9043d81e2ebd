"""Seconds for one run and for a search of 30 trials, each against what it replaces."""

import argparse
import os
import pathlib
import subprocess
import sys

from common import header, row
from table_protocol import load_task
from tables import measure

# Each search gets a fresh process, so that none profits from another's warm caches.
SEARCH = """
import sys, time, keras, kerasreg, table_protocol, table_rivals
task = table_protocol.load_task(sys.argv[1], sys.argv[2], 0)
keras.utils.set_random_seed(0)
start = time.perf_counter()
if sys.argv[3] == "KerasTuner":
    table_rivals.keras_tuner(task)
else:
    kerasreg.tune(task.network, *task.train, **task.fit_arguments, trials=table_protocol.TRIALS)
print(time.perf_counter() - start)
"""


def time_runs(path: str, names: list[str]) -> None:
    header("Table", "Plain s", "Ensemble s", "Ratio")
    measure("plain", load_task(path, names[0], 0, rows=64))  # Keras loads much on first use.
    for name in names:
        task = load_task(path, name, 0)
        plain, ours = (measure(method, task)[0]["seconds"] for method in ("plain", "ensemble"))
        row(name, f"{plain:.1f}", f"{ours:.1f}", f"{ours / plain:.1f}")


def time_searches(path: str, name: str, checkouts: list[str]) -> None:
    header(f"Search on {name}", "Seconds", "tune's share")
    ours = None
    for search in ("tune", "KerasTuner", *checkouts):
        environment = dict(os.environ)
        if search in checkouts:
            environment["PYTHONPATH"] = os.path.abspath(search)
        output = subprocess.run(
            [sys.executable, "-c", SEARCH, os.path.abspath(path), name, search],
            cwd=pathlib.Path(__file__).parent,
            env=environment,
            capture_output=True,
            text=True,
            check=True,
        ).stdout
        seconds = float(output.split()[-1])
        ours = ours or seconds
        row(search, f"{seconds:.0f}", f"{ours / seconds:.2f}")


if __name__ == "__main__":
    options = argparse.ArgumentParser(description=__doc__)
    options.add_argument("tables", help="as for tables.py")
    options.add_argument("--runs", nargs="*", default=[], help="tables to time single runs on")
    options.add_argument("--search", help="the table to time searches on")
    options.add_argument("--against", nargs="*", default=[], help="checkouts of other releases")
    arguments = options.parse_args()
    if arguments.runs:
        time_runs(arguments.tables, arguments.runs)
    if arguments.search:
        time_searches(arguments.tables, arguments.search, arguments.against)
