"""The advice is measured on the user's model, and its first call runs on that very model."""

import contextlib
import re

import keras
import numpy as np
import pytest
from keras import layers as kl
from setups import SETUPS, compiled
from support import assert_same_weights, classifier, noisy_classes, normal

import kerasreg
from kerasreg.callbacks import EarlyStopping, summary
from kerasreg.diagnosis import remedies
from kerasreg.diagnosis.model_facts import ModelFacts, describe
from kerasreg.diagnosis.trials import Move, Trials

TRAIN, VAL = noisy_classes()


def diagnosed(model, train=TRAIN, val=VAL, epochs=12, **options):
    stop = EarlyStopping(report=False, **options)
    model.fit(*train, validation_data=val, epochs=epochs, callbacks=[stop], verbose=0)
    return stop.diagnosis


def pasted(advice, model):
    """A block that gives the model to train, made by the first call in the advice."""
    call = re.search(r"`(?:with )?(kerasreg\.re.*?\)):?`", advice)[1]
    names = {"kerasreg": kerasreg, "keras": keras, "model": model, "build_model": lambda: model}
    result = eval(call, names)
    return contextlib.nullcontext(result) if isinstance(result, keras.Model) else result


def data_loss(model, x, y):
    losses = keras.losses.get(model.loss)(y, model.predict_on_batch(x))
    return float(np.mean(keras.ops.convert_to_numpy(losses)))


def sequences(data):
    return data[0].reshape(-1, 4, 3), data[0][:, :1] + normal(120, 1, seed=data[1].sum())


def forecaster():
    stack = [keras.Input((4, 3)), kl.Conv1D(32, 2, activation="relu"), kl.Flatten(), kl.Dense(1)]
    return compiled(keras.Sequential(stack), "mse", keras.optimizers.Adam(0.02))


def test_a_penalty_is_as_strong_as_the_gap_at_the_restored_weights():
    model, train, val = forecaster(), sequences(TRAIN), sequences(VAL)
    # 96 rows are three whole batches, so the callback's sample is all of them.
    train = tuple(part[:96] for part in train)
    diagnosis = diagnosed(model, train, val)
    gap = data_loss(model, *val) - data_loss(model, *train)
    squares = sum((w.numpy() ** 2).sum() for w in model.weights if w.name == "kernel")
    l2 = float(re.search(r"l2=([\d.e-]+)", diagnosis.advice)[1])
    assert l2 == pytest.approx(2 * gap / squares, rel=0.05)
    assert f"{gap:.3g}"[:-1] in dict(diagnosis.rows())["Gap"].split(";")[1]
    assert "dropout" not in diagnosis.advice


def test_a_linear_model_gets_a_lasso():
    wide = [(np.hstack([x, normal(120, 60, seed=y.sum())]), y) for x, y in (TRAIN, VAL)]
    model = compiled(keras.Sequential([keras.Input((72,)), kl.Dense(3, "softmax")]))
    assert re.search(r"recipe\(model, l1=[\d.e-]+\)", diagnosed(model, *wide).advice)


@pytest.mark.thorough
def test_a_table_gets_an_ensemble_even_without_an_input_layer():
    def build(optimizer):
        return compiled(
            keras.Sequential([kl.Dense(256, "relu"), kl.Dense(3, "softmax")]), optimizer=optimizer
        )

    advice = diagnosed(build("adam"), epochs=60, patience=2).advice
    assert "ensemble=16" in advice and "learning_rate=0.003" in advice
    assert re.search(r"Allow about \d+ epochs", advice)
    with pasted(advice, build("adam")) as ensemble:
        again = diagnosed(ensemble)
    assert describe(ensemble).is_ensemble and "kerasreg.re" not in again.advice
    assert "learning_rate" not in diagnosed(build(keras.optimizers.Adam(0.03))).advice


def test_a_model_with_a_twin_that_preprocesses_is_not_copied():
    model = classifier()
    assert describe(model).suits_ensemble
    raw = keras.Input((12,))
    twin = keras.Model(raw, model(kl.Rescaling(0.5)(raw)))
    assert not describe(model).suits_ensemble and twin.built


def measured(gap, val_loss=1.0, **changes):
    values = {"constant_loss": 2.0, "penalty": 0.0, "training_examples": 1000, "regresses": False}
    sizes = remedies.KernelSizes(squares=100.0, magnitudes=500.0, columns=10.0)
    return remedies.Measurements(val_loss - gap, val_loss, **values | changes, sizes=sizes)


