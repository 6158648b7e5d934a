"""Files for microcontrollers, run in TFLite Micro and compiled by Vela."""

import json
import re

import keras
import numpy as np
import pytest
from keras import layers as L
from tflite_micro import runtime

import tfquant
from tests.flatbuffer import File, grid_of, type_of
from tests.layer_cases import CASES, sweep
from tests.models import as_if_trained, normal, small_cnn, sqnr
from tfquant import Recipe, Rule, TfquantError
from tfquant.cli import main
from tfquant.runtimes.micro.interpreter import Interpreter
from tfquant.targets.micro import writer

IMAGES = normal(16, 8, 8, 1)
INTEGERS = {"input_type": "int8", "output_type": "int8"}


def run_micro(path, x, arena_size=2**22):
    """The first output in real numbers, one sample at a time."""
    file = File(path.read_bytes())
    interpreter, results = runtime.Interpreter.from_bytes(file.content, arena_size=arena_size), []
    (source,), result = file.inputs, file.outputs[0]
    if source.quantization:
        (scale, zero_point), limits = grid_of(source), np.iinfo(type_of(source))
        x = np.clip(np.rint(x / scale) + zero_point, limits.min, limits.max).astype(type_of(source))
    for sample in x:
        interpreter.set_input(sample[None], 0)
        interpreter.invoke()
        results.append(interpreter.get_output(0))
    scale, zero_point = grid_of(result) if result.quantization else (1, 0)
    return (np.concatenate(results).astype(float) - zero_point) * scale


def functional(shape, body, dtype="float32"):
    x = keras.Input(shape, dtype=dtype, name="x")
    return as_if_trained(keras.Model(x, body(x)))


def unet(x):
    skip = L.Conv2D(4, 3, padding="same", activation="relu")(x)
    y = L.UpSampling2D()(L.Conv2D(4, 3, padding="same", activation="relu")(L.MaxPooling2D()(skip)))
    return L.Conv2D(2, 1)(L.Concatenate()([y, skip]))


def detector(x):
    return L.Conv2D(2, 1, activation="sigmoid")(x) * 16 + 16 * np.float32(np.mgrid[:8, :8].T)


def causal_stack(x):
    for rate in (1, 2, 4):
        x = L.Add()([x, L.Conv1D(4, 2, padding="causal", dilation_rate=rate, activation="relu")(x)])
    return L.Conv1D(2, 1)(x)


def dense_stack(x):
    return L.Dense(3)(L.Dense(8, activation="relu")(L.Dense(8, activation="relu")(x)))


def uneven_upsampling(x):
    return L.Conv2D(2, 1)(L.UpSampling2D((3, 12))(x))


@pytest.mark.parametrize(
    ("shape", "body", "recipe"),
    [
        ((8, 8, 3), unet, "ethos-u"),
        ((8, 8, 3), detector, "ethos-u"),
        ((16, 4), causal_stack, "ethos-u"),
        ((2, 2, 3), uneven_upsampling, "int8"),
        ((8, 8, 3), unet, "w4a8"),
    ],
)
def test_a_model_runs_wholly_on_the_npu(tmp_path, shape, body, recipe):
    quantized = tfquant.quantize(functional(shape, body), x := normal(16, *shape), recipe)
    report = tfquant.export(quantized, tmp_path / "m.tflite", x, target="ethos-u", allow_float=False, **INTEGERS)
    assert sqnr(quantized(x), run_micro(report.path, x)) > 35
    assert report.runtime == "TFLite Micro" and "On the CPU: nothing" in str(report)
    vela = json.loads(json.dumps(report.to_dict()))["findings"]["vela"]
    assert (vela["accelerator"], vela["cpu_ops"]) == ("ethos-u55-128", [])
    assert vela["cycles"] > 0 and vela["memory"]["SRAM"] >= np.prod(shape)


@pytest.mark.parametrize(("recipe", "dtype", "kernel"), [("w4a8", "int8", "int4"), ("w8a16", "int16", "int8")])
def test_dense_layers_keep_their_channel_scales_as_convolutions(tmp_path, recipe, dtype, kernel):
    quantized = tfquant.quantize(functional((3, 5), dense_stack), x := normal(16, 3, 5), recipe)
    report = tfquant.export(quantized, tmp_path / "m.tflite", target="tflite-micro", input_type=dtype)
    file = File(report.path.read_bytes())
    assert kernel in {type_of(x) for x in file.graph.tensors if x.name.endswith(b"kernel") and len(x.shape) == 4}
    assert sqnr(quantized(x), run_micro(report.path, x)) > 35


def test_the_reported_arena_is_what_the_file_needs(tmp_path):
    report = tfquant.export(tfquant.quantize(small_cnn(), IMAGES, "tflite-micro"), tmp_path / "m.tflite", **INTEGERS)
    file, size = File(report.path.read_bytes()), report.findings.arenas["host"]
    assert report.findings.operators == sorted(file.kinds) and f"host {size:,}" in str(report)
    assert all(x.shapeSignature is None for x in file.graph.tensors) and file.inputs[0].shape[0] == 1
    run_micro(report.path, IMAGES, size)
    with pytest.raises(RuntimeError):
        run_micro(report.path, IMAGES, size - 256)


