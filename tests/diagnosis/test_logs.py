"""Every way of saving one run must give that run's curves."""

import io
import json
import pickle

import numpy as np
import pandas as pd
import pytest
from known_run import ACCURACY, LOSS, VAL, T, assert_is_the_run, printed

from kerasreg import diagnose
from kerasreg.diagnosis import parsing

FRAME = pd.DataFrame({"epoch": T, "loss": LOSS, "val_accuracy": ACCURACY, "val_loss": VAL})
CSV = FRAME.to_csv(index=False, lineterminator="\n")
HEADER, *ROWS = CSV.splitlines()
HISTORY = FRAME.drop(columns="epoch").to_dict("list")


def lines(*parts):
    return "\n".join(parts) + "\n"


@pytest.fixture
def read(tmp_path):
    def from_file(content, **options):
        path = tmp_path / "run.log"
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return diagnose(path, **options)

    return from_file


def long_form():
    train = pd.DataFrame({"epoch": T, "phase": "train", "loss": LOSS, "accuracy": None})
    val = pd.DataFrame({"epoch": T, "phase": "val", "loss": VAL, "accuracy": ACCURACY})
    return pd.concat([train, val]).sort_values("epoch", kind="stable").to_csv(index=False)


SAVED = {
    "clean": CSV,
    "semicolons": CSV.replace(",", ";"),
    "decimal commas": CSV.replace(",", ";").replace(".", ","),
    "tabs": CSV.replace(",", "\t"),
    "spaces": "# " + CSV.replace(",", "   "),
    "Excel": "\ufeff" + CSV.replace("\n", "\r\n"),
    "a Latin-1 title": ("Entraînement\n" + CSV).encode("latin-1"),
    "a title about loss": lines("Loss, run 3,,", "", HEADER, *ROWS),
    "case and spacing": lines(" Epoch , Training Loss, Val Accuracy, Validation-Loss", *ROWS),
    "other names": lines("epoch,train_loss,valid_accuracy,valid_loss", *ROWS),
    "slashes": lines("epoch,Loss/train,Accuracy/eval,Loss/eval", *ROWS),
    "a repeated header": lines(HEADER, *ROWS[:9], HEADER, *ROWS[9:]),
    "a reordered header": lines(HEADER, *ROWS[:9]) + FRAME.iloc[9:, ::-1].to_csv(index=False),
    "empty rows": lines(HEADER, "", *ROWS[:9], ",,,", *ROWS[9:], ",,,", ",,,"),
    "a resume": lines(HEADER, *ROWS[:9], "9,5,0.1,5", "10,5,0.1,5", *ROWS[9:]),
    "a line being written": CSV + "20,0.1",
    "no last newline": CSV.rstrip(),
    "a title with a value": lines("Best val_loss: 0.43 at epoch 8", HEADER, *ROWS),
    "a JSON line being written": FRAME.to_json(orient="records", lines=True) + '{"epoch": 20, "lo',
    "newest first": lines(HEADER, *ROWS[::-1]),
    "epochs from one": FRAME.assign(epoch=T + 1).to_csv(index=False),
    "no epochs": pd.DataFrame(HISTORY).to_csv(),
    "per cent": FRAME.assign(val_accuracy=ACCURACY * 100).to_csv(),
    "tensors": FRAME.assign(loss=[f"tensor({x}, device='cuda:0')" for x in LOSS]).to_csv(),
    "a row for each phase": long_form(),
    "a history": json.dumps({**HISTORY, "best_val_loss": 0.4}),
    "a wrapped history": json.dumps({"params": {"epochs": 20}, "history": HISTORY}),
    "keys sorted as text": json.dumps(json.loads(FRAME.to_json()), sort_keys=True),
    "JSON Lines": FRAME.to_json(orient="records", lines=True),
    **{form: FRAME.to_json(orient=form) for form in ("records", "index", "split", "table")},
}


@pytest.mark.parametrize("form", SAVED)
def test_files_as_people_save_them(form, read):
    diagnosis = read(SAVED[form])
    assert_is_the_run(diagnosis)
    assert diagnosis.to_dict() == diagnose(HISTORY).to_dict()


def in_memory(frame):
    return frame, frame.to_dict("records"), frame.to_dict("list"), frame.convert_dtypes()


@pytest.mark.parametrize("form", ["clean", "a repeated header", "empty rows", "a resume"])
def test_the_same_rows_in_memory(form):
    for table in in_memory(pd.read_csv(io.StringIO(SAVED[form]))):
        assert diagnose(table).to_dict() == diagnose(HISTORY).to_dict()


