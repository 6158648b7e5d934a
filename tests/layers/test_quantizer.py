import keras
import numpy as np
import pytest
import tensorflow as tf
from hypothesis import given, settings
from hypothesis import strategies as st
from onnx import helper
from onnx.reference import ReferenceEvaluator

import tfquant
from tests.models import normal
from tfquant import Quantizer
from tfquant.layers import grid_for_range
from tfquant.recipe import complete


def on_grid(precision, scale, zero_point=None, **options):
    quantizer = Quantizer(precision, **options)
    quantizer.build((None,))
    quantizer.set_grid(scale, zero_point)
    return quantizer


@pytest.mark.parametrize("zero_point", [0, 3, 128])
def test_rounds_as_onnx_does_ties_included(zero_point):
    x = np.concatenate([np.arange(-300, 300, dtype="float32") * 0.125, normal(100) * 20])
    nodes = [
        helper.make_node("QuantizeLinear", ["x", "s", "z"], ["q"]),
        helper.make_node("DequantizeLinear", ["q", "s", "z"], ["y"]),
    ]
    values = [helper.make_empty_tensor_value_info(name) for name in "xszy"]
    oracle = ReferenceEvaluator(helper.make_model(helper.make_graph(nodes, "qdq", values[:3], values[3:])))
    (expected,) = oracle.run(None, {"x": x, "s": np.float32(0.25), "z": np.uint8(zero_point)})

    quantizer = on_grid("uint8", 0.25, zero_point)
    np.testing.assert_array_equal(quantizer(x), expected)
    training = tf.function(lambda x: quantizer(x, training=True), [tf.TensorSpec([None])])
    np.testing.assert_array_equal(training(x), expected)


@settings(max_examples=40, deadline=None, derandomize=True)
@given(st.integers(2, 16), st.booleans(), st.floats(-100, 100, width=32), st.floats(0, 100, width=32))
def test_a_grid_covers_its_range_and_holds_zero(bits, signed, low, width):
    grid = grid_for_range(complete(f"{'' if signed else 'u'}int{bits}", "activation"), low, low + width)
    x = np.append(np.linspace(low, low + width, 50), 0).astype("float32")
    rounded = grid.round(x).numpy()
    assert float(grid.scale) > 0
    assert rounded[-1] == 0
    assert np.abs(rounded - x).max() <= float(grid.scale) * 0.51


def test_gradients_are_clipped_and_the_scale_learns_as_in_lsq():
    quantizer = on_grid({"format": "uint2", "update": "learned"}, 0.5, 1)  # -0.5, 0, 0.5, 1
    x = tf.constant([-2.0, 0.1, 0.7, 3.0])
    with tf.GradientTape() as tape:
        tape.watch(x)
        y = tf.reduce_sum(quantizer(x, training=True))
    for_x, for_gain = tape.gradient(y, [x, quantizer.log_gain])
    assert for_x.numpy().tolist() == [0, 1, 1, 0]
    assert float(for_gain) == pytest.approx((-0.5 + (0 - 0.1) + (0.5 - 0.7) + 1) / (1 + 1**2), rel=1e-4)


def test_each_scale_of_a_weight_gets_its_own_gradient():
    quantizer = Quantizer({"format": "int3", "update": "learned"}, role="weight", axes=[-1])
    x, scale = tf.constant([[0.625, -1.5], [5, -10]]), np.float32([[0.5, 2]])
    quantizer.build(x.shape)
    quantizer.set_grid(scale)
    with tf.GradientTape() as tape:
        y = quantizer(x)
    # Inside the range it is round(x/s) - x/s, and outside it the limit.
    lsq = np.float32([-0.25 + 3 * 3, 2 * -0.25 + 4 * -4])
    found = tape.gradient(y, quantizer.log_gain, tf.constant([[1.0, 2], [3, 4]]))
    np.testing.assert_allclose(found, lsq * scale / (1 + (4.5 * scale) ** 2), rtol=1e-4)


def test_a_learned_power_of_two_stays_one():
    quantizer = on_grid({"format": "int8", "scale": "power_of_two", "update": "learned"}, 0.25)
    for gain, scale in ((0.3, 0.25), (0.4, 0.5), (-1.2, 0.0625)):
        quantizer.log_gain.assign(gain)
        assert float(quantizer.grid().scale) == scale


def test_an_absorbed_relu6_never_passes_six():
    quantizer = on_grid({"format": "uint4", "update": "learned"}, 0.4, 0, activation="relu6")
    quantizer.log_gain.assign(1.0)
    np.testing.assert_allclose(quantizer(np.float32([-1, 9])), [0, 6])


def test_placed_by_hand_it_changes_nothing_until_it_has_a_range(tmp_path):
    dense = tfquant.QuantizeWrapper(keras.layers.Dense(3), weight="int4")
    model, x = keras.Sequential([keras.Input((6,)), Quantizer("uint8", name="entry"), dense]), normal(64, 6)
    np.testing.assert_array_equal(model(x), dense.layer(x))
    with pytest.raises(tfquant.TfquantError, match="not calibrated"):
        tfquant.export(model, tmp_path / "model.onnx")

    assert tfquant.calibrate(model, x)["entry"].max == x.max()
    columns = dense.quantized_weights(None, False)[0][0].numpy() / dense.weight_quantizers[0].scale.numpy()
    np.testing.assert_allclose(columns, np.clip(np.rint(columns), -8, 7), atol=1e-5)
    assert tfquant.export(model, tmp_path / "model.onnx").gaps[dense.name].sqnr > 100


def test_a_newer_format_version_is_refused(tmp_path, monkeypatch):
    model = keras.Sequential([keras.Input((6,)), Quantizer()])
    with monkeypatch.context() as patch:
        patch.setattr("tfquant.layers.base.FORMAT_VERSION", 99)
        model.save(tmp_path / "future.keras")
        model.save(tmp_path / "future.h5")
    for name in ("future.keras", "future.h5"):
        with pytest.raises(tfquant.TfquantError, match=r"newer tfquant.*Upgrade"):
            tfquant.load(tmp_path / name)


@pytest.mark.parametrize("format", ["uint8", "int8_narrow", "int4", "uint2", "int16"])
@pytest.mark.parametrize("scale", ["float", "power_of_two"])
def test_grids_in_numpy_are_those_of_tensorflow_bit_for_bit(format, scale):
    precision = complete({"format": format, "scale": scale}, "activation")
    random = np.random.default_rng(0)
    sizes = 10.0 ** random.uniform(-8, 8, (200, 1))
    low, high = np.float32(random.normal(size=(2, 200, 1)) * sizes)
    arrays, tensors = grid_for_range(precision, low, high), grid_for_range(precision, tf.constant(low), high)
    np.testing.assert_array_equal(arrays.scale, tensors.scale)
    np.testing.assert_array_equal(arrays.zero_point, tensors.zero_point)

    ties = np.arange(-20, 20, 0.5) * arrays.scale
    values = np.float32(np.hstack([ties, random.normal(size=(200, 50)) * sizes, sizes * [np.inf, -np.inf]]))
    np.testing.assert_array_equal(arrays.rounded(values), tensors.round(values))
