import sys

import keras
import numpy as np
import pytest
from known_run import LOSS, VAL, T, assert_is_the_run
from support import classifier, noisy_classes
from tensorboard.compat.proto.event_pb2 import Event
from tensorboard.summary.writer.record_writer import RecordWriter

from kerasreg import diagnose


def write(folder, scalars, start=0):
    """Writes `(subfolder, tag, step, value)` as PyTorch does, one a second."""
    for subfolder in {scalar[0] for scalar in scalars}:
        (folder / subfolder).mkdir(parents=True, exist_ok=True)
        with open(folder / subfolder / f"events.out.tfevents.{start}.host", "wb") as file:
            for time, (own, tag, step, value) in enumerate(scalars, start):
                if own == subfolder:
                    event = Event(wall_time=time, step=step)
                    event.summary.value.add(tag=tag, simple_value=value)
                    RecordWriter(file).write(event.SerializeToString())


def run(layout, scale=1):
    return [scalar for t in T.tolist() for scalar in layout(t, scale * LOSS[t], scale * VAL[t])]


LAYOUTS = {
    "Keras": lambda t, loss, val: [
        ("train", "batch_loss", 50 * t, 9),
        ("validation", "evaluation_loss_vs_iterations", 50 * t, 8),
        ("train", "epoch_loss", t, loss),
        ("validation", "epoch_loss", t, val),
    ],
    "tags": lambda t, loss, val: [("", "Loss/train", t + 1, loss), ("", "Loss/val", t + 1, val)],
    "add_scalars": lambda t, loss, val: [
        ("Loss_train", "Loss", t, loss),
        ("Loss_val", "Loss", t, val),
    ],
    "batches against epochs": lambda t, loss, val: [
        ("", "train/loss", 50 * t, loss + 0.05),
        ("", "train/loss", 50 * t + 25, loss - 0.05),
        ("", "val/loss", t, val),
    ],
    "Lightning": lambda t, loss, val: [
        ("", "val_loss", 50 * t + 49, val),
        ("", "epoch", 50 * t + 49, t),
        ("", "train_loss", 50 * t + 49, loss),
        ("", "epoch", 50 * t + 49, t),
    ],
    "Hugging Face": lambda t, loss, val: [
        ("", "train/loss", 50 * t + 50, loss),
        ("", "train/epoch", 50 * t + 50, t + 1),
        ("", "eval/loss", 50 * t + 50, val),
        ("", "eval/runtime", 50 * t + 50, 2),
        ("", "train/epoch", 50 * t + 50, t + 1),
    ],
    "Ultralytics": lambda t, loss, val: [
        *[("train", f"train/{part}_loss", t + 1, loss / 2) for part in ("box", "cls")],
        ("train", "metrics/mAP50-95(B)", t + 1, 1 - val / 2),
        *[("train", f"val/{part}_loss", t + 1, val / 2) for part in ("box", "cls")],
    ],
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_layouts(layout, tmp_path):
    write(tmp_path, run(LAYOUTS[layout]))
    assert_is_the_run(diagnose(tmp_path))
    assert not diagnose(tmp_path).notes


@pytest.mark.parametrize("folders", [("b", "a"), ("", "")])
@pytest.mark.parametrize("layout", ["Keras", "tags"])
def test_the_latest_run_is_judged(layout, folders, tmp_path):
    write(tmp_path / folders[1], run(LAYOUTS[layout]), start=1000)
    write(tmp_path / folders[0], run(LAYOUTS[layout], scale=3), start=200)
    assert_is_the_run(diagnose(tmp_path))
    assert "2 runs" in diagnose(tmp_path).notes[0]


def test_one_half_of_a_run_brings_the_other(tmp_path):
    write(tmp_path, run(LAYOUTS["Keras"]))
    assert_is_the_run(diagnose(tmp_path / "train"))
    assert_is_the_run(diagnose(next((tmp_path / "validation").iterdir())))


def test_one_file_that_is_still_being_written(tmp_path):
    write(tmp_path, run(LAYOUTS["tags"]))
    (file,) = tmp_path.iterdir()
    file.write_bytes(file.read_bytes()[:-5])
    assert_is_the_run(diagnose(file), T[:-1])
    file.write_bytes(b"not an event file, whatever its name says")
    with pytest.raises(ValueError, match="no scalar with 'loss'"):
        diagnose(file)


def test_the_missing_extra_is_named(tmp_path, monkeypatch):
    write(tmp_path, run(LAYOUTS["tags"]))
    monkeypatch.setitem(sys.modules, "tensorboard.backend.event_processing.event_file_loader", None)
    with pytest.raises(ImportError, match="pip install tensorboard"):
        diagnose(tmp_path)


@pytest.mark.slow
def test_what_keras_really_writes(tmp_path):
    train, val = noisy_classes()
    board = keras.callbacks.TensorBoard(tmp_path, histogram_freq=1, write_graph=False)
    history = classifier().fit(*train, validation_data=val, epochs=6, verbose=0, callbacks=[board])
    curves = diagnose(tmp_path).curves
    np.testing.assert_array_equal(curves.epochs, range(6))
    np.testing.assert_allclose(curves.train, history.history["loss"], rtol=1e-6)
    np.testing.assert_allclose(curves.val, history.history["val_loss"], rtol=1e-6)
