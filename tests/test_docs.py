import re
import runpy
import types

import keras
import numpy as np
import pytest
from support import BACKEND, ROOT, in_two_processes, numpy

import kerasreg

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def snippets(page):
    return re.findall(r"```python\n(.*?)```", page.read_text(), flags=re.DOTALL)


def is_noisy(model, x):
    return not np.allclose(numpy(model(x, training=True)), numpy(model(x)))


def claims_of_readme(left):
    loaded = keras.saving.load_model("model.keras")
    np.testing.assert_allclose(numpy(loaded(left.x)), numpy(left.model(left.x)), atol=1e-6)
    assert is_noisy(loaded, left.x) and len(loaded.losses) == 1


def claims_of_guide(left):
    assert kerasreg.predict_mc(left.model, left.x, verbose=0).std.mean() > 0  # It has members.
    assert not is_noisy(left.network, left.photos)  # The recipe left nothing behind.
    loss = left.network.evaluate(left.photos_val, left.y_val, verbose=0)
    assert loss == pytest.approx(left.careful.best, rel=1e-4) and loss <= left.stop.best + 1e-4


def claims_of_early_stopping(left):
    rows = slice(-len(left.x) // 5, None)
    loss = left.model.evaluate(left.x[rows], left.y[rows], verbose=0)[0]
    assert loss == pytest.approx(left.stop.best, rel=1e-4)
    assert keras.saving.load_model("best.keras").count_params() == left.model.count_params()


def claims_of_diagnosis(left):
    assert left.diagnosis.best_epoch == np.argmin(left.history.history["val_loss"])


def claims_of_recipe(left):
    assert is_noisy(left.copy, left.x) and left.copy.losses
    assert not is_noisy(left.model, left.x) and not left.model.losses


def claims_of_uncertainty(left):
    y_new = left.y_val[500:]
    assert 0.86 < np.mean((left.low[:, 0] <= y_new) & (y_new <= left.high[:, 0])) < 0.96
    assert 0.92 < left.is_plausible[np.arange(len(y_new)), y_new].mean() < 0.995


def claims_of_feature_selection(left):
    spoiled = np.where(left.chosen.support, left.x_val, 99.0)
    np.testing.assert_allclose(left.chosen.model.predict(spoiled), left.predictions, atol=1e-5)


def claims_of_tuning(left):
    outputs = [numpy(model(left.x)) for model in left.result.models]
    loaded = keras.saving.load_model("best.keras")
    np.testing.assert_allclose(numpy(loaded(left.x)), np.mean(outputs, axis=0), atol=1e-5)


@pytest.mark.parametrize(
    "page",
    [
        pytest.param(page, id=page.stem, marks=[] if page.stem == "README" else pytest.mark.slow)
        for page in PAGES
        if snippets(page)
    ],
)
def test_snippets_do_what_their_page_says(page, tmp_path, monkeypatch, request):
    """A page's `claims_of_` function gets the variables that its snippets leave."""
    monkeypatch.chdir(tmp_path)
    tune = kerasreg.tune
    monkeypatch.setattr(kerasreg, "tune", lambda *a, **k: tune(*a, **{**k, "trials": 2}))
    monkeypatch.setattr("kerasreg.sparse.path._GROWTH", 4.0)
    monkeypatch.setattr("kerasreg.sparse.path._MOST_ROUNDS", 1)
    keras.config.set_max_epochs(2)
    request.addfinalizer(lambda: keras.config.set_max_epochs(None))
    if page.stem == "production" and BACKEND == "torch":
        pytest.skip("Keras exports no SavedModel from PyTorch without further packages")
    keras.utils.set_random_seed(0)
    namespace = {}
    for code in [snippets(ROOT / "docs/guide.md")[0], *snippets(page)]:
        if not code.startswith("# train.py"):
            exec(code, namespace)
        if page.stem == "api":
            # Each docstring's example stands alone.
            namespace["model"] = namespace["build_model"]()
    probabilities = namespace["model"].predict(namespace["x_val"], verbose=0)
    np.testing.assert_allclose(probabilities.sum(axis=1), 1, atol=1e-4)
    claims = globals().get(f"claims_of_{page.stem.lower().replace('-', '_')}")
    if claims:
        claims(types.SimpleNamespace(**namespace))


@pytest.mark.slow
@pytest.mark.skipif(BACKEND != "jax", reason="keras.distribution runs on JAX")
def test_the_multi_host_recipe():
    script = next(c for c in snippets(ROOT / "docs/production.md") if c.startswith("# train.py"))
    reports = [out[out.index("Diagnosis") :] for out in in_two_processes("-c", script)]
    assert reports[0] == reports[1]
    assert "Restored" in reports[0]


def test_the_api_reference_is_current():
    render = runpy.run_path(str(ROOT / "docs/build_api.py"))["render"]
    assert render() == (ROOT / "docs/api.md").read_text()


def test_every_public_name_has_an_example():
    exports = runpy.run_path(str(ROOT / "docs/build_api.py"))["exports"]
    assert [name for name, item in exports() if "```python" not in item.__doc__] == []


@pytest.mark.parametrize("page", PAGES, ids=lambda p: p.stem)
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!http)([^)#]+)#?([^)]*)\)", page.read_text()):
        target = page.parent / path
        assert target.exists(), path
        if anchor:
            titles = re.findall(r"^#+ (.*)", target.read_text(), flags=re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", t).lower().replace(" ", "-") for t in titles]
