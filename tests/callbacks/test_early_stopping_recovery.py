"""The best weights survive Ctrl-C, NaN and crashes."""

import os
import shutil

import keras
import numpy as np
import pytest
from setups import Pages
from support import BACKEND, assert_same_weights, classifier, noisy_classes

from kerasreg.callbacks import EarlyStopping

TRAIN, VAL = noisy_classes()


def fit(model, callbacks, **options):
    options |= {"validation_data": VAL, "epochs": 30, "shuffle": False, "verbose": 0}
    return model.fit(*TRAIN, callbacks=callbacks, **options)


class Interrupt(keras.callbacks.Callback):
    def __init__(self, epoch):
        super().__init__()
        self.epoch = epoch

    def on_epoch_end(self, epoch, logs=None):
        if epoch == self.epoch:
            raise KeyboardInterrupt


class InterruptBatch(keras.callbacks.Callback):
    batches = 0

    def on_train_batch_begin(self, batch, logs=None):
        self.batches += 1
        if self.batches == 35:
            raise KeyboardInterrupt


@pytest.mark.thorough
@pytest.mark.parametrize("data", [False, None])
def test_ctrl_c_in_the_middle_of_an_epoch(data):
    model, stop = classifier(), EarlyStopping(validation_data=data)
    with pytest.raises(KeyboardInterrupt):
        fit(model, [stop, InterruptBatch()])
    assert stop.diagnosis.stop_reason == "interrupted"
    assert model.evaluate(*VAL, verbose=0) > stop.best + 0.05
    stop.restore()
    assert model.evaluate(*VAL, verbose=0) == pytest.approx(stop.best, rel=1e-5)
    assert stop.diagnosis.restored.startswith(f"epoch {stop.best_epoch + 1},")


@pytest.mark.thorough
@pytest.mark.parametrize("data", [False, None])
def test_divergence(data):
    model, stop = classifier(), EarlyStopping(patience=4, validation_data=data)
    schedule = keras.callbacks.LearningRateScheduler(lambda e, lr: float("nan") if e > 1 else lr)
    fit(model, [schedule, stop])
    assert stop.diagnosis.verdict == "diverged"
    assert model.evaluate(*VAL, verbose=0) == pytest.approx(stop.best, rel=1e-5)


@pytest.fixture(scope="module")
def uninterrupted():
    keras.utils.set_random_seed(1)
    model, stop = classifier(), EarlyStopping(patience=4)
    fit(model, [stop])
    return model.get_weights(), stop.best_epoch, stop.stopped_epoch


@pytest.mark.slow
@pytest.mark.parametrize(
    "order", ["backup stop crash", "backup crash stop", "stop crash backup", "at the stop"]
)
def test_a_resumed_run_ends_as_if_nothing_happened(order, uninterrupted, tmp_path):
    weights, best_epoch, stopped_epoch = uninterrupted

    def callbacks():
        return {
            "backup": keras.callbacks.BackupAndRestore(tmp_path / "keras"),
            "stop": EarlyStopping(patience=4, backup_dir=tmp_path / "ours"),
        }

    first = {**callbacks(), "crash": Interrupt(stopped_epoch - (order != "at the stop") * 2)}
    names = order.replace("at the stop", "backup stop crash").split()
    keras.utils.set_random_seed(1)
    with pytest.raises(KeyboardInterrupt):
        fit(classifier(), [first[name] for name in names])
    assert len(list((tmp_path / "ours").iterdir())) == 2

    model, second = classifier(), callbacks()
    fit(model, list(second.values()))
    assert (second["stop"].best_epoch, second["stop"].stopped_epoch) == (best_epoch, stopped_epoch)
    assert list(second["stop"].diagnosis.curves.epochs) == list(range(stopped_epoch + 1))
    assert_same_weights(model.get_weights(), weights)
    assert not list((tmp_path / "ours").iterdir())


@pytest.mark.thorough
def test_the_same_callback_continues_an_interrupted_run(uninterrupted):
    keras.utils.set_random_seed(1)
    model, stop = classifier(), EarlyStopping(patience=4)
    weights, _, stopped_epoch = uninterrupted
    with pytest.raises(KeyboardInterrupt):
        fit(model, [stop, Interrupt(stopped_epoch - 2)])
    fit(model, [stop], initial_epoch=stopped_epoch - 1)
    assert_same_weights(model.get_weights(), weights)


def test_a_failed_write_leaves_the_last_state_whole(tmp_path, monkeypatch):
    savez, calls = np.savez, []

    def fail_third(file, *args, **kwargs):
        calls.append(file)
        if len(calls) == 3:
            file.write(b"half")
            raise OSError("disk full")
        savez(file, *args, **kwargs)

    monkeypatch.setattr(np, "savez", fail_third)
    with pytest.raises(OSError, match="disk full"):
        fit(classifier(), [EarlyStopping(validation_data=False, backup_dir=tmp_path)])
    assert [len(np.load(path).files) for path in tmp_path.iterdir()] == [5, 5]


