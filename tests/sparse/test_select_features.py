import keras
import numpy as np
import pandas as pd
import pytest
from keras import layers as kl
from support import normal

import kerasreg
from kerasreg._core.batches import Batch
from kerasreg.sparse.columns import Columns
from kerasreg.sparse.framing import framed
from kerasreg.sparse.path import choose_size

X = normal(700, 16)
# Columns 1 and 2 are uncorrelated with the target, and matter only together.
Y = X[:, 0] + 1.5 * X[:, 1] * X[:, 2] + 0.3 * normal(700, seed=1)


def builder(*stack, loss="mse"):
    def build():
        model = keras.Sequential([keras.Input((16,)), *(make() for make in stack)])
        model.compile(keras.optimizers.Adam(0.01), loss, metrics=["mae"])
        return model

    return build


def hidden():
    return kl.Dense(32, "relu")


REGRESSOR = builder(hidden, lambda: kl.Dense(1))


@pytest.mark.thorough
def test_an_interaction_is_found_in_a_frame_of_raw_numbers(tmp_path, capsys):
    frame = pd.DataFrame(X * np.geomspace(1e-3, 1e4, 16) + 50, columns=list("abcdefghijklmnop"))
    frame["p"] = 7
    y = pd.Series(1e4 * Y + 2e5)
    validation = frame[500:][frame.columns[::-1]], y[500:]
    result = kerasreg.select_features(
        REGRESSOR, frame[:500], y[:500], validation_data=validation, epochs=25
    )
    assert "The best 16: validation loss" in capsys.readouterr().out
    np.testing.assert_array_equal(result.support, np.arange(16) < 3)
    assert sorted(result.ranking) == list(range(1, 17))
    assert set(result.ranking[:3]) == {1, 2, 3}
    assert sorted(result.columns) == ["a", "b", "c"]
    assert repr(result).startswith("Kept 3 of 16 columns: ")
    line = result.plot().lines[0]
    assert dict(zip(*line.get_data())) == result.losses

    result.model.save(tmp_path / "model.keras")
    model = keras.saving.load_model(tmp_path / "model.keras")
    assert model.evaluate(frame[500:], y[500:], verbose=0)[0] < 0.1 * y.var()
    others_changed = frame.assign(**dict.fromkeys("defghijklmnop", -1000.0))
    np.testing.assert_array_equal(*(model.predict(x, verbose=0) for x in (frame, others_changed)))


@pytest.mark.slow
def test_groups_stay_whole_behind_normalisation_and_class_weights():
    category = np.random.default_rng(2).integers(0, 4, (700, 2))
    x = np.hstack([100 * X[:, :8], np.eye(4)[category[:, 0]], np.eye(4)[category[:, 1]]])
    y = X[:, 0] + 2 * (category[:, 0] == 3) + 0.3 * normal(700, seed=1) > 1.5
    stack = hidden, kl.BatchNormalization, lambda: kl.Dense(1, "sigmoid")
    result = kerasreg.select_features(
        builder(lambda: kl.Rescaling(np.r_[[0.01] * 8, [1] * 8].tolist()), *stack, loss="bce"),
        x,
        y,
        validation_split=0.3,
        groups={"first": [8, 9, 10, 11], "second": [12, 13, 14, 15]},
        class_weight={0: 1, 1: 3},
        epochs=15,
        verbose=0,
    )
    assert sorted(result.columns[:5]) == [0, 8, 9, 10, 11]
    # One of the seven columns of noise may stay by luck.
    assert len(result.columns) <= 6
    assert len(set(result.ranking[8:12])) == 1
    assert ((result.model.predict(x, verbose=0)[:, 0] > 0.5) == y).mean() > 0.9


@pytest.mark.slow
def test_weights_decide_which_rows_count():
    y = np.where(np.arange(700) % 2, X[:, 3], 5 * X[:, 4])
    options = {"validation_split": 0.3, "epochs": 2, "verbose": 0}
    result = kerasreg.select_features(REGRESSOR, X, y, sample_weight=np.arange(700) % 2, **options)
    assert result.columns == [3]


@pytest.mark.slow
def test_no_more_than_max_features_are_kept():
    y = 4 * X[:, 0] + 3 * X[:, 1:4].sum(axis=1) + 2 * X[:, 4] + X[:, 5]
    options = {"validation_split": 0.3, "epochs": 2, "verbose": 0, "groups": [[1, 2, 3]]}
    result = kerasreg.select_features(REGRESSOR, X, y, max_features=2, **options)
    # The group is worth more than column 4, and has no room.
    assert result.columns == [0, 4]
    assert result.ranking[1] < result.ranking[4]
    assert max(result.losses) == 2


@pytest.mark.parametrize("setting", [{"jit_compile": False}, {"run_eagerly": True}])
def test_the_search_runs_as_the_model_was_compiled(setting, monkeypatch):
    def build():
        model = REGRESSOR()
        model.compile("adam", "mse", **setting)
        return model

    def first_step(model, *_):
        raise InterruptedError({name: getattr(model, name) for name in setting})

    # As on a GPU, where Keras would choose XLA.
    monkeypatch.setattr(keras.Model, "_resolve_auto_jit_compile", lambda m: not m.run_eagerly)
    monkeypatch.setattr(keras.Model, "train_on_batch", first_step)
    with pytest.raises(InterruptedError) as caught:
        kerasreg.select_features(build, X, Y, validation_split=0.3, verbose=0)
    assert caught.value.args == (setting,)


