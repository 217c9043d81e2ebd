"""Saves every serialisable object of this release, for test_contract.py to keep loading."""

import json

import keras
import numpy as np
from exports import EXPORTS, IN_MODELS, INPUT_SHAPE, make, model_with
from support import ROOT, normal

import kerasreg

if __name__ == "__main__":
    path = ROOT / "tests/saved" / f"{kerasreg.__version__}.keras"
    if path.exists():
        raise SystemExit(f"{path.name} exists, and a released file must not change.")
    keras.utils.set_random_seed(0)
    x, y = normal(4, *INPUT_SHAPE), normal(4, 2, seed=1)
    model = model_with(IN_MODELS)
    model.fit(x, y, epochs=2, verbose=0)
    path.parent.mkdir(exist_ok=True)
    model.save(path)
    np.savez(
        path.with_suffix(".npz"),
        x,
        y,
        model.predict_on_batch(x),
        model.evaluate(x, y, 1, verbose=0),
    )
    # Callbacks and criteria are not part of a model file.
    names = [name for name in EXPORTS if name not in (*IN_MODELS, "Proximal")]
    configs = [keras.saving.serialize_keras_object(make(name)) for name in names]
    path.with_suffix(".json").write_text(json.dumps(configs, indent=1) + "\n")