def test_a_small_gap_and_many_rows_get_a_light_hand():
    table = ModelFacts(suits_ensemble=True)
    assert remedies.choose(table, measured(0.05)) is None
    assert remedies.choose(table, measured(0.5)).arguments["dropout"] == 0.1
    light = remedies.choose(table, measured(0.15, training_examples=4000)).arguments
    assert light == {"ensemble": 16, "feature_penalty": 2.5e-4}
    assert remedies.choose(table, measured(0.15, training_examples=10_000)) is None
    exact = measured(0.005, val_loss=0.01, regresses=True)
    assert "dropout" not in remedies.choose(table, exact).arguments


def test_only_a_classifier_that_learns_photographs_gets_mixing():
    photographs = Trials(moves=(Move("RandomFlip", ("horizontal",)),), are_photographs=True)

    def arguments(regresses=False, **facts):
        found = measured(0.5, trials=photographs, regresses=regresses)
        return set(remedies.choose(ModelFacts(image_channels=3, **facts), found).arguments)

    assert arguments(adam_rate=1e-3) == {"mixup", "cutmix", "weight_decay", "dropout"}
    assert arguments(adam_rate=1e-2) == {"mixup", "cutmix", "dropout"}
    assert arguments(has_frozen_kernels=True) == {"dropout"}
    assert arguments(regresses=True) == set()


def test_the_advice_never_weakens_what_the_model_has():
    assert remedies.choose(ModelFacts(), measured(0.5, penalty=0.4)) is None
    reader = ModelFacts(reads_text=True, recurrent=True, dropout=0.6)
    assert remedies.choose(reader, measured(0.5)).arguments == {"dropconnect": 0.3}


@pytest.mark.parametrize(
    ("running", "expected"),
    [
        ({"l2": 0.001}, {"l2": 0.01}),
        ({"l2": 0.008}, None),
        ({"l2": 0.1}, {"l2": 0.01}),
        ({"dropout": 0.2, "seed": 1}, {"dropout": 0.2, "seed": 1, "l2": 0.01}),
    ],
    ids=["stronger", "nothing more", "weaker", "something else"],
)
def test_the_step_after_a_recipe(running, expected):
    remedy = remedies.next_step(ModelFacts(recipe=running), measured(0.5))
    assert (remedy and remedy.arguments) == expected


@pytest.mark.thorough
def test_a_run_inside_a_recipe_is_told_the_next_step_whenever_it_is_read():
    model, data = forecaster(), (sequences(TRAIN), sequences(VAL))
    stop, noise = EarlyStopping(report=False), kl.GaussianNoise(0.01)
    with kerasreg.recipe(model, l2=1e-7, augmentation=noise):
        model.fit(*data[0], validation_data=data[1], epochs=12, callbacks=[stop], verbose=0)
    advice = stop.diagnosis.advice
    assert advice.startswith("Change the recipe") and "1e-07" not in advice
    assert "augmentation=keras.layers.GaussianNoise(stddev=0.01)" in advice
    with pasted(advice, forecaster()) as model:
        model.fit(*data[0], verbose=0)


@pytest.mark.thorough
def test_measuring_changes_nothing():
    def run(measures):
        keras.utils.set_random_seed(0)
        stack = [kl.Conv2D(8, 2), kl.BatchNormalization(), kl.Dropout(0.1), kl.Flatten()]
        model = compiled(
            keras.Sequential([keras.Input((10, 10, 3)), *stack, kl.Dense(3, "softmax")])
        )
        stop = EarlyStopping(report=False)
        stop._measures_advice = measures
        x = [
            normal(120, 10, 10, 3, seed=y.sum()) + 0.1 * y[:, None, None, None]
            for _, y in (TRAIN, VAL)
        ]
        given = x[1].copy()
        model.fit(
            x[0], TRAIN[1], validation_data=(x[1], VAL[1]), epochs=6, callbacks=[stop], verbose=0
        )
        np.testing.assert_array_equal(x[1], given)
        assert bool(stop._summary.measured and stop._summary.measured.trials.made) == measures
        return [*(v.numpy() for v in model.variables), np.random.rand(1)]

    assert_same_weights(run(True), run(False))


