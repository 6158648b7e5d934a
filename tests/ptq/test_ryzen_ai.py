"""The preset, judged on the exported file: its scales against AMD's limits, and its outputs in onnxruntime."""

from collections import defaultdict
from fractions import Fraction

import keras
import numpy as np
import onnx
import onnxruntime
import pytest
from keras import layers

import tfquant
from tests.models import as_if_trained, normal, small_cnn
from tfquant import Recipe, Rule, TfquantWarning
from tfquant.graph import quantizers_in, read_record
from tfquant.targets.ryzen_ai.layers import NpuHardSigmoid, pool_factor

IMAGES = normal(32, 8, 8, 1)
Q, DQ = "QuantizeLinear", "DequantizeLinear"


def every_operator():
    image = keras.Input((8, 8, 1), name="image")
    x = layers.LeakyReLU(0.1, name="leaky")(layers.Conv2D(4, 3, padding="same")(image))
    swish = layers.Conv2D(4, 1, activation="swish", name="swish")(x)
    hard = layers.Activation("hard_silu", name="hard_swish")(layers.DepthwiseConv2D(3, padding="same")(x))
    x = layers.ReLU(6)(layers.Add()([swish, hard]))
    gate = layers.Multiply()([x, layers.ReLU(6)(layers.Conv2D(4, 1)(x) + 3.0) * (1 / 6)])
    x = layers.Concatenate()([gate, layers.Activation("hard_sigmoid", name="gate")(x), layers.Conv2D(2, 1)(x)])
    x = layers.MaxPooling2D(2, 1)(layers.AveragePooling2D(3, 1, name="average")(x))
    x = layers.GlobalAveragePooling2D(name="pool")(layers.Conv2D(8, 1, activation="relu")(x))
    return as_if_trained(keras.Model(image, layers.Dense(5)(x)))


def lopsided():
    """Tiny kernels beside large biases, a tiny bias, and a sum and a concatenation of very unlike tensors."""
    image = keras.Input((8, 8, 1), name="image")
    large, faint, small, gated = (layers.Conv2D(4, 1, name=name) for name in ("large", "faint", "small", "gated"))
    x = layers.Concatenate()([layers.Add()([large(image), small(image)]), layers.LeakyReLU(0.1)(faint(image))])
    x = layers.Concatenate()([x, layers.Activation("sigmoid")(gated(image))])
    model = as_if_trained(keras.Model(image, layers.Dense(5)(layers.Flatten()(x))))
    for layer, factors in ((large, (4, 1e-7)), (faint, (1e-6, 10)), (small, (1e-4, 1e-4)), (gated, (1e3, 1))):
        layer.set_weights([weight * factor for weight, factor in zip(layer.get_weights(), factors, strict=True)])
    return model


def broken_limits(path):
    """The nodes that break a limit of AMD's position refiner. Asserts the rest of what AMD documents."""
    model = onnx.load(path)
    constants = {tensor.name: onnx.numpy_helper.to_array(tensor) for tensor in model.graph.initializer}
    makers, readers = {node.output[0]: node for node in model.graph.node}, defaultdict(list)
    assert [(item.domain, item.version) for item in model.opset_import] == [("", 17)]
    for value in model.graph.input:
        shape = [dimension.dim_value for dimension in value.type.tensor_type.shape.dim]
        assert shape[0] == 1 and all(shape)
    for node in model.graph.node:
        for name in node.input:
            readers[name].append(node)
        if node.op_type in (Q, DQ):
            scale, zero_point = (constants[name] for name in node.input[1:])
            assert scale.shape == () and np.frexp(scale)[0] == 0.5
            is_weight = node.input[0] in constants
            assert (zero_point.dtype, zero_point) == ((np.int8, 0) if is_weight else (np.uint8, 128))
            assert node.op_type == Q or is_weight or makers[node.input[0]].op_type == Q

    def position(node):
        return -int(np.log2(constants[node.input[1]]))

    broken = []
    for node in model.graph.node:
        kind, sources = node.op_type, [makers.get(name) for name in node.input]
        if kind not in ("Conv", "Gemm", "Add", "Mul", "HardSigmoid", "Concat") and "Pool" not in kind:
            continue
        if kind == "Mul" and node.input[1] in constants:
            assert sources[0].op_type in ("HardSigmoid", "AveragePool", "GlobalAveragePool")
            continue
        assert {source and source.op_type for source in sources} == {DQ}
        after, between = readers[node.output[0]][0], []
        while after.op_type != Q:
            between.append(after.op_type)
            (after,) = readers[after.output[0]]
        assert set(between) <= {"Relu", "Clip", "LeakyRelu", "Mul"}
        ins, o = list(map(position, sources)), position(after)
        if kind in ("Conv", "Gemm"):
            i, w, *bias = ins
            least = 0 if "LeakyRelu" in between else min(0, w + i - o - 16)
            holds = 0 <= w + i - o <= 16 and all(least <= w + i - b <= 15 for b in bias)
        elif kind == "Add":
            holds = max(ins) - min(ins) <= 7 and -7 <= min(ins) - o <= 25
        elif kind == "Mul":
            factors = [makers.get(makers[source.input[0]].input[0]) for source in sources]
            is_swish = any(factor.op_type == "Mul" and factor.input[1] in constants for factor in factors)
            holds = 0 <= sum(ins) - o <= (15 if is_swish else 32)
        elif kind == "HardSigmoid":
            holds = 0 <= ins[0] <= 15 and 7 <= o <= 14 + ins[0]
        else:
            holds = set(ins) == {o}
        broken += [] if holds else [node.name]
    return broken


