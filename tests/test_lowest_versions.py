"""The lower bounds in pyproject.toml are true: the main jobs work with the oldest versions that they allow."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]

# Between them, these use every dependency. The stored files are left out: Keras cannot read those of a later Keras.
TESTS = [
    "tests/test_cli.py",
    "tests/exporting/test_onnx.py",
    "tests/exporting/test_tflite.py",
    "tests/exporting/test_float8.py",
    "tests/loading/test_tfmot.py",
    "tests/training/test_fit.py",
]


@pytest.mark.slow
def test_the_oldest_allowed_versions_work(tmp_path):
    def run(*line):
        variables = {name: value for name, value in os.environ.items() if not name.startswith(("PYTEST", "PYTHON"))}
        done = subprocess.run(line, cwd=ROOT, env=variables, capture_output=True, text=True)
        assert done.returncode == 0, (done.stdout + done.stderr)[-5000:]

    uv, python = [sys.executable, "-m", "uv"], tmp_path / "venv/bin/python"
    run(*uv, "venv", "--python", sys.executable, tmp_path / "venv")
    install = [*uv, "pip", "install", "--python", python, "--only-binary", ":all:", "--no-binary", "tfquant"]
    run(*install, "--resolution", "lowest-direct", ".", "pytest>=8")
    run(python, "-m", "pytest", "-q", "-p", "no:cacheprovider", *TESTS)
