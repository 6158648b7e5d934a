"""A default onnxruntime session computes what the model does, on any x86, and the check notices where it does not."""

import platform
import shutil
import subprocess
import sys

import keras
import numpy as np
import onnx
import pytest
from keras import Input, Sequential
from keras import layers as L

import tfquant
from tests.models import as_if_trained, normal, run_onnx, small_cnn, sqnr
from tfquant import Quantizer, Recipe, Rule, TfquantError, TfquantWarning

FULL_WIDTH = Recipe.preset("w8a8")


def saturating():
    """Large weights of one sign meet large inputs, which is the worst case for 16-bit sums."""
    ones = {"kernel_initializer": "ones", "use_bias": False}
    layers = [
        L.Conv2D(8, 2, name="conv", **ones),
        L.DepthwiseConv2D(2, depthwise_initializer="ones", name="depthwise"),
        L.Flatten(),
        L.Dense(4, name="dense", **ones),
    ]
    x = np.linspace(0, 1, 16, dtype="float32").reshape(16, 1, 1, 1) * np.ones((4, 4, 8), "float32")
    return Sequential([Input((4, 4, 8)), *layers]), x


def weight_types(path):
    graph = onnx.load(path).graph
    stored = {tensor.name: onnx.numpy_helper.to_array(tensor).dtype.name for tensor in graph.initializer}
    types = {node.output[0]: stored.get(node.input[0]) for node in graph.node}
    return {node.name.split("/")[0]: types[node.input[1]] for node in graph.node if node.op_type in ("Conv", "Gemm")}


def test_only_the_weights_that_can_saturate_are_stored_unsigned(tmp_path):
    model, x = saturating()
    quantized = tfquant.quantize(model, x, FULL_WIDTH.with_rules(Rule(name="dense", weight="int7_narrow")))
    report = tfquant.export(quantized, tmp_path / "model.onnx", x, allow_float=False)
    assert weight_types(report.path) == {"conv": "uint8", "depthwise": "int8", "dense": "int8"}
    assert "conv: the weights could saturate" in str(report)
    assert sqnr(quantized(x), run_onnx(report.path, x)[0]) > 45

    report = tfquant.export(quantized, tmp_path / "model.onnx", x, vnni=True)
    assert set(weight_types(report.path).values()) == {"int8"}
    assert "saturate" not in str(report)


@pytest.mark.parametrize("preset", ["int8", "int8-symmetric", "w4a8", "w8a16", "ryzen-ai"])
def test_no_preset_saturates(preset, tmp_path):
    model, x = saturating()
    quantized = tfquant.quantize(model, x, preset)
    path = tfquant.export(quantized, tmp_path / "model.onnx", x, batch_size=len(x)).path
    assert sqnr(quantized(x), run_onnx(path, x)[0]) > 40


RUN = """
import sys, numpy, onnxruntime
for path in sys.argv[2:]:
    session = onnxruntime.InferenceSession(path)
    numpy.save(path + ".npy", session.run(None, {session.get_inputs()[0].name: numpy.load(sys.argv[1])})[0])
"""


@pytest.mark.slow
def test_files_are_right_on_an_emulated_cpu_without_vnni(tmp_path):
    if platform.machine() != "x86_64" or not shutil.which("qemu-x86_64"):
        pytest.skip("needs x86-64 Linux and qemu-x86_64: apt-get install qemu-user")
    model, x = saturating()
    np.save(tmp_path / "x.npy", x)
    cases = {"int8": ("int8", False), "w4a8": ("w4a8", False), "full": (FULL_WIDTH, False), "vnni": (FULL_WIDTH, True)}
    expected = {}
    for name, (recipe, vnni) in cases.items():
        quantized = tfquant.quantize(model, x, recipe)
        expected[name] = quantized(x)
        tfquant.export(quantized, tmp_path / f"{name}.onnx", x, vnni=vnni)
    command = [
        "qemu-x86_64",
        "-cpu",
        "Haswell",
        sys.executable,
        "-c",
        RUN,
        "x.npy",
        *(f"{name}.onnx" for name in cases),
    ]
    subprocess.run(command, cwd=tmp_path, check=True, capture_output=True, timeout=300)
    gaps = {name: sqnr(expected[name], np.load(tmp_path / f"{name}.onnx.npy")) for name in cases}
    assert gaps.pop("vnni") < 20  # So the emulated CPU does saturate.
    assert min(gaps.values()) > 45


