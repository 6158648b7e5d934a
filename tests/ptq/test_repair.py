"""The check against the float model, and the repair of what fails it."""

import re

import keras
import numpy as np
import pytest
from keras import layers as L

import tfquant
from tests.models import as_if_trained, normal, small_cnn, sqnr
from tfquant import Recipe, Rule, TfquantWarning
from tfquant.diagnosis import sensitivity
from tfquant.graph import read_record
from tfquant.ptq.histogram import Histogram

X = normal(128, 8)


def cancelling(depth=0):
    """`loud` has one huge channel, which the next layer ignores. A GELU between keeps equalization away."""
    stack = [L.Dense(8, name="loud"), L.Activation("gelu", name="gelu"), L.Dense(4, name="deaf")]
    model = as_if_trained(
        keras.Sequential(
            [keras.Input((8,)), *(L.Dense(8, kernel_initializer="orthogonal") for _ in range(depth)), *stack]
        )
    )
    skew = np.float32([3000] + [1] * 7)
    stack[0].kernel.assign(stack[0].kernel * skew)
    stack[2].kernel.assign(stack[2].kernel / skew[:, None] ** 2)
    return model


@pytest.mark.parametrize(("depth", "data"), [(0, lambda: X), (0, lambda: iter([X])), (30, lambda: X)])
def test_the_tensors_to_blame_are_repaired_and_named(depth, data):
    model, test = cancelling(depth), 0.7 * normal(128, 8, seed=1)
    with pytest.warns(TfquantWarning, match=r"loud: repaired: its output stays float, which gains \d+"):
        quantized = tfquant.quantize(model, data())
    assert sqnr(model(test), quantized(test)) > (20 if depth else 28)
    assert read_record(quantized).recipe == Recipe.preset("int8")
    assert {note.layer for note in read_record(quantized).notes} <= {"loud", "gelu", "deaf"}


def test_without_repair_the_warning_has_the_figure_the_layer_and_a_rule_that_helps():
    model, recipe = cancelling(), Recipe.preset("int8").replace(repair=False)
    for _ in range(2):
        with pytest.warns(TfquantWarning, match=r"(loud|gelu) causes \d+% of the error; try Rule") as caught:
            quantized = tfquant.quantize(model, X, recipe)
        message = str(caught[0].message)
        assert float(re.search(r"is (-?[\d.]+) dB", message)[1]) == pytest.approx(sqnr(model(X), quantized(X)), abs=1)
        recipe = recipe.with_rules(*eval(f"[{message.split('; try ')[1]}]"))
        if "gelu" in str(recipe) and "loud" in str(recipe):
            break
    assert sqnr(model(X), tfquant.quantize(model, X, recipe)(X)) > 28


def test_a_layer_is_not_blamed_for_the_drift_that_its_bias_cancels():
    """One huge feature, which the layer ignores, rounds all the others to zero. Their means then go into the bias."""
    model = as_if_trained(keras.Sequential([keras.Input((8,), name="features"), L.Dense(4)]))
    model.layers[0].kernel.assign(model.layers[0].kernel * np.float32([0] + [1] * 7)[:, None])
    x = (1 + X / 2) * np.float32([3000] + [1] * 7)
    with pytest.warns(TfquantWarning, match=r"features causes (9[5-9]|100)% of the error"):
        tfquant.quantize(model, x, Recipe.preset("int8").replace(repair=False))


@pytest.mark.parametrize("activation", ["sigmoid", "relu"])
def test_false_alarms_are_found_where_the_float_model_gives_only_zeros(activation):
    """The alarm is for two readings that differ by 0.005, which is less than a step. They never do."""
    alarm = L.Dense(1, activation, name="alarm")
    model = keras.Sequential([keras.Input((2,), name="readings"), alarm])
    alarm.set_weights([np.float32([[1e5], [-1e5]]), np.float32([-500])])
    x = X[:, :1] + np.float32([0, 0.003]) * np.tanh(X[:, 1:3])
    assert not np.any(model(x))
    with pytest.warns(TfquantWarning, match="alarm: this output is not always zero.*readings causes"):
        assert np.any(tfquant.quantize(model, x, Recipe.preset("int8").replace(repair=False))(x))
    with pytest.warns(TfquantWarning, match="readings: repaired: its output stays float"):
        assert not np.any(tfquant.quantize(model, x)(x))


