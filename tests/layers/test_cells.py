import keras
import ml_dtypes
import numpy as np
import pytest
import tensorflow as tf
from keras import layers

import tfquant
from tests.models import as_if_trained, normal
from tfquant import Recipe, Rule, TfquantError, TfquantWarning
from tfquant._internals import all_layers
from tfquant.layers import QuantizedCell

FAMILIES = ["matmul", "multiply", "sigmoid", "tanh"]
EXACT = Recipe([Rule(layer=FAMILIES, input="float32_ftz", gradient="float32_ftz")])
STOCHASTIC = {"format": "float8_e5m2", "rounding": "stochastic"}
X = normal(4, 3, 5)
pytestmark = pytest.mark.filterwarnings("ignore:.*was passed an input with a mask")


def model_of(*stack, batch_size=None):
    return as_if_trained(keras.Sequential([keras.Input((3, 5), batch_size=batch_size), *stack]))


def cells_in(model):
    return [layer for layer in all_layers(model) if isinstance(layer, QuantizedCell)]


def outputs_and_gradients(model, x):
    x = tf.constant(x)
    with tf.GradientTape() as tape:
        tape.watch(x)
        y = model(x, training=True)
        loss = tf.reduce_sum(y * normal(*y.shape, seed=1))
    return [y, *tape.gradient(loss, [x, *model.trainable_weights])]


def e5m2(x):
    return np.asarray(x, "float32").astype(ml_dtypes.float8_e5m2).astype("float32")


def sigmoid(x):
    return 1 / (1 + np.exp(-x))


LOOPS = {
    "simple": lambda: layers.SimpleRNN(4, dropout=0.3, recurrent_dropout=0.3, seed=1),
    "lstm": lambda: layers.LSTM(4, return_sequences=True, dropout=0.3, seed=1),
    "lstm with a mask per gate": lambda: layers.LSTM(4, dropout=0.3, recurrent_dropout=0.3, seed=1),
    "gru": lambda: layers.GRU(4, go_backwards=True, recurrent_dropout=0.3, seed=1),
    "gru that resets before": lambda: layers.GRU(4, reset_after=False, dropout=0.3, recurrent_dropout=0.3, seed=1),
    "gru without bias": lambda: layers.GRU(4, "relu", use_bias=False, reset_after=False, unroll=True),
    "bidirectional": lambda: layers.Bidirectional(layers.LSTM(4, return_sequences=True)),
    "stacked": lambda: layers.RNN([layers.GRUCell(4), layers.LSTMCell(2)]),
}


@pytest.mark.parametrize("kind", LOOPS)
def test_without_rounding_a_cell_trains_as_keras_does(kind):
    model, x = model_of(layers.Masking(), LOOPS[kind]()), X.copy()
    x[1, 2] = x[2, 1:] = 0
    quantized = tfquant.quantize(model, recipe=EXACT)
    assert cells_in(quantized) and not cells_in(model)
    for actual, expected in zip(outputs_and_gradients(quantized, x), outputs_and_gradients(model, x), strict=True):
        np.testing.assert_allclose(actual, expected, atol=2e-6)


def test_masks_and_states_pass_from_layer_to_layer():
    tokens = keras.Input((3,), dtype="int32")
    y, *state = layers.LSTM(4, return_sequences=True, return_state=True)(layers.Embedding(9, 5, mask_zero=True)(tokens))
    decoder = layers.LSTM(4)
    model = as_if_trained(keras.Model(tokens, decoder(y, initial_state=state) + decoder(y)))
    quantized = tfquant.quantize(model, recipe=EXACT.with_rules(Rule(layer="matmul", weight="float32_ftz")))
    x = np.array([[1, 2, 3], [4, 0, 0]])
    assert len(cells_in(quantized)) == 2
    np.testing.assert_allclose(quantized(x), model(x), atol=1e-6)


def test_a_stateful_layer_goes_on_from_its_state():
    model = model_of(layers.GRU(4, stateful=True), batch_size=4)
    model(X)
    quantized = tfquant.quantize(model, recipe=EXACT)
    for _ in range(2):
        np.testing.assert_allclose(quantized(X), model(X), atol=1e-6)


