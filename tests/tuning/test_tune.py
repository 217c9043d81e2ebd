import concurrent.futures
import gc
import sys
import weakref

import keras
import numpy as np
import pytest
from support import ROOT, classifier, noisy_classes, python

import kerasreg

TRAIN, VAL = noisy_classes()


def tune(build=classifier, **options):
    return kerasreg.tune(build, *TRAIN, validation_data=VAL, epochs=4, batch_size=60, **options)


def test_the_winner_can_be_reproduced_and_losers_are_freed(capsys):
    built = []

    def build():
        model = classifier()
        built.append(weakref.ref(model))
        return model

    result = tune(build, trials=4)
    assert result.trials[0]["params"] == {}
    assert result.params
    assert result.score == min(trial["score"] for trial in result.trials)
    assert "Trial 4/4" in capsys.readouterr().out
    assert result.call in str(result)
    gc.collect()
    assert not any(reference() for reference in built)

    plain = kerasreg.regularize(result.model, l2=0)
    assert plain.evaluate(*VAL, verbose=0) == pytest.approx(result.score, rel=1e-4)
    rebuilt = eval(result.call, {"kerasreg": kerasreg, "model": classifier()})
    assert [type(a) for a in rebuilt.layers] == [type(b) for b in result.model.layers]


def test_divergence_ctrl_c_and_resuming(tmp_path):
    calls = []

    def build():
        calls.append(None)
        if len(calls) == 4:
            raise KeyboardInterrupt
        return classifier(optimizer=keras.optimizers.SGD(float("inf") if len(calls) == 3 else 0.1))

    storage = f"sqlite:///{tmp_path}/study.db"
    first = tune(build, trials=3, storage=storage)
    assert [trial["state"] for trial in first.trials] == ["complete", "diverged"]
    assert first.model.evaluate(*VAL, verbose=0) == pytest.approx(first.score, rel=1e-4)
    # Nothing is left to try here, so the stored winner is trained again.
    again = tune(build, trials=2, storage=storage)
    np.testing.assert_array_equal(again.model.get_weights()[0], first.model.get_weights()[0])
    assert len(tune(build, trials=3, storage=storage).trials) == 3


def test_a_trial_left_by_a_killed_process_is_replaced():
    import optuna

    storage = optuna.storages.InMemoryStorage()
    left = optuna.create_study(storage=storage, study_name="kerasreg").ask()
    left.set_user_attr("unchanged", True)
    left.report(1.0, 0)
    result = tune(trials=2, storage=storage)
    assert [trial["state"] for trial in result.trials] == ["complete", "complete"]
    assert [trial["params"] for trial in result.trials].count({}) == 1


@pytest.mark.slow
def test_two_processes_share_a_study(tmp_path):
    import optuna

    storage = f"sqlite:///{tmp_path}/study.db"
    script = f"import test_tune; test_tune.tune(trials=12, storage={storage!r})"
    with concurrent.futures.ThreadPoolExecutor() as pool:
        outputs = list(pool.map(lambda _: python("-c", script, cwd=ROOT / "tests"), range(2)))
    trials = optuna.load_study(study_name="kerasreg", storage=storage).trials
    assert all("Trial" in output for output in outputs)
    assert sum(output.count("Trial") for output in outputs) == len(trials) in (12, 13)
    assert [bool(trial.user_attrs["params"]) for trial in trials[:3]] == [False, True, True]


def test_mistakes_are_errors(monkeypatch):
    with pytest.raises(ValueError, match="build_model"):
        tune(classifier())
    with pytest.raises(ValueError, match="compiled"):
        tune(lambda: keras.Sequential([keras.Input((12,)), keras.layers.Dense(3)]))
    monkeypatch.setitem(sys.modules, "optuna", None)
    with pytest.raises(ImportError, match="pip install optuna"):
        tune()
