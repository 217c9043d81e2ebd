"""The search's bookkeeping, with training replaced by a formula."""

import concurrent.futures
import copy
import math
import pickle

import keras
import numpy as np
import optuna
import pandas as pd
import pytest
from setups import compiled, dataset, images
from support import ROOT, classifier, noisy_classes, numpy, python

import kerasreg
from kerasreg.diagnosis.remedies import Remedy
from kerasreg.diagnosis.trials import Move
from kerasreg.techniques.target import no_place
from kerasreg.tuning.journal import Entry, Journal
from kerasreg.tuning.plan import Plan
from kerasreg.tuning.training import Trained, Trainer, is_hopeless

TRAIN, VAL = noisy_classes()


def loss_of(params):
    return (
        1 + (params.get("dropout", 0) - 0.3) ** 2 + math.log(params.get("learning_rate", 0.03)) ** 2
    )


def by_formula(trainer, plan, **_):
    return Trained(plan, "complete", 1, loss_of(plan.params), [classifier()])


def tune(train=by_formula, build=classifier, data=TRAIN, **options):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Trainer, "train", train)
        return kerasreg.tune(build, *data, **{"validation_data": VAL, **options})


def stored_study(**options):
    storage = optuna.storages.InMemoryStorage()
    return storage, optuna.create_study(storage=storage, study_name="kerasreg", **options)


def states(result):
    return [trial["state"] for trial in result.trials]


def test_the_sampler_weighs_the_parameters_together():
    result = tune(trials=14)
    sampler, study = result.study.sampler, result.study
    study.ask()
    joint = sampler.infer_relative_search_space(study, study.trials[-1])
    assert {"ensemble", "dropout", "feature_penalty", "learning_rate"} <= set(joint)
    assert sampler.sample_relative(study, study.trials[-1], joint)
    assert result.score == min(loss_of(trial["params"]) for trial in result.trials)


def test_a_study_that_maximises_still_gives_the_lowest_loss():
    storage, study = stored_study(direction="maximize")
    result = tune(trials=4, storage=storage)
    losses = [loss_of(trial["params"]) for trial in result.trials]
    assert [trial["score"] for trial in result.trials] == losses
    assert result.score == min(losses) < max(losses)
    assert study.best_trial.user_attrs["params"] == result.params


def test_enqueued_trials_are_run():
    storage, study = stored_study()
    study.enqueue_trial({"dropout": 0.6})
    study.enqueue_trial({"dropout": 0.7})
    result = tune(trials=3, storage=storage)
    assert [trial["params"].get("dropout") for trial in result.trials] == [0.6, 0.7, None]
    assert result.trials[2]["params"] == {}


def test_a_failing_trial_is_skipped_unless_it_is_the_unchanged_model(capsys):
    errors = [None, no_place("dropout", "a test says so."), MemoryError("too large"), None]

    def train(*args, **kwargs):
        error = errors.pop(0)
        if error:
            raise error
        return by_formula(*args, **kwargs)

    assert states(tune(train, trials=4)) == ["complete", "unsuitable", "failed", "complete"]
    assert "MemoryError: too large" in capsys.readouterr().out
    errors.append(TypeError("the user's own"))
    with pytest.raises(TypeError, match="the user's own"):
        tune(train, trials=4)


def test_ctrl_c_returns_the_best_so_far_and_the_study_resumes():
    storage, _ = stored_study()

    def train(trainer, plan, **_):
        if plan.params:
            raise KeyboardInterrupt
        return by_formula(trainer, plan)

    assert states(tune(train, trials=3, storage=storage)) == ["complete"]
    resumed, at_once = tune(trials=3, storage=storage), tune(trials=3)
    assert [t["params"] for t in resumed.trials] == [t["params"] for t in at_once.trials]


def test_a_trial_left_by_a_killed_process_is_replaced():
    storage, study = stored_study()
    study.enqueue_trial({}, {"opening": 0})
    study.ask()
    result = tune(trials=2, storage=storage)
    assert states(result) == ["complete"] * 2
    assert result.trials[0]["params"] == {}


def test_a_trial_that_another_process_finishes_first_does_not_end_the_search():
    storage, _ = stored_study()
    ours, theirs = (Journal(storage, "kerasreg", "val_loss", 1, 0, 1) for _ in range(2))
    trial = ours.begin({0: {}})
    theirs.finish(copy.copy(trial), Entry(trial.number, "complete", Plan({}, 0), score=1.0))
    ours.report(trial, 2.0, epoch=0)
    ours.finish(trial, Entry(trial.number, "complete", Plan({}, 0), score=2.0))
    assert [entry.score for entry in ours.entries()] == [1.0]