@pytest.mark.thorough
def test_a_resume_without_state_says_so(tmp_path):
    with pytest.raises(KeyboardInterrupt):
        fit(classifier(), [keras.callbacks.BackupAndRestore(tmp_path), Interrupt(2)])
    stop = EarlyStopping(patience=1, backup_dir=tmp_path / "empty")
    with pytest.warns(UserWarning, match="no saved state"):
        fit(classifier(), [keras.callbacks.BackupAndRestore(tmp_path), stop])
    assert "no saved state" in str(stop.diagnosis)


def crash(folder, epoch, **options):
    """Runs up to a crash, and returns the callbacks with which to resume."""

    def callbacks():
        backup = keras.callbacks.BackupAndRestore(folder / "keras", **options)
        return [backup, EarlyStopping(patience=4, backup_dir=folder / "ours")]

    keras.utils.set_random_seed(1)
    with pytest.raises(KeyboardInterrupt):
        fit(classifier(), [*callbacks(), Interrupt(epoch)])
    return callbacks()


def test_a_crash_in_keras_own_write_loses_nothing(uninterrupted, tmp_path, monkeypatch):
    save_weights, calls = keras.Model.save_weights, []

    def die_in_third(self, filepath, **options):
        save_weights(self, filepath, **options)
        calls.append(filepath)
        if len(calls) == 3:
            with open(filepath, "rb+") as file:
                file.truncate(500)
            raise KeyboardInterrupt

    monkeypatch.setattr(keras.Model, "save_weights", die_in_third)
    model = classifier()
    fit(model, crash(tmp_path, 29))
    assert_same_weights(model.get_weights(), uninterrupted[0])


@pytest.mark.thorough
def test_damaged_and_stray_files_are_passed_over(uninterrupted, tmp_path):
    _, best_epoch, stopped_epoch = uninterrupted
    callbacks = crash(tmp_path, stopped_epoch - 1, double_checkpoint=True)
    newest = tmp_path / "ours" / f"kerasreg-early-stopping-{stopped_epoch}.npz"
    stray = shutil.copy(newest, newest.with_stem(f"{newest.stem} (copy)"))
    newest.write_bytes(newest.read_bytes()[:900])
    fit(classifier(), callbacks)
    assert callbacks[1].best_epoch == best_epoch < stopped_epoch - 1
    assert list((tmp_path / "ours").iterdir()) == [stray]


@pytest.mark.thorough
def test_state_belongs_to_one_run(tmp_path):
    crash(tmp_path, 3)
    other, stop = classifier(), EarlyStopping(patience=1, backup_dir=tmp_path / "ours")
    with pytest.warns(UserWarning, match="no saved state"):
        fit(other, [stop], initial_epoch=4)
    assert min(stop.diagnosis.curves.epochs) == 4 <= stop.best_epoch


@pytest.mark.thorough
def test_weights_loaded_by_hand_resume_their_run(uninterrupted, tmp_path):
    crash(tmp_path, 3)
    model, stop = classifier(), EarlyStopping(patience=4, backup_dir=tmp_path / "ours")
    model.optimizer.build(model.trainable_variables)
    model.load_weights(tmp_path / "keras/latest.weights.h5")
    fit(model, [stop], initial_epoch=4)
    assert_same_weights(model.get_weights(), uninterrupted[0])


def test_a_remote_backup_is_refused():
    with pytest.raises(ValueError, match=r"`backup_dir`.*local path"):
        EarlyStopping(backup_dir="gs://bucket/backup")


@pytest.mark.skipif(BACKEND != "jax", reason="only JAX gives a step the variables' buffers")
@pytest.mark.parametrize(("step", "call"), [("train", 9), ("train", 11), ("test", 10)])
def test_ctrl_c_inside_a_step(step, call, tmp_path):
    model = classifier(keras.layers.Dense(48, "relu"), keras.layers.Dropout(0.2))
    fit_once = {"validation_data": VAL, "verbose": 0}
    model.fit(*TRAIN, **fit_once)
    function, calls = getattr(model, f"{step}_function"), []

    def interrupted(*arguments):
        result = function(*arguments)
        calls.append(None)
        if len(calls) == call:
            raise KeyboardInterrupt
        return result

    setattr(model, f"{step}_function", interrupted)
    stop = EarlyStopping()
    with pytest.raises((KeyboardInterrupt, RuntimeError)):
        fit(model, [stop])
    assert stop.diagnosis.stop_reason == "interrupted"
    stop.restore()
    model.save(tmp_path / "model.keras")
    assert model.evaluate(*VAL, verbose=0) == pytest.approx(stop.best, rel=1e-5)
    assert model.optimizer.learning_rate.numpy() == pytest.approx(0.03)
    assert np.isfinite(model.fit(*TRAIN, **fit_once).history["loss"]).all()


