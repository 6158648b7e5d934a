"""`load_weights` into `quantize(same architecture, recipe)`."""

from pathlib import Path

import keras
import numpy as np
import pytest
from keras import layers as L

import tfquant
from tests.models import as_if_trained, normal
from tfquant import Recipe, Rule, TfquantError, TfquantWarning

X, Y = normal(128, 6, 8), normal(128, 3, seed=1)


def architecture():
    """Keras numbers its layers anew each time."""
    x = keras.Input((6, 8))
    y = L.ReLU()(L.BatchNormalization()(L.Conv1D(8, 3)(x)))
    y = L.Dense(8)(keras.ops.sin(L.Dense(16)(y)) * np.float32([40] + [1] * 15))
    return keras.Model(x, L.Dense(3)(L.Flatten()(y)))


def trained_and_pruned():
    model = as_if_trained(architecture())
    middle, head = model.layers[-3].kernel, model.layers[-1].kernel
    middle.assign(middle / np.float32([40] + [1] * 15)[:, None])
    head.assign(head * (normal(*head.shape) > 0))
    return model


@pytest.mark.parametrize(
    ("preset", "name", "data"),
    [("w4a8", "q.weights.h5", None), ("int8-dynamic", "q.keras", None), ("int8-dynamic", "q.h5", 2 * X[:32])],
)
@pytest.mark.filterwarnings("ignore:Quantizing:tfquant.TfquantWarning")  # Of the sine, which stays float.
def test_a_fresh_architecture_computes_and_trains_as_the_saved_model(preset, name, data, tmp_path):
    model, recipe = trained_and_pruned(), Recipe.preset(preset).replace(repair=False)
    quantized, rebuilt = tfquant.quantize(model, X, recipe), tfquant.quantize(architecture(), data, recipe)
    (quantized.save_weights if "weights" in name else quantized.save)(tmp_path / name)
    rebuilt.load_weights(tmp_path / name)
    np.testing.assert_array_equal(rebuilt(X), quantized(X))
    for each in quantized, rebuilt:
        each.compile("adam", "mse")
        each.fit(X, Y, shuffle=False, verbose=0)
    np.testing.assert_array_equal(rebuilt(X), quantized(X))


def plain():
    return as_if_trained(keras.Sequential([keras.Input((8,)), L.Dense(8, name="hidden"), L.Dense(3, name="head")]))


@pytest.mark.parametrize("name", ["q.weights.h5", "q.h5"])
def test_other_bits_are_refused_although_the_shapes_fit(name, tmp_path):
    narrow = tfquant.quantize(plain(), X[:, 0], Recipe.preset("int8").with_rules(Rule(name="head", weight="int4")))
    (narrow.save_weights if "weights" in name else narrow.save)(tmp_path / name)
    other = tfquant.quantize(plain(), X[:, 1])
    before = other.get_weights()
    with pytest.raises(TfquantError, match=r'head \(Dense .* in int4.*head \(Dense .* in int7.*"weight": "int4"'):
        other.load_weights(tmp_path / name)
    assert all(map(np.array_equal, before, other.get_weights()))


def test_after_a_repair_the_error_gives_the_rules_that_make_it_load(tmp_path):
    def network():
        return keras.Sequential([keras.Input((8,)), L.Dense(8, name="wide"), L.Dense(3, name="head")])

    model, skew = as_if_trained(network()), np.float32([3000] + [1] * 7)
    model.get_layer("wide").kernel.assign(model.get_layer("wide").kernel * skew)
    model.get_layer("head").kernel.assign(model.get_layer("head").kernel / skew[:, None])
    recipe = Recipe.preset("int8").replace(equalize=False)
    with pytest.warns(TfquantWarning, match="repaired"):
        repaired = tfquant.quantize(model, X[:, 0], recipe)
    repaired.save_weights(tmp_path / "q.weights.h5")
    with pytest.raises(TfquantError, match="quantized otherwise") as caught:
        tfquant.quantize(network(), None, recipe).load_weights(tmp_path / "q.weights.h5")

    rules = str(caught.value).split("Add them to this one: ")[1].split(". A whole model")[0]
    rebuilt = tfquant.quantize(network(), None, recipe.with_rules(*Recipe.from_json(f'{{"rules": {rules}}}').rules))
    rebuilt.load_weights(tmp_path / "q.weights.h5")
    np.testing.assert_array_equal(rebuilt(X[:, 0]), repaired(X[:, 0]))


def test_a_float_checkpoint_is_refused_with_the_way_out(tmp_path):
    (model := plain()).save_weights(tmp_path / "float.weights.h5")
    with pytest.raises(TfquantError, match="load it into that model, and quantize afterwards"):
        tfquant.quantize(model, X[:, 0]).load_weights(tmp_path / "float.weights.h5")


def test_a_checkpoint_of_format_version_2_loads():
    from tests.models import small_cnn

    folder = Path(__file__).parents[1] / "stored/version2"
    rebuilt = tfquant.quantize(small_cnn(), None, Recipe.load(folder / "recipe.json"))
    rebuilt.load_weights(folder / "w4a4.keras")
    with np.load(folder / "outputs.npz") as arrays:
        np.testing.assert_allclose(rebuilt(arrays["w4a4.keras inputs"]), arrays["w4a4.keras outputs"], atol=1e-6)