@pytest.mark.parametrize(
    ("layer", "shape"),
    [(L.Dense, (16,)), (L.Dense, (3, 16)), (lambda n, **options: L.Conv1D(n, 2, **options), (6, 16))],
)
def test_a_skipped_layer_keeps_its_float_weights(layer, shape, tmp_path):
    model, x = Sequential([Input(shape), layer(16), layer(16, name="kept"), layer(4)]), normal(64, *shape)
    quantized = tfquant.quantize(
        as_if_trained(model), x, Recipe.preset("w7a8").with_rules(Rule(name="kept", skip=True))
    )
    report = tfquant.export(quantized, tmp_path / "model.onnx", x)
    assert {op.layer for op in report.float_ops} == {"kept"}
    assert sqnr(quantized(x), run_onnx(report.path, x)[0]) > 50


@pytest.mark.parametrize("between", [[], [L.Permute((2, 1)), L.Permute((2, 1))]])
def test_two_grids_in_a_row_stay_two(between, tmp_path):
    second = Quantizer({"format": "uint8", "calibration": "percentile", "percentile": 90})
    model, x = Sequential([Input((4, 4)), Quantizer("uint8"), *between, second]), normal(64, 4, 4)
    tfquant.calibrate(model, x)
    assert sqnr(model(x), run_onnx(tfquant.export(model, tmp_path / "model.onnx", x).path, x)[0]) > 60


class TwoFaced(keras.Layer):
    def call(self, x):
        return x if hasattr(x, "numpy") else -x


def test_a_file_far_from_its_model_is_written_only_on_request(tmp_path):
    model = Sequential([Input((4,)), Quantizer("uint8"), TwoFaced(name="out")])
    tfquant.calibrate(model, normal(8, 4))
    with pytest.raises(TfquantError, match=r"out: onnxruntime .* does not compute what .*allow_mismatch=True"):
        tfquant.export(model, tmp_path / "model.onnx")
    assert not list(tmp_path.iterdir())
    with pytest.warns(TfquantWarning, match="does not compute what the model does"):
        assert tfquant.export(model, tmp_path / "model.onnx", allow_mismatch=True).path.exists()


def test_a_gap_that_ties_explain_is_only_a_warning(tmp_path):
    model = Sequential([Input((4,)), Quantizer({"format": "int2", "scale": "power_of_two", "rounding": "half_up"})])
    tfquant.calibrate(model, np.ones((4, 4)))
    with pytest.warns(TfquantWarning, match="near a tie"):
        report = tfquant.export(model, tmp_path / "model.onnx", np.tile([0.5, 1], (4, 2)))
    assert next(iter(report.gaps.values())).sqnr < 20


@pytest.mark.parametrize("suffix", [".onnx", ".tflite"])
@pytest.mark.parametrize("value", [np.nan, np.inf])
def test_a_diverged_model_is_refused(value, suffix, tmp_path):
    quantized = tfquant.quantize(small_cnn(), normal(8, 8, 8, 1))
    kernel = quantized.get_layer("conv1").layer.kernel
    kernel.assign(np.full(kernel.shape, value))
    with pytest.raises(TfquantError, match="conv1/kernel holds NaN or infinity"):
        tfquant.export(quantized, tmp_path / f"model{suffix}")


def test_outputs_that_are_not_numbers_are_refused(tmp_path):
    x = Input((4,))
    with pytest.raises(TfquantError, match="NaN"):
        tfquant.export(keras.Model(x, keras.ops.sqrt(x)), tmp_path / "model.onnx", normal(8, 4))


@pytest.mark.parametrize("use_bias", [False, True])
@pytest.mark.parametrize(("preset", "shape"), [("w4a8", (24,)), ("w4a8", (5, 24)), ("int4-groups", (5, 24))])
def test_narrow_dense_layers_with_four_bits_have_integer_kernels(preset, shape, use_bias, tmp_path):
    model = keras.Sequential([keras.Input(shape), *(L.Dense(24, use_bias=use_bias) for _ in range(4))])
    x = normal(64, *shape)
    quantized = tfquant.quantize(as_if_trained(model), x, preset)
    report = tfquant.export(quantized, tmp_path / "model.onnx")
    assert [op for op in report.float_ops if op.op != "Add"] == []
    assert sqnr(quantized(x), run_onnx(report.path, x)[0]) > 35
