"""Each benchmark script runs, for an epoch or two on made-up data, and prints its figures."""

import gzip
import math
import re
import runpy
import sys

import keras
import numpy as np
import pytest
from support import BACKEND, ROOT, normal

pytestmark = pytest.mark.slow

FOLDER = ROOT / "benchmarks"
IMAGES = "--images . --seeds 2"
# A script's arguments, and the start of a row that it prints.
RUNS = {
    "advice": (". runs.jsonl --tasks wide_logistic --seeds 0 --runs advice l2=1", "wide_logistic"),
    "callback_cost": ("--cases Convolutional", "Convolutional"),
    "diagnosis": ("curves.npz", "macro-F1"),
    "early_stopping": (f"{IMAGES} --train-sizes 64", "regression, 64"),
    "feature_selection": ("tables.npz --only classes --methods everything ours lasso", "Mean"),
    "intervals": ("tables.npz --only values --draws 1", "values"),
    "paper": (f"{IMAGES} --train-size 64 --rates 0.3 --activations relu --methods example", "relu"),
    "sparse_networks": ("--images . --seeds 1 --train-size 64 --only variational", "variational"),
    "speed": (f"--groups intervals --backends {BACKEND}", "2000"),
    "tables": ("tables.npz --only values --splits 0 --methods plain ensemble catboost", "values"),
    "tuning": ("tables.npz classes --trials 1", "classes"),
}
NEEDS = {"intervals": "mapie", "tables": "catboost"}


def write_data(folder):
    x = normal(1200, 3)
    tables = {"values/x": x, "values/y": x.sum(axis=1), "classes/x": x, "classes/y": x.argmax(1)}
    np.savez(folder / "tables.npz", **tables)
    falling = 1 / np.arange(1, 31)
    rising = falling + np.linspace(0, 1, 30)
    np.savez(folder / "curves.npz", overfit=[falling, rising], non_overfit=[falling, falling])
    rng = np.random.default_rng(0)
    for part in ("train", "t10k"):
        images, labels = bytes(16) + rng.bytes(128 * 784), bytes(8) + bytes(range(8)) * 16
        (folder / f"{part}-images-idx3-ubyte.gz").write_bytes(gzip.compress(images))
        (folder / f"{part}-labels-idx1-ubyte.gz").write_bytes(gzip.compress(labels))


def test_every_script_is_listed():
    scripts = {path.stem for path in FOLDER.glob("*.py") if "parse_args" in path.read_text()}
    assert scripts == RUNS.keys()


@pytest.mark.parametrize("script", RUNS)
def test_it_runs(script, tmp_path, monkeypatch, capfd, request):
    if script in NEEDS:
        pytest.importorskip(NEEDS[script])
    arguments, label = RUNS[script]
    write_data(tmp_path)
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(FOLDER)
    monkeypatch.setattr(sys, "argv", [script, *arguments.split()])
    monkeypatch.setattr("kerasreg.sparse.path._GROWTH", 4.0)
    monkeypatch.setenv("KERAS_MAX_EPOCHS", "2")
    # The callback's cost is that of its later epochs, so those are cut short instead.
    config = keras.config
    limit = config.set_max_steps_per_epoch if script == "callback_cost" else config.set_max_epochs
    limit(2)
    request.addfinalizer(lambda: limit(None))
    runpy.run_path(str(FOLDER / f"{script}.py"), run_name="__main__")
    line = re.search(rf"^(?:\| )?{label}(.*)", capfd.readouterr().out, re.MULTILINE)[1]
    figures = [float(figure) for figure in re.findall(r"\d+|\bnan\b|\binf\b", line)]
    assert figures and all(map(math.isfinite, figures))
