import keras
import numpy as np
import pytest
from keras import layers as L

import tfquant
from tests.models import as_if_trained, normal, run_onnx
from tfquant import QuantizeWrapper
from tfquant.ptq.weights import calibrate_weights


def test_the_simulation_is_integer_arithmetic():
    model, x = as_if_trained(keras.Sequential([keras.Input((6,)), L.Dense(5, name="dense")])), normal(200, 6)
    quantized = tfquant.quantize(model, x)
    _, entry, wrapper, output = quantized.operations
    (x_scale, x_zero), (y_scale, y_zero) = ((q.scale.numpy(), q.zero_point.numpy()) for q in (entry, output))
    w_scale = wrapper.weight_quantizers[0].scale.numpy()

    inputs = np.clip(np.rint(x / x_scale) + x_zero, 0, 255).astype(np.int32)
    weights = np.rint(wrapper.layer.kernel.numpy() / w_scale).astype(np.int32)
    bias = np.rint(wrapper.layer.bias.numpy() / (x_scale * w_scale)).astype(np.int32)
    sums = (inputs - int(x_zero)) @ weights + bias
    expected = np.clip(np.rint(sums * (x_scale * w_scale / y_scale)) + y_zero, 0, 255)

    np.testing.assert_array_equal(np.rint(quantized(x) / y_scale) + y_zero, expected)


def test_the_weight_scale_widens_until_the_bias_fits(tmp_path):
    model, x = keras.Sequential([keras.Input((4,)), L.Dense(2)]), normal(32, 4)
    model.set_weights([np.float32([[1e-9, 1]] * 4), np.float32([5, 0.1])])
    quantized = tfquant.quantize(model, x)
    tfquant.export(quantized, tmp_path / "model.onnx")
    for outputs in (quantized(x), run_onnx(tmp_path / "model.onnx", x)[0]):
        np.testing.assert_allclose(outputs[:, 0], 5, atol=0.05)


@pytest.mark.parametrize("gamma", [[1.5, -0.5, 2.0], [1.0, 0.0, 1.0]])
def test_a_live_norm_trains_as_the_float_pair_and_infers_folded(gamma):
    dense, norm, x = L.Dense(3), L.BatchNormalization(momentum=0.5), normal(32, 6)
    pair = as_if_trained(keras.Sequential([keras.Input((6,)), dense, norm]))
    norm.gamma.assign(gamma)
    twin = keras.models.clone_model(pair)
    twin.set_weights(pair.get_weights())
    wrapper = QuantizeWrapper(dense, "int16", norm=norm, live=True)

    np.testing.assert_allclose(wrapper(x, training=True), twin(x, training=True), atol=1e-3)
    calibrate_weights(wrapper)  # Tracked scales are a step behind the statistics, which here moved far.
    np.testing.assert_allclose(wrapper(x), twin(x), atol=1e-3)
    np.testing.assert_allclose(norm.moving_mean, twin.layers[1].moving_mean, atol=1e-3)


def test_it_wraps_a_layer_with_several_arguments_and_keeps_its_losses():
    attention = L.MultiHeadAttention(2, 3, activity_regularizer=keras.regularizers.L2(1.0))
    wrapper, x = QuantizeWrapper(attention, "int16"), normal(4, 5, 6)
    y = wrapper(x, x, use_causal_mask=True, training=True)
    losses = wrapper.losses
    np.testing.assert_allclose(y, attention(x, x, use_causal_mask=True), atol=1e-3)
    assert len(wrapper.weight_quantizers) == 4
    assert float(sum(losses)) == pytest.approx(float(sum(attention.losses)), rel=1e-3)
