import keras
import numpy as np
import pytest
from keras import layers

import tfquant
from tests.models import as_if_trained, normal, sqnr
from tfquant import Recipe, Rule
from tfquant._internals import all_layers
from tfquant.layers import QuantizedCell

X = normal(32, 4, 5)


def recipe(format):
    return Recipe.preset("int8").with_rules(Rule(layer="cell", activation=format))


def model_of(*stack):
    return as_if_trained(keras.Sequential([keras.Input((None, 5)), *stack]))


def cell_in(model):
    return next(layer for layer in all_layers(model) if isinstance(layer, QuantizedCell))


def test_every_result_of_an_lstm_step_is_rounded():
    model = model_of(layers.LSTM(4, return_sequences=True))
    quantized = tfquant.quantize(model, X, Recipe([Rule(layer="cell", activation="int6")]))
    kernel, recurrent_kernel, bias = model.get_weights()
    scales = {name: np.float32(quantizer.grid().scale) for name, quantizer in cell_in(quantized).quantizers.items()}

    def on(name, x):
        return np.clip(np.rint(x / scales[name]), -32, 31) * scales[name]

    h = c = np.zeros((len(X), 4), "float32")
    expected = []
    for x in X.transpose(1, 0, 2):
        z = on(
            "sum", on("input_product", on("input", x) @ kernel + bias) + on("recurrent_product", h @ recurrent_kernel)
        )
        i, f, g, o = np.split(z, 4, axis=1)
        i, f, o = (on("input_gate", 1 / (1 + np.exp(-gate))) for gate in (i, f, o))
        c = on("carry", on("kept", f * c) + on("added", i * on("candidate", np.tanh(g))))
        expected.append(h := on("state", o * on("squashed", np.tanh(c))))
    assert scales["input_gate"] == scales["candidate"] == 1 / 32
    assert np.isclose(quantized(X), np.stack(expected, 1), atol=1e-6).mean() > 0.99


def test_a_sixteen_bit_state_outgrows_its_calibration():
    model = model_of(layers.SimpleRNN(1, activation=None, use_bias=False))
    model.set_weights([np.full((5, 1), 0.2), np.ones((1, 1))])
    quantized = tfquant.quantize(model, np.ones((2, 4, 5)), Recipe([Rule(layer="cell", activation="int16")]))
    np.testing.assert_allclose(quantized(np.ones((1, 12, 5))), 12, rtol=1e-3)


@pytest.mark.slow
def test_fit_finds_the_ranges_and_learns():
    keras.utils.set_random_seed(0)
    x = normal(64, 4, 5)
    y = x[:, 0, :1] + x[:, 2, 1:2]
    model = keras.Sequential([keras.Input((4, 5)), layers.GRU(8), layers.Dense(1)])
    quantized = tfquant.quantize(model, recipe=Recipe([Rule(layer="cell", activation="int16")]))
    quantized.compile(keras.optimizers.Adam(0.03), "mse")
    quantized.fit(np.tile(x, (24, 1, 1)), np.tile(y, (24, 1)), batch_size=16, verbose=0)
    assert all(quantizer.is_calibrated for quantizer in cell_in(quantized).quantizers.values())
    assert np.mean((quantized(x) - y) ** 2) < 0.1 * y.var()


@pytest.mark.parametrize("suffix", [".keras", ".h5"])
def test_saving(suffix, tmp_path):
    model = model_of(layers.Bidirectional(layers.GRU(4, return_sequences=True), merge_mode="mul"), layers.LSTM(2))
    quantized = tfquant.quantize(model, X, recipe("int16"))
    quantized.save(tmp_path / f"model{suffix}")
    np.testing.assert_array_equal(tfquant.load(tmp_path / f"model{suffix}")(X), quantized(X))
    assert 25 < sqnr(model(X), quantized(X)) < 60


def test_compare_sees_the_error_of_a_cell():
    model = model_of(layers.GRU(4, name="loop"), layers.Dense(2))
    assert tfquant.compare(model, tfquant.quantize(model, X, recipe("uint4")), X).worst[0].name == "loop"
