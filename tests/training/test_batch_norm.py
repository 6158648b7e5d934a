"""When batch norms are live, and the statistics that `fit` leaves them with."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers as L

import tfquant
from tests.models import as_if_trained, normal
from tfquant import QuantizeWrapper, Recipe, Rule

# Sorted, so that neither the first batches nor the last are typical.
X = 3 * normal(512, 6) + np.linspace(-2, 6, 512, dtype="float32")[:, None]
Y = normal(512, 4, seed=1)


def network():
    return as_if_trained(keras.Sequential([keras.Input((6,)), L.Dense(4), L.BatchNormalization(momentum=0.999)]))


def wrapper_of(model):
    (wrapper,) = [layer for layer in tfquant._internals.all_layers(model) if isinstance(layer, QuantizeWrapper)]
    return wrapper


def generator():
    while True:
        yield from ((X[start::16], Y[start::16]) for start in range(16))


SOURCES = {
    "arrays": lambda: {"x": X, "y": Y},
    "dataset": lambda: {"x": tf.data.Dataset.from_tensor_slices((X, Y)).batch(32)},
    "generator": lambda: {"x": generator(), "steps_per_epoch": 16},
}


@pytest.mark.parametrize("source", SOURCES.values(), ids=SOURCES)
def test_fit_ends_with_the_statistics_of_the_rounded_weights(source):
    quantized = tfquant.quantize(network(), X, Recipe([Rule(weight="int2")], batch_norm="live", repair=False))
    quantized.compile(keras.optimizers.Adam(0.01), "mse")
    history = quantized.fit(**source(), epochs=2, validation_data=(X, Y), shuffle=False, verbose=0).history
    outputs, norm = np.asarray(quantized(X)), wrapper_of(quantized).norm
    np.testing.assert_allclose(outputs.mean(0), norm.beta, atol=0.02)
    np.testing.assert_allclose(outputs.std(0), norm.gamma, rtol=0.02)
    assert history["val_loss"][-1] == pytest.approx(np.mean(np.square(outputs - Y)), rel=1e-4)


def warming_up():
    return keras.optimizers.schedules.CosineDecay(0.0, 100, warmup_target=0.05, warmup_steps=10)


@pytest.mark.parametrize(
    ("rate", "callbacks", "batch_norm", "is_live"),
    [
        (1e-3, [], "auto", False),
        (0.05, [], "auto", True),
        (warming_up(), [], "auto", True),
        (1e-4, [keras.callbacks.LearningRateScheduler(lambda epoch: 0.05 * epoch)], "auto", True),
        (0.05, [], "folded", False),
    ],
)
def test_auto_is_live_at_the_rates_that_train_from_scratch(rate, callbacks, batch_norm, is_live):
    quantized = tfquant.quantize(network(), X / 10, Recipe.preset("int8").replace(batch_norm=batch_norm))
    mean = wrapper_of(quantized).norm.moving_mean
    before = mean.numpy()
    quantized.compile(keras.optimizers.SGD(rate), "mse")
    quantized.fit(X[::8] / 10, Y[::8], epochs=2, callbacks=callbacks, verbose=0)
    assert np.array_equal(mean, before) != is_live


def test_a_frozen_norm_keeps_its_statistics():
    model = network()
    model.layers[1].trainable = False
    quantized = tfquant.quantize(model, X, Recipe.preset("int8").replace(batch_norm="live"))
    quantized.compile(keras.optimizers.Adam(0.05), "mse")
    quantized.fit(X, Y, verbose=0)
    np.testing.assert_array_equal(wrapper_of(quantized).norm.moving_mean, model.layers[1].moving_mean)