@pytest.mark.parametrize("index", ["epoch", None])
def test_appended_runs_are_judged_on_the_last(index, read):
    last = FRAME.set_index("epoch").rename_axis(index)
    frame = pd.concat([last * 3, last.iloc[:4] * 2, last])
    for diagnosis in (read(frame.to_csv()), diagnose(frame)):
        assert_is_the_run(diagnosis)
        assert "3 runs" in diagnosis.notes[0]


def lightning_rows():
    """Four logged batches an epoch, then a `validate` and a `test` after the fit."""
    rows = []
    for epoch in T.tolist():
        rows.append({"step": 40 * epoch, "lr-Adam": 1e-3})
        for batch, wobble in enumerate((0.05, -0.05, 0.02, -0.02)):
            step = 40 * epoch + 10 * batch + 9
            rows.append({"epoch": epoch, "step": step, "train_loss": LOSS[epoch] + wobble})
        rows.append({"epoch": epoch, "step": step, "val_loss": VAL[epoch]})
    after = {"epoch": 20, "step": 800}
    return [*rows, {**after, "val_loss": 0.01}, {**after, "test_loss": 0.3}]


def hugging_face_rows(epochs_per_validation=1.0):
    """Ends with the run's summary, and an evaluation of the best checkpoint."""
    rows = []
    for index in T.tolist():
        for half, wobble in ((0.5, 0.05), (1, -0.05)):
            done = index + half
            when = {"epoch": done * epochs_per_validation, "step": int(100 * done)}
            rows.append({**when, "loss": LOSS[index] + wobble, "learning_rate": 1e-4})
        rows.append({**when, "eval_loss": VAL[index], "eval_runtime": 2.5})
    summary = {**when, "train_loss": 0.33, "train_runtime": 99.0}
    return [*rows, summary, {**when, "eval_loss": VAL.min(), "eval_runtime": 2.5}]


@pytest.mark.parametrize("make_rows", [lightning_rows, hugging_face_rows])
def test_rows_per_step(make_rows, read):
    rows = make_rows()
    frame = pd.DataFrame(rows)
    saved = read(frame.to_csv(index=False)), read(json.dumps({"epoch": 20, "log_history": rows}))
    for diagnosis in (*saved, *map(diagnose, (rows, *in_memory(frame)))):
        assert_is_the_run(diagnosis)
        assert not diagnosis.notes
        assert "keras" not in diagnosis.advice


def test_rows_per_batch_without_steps():
    rows = [{k: v for k, v in row.items() if k != "step"} for row in lightning_rows()[:-2]]
    assert_is_the_run(diagnose(rows))


def test_a_resume_within_an_epoch():
    rows = lightning_rows()
    lost = [{**row, "train_loss": 9.0} for row in rows[62:65]]
    assert_is_the_run(diagnose([*rows[:62], *lost, *rows[62:]]))


def test_validation_within_epochs_is_told_in_steps():
    diagnosis = diagnose(hugging_face_rows(epochs_per_validation=0.25))
    np.testing.assert_allclose(diagnosis.curves.train, LOSS)
    assert (VAL.argmin(), diagnosis.best_step, diagnosis.best_epoch) == (7, 800, 1)
    assert dict(diagnosis.rows())["Best"] == "step 800"
    assert diagnosis.plot().get_xlabel() == "Step"


