import importlib.metadata
import io
import json
import tomllib

import pytest
from known_run import printed
from support import ROOT

from kerasreg.__main__ import main

LOG = {"loss": [0.9, 0.6, 0.4, 0.3, 0.2, 0.1], "val_loss": [0.9, 0.7, 0.75, 0.8, 0.85, 0.9]}


@pytest.fixture(autouse=True)
def saved_log(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "log.json").write_text(json.dumps(LOG))


def test_the_installed_command_prints_the_report(capsys):
    script = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["scripts"]["kerasreg"]
    command = importlib.metadata.EntryPoint("kerasreg", script, "console_scripts").load()
    assert command(["diagnose", "log.json"]) == 0
    assert capsys.readouterr().out.startswith("Diagnosis: overfitting\n")


def test_json_and_a_picture(tmp_path, capsys):
    assert main(["diagnose", "log.json", "--json", "--plot", "curves.svg"]) == 0
    result = json.loads(capsys.readouterr().out)
    assert (result["verdict"], result["best_epoch"]) == ("overfitting", 1)
    assert "best (epoch 2)" in (tmp_path / "curves.svg").read_text()


def test_standard_input(tmp_path, monkeypatch, capsys):
    text = printed("Epoch {n}/20\r\n5/5 ━━ 1s 2ms/step - loss: {loss} - val_loss: {val}\r\n")
    monkeypatch.setattr("sys.stdin", io.TextIOWrapper(io.BytesIO(text.encode())))
    (tmp_path / "curves.svg").write_text("an earlier picture")
    assert main(["diagnose", "-", "--json", "--plot", "curves.svg"]) == 0
    assert json.loads(capsys.readouterr().out)["best_epoch"] == 7


def test_validation_freq_as_a_list(tmp_path, capsys):
    (tmp_path / "log.json").write_text(json.dumps({**LOG, "val_loss": [2, 1, 3]}))
    main(["diagnose", "log.json", "--json", "--validation-freq", "1,5,6"])
    assert json.loads(capsys.readouterr().out)["best_epoch"] == 4


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["missing.csv"], "missing.csv"),
        (["."], "is a folder"),
        (["log.json", "--plot", "log.json"], "overwrite the log"),
        (["log.json", "--target-loss", "nan"], "target_loss"),
    ],
)
def test_a_failure_is_one_line_and_status_2(arguments, cause, capsys):
    assert main(["diagnose", *arguments]) == 2
    printed = capsys.readouterr()
    assert cause in printed.err
    assert (printed.out, printed.err.count("\n")) == ("", 1)
