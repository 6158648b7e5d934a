"""Files of every format version open, whole, and compute what they did."""

import json
import re
import subprocess
import sys
import zipfile
from pathlib import Path

import keras
import numpy as np
import pytest

import tfquant
from tests.models import run_onnx, sqnr
from tfquant._internals import all_layers
from tfquant.compat.tfmot import QuantizeAnnotate
from tfquant.graph import read_record
from tfquant.layers.base import FORMAT_VERSION

VERSIONS = [Path(__file__).with_name(f"version{number}") for number in range(1, FORMAT_VERSION + 1)]
MODELS = [path for folder in VERSIONS for path in sorted(folder.iterdir()) if path.suffix in (".h5", ".keras")]


def stored(path, kind):
    with np.load(path.with_name("outputs.npz")) as arrays:
        return arrays[f"{path.name} {kind}"]


@pytest.mark.parametrize("path", MODELS, ids=lambda path: f"{path.parent.name}/{path.name}")
def test_models_give_their_outputs(path):
    np.testing.assert_allclose(tfquant.load(path)(stored(path, "inputs")), stored(path, "outputs"), atol=1e-6)


@pytest.mark.parametrize("folder", VERSIONS, ids=lambda folder: folder.name)
def test_recipes_keep_their_meaning_and_models_still_export(folder, tmp_path):
    recipe, model = tfquant.Recipe.load(folder / "recipe.json"), folder / "w4a4.keras"
    assert read_record(tfquant.load(model)).recipe == recipe
    assert recipe.rules[-1] == tfquant.Rule(name="depth*", weight={"format": "uint5", "granularity": "tensor"})
    report = tfquant.export(model, tmp_path / "model.onnx")
    assert sqnr(stored(model, "outputs"), run_onnx(report.path, stored(model, "inputs"))[0]) > 45


@pytest.mark.parametrize("version", range(1, FORMAT_VERSION + 1))
def test_a_recipe_that_names_a_preset_means_what_it_did(version):
    """So a change of a preset needs a new format version, and a line in recipe/migration.py."""
    for name, spelled_out in json.loads((VERSIONS[version - 1] / "presets.json").read_text()).items():
        named = tfquant.Recipe.from_json(json.dumps({"format_version": version, "preset": name}))
        assert named.replace(keep_zeros=spelled_out["keep_zeros"]) == tfquant.Recipe.from_json(json.dumps(spelled_out))


@pytest.mark.parametrize("name", ["version1/int8.h5", "version1/w4a4.keras", "version2/cell.keras", "version2/int8.h5"])
def test_older_models_go_on_training_beyond_their_ranges(name, tmp_path):
    path = Path(__file__).parent / name
    model, x, y = tfquant.load(path), stored(path, "inputs"), stored(path, "outputs")
    y = y + 3 * np.abs(y).max() if "cell" not in name else -y
    before = np.square(model(x) - y).mean()
    model.compile(keras.optimizers.Adam(0.02), "mse")
    model.fit(np.repeat(x, 200, 0), np.repeat(y, 200, 0), batch_size=4, verbose=0)
    assert np.square(model(x) - y).mean() < before / 10
    model.save(tmp_path / "again.keras")
    np.testing.assert_array_equal(tfquant.load(tmp_path / "again.keras")(x), model(x))


@pytest.mark.parametrize("path", sorted(VERSIONS[-1].glob("*.keras")), ids=lambda path: path.name)
def test_new_files_name_no_private_module(path):
    with zipfile.ZipFile(path) as archive:
        assert re.findall(r"keras\.src\S*|ops\.\w+\.\w+", archive.read("config.json").decode()) == []


def test_every_stored_layer_class_is_in_a_fixture():
    objects = keras.saving.get_custom_objects()
    classes = {value for name, value in objects.items() if name.startswith("tfquant>") and isinstance(value, type)}
    classes.discard(QuantizeAnnotate)  # It marks a float model, and holds nothing of tfquant's.
    assert classes - {type(layer) for path in MODELS for layer in all_layers(tfquant.load(path))} == set()


@pytest.mark.slow
def test_a_new_process_needs_only_the_import():
    script = """
import pathlib, sys, keras, numpy as np, tfquant
for path in map(pathlib.Path, sys.argv[1:]):
    arrays = np.load(path.with_name("outputs.npz"))
    outputs = keras.models.load_model(path)(arrays[f"{path.name} inputs"])
    np.testing.assert_allclose(outputs, arrays[f"{path.name} outputs"], atol=1e-6)
"""
    done = subprocess.run([sys.executable, "-c", script, *MODELS], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-3000:]
