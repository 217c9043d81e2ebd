"""Scores the first line of the advice against the plain model, or other `recipe` calls.

A run is `keras` (Keras's EarlyStopping), `ours` (ours), `advice` (ours, inside the advised
recipe), or arguments for `recipe`, such as "dropout=0.3". The `keras` run also gives the row
`plain`, its last epoch. Losses are geometric means. Choose among recipes by the validation loss.
"""

import argparse
import contextlib
import re
import statistics
from typing import Any

import keras
import numpy as np
from advice_tasks import TASKS, Task
from common import header, row, score_outputs

import kerasreg
from kerasreg.diagnosis.model_facts import describe
from kerasreg.diagnosis.remedies import regularise


def block(run: str, model: keras.Model) -> Any:
    if run in ("keras", "ours"):
        return contextlib.nullcontext()
    call = f"kerasreg.recipe(model, {run})"
    if run == "advice":
        calls = re.findall(r"`with (kerasreg\.recipe\(.*?\)):`", regularise(describe(model))[0])
        if not calls:
            raise SystemExit("The advice for this model is an ensemble, which tables.py scores.")
        call = calls[0]
    return eval(call, {"keras": keras, "kerasreg": kerasreg, "model": model})


def measure(task: Task, run: str, seed: int, epochs: int) -> dict[str, list[float]]:
    """Test error, test loss, validation loss and epochs, by the name of the row."""
    keras.utils.set_random_seed(seed)
    model = task.build()
    stop = kerasreg.callbacks.EarlyStopping(patience=task.patience, report=False)
    if run == "keras":
        stop = keras.callbacks.EarlyStopping(patience=task.patience, restore_best_weights=True)
    last: list[np.ndarray] = []
    keep_last = keras.callbacks.LambdaCallback(
        on_train_end=lambda _: last.extend(model.get_weights())
    )
    with block(run, model):
        history = model.fit(
            *task.train,
            validation_data=task.val,
            batch_size=task.batch_size,
            epochs=epochs,
            callbacks=[keep_last, stop],
            verbose=0,
        )

    def scores() -> list[float]:
        test, val = (
            score_outputs(model.predict(x, 250, verbose=0), y) for x, y in (task.test, task.val)
        )
        return [*test, val[1], len(history.epoch)]

    rows = {run: scores()}
    if run == "keras":
        model.set_weights(last)
        rows = {"plain": scores(), **rows}
    return rows


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("task", choices=TASKS)
    parser.add_argument("data", help="the file or folder that holds the task's data")
    parser.add_argument("runs", nargs="*", default=["keras", "ours", "advice"])
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    parser.add_argument("--epochs", type=int, default=300)
    options = parser.parse_args()
    tasks = [(t, seed) for seed in options.seeds for t in TASKS[options.task](options.data, seed)]
    header("Run", "Validation loss", "Test error %", "Test loss", "Epochs", "Each run")
    for run in options.runs:
        results = [measure(task, run, seed, options.epochs) for task, seed in tasks]
        for name in results[0]:
            errors, losses, val_losses, epochs = np.array([result[name] for result in results]).T
            row(
                name,
                f"{statistics.geometric_mean(val_losses):.3f}",
                f"{np.nanmean(errors):.1f}",
                f"{statistics.geometric_mean(losses):.3f}",
                f"{epochs.mean():.0f}",
                ", ".join(f"{error:.1f} / {loss:.3f}" for error, loss in zip(errors, losses)),
            )


if __name__ == "__main__":
    main()
