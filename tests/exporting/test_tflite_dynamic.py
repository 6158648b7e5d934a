"""Integer weights beside float activations, in LiteRT."""

import keras
import numpy as np
import pytest
from ai_edge_litert.interpreter import Interpreter, OpResolverType
from keras import layers

import tfquant
from tests.flatbuffer import File, type_of
from tests.models import as_if_trained, normal, sqnr
from tfquant import Recipe, Rule

TOKENS = np.random.default_rng(0).integers(0, 50, (8, 7), "int32")


def language_model(width=64):
    body = [layers.Dense(96, "relu", name="up"), layers.Dense(64, name="down"), layers.Dense(50, name="head")]
    tokens = keras.Input((None,), dtype="int32", name="tokens")
    return as_if_trained(keras.Sequential([tokens, layers.Embedding(50, width, name="table"), *body]))


def export(quantized, folder, x, **options):
    report = tfquant.export(quantized, folder / "model.tflite", x, **options)
    return File(report.path.read_bytes()), report


def kernels(file):
    """The type of the weights that each product is given, where they are the layer's own."""
    ops = [op for op, kind in zip(file.graph.operators, file.kinds, strict=True) if kind == "FULLY_CONNECTED"]
    return [type_of(x) for op in ops if b"/kernel" in (x := file.graph.tensors[op.inputs[1]]).name]


def test_dynamic_products_run_on_integers_with_a_free_length(tmp_path):
    quantized = tfquant.quantize(language_model(), TOKENS, "int8-dynamic")
    file, report = export(quantized, tmp_path, TOKENS)
    assert kernels(file) == ["int8"] * 3 and {op.layer for op in report.float_ops} == {"table"}
    assert "up, down, head: LiteRT's kernel rounds the input" in str(report)
    x = TOKENS[:3, :5]
    assert sqnr(quantized(x), file.run(x)[0]) > 35
    # The built-in kernel rounds as the model does.
    built_in = OpResolverType.BUILTIN_WITHOUT_DEFAULT_DELEGATES
    run = Interpreter(model_content=file.content, experimental_op_resolver_type=built_in).get_signature_runner()
    assert sqnr(quantized(x), run(tokens=x)["head"]) > 60


@pytest.mark.parametrize("format", ["uint4", "int4"])
def test_groups_run_on_the_blockwise_kernel(tmp_path, format):
    rule = Rule(name=["up", "down"], weight={"format": format, "granularity": "group"})
    quantized = tfquant.quantize(language_model(), TOKENS, Recipe.preset("int4-groups").with_rules(rule))
    file, _ = export(quantized, tmp_path, TOKENS)
    assert kernels(file)[:2] == ["int4"] * 2
    # Before LiteRT 2.4, the built-in kernel drops a fused activation.
    dense = [op for op, kind in zip(file.graph.operators, file.kinds, strict=True) if kind == "FULLY_CONNECTED"]
    assert not any(op.builtinOptions.fusedActivationFunction for op in dense)
    assert sqnr(quantized(TOKENS[:3, :5]), file.run(TOKENS[:3, :5])[0]) > 35


@pytest.mark.parametrize(("width", "pack"), [(40, True), (64, False)])
def test_groups_without_a_kernel_are_dequantized_exactly(tmp_path, width, pack):
    recipe = Recipe([Rule(name="up", weight={"format": "uint4", "granularity": "group"})])
    quantized = tfquant.quantize(language_model(width), TOKENS, recipe)
    file, _ = export(quantized, tmp_path, TOKENS, pack=pack)
    assert [type_of(x) for x in file.graph.tensors if x.name == b"up/kernel"] == ["int8"]
    assert sqnr(quantized(TOKENS), file.run(TOKENS)[0]) > 100


@pytest.mark.parametrize(
    ("shape", "layer", "kernel"),
    [
        ((6, 6, 16), layers.Conv2D(8, 3, 2, "same", activation="relu"), "int8"),
        ((9, 32), layers.Conv1D(16, 3, padding="causal", dilation_rate=2), "int8"),
        ((6, 6, 3), layers.Conv2D(4, 3, activation="relu"), "float32"),
    ],
)
def test_a_dynamic_convolution_is_one_operator_as_in_the_stock_converter(tmp_path, shape, layer, kernel):
    model = as_if_trained(keras.Sequential([keras.Input(shape), layer]))
    quantized = tfquant.quantize(model, x := normal(8, *shape), "int8-dynamic")
    file, _ = export(quantized, tmp_path, x)
    assert list(map(type_of, file.operands("CONV_2D")[:2])) == ["float32", kernel] and "ROUND" not in file.kinds
    assert sqnr(quantized(x), file.run(x)[0]) > 35


def test_a_grouped_dynamic_convolution_is_the_models(tmp_path):
    model = as_if_trained(
        keras.Sequential([keras.Input((6, 6, 32)), layers.Conv2D(16, 3, groups=2, activation="relu")])
    )
    quantized = tfquant.quantize(model, x := normal(8, 6, 6, 32), "int8-dynamic")
    assert sqnr(quantized(x), export(quantized, tmp_path, x)[0].run(x)[0]) > 60


def test_large_float_weights_take_their_batch_norm_and_bias(tmp_path):
    body = [layers.Conv2D(64, 3), layers.BatchNormalization(), layers.ReLU(), layers.Dense(300, "relu")]
    model, x = as_if_trained(keras.Sequential([keras.Input((4, 4, 32)), *body])), normal(3, 4, 4, 32)
    file, _ = export(model, tmp_path, x)
    assert file.kinds == ["CONV_2D", "FULLY_CONNECTED"] and sqnr(model(x), file.run(x)[0]) > 100
