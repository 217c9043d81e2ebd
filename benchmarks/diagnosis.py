"""How often the verdict is right on labelled runs, and how long a large log takes to read.

`curves` is an .npz of 2 x epochs arrays (training and validation loss) whose keys start with
`overfit` or `non_overfit`, such as the curves of the OverfitGuard study (Li et al. 2024).
`--logs` is a folder of logs with a `labels.json`, which lists the acceptable verdicts for each
file; "refused" stands for an error. `--public` scores the logs listed in `public_logs.csv`, and
first fetches from GitHub those that its folder lacks.
"""

import argparse
import collections
import csv
import json
import pathlib
import subprocess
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


def fetch_public_logs(folder):
    """The acceptable verdicts for each listed log, by its path in `folder`."""
    labels = {}
    with pathlib.Path(__file__).with_name("public_logs.csv").open() as listing:
        for repository, commit, path, acceptable in list(csv.reader(listing))[1:]:
            clone, url = folder / repository, f"https://github.com/{repository}"
            if not (clone / path).exists():
                # Only the log is downloaded, and not the weights that may lie beside it.
                if not clone.exists():
                    options = ["-q", "--no-checkout", "--filter=blob:none"]
                    subprocess.run(["git", "clone", *options, url, clone], check=True)
                files = path if pathlib.Path(path).suffix else f"{path}/*tfevents*"
                subprocess.run(["git", "-C", clone, "checkout", commit, "--", files], check=True)
            labels[f"{repository}/{path}"] = acceptable.split()
    return labels


def score_logs(folder, labels):
    right = 0
    for name, acceptable in labels.items():
        try:
            verdict = kerasreg.diagnose(folder / name).verdict
        except ValueError:
            verdict = "refused"
        right += verdict in acceptable
        print(name, verdict, "" if verdict in acceptable else f"is not one of {acceptable}")
    print(f"acceptable: {right} of {len(labels)}")


def lightning_lines(rows):
    """A row for each step, and a validation every hundred."""
    yield "epoch,step,train_loss,val_loss"
    for step, loss in enumerate(np.linspace(1, 0.1, rows)):
        yield f"{step // 100},{step},{loss},{loss + 0.1 if step % 100 == 99 else ''}"


def keras_lines(rows):
    """A progress bar that is drawn a hundred times an epoch."""
    for step, loss in enumerate(np.linspace(1, 0.1, rows)):
        if step % 100 == 0:
            yield f"Epoch {step // 100 + 1}/{rows // 100}"
        validation = f" - val_loss: {loss + 0.1:.4f}" if step % 100 == 99 else ""
        yield f"{step % 100 + 1}/100 ━━━━ 1s 2ms/step - loss: {loss:.4f}{validation}"


def loop_lines(rows):
    for step, loss in enumerate(np.linspace(1, 0.1, rows)):
        yield f"Epoch {step // 100 + 1}, batch {step % 100}, loss: {loss:.4f}"
        if step % 100 == 99:
            yield f"Validation loss: {loss + 0.1:.4f}"


def time_reading(make_lines, rows):
    with tempfile.TemporaryDirectory() as folder:
        path = pathlib.Path(folder, "log")
        path.write_text("\n".join(make_lines(rows)) + "\n", encoding="utf-8")
        seconds = min(timeit.repeat(lambda: kerasreg.diagnose(path), number=1, repeat=3))
        size = path.stat().st_size / 1e6
        print(f"{make_lines.__name__}, {rows} rows, {size:.2f} MB: {seconds:.3f} s")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("curves", nargs="?")
    parser.add_argument("--logs", type=pathlib.Path)
    parser.add_argument("--public", type=pathlib.Path)
    parser.add_argument("--speed", action="store_true")
    options = parser.parse_args()
    if options.curves:
        score_curves(options.curves)
    if options.logs:
        score_logs(options.logs, json.loads((options.logs / "labels.json").read_text()))
    if options.public:
        score_logs(options.public, fetch_public_logs(options.public))
    if options.speed:
        for make_lines in (lightning_lines, keras_lines, loop_lines):
            for rows in (1_000, 100_000):
                time_reading(make_lines, rows)
        time_reading(lightning_lines, 1_000_000)
