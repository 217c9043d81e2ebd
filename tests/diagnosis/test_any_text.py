"""Any text gives a verdict or a clear error, with work that grows no faster than the text."""

import contextlib
import io
import json
import subprocess
import sys

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from known_run import printed
from support import ROOT

from kerasreg import diagnose

NAMES = [
    *("epoch", "step", "loss", "val_loss", "train_loss", "valid_loss", "eval_loss", "test_loss"),
    *("val_acc", "acc", "lr", "grad_norm", "train_runtime", "phase", "val_loss_step"),
    *("train/box_loss", "val/box_loss", "metrics/mAP50-95(B)", "metrics/accuracy_top1"),
]
CELLS = ["", "0", "1", "2", "3", "0.5", "-1.5", "0.", "1e99", "nan", "inf", "#na#", "val", "1,5"]
PIECES = [
    *NAMES,
    *CELLS,
    *("Epoch 1/9\n", "Epoch 2/9\n", "5/5 - 1s - ", "loss: 0.5000", " - val_loss: 0.6000", "%|"),
    *(": ", " ", ",", ";", "\n", "\r", "\b", "\x1b[1m", "/", "%", '"', "{", "[", "#", "²", "٣"),
]
LOGS = [
    printed("Epoch {n}/20\n5/5 - 1s - loss: {loss} - val_loss: {val}\n"),
    printed("Epoch {n} step {step} loss {loss}\nval loss {val} acc {percent}%\n"),
    "epoch,step,train_loss,val_loss\n" + printed("{t},{step},{loss},\n,{t},,{val}\n"),
    printed('{{"epoch": {n}, "loss": {loss}, "eval_loss": {val}}}\n'),
]
soups = st.lists(st.sampled_from(PIECES), max_size=40).map("".join)
pairs = st.lists(st.tuples(st.sampled_from(NAMES), st.sampled_from(CELLS)), max_size=4)
rows = st.lists(pairs.map(dict), max_size=12)
values = st.recursive(
    st.none() | st.floats() | st.integers() | soups,
    lambda inner: (
        st.lists(inner, max_size=4)
        | st.dictionaries(
            st.sampled_from([*NAMES, "0", "cells", "outputs", "text", "data", "columns"]), inner
        )
    ),
    max_leaves=12,
)


@st.composite
def tables(draw):
    header = draw(st.lists(st.sampled_from(NAMES), min_size=1, max_size=5))
    row = st.lists(st.sampled_from(CELLS[:-1]), min_size=len(header), max_size=len(header))
    return "\n".join(map(",".join, [header, *draw(st.lists(row, max_size=12))]))


@st.composite
def damaged_logs(draw):
    log = draw(st.sampled_from(LOGS))
    start, end = (draw(st.integers(0, len(log))) for _ in range(2))
    return log[:start] + draw(soups) + log[end:]


def in_notebook(text):
    shown = {"data": {"text/plain": "HTML object", "text/html": f"<tr><td>{text}"}}
    return json.dumps({"cells": [{"outputs": [{"text": text}, shown]}]})


TEXTS = {
    "any": st.text(),
    "pieces of logs": soups,
    "tables": tables(),
    "printed pairs": rows.map(lambda rows: "\n".join(str(row).strip("{}") for row in rows)),
    "JSON rows": rows.map(json.dumps),
    "any JSON": values.map(json.dumps),
    "damaged logs": damaged_logs(),
    "notebooks": damaged_logs().map(in_notebook),
}


@pytest.mark.thorough
@pytest.mark.filterwarnings("error::RuntimeWarning")
@pytest.mark.parametrize("kind", TEXTS)
@given(data=st.data())
def test_any_text_gives_a_verdict_or_a_clear_error(kind, data):
    try:
        diagnosis = diagnose(io.StringIO(data.draw(TEXTS[kind])))
    except ValueError as error:
        # Our own `raise`, and not an error that NumPy or `float` met on the way.
        origin = pytest.ExceptionInfo.from_exception(error).traceback[-1]
        assert str(origin.statement).lstrip().startswith("raise"), error
        assert origin.path.is_relative_to(ROOT / "kerasreg"), error
    else:
        json.dumps(diagnosis.to_dict(), allow_nan=False)


def count_calls(text):
    calls = []
    sys.setprofile(lambda *event: calls.append(None))
    try:
        with contextlib.suppress(ValueError):
            diagnose(io.StringIO(text))
    finally:
        sys.setprofile(None)
    return len(calls)


@settings(max_examples=25)
@given(st.sampled_from(["", *(log[:90] for log in LOGS)]), soups)
def test_the_calls_grow_linearly(start, repeated):
    # The header is sought in the first 100 lines, so both texts are longer than that.
    assert count_calls(start + repeated * 440) <= 5 * count_calls(start + repeated * 110)


@pytest.mark.slow
def test_no_pattern_backtracks_on_a_long_text():
    """Calls do not show a regular expression's work. A quadratic one takes minutes here."""
    program = """
import contextlib, io, json, sys
from kerasreg import diagnose
for start, piece in json.load(sys.stdin):
    with contextlib.suppress(ValueError):
        diagnose(io.StringIO(start + piece * (100_000 // len(piece)) + "x loss 1"))
"""
    starts = ["loss", "Epoch 1/2\n5/5 - 1s - loss: ", "loss,val_loss\n1,"]
    pieces = [" ", "1", "a", ":", "1,000", "loss ", "\x1b[1", "it/s ", "1s ", "1/", "\n"]
    cases = json.dumps([(start, piece) for start in starts for piece in pieces])
    subprocess.run([sys.executable, "-c", program], input=cases, text=True, check=True, timeout=120)