def test_a_target_without_float_is_warned_and_not_repaired():
    with pytest.warns(TfquantWarning, match="its SQNR against the float model") as caught:
        tfquant.quantize(cancelling(), X, "ryzen-ai")
    assert "repaired" not in str(caught[0].message)


def test_few_bits_are_widened():
    stack = [L.Dense(8), L.Dense(8, name="uneven"), L.Activation("gelu"), L.Dense(8), L.Dense(4)]
    model = as_if_trained(keras.Sequential([keras.Input((8,)), *stack]))
    skew = np.float32([60] + [1] * 7)
    stack[1].kernel.assign(stack[1].kernel * skew)
    stack[3].kernel.assign(stack[3].kernel / skew[:, None] ** 2)
    recipe = Recipe([Rule(weight="int8", activation="uint6")])
    with pytest.warns(TfquantWarning, match="uneven: repaired: its output gets 8 bits"):
        repaired = tfquant.quantize(model, X, recipe)
    # What a rule asks for by name stands.
    with pytest.warns(TfquantWarning, match="uneven causes") as caught:
        insisted = tfquant.quantize(model, X, recipe.with_rules(Rule(name="uneven", activation="uint6")))
    assert sqnr(model(X), repaired(X)) > sqnr(model(X), insisted(X)) + 4
    assert "uneven: repaired: its output" not in str(caught[0].message)


def test_uneven_inputs_are_rescaled():
    units = np.float32([1e3, 1, 1, 1, 1e-2, 1, 1, 1])
    model = as_if_trained(keras.Sequential([keras.Input((8,), name="x"), L.Dense(4)]))
    model.layers[0].kernel.assign(model.layers[0].kernel / units[:, None])
    with pytest.warns(TfquantWarning, match="x: repaired: its channels are rescaled"):
        quantized = tfquant.quantize(model, X * units)
    assert sqnr(model(X * units), quantized(X * units)) > 30
    assert [layer.kind for layer in tfquant.inspect(quantized).layers][-1] == "Dense"


def test_one_loud_row_of_a_table():
    model = keras.Sequential([keras.Input((4,), dtype="int32"), L.Embedding(20, 8, name="table"), L.Dense(3)])
    model = as_if_trained(model)
    model.set_weights([normal(20, 8) * np.float32([[1000]] + [[1]] * 19), *model.get_weights()[1:]])
    ids = np.random.default_rng(0).integers(1, 20, (64, 4))
    with pytest.warns(TfquantWarning, match="table: repaired"):
        assert sqnr(model(ids), tfquant.quantize(model, ids)(ids)) > 30


@pytest.mark.parametrize("index", [3, 200])
def test_a_sample_that_alone_sets_a_range_is_named_and_does_no_harm(index):
    model, clean = as_if_trained(keras.Sequential([keras.Input((8,), name="x"), L.Dense(4)])), normal(256, 8)
    dirty = clean.copy()
    dirty[index] = 5000
    with pytest.warns(TfquantWarning, match=f"calibration sample {index} alone sets its range"):
        assert sqnr(model(clean), tfquant.quantize(model, dirty)(clean)) > 30


def test_a_healthy_model_is_left_alone_and_remembers_its_figure(tmp_path):
    model, x = small_cnn(), normal(64, 8, 8, 1)
    quantized = tfquant.quantize(model, x)
    np.testing.assert_array_equal(
        quantized(x), tfquant.quantize(model, x, Recipe.preset("int8").replace(repair=False))(x)
    )
    quantized.save(tmp_path / "model.h5")
    figure = read_record(tfquant.load(tmp_path / "model.h5")).check.sqnrs["classifier"]
    assert figure == pytest.approx(sqnr(model(x), quantized(x)), abs=0.3)
    assert f"{figure:.1f} dB" in str(tfquant.export(tmp_path / "model.h5", tmp_path / "model.onnx"))