@pytest.mark.parametrize("make_rows", [lightning_rows, hugging_face_rows])
def test_a_breakdown_in_rows_per_step(make_rows, read):
    rows = make_rows()
    for row in rows[len(rows) // 2 :]:
        row.update({key: np.nan for key in row if "loss" in key})
    for diagnosis in (read(json.dumps(rows)), diagnose(rows), diagnose(pd.DataFrame(rows))):
        assert diagnosis.verdict == "diverged"
        assert "since epoch 11" in diagnosis.evidence


@pytest.mark.parametrize("end", ["0.", "0.\n", "0", "0.0", "0.41", "1.2e-", "-"])
def test_a_last_number_that_is_cut_off_is_left_out(end, read):
    diagnosis = read(f"{CSV}20,0.1,0.5,{end}")
    assert_is_the_run(diagnosis)
    assert "cut off" in diagnosis.notes[0]


def test_a_number_that_lost_its_exponent_is_left_out(read):
    log = "loss,val_loss\n" + "".join(f"{x:.6e},{x:.6e}\n" for x in LOSS * 1e-5)
    assert [len(read(log[:-lost]).curves.val) for lost in (1, 2, 5)] == [20, 19, 19]


@pytest.mark.parametrize("dead_evaluation", [[], [{"eval_loss": 0.1, "epoch": 21, "step": 2100}]])
def test_hugging_face_logs_a_dead_run_as_zero(dead_evaluation, read):
    rows = [{**row, "grad_norm": 1.5} if "loss" in row else row for row in hugging_face_rows()[:-2]]
    rows[3]["grad_norm"] = np.nan  # One step that half precision skipped.
    assert_is_the_run(diagnose(rows))
    rows += [{"loss": 0.0, "grad_norm": np.nan, "epoch": 21, "step": 2100}, *dead_evaluation]
    frame = pd.DataFrame(rows)
    for diagnosis in (read(json.dumps(rows)), read(frame.to_csv()), diagnose(frame)):
        assert diagnosis.verdict == "diverged"
        assert "since epoch 21" in diagnosis.evidence


def test_an_evaluation_before_training_is_left_out(read):
    first = {"epoch": 0, "step": 0}
    assert_is_the_run(diagnose([{**first, "eval_loss": 2.0}, *hugging_face_rows()]))
    assert_is_the_run(diagnose([{**first, "val_loss": 2.0}, *lightning_rows()]))
    assert_is_the_run(read("epoch,loss,val_loss\n0,,2.0\n" + printed("{n},{loss},{val}\n")))


def test_hugging_face_counts_epochs_from_one_wherever_the_log_starts():
    rows = [row for row in hugging_face_rows() if row["epoch"] > 2 and row["epoch"] % 1 == 0]
    assert diagnose(rows).best_epoch == VAL.argmin()


@pytest.mark.parametrize("name", ["val_loss", "val_loss_step"])
@pytest.mark.parametrize("training", ["on_step", "on_epoch", "with epochs"])
def test_validation_batches_are_averaged(name, training, read):
    rows = []
    for t in T.tolist():
        trained = [{"epoch": t, "step": 40 * t + 39, "train_loss": LOSS[t]}]
        dated = {"epoch": t} if training == "with epochs" else {}
        batches = [
            {**dated, "step": 3 * t + batch, name: VAL[t] + wobble}
            for batch, wobble in enumerate((0.2, 0.1, -0.3))
        ]
        rows += batches + trained if training == "on_epoch" else trained + batches
    frame = pd.DataFrame(rows)
    for diagnosis in (read(frame.to_csv(index=False)), diagnose(frame), diagnose(rows)):
        assert_is_the_run(diagnosis)


@pytest.mark.parametrize("metric", ["metrics/mAP50-95(B)", "metrics/mAP_0.5:0.95"])
def test_ultralytics_sums_the_parts_that_both_sets_have(metric, read):
    parts = {
        "epoch": T + 1,
        "train/box_loss": LOSS / 4,
        "train/cls_loss": LOSS * 3 / 4,
        "train/sem_loss": 9.0,
        "metrics/mAP50(B)": 0.99,
        metric: ACCURACY,
        "val/box_loss": VAL / 2,
        "val/cls_loss": VAL / 2,
    }
    diagnosis = read(pd.DataFrame(parts).to_csv(index=False).replace(",", ",     "))
    assert_is_the_run(diagnosis)
    np.testing.assert_allclose(diagnosis.curves.ranking, ACCURACY)
    assert not diagnosis.curves.from_keras
    assert_is_the_run(read(pd.DataFrame(parts).to_csv().replace("_loss", "_om")))
    overflowing = diagnose({**parts, "val/sem_loss": T + np.inf, "train/sem_loss": T + 9.0})
    assert_is_the_run(overflowing)
    assert "overflows" in overflowing.notes[0]


@pytest.mark.parametrize(
    ("floor", "accuracy", "extra", "verdict"),
    [
        (0.8, 0.96, {}, "good_fit"),
        (0.8, 0.96, {"time": T}, "good_fit"),
        (0.8, 0.75, {"time": T}, "large_gap"),
        (0.25, 0.93, {}, "large_gap"),
    ],
)
def test_an_ultralytics_classifier_that_applies_softmax_twice(floor, accuracy, extra, verdict):
    fall = np.exp(-T / 2)
    log = {"train/loss": fall + 0.01, "val/loss": floor + fall / 2, **extra}
    diagnosis = diagnose({**log, "metrics/accuracy_top1": accuracy - fall / 4})
    assert diagnosis.verdict == verdict
    assert ("softmax twice" in str(diagnosis.notes)) == (verdict == "good_fit")


@pytest.mark.parametrize("finder", ["0,4.9,#na#", "0,4.9,#na#,00:07"])
def test_fastai_with_its_rate_finder(finder, read):
    header = "epoch,train_loss,valid_loss,accuracy,time"
    diagnosis = read(lines(header, finder, header) + printed("{t},{loss},{val},{acc},00:05\n"))
    assert_is_the_run(diagnosis)
    np.testing.assert_allclose(diagnosis.curves.ranking, ACCURACY)


def test_a_blank_is_missing_and_a_written_nan_is_not(read):
    for blank in ("", "NA"):
        assert_is_the_run(read(f"{CSV}20,0.1,{blank},{blank}\n"))
    assert read(CSV + "20,0.1,0.5,nan\n").verdict == "diverged"
    assert "without losses after epoch 20" in read(CSV + "20,,0.5,\n").notes[0]
    assert read(FRAME.assign(val_loss="nan").to_csv()).verdict == "diverged"
    assert read(FRAME.assign(val_loss="NA").to_csv()).verdict == "inconclusive"


def test_a_frame_of_nan_is_read_by_its_other_columns():
    assert diagnose(FRAME.assign(val_loss=np.nan)).verdict == "diverged"
    assert diagnose(FRAME.assign(val_loss=np.nan, val_accuracy=np.nan)).verdict == "inconclusive"
    untold = diagnose(FRAME[["epoch", "loss"]].assign(val_loss=np.nan))
    assert "cannot tell a blank from NaN" in untold.notes[0]


@pytest.mark.parametrize("frequency", [3, [1, 2, 4, 6, 8, 10, 12, 14, 16]])
def test_validation_freq(frequency, read):
    due = (T + 1) % 3 == 0 if frequency == 3 else np.isin(T + 1, frequency)
    frame = pd.DataFrame({"epoch": T, "loss": LOSS, "val_loss": np.where(due, VAL, np.nan)})
    assert_is_the_run(read(frame.to_csv(index=False, na_rep="NA")), due)
    for table in (frame, {"loss": LOSS, "val_loss": VAL[due]}):
        assert_is_the_run(diagnose(table, validation_freq=frequency), due)


def test_the_period_of_a_long_history_is_guessed():
    diagnosis = diagnose({"loss": np.ones(210_000), "val_loss": np.ones(30_000)})
    assert list(diagnosis.curves.epochs[:2]) == [6, 13]


def test_a_test_loss_stands_in_for_validation_and_says_so(read):
    diagnosis = read(CSV.replace("val_", "test_"))
    assert_is_the_run(diagnosis)
    assert "'test_loss'" in diagnosis.notes[0]


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ("", "empty"),
        (HEADER, "no value"),
        ("a,b\n1,2\n", "neither 'loss' nor 'val_loss'"),
        ("Epoch 1/2\nTraceback (most recent call last):\n", "or in lines such as"),
        pytest.param(json.dumps([{f"loss_{n}": 1} for n in range(5000)]), "limit", id="many names"),
        pytest.param("loss " * 30_000, "in a header", id="one long line"),
        (pickle.dumps(HISTORY), "pickle"),
        (json.dumps(HISTORY)[:-9], "not valid JSON"),
        (json.dumps({"a": HISTORY, "b": HISTORY}), "several losses.*a/val_loss.*b/val_loss"),
        ("loss,val_loss,eval_loss\n1,2,3\n", "several losses"),
        (lines(HEADER, ROWS[0], "1,0.5,0.5,oops"), "'val_loss'.*row 2.*'oops'"),
        ("loss;val_loss\n1,234;2,345\n", "'1,234'"),
        (lines(HEADER, *ROWS[:3], "0,0.5,0.6", "1,0.4,0.5"), "Line 5 has 3 cells"),
        (json.dumps({"loss": [1], "val_loss": [1, 2]}), "2 validation losses for 1"),
    ],
)
def test_what_cannot_be_read_names_its_cause(content, cause, read):
    with pytest.raises(ValueError, match=cause):
        read(content)


def test_a_file_over_the_limit_is_refused(tmp_path):
    with open(tmp_path / "huge.csv", "wb") as file:
        file.truncate(parsing.MAX_MEGABYTES * 10**6 + 1)
    with pytest.raises(ValueError, match="over the limit of 50 MB"):
        diagnose(tmp_path / "huge.csv")


def test_training_loss_logged_less_often_than_validation():
    diagnosis = diagnose({**HISTORY, "loss": [x if t % 5 == 2 else None for t, x in zip(T, LOSS)]})
    assert diagnosis.gap == pytest.approx(VAL[19] - LOSS[17])
    assert "as last logged" in dict(diagnosis.rows())["Gap"]
    np.testing.assert_array_equal(diagnosis.plot().lines[0].get_ydata(), LOSS[2::5])
