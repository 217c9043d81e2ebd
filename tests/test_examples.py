"""Each example runs, and shows what it claims to."""

import re

import pytest
from support import ROOT, python

pytestmark = pytest.mark.slow


@pytest.fixture
def run(tmp_path):
    def run_example(name, afterwards=""):
        """`afterwards` is code that sees the example's variables."""
        script = f"""
import runpy, sys
sys.path.insert(0, {str(ROOT / "examples")!r})
exec({afterwards!r}, runpy.run_path({str(ROOT / "examples" / f"{name}.py")!r}))
"""
        return python("-c", script, cwd=tmp_path)

    return run_example


def noise_of(layer):
    """Code that prints how far a layer's training outputs lie from those of inference."""
    difference = f"{layer}(test[0], training=True) - {layer}(test[0])"
    return f"print('noise', float(keras.ops.mean(keras.ops.abs({difference}))))"


def figures(pattern, output):
    return [float(number) for number in re.findall(pattern + r" +([\d.]+)", output)]


def test_quickstart(run):
    output = run("quickstart")
    by_keras, ours, advised, reloaded = figures("test loss", output)
    assert (
        "`kerasreg.regularize(build_model(), ensemble=16, dropout=0.1, feature_penalty=" in output
    )
    assert reloaded == advised < min(by_keras, ours) / 1.3


def test_weight_dropped_lstm(run):
    output = run("weight_dropped_lstm", noise_of("model.layers[0]"))
    errors = figures("test error", output)
    assert figures("noise", output)[-1] > 0.01
    assert len(errors) == 3
    assert max(errors) < 15


def test_uncertainty(run, tmp_path):
    assert figures("digit:", run("uncertainty"))[0] > 0.8
    assert (tmp_path / "uncertainty.png").exists()


def test_feature_selection(run):
    output = run("feature_selection")
    first_only, by_hand, selected = figures("noise columns", output)
    assert first_only > 25
    assert by_hand < 15
    assert selected == 0
    assert figures("real columns", output) == [4, 4, 4]


def test_compress(run):
    output = run("compress")
    dense, *sparse = figures(r"total +[\d,]+ +[\d,]+", output)
    assert dense == 0
    assert min(sparse) > 80
    assert max(figures("test error", output)) < 5


def test_tied_autoencoder(run):
    untied, tied = figures("MSE", run("tied_autoencoder"))
    assert tied < untied
