import json
import os
import shlex
import signal
import subprocess
import sys
from pathlib import Path

import keras
import numpy as np
import pytest
from PIL import Image

import tfquant
from tests.models import normal, run_onnx, small_cnn, sqnr
from tfquant.cli import main
from tfquant.graph import read_record

X = normal(64, 8, 8, 1)


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    small_cnn().save("float.h5")
    np.save("x.npy", X)


@pytest.fixture
def command(capsys):
    def run(line, status=0):
        assert main(shlex.split(line)) == status, capsys.readouterr().err
        return capsys.readouterr()[status]

    return run


def test_the_main_job_with_awkward_paths(command):
    Path("float.h5").rename("modèle final.H5")
    np.savez("mes données.npz", x=X[..., 0].astype("float64"))
    Path("mes données.npz").rename("mes données.NPZ")
    command("quantize 'modèle final.H5' --data 'mes données.NPZ' -o 'été 1/q.KERAS'")
    report = json.loads(command("export 'été 1/q.KERAS' --data x.npy --no-float -o 'été 1/m.ONNX' --json"))

    assert (report["float_ops"], report["gaps"]["classifier"]["samples"]) == ([], 64)
    expected = tfquant.quantize("modèle final.H5", X)(X)
    np.testing.assert_array_equal(tfquant.load("été 1/q.KERAS")(X), expected)
    assert sqnr(expected, run_onnx("été 1/m.ONNX", X)[0]) > 45


def test_a_folder_of_images_is_scaled_as_asked(command):
    pixels = np.random.default_rng(0).integers(0, 256, (10, 8, 8), "uint8")
    Path("images").mkdir()
    for index, image in enumerate(pixels):
        Image.fromarray(image).save(f"images/{index}.png")
    command("quantize float.h5 --data images --scale 1/255 --mean 0.5 --std 0.25 -o q.h5")
    inputs = (pixels.astype("float32") * np.float32(1 / 255) - 0.5) / 0.25
    np.testing.assert_array_equal(tfquant.load("q.h5")(X), tfquant.quantize("float.h5", inputs)(X))


def test_inspect_search_and_compare_print_json(command):
    plan = json.loads(command("inspect float.h5 --recipe w4a8 --json"))
    assert {row["name"]: row["weight"] for row in plan["layers"]}["depthwise"] == "int4"

    found = command("search float.h5 --data x.npy --average-bits 5 -o recipe.json --json")
    command("quantize float.h5 --data x.npy --recipe recipe.json -o q.h5")
    assert read_record(tfquant.load("q.h5")).recipe == tfquant.Recipe.from_json(found)

    np.save("y.npy", np.argmax(tfquant.load("float.h5")(X), -1))
    result = json.loads(command("compare float.h5 q.h5 --data x.npy --labels y.npy -o report.html --json"))
    assert result["metric"]["reference"] == 1
    assert result["average_bits"] <= 5
    assert "depthwise" in Path("report.html").read_text(encoding="utf-8")


def test_a_frozen_graph_takes_data_and_float16(command):
    command("export float.h5 -o model.pb --batch-size 1")
    report = json.loads(command("export model.pb --data x.npy --float16 -o half.onnx --json"))
    assert [gap["samples"] for gap in report["gaps"].values()] == [64]
    assert 40 < sqnr(tfquant.load("float.h5")(X[:1]), run_onnx("half.onnx", X[:1])[0]) < 100


def test_dump_and_quantemu_files(command):
    command("quantize float.h5 --data x.npy --recipe ryzen-ai -o q.h5")
    command("dump q.h5 --data x.npy --steps 1 -o results")
    assert any("conv1" in path.name for path in Path("results").rglob("*.bin"))

    Path("half.env").write_bytes(b"export ENABLE_QUANTOP_CONV=1\r\nexport QUANTEMU_FILTER_DATA_TYPE=6\r\n")
    rows = json.loads(command("inspect float.h5 --recipe half.env --json"))["layers"]
    assert {row["name"]: row["weight"] for row in rows}["depthwise"] == "bfloat16"


