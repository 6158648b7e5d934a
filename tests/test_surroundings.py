"""tfquant in the surroundings that users have: home folders, Windows encodings, threads and other backends."""

import io
import os
import subprocess
import sys

import keras
import numpy as np
import pytest

import tfquant
from tests.models import normal
from tfquant.cli import main


def tiny(name="dense"):
    return keras.Sequential([keras.Input((4,)), keras.layers.Dense(3, name=name)])


def run_python(script, folder, **variables):
    done = subprocess.run(
        [sys.executable, "-c", script], cwd=folder, env=os.environ | variables, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr[-3000:]
    return done.stdout


def test_a_tilde_is_the_home_folder_in_every_path(tmp_path, monkeypatch):
    (home := tmp_path / "home").mkdir()
    monkeypatch.setenv("HOME", str(home))
    monkeypatch.chdir(tmp_path)
    tiny().save(home / "float.keras")
    np.savetxt(home / "x.tsv", normal(32, 4), delimiter="\t")
    (home / "code.py").write_text("")
    tfquant.Recipe.preset("int8").save("~/recipe.json")
    for line in (
        "quantize ~/float.keras --data ~/x.tsv --recipe ~/recipe.json --code ~/code.py -o ~/q.h5",
        "export ~/q.h5 -o ~/q.onnx",
        "run ~/q.onnx --data ~/x.tsv -o ~/y.npy",
        "dump ~/q.h5 -o ~/dump",
        "compare ~/float.keras ~/q.h5 --data ~/x.tsv -o ~/report.html",
    ):
        assert main(line.split()) == 0, line
        assert (home / line.split("~/")[-1]).exists()
    assert main(["quantize", "~/float.keras", "-o", str(home / "float.keras")]) == 1
    assert list(tmp_path.iterdir()) == [home]
    assert tfquant.export("~/q.h5", "~draft.onnx").path.is_file()


def test_output_survives_cp1252(tmp_path, monkeypatch):
    x = normal(32, 4)
    quantized = tfquant.quantize(model := tiny(), x)
    for result in tfquant.inspect(model), tfquant.compare(model, quantized, x):
        assert "dense" in str(result).encode("cp1252").decode("cp1252")

    tiny("слой").save(tmp_path / "float.keras")
    monkeypatch.setattr(sys, "stdout", io.TextIOWrapper(written := io.BytesIO(), "cp1252", write_through=True))
    assert main(["inspect", str(tmp_path / "float.keras")]) == 0
    assert "слой".encode("cp1252", "backslashreplace") in written.getvalue()


def test_two_threads_can_export_at_once(tmp_path):
    script = """
import os, keras, numpy as np, tensorflow as tf, tfquant
from concurrent.futures import ThreadPoolExecutor
x = np.random.default_rng(0).normal(size=(16, 4))
models = [tfquant.quantize(keras.Sequential([keras.Input((4,)), keras.layers.Dense(n)]), x) for n in range(2, 8)]
with ThreadPoolExecutor(2) as pool:
    paths = [f"{n}.{suffix}" for n, suffix in enumerate(["tflite"] * 2 + ["onnx"] * 4)]
    reports = list(pool.map(tfquant.export, models, paths))
assert not tf.config.functions_run_eagerly()
print([tfquant.run(report.path, x).shape[1] for report in reports], flush=True)
os.write(1, b"native")
"""
    assert run_python(script, tmp_path) == "[2, 3, 4, 5, 6, 7]\nnative"


def test_another_backend_gets_one_clear_message(monkeypatch):
    model = tiny()
    monkeypatch.setattr(keras.config, "backend", lambda: "jax")
    for call in tfquant.quantize, tfquant.inspect, tfquant.QuantizeWrapper, lambda m: tfquant.export(m, "model.onnx"):
        with pytest.raises(tfquant.TfquantError, match=r"runs on jax.*KERAS_BACKEND=tensorflow"):
            call(model)


def test_names_with_spaces_and_accents(tmp_path):
    x, data = keras.Input((4,), name="entrée 1"), normal(32, 4)
    quantized = tfquant.quantize(keras.Model(x, keras.layers.Dense(2)(x)), data)
    quantized.compile("adam", "mse")
    quantized.fit(data, data[:, :2], verbose=0)
    named = tfquant.quantize(tiny("größe x"), data)
    for suffix in ("onnx", "tflite"):
        assert tfquant.export(quantized, tmp_path / f"é m.{suffix}").inputs == ["entrée 1"]
        assert tfquant.export(named, tmp_path / f"é m.{suffix}").outputs == ["größe x"]
