"""TFLite files, read through the schema and run in LiteRT."""

import functools
import logging

import keras
import numpy as np
import pytest
from keras import layers

import tfquant
from tests.flatbuffer import File, grid_of, type_of
from tests.layer_cases import CASES, sweep
from tests.models import as_if_trained, normal, small_cnn, sqnr
from tests.structure_cases import STRUCTURES
from tfquant import Recipe, Rule, TfquantError
from tfquant.layers import intercept

IMAGES = normal(64, 8, 8, 1)


@functools.cache
def quantized_cnn(recipe="int8"):
    keras.utils.set_random_seed(0)
    return tfquant.quantize(small_cnn(), IMAGES, recipe)


def chain(shape, *body):
    return as_if_trained(keras.Sequential([keras.Input(shape, name="x"), *body], name="chain"))


@pytest.fixture
def export(tmp_path):
    def export(model, **options):
        report = tfquant.export(model, tmp_path / "model.tflite", **options)
        return File(report.path.read_bytes()), report

    return export


def assert_agrees(file, model, data, least_sqnr=40):
    for expected, actual in zip(keras.tree.flatten(model(data, training=False)), file.run(data), strict=True):
        assert sqnr(expected, actual) > least_sqnr


def trained(quantized):
    """By role, in running order: the integers, scale and zero point of each tensor, as the Keras model has them."""
    found = {"weight": [], "bias": [], "activation": []}

    def note(quantizer, x, grid, site):
        rounded, scale = grid.round(x), np.asarray(grid.scale)
        zero_point = 0 if grid.zero_point is None else int(grid.zero_point)
        found[quantizer.role].append((np.rint(rounded.numpy() / scale.astype(float)), scale.ravel(), zero_point))
        return rounded

    with intercept(note):
        quantized(IMAGES[:1])
    return found


@pytest.mark.parametrize(
    ("recipe", "activations", "depthwise", "biases"),
    [
        ("int8", "int8", "int8", "int32"),
        ("w4a8", "int8", "int4", "int32"),
        ("w8a16", "int16", "int8", "int64"),
        pytest.param("w7a8", "int8", "int8", "int32", marks=pytest.mark.slow),
        pytest.param("int8-symmetric", "int8", "int8", "int32", marks=pytest.mark.slow),
    ],
)
def test_file_holds_the_trained_integers_and_grids(export, recipe, activations, depthwise, biases):
    quantized = quantized_cnn(recipe)
    file, report = export(quantized, input_type=activations, output_type=activations, allow_float=False)
    found = trained(quantized)
    assert file.kinds == ["CONV_2D", "DEPTHWISE_CONV_2D", "MEAN", "FULLY_CONNECTED"]
    assert "float32" not in file.types and report.notes == []

    layouts = {"CONV_2D": (3, 0, 1, 2), "DEPTHWISE_CONV_2D": (3, 0, 1, 2), "FULLY_CONNECTED": (1, 0)}
    for (kind, axes), weight, bias in zip(layouts.items(), found["weight"], found["bias"], strict=True):
        _, stored_weight, stored_bias, _ = file.operands(kind)
        assert type_of(stored_weight) == (depthwise if kind == "DEPTHWISE_CONV_2D" else "int8")
        assert type_of(stored_bias) == biases
        np.testing.assert_array_equal(file.values(stored_weight), weight[0].transpose(axes))
        np.testing.assert_array_equal(file.values(stored_bias), bias[0])
        for stored, (_, scale, _) in ((stored_weight, weight), (stored_bias, bias)):
            np.testing.assert_array_equal(stored.quantization.scale, scale)
            assert not stored.quantization.zeroPoint.any()

    shift = 0 if recipe in ("w8a16", "int8-symmetric") else 128
    tensors = [*file.inputs, *(file.operands(kind)[-1] for kind in file.kinds)]
    assert [grid_of(x) for x in tensors] == [(scale.item(), zero - shift) for _, scale, zero in found["activation"]]

    (scale, zero_point), limits = grid_of(file.inputs[0]), np.iinfo(activations)
    (result,) = file.run(np.clip(np.rint(IMAGES / scale) + zero_point, limits.min, limits.max).astype(activations))
    scale, zero_point = grid_of(file.outputs[0])
    assert np.abs(result.astype(int) - zero_point - np.rint(quantized(IMAGES) / scale)).max() <= 2


def test_unpacked_four_bit_weights_keep_their_integers(export):
    file, _ = export(quantized_cnn("w4a8"), pack=False)
    kernel = file.operands("DEPTHWISE_CONV_2D")[1]
    assert type_of(kernel) == "int8"
    np.testing.assert_array_equal(file.values(kernel).ravel(), trained(quantized_cnn("w4a8"))["weight"][1][0].ravel())


