"""Change one line, read the report, paste its advice, and see the gain.

The task is a regression from 500 rows, in which only 5 of the 20 columns matter.
"""

import pathlib
import tempfile

import keras
from sklearn.datasets import make_friedman1

import kerasreg

x, y = make_friedman1(3000, n_features=20, noise=2.0, random_state=0)
x, y = (x - x[:500].mean(axis=0)) / x[:500].std(axis=0), (y - y[:500].mean()) / y[:500].std()
train, val, test = (x[:500], y[:500]), (x[500:750], y[500:750]), (x[750:], y[750:])
results = []


def build_model() -> keras.Model:
    keras.utils.set_random_seed(0)
    hidden = [keras.layers.Dense(64, "relu"), keras.layers.Dense(64, "relu")]
    model = keras.Sequential([keras.Input((20,)), *hidden, keras.layers.Dense(1)])
    model.compile("adam", "mse", metrics=["mae"])
    return model


def score(name: str, model: keras.Model) -> None:
    errors = keras.ops.convert_to_numpy(model(test[0]))[:, 0] - test[1]
    results.append(f"{name:<20} test loss {(errors**2).mean():.3f}")


def train_and_score(name: str, model: keras.Model, stop: keras.callbacks.Callback) -> None:
    model.fit(*train, validation_data=val, epochs=100, verbose=0, callbacks=[stop])
    score(name, model)


print(__doc__)
stop = keras.callbacks.EarlyStopping(patience=10, restore_best_weights=True)
train_and_score("Keras's callback", build_model(), stop)

# Change one line. The callback prints a report when `fit` ends.
stop = kerasreg.callbacks.EarlyStopping()
train_and_score("kerasreg's callback", build_model(), stop)

# Paste the call from the report's "Next" line.
advised = kerasreg.regularize(
    build_model(), ensemble=16, dropout=0.1, feature_penalty=0.0018, learning_rate=0.003
)
train_and_score("with its advice", advised, kerasreg.callbacks.EarlyStopping(report=False))

with tempfile.TemporaryDirectory() as folder:
    path = pathlib.Path(folder) / "model.keras"
    advised.save(path)
    score("saved and loaded", keras.saving.load_model(path))
print("", *results, sep="\n")
