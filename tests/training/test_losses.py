"""In training a loss gets probabilities as the float model gives them. Inference rounds them."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers as L
from keras import ops

import tfquant
from tests.models import as_if_trained, normal, run_onnx
from tfquant.graph import quantizers_in

X = normal(256, 6, 4)


def sure(units, activation, seed=0):
    """So sure that most of its probabilities round to 0 or 1."""
    return L.Dense(units, activation, kernel_initializer=keras.initializers.RandomNormal(stddev=2, seed=seed))


def coarse_classes(x):
    merge = L.Dense(2, use_bias=False, trainable=False, kernel_initializer=lambda *_, **__: np.eye(2)[[0, 0, 1, 1]])
    return merge(sure(4, "softmax")(x))


TAILS = {
    "softmax": lambda x: sure(4, "softmax")(x),
    "sigmoid, moved": lambda x: L.Permute((2, 1))(L.Dropout(0.0)(sure(3, "sigmoid")(x))),
    "two heads averaged": lambda x: L.Average()([sure(4, "softmax")(x), sure(4, "softmax", 1)(x)]),
    "joined": lambda x: L.Concatenate()([sure(1, "sigmoid")(x), sure(4, "softmax", 1)(x)]),
    "pooled": lambda x: L.AveragePooling1D(2)(sure(4, "softmax")(x)),
    "product": lambda x: sure(1, "sigmoid", 1)(x) * sure(4, "softmax")(x),
    "coarse classes": coarse_classes,
}


@pytest.mark.filterwarnings("ignore:Quantizing:tfquant.TfquantWarning")  # Of ranges that stay apart.
@pytest.mark.parametrize("tail", TAILS.values(), ids=TAILS)
def test_the_logarithm_is_the_float_models(tail):
    x = keras.Input((6, 4))
    model = as_if_trained(keras.Model(x, tail(x)))
    recipe = tfquant.Recipe.preset("int8").with_rules(tfquant.Rule(activation={"calibration": "minmax"}))
    quantized = tfquant.quantize(model, X, recipe)
    with tf.GradientTape() as tape:
        logarithms = ops.log(quantized(X, training=True))
    assert np.abs(logarithms - np.log(model(X))).mean() < 0.15
    assert all(np.isfinite(gradient).all() for gradient in tape.gradient(logarithms, quantized.trainable_weights))
    assert np.mean(quantized(X) == 0) > 0.05


def test_gates_inside_the_model_are_rounded_in_training_too():
    x = keras.Input((6, 4))
    hidden = L.Dense(8, "silu")(L.Dense(8, "sigmoid")(x))
    quantized = tfquant.quantize(as_if_trained(keras.Model(x, L.GlobalAveragePooling1D()(hidden))), X)
    assert not any(quantizer.probabilities for quantizer in quantizers_in(quantized))
    np.testing.assert_array_equal(quantized(X, training=True), quantized(X))


@pytest.mark.parametrize("loss", ["kl_divergence", "binary_focal_crossentropy", "poisson"])
def test_a_confident_model_learns_other_labels_and_its_file_is_rounded(loss, tmp_path):
    model = keras.Sequential([keras.Input((4,)), L.Dense(4, "softmax"), L.Reshape((1, 4))])
    model.set_weights([np.eye(4) * 10, np.full(4, 0.01)])
    classes = np.arange(256) % 4
    x, y = np.eye(4, dtype="float32")[classes], np.eye(4, dtype="float32")[np.maximum(classes, 1), None]
    tfquant.quantize(model, x).save(tmp_path / "model.h5")
    quantized = tfquant.load(tmp_path / "model.h5")
    quantized.compile(keras.optimizers.Adam(0.1), loss)
    quantized.fit(x, y, epochs=15, verbose=0)
    (probabilities,) = run_onnx(tfquant.export(quantized, tmp_path / "model.onnx", x).path, x)
    np.testing.assert_array_equal(probabilities.argmax(-1), y.argmax(-1))
    np.testing.assert_array_equal(probabilities * 256 % 1, 0)
