"""Scores the first line of the advice against the plain model, or other `recipe` calls.

A run is `keras` (Keras's EarlyStopping), `ours` (ours), `advice` (ours, inside the advised
recipe), `plain` (a fixed number of epochs), or arguments for `recipe`, such as "dropout=0.3".
"""

import argparse
import contextlib
import re
import time
from typing import Any

import keras
import numpy as np
from advice_tasks import TASKS, Task
from common import header, row, score_outputs

import kerasreg
from kerasreg.diagnosis.model_facts import describe
from kerasreg.diagnosis.remedies import regularise


def block(run: str, model: keras.Model) -> Any:
    if run in ("plain", "keras", "ours"):
        return contextlib.nullcontext()
    call = f"kerasreg.recipe(model, {run})"
    if run == "advice":
        call = re.findall(r"`with (kerasreg\.recipe\(.*?\)):`", regularise(describe(model))[0])[0]
    return eval(call, {"keras": keras, "kerasreg": kerasreg, "model": model})


def measure(task: Task, run: str, seed: int, options: argparse.Namespace) -> list[float]:
    """Error, loss and epochs."""
    keras.utils.set_random_seed(seed)
    model = task.build()
    callbacks = []
    if run == "keras":
        callbacks = [keras.callbacks.EarlyStopping(patience=task.patience, restore_best_weights=True)]
    elif run != "plain":
        callbacks = [kerasreg.callbacks.EarlyStopping(patience=task.patience, report=False)]
    with block(run, model):
        history = model.fit(
            *task.train,
            validation_data=task.val,
            batch_size=task.batch_size,
            epochs=options.epochs,
            callbacks=callbacks,
            verbose=0,
        )
    x, y = task.val if options.validation else task.test
    return [*score_outputs(model.predict(x, batch_size=250, verbose=0), y), len(history.epoch)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("task", choices=TASKS)
    parser.add_argument("data", help="the file or folder that holds the task's data")
    parser.add_argument("runs", nargs="*", default=["keras", "ours", "advice"])
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    parser.add_argument("--epochs", type=int, default=300)
    parser.add_argument("--validation", action="store_true", help="to choose among recipes")
    options = parser.parse_args()
    tasks = [(t, seed) for seed in options.seeds for t in TASKS[options.task](options.data, seed)]
    header("Run", "Error %", "Loss (geometric mean)", "Epochs", "CPU seconds", "Each run")
    for run in options.runs:
        start = time.process_time()
        errors, losses, epochs = np.array([measure(t, run, s, options) for t, s in tasks]).T
        row(
            run,
            f"{np.nanmean(errors):.1f}",
            f"{np.exp(np.log(losses).mean()):.3f}",
            f"{epochs.mean():.0f}",
            f"{(time.process_time() - start) / len(tasks):.0f}",
            ", ".join(f"{error:.1f} / {loss:.3f}" for error, loss in zip(errors, losses)),
        )


if __name__ == "__main__":
    main()