@pytest.mark.parametrize("family", FAMILIES)
def test_each_family_rounds_its_own_operands(family):
    model = model_of(layers.LSTM(4))
    kernel, recurrent_kernel, bias = model.get_weights()
    quantized = tfquant.quantize(model, recipe=Recipe([Rule(layer=family, input="float8_e5m2", weight="float8_e5m2")]))

    def operation(name, function):
        return lambda *operands: function(*(map(e5m2, operands) if name == family else operands))

    matmul, times, gate, tanh = map(operation, FAMILIES, [np.matmul, np.multiply, sigmoid, np.tanh])
    h = c = np.zeros((4, 4), "float32")
    for step in range(3):
        i, f, g, o = np.split(matmul(X[:, step], kernel) + matmul(h, recurrent_kernel) + bias, 4, axis=1)
        c = times(gate(f), c) + times(gate(i), tanh(g))
        h = times(gate(o), tanh(c))
    np.testing.assert_allclose(quantized(X), h, atol=1e-6)
    assert np.abs(model(X) - h).max() > 1e-3


@pytest.mark.parametrize("family", ["matmul", "tanh"])
def test_gradients_are_rounded_in_each_step(family):
    model = model_of(layers.SimpleRNN(4))
    kernel, recurrent_kernel, bias = model.get_weights()
    quantized = tfquant.quantize(model, recipe=Recipe([Rule(layer=family, gradient="float8_e5m2")]))
    states = [np.zeros((4, 4))]
    for step in range(3):
        states.append(np.tanh(X[:, step] @ kernel + states[-1] @ recurrent_kernel + bias))
    dh, expected = normal(4, 4, seed=1), np.zeros_like(X)
    for step in reversed(range(3)):
        slope = 1 - states[step + 1] ** 2
        dz = e5m2(dh) * slope if family == "tanh" else e5m2(dh * slope)
        expected[:, step], dh = dz @ kernel.T, dz @ recurrent_kernel.T
    np.testing.assert_allclose(outputs_and_gradients(quantized, X)[1], expected, atol=2e-6)


@pytest.mark.parametrize("preset", ["int8", "w4a4"])
def test_integer_presets_leave_the_cell_alone(preset):
    quantized = tfquant.quantize(model_of(layers.LSTM(4)), X, preset)
    assert not cells_in(quantized) and any(isinstance(layer, layers.LSTM) for layer in all_layers(quantized))


def test_rules_reach_a_cell_as_they_reach_other_layers():
    model = model_of(layers.SimpleRNN(4, name="loop"), layers.Dense(2))
    for rule in (Rule(layer="matmul", input="int8"), Rule(input="bfloat16")):
        assert cells_in(tfquant.quantize(model, X, Recipe([rule])))
    assert not cells_in(tfquant.quantize(model, X, Recipe.preset("fp8").with_rules(Rule(name="loop", skip=True))))
    with pytest.raises(TfquantError, match="matches no layer"):
        tfquant.quantize(model, recipe=Recipe([Rule(layer="sigmoid", input="bfloat16")]))


def test_a_cell_that_cannot_be_opened_is_reported():
    model = keras.Sequential([keras.Input((3, 5, 1)), layers.ConvLSTM1D(2, 3, name="frames")])
    with pytest.warns(TfquantWarning, match="frames: the operations inside its cell stay float"):
        tfquant.quantize(model, recipe=EXACT)


@pytest.mark.parametrize("suffix", [".keras", ".h5"])
def test_saving(suffix, tmp_path):
    model = model_of(layers.Bidirectional(layers.GRU(4, return_sequences=True)), layers.LSTM(2))
    quantized = tfquant.quantize(model, X, Recipe.preset("fp8").with_rules(Rule(layer="tanh", input=STOCHASTIC)))
    quantized.save(tmp_path / f"model{suffix}")
    loaded = tfquant.load(tmp_path / f"model{suffix}")
    assert [cell.families for cell in cells_in(loaded)] == [cell.families for cell in cells_in(quantized)]
    np.testing.assert_array_equal(loaded(X), quantized(X))
    assert np.abs(loaded(X) - model(X)).max() > 1e-3


@pytest.mark.parametrize(("jit_compile", "policy"), [(False, "float32"), (True, "float32"), (False, "mixed_bfloat16")])
@pytest.mark.slow
def test_fp8_trains_a_recurrent_model(jit_compile, policy):
    x = normal(64, 3, 5)
    model = keras.Sequential([keras.Input((3, 5)), layers.GRU(8, dropout=0.1, dtype=policy), layers.Dense(1)])
    recipe = Recipe.preset("fp8").with_rules(Rule(layer="tanh", input=STOCHASTIC, gradient=STOCHASTIC))
    quantized = tfquant.quantize(model, recipe=recipe)
    quantized.compile(keras.optimizers.Adam(0.03), "mse", jit_compile=jit_compile)
    quantized.fit(np.tile(x, (16, 1, 1)), np.tile(x[:, 0, 0], 16), batch_size=16, verbose=0)
    assert np.mean((quantized(x)[:, 0] - x[:, 0, 0]) ** 2) < 0.2 * x[:, 0, 0].var()
