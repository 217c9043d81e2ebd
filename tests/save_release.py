"""Saves this release's objects, for test_contract.py and test_pickles.py to keep loading."""

import gzip
import json
import pickle

import keras
import numpy as np
from exports import EXPORTS, IN_MODELS, INPUT_SHAPE, make, model_with
from pickled import numbers_in, results
from support import ROOT, normal

import kerasreg


def save(model, x, y, name):
    path = ROOT / "tests/saved" / f"{name}.keras"
    if path.exists():
        raise SystemExit(f"{path.name} exists, and a released file must not change.")
    model.fit(x, y, epochs=2, verbose=0)
    model.save(path)
    loss = model.evaluate(x, y, batch_size=1, verbose=0)
    np.savez(path.with_suffix(".npz"), x, y, model.predict_on_batch(x), loss)
    return path


def ensemble():
    """The objects that only `regularize` makes."""
    stack = [keras.Input((3,)), keras.layers.Dense(4, "relu"), keras.layers.Dense(2)]
    model = keras.Sequential(stack)
    model.compile("adam", "mse")
    options = {"dropout": 0.1, "l2": 0.1, "feature_penalty": 0.1, "weight_decay": 0.1}
    return kerasreg.regularize(model, ensemble=3, **options)


def save_results(version):
    """What the functions return, beside the numbers that each result gives."""
    saved = results()
    # Pickled first, so that whatever a result works out on demand is left to the reader.
    contents = pickle.dumps(saved)
    numbers = numbers_in(saved)
    path = ROOT / "tests/saved" / f"{version}-results.pickle.gz"
    path.write_bytes(gzip.compress(contents, mtime=0))
    np.savez_compressed(path.with_name(f"{version}-results.npz"), **numbers)


if __name__ == "__main__":
    keras.utils.set_random_seed(0)
    version, y = kerasreg.__version__, normal(4, 2, seed=1)
    path = save(model_with(IN_MODELS), normal(4, *INPUT_SHAPE), y, version)
    save(ensemble(), normal(4, 3), y, f"{version}-ensemble")
    # Callbacks and criteria are not part of a model file.
    names = [name for name in EXPORTS if name not in (*IN_MODELS, "Proximal")]
    configs = [keras.saving.serialize_keras_object(make(name)) for name in names]
    path.with_suffix(".json").write_text(json.dumps(configs, indent=1) + "\n")
    save_results(version)
