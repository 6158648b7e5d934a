import json

import keras
import pytest
from keras import layers

import tfquant
from tests.models import as_if_trained, normal, small_cnn
from tfquant import Recipe, Rule


def by_name(result):
    return {layer.name: layer for layer in result.layers}


def test_formats_folding_and_bytes():
    model = small_cnn()
    result = tfquant.inspect(model, "w4a8")
    rows = [(x.name, x.kind, x.weight, x.bias, x.activation, x.folded, x.fused, x.bytes) for x in result.layers]
    # Each range takes a float32 scale and a one-byte zero point, and each channel a scale and an int32 bias.
    assert rows == [
        ("image", "InputLayer", None, None, "uint8", [], [], 5),
        ("conv1", "Conv2D", "int7", "int32", "uint8", ["bn1"], ["relu1"], 63 + 8 * 8 + 5),
        ("depthwise", "DepthwiseConv2D", "int4", "int32", "uint8", [], ["relu"], 72 // 2 + 8 * 8 + 5),
        ("pool", "GlobalAveragePooling2D", None, None, "uint8", [], [], 5),
        ("classifier", "Dense", "int7", "int32", "uint8", [], [], 70 + 10 * 8 + 5),
    ]
    assert result.bytes == sum(row[-1] for row in rows)
    assert result.float_bytes == 4 * model.count_params()
    assert result.average_bits == pytest.approx((72 * 7 + 72 * 4 + 80 * 7) / 224)
    assert json.loads(result.to_json()) == result.to_dict()
    assert result.to_dict()["layers"][1]["folded"] == ["bn1"]


def test_a_relu_that_rounding_cannot_replace_is_still_fused():
    layers = by_name(tfquant.inspect(small_cnn(), "int8-symmetric"))
    assert list(layers) == ["image", "conv1", "depthwise", "pool", "classifier"]
    assert (layers["conv1"].fused, layers["conv1"].activation) == (["relu1"], "int8")


def test_says_why_a_layer_stays_float():
    class Cube(keras.Layer):
        def call(self, x):
            return x**3

    parts = [layers.Dense(4, name="first"), Cube(name="cube"), layers.Dense(4, name="skipped"), layers.Dense(2)]
    model = keras.Sequential([keras.Input((3,)), *parts])
    result = tfquant.inspect(model, Recipe.preset("int8").with_rules(Rule(name="skipped", skip=True)))
    found = by_name(result)
    assert found["first"].float_reason is None
    assert "class is unknown" in found["cube"].float_reason
    assert "recipe gives" in found["skipped"].float_reason
    assert found["skipped"].weight == "float32"
    assert str(result).count("class is unknown") == 1


def test_split_layers_keep_their_names_after_loading(tmp_path):
    x = keras.Input((5, 8), name="tokens")
    y = layers.MultiHeadAttention(2, 4, name="attention")(x, x)
    model = as_if_trained(keras.Model(x, layers.SeparableConv1D(4, 3, activation="swish", name="separable")(y)))
    tfquant.quantize(model, normal(8, 5, 8)).save(tmp_path / "quantized.keras")
    planned, loaded = tfquant.inspect(model), tfquant.inspect(tmp_path / "quantized.keras")
    assert [(x.name, x.kind) for x in planned.layers] == [
        ("tokens", "InputLayer"),
        ("attention", "MultiHeadAttention"),
        ("separable", "SeparableConv1D"),
    ]
    assert loaded.layers == planned.layers
    assert loaded.float_bytes is None


def test_names_stay_text():
    name = "[bold]<img src=x onerror=alert(1)>\x1b[2J:smile:"
    result = tfquant.inspect(keras.Sequential([keras.Input((3,)), layers.Dense(2, name=name)], name="<i>m"))
    assert name.replace("\x1b", "\\x1b") in str(result)
    assert "<img" not in result._repr_html_() and "&lt;img" in result._repr_html_()
    assert "<i>m" not in result._repr_html_()
