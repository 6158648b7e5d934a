"""Every example in the README and the docs runs, and their links and tables are current."""

import re
import shlex
from contextlib import nullcontext
from pathlib import Path

import keras
import numpy as np
import pytest

import tfquant
from tests.layer_table import table
from tests.models import normal, small_cnn
from tfquant.cli import main
from tfquant.graph.target import TARGETS
from tfquant.recipe.presets import PRESETS
from tfquant.registry.config import REGISTRY

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
BLOCK = re.compile(r"^```(\w+)\n(.*?)^```", re.MULTILINE | re.DOTALL)
WARNINGS = {"architecture": "the DSP has no tanh", "debugging": "features: repaired: its channels are rescaled"}


def examples(page):
    """Shell lines that start other programs are left to the tests of the tutorials and of Docker."""
    for language, code in BLOCK.findall(page.read_text(encoding="utf-8")):
        if language == "sh":
            yield from ((language, line) for line in code.splitlines() if line.startswith("tfquant "))
        elif language in ("python", "json"):
            yield language, code


def runs_here(page):
    """The tests in tests/hub run the pages that download a model."""
    return any(examples(page)) and "import keras_hub" not in page.read_text(encoding="utf-8")


@pytest.fixture
def restored_registries():
    registries = [
        (registry, dict(registry)) for registry in (REGISTRY, PRESETS, TARGETS, keras.saving.get_custom_objects())
    ]
    yield
    for registry, before in registries:
        registry.clear()
        registry.update(before)


def run_examples(page):
    model, images = small_cnn(), normal(64, 8, 8, 1)
    model.save("float.h5")
    np.save("calibration.npy", images)
    names = {"keras": keras, "np": np, "tfquant": tfquant, "model": model, "images": images}
    names |= {"labels": np.arange(64) % 10, "__name__": "__main__"}
    for language, code in examples(page):
        if language == "python":
            exec(compile(code, str(page), "exec"), names)
        elif language == "json":
            tfquant.inspect(model, tfquant.Recipe.from_json(code))
        else:
            assert main(shlex.split(code)[1:]) == 0, code


@pytest.mark.parametrize("page", list(filter(runs_here, PAGES)), ids=lambda page: page.stem)
def test_examples_run(page, tmp_path, monkeypatch, restored_registries):
    monkeypatch.chdir(tmp_path)
    with pytest.warns(tfquant.TfquantWarning, match=WARNINGS[page.stem]) if page.stem in WARNINGS else nullcontext():
        run_examples(page)


def anchors(page):
    headings = re.findall(r"^#+ (.*)", BLOCK.sub("", page.read_text(encoding="utf-8")), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_links_lead_somewhere(page):
    text = BLOCK.sub("", page.read_text(encoding="utf-8"))
    for file, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", text):
        target = page.parent / file if file else page
        assert target.exists(), file
        assert not anchor or anchor in anchors(target), f"{file}#{anchor}"


def test_the_readme_lists_every_page():
    readme = PAGES[0].read_text(encoding="utf-8")
    assert [page.name for page in PAGES[1:] if f"](docs/{page.name})" not in readme] == []


def test_the_table_of_layers_is_the_registry():
    assert table() in (ROOT / "docs/layers.md").read_text(encoding="utf-8")


def test_every_preset_is_described():
    text = (ROOT / "docs/recipes.md").read_text(encoding="utf-8")
    assert [name for name in PRESETS if not re.search(rf"^\| [^|]*`{name}`", text, re.MULTILINE)] == []
