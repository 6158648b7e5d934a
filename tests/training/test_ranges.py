"""What training does to ranges: they give way to what the loss needs, and to nothing else."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers as L

import tfquant
from tests.models import as_if_trained, normal, sqnr
from tfquant import Quantizer, Recipe, Rule, TfquantWarning
from tfquant.graph import quantizers_in

X = normal(128, 4)


def network(head=None, **options):
    return keras.Sequential([keras.Input((4,)), L.Dense(16, "relu", **options), head or L.Dense(2, **options)])


def error_after_training(model, x, y, steps=150):
    model.compile(keras.optimizers.Adam(0.03), "mse")
    model.fit(tf.data.Dataset.from_tensors((x, y)).repeat(steps), shuffle=False, verbose=0)
    return float(np.mean(np.square(model(x) - y)) / np.var(y))


@pytest.mark.parametrize(
    ("build", "gain", "preset"),
    [
        (lambda: as_if_trained(network(L.Dense(2, use_bias=False, kernel_initializer="zeros"))), 1, "int8"),
        (lambda: network(use_bias=False), 20, "int8"),
        (lambda: as_if_trained(network()), -20, "int8"),
        (lambda: as_if_trained(network()), 20, "w4a8"),
        (lambda: as_if_trained(network()), 20, "int8-symmetric"),
        (lambda: as_if_trained(network()), 20, "ryzen-ai"),
    ],
    ids=["zero head", "no biases", "larger", "larger with 4 bits", "larger and symmetric", "larger with powers of two"],
)
def test_it_learns_what_the_float_model_learns(build, gain, preset):
    model, y = build(), gain * X[:, :2]
    quantized = tfquant.quantize(model, X, preset)
    assert error_after_training(quantized, X, y) < error_after_training(model, X, y) + 0.01


def twins_after(model, calibration, x, y, optimizer, epochs=8, recipe="int8"):
    """The float and the quantized model, trained alike on data in its given order."""
    twins = model, tfquant.quantize(model, calibration, recipe)
    for each in twins:
        each.compile(optimizer(), "mse")
        each.fit(x, y, epochs=epochs, shuffle=False, verbose=0)
    return twins


OPTIMIZERS = {
    "Adam": lambda: keras.optimizers.Adam(1e-5),
    "SGD": lambda: keras.optimizers.SGD(0.05),
    "AdamW": lambda: keras.optimizers.AdamW(1e-4, weight_decay=0.1),
}
MANY = normal(1024, 4, seed=1)


@pytest.mark.parametrize("optimizer", OPTIMIZERS.values(), ids=OPTIMIZERS)
@pytest.mark.parametrize("fault", ["quiet end", "huge last row"])
def test_a_good_model_stays_good(fault, optimizer):
    model, x = as_if_trained(network()), MANY.copy()
    x[128:] *= 0.01 if fault == "quiet end" else 1
    y = np.asarray(model(x))
    x[-1] *= 1000 if fault == "huge last row" else 1
    wanted, quantized = model(X), tfquant.quantize(model, MANY)
    before = sqnr(wanted, quantized(X))
    quantized.compile(optimizer(), "mse")
    quantized.fit(x, y, epochs=3, shuffle=False, verbose=0)
    # In a step of SGD, a weight moves by the clipped row's error. The float model would diverge.
    floor = 10 if (fault, optimizer) == ("huge last row", OPTIMIZERS["SGD"]) else before - 4
    assert sqnr(wanted, quantized(X)) > floor


@pytest.mark.parametrize("calibration", [None, MANY / 20], ids=["no data", "quiet data"])
@pytest.mark.parametrize("optimizer", ["Adam", "SGD"])
def test_ranges_widen_to_the_training_data_at_any_learning_rate(calibration, optimizer):
    model, x = as_if_trained(network()), np.concatenate([MANY / 100, MANY])
    wanted = model(X)
    _, quantized = twins_after(model, calibration, x, model(x), OPTIMIZERS[optimizer])
    assert sqnr(wanted, quantized(X)) > 28


def test_training_data_that_cannot_be_sampled_is_reported_once():
    """Keras cuts the fractions off these ids, where calibration refuses them."""
    model = keras.Sequential([keras.Input((1,), dtype="int32"), L.Embedding(8, 4), L.Flatten(), L.Dense(2)], name="ids")
    quantized, ids = tfquant.quantize(model), np.arange(256)[:, None] % 8 + 0.5
    quantized.compile("adam", "mse")
    with pytest.warns(TfquantWarning, match="ranges of 'ids' may clip.*cannot hold the data's value") as caught:
        quantized.fit(ids, normal(256, 2), batch_size=2, epochs=3, verbose=0)
    assert sum("may clip" in str(each.message) for each in caught) == 1


@pytest.mark.parametrize("gain", [0.01, -300])
@pytest.mark.parametrize("preset", ["int8", "w4a8"])
def test_a_head_that_starts_at_zero_learns_targets_of_any_size(gain, preset):
    model = keras.Sequential([keras.Input((4,)), L.Dense(2, kernel_initializer="zeros")])
    y = gain * (MANY[:, :2] + 1)
    _, quantized = twins_after(model, X, MANY, y, OPTIMIZERS["SGD"], recipe=preset)
    assert sqnr(y, quantized(MANY)) > 28


@pytest.mark.parametrize("weight", ["int8", "int4", {"format": "uint4", "granularity": "tensor"}], ids=str)
def test_weights_that_do_not_move_keep_their_integers(weight):
    quantized = tfquant.quantize(as_if_trained(network()), X, Recipe([Rule(weight=weight)]))
    before = quantized(X)
    quantized.compile(keras.optimizers.SGD(0.0), "mse")
    quantized.fit(X, X[:, :2], verbose=0)
    np.testing.assert_array_equal(quantized(X), before)


def test_a_widened_range_never_narrows_and_adds_no_trainable_weight():
    model = as_if_trained(network())
    recipe = Recipe.preset("int8").with_rules(Rule(activation={"update": "widened"}))
    quantized = tfquant.quantize(model, X, recipe)
    assert len(quantized.trainable_weights) == len(model.trainable_weights)
    before = [float(quantizer.scale) for quantizer in quantizers_in(quantized) if quantizer.role == "activation"]
    assert error_after_training(quantized, X, 20 * X[:, :2]) < 0.01
    after = [float(quantizer.scale) for quantizer in quantizers_in(quantized) if quantizer.role == "activation"]
    assert all(np.greater_equal(after, before))


@pytest.mark.parametrize("preset", ["int8", "w4a8", "ryzen-ai", "int4-groups"])
@pytest.mark.parametrize("factor", [7, 1 / 50])
def test_calibrate_follows_weights_that_have_changed(preset, factor):
    model = as_if_trained(network())
    quantized = tfquant.quantize(model, X, preset)
    before = sqnr(model(X), quantized(X))
    for each in model, quantized:
        for variable in [weight for weight in each.weights if weight.name in ("kernel", "bias")][-2:]:
            variable.assign(variable * factor)
    tfquant.calibrate(quantized, X)
    assert sqnr(model(X), quantized(X)) > before - 6


def test_calibrate_holds_a_single_weight_that_has_grown():
    model = as_if_trained(keras.Sequential([keras.Input((4,)), L.Dense(2)]))
    recipe = Recipe.preset("int8").with_rules(Rule(weight={"update": "fixed"}))
    quantized = tfquant.quantize(model, X, recipe)
    for each in model, quantized:
        kernel = next(weight for weight in each.weights if weight.name == "kernel")
        kernel.assign(tf.tensor_scatter_nd_update(kernel.value, [[1, 1]], [-9.0]))
    tfquant.calibrate(quantized, X)
    assert sqnr(model(X), quantized(X)) > 30


@pytest.mark.parametrize("jit_compile", [False, True])
def test_a_fixed_range_stays_and_warns_once_unless_compiled(jit_compile, recwarn):
    model = as_if_trained(keras.Sequential([keras.Input((4,)), L.Dense(2, name="head")]))
    quantized = tfquant.quantize(
        model, X, Recipe.preset("int8").with_rules(Rule(name="head", activation={"update": "fixed"}))
    )
    output = quantized.operations[-1]
    scale = output.scale.numpy()
    quantized.compile(keras.optimizers.Adam(0.1), "mse", jit_compile=jit_compile)
    quantized.fit(X, 50 * X[:, :2], epochs=10, verbose=0)
    messages = [str(each.message) for each in recwarn if each.category is TfquantWarning]
    assert [message.split(" clips")[0] for message in messages] == ["head: its fixed range"] * (not jit_compile)
    assert output.scale.numpy() == scale


@pytest.mark.parametrize("activation", ["relu", "relu6"])
@pytest.mark.parametrize(
    "precision", ["int8", "float8_e4m3fn", {"format": "uint8", "scale": "power_of_two"}, None], ids=str
)
def test_a_quantizer_applies_its_activation_on_any_grid(precision, activation):
    model = keras.Sequential([keras.Input((4,)), Quantizer(precision, activation=activation)])
    tfquant.calibrate(model, 4 * X)
    np.testing.assert_allclose(model(4 * X), getattr(tf.nn, activation)(4 * X), atol=0.06, rtol=0.07)
    assert np.min(model(4 * X)) == 0
