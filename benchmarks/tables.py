"""Test loss and time on tables: one ensemble run and `tune`, beside what people use today."""

import argparse
import collections
import json
import pathlib
import time

import keras
import numpy as np
import table_rivals
from common import header, row
from table_protocol import PATIENCE, TRIALS, Task, load_task, table_names
from table_rivals import Predictor

import kerasreg

ADVICE = {"ensemble": 16, "dropout": 0.1, "feature_penalty": 1e-3, "learning_rate": 3e-3}
SINGLE_RUNS = {
    "dropout": {"dropout": 0.3},
    "one_network": {**ADVICE, "ensemble": None},
    "ensemble": ADVICE,
    "no_feature_penalty": {**ADVICE, "feature_penalty": None},
}
RIVALS = ("plain", "boosting", "catboost", "tabm", "keras_tuner")


def train(method: str, task: Task) -> dict[str, Predictor]:
    """Ways to predict, by the name of their column."""
    if method in RIVALS:
        return {method: getattr(table_rivals, method)(task)}
    if method in SINGLE_RUNS:
        model = kerasreg.regularize(task.network(), **SINGLE_RUNS[method], seed=task.seed)
        stop = kerasreg.callbacks.EarlyStopping(patience=PATIENCE, report=False)
        return {method: task.fit(model, stop).predict_on_batch}
    result = kerasreg.tune(
        task.network, *task.train, **task.fit_arguments, trials=TRIALS, seed=task.seed
    )
    return {
        "tune_model": result.model.predict_on_batch,
        "tune": result.ensemble.predict_on_batch,
    }


def measure(method: str, task: Task) -> list[dict]:
    keras.backend.clear_session()
    keras.utils.set_random_seed(task.seed)
    start = time.perf_counter()
    predictors = train(method, task)
    seconds = time.perf_counter() - start
    return [
        {"method": name, "loss": task.test_loss(predict(task.test[0])), "seconds": seconds}
        for name, predict in predictors.items()
    ]


def report(records: list[dict]) -> None:
    """Each method is compared with the plain network on the splits that both have."""
    losses: dict = collections.defaultdict(lambda: collections.defaultdict(dict))
    for record in records:
        losses[record["method"]][record["table"]][record["split"]] = record["loss"]
    plain = losses.pop("plain")
    ratios = {
        method: {
            table: np.mean(list(own.values())) / np.mean([plain[table][split] for split in own])
            for table, own in tables.items()
        }
        for method, tables in losses.items()
    }
    header("Table", "Plain loss", *(f"{method} %" for method in ratios))
    for table, own in plain.items():
        gains = (f"{100 * (1 - r[table]):.1f}" if table in r else "" for r in ratios.values())
        row(table, f"{np.mean(list(own.values())):.4f}", *gains)
    columns = [np.array(list(r.values())) for r in ratios.values()]
    row("Geometric mean", "", *(f"{100 * (1 - np.exp(np.log(c).mean())):.1f}" for c in columns))
    row("Median", "", *(f"{100 * (1 - np.median(c)):.1f}" for c in columns))
    row("Tables won", "", *(f"{np.sum(c < 1)} of {len(c)}" for c in columns))
    times = ([r["seconds"] for r in records if r["method"] == name] for name in ("plain", *ratios))
    row("Mean seconds", *(f"{np.mean(taken):.1f}" for taken in times))


def main() -> None:
    options = argparse.ArgumentParser(description=__doc__)
    options.add_argument("tables", help="an .npz file with the arrays NAME/x and NAME/y")
    options.add_argument("--methods", nargs="*", choices=[*RIVALS, *SINGLE_RUNS, "tune"])
    options.add_argument("--only", nargs="*", help="names of tables")
    options.add_argument("--splits", nargs="*", type=int, default=[0, 1])
    options.add_argument("--rows", type=int, default=800, help="training rows")
    options.add_argument("--results", default="tables.jsonl", help="kept, so a run can resume")
    options.set_defaults(methods=[*RIVALS, *SINGLE_RUNS, "tune"])
    arguments = options.parse_args()
    path = pathlib.Path(arguments.results)
    path.touch()

    def records() -> list[dict]:
        return [json.loads(line) for line in path.read_text().splitlines()]

    names = arguments.only or table_names(arguments.tables)
    measure("plain", load_task(arguments.tables, names[0], 0, 64))  # Keras loads much on first use.
    for split in arguments.splits:
        for table in names:
            for method in arguments.methods:
                key = {"table": table, "split": split, "rows": arguments.rows}
                if any(r.items() >= {**key, "method": method}.items() for r in records()):
                    continue
                task = load_task(arguments.tables, table, split, arguments.rows)
                lines = [json.dumps({**key, **record}) for record in measure(method, task)]
                with path.open("a") as file:
                    print(*lines, sep="\n", file=file)
    wanted = (r for r in records() if r["rows"] == arguments.rows)
    report([record for record in wanted if record["split"] in arguments.splits])


if __name__ == "__main__":
    main()
