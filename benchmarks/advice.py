"""Trains with the callback, pastes the first call of its advice, trains again, and compares.

A run is `advice`; `second`, the advice that follows the advised run; `keras`, with Keras's
EarlyStopping; or fixed arguments for `recipe`. Each result is added to a file, and is not measured
again, so several processes can share the work. The table shows all that the file holds.
"""

import argparse
import collections
import contextlib
import dataclasses
import json
import pathlib
import re
import statistics
import time
from typing import Any

import keras
import numpy as np
from advice_tasks import DESIGN, HELD_OUT, Task
from common import Pair, header, row

import kerasreg

TASKS = DESIGN | HELD_OUT
FIXED = ["dropout=0.2", "l2=1e-3", "weight_decay=0.3"]


def scores(model: keras.Model, data: Pair) -> dict[str, float]:
    """The loss without penalties, and a classifier's error in percent."""
    x, y = data
    outputs = model.predict(x, 250, verbose=0)
    targets = y.reshape(outputs.shape) if y.size == outputs.size else y
    loss = np.mean(keras.ops.convert_to_numpy(keras.losses.get(model.loss)(targets, outputs)))
    error = np.nan if y.size == outputs.size else 100 * np.mean(outputs.argmax(axis=-1) != y)
    return {"loss": float(loss), "error": float(error)}


def train(task: Task, seed: int, call: str | None = None, stock: bool = False) -> dict[str, Any]:
    """One run, inside `call` if that is a recipe, or of its result if it makes a copy."""
    keras.backend.clear_session(free_memory=False)
    keras.utils.set_random_seed(seed)
    model, block = task.build(), contextlib.nullcontext()
    if call:
        made = eval(
            call, {"keras": keras, "kerasreg": kerasreg, "model": model, "build_model": task.build}
        )
        model, block = (made, block) if isinstance(made, keras.Model) else (model, made)
    stop = kerasreg.callbacks.EarlyStopping(report=False)
    if stock:
        stop = keras.callbacks.EarlyStopping(patience=stop.patience, restore_best_weights=True)
    marks: list[float] = []
    clock = keras.callbacks.LambdaCallback(on_train_end=lambda _: marks.append(time.perf_counter()))
    start = time.perf_counter()
    with contextlib.redirect_stdout(None), block:
        history = model.fit(
            *task.train,
            validation_data=task.val,
            epochs=task.epochs,
            callbacks=[clock, stop],
            verbose=0,
            **task.options,
        )
    return {
        "call": call,
        "epochs": len(history.epoch),
        "seconds": marks[0] - start,
        "seconds_to_end": time.perf_counter() - marks[0],
        "advice": "" if stock else stop.diagnosis.advice,
        **scores(model, task.test),
    }


def follow(task: Task, seed: int, earlier: dict[str, Any]) -> dict[str, Any]:
    """Does what the earlier run's advice says. Without a call in it, that run's result stands."""
    advice = earlier["advice"]
    if advice.startswith("Values are"):
        return on_scaled_data(task, seed)
    call = re.search(r"`(?:with )?(kerasreg\.re(?:cipe|gularize)\(.*?\)):?`", advice)
    if call is None:
        return {**earlier, "call": None}
    epochs = re.search(r"Allow about (\d+) epochs", advice)
    task = dataclasses.replace(task, epochs=max(task.epochs, int(epochs[1]) if epochs else 0))
    return train(task, seed, call[1])


def on_scaled_data(task: Task, seed: int) -> dict[str, Any]:
    """A regression after its columns and its target are standardised, in the old units."""
    x, y = task.train
    parts = {
        name: (
            (a - x.mean(axis=0)) / np.where(x.std(axis=0), x.std(axis=0), 1),
            (b - y.mean()) / y.std(),
        )
        for name, (a, b) in (("train", task.train), ("val", task.val), ("test", task.test))
    }
    result = train(dataclasses.replace(task, **parts), seed)
    return {**result, "call": "standardise", "advice": "", "loss": result["loss"] * float(y.var())}


def read(path: pathlib.Path) -> dict[tuple[str, int, str], dict[str, Any]]:
    lines = map(json.loads, path.read_text().splitlines() if path.exists() else [])
    return {(line["task"], line["seed"], line["run"]): line for line in lines}


def measure(name: str, seed: int, runs: list[str], data: pathlib.Path, path: pathlib.Path) -> None:
    task = None
    for run in ["plain", *runs]:
        done = read(path)
        if (name, seed, run) in done:
            continue
        task = task or TASKS[name](data, seed)
        if run in ("advice", "second"):
            result = follow(task, seed, done[name, seed, "plain" if run == "advice" else "advice"])
        elif run in ("plain", "keras"):
            result = train(task, seed, stock=run == "keras")
        else:
            try:
                result = train(task, seed, f"kerasreg.recipe(model, {run})")
            except kerasreg.techniques.target.NothingToRegularize:
                result = done[name, seed, "plain"]
        with path.open("a") as file:
            print(json.dumps({**result, "task": name, "seed": seed, "run": run}), file=file)


def show(path: pathlib.Path) -> None:
    """By how many percent each run lowers the plain run's test loss, as a geometric mean."""
    done = read(path)
    runs = [run for run in dict.fromkeys(key[2] for key in done) if run != "plain"]
    ratios, advised = collections.defaultdict(list), collections.defaultdict(dict)
    for (name, seed, run), result in done.items():
        ratios[name, run].append(result["loss"] / done[name, seed, "plain"]["loss"])
        if run == "advice":
            words = re.findall(r"(?:layers\.Random|, )(\w+)[(=]", result["call"] or "")
            advised[name] |= dict.fromkeys(words or [result["call"] or "nothing"])

    def gains(names: list[str]) -> list[str]:
        means = [
            [statistics.geometric_mean(ratios[n, run]) for n in names if ratios[n, run]]
            for run in runs
        ]
        return [f"{100 * (1 - statistics.geometric_mean(m)):.1f}" if m else "" for m in means]

    for title, half in (("Design half", DESIGN), ("Held-out half", HELD_OUT)):
        header(title, *runs, "Advised")
        for name in half:
            row(name, *gains([name]), ", ".join(w for w in advised[name] if w != "interpolation"))
        row("**all**", *gains(list(half)), "")
    row("**both halves**", *gains(list(TASKS)), "")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=pathlib.Path, help="the folder that advice_data.py describes")
    parser.add_argument("results", type=pathlib.Path, help="a file of JSON lines")
    parser.add_argument("--tasks", nargs="*", choices=TASKS, default=list(TASKS))
    parser.add_argument("--runs", nargs="*", default=["advice", *FIXED])
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    options = parser.parse_args()
    for seed in options.seeds:
        for name in options.tasks:
            measure(name, seed, options.runs, options.data, options.results)
    show(options.results)