def run_file(path, images):
    session = onnxruntime.InferenceSession(path)
    return np.concatenate([session.run(None, {"image": image[None]})[0] for image in images])


@pytest.mark.filterwarnings("ignore:(?s).*the NPU's")
def test_every_operator_is_noted_and_exported_exactly(tmp_path):
    quantized = tfquant.quantize(every_operator(), IMAGES, "ryzen-ai")
    noted = {note.layer for note in read_record(quantized).notes}
    assert noted >= {"leaky", "swish_silu_sigmoid", "hard_swish", "gate", "average", "pool"}
    quantized.save(tmp_path / "quantized.h5")
    tfquant.export(tmp_path / "quantized.h5", tmp_path / "model.onnx", allow_float=False)
    assert broken_limits(tmp_path / "model.onnx") == []
    nodes = onnx.load(tmp_path / "model.onnx").graph.node
    assert sum(node.op_type == "HardSigmoid" for node in nodes) == 4
    assert [node.attribute[0].f for node in nodes if node.op_type == "LeakyRelu"] == [26 / 256]
    images = normal(200, 8, 8, 1, seed=1)
    np.testing.assert_array_equal(run_file(tmp_path / "model.onnx", images), quantized(images))


@pytest.mark.filterwarnings("ignore:(?s).*the NPU's")
def test_a_model_that_forces_the_limits(tmp_path, monkeypatch):
    model = lopsided()
    with pytest.warns(TfquantWarning, match="faint: its weight scale goes from"):
        quantized = tfquant.quantize(model, IMAGES, "ryzen-ai")
    with pytest.warns(TfquantWarning, match="small: its activation scale goes from"):
        statistics = tfquant.calibrate(quantized, IMAGES)
    assert statistics["small"].scale == statistics["large"].scale / 2**7
    assert len(tfquant.export(quantized, tmp_path / "model.onnx").notes) == len(read_record(quantized).notes)
    assert broken_limits(tmp_path / "model.onnx") == []
    np.testing.assert_array_equal(run_file(tmp_path / "model.onnx", IMAGES), quantized(IMAGES))

    monkeypatch.setattr("tfquant.targets.ryzen_ai.limits._limits", lambda graph: [])
    tfquant.export(tfquant.quantize(model, IMAGES, "ryzen-ai"), tmp_path / "unlimited.onnx")
    kinds = {name.split("/")[1].split("_")[0] for name in broken_limits(tmp_path / "unlimited.onnx")}
    assert kinds == {"Conv", "Add", "HardSigmoid"}


@pytest.mark.slow
def test_limits_hold_after_training_and_the_model_stays_as_it_is(tmp_path):
    quantized = tfquant.quantize(small_cnn(), IMAGES, "ryzen-ai")
    quantized.compile(keras.optimizers.Adam(0.05), keras.losses.SparseCategoricalCrossentropy(from_logits=True))
    quantized.fit(IMAGES, np.arange(32) % 10, batch_size=4, epochs=3, verbose=0)
    assert all(quantizer.log_gain.numpy() for quantizer in quantizers_in(quantized))
    tfquant.export(quantized, tmp_path / "model.onnx")
    assert broken_limits(tmp_path / "model.onnx") == []
    np.testing.assert_array_equal(run_file(tmp_path / "model.onnx", IMAGES), quantized(IMAGES))

    quantized.get_layer("conv1").weight_quantizers[0].log_gain.assign(-12.0)
    before = quantized.get_weights()
    with pytest.warns(TfquantWarning, match="conv1: its weight scale"):
        report = tfquant.export(quantized, tmp_path / "model.onnx")
    assert any("shift limits" in note.text for note in report.notes)
    assert broken_limits(tmp_path / "model.onnx") == []
    with pytest.warns(TfquantWarning, match="conv1: its weight scale"):
        assert any("shift limits" in note["text"] for note in tfquant.dump(quantized, IMAGES, tmp_path)["notes"])
    assert all(map(np.array_equal, before, quantized.get_weights()))