def test_custom_layers_come_from_code(command):
    source = "import keras\nclass Twice(keras.Layer):\n    def call(self, x):\n        return 2 * x\n"
    Path("my layers.py").write_text(source)
    exec(source, defined := {"__name__": "my_layers"})
    keras.Sequential([keras.Input((8, 8, 1)), small_cnn(), defined["Twice"](name="twice")]).save("custom.keras")

    assert "Twice" in command("inspect custom.keras", 1)
    assert "twice" in command("inspect custom.keras --code 'my layers.py'")


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("quantize missing.h5 -o out.h5", "missing.h5"),
        ("quantize pointer.h5 -o out.h5", "git lfs pull"),
        ("quantize half.h5 -o out.h5", "truncated"),
        ("quantize only.weights.h5 -o out.h5", "only weights"),
        ("quantize x.npy -o out.h5", "NumPy"),
        ("quantize float.h5 -o out.onnx", "Unknown model file type"),
        ("quantize float.h5 --data empty.npy -o out.h5", "empty"),
        ("quantize float.h5 --data nan.npy -o out.h5", "'image' holds NaN"),
        ("quantize float.h5 --data narrow.npy -o out.h5", "takes shape"),
        ("quantize float.h5 --data unnamed.npz -o out.h5", "--key"),
        ("quantize float.h5 --recipe in8 -o out.h5", "Did you mean 'int8'"),
        ("quantize float.h5 --recipe typo.json -o out.h5", "'wieght'. Did you mean 'weight'"),
        ("quantize float.h5 --code missing.py -o out.h5", "missing.py"),
        ("search float.h5 --data x.npy --average-bits 1 -o out.h5", "2"),
    ],
)
def test_bad_input_gets_one_line_and_loses_nothing(command, line, message):
    Path("pointer.h5").write_text("version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 1\n")
    Path("half.h5").write_bytes(Path("float.h5").read_bytes()[:5000])
    small_cnn().save_weights("only.weights.h5")
    for name, array in {"empty": X[:0], "nan": X * np.nan, "narrow": X[:, :3]}.items():
        np.save(name, array)
    np.savez("unnamed", a=X, b=X)
    Path("typo.json").write_text('{"rules": [{"wieght": "int4"}]}')
    Path("out.h5").write_text("earlier")

    (error,) = command(line, 1).splitlines()

    assert error.startswith("tfquant: error: ") and message in error and "TFQUANT_DEBUG" not in error
    assert Path("out.h5").read_text() == "earlier"


@pytest.mark.parametrize(
    "line",
    [
        "quantize float.h5 -o ./float.h5",
        "search float.h5 --data x.npy --average-bits 8 -o float.h5",
        "search float.h5 --data x.npy --average-bits 8 -o x.npy",
        "search float.h5 --data x.npy --average-bits 8 --recipe other -o other",
        "search float.h5 --data x.npy --average-bits 8 --code other -o other",
        "compare float.h5 other --data x.npy -o other",
        "compare float.h5 float.h5 --data x.npy --labels other -o other",
    ],
)
def test_no_command_overwrites_an_input(command, line):
    Path("other").write_text("{}")
    before = {path: path.read_bytes() for path in Path().iterdir()}
    assert "would overwrite the input" in command(line, 1)
    assert {path: path.read_bytes() for path in Path().iterdir()} == before


@pytest.mark.parametrize(("flags", "status"), [("--help", 0), ("export --help", 0), ("quantize --wrong", 2)])
def test_help_and_wrong_flags_load_no_large_library(flags, status):
    line = [sys.executable, "-X", "importtime", Path(sys.executable).with_name("tfquant"), *flags.split()]
    done = subprocess.run(line, capture_output=True, text=True)
    imported = {row.rpartition("|")[2].strip() for row in done.stderr.splitlines()}
    assert done.returncode == status and "usage: tfquant" in done.stdout + done.stderr
    assert "tfquant_command.arguments" in imported and imported.isdisjoint(["keras", "numpy", "tensorflow"])


@pytest.mark.slow
def test_a_real_process_shows_no_other_librarys_logs():
    def run(*line):
        done = subprocess.run(line, capture_output=True, text=True)
        return done.returncode, done.stdout, done.stderr

    script = Path(sys.executable).with_name("tfquant")
    assert run(script, "quantize", "float.h5", "-o", "q.h5")[::2] == (0, "")
    status, output, errors = run(script, "export", "q.h5", "-o", "model.onnx")
    assert (status, output, len(errors.splitlines())) == (1, "", 1)
    assert errors.startswith("tfquant: error: The model is not calibrated")


@pytest.mark.parametrize("moment", ["importing", "working"])
def test_ctrl_c_prints_no_traceback(moment):
    Path("wait.py").write_text("import time\nprint('waiting', flush=True)\ntime.sleep(60)\n")
    line = [sys.executable, "-X", "importtime", Path(sys.executable).with_name("tfquant"), "inspect", "float.h5"]
    environment = {**os.environ, "TFQUANT_DEBUG": "1"}  # Which lets Python say what it is importing.
    options = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True, "env": environment}
    # A shell's background job would hand down that it ignores the signal.
    options["preexec_fn"] = lambda: signal.signal(signal.SIGINT, signal.SIG_DFL)
    with subprocess.Popen([*line, "--code", "wait.py"], **options) as process:
        next(row for row in process.stdout if ("tensorflow" if moment == "importing" else "waiting") in row)
        process.send_signal(signal.SIGINT)
        assert "Traceback" not in process.stdout.read()
    assert process.returncode in (130, -signal.SIGINT)
