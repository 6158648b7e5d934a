"""Recurrent layers in files: ONNX's own operators, and integer cells on a microcontroller."""

import keras
import numpy as np
import onnx
import pytest
from keras import layers as L

import tfquant
from tests.models import as_if_trained, normal, run_onnx, sqnr
from tfquant import TfquantError

X = normal(16, 4, 3)
slow = pytest.mark.slow
pytestmark = pytest.mark.filterwarnings("ignore:.*was passed an input with a mask")

LOOPS = {
    "lstm": lambda x: L.LSTM(4, return_sequences=True, return_state=True, go_backwards=True)(x),
    "gru": lambda x: L.GRU(4)(x, initial_state=L.Dense(4)(x[:, 0])),
    "gru that resets before": lambda x: L.GRU(4, reset_after=False, use_bias=False, return_sequences=True)(x),
    "simple": lambda x: L.SimpleRNN(4, "relu")(x),
    "bidirectional": lambda x: L.Bidirectional(L.LSTM(2, return_sequences=True), merge_mode="sum")(x),
    "bidirectional, joined": lambda x: L.Bidirectional(L.GRU(2, return_state=True))(x),
    "bidirectional, averaged": lambda x: L.Bidirectional(L.SimpleRNN(2), merge_mode="ave")(x),
    "stacked cells": lambda x: L.RNN([L.GRUCell(4), L.LSTMCell(2)])(x),
    "stacked layers": lambda x: L.GRU(2)(L.LSTM(4, return_sequences=True)(x)),
}


def cases(*fast):
    return [pytest.param(name, marks=() if name in fast else slow) for name in LOOPS]


def model_of(loop, steps=4):
    x = keras.Input((steps, 3))
    return as_if_trained(keras.Model(x, keras.tree.flatten(loop(x))))


def operators(path):
    return [node.op_type for node in onnx.load(path).graph.node]


def assert_same_in_onnx(model, x, path):
    tfquant.export(model, path, x)
    assert {"LSTM", "GRU", "RNN"} & set(operators(path)) and "Loop" not in operators(path)
    for expected, actual in zip(keras.tree.flatten(model(x)), run_onnx(path, x), strict=True):
        np.testing.assert_allclose(actual, expected, atol=1e-5)


@pytest.mark.parametrize("name", cases("lstm", "gru", "gru that resets before", "simple", "stacked cells"))
def test_onnx_operators_compute_what_keras_does(name, tmp_path):
    assert_same_in_onnx(model_of(LOOPS[name], steps=None), X, tmp_path / "model.onnx")


@pytest.mark.parametrize("name", cases("lstm", "bidirectional"))
def test_onnx_operators_skip_masked_steps_anywhere(name, tmp_path):
    x = X.copy()
    x[0, :2] = x[1, 2:] = x[2, 1] = x[3] = 0
    assert_same_in_onnx(model_of(lambda x: LOOPS[name](L.Masking()(x))), x, tmp_path / "model.onnx")


def test_onnx_operators_take_other_activations(tmp_path):
    model = model_of(L.LSTM(4, "linear", "hard_sigmoid"))
    assert_same_in_onnx(model, X, tmp_path / "model.onnx")


def test_an_activation_that_onnx_lacks_keeps_its_loop(tmp_path):
    model = model_of(L.SimpleRNN(4, "silu"))
    tfquant.export(model, tmp_path / "model.onnx", X)
    assert "Loop" in operators(tmp_path / "model.onnx")
    np.testing.assert_allclose(run_onnx(tmp_path / "model.onnx", X)[0], model(X), atol=1e-5)


def test_onnx_operators_read_their_integers_without_reordering(tmp_path):
    quantized = tfquant.quantize(model_of(L.LSTM(4)), X)
    graph = onnx.load(tfquant.export(quantized, tmp_path / "model.onnx", X).path).graph
    producers = {name: node for node in graph.node for name in node.output}
    (lstm,) = (node for node in graph.node if node.op_type == "LSTM")
    stored = {tensor.name: tensor.data_type for tensor in graph.initializer}
    for name in lstm.input[1:3]:
        for step in "Mul", "Cast", "Cast":
            assert producers[name].op_type == step
            name = producers[name].input[0]
        assert stored[name] == onnx.TensorProto.INT8
    assert sqnr(quantized(X), run_onnx(tmp_path / "model.onnx", X)[0]) > 45


@pytest.mark.parametrize("name", cases("gru that resets before"))
def test_an_npu_runs_every_step_on_integers(name, tmp_path):
    pytest.importorskip("tflite_micro"), pytest.importorskip("ethosu.vela")
    model = model_of(LOOPS[name])
    quantized = tfquant.quantize(model, X, "ethos-u")
    report = tfquant.export(quantized, tmp_path / "model.tflite", X, input_type="int8", output_type="int8")
    assert not report.float_ops and not report.findings.vela.cpu_ops and "Micro" in report.runtime
    assert min(gap.sqnr for gap in report.gaps.values()) > 40
    for expected, actual in zip(*map(keras.tree.flatten, (model(X), tfquant.run(report.path, X))), strict=True):
        assert sqnr(expected, actual) > 28


def test_a_cell_in_float_is_refused_for_a_microcontroller(tmp_path):
    quantized = tfquant.quantize(model_of(L.GRU(4, name="memory")), X)
    with pytest.raises(TfquantError, match=r"memory computes its gates and state in float.*recipe 'tflite-micro'"):
        tfquant.export(quantized, tmp_path / "model.tflite", target="tflite-micro")


def test_an_open_length_cannot_be_unrolled(tmp_path):
    quantized = tfquant.quantize(model_of(L.GRU(4, name="memory"), steps=None), X, "tflite-micro")
    with pytest.raises(TfquantError, match=r"memory has to be unrolled.*stateful=True"):
        tfquant.export(quantized, tmp_path / "model.tflite", X)
