"""Each preset's file in the oldest release that its report names."""

import functools
import os
import subprocess
import sys

import keras
import numpy as np
import pytest
from keras import layers as L

import tfquant
from tests.flatbuffer import File
from tests.models import as_if_trained, normal, sqnr

X = normal(32, 6, 6, 16)
_INTERPRETER = "(y,) = Interpreter(path).get_signature_runner()(x=x).values()"
RUN = {
    "onnxruntime": "import onnxruntime; (y,) = onnxruntime.InferenceSession(path).run(None, {'x': x})",
    "tflite-runtime": f"from tflite_runtime.interpreter import Interpreter; {_INTERPRETER}",
    "ai-edge-litert": f"from ai_edge_litert.interpreter import Interpreter; {_INTERPRETER}",
}
BOTH = ("int8", "w8a8", "int8-symmetric", "w7a8", "w8a16", "w4a8", "int8-dynamic", "int4-groups")
FILES = [*((preset, "tflite") for preset in BOTH), *((preset, "onnx") for preset in (*BOTH, "w4a4", "w2a4", "fp8"))]


@functools.cache
def quantized(preset):
    keras.utils.set_random_seed(0)
    x = keras.Input(X.shape[1:], name="x")
    y = L.Conv2D(16, 3, padding="same", activation="relu")(x)
    y = L.Conv2D(16, 3, padding="same")(L.DepthwiseConv2D(3, padding="same", activation="relu")(y)) + y
    y = L.Dense(64, "relu")(L.Dense(64, "relu")(L.Flatten()(L.MaxPooling2D(3)(y))))
    return tfquant.quantize(
        as_if_trained(keras.Model(x, L.Dense(5)(y))), X, tfquant.Recipe.preset(preset).replace(repair=False)
    )


@pytest.fixture(scope="module")
def run_in(tmp_path_factory):
    """Gives the output, or the runtime's words if it refuses the file."""

    @functools.cache
    def installed(requirement):
        folder = tmp_path_factory.mktemp("release")
        line = [sys.executable, "-m", "uv", "pip", "install", "--python", sys.executable, "--no-deps", "--target"]
        subprocess.run([*line, folder, requirement, "numpy==1.26.4"], check=True)
        return {**os.environ, "PYTHONPATH": str(folder)}

    def run(package, version, path):
        np.save(path.with_name("x.npy"), X)
        code = f"import numpy as np; x, path = np.load('x.npy'), {path.name!r}; {RUN[package]}; np.save('y.npy', y)"
        variables = installed(f"{package}=={version}")
        done = subprocess.run([sys.executable, "-c", code], cwd=path.parent, env=variables, capture_output=True)
        return done.stderr.decode() if done.returncode else np.load(path.with_name("y.npy"))

    return run


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:Quantizing:tfquant.TfquantWarning")  # Two bits need training.
@pytest.mark.parametrize(("preset", "suffix"), FILES)
def test_a_file_is_right_in_the_releases_that_it_names(preset, suffix, run_in, tmp_path):
    report = tfquant.export(quantized(preset), tmp_path / f"m.{suffix}", X)
    assert report.needs
    for package, version in report.needs.items():
        y = run_in(package, version, report.path)
        assert not isinstance(y, str), y
        assert sqnr(quantized(preset)(X), y) > 30


@pytest.mark.slow
@pytest.mark.parametrize("version", ["1.2.0", "2.0.3"])
def test_releases_that_would_misread_groups_refuse_them(version, run_in, tmp_path):
    path = tfquant.export(quantized("int4-groups"), tmp_path / "m.tflite", X).path
    assert "'FULLY_CONNECTED' version '14'" in run_in("ai-edge-litert", version, path)


@pytest.mark.parametrize(
    ("preset", "stored", "needs"),
    [
        ("w8a8", b"2.14.0", {"tflite-runtime": "2.14.0", "ai-edge-litert": "1.0.1"}),
        ("int4-groups", b"2.21.0", {"ai-edge-litert": "2.1.0"}),
    ],
)
def test_the_file_and_the_report_name_the_oldest_release(preset, stored, needs, tmp_path):
    report = tfquant.export(quantized(preset), tmp_path / "m.tflite", X)
    model = File(report.path.read_bytes()).model
    (entry,) = (each for each in model.metadata if each.name == b"min_runtime_version")
    assert model.buffers[entry.buffer].data.tobytes() == stored.ljust(16, b"\0")
    assert report.needs == needs and f"ai-edge-litert {needs['ai-edge-litert']}" in str(report)
