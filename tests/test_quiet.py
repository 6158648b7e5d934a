"""A call into tfquant prints only its own warnings, and leaves the program's output alone."""

import os
import subprocess
import sys

PROGRAM = """
import logging, os, sys, warnings
import keras, numpy as np, tensorflow as tf
import tfquant

class Unknown(keras.Layer):
    def call(self, x):
        return tf.math.cumsum(x, 1)

model = keras.Sequential([keras.Input((4,)), keras.layers.Dense(4), Unknown(name="unknown")])
logging.basicConfig(format="%(message)s")

def data():
    print("my print")
    logging.warning("my log")
    tf.get_logger().warning("a library's log")
    warnings.warn("a library's warning")
    os.write(2, b"my native log\\n")
    yield np.random.default_rng(0).normal(size=(64, 4))

print("START", file=sys.stderr)
quantized = tfquant.quantize(model, data, "w7a8")
for suffix in ("onnx", "tflite", "pb"):
    tfquant.export(quantized, f"model.{suffix}")
try:
    tfquant.load("missing.h5")
except tfquant.TfquantError:
    os.write(2, b"native output is back\\n")
"""


def test_a_program_sees_its_own_output_and_tfquants_warnings(tmp_path):
    (tmp_path / "program.py").write_text(PROGRAM)
    variables = {name: value for name, value in os.environ.items() if not name.startswith(("TF_CPP", "TFQUANT"))}
    done = subprocess.run([sys.executable, "program.py"], cwd=tmp_path, env=variables, capture_output=True, text=True)
    assert (done.returncode, done.stdout) == (0, "my print\n"), done.stderr[-2000:]

    log, native, heading, note, source, last = done.stderr.partition("START\n")[2].splitlines()
    assert (log, native, last) == ("my log", "my native log", "native output is back")
    assert "program.py" in heading and "TfquantWarning" in heading and "unknown" in note
    assert source.strip().startswith("quantized = tfquant.quantize(")
