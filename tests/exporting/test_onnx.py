import keras
import numpy as np
import onnx
import pytest
from keras import layers as L
from onnx import numpy_helper

import tfquant
from tests.layer_cases import CASES, sweep
from tests.models import as_if_trained, normal, run_onnx, small_cnn, sqnr
from tests.structure_cases import custom_layer, dicts, lists
from tfquant import Recipe, Rule, TfquantError
from tfquant.layers import Grid

X = normal(64, 8, 8, 1)


@pytest.fixture(scope="module")
def quantized():
    keras.utils.set_random_seed(0)
    return tfquant.quantize(small_cnn(), X)


def operands(path, layer):
    """For each input of a layer's product, the constants of the DequantizeLinear that makes it."""
    graph = onnx.load(path).graph
    constants = {tensor.name: numpy_helper.to_array(tensor) for tensor in graph.initializer}
    producers = {node.output[0]: node for node in graph.node}
    constants |= {node.output[0]: constants.get(node.input[0]) for node in graph.node if node.op_type == "Cast"}
    (node,) = (node for node in graph.node if node.name.startswith((f"{layer}/Conv", f"{layer}/Gemm")))
    assert {producers[name].op_type for name in node.input} == {"DequantizeLinear"}
    return [[constants.get(name) for name in producers[name].input] for name in node.input]


def test_the_file_holds_the_trained_integers_and_scales(quantized, tmp_path):
    report = tfquant.export(quantized, tmp_path / "model.onnx", X, allow_float=False, vnni=True)
    (_, x_scale, x_zero), (weights, w_scale, w_zero), (bias, b_scale) = operands(report.path, "conv1")
    entry, wrapper = quantized.get_layer("image_quantizer"), quantized.get_layer("conv1")
    (kernel,), trained_bias = wrapper.quantized_weights(entry.scale.value, False)

    assert (weights.dtype, bias.dtype, x_zero.dtype) == (np.int8, np.int32, np.uint8)
    assert (x_scale, x_zero) == (entry.scale.numpy(), entry.zero_point.numpy())
    assert not w_zero.any()
    np.testing.assert_array_equal(weights.transpose(2, 3, 1, 0) * w_scale, kernel)
    np.testing.assert_array_equal(b_scale, x_scale * w_scale)
    np.testing.assert_array_equal(bias.astype("float32") * b_scale, trained_bias)
    assert report.gaps["classifier"].identical > 0.95
    assert run_onnx(report.path, X[:3])[0].shape == (3, 10)


@pytest.mark.parametrize(
    ("recipe", "options", "types", "limit", "opset"),
    [
        ("int8-symmetric", {}, ("int8", "int8"), 127, 17),
        ("w7a8", {"allow_float": False}, ("uint8", "int8"), 63, 17),
        ("w4a8", {"allow_float": False}, ("uint8", "int4"), 8, 21),
        ("w4a4", {}, ("uint4", "uint4"), 15, 21),
        ("w4a4", {"pack": False, "allow_float": False}, ("uint8", "int8"), 8, 17),
        ("w8a16", {}, ("int16", "int8"), 127, 21),
        (Recipe([Rule(weight="int10", bias="int32", activation="uint10")]), {}, ("uint16", "int16"), 512, 21),
        (Recipe([Rule(weight="int3", bias="int32", activation="uint3")]), {}, ("uint4", "int4"), 4, 21),
        (Recipe([Rule(weight="uint6", bias="int32", activation="int5")]), {"opset": 13}, ("int8", "int8"), 32, 13),
    ],
)
def test_every_grid_is_exported_exactly(recipe, options, types, limit, opset, tmp_path):
    model = tfquant.quantize(small_cnn(), X, recipe)
    report = tfquant.export(model, tmp_path / "model.onnx", **options)
    (_, _, zero_point), (weights, *_), _ = operands(report.path, "depthwise")
    assert (zero_point.dtype.name, weights.dtype.name) == types
    assert limit / 2 <= np.abs(weights.astype(int)).max() <= limit
    assert onnx.load(report.path).opset_import[0].version == opset
    # Beyond the calibrated range too, where a container wider than the format would show.
    assert sqnr(model(X * 3), run_onnx(report.path, X * 3)[0]) > 45


