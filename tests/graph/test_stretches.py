"""Tensors that 8 linear bits would ruin stay float by placement alone, so repair is off here."""

import keras
import numpy as np
import pytest
from keras import layers as L
from keras import ops

import tfquant
from tests.models import as_if_trained, normal, sqnr
from tfquant import Quantizer, Recipe, Rule

PLAIN = Recipe.preset("int8").replace(repair=False)
CAUSAL = np.triu(np.ones((5, 5), "float32"), 1)
TOKENS = normal(64, 5, 8)
MEANS, DEVIATIONS = np.float32([3e4, -70, 0.2]), np.float32([5e3, 2, 0.01])


def rounded(model):
    return {names[0] for layer in model.operations if isinstance(layer, Quantizer) for names in layer.sources}


def attend(x, mask):
    query, key, value = (L.Dense(8)(x) for _ in range(3))
    return ops.matmul(ops.softmax(mask(ops.matmul(query, ops.swapaxes(key, 1, 2)) / 3)), value)


@pytest.mark.parametrize("with_data", [True, False])
@pytest.mark.parametrize(
    "mask",
    [
        lambda scores: scores - 1e4 * CAUSAL,
        lambda scores: (scores + np.where(CAUSAL > 0, -np.inf, 0).astype("float32")) * 0.5,
        lambda scores: scores + -100 * CAUSAL,
        lambda scores: ops.where(CAUSAL > 0, -1e9, scores) + 1,
    ],
    ids=["subtracted", "infinite", "small", "where"],
)
@pytest.mark.filterwarnings("ignore:(?s).*no runtime has an integer Where")
def test_constant_masks(mask, with_data):
    x = keras.Input((5, 8))
    model = as_if_trained(keras.Model(x, attend(x, mask)))
    quantized = tfquant.quantize(model, TOKENS if with_data else None, PLAIN)
    quantized(TOKENS, training=not with_data)
    assert sqnr(model(TOKENS), quantized(TOKENS)) > 28


@pytest.mark.parametrize("fill", [None, -1e9, -np.inf])
def test_masks_that_are_inputs(fill):
    x, given = keras.Input((5, 8)), keras.Input((1, 5))
    bias = (1 - given) * -1e9 if fill is None else given
    model = as_if_trained(keras.Model([x, given], attend(x, lambda scores: L.Add()([scores, bias]))))
    visible = np.arange(5) <= np.arange(64)[:, None, None] % 5
    data = [TOKENS, np.float32(visible if fill is None else np.where(visible, 0, fill))]
    assert sqnr(model(data), tfquant.quantize(model, data, PLAIN)(data)) > 28


def test_a_float_stretch_has_no_rounding_inside():
    x = keras.Input((5, 8), name="x")
    y = L.Dense(8, name="first")(x)
    y = L.LayerNormalization()(L.Add()([y, x]))
    y = L.Activation("softplus", name="end")(L.Multiply()([y, L.UnitNormalization()(y)]) * 2)
    model = as_if_trained(keras.Model(x, L.Dense(2, name="last")(y)))
    assert rounded(tfquant.quantize(model, TOKENS)) == {"x", "first", "end", "last"}
    reasons = {layer.kind: layer.float_reason for layer in tfquant.inspect(model).layers}
    assert "only a float operation needs its result" in reasons["Add"]


def test_a_rule_can_insist_on_rounding_there():
    layers = [L.LayerNormalization(name="norm"), L.UnitNormalization(), L.Dense(2)]
    model = keras.Sequential([keras.Input((8,), name="x"), *layers])
    assert rounded(tfquant.quantize(model)).isdisjoint({"x", "norm"})
    assert rounded(tfquant.quantize(model, recipe=PLAIN.with_rules(Rule(name="norm", activation="uint8")))) > {
        "x",
        "norm",
    }
    assert "x" in rounded(tfquant.quantize(model, recipe=PLAIN.with_rules(Rule(name="x", activation="uint8"))))


@pytest.mark.filterwarnings("ignore:(?s).*no runtime has an integer")
def test_the_logarithm_of_a_softmax_is_finite():
    x = keras.Input((8,))
    probabilities = L.Softmax()(L.Dense(6, kernel_initializer=keras.initializers.RandomNormal(stddev=2))(x))
    model = as_if_trained(keras.Model(x, [ops.log(probabilities), probabilities]))
    data = normal(128, 8)
    assert sqnr(model(data)[0], tfquant.quantize(model, data, PLAIN)(data)[0]) > 30


def test_whatever_leads_to_an_index_is_exact():
    x = keras.Input((4,))
    shifted = x * 2 + 3
    model = keras.Model(x, [L.Embedding(2100, 4)(L.Reshape((2, 2))(shifted + 1)), L.Dense(2)(shifted)])
    ids = np.random.default_rng(0).integers(0, 1000, (64, 4)).astype("float32")
    assert sqnr(model(ids)[0], tfquant.quantize(model, ids, PLAIN)(ids)[0]) > 35


@pytest.mark.parametrize(
    "scale",
    [
        lambda x: x * (1 / DEVIATIONS) - MEANS / DEVIATIONS,
        lambda x: L.Concatenate()([(x[:, i : i + 1] - float(MEANS[i])) / float(DEVIATIONS[i]) for i in range(3)]),
        lambda x: L.Normalization(mean=MEANS, variance=DEVIATIONS**2)(L.Concatenate()([x[:, :1], x[:, 1:]])),
    ],
    ids=["arrays", "columns", "joined"],
)
@pytest.mark.filterwarnings("ignore:(?s).*differ too much")
def test_raw_features_are_scaled_before_they_are_rounded(scale):
    x, data = keras.Input((3,)), normal(128, 3) * DEVIATIONS + MEANS
    model = as_if_trained(keras.Model(x, L.Dense(2)(scale(x))))
    assert sqnr(model(data), tfquant.quantize(model, data, PLAIN)(data)) > 30


def test_pixels_are_still_scaled_on_integers():
    x = keras.Input((4, 4, 3), name="x")
    model = keras.Model(x, L.Conv2D(2, 1)(x / 127.5 - 1))
    assert "x" in rounded(tfquant.quantize(model, np.random.default_rng(0).integers(0, 256, (16, 4, 4, 3))))


@pytest.mark.parametrize(("units", "activation", "bias"), [(500, "softmax", 0), (1, "sigmoid", -7)])
def test_small_probabilities_survive(units, activation, bias):
    head = L.Dense(units, activation, bias_initializer=keras.initializers.Constant(bias))
    model, x = keras.Sequential([keras.Input((8,)), head]), normal(128, 8)
    np.testing.assert_allclose(tfquant.quantize(model, x, PLAIN)(x), model(x), rtol=0.35)


def test_long_attention_keeps_its_tail():
    x = keras.Input((None, 8))
    model, data = as_if_trained(keras.Model(x, L.MultiHeadAttention(2, 4)(x, x))), 2 * normal(4, 600, 8)
    assert sqnr(model(data), tfquant.quantize(model, data, PLAIN)(data)) > 28