def test_unsigned_interface_has_the_trained_zero_points(export):
    file, report = export(quantized_cnn(), input_type=np.uint8, output_type="uint8", batch_size=64)
    first, *_, last = [(scale.item(), zero_point) for _, scale, zero_point in trained(quantized_cnn())["activation"]]
    assert [grid_of(file.inputs[0]), grid_of(file.outputs[0])] == [first, last]
    assert report.interface["image"] == {"dtype": "uint8", "scale": first[0], "zero_point": first[1]}
    assert list(file.inputs[0].shape) == [64, 8, 8, 1] and file.inputs[0].shapeSignature is None
    (result,) = file.run(np.clip(np.rint(IMAGES / first[0]) + first[1], 0, 255).astype(np.uint8))
    assert sqnr(quantized_cnn()(IMAGES), (result.astype(int) - last[1]) * last[0]) > 40


def test_float_model_exports_quietly(export, capfd):
    model, handlers = small_cnn(), list(logging.root.handlers)
    model(IMAGES)
    capfd.readouterr()
    file, _ = export(model)
    assert tuple(capfd.readouterr()) == ("", "")
    assert logging.root.handlers == handlers and not logging.root.manager.disable
    assert list(file.inputs[0].shapeSignature) == [-1, 8, 8, 1]
    assert_agrees(file, model, IMAGES, 100)
    start = np.frombuffer(file.content, np.uint8).ctypes.data
    assert {(buffer.data.ctypes.data - start) % 16 for buffer in file.model.buffers[1:]} == {0}


@pytest.mark.parametrize("as_dict", [False, True])
def test_names_and_order_are_those_of_keras(export, as_dict):
    z, a = keras.Input((3,), name="z"), keras.Input((3,), name="a")
    y, b = layers.Dense(2, name="y")(z), layers.Dense(4, name="b")(layers.Subtract()([z, a]))
    data = [normal(16, 3), 5 * normal(16, 3, seed=1)]
    model = keras.Model({"z": z, "a": a}, {"r": y, "s": b}) if as_dict else keras.Model([z, a], [y, b])
    data = dict(zip("za", data, strict=True)) if as_dict else data
    quantized = tfquant.quantize(as_if_trained(model), data)
    file, _ = export(quantized)
    signature, names = file.model.signatureDefs[0], "azrs" if as_dict else "zayb"
    assert [x.name.decode() for x in file.inputs + file.outputs] == list(names)
    assert [port.name.decode() for port in signature.inputs + signature.outputs] == list(names)
    assert_agrees(file, quantized, data)


@pytest.mark.parametrize("recipe", ["int8", pytest.param("w8a16", marks=pytest.mark.slow)])
def test_sequence_layers_run_on_integers_with_a_free_batch(export, recipe):
    tokens = keras.Input((6,), dtype="int32", name="tokens")
    x = layers.Conv1D(4, 3, padding="causal", dilation_rate=2, activation="relu")(layers.Embedding(9, 4)(tokens))
    x = layers.Concatenate()([x, layers.Dense(4, activation="swish")(x)])
    model = as_if_trained(keras.Model(tokens, layers.MultiHeadAttention(2, 3)(x, x)))
    data = np.random.default_rng(0).integers(0, 9, (32, 6), "int32")
    quantized = tfquant.quantize(model, data, recipe)
    file, report = export(quantized, allow_float=False)
    assert [type_of(x) for x in file.graph.tensors].count("float32") == 1
    assert not any("batch" in note.text for note in report.notes)
    assert_agrees(file, quantized, data, 35)


def test_recurrent_layers_fix_the_batch_and_store_integer_weights(export):
    model = chain((5, 3), layers.LSTM(4, return_sequences=True, name="lstm"), layers.GRU(4, name="gru"))
    quantized = tfquant.quantize(model, data := normal(16, 5, 3))
    file, report = export(quantized)
    assert {op.layer for op in report.float_ops} == {"lstm", "gru"}
    assert ["fixed at 1" in note.text for note in report.notes] == [True]
    tensors = [tensor for graph in file.model.subgraphs for tensor in graph.tensors]
    assert [type_of(x) for x in tensors if x.name.endswith(b"kernel")] == ["int8"] * 4
    assert_agrees(file, quantized, data[:1], 35)


def test_float_layers_are_named_and_can_be_refused(export, tmp_path):
    recipe = Recipe.preset("int8").with_rules(Rule(name="depthwise", skip=True))
    quantized = tfquant.quantize(small_cnn(), IMAGES, recipe)
    with pytest.raises(TfquantError, match=r"would run in float: depthwise \(DEPTHWISE_CONV_2D\)"):
        export(quantized, allow_float=False)
    assert list(tmp_path.iterdir()) == []
    file, report = export(quantized)
    assert {op.op for op in report.float_ops} == {"DEPTHWISE_CONV_2D"}
    assert [type_of(file.operands(kind)[1]) for kind in ("CONV_2D", "DEPTHWISE_CONV_2D")] == ["int8", "float32"]
    assert_agrees(file, quantized, IMAGES)