def test_a_study_of_something_else_is_refused():
    storage, study = stored_study()
    tune(trials=1, storage=storage)
    with pytest.raises(ValueError, match="by 'val_loss', not 'val_accuracy'"):
        tune(storage=storage, monitor="val_accuracy")
    study.tell(study.ask(), 0.0)
    with pytest.raises(ValueError, match="something other than `tune`"):
        tune(storage=storage)


@pytest.mark.parametrize(
    ("change", "part"),
    [
        ({"data": (TRAIN[0], TRAIN[1][::-1])}, "data"),
        ({"validation_data": (2 * VAL[0], VAL[1])}, "data"),
        ({"validation_data": None, "folds": 3}, "data"),
        ({"build": lambda: classifier(keras.layers.Dense(48, "tanh"))}, "model"),
        ({"build": lambda: classifier(optimizer="sgd")}, "model"),
        ({"class_weight": {0: 2}}, "settings"),
        ({"epochs": 7}, "settings"),
    ],
)
def test_the_study_of_another_task_is_refused(change, part):
    storage, _ = stored_study()
    tune(trials=1, storage=storage)
    with pytest.raises(ValueError, match=f"another task: it differs in its {part}[.]"):
        tune(trials=1, storage=storage, **change)
    as_frame = pd.DataFrame(TRAIN[0].astype("float64")), pd.Series(TRAIN[1])
    assert len(tune(trials=2, storage=storage, data=as_frame).trials) == 2


def test_a_shuffled_dataset_is_the_same_task_and_other_examples_are_not():
    storage, _ = stored_study()

    def resume(validation):
        shuffled = dataset(validation, 1).unbatch().shuffle(120).batch(50)
        return tune(trials=1, storage=storage, data=[dataset(TRAIN, 20)], validation_data=shuffled)

    assert resume(VAL).score == resume(VAL).score
    with pytest.raises(ValueError, match="differs in its data"):
        resume(TRAIN)


def with_advice(arguments, moves=()):
    """Training whose first trial measures this advice. `plans` holds those that it was given."""

    def train(trainer, plan, on_advice=None, **_):
        if on_advice:
            on_advice(Remedy(arguments, moves))
        train.plans.append(plan)
        return by_formula(trainer, plan)

    train.plans = []
    return train


def image_model():
    stack = [keras.layers.Conv2D(2, 3), keras.layers.Flatten(), keras.layers.Dense(3, "softmax")]
    return compiled(keras.Sequential([keras.Input((8, 8, 3)), *stack]))


@pytest.mark.filterwarnings("error::UserWarning")
def test_the_advice_is_trial_two_as_it_stands_and_the_sampler_learns_from_it():
    advice = {"dropout": 0.27, "l2": 0.5, "weight_decay": 0.123}
    result = tune(with_advice(advice), trials=3)
    assert [trial["params"] for trial in result.trials[:2]] == [{}, advice]
    seen = result.study.trials[1].params
    assert (seen["dropout"], seen["l2"], seen["weight_decay"]) == pytest.approx((0.3, 0.3, 0.123))


@pytest.mark.slow
@pytest.mark.parametrize("passed", [[], ["vertical"]])
def test_only_augmentation_that_passed_is_searched_also_after_a_resume(passed, tmp_path):
    moves = [Move("RandomFlip", (mode,)) for mode in passed]
    train = with_advice({"dropout": 0.2}, moves)
    options = {"validation_data": images(VAL), "storage": f"sqlite:///{tmp_path}/study.db"}
    for trials in (1, 14):
        tune(train, image_model, images(TRAIN), trials=trials, verbose=0, **options)
    layers = [plan.arguments().get("augmentation", []) for plan in train.plans]
    assert {layer.mode for plan in layers for layer in plan} == set(passed)
    second = next(plan for plan in train.plans if plan.params)
    assert second.params["dropout"] == 0.2
    assert ('augmentation=[keras.layers.RandomFlip("vertical")]' in second.code()) == bool(passed)


def test_augmentation_in_a_study_of_release_0_2_is_understood():
    plan = Plan({"augmentation": "shift and flip"}, 0)
    shift, flip = plan.arguments()["augmentation"]
    assert (shift.width_factor, flip.mode) == (0.1, "horizontal")
    assert "RandomTranslation(0.1, 0.1), keras.layers.RandomFlip('horizontal')]" in plan.code()


