"""Files for TensorRT and MIGraphX, against what their parsers take, and run by ONNX's own rules."""

import keras
import numpy as np
import onnx
import onnxruntime
import pytest
from keras import layers

import tfquant
from tests.models import as_if_trained, normal, small_cnn, sqnr
from tfquant import Recipe, Rule, TfquantError

Q, DQ = "QuantizeLinear", "DequantizeLinear"
INPUTS = {"image": normal(32, 8, 8, 2), "ids": np.random.default_rng(0).integers(0, 9, (32, 4), "int32")}


def images_and_tokens():
    image, ids = keras.Input((8, 8, 2), name="image"), keras.Input((4,), dtype="int32", name="ids")
    x = layers.MaxPooling2D()(layers.Conv2D(4, 3, padding="same", activation="relu")(image))
    x = layers.Dense(4)(layers.Permute((2, 1))(layers.Reshape((16, 4))(layers.DepthwiseConv2D(1)(x))))
    x = layers.Flatten()(layers.Add(name="sum")([x, layers.Embedding(9, 4)(ids)]))
    return as_if_trained(keras.Model({"image": image, "ids": ids}, layers.Dense(5)(x)))


def read(path):
    """The nodes, the constants, and the types of all tensors."""
    graph = onnx.shape_inference.infer_shapes(onnx.load(path), strict_mode=True).graph
    constants = {tensor.name: onnx.numpy_helper.to_array(tensor) for tensor in graph.initializer}
    types = {x.name: onnx.helper.tensor_dtype_to_np_dtype(x.type.tensor_type.elem_type) for x in graph.value_info}
    return graph.node, constants, types | {name: value.dtype for name, value in constants.items()}


def run_unfused(path, feed):
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    return onnxruntime.InferenceSession(path, options).run(None, feed)[0]


@pytest.mark.parametrize("activation", ["int8", "int6"])
def test_tensorrt_gets_symmetric_pairs_with_nothing_between(tmp_path, activation):
    recipe = Recipe.preset("tensorrt").with_rules(Rule(activation=activation))
    quantized = tfquant.quantize(images_and_tokens(), INPUTS, recipe)
    report = tfquant.export(quantized, tmp_path / "model.onnx", INPUTS)

    nodes, constants, types = read(report.path)
    assert {node.op_type for node in nodes if np.dtype("int8") in map(types.get, node.input)} == {Q, DQ}
    assert {str(types[node.input[0]]) for node in nodes if node.op_type == DQ} == {"int8"}
    assert not any(constants[name].any() for node in nodes if node.op_type in (Q, DQ) for name in node.input[2:])
    assert sqnr(quantized(INPUTS), run_unfused(report.path, INPUTS)) > 45
    assert report.float_ops == []


@pytest.mark.parametrize(("preset", "reason"), [("int8", "zero point"), ("w8a16", "16 bits")])
def test_tensorrt_refuses_grids_that_it_lacks(tmp_path, preset, reason):
    quantized = tfquant.quantize(small_cnn(), normal(16, 8, 8, 1), preset)
    with pytest.raises(TfquantError, match=f"activation of image.*{reason}.*preset 'tensorrt'"):
        tfquant.export(quantized, tmp_path / "model.onnx", target="tensorrt")


@pytest.mark.parametrize("preset", ["migraphx", "int8"])
def test_migraphx_gets_signed_operands_whatever_was_trained(tmp_path, preset):
    quantized = tfquant.quantize(images_and_tokens(), INPUTS, preset)
    report = tfquant.export(quantized, tmp_path / "model.onnx", INPUTS, target="migraphx")

    nodes, _, types = read(report.path)
    assert {str(types[node.input[0]]) for node in nodes if node.op_type == DQ} == {"int8", "int32"}
    assert sqnr(quantized(INPUTS), run_unfused(report.path, INPUTS)) > 45
    assert report.float_ops == [("sum", "Add")]


def test_tensorrt_gets_float8_pairs_next_to_its_products(tmp_path):
    x = normal(16, 8, 8, 1)
    report = tfquant.export(tfquant.quantize(small_cnn(), x, "fp8"), tmp_path / "model.onnx", x, target="tensorrt")
    nodes, _, types = read(report.path)
    assert {types[node.input[0]].name for node in nodes if node.op_type == DQ} == {"float8_e4m3fn"}
    makers = {node.output[0]: node.op_type for node in nodes}
    assert {makers[node.input[0]] for node in nodes if node.op_type == "Gemm"} == {DQ}


@pytest.mark.parametrize("side", ["input_type", "output_type"])
def test_tensorrt_refuses_an_unsigned_grid_and_takes_raw_bytes(tmp_path, side):
    x = abs(normal(16, 8, 8, 1)) * 50
    model = keras.Sequential([keras.Input((8, 8, 1), name="image"), layers.Conv2D(2, 3)])
    quantized = tfquant.quantize(model, x, "tensorrt")
    with pytest.raises(TfquantError, match=r"zero point of 0.*input_range"):
        tfquant.export(quantized, tmp_path / "model.onnx", **{side: "uint8"})
    nodes, _, _ = read(tfquant.export(quantized, tmp_path / "model.onnx", x, input_range=(0, 255)).path)
    assert [node.op_type for node in nodes if "image" in node.input] == ["Cast"]


def test_an_operator_that_tensorrt_lacks_is_refused_by_layer(tmp_path):
    model = keras.Sequential([keras.Input((512,)), layers.MelSpectrogram(128, 64, num_mel_bins=16, name="mel")])
    with pytest.raises(TfquantError, match="mel uses DFT, which TensorRT's parser does not have"):
        tfquant.export(model, tmp_path / "model.onnx", target="tensorrt")
