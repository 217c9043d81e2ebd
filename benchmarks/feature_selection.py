"""Adds 30 columns of noise to each table, and counts those that each method keeps."""

import argparse
import dataclasses
import json
import pathlib
import time

import keras
import numpy as np
from common import header, row
from sklearn import linear_model, model_selection
from table_protocol import Task, load_task, table_names
from table_rivals import Predictor, plain

import kerasreg

NOISE = 30


def with_noise(task: Task) -> Task:
    rng = np.random.default_rng(task.seed)
    parts = {
        name: (np.hstack([x, rng.standard_normal((len(x), NOISE), "float32")]), y)
        for name, (x, y) in (("train", task.train), ("val", task.val), ("test", task.test))
    }
    return dataclasses.replace(task, **parts)


def everything(task: Task) -> tuple[np.ndarray, Predictor]:
    return np.ones(task.train[0].shape[1], bool), plain(task)


def ours(task: Task) -> tuple[np.ndarray, Predictor]:
    result = kerasreg.select_features(
        task.network, *task.train, validation_data=task.val, seed=task.seed, verbose=0
    )
    return result.support, result.model.predict_on_batch


def lasso(task: Task) -> tuple[np.ndarray, Predictor]:
    """scikit-learn's, with the strength chosen on the same validation rows."""
    x, y = (np.concatenate(parts) for parts in zip(task.train, task.val))
    split = model_selection.PredefinedSplit(np.where(np.arange(len(x)) < len(task.train[0]), -1, 0))
    if task.classes is None:
        model = linear_model.LassoCV(cv=split).fit(x, y)
        return model.coef_ != 0, model.predict
    model = linear_model.LogisticRegressionCV(
        alphas=np.geomspace(100, 0.1, 7),
        cv=split,
        l1_ratios=[1],
        solver="saga",
        scoring="neg_log_loss",
        random_state=task.seed,
    ).fit(x, y)
    return (model.coef_ != 0).any(axis=0), model.predict_proba


def lassonet(task: Task) -> tuple[np.ndarray, Predictor]:
    """The package's default path for the same network, at its best validation loss."""
    import lassonet

    kind = lassonet.LassoNetClassifier if task.classes else lassonet.LassoNetRegressor
    model = kind(hidden_dims=(128, 128), verbose=0, torch_seed=task.seed)
    path = model.path(*task.train, X_val=task.val[0], y_val=task.val[1], return_state_dicts=True)
    best = min(path, key=lambda step: step.val_loss)
    model.load(best.state_dict)
    return best.selected.numpy(), model.predict_proba if task.classes else model.predict


METHODS = {method.__name__: method for method in (everything, ours, lasso, lassonet)}


def measure(method: str, task: Task) -> dict:
    keras.backend.clear_session()
    keras.utils.set_random_seed(task.seed)
    start = time.perf_counter()
    support, predict = METHODS[method](task)
    return {
        "seconds": time.perf_counter() - start,
        "loss": task.test_loss(np.asarray(predict(task.test[0]))),
        "real": int(support[:-NOISE].sum()),
        "noise": int(support[-NOISE:].sum()),
    }


def report(results: dict[str, dict[str, dict]]) -> None:
    """A cell is real columns kept / noise columns kept / fall in test loss, in percent."""
    baseline = results.pop("everything")

    def cell(runs: dict[str, dict], tables: list[str]) -> str:
        real, noise = (np.mean([runs[t][key] for t in tables]) for key in ("real", "noise"))
        ratio = np.exp(np.mean([np.log(runs[t]["loss"] / baseline[t]["loss"]) for t in tables]))
        return f"{real:.3g} / {noise:.2g} / {100 * (1 - ratio):.0f}"

    header("Table", "Real columns", *results)
    for table, run in baseline.items():
        row(table, run["real"], *(cell(r, [table]) if table in r else "" for r in results.values()))
    row("Mean", "", *(cell(runs, list(runs)) for runs in results.values()))
    row(
        "Seconds",
        "",
        *(f"{np.mean([r['seconds'] for r in v.values()]):.1f}" for v in results.values()),
    )


def main() -> None:
    options = argparse.ArgumentParser(description=__doc__)
    options.add_argument("tables", help="as for tables.py")
    options.add_argument("--methods", nargs="*", choices=METHODS, default=list(METHODS))
    options.add_argument("--only", nargs="*", help="names of tables")
    options.add_argument("--split", type=int, default=0)
    options.add_argument("--results", default="selection.json", help="kept, so a run can resume")
    arguments = options.parse_args()
    path = pathlib.Path(arguments.results)
    results = json.loads(path.read_text()) if path.exists() else {}
    for table in arguments.only or table_names(arguments.tables):
        task = with_noise(load_task(arguments.tables, table, arguments.split))
        for method in arguments.methods:
            if table not in results.setdefault(method, {}):
                results[method][table] = measure(method, task)
                path.write_text(json.dumps(results))
    report(results)


if __name__ == "__main__":
    main()