def test_operators_on_the_cpu_are_named_by_layer(tmp_path, capsys):
    model = functional((8, 8, 1), lambda x: L.DepthwiseConv2D(2, 4, name="wide")(L.Conv2D(4, 1)(x)))
    tfquant.quantize(model, IMAGES).save(saved := tmp_path / "model.keras")
    flags = ["--target", "ethos-u", "--accelerator", "ethos-u65-256", "--output-type", "int8"]
    assert not main(["export", str(saved), "-o", str(tmp_path / "m.tflite"), *flags])
    printed = capsys.readouterr().out
    assert "for ethos-u65-256" in printed and re.search(r"x \(QUANTIZE\): .*input_type", printed)
    assert "wide (DEPTHWISE_CONV_2D): Unsupported kernel stride" in printed


def test_token_ids_and_open_sizes(tmp_path):
    model = functional((None,), lambda x: L.Conv1D(2, 2)(L.Embedding(9, 4)(x)), "int32")
    quantized = tfquant.quantize(model, x := np.random.default_rng(0).integers(0, 9, (8, 6), "int32"), "tflite-micro")
    with pytest.raises(TfquantError, match=r"'x' has an open size.*Pass data"):
        tfquant.export(quantized, tmp_path / "m.tflite")
    assert sqnr(quantized(x), run_micro(tfquant.export(quantized, tmp_path / "m.tflite", x).path, x)) > 35


@pytest.mark.parametrize(
    ("shape", "layer", "message"),
    [
        ((4,), L.Activation("gelu", name="odd"), "odd uses GELU, which TFLite Micro does not have. Use relu"),
        ((4, 4, 4, 2), L.Cropping3D(1, name="odd"), "odd uses STRIDED_SLICE in a way.*not exceed 4"),
    ],
)
def test_what_the_runtime_lacks_is_refused_by_layer(tmp_path, shape, layer, message):
    model = functional(shape, lambda x: L.Dense(2)(layer(L.Dense(2)(x))))
    with pytest.raises(TfquantError, match=message):
        tfquant.export(tfquant.quantize(model, normal(4, *shape), "tflite-micro"), tmp_path / "m.tflite")
    assert not list(tmp_path.iterdir())


def test_without_the_tools_the_report_says_what_was_not_checked(tmp_path, monkeypatch):
    monkeypatch.setattr(writer, "find_spec", lambda name: None)
    quantized = tfquant.quantize(small_cnn(), IMAGES, "ethos-u")
    report = tfquant.export(quantized, tmp_path / "m.tflite")
    assert report.runtime.startswith("LiteRT") and report.findings.vela is None
    assert len(re.findall(r"Not checked: .*(TFLite Micro|Vela).*tfquant\[micro\]", str(report))) == 2
    with pytest.raises(TfquantError, match=r"as Vela compiles it.*tfquant\[micro\]"):
        tfquant.export(quantized, tmp_path / "m.h")
    header = tfquant.export(quantized, tmp_path / "m.h", target="tflite-micro").path.read_text()
    assert "ARENA_SIZE_CORTEX_M4" in header and "ARENA_SIZE_HOST" not in header
    with pytest.raises(TfquantError, match="Unknown accelerator 'ethos-u55-127'"):
        tfquant.export(quantized, tmp_path / "m.tflite", accelerator="ethos-u55-127")


REFUSED = "3D|ConvLSTM|MultiHeadAttention-image|Masking|gelu"
"""The cases that may be refused."""


@pytest.mark.parametrize("target", ["tflite-micro", pytest.param("ethos-u", marks=pytest.mark.slow)])
@pytest.mark.filterwarnings("ignore:(?s).*since it is no SimpleRNN, LSTM or GRU")
@pytest.mark.parametrize("name", sweep(CASES, ["UpSampling1D", "Activation-exponential", "PReLU"]))
def test_each_layer_is_right_or_refused_by_name(tmp_path, name, target):
    model, x = CASES[name].build()
    quantized = tfquant.quantize(as_if_trained(model), x, target)
    try:
        report = tfquant.export(quantized, tmp_path / "m.tflite", x)
    except TfquantError as error:
        assert re.search(REFUSED, name), error
        assert any(layer.name in str(error) for layer in model.layers[2:-1]), error
    else:
        assert sqnr(quantized(x, training=False), run_micro(report.path, x)) > 30


@pytest.mark.parametrize("weights_only", [False, True])
@pytest.mark.parametrize("name", sweep(CASES, ["GRU", "TimeDistributed"]))
def test_a_default_file_is_right_or_fails_loudly(tmp_path, name, weights_only):
    model, x = CASES[name].build()
    quantized = tfquant.quantize(
        as_if_trained(model), x, Recipe([Rule(weight="int8_narrow")]) if weights_only else "int8"
    )
    try:
        content = tfquant.export(quantized, tmp_path / "m.tflite").path.read_bytes()
        interpreter = Interpreter(content, 1)
        actual = np.concatenate([interpreter([sample[None]])[0] for sample in x])
    except (TfquantError, RuntimeError):
        assert name not in ("GRU", "Dense", "Conv2D")
    else:
        assert sqnr(quantized(x, training=False), actual) > 30