@pytest.mark.parametrize(
    ("build", "names"), [(lists, (["z", "a"], ["y", "b", "joined"])), (dicts, (["a", "z"], ["b", "y"]))]
)
def test_names_and_order_are_those_of_keras(build, names, tmp_path):
    model, data = build()
    graph = onnx.load(tfquant.export(tfquant.quantize(model, data), tmp_path / "model.onnx").path).graph
    assert ([value.name for value in graph.input], [value.name for value in graph.output]) == names
    assert graph.input[0].type.tensor_type.shape.dim[0].dim_param == "batch"


@pytest.mark.parametrize("dtype", ["int8", "uint8"])
def test_integer_inputs_and_outputs(quantized, dtype, tmp_path):
    report = tfquant.export(quantized, tmp_path / "model.onnx", input_type=dtype, output_type=np.dtype(dtype))
    image, logits, limits = report.interface["image"], report.interface["classifier"], np.iinfo(dtype)
    integers = np.clip(np.rint(X / image["scale"]) + image["zero_point"], limits.min, limits.max).astype(dtype)
    (result,) = run_onnx(report.path, integers)
    assert result.dtype == dtype
    assert sqnr(quantized(X), (result.astype(int) - logits["zero_point"]) * logits["scale"]) > 45


def test_layout_batch_size_and_float_bias(quantized, tmp_path):
    report = tfquant.export(quantized, tmp_path / "a é" / "M.ONNX", X[:7], layout="NCHW", batch_size=2, float_bias=True)
    graph = onnx.load(report.path).graph
    assert [dimension.dim_value for dimension in graph.input[0].type.tensor_type.shape.dim] == [2, 1, 8, 8]
    assert onnx.TensorProto.INT32 not in {tensor.data_type for tensor in graph.initializer}
    assert sqnr(quantized(X[:2]), run_onnx(report.path, X[:2].transpose(0, 3, 1, 2))[0]) > 45
    assert report.gaps["classifier"].samples == 7


@pytest.mark.filterwarnings("ignore:(?s).*class is unknown")
def test_float_operations_are_named_and_can_be_forbidden(tmp_path):
    model = tfquant.quantize(*custom_layer())
    assert {op.layer for op in tfquant.export(model, tmp_path / "model.onnx").float_ops} == {"gain"}
    with pytest.raises(TfquantError, match=r"would run in float: gain \(Mul\)"):
        tfquant.export(model, tmp_path / "model.onnx", allow_float=False)


def test_a_recurrent_layer_stores_integer_weights_and_says_so(tmp_path):
    model = keras.Sequential([keras.Input((5, 64)), L.LSTM(64, name="memory")])
    report = tfquant.export(tfquant.quantize(model, normal(8, 5, 64)), tmp_path / "model.onnx")
    assert report.size < 0.4 * 4 * model.count_params()
    assert "memory: the weights are stored quantized, but no integer kernel" in str(report)


class Unconvertible(keras.Layer):
    def call(self, x):
        return keras.ops.erfinv(keras.ops.tanh(x) / 2)


