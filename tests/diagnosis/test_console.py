"""Every way of printing one run must give that run's curves."""

import io
import json
import textwrap

import numpy as np
import pytest
from known_run import ACCURACY, LOSS, VAL, T, assert_is_the_run, printed
from support import classifier, noisy_classes

from kerasreg import diagnose

VALUES = "loss: {loss} - val_accuracy: {acc} - val_loss: {val}"
BAR = "\x1b[1m{}/50\x1b[0m \x1b[32m━━━━\x1b[0m\x1b[37m\x1b[0m \x1b[1m1s\x1b[0m 2ms/step - "
KERAS_2 = "Epoch {n}/20\n50/50 [==============================] - 1s 2ms/step - " + VALUES + "\n"
KERAS = {
    "Keras 2": KERAS_2,
    "Keras 2, redrawn": "Epoch {n}/20\n\r 1/50 [>..] - ETA: 9s - loss: 9.0000\b\b\b\r"
    + KERAS_2.partition("\n")[2],
    "Keras 2, frames run together": "Epoch {n}/20\n50/50 [===] - ETA: 9s - loss: 9.00 - ETA: 1s"
    " - loss: 8.0000 - 1s 2ms/step - " + VALUES + "\n",
    "Keras 2, verbose 2": "Epoch {n}/20\n50/50 - 1s - " + VALUES + " - 1s/epoch - 2ms/step\n",
    "Keras 2.0, verbose 2": "Epoch {n}/20\n - 1s - " + VALUES + "\n",
    "TensorFlow 1.14": "Epoch {n}/20\n49/50 [=>.] - ETA: 0s - loss: 9.0000Epoch 1/20\n"
    "10/50 [>..] - 0s 1ms/step - loss: 7.0000\n50/50 [===] - 1s 2ms/step - " + VALUES + "\n",
    "Keras 3": f"Epoch {{n}}/20\n\r{BAR.format(7)}loss: 9.0000\b\b\r{BAR.format(50)}{VALUES}\n",
    "callbacks that print": KERAS_2
    + "\nEpoch {n}: val_loss improved from 9.00000 to 0.00100, saving model to m-0.5.keras\n"
    "5/5 [===] - 0s 1ms/step - loss: 0.0010\n",
    "time stamps": "12:00:01 Epoch {n}/20\n12:00:02 50/50 - 1s - 2ms/step - " + VALUES + "\n",
    "no line break before an epoch": KERAS_2.rstrip(),
    "a loop around fit": KERAS_2.replace("{n}/20", "1/1"),
    "only the lines with val_loss": KERAS_2.partition("\n")[2],
}
LOOPS = {
    "one line": "Epoch [{n}/20], Train Loss: {loss}, Val Loss: {val}, Val Acc: {percent}%\n",
    "from zero": "epoch={t} train_loss={loss} val_loss={val} val_acc={acc} best_val_loss=0.001\n",
    "no epochs": "loss: {loss} val_loss: {val} val_acc: {acc}\nmodel saved\n",
    "the set last": "Epoch: {n:04d} loss_train: {loss} loss_val: {val} acc_val: {acc} time: 0.1s\n",
    "a line for each set": "Epoch {t}/19\n-----\ntrain Loss: {loss}\nval Loss: {val} Acc: {acc}\n",
    "validation first": "Epoch {n}\nVal. Loss: {val} | Val. Acc: {acc}\nTrain Loss: {loss}\n",
    "a logger": "2024-05-01 12:00:01,123 - INFO - Epoch {n} | loss {loss} | valid loss {val} | "
    "valid accuracy {acc} | lr 1e-03\n",
    "batches": "Train Epoch: {n} [0/100 (0%)]\tLoss: {above}\nTrain Epoch: {n} [50/100 (50%)]\t"
    "Loss: {below}\n\nTest set: Average loss: {val}, Accuracy: {right}/10000 (70%)\n\n",
    "batches, then a summary": "Batch 1 loss: 9.0\nBatch 2 loss: 8.0\n"
    "Epoch {n} finished, loss: {loss}, validation loss: {val}, validation accuracy: {acc}\n",
    "validation batches": "Epoch {n}\ntrain loss {loss}\nval batch 1 loss {val_above}\n"
    "val batch 2 loss {val_below}\nval accuracy {acc}\n",
    "a heading": "Epoch {n}\nloss: {loss} [64/640]\nTest Error: \n Accuracy: {percent}%, "
    "Avg loss: {val} \n",
    "one name for both": "EPOCH {n}:\n  batch 10 loss: 9.0\nLOSS train {loss} valid {val}\n"
    "valid accuracy {acc}\n",
    "tqdm": "\rEpoch {n}:  50%|█ | 1/2 [00:01<00:01, 1.0it/s, loss=9.0]\rValidating: 100%|██| 2/2 "
    "[00:01<00:00, 1.0it/s, loss=8.0]Epoch {n}: Train Loss {loss} Val Loss {val} Val Acc {acc}\n",
    "Lightning": "\rEpoch {t}:  50%|█ | 1/2 [00:01<00:01, 1.0it/s, train_loss=9.0, val_loss=8.0]"
    "\rEpoch {t}: 100%|██| 2/2 [00:02<00:00, 1.0it/s, v_num=0, train_loss={loss}, val_loss={val}, "
    "val_acc={acc}]",
    "Hugging Face": "{{'loss': {above}, 'grad_norm': 1.5, 'epoch': {t}.5}}\n{{'loss': {below}, "
    "'epoch': {n}.0}}\n{{'eval_loss': '{val}', 'eval_accuracy': {acc}, 'epoch': {n}.0}}\n",
    "tensors": "Epoch {n} loss: tensor({loss}, device='cuda:0') val loss: tensor({val}) "
    "val acc: np.float64({acc})\n",
    "a named loss": "Epoch {n}: Train CE Loss: {loss}; Val CE Loss: {val}; Val Acc: {acc}\n",
    "parts and their total": "Epoch {n} kl_loss: 9.0 total_loss: {loss} val_kl_loss: 8.0 "
    "val_total_loss: {val} val_acc: {acc}\n",
    "a wrapped value": "Epoch {n} loss: {loss} val_acc: {acc} val_loss:\n{val}\n",
    "a mark before the epoch": "[BEST] Epoch #{n}: loss={loss}, val_loss={val}, val_acc={acc}\n",
    "remarks": "Epoch {n} loss: {loss} val_loss: {val} val_acc: {acc}\n"
    "Validation loss decreased (9.0 --> 0.001). Saving model\nBest epoch: 1, val loss: 0.001\n",
}
BEFORE = "Using 2 GPUs\nepochs: 20, steps per epoch: 50, loss_weight: 0.5\n"
AFTER = "\nRestoring model weights from the end of the best epoch: 8.\nTest loss: 0.0010\n"