@pytest.mark.parametrize(
    ("window", "reciprocal"),
    [
        ((3, 3), "7/64"),
        ((5, 5), "10/256"),
        ((7, 7), "21/1024"),
        ((2, 4), "1/8"),
        ((25, 5), "1/125"),
        ((9, 9), "101/8192"),
    ],
)
def test_pool_factors(window, reciprocal):
    assert pool_factor(*window) == Fraction(reciprocal) * window[0] * window[1]


@pytest.mark.filterwarnings("ignore:(?s).*the NPU's")
def test_bare_operations_and_shared_layers_are_replaced():
    image, pool = keras.Input((8, 8, 1)), layers.AveragePooling2D(3, 1)
    x = keras.ops.hard_silu(keras.ops.leaky_relu(pool(pool(image)), 0.1))
    model = keras.Model(image, keras.ops.mean(x[:, :3, :3], (1, 2)))
    x = np.asarray(pool(pool(4 * IMAGES))) * (63 / 64) ** 2
    x = np.maximum(x, x * 26 / 256)
    expected = (x * np.clip(x + 3, 0, 6) * 2731 / 16384)[:, :3, :3].sum((1, 2)) * 7 / 64
    uncalibrated = tfquant.quantize(model, None, "ryzen-ai")
    # Only the hard sigmoid, whose range is fixed, rounds yet.
    np.testing.assert_allclose(uncalibrated(4 * IMAGES), expected, atol=np.abs(x).max() / 256)
    assert np.abs(model(4 * IMAGES) - expected).max() > np.abs(x).max() / 256


def test_hard_sigmoid_and_long_pools():
    np.testing.assert_array_equal(NpuHardSigmoid()(np.float32([-4, 1, 5])), np.float32([0, 4, 6]) * 2731 / 16384)
    assert pool_factor(300, 300) == 1


@pytest.mark.filterwarnings("ignore:(?s).*the NPU's")
def test_what_stays_float(tmp_path):
    stack = [layers.Dense(4), layers.LeakyReLU(0.3, name="steep"), layers.Dense(4, activation="sigmoid", name="gate")]
    model = keras.Sequential([keras.Input((4,)), *stack, layers.Dense(3), layers.Softmax(name="softmax")])
    recipe = Recipe.preset("ryzen-ai").with_rules(Rule(layer="sigmoid", skip=True))
    report = tfquant.export(tfquant.quantize(as_if_trained(model), normal(16, 4), recipe), tmp_path / "model.onnx")
    assert [note.layer for note in report.notes] == ["steep"]
    assert ("softmax", "Softmax") in report.float_ops
    nodes = onnx.load(tmp_path / "model.onnx").graph.node
    assert [node.attribute[0].f for node in nodes if node.op_type == "LeakyRelu"] == [77 / 256]
    assert "steep" not in dict(report.float_ops)
    kinds = {node.op_type for node in nodes}
    assert "Sigmoid" in kinds and "HardSigmoid" not in kinds
    assert broken_limits(tmp_path / "model.onnx") == []


def test_a_pool_gets_the_range_that_suits_its_output():
    """Rare peaks set the input's range, and hardly matter to the average."""
    data = np.abs(normal(64, 16, 16, 4)) / 2
    data[::4, 0, 0, 0] = 14
    model = keras.Sequential([keras.Input((16, 16, 4)), layers.GlobalAveragePooling2D()])
    by_input = Recipe.preset("ryzen-ai").with_rules(Rule(activation={"calibration": "minmax"}))
    errors = [np.std(tfquant.quantize(model, data, r)(data) - model(data)) for r in ("ryzen-ai", by_input)]
    assert errors[0] < 0.7 * errors[1]


def test_the_kernel_makes_up_for_a_coarse_bias():
    data = np.abs(normal(256, 32))
    model = keras.Sequential([keras.Input((32,)), layers.Dense(16)])
    model.layers[0].bias.assign(np.linspace(-20, 20, 16))
    recipe = Recipe.preset("ryzen-ai").with_rules(Rule(activation="float32"))
    recipes = (recipe, recipe.replace(compensate=False))
    shifts = [np.abs(np.mean(tfquant.quantize(model, data, r)(data) - model(data), 0)).mean() for r in recipes]
    assert shifts[0] < shifts[1] / 5