@pytest.mark.filterwarnings("ignore:(?s).*class is unknown")
def test_failures_leave_the_earlier_file(quantized, tmp_path, monkeypatch):
    path = tmp_path / "model.onnx"
    path.write_text("earlier")
    odd = keras.Sequential([keras.Input((4,)), L.Dense(4), Unconvertible(name="odd")])
    for model, options, message in [
        (tfquant.quantize(small_cnn()), {}, "not calibrated.*calibrate or fit"),
        (tfquant.quantize(odd, normal(8, 4)), {}, "odd uses Erfinv, which ONNX does not have"),
        (tfquant.quantize(small_cnn(), X, "w4a8"), {"opset": 17}, "opset from 21"),
        (quantized, {"input_type": "int16"}, "'image' was trained as uint8"),
        (quantized, {"data": X[:, :3]}, "takes shape"),
    ]:
        with pytest.raises(TfquantError, match=message):
            tfquant.export(model, path, **options)

    def interrupted(draft, content):
        draft.write_text("half")
        raise KeyboardInterrupt

    monkeypatch.setattr("pathlib.Path.write_bytes", interrupted)
    with pytest.raises(KeyboardInterrupt):
        tfquant.export(quantized, path)
    assert [file.read_text() for file in tmp_path.iterdir()] == ["earlier"]


def test_the_check_does_not_share_the_files_weights(quantized, tmp_path, monkeypatch):
    rounded = Grid.rounded
    monkeypatch.setattr(Grid, "rounded", lambda grid, x: -rounded(grid, x))
    with pytest.raises(TfquantError, match="does not compute what the model does"):
        tfquant.export(quantized, tmp_path / "model.onnx", X)


def test_wrong_suffixes_and_oversized_models_are_refused(quantized, tmp_path, monkeypatch):
    with pytest.raises(TfquantError, match=r"Did you mean '\.onnx'"):
        tfquant.export(quantized, tmp_path / "model.onx")
    monkeypatch.setattr(type(quantized), "count_params", lambda _: 3 * 2**30)
    with pytest.raises(TfquantError, match=r"3\.0 GB, and a \.tflite file holds 2 GB"):
        tfquant.export(quantized, tmp_path / "model.tflite")


def test_symmetric_products_stay_on_integers(tmp_path):
    report = tfquant.export(tfquant.quantize(small_cnn(), X, "int8-symmetric"), tmp_path / "model.onnx")
    assert {op.op for op in report.float_ops} == {"Relu"}


GRIDS = {
    **{name: name for name in ("int8-symmetric", "w8a16")},
    "w4a4": Recipe([Rule(weight="int4", bias="int32", activation="uint4")]),
    "w8a4": Recipe([Rule(weight="int8", bias="int32", activation="int4")]),
}
QUICK = ("Conv1D", "Add")


@pytest.mark.parametrize("grid", GRIDS)
@pytest.mark.parametrize("name", sweep(CASES, QUICK))
def test_every_layer_exports_on_other_grids(name, grid, tmp_path):
    model, x = CASES[name].build()
    quantized = tfquant.quantize(as_if_trained(model), x, GRIDS[grid])
    (actual,) = run_onnx(tfquant.export(quantized, tmp_path / "model.onnx").path, x)
    # With so few levels, averages often land on a tie, and a step is large. So the file is held to the rounding.
    exact, expected = (net(x, training=False) for net in (model, quantized))
    assert sqnr(expected, actual) > min(sqnr(exact, expected) + 3, 35)


def test_padding_of_the_input_runs_on_integers(tmp_path):
    model = keras.Sequential([keras.Input((8, 8, 3)), L.ZeroPadding2D(), L.Conv2D(4, 3)])
    x = normal(16, 8, 8, 3)
    quantized = tfquant.quantize(model, x)
    assert (
        sqnr(quantized(x), run_onnx(tfquant.export(quantized, tmp_path / "m.onnx", allow_float=False).path, x)[0]) > 45
    )


@pytest.mark.parametrize("suffix", [".onnx", ".tflite"])
def test_a_layer_that_keeps_state_is_refused_by_name(tmp_path, suffix):
    x = keras.Input((3, 2))
    model = keras.Model(x, L.BatchNormalization(name="memory")(x, training=True))
    with pytest.raises(tfquant.TfquantError, match=r"^memory changes its state"):
        tfquant.export(model, tmp_path / f"model{suffix}")