@pytest.mark.parametrize("form", [*KERAS, *LOOPS])
def test_runs_as_they_are_printed(form):
    text = printed({**KERAS, **LOOPS}[form])
    for diagnosis in (diagnose(text + "\n"), diagnose(BEFORE + text + AFTER)):
        assert_is_the_run(diagnosis)
        np.testing.assert_allclose(diagnosis.curves.ranking, ACCURACY)
        assert not any("runs" in note for note in diagnosis.notes)


@pytest.mark.parametrize("width", range(50, 110, 3))
def test_keras_lines_wrapped_at_any_width(width):
    lines = printed(KERAS_2).splitlines()
    cut = [line[start : start + width] for line in lines for start in range(0, len(line), width)]
    assert_is_the_run(diagnose("\n".join(part.strip() for part in cut)))
    assert_is_the_run(diagnose("\n".join(textwrap.fill(line, width) for line in lines)))


@pytest.mark.slow
@pytest.mark.parametrize("verbose", [1, 2])
def test_what_keras_really_prints(verbose, capsys):
    train, val = noisy_classes()
    model = classifier()
    history = model.fit(*train, validation_data=val, epochs=6, verbose=verbose).history
    model.evaluate(*val, verbose=verbose)
    curves = diagnose(capsys.readouterr().out).curves
    np.testing.assert_allclose(curves.val, history["val_loss"], atol=5e-5)
    np.testing.assert_allclose(curves.train, history["loss"], atol=5e-5)
    assert curves.from_keras


@pytest.mark.parametrize("template", [KERAS_2, LOOPS["one line"], LOOPS["from zero"]])
def test_several_runs_a_resume_and_an_excerpt(template):
    again = diagnose(printed(template, scale=3) + printed(template, T[:4], 2) + printed(template))
    assert_is_the_run(again)
    assert "3 runs" in again.notes[0]
    resumed = printed(template, T[:9]) + printed(template, T[9:11], 5) + printed(template, T[9:])
    assert_is_the_run(diagnose(resumed))
    assert not diagnose(resumed).notes
    if "{n}" in template:
        assert_is_the_run(diagnose(printed(template, T[3:])), T[3:])


def test_a_copy_that_misses_the_first_heading():
    assert_is_the_run(diagnose(printed(KERAS_2).partition("\n")[2]))


def test_a_last_run_without_validation_is_passed_over():
    diagnosis = diagnose(printed(KERAS_2) + printed("Epoch {n}/20\n5/5 - 1s - loss: {loss}\n"))
    assert_is_the_run(diagnosis)
    assert "last with a validation loss" in diagnosis.notes[0]


@pytest.mark.parametrize("template", [KERAS_2, "Epoch {n} loss: {loss} val_loss: {val}\n"])
@pytest.mark.parametrize("lost", range(2, 9))
def test_a_last_line_that_is_cut_off(template, lost):
    assert_is_the_run(diagnose(printed(template)[:-lost]), T[:-1])


