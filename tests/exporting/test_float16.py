import keras
import numpy as np
import onnx
import pytest
from keras import layers
from onnx import TensorProto
from onnx.reference import ReferenceEvaluator

import tfquant
from tests.models import as_if_trained, normal, sqnr
from tfquant import TfquantError, TfquantWarning


def residual_cnn():
    image = keras.Input((6, 6, 32), name="image")
    x = layers.Conv2D(32, 3, padding="same", activation="relu", name="conv")(image)
    x = layers.Subtract(name="difference")([layers.Add(name="sum")([x, image]), layers.Activation("tanh")(image)])
    x = layers.GlobalAveragePooling2D()(layers.UpSampling2D()(x))
    return as_if_trained(keras.Model(image, layers.Dense(5, use_bias=False, name="logits")(x)))


def dense(kernel):
    model = keras.Sequential([keras.Input((2,), name="x"), layers.Dense(2, use_bias=False, name="dense")])
    model.set_weights([np.full((2, 2), kernel)])
    return model


def ops_by_type(path):
    """The ops that give float16 and those that give float32, as ONNX's own inference sees them."""
    graph = onnx.shape_inference.infer_shapes(onnx.load(path), strict_mode=True, check_type=True).graph
    assert {value.type.tensor_type.elem_type for value in (*graph.input, *graph.output)} == {TensorProto.FLOAT}
    types = {value.name: value.type.tensor_type.elem_type for value in (*graph.value_info, *graph.output)}
    return (
        {node.op_type for node in graph.node if types[node.output[0]] == wanted} - {"Cast"}
        for wanted in (TensorProto.FLOAT16, TensorProto.FLOAT)
    )


@pytest.mark.parametrize("through_frozen_graph", [False, True])
def test_everything_in_float16_halves_the_file(tmp_path, through_frozen_graph):
    model, x = residual_cnn(), normal(1, 6, 6, 32)
    source = tfquant.export(model, tmp_path / "model.pb").path if through_frozen_graph else model
    report = tfquant.export(source, tmp_path / "half.onnx", float16=True)
    halves, singles = ops_by_type(tmp_path / "half.onnx")
    assert {"Conv", "Add", "Sub", "MatMul"} <= halves and not singles
    assert sum(node.op_type == "Cast" for node in onnx.load(report.path).graph.node if not node.name) == 2
    assert 0 < report.size - 2 * model.count_params() < 4000  # what the nodes take
    assert report.float_ops == [] and report.gaps["logits"].sqnr > 55
    # Unlike onnxruntime on a CPU, the reference evaluator computes in float16.
    assert 40 < sqnr(model(x), ReferenceEvaluator(str(report.path)).run(None, {"image": x})[0]) < 90


@pytest.mark.parametrize(
    ("names", "expected"), [(["add", "SUB"], {"Add", "Sub"}), (("convolution", "dot"), {"Conv", "MatMul"})]
)
def test_only_the_named_ops(tmp_path, names, expected):
    report = tfquant.export(residual_cnn(), tmp_path / "half.onnx", float16=names, layout="NCHW", batch_size=3)
    halves, singles = ops_by_type(report.path)
    assert halves == expected and {"Conv", "Add", "Sub", "MatMul", "Tanh"} - expected <= singles
    assert report.gaps["logits"].sqnr > 55


def test_a_name_that_matches_nothing(tmp_path):
    with pytest.raises(TfquantError, match=r"'matmull'.* Did you mean 'matmul'"):
        tfquant.export(dense(1), tmp_path / "half.onnx", float16=["dot", "matmull"])
    with pytest.raises(TfquantError, match="'convolution', and the file has no such op"):
        tfquant.export(dense(1), tmp_path / "half.onnx", float16="convolution")


@pytest.mark.parametrize("value", [[], [1], 16, None])
def test_bad_values(tmp_path, value):
    with pytest.raises(TfquantError, match="float16 is True, False or a list"):
        tfquant.export(dense(1), tmp_path / "half.onnx", float16=value)


def test_a_weight_that_overflows(tmp_path):
    with pytest.raises(TfquantError, match=r"dense has a weight .* 7e\+04"):
        tfquant.export(dense(-70_000), tmp_path / "half.onnx", float16=True)
    assert not list(tmp_path.iterdir())


def test_overflowing_activations_and_vanishing_constants_are_reported(tmp_path):
    with pytest.warns(TfquantWarning) as caught:
        tfquant.export(dense(1000), tmp_path / "half.onnx", np.full((2, 2), 100.0), float16=True)
    assert "dense: its values reach 2e+05" in str(caught[0].message)
    with pytest.warns(TfquantWarning, match="does not compute what the model does"):
        report = tfquant.export(dense(1e-9), tmp_path / "half.onnx", float16=True, allow_mismatch=True)
    assert "dense: a constant of size 1e-09" in str(report)
