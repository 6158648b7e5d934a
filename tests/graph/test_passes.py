"""Tracing and the passes must not change what the float model computes."""

import keras
import numpy as np
import pytest
from keras import layers as L

import tfquant
from tests.layer_cases import CASES
from tests.models import as_if_trained, normal, small_cnn
from tests.structure_cases import STRUCTURES, Block, Subclassed, tokens
from tfquant import Recipe, TfquantError, TfquantWarning
from tfquant.passes import prepare

BUILDERS = {name: case.build for name, case in CASES.items()} | {build.__name__: build for build in STRUCTURES}


def assert_same_outputs(model, data):
    graph = prepare(as_if_trained(model), Recipe(), data)
    expected = keras.tree.flatten(model(data, training=False))
    for actual, reference in zip(graph.run(keras.tree.flatten(data)), expected, strict=True):
        np.testing.assert_allclose(actual, reference, atol=2e-5)


@pytest.mark.parametrize("name", BUILDERS)
def test_outputs_stay_the_same(name):
    assert_same_outputs(*BUILDERS[name]())


@pytest.mark.parametrize("options", [{}, {"dropout": 0.1}, {"value_dim": 5, "output_shape": 7}, {"use_bias": False}])
@pytest.mark.parametrize("call", [{}, {"use_causal_mask": True}, {"return_attention_scores": True}])
def test_attention_keeps_its_masks(options, call):
    ids, allowed = keras.Input((7,), dtype="int32"), keras.Input((7, 7), dtype="bool")
    x = L.Embedding(20, 4, mask_zero=True)(ids)
    y = L.MultiHeadAttention(2, 3, **options)(x, L.Dense(4)(x), attention_mask=allowed, **call)
    outputs = [*keras.tree.flatten(y), L.GlobalAveragePooling1D()(keras.tree.flatten(y)[0])]
    assert_same_outputs(keras.Model([ids, allowed], outputs), [tokens(4, 7), normal(4, 7, 7) > -0.5])


@pytest.mark.parametrize("name", [name for name in CASES if "Conv" in name and "LSTM" not in name] + ["Dense"])
def test_batch_norm_is_folded_after_every_linear_layer(name):
    model, _ = CASES[name].build()
    layers = [node.layer for node in prepare(model, Recipe()).nodes]
    assert not any(isinstance(layer, L.BatchNormalization | tfquant.layers.ChannelScale) for layer in layers)


def test_a_batch_norm_is_not_folded_into_a_layer_that_others_read():
    x = keras.Input((6,))
    y = L.Dense(4)(x)
    assert_same_outputs(keras.Model(x, L.Add()([L.BatchNormalization()(y), y])), normal(8, 6))


def test_raw_features_of_unlike_scales_are_normalized_before_they_are_quantized():
    x = normal(256, 3) * np.float32([0.01, 1, 1000])
    normalization = L.Normalization(name="standardize")
    normalization.adapt(x)
    model = keras.Sequential([keras.Input((3,)), normalization, L.Dense(4)])
    with pytest.warns(TfquantWarning, match="standardize: stays float, since its input's channels differ"):
        np.testing.assert_allclose(tfquant.quantize(model, x)(x), model(x), atol=0.15)


def test_a_subclassed_model_is_opened_and_keeps_its_dropout():
    x = normal(32, 6)
    quantized = tfquant.quantize(Subclassed(), x)
    assert sum(isinstance(layer, tfquant.QuantizeWrapper) for layer in quantized.operations) == 2
    np.testing.assert_array_equal(quantized(x), quantized(x))
    assert np.mean(quantized(x, training=True) != quantized(x, training=True)) > 0.5


class Branching(Block):
    def call(self, x, training=None):
        return self.inner(x) * 2 if training else self.inner(x)


def test_what_cannot_be_opened_still_gets_quantized_weights():
    model, x = keras.Sequential([keras.Input((6,)), Branching(L.Dense(3))]), normal(32, 6)
    with pytest.warns(TfquantWarning, match=r"only the weights.*different things in training.*keras\.ops"):
        quantized = tfquant.quantize(model, x)
    assert 0 < np.abs(quantized(x, training=True) - model(x, training=True)).max() < 0.1


@pytest.mark.filterwarnings("ignore:(?s).*reads the weights of another layer")
def test_sharing_and_ties_are_kept():
    for build in STRUCTURES[2:4]:
        model, data = build()
        weights = [x for x in tfquant.quantize(model, data).trainable_weights if x.name != "log_gain"]
    assert len(weights) == len(model.trainable_weights)


def test_the_callers_model_is_untouched():
    model = small_cnn()
    config, weights = model.to_json(), model.get_weights()
    tfquant.quantize(model, normal(16, 8, 8, 1), "w4a8")
    assert model.to_json() == config
    assert all(np.array_equal(*pair) for pair in zip(weights, model.get_weights(), strict=True))


def test_quantizing_twice_and_deep_nesting_are_refused():
    with pytest.raises(TfquantError, match="already quantized"):
        tfquant.quantize(tfquant.quantize(small_cnn()))
    model = L.Dense(2)
    for _ in range(35):
        model = keras.Sequential([keras.Input((2,)), model])
    with pytest.raises(TfquantError, match="nested more than 32 deep"):
        tfquant.quantize(model)
