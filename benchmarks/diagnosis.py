"""How often the verdict is right on labelled runs, and how long a large log takes to read.

`curves` is an .npz of 2 x epochs arrays (training and validation loss) whose keys start with
`overfit` or `non_overfit`, such as the curves of the OverfitGuard study (Li et al. 2024).
`--logs` is a folder of logs with a `labels.json`, which lists the acceptable verdicts for each
file; "refused" stands for an error.
"""

import argparse
import collections
import json
import pathlib
import tempfile
import timeit

import numpy as np
from sklearn.metrics import f1_score

import kerasreg


def score_curves(path):
    curves = dict(np.load(path))
    labels = [key.startswith("overfit") for key in curves]
    verdicts = [kerasreg.diagnose({"loss": t, "val_loss": v}).verdict for t, v in curves.values()]
    found = [verdict == "overfitting" for verdict in verdicts]
    print(f"macro-F1 {f1_score(labels, found, average='macro'):.3f}")
    for (label, verdict), count in sorted(collections.Counter(zip(labels, verdicts)).items()):
        print(f"labelled {'overfit' if label else 'not overfit'}, diagnosed {verdict}: {count}")


def score_logs(folder):
    labels = json.loads((folder / "labels.json").read_text())
    right = 0
    for name, acceptable in labels.items():
        try:
            verdict = kerasreg.diagnose(folder / name).verdict
        except ValueError:
            verdict = "refused"
        right += verdict in acceptable
        print(name, verdict, "" if verdict in acceptable else f"is not one of {acceptable}")
    print(f"acceptable: {right} of {len(labels)}")


def time_reading(rows):
    """A log in Lightning's layout: a row for each step, and a validation every hundred."""
    lines = ["epoch,step,train_loss,val_loss"]
    for step, loss in enumerate(np.linspace(1, 0.1, rows)):
        lines.append(f"{step // 100},{step},{loss},{loss + 0.1 if step % 100 == 99 else ''}")
    with tempfile.TemporaryDirectory() as folder:
        path = pathlib.Path(folder, "metrics.csv")
        path.write_text("\n".join(lines))
        seconds = min(timeit.repeat(lambda: kerasreg.diagnose(path), number=1, repeat=3))
        print(f"{rows} rows, {path.stat().st_size / 1e6:.2f} MB: {seconds:.3f} s")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("curves", nargs="?")
    parser.add_argument("--logs", type=pathlib.Path)
    parser.add_argument("--speed", action="store_true")
    options = parser.parse_args()
    if options.curves:
        score_curves(options.curves)
    if options.logs:
        score_logs(options.logs)
    if options.speed:
        for rows in (1_000, 100_000, 1_000_000):
            time_reading(rows)
