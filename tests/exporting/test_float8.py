import keras
import onnx
import onnxruntime
import pytest
from keras import layers

import tfquant
from tests.models import as_if_trained, normal, small_cnn, sqnr
from tfquant import Recipe, Rule, TfquantError

IMAGES, SEQUENCES = normal(32, 8, 8, 1), normal(32, 3, 4)


def assert_onnxruntime_agrees(model, quantized, x, path):
    """The file is much closer to the quantized model than that is to the float one."""
    tfquant.export(quantized, path, x)
    session = onnxruntime.InferenceSession(path)
    (y,) = session.run(None, {session.get_inputs()[0].name: x})
    assert sqnr(quantized(x), y) > sqnr(quantized(x), model(x)) + 20


def stored_types(path):
    return [tensor.data_type for tensor in onnx.load(path).graph.initializer if len(tensor.dims) > 1]


def recurrent(**options):
    return as_if_trained(
        keras.Sequential([keras.Input((3, 4)), layers.GRU(4, name="loop", **options), layers.Dense(2)])
    )


def test_a_model_that_trained_in_fp8_exports_float8_weights(tmp_path):
    model = small_cnn()
    quantized = tfquant.quantize(model, recipe="fp8")
    quantized.compile(keras.optimizers.SGD(0.0), "mse")
    quantized.fit(IMAGES, normal(32, 10), verbose=0)
    model.get_layer("bn1").set_weights(quantized.get_layer("bn1").get_weights())
    assert_onnxruntime_agrees(model, quantized, IMAGES, tmp_path / "model.onnx")
    assert stored_types(tmp_path / "model.onnx").count(onnx.TensorProto.FLOAT8E4M3FN) == 3


def test_unscaled_e5m2(tmp_path):
    model = small_cnn()
    rule = Rule(layer=["convolution", "dense"], input="float8_e5m2", weight="float8_e5m2", gradient="posit8_1")
    quantized = tfquant.quantize(model, recipe=Recipe([rule], batch_norm="separate"))
    assert_onnxruntime_agrees(model, quantized, IMAGES, tmp_path / "model.onnx")
    assert stored_types(tmp_path / "model.onnx").count(onnx.TensorProto.FLOAT8E5M2) == 3


def test_layers_that_onnxruntime_would_fuse_if_they_were_integers(tmp_path):
    image = keras.Input((8, 8, 1))
    x = layers.MaxPooling2D()(layers.Conv2D(4, 3, padding="same")(image))
    y = layers.SeparableConv2D(4, 3, padding="same", use_bias=False)(x)
    x = layers.Conv2D(4, 1)(layers.Concatenate()([x + y, layers.Conv2D(4, 1)(y)]))
    x = layers.Conv2DTranspose(4, 2)(layers.AveragePooling2D(2)(layers.ReLU(6)(x)))
    x = layers.Dense(8, use_bias=False)(layers.Flatten()(layers.Conv2D(4, 1)(layers.ReLU(6)(x))[:, 1:]))
    model = as_if_trained(keras.Model(image, layers.Dense(3)(layers.Dense(8)(x))))
    assert_onnxruntime_agrees(model, tfquant.quantize(model, IMAGES, "fp8"), IMAGES, tmp_path / "model.onnx")


def test_attention(tmp_path):
    x = keras.Input((3, 4))
    model = as_if_trained(keras.Model(x, layers.MultiHeadAttention(2, 4)(x, x)))
    assert_onnxruntime_agrees(model, tfquant.quantize(model, SEQUENCES, "fp8"), SEQUENCES, tmp_path / "model.onnx")


def test_a_loop_with_quantizers_inside_is_unrolled(tmp_path):
    model = recurrent()
    assert_onnxruntime_agrees(model, tfquant.quantize(model, SEQUENCES, "fp8"), SEQUENCES, tmp_path / "model.onnx")


@pytest.mark.parametrize("unroll", [False, True])
def test_a_recurrent_layer_exports_unrolled_or_with_float_inputs(unroll, tmp_path):
    model = recurrent(unroll=unroll)
    recipe = Recipe.preset("fp8").with_rules(*[] if unroll else [Rule(layer="recurrent", input="float32")])
    assert_onnxruntime_agrees(model, tfquant.quantize(model, SEQUENCES, recipe), SEQUENCES, tmp_path / "model.onnx")


@pytest.mark.parametrize(
    ("role", "format"),
    [("input", "posit8_1"), ("input", "dynamic_float8_e4m3fn"), ("weight", "mxfp4"), ("weight", "bfloat16")],
)
def test_a_format_that_onnx_cannot_hold_is_refused_with_the_reason(role, format, tmp_path):
    quantized = tfquant.quantize(small_cnn(), recipe=Recipe([Rule(name="classifier", **{role: format})]))
    with pytest.raises(TfquantError, match=f"{format.removeprefix('mxfp4')}.*QuantizeLinear cannot hold"):
        tfquant.export(quantized, tmp_path / "model.onnx")
    assert not list(tmp_path.iterdir())