def test_pools_reach_a_grid_of_their_own(export):
    valid, same = (
        layers.AveragePooling2D((2, 3), (1, 2), name="valid"),
        layers.AveragePooling2D(3, 1, "same", name="same"),
    )
    x = keras.Input((8, 8, 1))
    rounded = tfquant.Quantizer()(x)
    model = keras.Model(x, [tfquant.Quantizer()(pool(rounded)) for pool in (valid, same)])
    tfquant.calibrate(model, IMAGES)
    file, report = export(model, allow_float=False)
    assert [note.layer for note in report.notes] == ["same"]
    for expected, actual, least_sqnr in zip(model(IMAGES), file.run(IMAGES), (50, 28), strict=True):
        assert sqnr(expected, actual) > least_sqnr


def test_what_the_kernels_round_differently_is_noted(export):
    model = chain((4,), layers.Dense(5, name="dense"), layers.Softmax(name="softmax"))
    recipe = Recipe.preset("int8-symmetric").with_rules(Rule(bias={"format": "int8", "scale": "float"}))
    quantized = tfquant.quantize(model, data := normal(32, 4), recipe)
    file, report = export(quantized, allow_float=False)
    notes = {note.layer: note.text for note in report.notes}
    assert "bias is rounded" in notes["dense"] and "prescribes" in notes["softmax"]
    assert_agrees(file, quantized, data, 30)


@pytest.mark.parametrize(
    ("rule", "message"),
    [
        (Rule(activation="uint4"), "activation in uint4.*int8, uint8, or int16"),
        (Rule(activation="uint16"), "activation in uint16.*without a zero point"),
        (Rule(activation={"rounding": "floor"}), "rounds its output by floor"),
        (Rule(weight="int10"), "dense has its weight in int10.*at most 8 bits"),
        (Rule(weight="uint8"), "dense has its weight in uint8"),
        (Rule(weight="float8_e4m3fn"), "dense has its weight in float8_e4m3fn"),
    ],
)
def test_formats_that_tflite_lacks_are_refused(export, rule, message):
    model = chain((4,), layers.Dense(2, name="dense"))
    with pytest.raises(TfquantError, match=message):
        export(tfquant.quantize(model, normal(8, 4), Recipe.preset("int8").with_rules(rule)))


def test_bad_options_are_refused(export):
    with pytest.raises(TfquantError, match=r"opset does not apply to \.tflite"):
        export(quantized_cnn(), opset=17)
    with pytest.raises(TfquantError, match="'image' was trained as int8, and int16 has another width"):
        export(quantized_cnn(), input_type="int16", batch_size=1)
    with pytest.raises(TfquantError, match="'dense' is not quantized"):
        export(chain((4,), layers.Dense(2, name="dense")), output_type="int8")


def test_missing_operator_is_named_by_layer(export):
    with pytest.raises(TfquantError, match="inverse uses MatrixInverse"):
        export(chain((4, 4), layers.Lambda(keras.ops.inv, name="inverse")))


@pytest.mark.slow
@pytest.mark.parametrize("recipe", ["int8", "w8a16"])
@pytest.mark.parametrize("name", sweep(CASES))
def test_layer(export, name, recipe):
    model, data = CASES[name].build()
    quantized = tfquant.quantize(as_if_trained(model), data, recipe)
    assert_agrees(export(quantized, batch_size=len(data))[0], quantized, data, 30)


@pytest.mark.slow
@pytest.mark.parametrize("build", sweep(STRUCTURES))
def test_structure(export, build):
    model, data = build()
    _, report = export(tfquant.quantize(as_if_trained(model), data), data=data)
    assert min(gap.sqnr for gap in report.gaps.values()) > 35


@pytest.mark.parametrize(
    ("shape", "make"),
    [
        ((128,), lambda: [layers.Dense(128, "relu")]),
        ((3, 128), lambda: [layers.Dense(128, "relu6")]),
        ((4, 4, 64), lambda: [layers.Conv2D(32, 3, activation="relu")]),
        ((128,), lambda: [layers.Dense(128), layers.BatchNormalization(), layers.ReLU()]),
        ((128,), lambda: [layers.Dense(128), layers.LayerNormalization(), layers.ReLU()]),
    ],
)
def test_a_large_float_kernel_with_a_zero_bias_keeps_its_relu(tmp_path, shape, make):
    model, x = keras.Sequential([keras.Input(shape), *make()]), normal(4, *shape)
    path = tfquant.export(model, tmp_path / "model.tflite", x).path
    np.testing.assert_allclose(tfquant.run(path, x), model(x), atol=1e-4)
