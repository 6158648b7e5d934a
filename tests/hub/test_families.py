"""What every family must pass: quantize, train a step, save, load, export, and run with no product in float."""

import keras
import numpy as np
import onnx
import onnxruntime
import pytest

import tfquant
from tests.hub.families import FAMILIES, build, inputs_for
from tests.models import sqnr
from tfquant import QuantizeWrapper
from tfquant._internals import all_layers

FAST = [("distilbert", "int8-dynamic"), ("llama", "int4-groups")]
SLOW = [
    *((family, "int8-dynamic") for family in FAMILIES),
    *((family, preset) for family in ("bert", "gpt2", "gemma", "t5", "vit") for preset in ("int4-groups", "int8")),
    ("gpt2", "w8a16"),
    ("llama", "w4a8"),
]
CASES = [*FAST, *(pytest.param(*case, marks=pytest.mark.slow) for case in SLOW if case not in FAST)]
LEAST_SQNR = {"int8-dynamic": 25, "int4-groups": 12, "int8": 18, "w8a16": 30, "w4a8": 8}


def outputs_of(model, data):
    return [np.asarray(y) for y in keras.tree.flatten(model(data, training=False))]


def weighted_products_in_float(path, folder):
    """By the graph that a default session runs: each product whose second operand does not depend on the input."""
    options = onnxruntime.SessionOptions()
    options.optimized_model_filepath, options.log_severity_level = str(folder / "optimized.onnx"), 3
    onnxruntime.InferenceSession(path, options)
    graph = onnx.load(options.optimized_model_filepath).graph
    live = {x.name for x in graph.input}
    for node in graph.node:
        live.update(node.output if live.intersection(node.input) else ())
    kinds = ("MatMul", "Gemm", "Conv", "Einsum", "FusedMatMul", "FusedGemm", "FusedConv")
    # Rotary positions multiply each index by constant frequencies, which are no weights.
    products = [node for node in graph.node if node.op_type in kinds and node.input[1] not in live]
    return [node.name for node in products if "rotary" not in node.name]


@pytest.mark.filterwarnings("ignore::tfquant.TfquantWarning")
@pytest.mark.parametrize(("family", "preset"), CASES)
def test_family(family, preset, tmp_path):
    model = build(family)
    data = inputs_for(model)
    quantized = tfquant.quantize(model, data, preset)
    for reference, actual in zip(outputs_of(model, data), outputs_of(quantized, data), strict=True):
        assert LEAST_SQNR[preset] < sqnr(reference, actual) < 100
    wrapped = {id(v) for layer in all_layers(quantized) if isinstance(layer, QuantizeWrapper) for v in layer.weights}
    matrices = [v for v in quantized.weights if sum(size > 2 for size in v.shape) > 1]
    assert [v.path for v in matrices if id(v) not in wrapped] == []

    before = outputs_of(quantized, data)
    losses = keras.tree.map_structure(lambda _: "mae", model.output)
    quantized.compile(keras.optimizers.SGD(1e-2), losses, metrics=[], weighted_metrics=[])
    assert np.isfinite(quantized.train_on_batch(data, keras.tree.map_structure(np.zeros_like, model(data)))).all()
    trained = outputs_of(quantized, data)
    assert all((old != new).any() for old, new in zip(before, trained, strict=True))
    for name in ("model.keras", "model.h5"):
        quantized.save(tmp_path / name)
        for reference, actual in zip(trained, outputs_of(tfquant.load(tmp_path / name), data), strict=True):
            np.testing.assert_array_equal(actual, reference)

    report = tfquant.export(tmp_path / "model.h5", tmp_path / "model.onnx", data)
    other = inputs_for(model, count=24, length=8)  # A classifier has only three values for each sample.
    feed = other if isinstance(other, dict) else {report.inputs[0]: other}
    results = onnxruntime.InferenceSession(report.path).run(None, feed)
    for reference, actual in zip(outputs_of(quantized, other), results, strict=True):
        assert sqnr(reference, actual) > 30
    assert {node.op_type for node in onnx.load(report.path).graph.node}.isdisjoint(["Erf", "Einsum"])
    if preset != "w8a16":  # onnxruntime has no 16-bit products.
        assert weighted_products_in_float(report.path, tmp_path) == []
