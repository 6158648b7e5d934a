"""A pruned kernel keeps its zeros, and any other trains them."""

import keras
import numpy as np
import onnx
import pytest
from keras import layers as L

import tfquant
from tests.models import as_if_trained, normal
from tfquant import Recipe, Rule

X, Y, KERNEL = normal(128, 32), normal(128, 16, seed=1), normal(32, 16, seed=2)


def two_of_four(kernel):
    ranks = np.abs(kernel).reshape(-1, 4, kernel.shape[-1]).argsort(1).argsort(1)
    return kernel * (ranks >= 2).reshape(kernel.shape)


def on_grids(kernel, levels):
    step = np.abs(kernel).max(0) / levels
    return np.rint(kernel / step) * step


PRUNED = {
    "at random": KERNEL * (normal(32, 16, seed=3) > 0),
    "a fifth": KERNEL * (np.abs(KERNEL) > 0.25),
    "two of four": two_of_four(KERNEL),
    "and rounded": on_grids(two_of_four(KERNEL), 127),
}
NOT_PRUNED = {
    "zero": 0 * KERNEL,
    "identity": np.eye(32, 16),
    "new inputs at zero": KERNEL * (np.arange(32) < 12)[:, None],
    "new outputs at zero": KERNEL * (np.arange(16) < 4),
    "rounded to 4 bits": on_grids(KERNEL, 7),
}


def trained(kernel, recipe="int8", optimizer="adamw"):
    model = as_if_trained(keras.Sequential([keras.Input((32,)), L.Dense(16, name="dense"), L.Dense(16)]))
    model.get_layer("dense").kernel.assign(kernel)
    quantized = tfquant.quantize(model, X, recipe)
    quantized.compile(optimizer, "mse")
    quantized.fit(X, Y, epochs=2, verbose=0)
    return quantized


def kernel_of(model):
    return next(weight for weight in model.weights if weight.name == "kernel").numpy()


@pytest.mark.parametrize("kernel", PRUNED.values(), ids=PRUNED)
def test_a_pruned_kernel_keeps_its_zeros_in_the_file(kernel, tmp_path):
    report = tfquant.export(trained(kernel), tmp_path / "model.onnx")
    (stored,) = [x for x in onnx.load(report.path).graph.initializer if np.prod(x.dims) == kernel.size]
    integers = onnx.numpy_helper.to_array(stored)
    assert not (integers if integers.shape == kernel.shape else integers.T)[kernel == 0].any()


@pytest.mark.parametrize("kernel", NOT_PRUNED.values(), ids=NOT_PRUNED)
def test_other_zeros_train(kernel):
    assert kernel_of(trained(kernel)).all()


@pytest.mark.parametrize(
    ("kernel", "wish", "kept"),
    [(PRUNED["at random"], False, False), (NOT_PRUNED["new inputs at zero"], True, True), (0 * KERNEL, True, False)],
)
def test_the_recipe_can_overrule(kernel, wish, kept):
    quantized = trained(kernel, Recipe.preset("w4a8").replace(keep_zeros=wish))
    assert kernel_of(quantized)[kernel == 0].any() != kept


def test_a_layer_that_stays_float_keeps_its_zeros_too():
    kernel = PRUNED["two of four"]
    quantized = trained(kernel, Recipe.preset("int8").with_rules(Rule(name="dense", skip=True)))
    np.testing.assert_array_equal(kernel_of(quantized) == 0, kernel == 0)


def test_each_kernel_of_a_recurrent_layer_is_judged_by_itself(tmp_path):
    model = keras.Sequential([keras.Input((4, 8)), L.SimpleRNN(16, recurrent_initializer="identity")])
    cell = model.layers[0].cell
    cell.kernel.assign(two_of_four(cell.kernel.numpy()))
    tfquant.quantize(model, x := X.reshape(-1, 4, 8)).save(tmp_path / "model.keras")
    quantized = tfquant.load(tmp_path / "model.keras")
    quantized.compile("adam", "mse")
    quantized.fit(x, Y, verbose=0)
    zeros = {weight.name: np.mean(weight.numpy() == 0) for weight in quantized.weights}
    assert (zeros["kernel"], zeros["recurrent_kernel"]) == (0.5, 0)
