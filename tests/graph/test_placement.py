import keras
import numpy as np
import pytest
from keras import layers as L

import tfquant
from tests.models import as_if_trained, normal, small_cnn, sqnr
from tests.structure_cases import lists
from tfquant import Quantizer, Recipe, Rule, TfquantWarning

X = normal(128, 6)


def sources(model):
    return [[names[-1] for names in layer.sources] for layer in model.operations if isinstance(layer, Quantizer)]


def branches(gain, activation=None, head=False):
    x = keras.Input((6,), name="x")
    narrow = L.Dense(3, activation, name="narrow")(x)
    wide = L.Dense(3, kernel_initializer=keras.initializers.RandomNormal(stddev=gain * 0.4), name="wide")(x)
    y = L.Concatenate(name="joined")([narrow, wide])
    return keras.Model(x, L.Dense(2, name="head")(y) if head else y)


def test_one_quantizer_for_each_tensor_after_its_fused_relu():
    quantized = tfquant.quantize(small_cnn(), normal(8, 8, 8, 1))
    assert sources(quantized) == [["image"], ["relu1"], ["depthwise_relu"], ["pool"], ["classifier"]]
    assert not any(isinstance(layer, L.ReLU | L.Activation | L.BatchNormalization) for layer in quantized.operations)


@pytest.mark.parametrize("activation", [None, "relu"])
def test_a_concatenation_has_one_range(activation):
    model = branches(1, activation, head=True)
    quantized = tfquant.quantize(model, X)
    assert sorted(sources(quantized)[1])[-1] == "wide"
    assert len(sources(quantized)[1]) == 2
    assert sqnr(model(X), quantized(X)) > 30


def test_a_last_concatenation_does_not_starve_a_narrow_input(tmp_path):
    model = branches(100, "sigmoid")
    with pytest.warns(TfquantWarning, match="joined: its inputs' ranges stay apart.*narrow"):
        quantized = tfquant.quantize(model, X)
    assert sqnr(model(X)[:, :3], quantized(X)[:, :3]) > 35
    quantized.save(tmp_path / "model.h5")
    report = str(tfquant.export(tmp_path / "model.h5", tmp_path / "model.onnx"))
    assert "In float: joined (Concat)" in report
    assert "stay apart" in report


def test_a_rule_can_keep_a_tensor_in_float():
    recipe = Recipe.preset("int8").with_rules(Rule(name="joined", activation="float32"))
    assert ["joined"] not in sources(tfquant.quantize(branches(100, head=True), X, recipe))


def test_integer_work_resumes_after_a_skipped_layer():
    quantized = tfquant.quantize(
        small_cnn(), recipe=Recipe.preset("int8").with_rules(Rule(name="depthwise", skip=True))
    )
    assert isinstance(quantized.get_layer("depthwise"), L.DepthwiseConv2D)
    assert ["depthwise_relu"] in sources(quantized)


def test_outputs_keep_their_names_for_compile():
    model, data = lists()
    quantized = tfquant.quantize(model, data)
    assert quantized.output_names == model.output_names == ["y", "b", "joined"]
    quantized.compile("sgd", loss={"y": "mse", "b": "mae", "joined": "mse"})
    assert "b_loss" in quantized.evaluate(data, model(data), return_dict=True, verbose=0)


def test_fixed_ranges_are_those_of_tflite():
    x = keras.Input((6,))
    model = as_if_trained(keras.Model(x, [L.Dense(3, name)(x) for name in ("softmax", "sigmoid", "tanh")]))
    flat = {layer.name: layer for layer in tfquant.quantize(model, X).operations}
    grids = [flat[name].grid() for name in model.output_names]
    assert [(float(grid.scale), int(grid.zero_point)) for grid in grids] == [(1 / 256, 0), (1 / 256, 0), (1 / 128, 128)]


def test_data_unlike_the_training_data_is_reported():
    model = keras.Sequential([keras.Input((8, 8, 1)), L.Conv2D(4, 3), L.BatchNormalization(momentum=0.0, name="first")])
    pixels = np.random.default_rng(0).uniform(0, 1, (32, 8, 8, 1)).astype("float32")
    model(pixels, training=True)
    assert tfquant.graph.read_record(tfquant.quantize(model, pixels)).notes == ()
    for factor in (255, 1 / 255):
        with pytest.warns(TfquantWarning, match="first: the data looks unlike.*0–255"):
            tfquant.quantize(model, pixels * factor)
