"""With default settings the quantized model learns what the float one does."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers as L

import tfquant
from tests.models import as_if_trained, normal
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
    ],
    ids=["zero head", "no biases", "larger", "larger with 4 bits", "larger and symmetric"],
)
def test_it_learns_what_the_float_model_learns(build, gain, preset):
    model, y = build(), gain * X[:, :2]
    quantized = tfquant.quantize(model, X, preset)
    assert error_after_training(quantized, X, y) < error_after_training(model, X, y) + 0.01


def test_a_range_narrows_when_the_values_have_shrunk():
    model = keras.Sequential([keras.Input((4,)), Quantizer(track=False, adapt=True)])
    tfquant.calibrate(model, X)
    for _ in range(12):
        model(X / 1000, training=True)
    assert np.abs(model(X / 1000) - X / 1000).max() < np.ptp(X / 1000) / 16


def test_ranges_that_fit_stay_as_calibrated():
    model = as_if_trained(network())
    quantized = tfquant.quantize(model, X)
    before = [quantizer.scale.numpy() for quantizer in quantizers_in(quantized) if quantizer.has_range]
    quantized.compile(keras.optimizers.Adam(1e-4), "mse")
    quantized.fit(0.7 * normal(512, 4, seed=1), model(0.7 * normal(512, 4, seed=1)), batch_size=256, verbose=0)
    after = [quantizer.scale.numpy() for quantizer in quantizers_in(quantized) if quantizer.has_range]
    assert all(map(np.array_equal, before, after))


@pytest.mark.parametrize("jit_compile", [False, True])
def test_a_fixed_range_stays_and_warns_once_unless_compiled(jit_compile, recwarn):
    model = as_if_trained(keras.Sequential([keras.Input((4,)), L.Dense(2, name="head")]))
    quantized = tfquant.quantize(
        model, X, Recipe.preset("int8").with_rules(Rule(name="head", activation={"update": "fixed"}))
    )
    scale = quantized.get_layer("head").scale.numpy()
    quantized.compile(keras.optimizers.Adam(0.1), "mse", jit_compile=jit_compile)
    quantized.fit(X, 50 * X[:, :2], epochs=10, verbose=0)
    messages = [str(each.message) for each in recwarn if each.category is TfquantWarning]
    assert [message.split(" clips")[0] for message in messages] == ["head: its fixed range"] * (not jit_compile)
    assert quantized.get_layer("head").scale.numpy() == scale


@pytest.mark.parametrize("activation", ["relu", "relu6"])
@pytest.mark.parametrize(
    "precision", ["int8", "float8_e4m3fn", {"format": "uint8", "scale": "power_of_two"}, None], ids=str
)
def test_a_quantizer_applies_its_activation_on_any_grid(precision, activation):
    model = keras.Sequential([keras.Input((4,)), Quantizer(precision, activation=activation)])
    tfquant.calibrate(model, 4 * X)
    np.testing.assert_allclose(model(4 * X), getattr(tf.nn, activation)(4 * X), atol=0.06, rtol=0.07)
    assert np.min(model(4 * X)) == 0


@pytest.mark.parametrize(
    "tail",
    [
        lambda: [L.Dense(6, "softmax")],
        lambda: [L.Dense(6, "softmax"), L.Reshape((1, 6))],
        lambda: [L.Dense(1, "sigmoid")],
    ],
    ids=["softmax", "reshaped", "sigmoid"],
)
def test_distillation_knows_probabilities_from_logits(tail):
    teacher, other = (keras.Sequential([keras.Input((4,)), *tail()]) for _ in range(2))
    student = tfquant.quantize(other, X, Recipe([Rule(weight="float16", activation="float16")]))
    trainer = tfquant.distill(student, teacher, loss="kl", temperature=1)
    trainer.compile(keras.optimizers.SGD(0.0))
    p, q = (np.asarray(model(X)) for model in (teacher, other))
    p, q = (np.concatenate([each, 1 - each], -1) if each.shape[-1] == 1 else each for each in (p, q))
    expected = (p * np.log(p / q)).sum(-1).mean()
    assert trainer.fit(X, batch_size=128, verbose=0).history["loss"][0] == pytest.approx(expected, rel=0.02)


def test_distillation_without_a_loss_has_no_dropout():
    model = keras.Sequential([keras.Input((4,)), L.Dense(16), L.Dropout(0.5, name="dropout"), L.Dense(2)])
    quantized = tfquant.quantize(model, X)
    trainer = tfquant.distill(quantized, model)
    trainer.compile(keras.optimizers.SGD(0.0))
    assert trainer.train_on_batch(X) < 1e-2 * np.mean(np.square(model(X)))
    assert quantized.get_layer("dropout").rate == 0.5
