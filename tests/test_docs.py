import re
import runpy

import keras
import pytest
from support import BACKEND, ROOT, in_two_processes

import kerasreg

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def snippets(page):
    return re.findall(r"```python\n(.*?)```", page.read_text(), flags=re.DOTALL)


@pytest.mark.parametrize(
    "page",
    [
        pytest.param(page, id=page.stem, marks=[] if page.stem == "README" else pytest.mark.slow)
        for page in PAGES
        if snippets(page)
    ],
)
def test_snippets_run(page, tmp_path, monkeypatch, request):
    monkeypatch.chdir(tmp_path)
    tune = kerasreg.tune
    monkeypatch.setattr(kerasreg, "tune", lambda *a, **k: tune(*a, **{**k, "trials": 2}))
    monkeypatch.setattr("kerasreg.sparse.path._GROWTH", 4.0)
    monkeypatch.setattr("kerasreg.sparse.path._MOST_ROUNDS", 1)
    keras.config.set_max_epochs(2)
    request.addfinalizer(lambda: keras.config.set_max_epochs(None))
    if page.stem == "production" and BACKEND == "torch":
        pytest.skip("Keras exports no SavedModel from PyTorch without further packages")
    namespace = {}
    for code in [snippets(ROOT / "docs/guide.md")[0], *snippets(page)]:
        if not code.startswith("# train.py"):
            exec(code, namespace)
        if page.stem == "api":
            # Each docstring's example stands alone.
            namespace["model"] = namespace["build_model"]()
    assert namespace["model"].predict(namespace["x_val"], verbose=0).shape[1] == 10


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