def test_the_gain_is_that_over_the_weights_that_keras_restores():
    def trained(stop):
        keras.utils.set_random_seed(0)
        model = classifier(metrics=["accuracy"])
        model.fit(
            *TRAIN, validation_data=VAL, epochs=30, callbacks=[stop], verbose=0, shuffle=False
        )
        return model.evaluate(*VAL, verbose=0)

    stop = EarlyStopping(patience=3, report=False)
    ours, theirs = (
        trained(stop),
        trained(keras.callbacks.EarlyStopping(patience=3, restore_best_weights=True)),
    )
    gain = re.sub(r"still ([\d.]+)", r"from \1 to \1", stop.diagnosis.gain)
    shown = re.findall(r"(val_\w+) from ([\d.]+) to ([\d.]+)", gain)
    assert [name for name, *_ in shown] == ["val_loss", "val_accuracy"]
    np.testing.assert_allclose(
        np.float64([pair for _, *pair in shown]).T, [theirs, ours], rtol=1e-3
    )
    assert ours[0] < theirs[0]


def test_a_run_that_patience_stopped_is_not_told_to_raise_its_epochs():
    model = classifier(optimizer=keras.optimizers.SGD(0.01))
    diagnosis = diagnosed(model, epochs=50, patience=7, min_delta=1.0)
    assert diagnosis.verdict == "still_improving" and "epochs=" not in diagnosis.advice
    assert (
        "epochs=16" in diagnosed(classifier(optimizer=keras.optimizers.SGD(0.01)), epochs=8).advice
    )


def test_a_block_with_a_list_of_widths_gets_a_report(recwarn):
    class Block(keras.Layer):
        def __init__(self):
            super().__init__()
            self.units = [16, 8]
            self.stack = [kl.Dense(units, "relu") for units in self.units]

        def call(self, x):
            return self.stack[1](self.stack[0](x))

    assert "l2=" in diagnosed(classifier(Block())).advice
    assert not [warning for warning in recwarn if "EarlyStopping" in str(warning.message)]


def test_a_model_that_cannot_be_described_still_gets_a_report(monkeypatch):
    monkeypatch.setattr(summary, "describe", lambda *_: 1 / 0)
    with pytest.warns(UserWarning, match="division by zero"):
        diagnosis = diagnosed(classifier())
    assert diagnosis.advice.startswith("No remedy could be measured")


def test_a_history_is_sent_to_the_callback_and_given_no_remedy():
    history = classifier().fit(*TRAIN, validation_data=VAL, epochs=12, verbose=0)
    assert re.findall("`(kerasreg.*?)`", kerasreg.diagnose(history).advice) == [
        "kerasreg.callbacks.EarlyStopping()"
    ]


def test_a_model_inside_a_recipe_is_known_to_be_noisy():
    model = classifier()
    with kerasreg.recipe(model, mixup=0.2, l2=0.1):
        facts = describe(model)
    assert facts.is_noisy and remedies.weaker(facts).arguments == {"l2": 0.05, "mixup": 0.1}
    assert not describe(model).is_noisy and remedies.weaker(describe(model)) is None


@pytest.mark.slow
@pytest.mark.parametrize("build", SETUPS.values())
def test_the_advice_for_a_wide_gap_trains_each_real_set_up(build, recwarn):
    setup, stop = build(), EarlyStopping(report=False, monitor=build().monitor)
    setup.fit(stop, epochs=1)
    assert not [warning for warning in recwarn if "could not" in str(warning.message)]
    real = stop._summary.measured
    wide = measured(0.5, regresses=real.regresses, trials=real.trials) if real else None
    remedy = wide and remedies.choose(stop._summary.facts, wide)
    if remedy:
        setup = build()
        with pasted(f"`{remedy.code}`", setup.model) as setup.model:
            assert np.isfinite(setup.fit(epochs=1).history["loss"]).all()


def test_a_short_run_that_patience_stopped_is_told_to_wait_longer():
    model = classifier(optimizer=keras.optimizers.SGD(0.0))
    assert "EarlyStopping(patience=10)" in diagnosed(model, VAL, VAL, patience=2).advice


@pytest.mark.thorough
def test_a_second_stage_is_not_told_that_its_sets_differ():
    keras.utils.set_random_seed(0)
    easy = [(x, x[:, :3].argmax(axis=1)) for x, _ in (TRAIN, VAL)]
    model = classifier()
    model.fit(*easy[0], epochs=10, verbose=0)
    assert "may differ" not in diagnosed(model, *easy).advice
    assert "may differ" in diagnosed(model, easy[0], (-easy[1][0], easy[1][1])).advice