def test_no_trial_repeats_another():
    def linear():
        model = keras.Sequential([keras.Input((12,)), keras.layers.Dense(3, "softmax")])
        schedule = keras.optimizers.schedules.CosineDecay(0.01, 100)
        model.compile(keras.optimizers.Adam(schedule), "sparse_categorical_crossentropy")
        return model

    def the_fewer_the_better(trainer, plan, **_):
        return Trained(plan, "complete", 1, 1.0 + len(plan.params), [classifier()])

    result = tune(the_fewer_the_better, linear, trials=25, verbose=0)
    assert len({str(trial["params"]) for trial in result.trials}) == len(result.trials) == 25


@pytest.mark.parametrize(
    ("monitor", "scores", "averaged"),
    [
        ("val_loss", [0.9, 0.32, 0.3, 2.0, 0.35], [0.3, 0.32, 0.35]),
        ("val_loss", [-1.0, -0.95, -0.5, -0.9], [-1.0, -0.95, -0.9]),
        ("val_accuracy", [0.9, 0.8, 0.89], [0.9, 0.89]),
    ],
)
def test_bad_trials_are_left_out_of_the_ensemble(monitor, scores, averaged):
    models = {score: classifier() for score in scores}
    pending = list(scores)

    def train(trainer, plan, **_):
        score = pending.pop(0)
        return Trained(plan, "complete", 1, score, [models[score]])

    result = tune(train, trials=len(scores), monitor=monitor)
    assert result.models == [models[score] for score in averaged]
    expected = np.mean([numpy(model(VAL[0])) for model in result.models], axis=0)
    np.testing.assert_allclose(numpy(result.ensemble(VAL[0])), expected, atol=1e-6)


def test_a_pickled_result_holds_neither_the_data_nor_the_function():
    result = tune(build=lambda: classifier(), trials=2)
    pickled = pickle.dumps(result)
    assert TRAIN[0].tobytes() not in pickled
    outputs = (numpy(r.ensemble(VAL[0])) for r in (pickle.loads(pickled), result))
    np.testing.assert_allclose(*outputs, atol=1e-6)


def test_only_a_trial_without_prospects_is_hopeless():
    leader, short = [1 - 0.05 * epoch for epoch in range(12)], [0.9, 0.7]
    stuck, catching_up = [0.8] * 8, [2.0 - 0.15 * epoch for epoch in range(8)]
    assert is_hopeless(stuck, [leader, short])
    assert not is_hopeless(stuck, [leader, [0.85]])
    assert not is_hopeless(stuck[:4], [leader])
    assert not is_hopeless(catching_up, [leader, short])


@pytest.mark.slow
def test_a_hopeless_trial_is_pruned():
    storage, study = stored_study()
    options = {"validation_data": VAL, "storage": storage, "keep": 1, "epochs": 12}
    kerasreg.tune(classifier, *TRAIN, trials=1, **options)
    too_strong = {"penalty": "l2", "l2": 0.3, "decays": True, "weight_decay": 10.0, "dropout": 0.7}
    study.enqueue_trial({**study.trials[0].params, **too_strong})
    result = kerasreg.tune(classifier, *TRAIN, trials=2, **options)
    assert states(result) == ["complete", "pruned"]
    assert 5 <= result.trials[1]["epochs"] < 12


@pytest.mark.slow
def test_two_processes_share_a_study(tmp_path):
    storage = f"sqlite:///{tmp_path}/study.db"
    script = f"""
import os, time, test_search
# Wait for each other, because importing takes longer than the search.
open(f'{tmp_path}/{{os.getpid()}}.ready', 'w').close()
while sum(name.endswith('.ready') for name in os.listdir('{tmp_path}')) < 2:
    time.sleep(0.05)
def train(*args, **kwargs):
    time.sleep(0.4)
    return test_search.by_formula(*args, **kwargs)
test_search.tune(train, trials=16, storage={storage!r})
"""
    script = f"import sys; sys.path.append('tuning')\n{script}"
    with concurrent.futures.ThreadPoolExecutor() as pool:
        outputs = list(pool.map(lambda _: python("-c", script, cwd=ROOT / "tests"), range(2)))
    study = optuna.load_study(study_name="kerasreg", storage=storage)
    trials = study.get_trials(states=[optuna.trial.TrialState.COMPLETE])
    assert all("Trial" in output for output in outputs)
    assert len(trials) in (16, 17)
    # They split the work. Now and then, SQLite hands both the same trial.
    assert len(trials) <= sum(output.count("Trial") for output in outputs) < 24
    # The process that joins cannot tell the other's running trial from a killed one.
    assert [trial.user_attrs["params"] for trial in trials].count({}) in (1, 2)