def test_a_misspelt_argument_is_refused_before_the_search(capsys):
    with pytest.raises(TypeError, match=r"`batchsize` is not .* Did you mean `batch_size`"):
        kerasreg.select_features(REGRESSOR, X, Y, validation_split=0.3, batchsize=8)
    assert capsys.readouterr().out == ""


class Subclassed(keras.Model):
    def __init__(self):
        super().__init__()
        self.hidden, self.price, self.sold = hidden(), kl.Dense(1), kl.Dense(1, "sigmoid")

    def call(self, x):
        return {"price": self.price(self.hidden(x)), "sold": self.sold(self.hidden(x))}


@pytest.mark.slow
def test_a_subclassed_model_with_two_outputs_on_raw_numbers():
    def build():
        model = Subclassed()
        losses = {"sold": "binary_crossentropy", "price": keras.losses.Huber(1e4)}
        model.compile(keras.optimizers.Adam(0.01), losses, loss_weights={"sold": 1e8, "price": 1})
        return model

    x = X * np.geomspace(1e-2, 1e4, 16)
    y = {"price": 2e5 + 5e4 * X[:, 0] + 1e4 * normal(700, seed=1), "sold": 1 * (X[:, 1] > 0)}
    result = kerasreg.select_features(build, x, y, validation_split=0.3, epochs=15, verbose=0)
    assert sorted(result.columns) == [0, 1]
    assert np.std(result.model.predict(x, verbose=0)["price"][:, 0] - y["price"]) < 1.3e4


@pytest.mark.parametrize(
    ("first", "last", "scales"),
    [
        (lambda: kl.Dropout(0.5), lambda: kl.Dense(1), [True, True]),
        (kl.BatchNormalization, lambda: kl.Dense(1, "sigmoid"), [True]),
        (lambda: kl.Lambda(lambda x: x / 255), lambda: kl.Dense(1), [False, True]),
        (lambda: kl.Normalization(mean=3, variance=4), lambda: kl.Rescaling(9), [False]),
    ],
)
def test_data_is_scaled_only_where_the_model_does_not(first, last, scales):
    model = framed(builder(first, hidden, last)(), Batch(7 * X, 7 * Y), np.ones(16, bool))
    factors = [layer.scale for layer in model.layers if isinstance(layer, kl.Rescaling)]
    assert [not np.allclose(factor, 1) for factor in factors] == scales


def test_the_fewest_columns_that_do_as_well_are_chosen():
    def score(size):
        # Beyond 23 columns, the gain is a tenth of its own standard error.
        luck = (-1.0) ** np.arange(20) * (size == 23)
        return 5 + normal(20) + max(23 - size, 0) + (0.02 + luck) * (size <= 23)

    assert choose_size(48, score, examples=10**6) == 23


def test_many_columns_are_not_kept_for_a_small_gain():
    def score(size):
        return np.full(20, 1.0 if size == 100 else 1.05 if size >= 8 else 2.0)

    assert choose_size(100, score, examples=200) == 8
    assert choose_size(100, score, examples=20_000) == 100


@pytest.mark.parametrize(
    "groups", [[["b", "d"]], {"pair": [1, 3]}, ["w", "x", "y", "x"], [["a"], ("d", "b")]]
)
def test_ways_to_give_groups(groups):
    frame = pd.DataFrame(X[:, :4], columns=list("abcd"))
    np.testing.assert_array_equal(Columns.of(frame, groups).group_of, [0, 1, 2, 1])


FRAME = pd.DataFrame(X).add_prefix("c")


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"x": FRAME.assign(c3="red")}, r"\['c3'\] of `x` are not numbers"),
        ({"x": FRAME.assign(c5=np.nan)}, r"missing or infinite values in the columns \['c5'\]"),
        ({"x": {"a": X}}, "one table of numbers"),
        ({"x": X[:, :9], "validation_data": (X[:, :9], Y)}, "does not take the 9 columns"),
        ({"y": Y.astype(str)}, "must be finite numbers"),
        ({"y": Y[1:]}, "one length"),
        ({"validation_data": (FRAME.drop(columns="c2"), Y)}, r"lacks the columns \['c2'\]"),
        ({"validation_data": None}, "either `validation_data` or"),
        ({"max_features": 0}, "`max_features`"),
        ({"max_features": 3, "groups": np.arange(16) // 4}, "smallest group, 4"),
        ({"batch_size": 0.5}, "`batch_size`"),
        ({"groups": [["c1", "nope"]]}, "'nope', which is not a column"),
        ({"groups": [["c1", "c2"], ["c2"]]}, "'c2' is in two"),
        ({"build_model": lambda: keras.Sequential([kl.Dense(1)])}, "compiled"),
        ({"build_model": lambda: kerasreg.regularize(REGRESSOR(), ensemble=2)}, "own `train_step`"),
    ],
)
def test_bad_input_is_named(changes, message):
    arguments = {"build_model": REGRESSOR, "x": FRAME, "y": Y, "validation_data": (FRAME, Y)}
    with pytest.raises(ValueError, match=message):
        kerasreg.select_features(**{**arguments, **changes})
