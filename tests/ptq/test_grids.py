"""Scales per token, group and row, with GPTQ and SmoothQuant."""

import keras
import numpy as np
import pytest
from keras import layers as L

import tfquant
from tests.models import as_if_trained, normal, sqnr
from tfquant import Quantizer, Recipe, Rule, TfquantError
from tfquant.layers import Smoothing

GROUPS = {"format": "uint4", "granularity": "group", "group_size": 8}


def correlated(seed):
    return normal(128, 6, 20, seed=seed) @ (np.eye(20) + 0.5 * normal(20, 20, seed=9)).astype("float32")


def dense():
    return as_if_trained(keras.Sequential([keras.Input((6, 20)), L.Dense(7, name="dense")]))


@pytest.mark.parametrize(("granularity", "axes"), [("token", 2), ("sample", (1, 2)), ("tensor", None)])
def test_a_dynamic_scale_follows_the_largest_magnitude(granularity, axes):
    x = normal(3, 5, 7) * np.exp(2 * normal(3, 5, 1, seed=1))
    layer = Quantizer({"format": "int8_narrow", "scale": "dynamic", "granularity": granularity})
    scale = np.abs(x).max(axes, keepdims=True) / np.float32(127)
    np.testing.assert_array_equal(Quantizer.from_config(layer.get_config())(x), np.rint(x / scale) * scale)


def test_each_group_of_inputs_has_its_own_scale_and_zero_point(tmp_path):
    model = dense()
    quantized = tfquant.quantize(model, recipe=Recipe([Rule(weight={**GROUPS, "calibration": "minmax"})]))
    expected = []
    for group in np.split(model.layers[0].kernel.numpy(), [8, 16]):
        low, high = np.minimum(group.min(0), 0), np.maximum(group.max(0), 0)
        scale = (high - low) / 15
        zero_point = np.rint(-low / scale)
        expected.append((np.clip(np.rint(group / scale) + zero_point, 0, 15) - zero_point) * scale)
    x = correlated(0)
    quantized.save(tmp_path / "model.h5")
    actual = tfquant.load(tmp_path / "model.h5")(x)
    np.testing.assert_allclose(actual, x @ np.concatenate(expected) + model.layers[0].bias.numpy(), atol=1e-4)
    assert tfquant.inspect(quantized).bytes == 20 * 7 // 2 + 3 * 7 * (4 + 1) + 7 * 4
    entry = tfquant.dump(quantized, None, tmp_path, weights_only=True)["weights"][0]
    assert (entry["block"], entry["scale_shape"]) == ([8, 1], [3, 7])


@pytest.mark.parametrize("weight", [GROUPS, "block8_int4", "mxfp4"], ids=str)
def test_gptq_helps_groups_and_block_formats_on_unseen_data(weight):
    model, recipe, x = dense(), Recipe([Rule(weight=weight)], correct_bias=False), correlated(1)
    plain, gptq = (tfquant.quantize(model, correlated(0), recipe.replace(compensate=on)) for on in (False, True))
    assert sqnr(model(x), gptq(x)) > sqnr(model(x), plain(x)) + 1


def test_a_block_formats_scales_are_counted():
    assert tfquant.inspect(dense(), Recipe([Rule(weight="block8_pow2_int4")])).bytes == 20 * 7 // 2 + 3 * 7 + 7 * 4


def test_each_row_of_a_table_has_its_own_scale():
    model = keras.Sequential([keras.Input((), dtype="int32"), L.Embedding(2, 64)])
    model.set_weights([normal(2, 64) * np.float32([[1], [1e-4]])])
    ids = np.int32([1])
    assert sqnr(model(ids), tfquant.quantize(model, recipe="int8-dynamic")(ids)) > 40


@pytest.mark.parametrize("residual", [False, True])
def test_smoothquant_moves_outlier_channels_into_the_weights(residual, tmp_path):
    x, norm, products = keras.Input((6, 20)), L.LayerNormalization(), [L.Dense(20), L.Dense(20)]
    normed = norm(x)
    model = as_if_trained(keras.Model(x, [*(product(normed) for product in products), *[normed] * residual]))
    skew = np.float32([60] + [1] * 19)
    for variable, factor in ((norm.gamma, skew), (norm.beta, skew), *((p.kernel, 1 / skew[:, None]) for p in products)):
        variable.assign(variable * factor)
    recipe, test = Recipe.preset("int8-dynamic").replace(repair=False), correlated(1)
    smoothed = tfquant.quantize(model, correlated(0), recipe)
    plain = tfquant.quantize(model, recipe=recipe)
    assert any(isinstance(layer, Smoothing) and not layer.is_idle for layer in smoothed.operations) == residual
    smoothed.save(tmp_path / "model.keras")
    reached = sqnr(model(test)[0], tfquant.load(tmp_path / "model.keras")(test)[0])
    assert reached > sqnr(model(test)[0], plain(test)[0]) + 15
    result = tfquant.compare(model, smoothed, test)
    assert min(layer.accumulated_sqnr for layer in result.layers) > reached - 2


@pytest.mark.parametrize("preset", ["int8-dynamic", "int4-groups"])
@pytest.mark.slow
def test_the_presets_train(preset):
    model = as_if_trained(keras.Sequential([keras.Input((6, 40)), L.Dense(40, "gelu"), L.Dense(3)]))
    x, y = normal(64, 6, 40), normal(64, 6, 40)[..., :3]
    quantized = tfquant.quantize(model, x, preset)
    quantized.compile(keras.optimizers.Adam(0.02), "mse")
    assert quantized.fit(x, y, epochs=40, batch_size=64, verbose=0).history["loss"][-1] < 0.1


@pytest.mark.parametrize(
    ("settings", "word"),
    [({"granularity": "token"}, "dynamic"), ({"granularity": "group"}, "Only weights"), ({"group_size": 0}, "whole")],
)
def test_impossible_settings_are_refused(settings, word):
    with pytest.raises(TfquantError, match=word):
        Quantizer({"format": "int8", **settings})
