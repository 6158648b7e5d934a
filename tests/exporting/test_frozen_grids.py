"""A frozen graph's `QuantizeAndDequantize` nodes in ONNX, against TensorFlow's own op."""

import numpy as np
import onnx
import onnxruntime
import pytest
import tensorflow as tf

import tfquant
from tests.models import normal

X = 2 * normal(64, 2, 3, 3)
PER_CHANNEL = {"input_min": [-1.0, -2.0, -0.5], "input_max": [1.0, 1.5, 3.0]}
CASES = {
    "8 bits": ("V2", {}),
    "6 bits": ("V2", {"num_bits": 6}),
    "narrow": ("V4", {"narrow_range": True}),
    "unsigned": ("V3", {"num_bits": 3, "signed_input": False}),
    "last axis": ("V2", {"num_bits": 4, "narrow_range": True, "axis": 3, **PER_CHANNEL}),
    "inner axis": ("V3", {"num_bits": 5, "axis": 2, **PER_CHANNEL}),
    "in float: 12 bits": ("V2", {"num_bits": 12}),
    "in float: ties up": ("V2", {"num_bits": 4, "input_min": -2.0, "input_max": 1.75, "round_mode": "HALF_UP"}),
    "in float: own range": ("V3", {"num_bits": 4, "range_given": False, "axis": 3, **PER_CHANNEL}),
}


@pytest.mark.parametrize("case", CASES)
def test_the_grid_is_kept(tmp_path, case):
    version, settings = CASES[case]
    settings = {"input_min": -1.5, "input_max": 1.0, "range_given": True, "num_bits": 8, **settings}
    x = np.round(X * 8) / 8 if "ties" in case else X
    with tf.Graph().as_default() as graph:
        placeholder = tf.compat.v1.placeholder(tf.float32, (None, 2, 3, 3), name="x")
        getattr(tf.raw_ops, f"QuantizeAndDequantize{version}")(input=placeholder, **settings)
    (tmp_path / "graph.pb").write_bytes(graph.as_graph_def().SerializeToString())

    report = tfquant.export(tmp_path / "graph.pb", tmp_path / "graph.onnx", x)

    oracle = (
        tf.raw_ops.QuantizeAndDequantizeV3
        if "axis" in settings
        else getattr(tf.raw_ops, f"QuantizeAndDequantize{version}")
    )
    (actual,) = onnxruntime.InferenceSession(report.path).run(None, {"x": x})
    np.testing.assert_allclose(actual, oracle(input=x, **settings), atol=1e-6)
    has_pair = "QuantizeLinear" in {node.op_type for node in onnx.load(report.path).graph.node}
    assert has_pair != case.startswith("in float") == any("in float32" in note.text for note in report.notes)