def test_scales_per_token_are_offered_where_they_would_do_much_better():
    model = keras.Sequential([keras.Input((6, 8)), L.Dense(8, "relu", False), L.LayerNormalization(), L.Dense(8)])
    x = normal(64, 6, 8) * np.float32([[100], [1], [1], [1], [1], [1]])
    with pytest.warns(TfquantWarning, match="int8-dynamic"):
        tfquant.quantize(as_if_trained(model), x, Recipe.preset("int8").replace(repair=False))
    assert sqnr(model(x), tfquant.quantize(model, x, "int8-dynamic")(x)) > 30


def test_estimated_sensitivities_agree_with_measured_ones(monkeypatch):
    model, x = small_cnn(), normal(256, 8, 8, 1)
    quantized = tfquant.quantize(model, x)
    measured = tfquant.compare(model, quantized, x)
    monkeypatch.setattr(sensitivity, "_MOST_RUNS", 0)
    monkeypatch.setattr(sensitivity, "_MEASURED_AGAIN", 0)
    for exact, estimated in zip(measured.layers, tfquant.compare(model, quantized, x).layers, strict=True):
        for pair in ((exact.weights, estimated.weights), (exact.activations, estimated.activations)):
            assert not pair[0] or pair[1].output_sqnr == pytest.approx(pair[0].output_sqnr, abs=1.5)


@pytest.mark.parametrize("preset", ["int8", "w4a8", "ryzen-ai"])
@pytest.mark.parametrize(
    "x",
    [X + 3000, np.ones_like(X), 0 * X, X[:1], np.repeat(X[:, :1], 8, 1), X * 1e-25, X * 1e18],
    ids=["offset", "constant", "zero", "one sample", "copies", "tiny", "huge"],
)
@pytest.mark.filterwarnings("ignore::tfquant.TfquantWarning")
def test_singular_statistics_give_a_finite_model(x, preset):
    dead = L.Dense(8, "relu", bias_initializer=keras.initializers.Constant(-1e30))
    inputs = keras.Input((8,))
    model = keras.Model(inputs, L.Dense(4)(L.Dense(8)(inputs) + L.Dense(8)(dead(inputs))))
    quantized = tfquant.quantize(model, x, preset)
    assert all(np.isfinite(value).all() for value in (quantized(x), *quantized.get_weights()))


@pytest.mark.parametrize("channels", [88, 17 * 11])
def test_a_histogram_sees_every_channel(channels):
    histogram = Histogram()
    histogram.add(np.tile(np.arange(channels, dtype="float32"), (8, 1024, 1)))
    values, counts = histogram.points()
    assert len(values) == channels
    assert np.ptp(counts) < 0.02 * counts.mean()


def test_a_models_own_random_numbers_are_not_taken_for_rounding_error():
    x = keras.Input((8,))
    model = keras.Model(x, L.Dense(4)(L.GaussianNoise(0.5)(L.Dense(8)(x), training=True)))
    with pytest.warns(TfquantWarning, match="draws random numbers") as caught:
        tfquant.quantize(model, normal(128, 8))
    assert "repaired" not in str(caught[0].message) and "try Rule" not in str(caught[0].message)


def test_a_model_with_nothing_to_quantize_is_named():
    with pytest.warns(TfquantWarning, match="quantizes nothing in it, so all weights stay float: norm"):
        tfquant.quantize(keras.Sequential([keras.Input((8,)), L.LayerNormalization(name="norm")]), normal(32, 8))


@pytest.mark.parametrize("preset", ["int8", "w8a8"])
def test_the_stored_figure_is_that_of_the_model_with_its_corrected_biases(preset):
    model, images = small_cnn(), normal(64, 8, 8, 1)
    quantized = tfquant.quantize(model, images, preset)
    (figure,) = read_record(quantized).check.sqnrs.values()
    assert figure == pytest.approx(sqnr(model(images), quantized(images)), abs=0.01)