def test_validation_by_steps():
    text = printed("iter {step}: loss 9.0\nstep {step}: train loss {loss}, val loss {val}\n")
    diagnosis = diagnose("step 0: train loss 4.0, val loss 4.1\n" + text)
    np.testing.assert_allclose(diagnosis.curves.train[1:], LOSS)
    assert (diagnosis.verdict, diagnosis.best_step) == ("overfitting", 800)
    assert not diagnosis.curves.from_keras


def test_validations_within_epochs_are_counted_where_steps_are_not():
    text = "{'eval_loss': 9.0, 'epoch': 0}\n" + "".join(
        f"{ {'loss': loss, 'epoch': epoch} }\n{ {'eval_loss': val, 'epoch': epoch} }\n"
        for epoch, loss, val in zip(((T + 1) / 10).tolist(), LOSS.tolist(), VAL.tolist())
    )
    diagnosis = diagnose(text + "{'train_runtime': 9.5, 'train_loss': 0.3, 'epoch': 2.0}\n")
    np.testing.assert_allclose(diagnosis.curves.val, VAL)
    assert (diagnosis.best_epoch, diagnosis.best_step) == (0, 8)
    assert "a step here is one validation" in diagnosis.notes[0]


@pytest.mark.parametrize(
    ("template", "dead"),
    [
        (KERAS_2, "Epoch 21/21\n5/5 - 1s - loss: nan - val_loss: nan\n"),
        (LOOPS["one line"], "Epoch [21/21], Train Loss: nan, Val Loss: nan\n"),
        (LOOPS["Hugging Face"], "{'loss': 0.0, 'grad_norm': nan, 'epoch': 20.5}\n"),
    ],
)
def test_a_breakdown(template, dead):
    diagnosis = diagnose(printed(template) + dead)
    assert diagnosis.verdict == "diverged"
    assert "since epoch 21" in diagnosis.evidence


def stream(text, name="stdout"):
    return {"output_type": "stream", "name": name, "text": text.splitlines(keepends=True)}


def table(header, row, plain="<IPython.core.display.HTML object>"):
    names = "".join(f"\n<th>{name}</th>" for name in header)
    cells = "".join(f"\n<td>{cell}</td>" for cell in row)
    page = f"<div>[20/20 01:02]</div><table><tr>{names}</tr>{printed(f'<tr>{cells}</tr>')}</table>"
    return {"output_type": "display_data", "data": {"text/html": [page], "text/plain": [plain]}}


def notebook(*cells):
    code = [{"cell_type": "code", "source": "loss = 0.5", "outputs": cell} for cell in cells]
    return io.StringIO(json.dumps({"cells": [{"cell_type": "markdown"}, *code], "nbformat": 4}))


TEXT = printed(KERAS_2)
NOTEBOOKS = {
    "one cell": [[stream(TEXT)]],
    "a warning in mid-line": [[stream(TEXT[:80]), stream("Slow\n", "stderr"), stream(TEXT[80:])]],
    "continued": [[stream(printed(KERAS_2, T[:9]))], [stream(printed(KERAS_2, T[8:]))]],
    "then evaluated": [[stream(TEXT)], [stream("5/5 - 0s - loss: 0.0010\nval loss: 0.001\n")]],
    "then shown as a frame": [[stream(TEXT)], [table(["loss", "val_loss"], "12", "a frame")]],
    "Hugging Face": [
        [table(["Epoch", "Training Loss", "Validation Loss"], ["{n}", "{loss}", "{val}"])]
    ],
    "fastai": [
        [table(["epoch", "train_loss", "valid_loss", "time"], ["{t}", "{loss}", "{val}", "00:05"])]
    ],
}


@pytest.mark.parametrize("form", NOTEBOOKS)
def test_notebooks(form):
    diagnosis = diagnose(notebook(*NOTEBOOKS[form]))
    assert_is_the_run(diagnosis)
    assert not diagnosis.notes


def test_a_table_by_steps_with_no_training_loss_yet():
    shown = table(["Step", "Training Loss", "Validation Loss"], ["{step}", "No log", "{val}"])
    diagnosis = diagnose(notebook([shown]))
    np.testing.assert_allclose(diagnosis.curves.val, VAL)
    assert diagnosis.best_step == 800


def test_a_notebook_is_judged_on_its_last_run():
    cells = [[stream(printed(form, scale=2))] for form in (KERAS_2, LOOPS["no epochs"])]
    diagnosis = diagnose(notebook(*cells, [stream(printed(LOOPS["no epochs"]))]))
    assert_is_the_run(diagnosis)
    assert diagnosis.notes == ("The log holds 3 runs. Only the last is judged.",)


def test_a_notebook_without_outputs_says_so():
    with pytest.raises(ValueError, match="Save it with its outputs"):
        diagnose(notebook([]))