def test_restoring_needs_no_disk(tmp_path):
    folder = tmp_path / "models"

    def take_folder_away(epoch, logs):
        if epoch == 0:
            shutil.rmtree(folder)
            folder.write_text("no longer a folder")

    model, stop = classifier(), EarlyStopping(checkpoint=folder / "best.keras")
    with pytest.raises(OSError, match="models"):
        fit(model, [stop, keras.callbacks.LambdaCallback(on_epoch_end=take_folder_away)])
    with pytest.warns(UserWarning, match="could not write its checkpoint"):
        stop.restore()
    assert model.evaluate(*VAL, verbose=0) == pytest.approx(stop.best, rel=1e-5)


def test_restoring_needs_no_data(monkeypatch):
    monkeypatch.setattr("kerasreg._core.data.SMALL_BYTES", 1000)
    model, data = classifier(), Pages(VAL)
    stop = EarlyStopping(validation_data=data, start_from_epoch=3)
    with pytest.raises(KeyboardInterrupt):
        fit(model, [stop, Interrupt(5)])
    best, data.data = stop.best, None
    stop.restore()
    assert stop.temperature > 1
    assert model.evaluate(*VAL, verbose=0) == pytest.approx(best, rel=1e-3)
    assert "could not be scored again" in " ".join(stop.diagnosis.notes)


@pytest.mark.parametrize("changes", [{"monitor": "loss"}, {"mode": "max"}])
def test_a_resume_with_another_aim_is_refused(changes, tmp_path):
    backup, _ = crash(tmp_path, 1)
    files = sorted(tmp_path.rglob("*"))
    with pytest.raises(ValueError, match="resuming a run with monitor='val_loss'"):
        fit(classifier(), [backup, EarlyStopping(backup_dir=tmp_path / "ours", **changes)])
    assert sorted(tmp_path.rglob("*")) == files


@pytest.mark.slow
@pytest.mark.parametrize(("is_first", "name"), [(True, "training_metadata"), (False, "latest")])
def test_a_kill_between_renames_resumes_right(is_first, name, uninterrupted, tmp_path, monkeypatch):
    replace, calls = os.replace, []

    def die_in_third(source, target):
        calls.append(os.path.basename(target).startswith(name))
        if calls[-1] and sum(calls) == 3:
            raise KeyboardInterrupt
        replace(source, target)

    monkeypatch.setattr(os, "replace", die_in_third)
    model, callbacks = classifier(), crash(tmp_path, 29)
    fit(model, callbacks if is_first else callbacks[::-1])
    assert_same_weights(model.get_weights(), uninterrupted[0])
    assert [path for path in tmp_path.rglob("*") if path.name != "ours"] == []


def test_half_written_files_are_removed_by_the_next_run(tmp_path):
    for name in ("best.keras-x", "kerasreg-early-stopping-3.npz-x", "other.keras-x"):
        (tmp_path / f"kerasreg-partial-{name}").mkdir()
    options = {"checkpoint": tmp_path / "best.keras", "backup_dir": tmp_path}
    fit(classifier(), [EarlyStopping(patience=0, validation_data=False, **options)])
    assert sorted(os.listdir(tmp_path)) == ["best.keras", "kerasreg-partial-other.keras-x"]


def test_a_checkpoint_follows_links_and_the_home_folder(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.chdir(tmp_path)
    (tmp_path / "best.keras").symlink_to("disk/model")
    model = classifier()
    options = {"checkpoint": "~/best.keras", "backup_dir": "~/backup", "validation_data": False}
    fit(model, [EarlyStopping(patience=0, **options)])
    assert sorted(os.listdir(tmp_path)) == ["backup", "best.keras", "disk"]
    assert (tmp_path / "best.keras").is_symlink()
    saved = keras.saving.load_model(tmp_path / "best.keras")
    assert_same_weights(saved.get_weights(), model.get_weights())


@pytest.mark.slow
def test_a_frozen_base_stays_out_of_the_backup(tmp_path):
    def run(folder, *others):
        keras.utils.set_random_seed(1)
        model = classifier(keras.layers.Dense(300, "relu", trainable=False))
        stop = EarlyStopping(patience=3, backup_dir=folder / "ours")
        fit(model, [keras.callbacks.BackupAndRestore(folder / "keras"), stop, *others])
        return model.get_weights()

    with pytest.raises(KeyboardInterrupt):
        run(tmp_path, Interrupt(3))
    for path in (tmp_path / "ours").iterdir():
        with np.load(path) as file:
            shapes = {array.shape for array in file.values()}
        assert shapes & {(12, 300), (300, 3)} == {(300, 3)}
    assert_same_weights(run(tmp_path), run(tmp_path / "uninterrupted"))
