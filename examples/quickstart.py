"""An overfitting model, its diagnosis, and the regularised model beside it.

Clean digits barely overfit, so 20% of the training and validation labels are redrawn at random.
The test labels are the true ones.
"""

import pathlib
import tempfile

import keras
import numpy as np
from sklearn.datasets import load_digits

import kerasreg

rng = np.random.default_rng(0)
images, labels = load_digits(return_X_y=True)
order = rng.permutation(len(images))
x, y = (images[order] / 16).astype("float32"), labels[order]
y[:1000] = np.where(rng.random(1000) < 0.2, rng.integers(0, 10, 1000), y[:1000])
train, val, test = (x[:600], y[:600]), (x[600:1000], y[600:1000]), (x[1000:], y[1000:])


def build(*hidden: keras.Layer) -> keras.Model:
    model = keras.Sequential([keras.Input((64,)), *hidden, keras.layers.Dense(10, "softmax")])
    model.compile(
        keras.optimizers.Adam(5e-3), "sparse_categorical_crossentropy", metrics=["accuracy"]
    )
    return model


def report(name: str, model: keras.Model) -> None:
    probabilities = model.predict(test[0], verbose=0)
    error = np.mean(probabilities.argmax(axis=1) != test[1])
    loss = -np.log(probabilities[np.arange(len(test[1])), test[1]].clip(1e-7)).mean()
    print(f"{name:<12} test error {error:5.1%}, log-loss {loss:.3f}")


print(__doc__)
keras.utils.set_random_seed(0)
print("A plain network, 60 epochs")
plain = build(keras.layers.Dense(256, "relu"), keras.layers.Dense(256, "relu"))
print(kerasreg.diagnose(plain.fit(*train, validation_data=val, epochs=60, verbose=0)))

print("\nThe same network with DropConnect, dropout, a penalty and early stopping")
penalty = kerasreg.regularizers.ElasticNet(1e-4, l1_ratio=0.5)
regularised = build(
    kerasreg.layers.DropConnectDense(256, 0.3, activation="relu", kernel_regularizer=penalty),
    kerasreg.layers.VanillaDropout(0.2),
    kerasreg.layers.DropConnectDense(256, 0.3, activation="relu", kernel_regularizer=penalty),
)
stop = kerasreg.callbacks.EarlyStopping()
regularised.fit(*train, validation_data=val, epochs=60, verbose=0, callbacks=[stop])

with tempfile.TemporaryDirectory() as folder:
    path = pathlib.Path(folder) / "digits.keras"
    regularised.save(path)
    reloaded = keras.saving.load_model(path)
print()
report("plain", plain)
report("regularised", regularised)
report("reloaded", reloaded)
