"""Takes private names out of a copy of Keras. Nothing may go on with a wrong result."""

import json
import os
import pathlib
import re
import shutil

import keras
import numpy as np
import pytest
from changed_keras import result_of
from support import BACKEND, ROOT, python

pytestmark = pytest.mark.slow

MODULES = ("global_state", "masking", "serialization_lib", "tracking")
# The feature that uses each name. Names in one row belong to different features.
ROWS = [
    {"_use_weight_decay": "weight_decay", "_flat_losses": "priors", "_autocast": "copy"},
    {"_exclude_from_weight_decay_pattern": "weight_decay", "_dropout": "attention"},
    {"_var_key": "plain_decay", "_compile_loss": "priors", "_compile_config": "copy"},
    {"current_call_ctx": "recipe", "_backend_update_step": "proximal"},
    {"symbolic_call": "recipe", "_remat_mode": "dropconnect", "_get_variable_index": "proximal"},
    {"_keras_history": "recipe"},
    {"_seed_generators": "recipe"},
    {"train_function": "recipe", "_loss_ids": "copy"},
]


def run_without(names, features, folder, edit=lambda text: text):
    """The features' results, on a Keras that is the same but for what it calls these names."""
    package = shutil.copytree(pathlib.Path(keras.__file__).parent, folder / "keras")
    # Not TensorFlow's own modules of the same names.
    pattern = re.compile(rf"(?<!__internal__\.)\b({'|'.join(names)})\b")
    for path in package.rglob("*.py"):
        text = path.read_text()
        changed = edit(pattern.sub(r"\1_renamed", text))
        if changed != text:
            path.write_text(changed)
        if path.stem in names:
            path.rename(path.with_stem(f"{path.stem}_renamed"))
    search = os.pathsep.join(map(str, (folder, ROOT, ROOT / "tests")))
    output = python(ROOT / "tests/core/changed_keras.py", *features, PYTHONPATH=search)
    return json.loads(output.splitlines()[-1])


def test_saved_models_open_and_the_callback_runs_without_any_private_name(tmp_path):
    names = [*MODULES, "_user_loss_weights", "_learning_rate", "_exclude_from_weight_decay"]
    names += ["_auto_config", "_jax_state_synced", "_inbound_nodes"]
    results = run_without(
        [*names, *(name for row in ROWS for name in row)], ["saved_models", "callback"], tmp_path
    )
    np.testing.assert_allclose(results["saved_models"], 0, atol=1e-5)
    np.testing.assert_allclose(results["callback"], [0, True], atol=1e-4)


def test_the_callback_says_what_it_gave_up(tmp_path):
    results = run_without(["_user_loss_weights"], ["callback"], tmp_path)
    np.testing.assert_allclose(results["callback"], [0, True], atol=1e-4)


@pytest.mark.skipif(BACKEND != "tensorflow", reason="these names are the same on every backend")
@pytest.mark.parametrize("row", ROWS, ids=" ".join)
def test_a_feature_that_needs_a_lost_name_says_so(row, tmp_path):
    results = run_without(row, row.values(), tmp_path)
    for name, feature in row.items():
        assert f"`{name}` here, which is gone in Keras {keras.__version__}" in results[feature]


def test_priors_keep_their_scale_when_compute_loss_has_another_name(tmp_path):
    def rename(text):
        text = text.replace("    def compute_loss(", "    def compute_loss_renamed(")
        alias = "    compute_loss = compute_loss_renamed\n\n"
        return text.replace("    def _compute_loss(", f"{alias}    def _compute_loss(")

    results = run_without(["nothing_else"], ["priors"], tmp_path, rename)
    assert results["priors"] == pytest.approx(result_of("priors"), rel=1e-5)
