"""The main job runs from a clean install with the required dependencies only."""

import shutil
import subprocess
import sys

import pytest
from support import INSTALLED_BACKENDS, ROOT, python

MAIN_JOB = """
import keras, kerasreg, numpy as np
assert "site-packages" in kerasreg.__file__
x = np.random.default_rng(0).normal(size=(200, 8))
train, val = (x[:100], x[:100, 0] > 0), (x[100:], x[100:, 0] > 0)
hidden = kerasreg.layers.DropConnectDense(32, activation="relu")
model = keras.Sequential([keras.Input((8,)), hidden, keras.layers.Dense(1, "sigmoid")])
model.compile(keras.optimizers.Adam(0.02), "binary_crossentropy")
stop = kerasreg.callbacks.EarlyStopping()
model.fit(*train, validation_data=val, epochs=8, verbose=0, callbacks=[stop])
model.save("model.keras")
assert abs(keras.saving.load_model("model.keras").evaluate(*val, verbose=0) - stop.best) < 1e-4
assert "<table>" in stop.diagnosis._repr_html_()
tune = lambda: kerasreg.tune(lambda: model, *train, validation_data=val)
for extra in (stop.diagnosis.plot, tune):
    try:
        extra()
    except ImportError as error:
        print(error)
"""


@pytest.mark.slow
def test_from_a_wheel_and_from_a_git_url(tmp_path):
    def run(*command, cwd=tmp_path):
        done = subprocess.run(command, cwd=cwd, capture_output=True, text=True)
        assert done.returncode == 0, done.stderr[-3000:]
        return done.stdout

    source = tmp_path / "source"
    shutil.copytree(ROOT / "kerasreg", source / "kerasreg")
    for name in ("pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, source)
    run("git", "init", cwd=source)
    run("git", "add", ".", cwd=source)
    run("git", "-c", "user.name=test", "-c", "user.email=", "commit", "-m", "Test", cwd=source)
    run(sys.executable, "-m", "pip", "wheel", "--no-deps", source)
    run(sys.executable, "-m", "venv", "env")
    interpreter = tmp_path / "env/bin/python"
    for origin in (next(tmp_path.glob("*.whl")), f"git+{source.as_uri()}"):
        run(interpreter, "-m", "pip", "install", "--no-compile", origin)
        assert list(tmp_path.glob("env/lib/*/site-packages/kerasreg/py.typed"))
        output = run(interpreter, "-c", MAIN_JOB)
        assert "pip install matplotlib" in output
        assert "pip install optuna" in output
        run(interpreter, "-m", "pip", "uninstall", "--yes", "kerasreg")
    shutil.rmtree(tmp_path / "env")


WITHOUT_TENSORFLOW = """
import sys
sys.modules["tensorflow"] = None  # Importing it now fails, as if it were not installed.
import keras, kerasreg, numpy as np
x = np.random.default_rng(0).normal(size=(120, 3))
y = x[:, 0] > 0
def build():
    layers = [keras.Input((3,)), keras.layers.Dense(8, "relu"), keras.layers.Dense(1, "sigmoid")]
    model = keras.Sequential(layers)
    model.compile(keras.optimizers.Adam(0.05), "binary_crossentropy")
    return model
model, stop = kerasreg.regularize(build(), dropconnect=0.1), kerasreg.callbacks.EarlyStopping()
with kerasreg.recipe(model, mixup=0.2):
    model.fit(x, y, validation_split=0.5, epochs=8, verbose=0, callbacks=[stop])
kerasreg.strip(model).save("model.keras")
loaded = keras.saving.load_model("model.keras")
loaded.compile(loss="binary_crossentropy")
assert abs(loaded.evaluate(x[60:], y[60:], verbose=0) - stop.best) < 1e-4
assert kerasreg.predict_mc(model, x, calibration_data=(x, y)).label_sets(0.9).shape == (120, 2)
options = {"validation_split": 0.5, "epochs": 2, "verbose": 0}
assert kerasreg.tune(build, x, y, trials=2, **options).ensemble.predict(x).shape == (120, 1)
print("kept", kerasreg.select_features(build, x, y, **options).columns)
"""


@pytest.mark.slow
@pytest.mark.parametrize("backend", [b for b in INSTALLED_BACKENDS if b != "tensorflow"])
def test_without_tensorflow(backend, tmp_path):
    assert "kept [0]" in python("-c", WITHOUT_TENSORFLOW, cwd=tmp_path, KERAS_BACKEND=backend)


@pytest.mark.slow
def test_importing_loads_nothing_heavy_beyond_keras():
    script = """
import sys, keras
before = set(sys.modules)
import kerasreg
print(*{name.partition(".")[0] for name in set(sys.modules) - before} - sys.stdlib_module_names)
"""
    assert python("-c", script).split() == ["kerasreg"]
