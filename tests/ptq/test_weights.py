import keras
import numpy as np
import pytest
import scipy.ndimage
from keras import layers as L

import tfquant
from tests.models import as_if_trained, normal, sqnr
from tfquant import Recipe, Rule
from tfquant.graph import read_record
from tfquant.ptq.gptq import round_compensating
from tfquant.ptq.moments import Moments, as_kernel, as_matrices

PLAIN = Recipe([Rule(weight="int4")], equalize=False, compensate=False, correct_bias=False)


def smooth_images(seed, count=64):
    """Neighbouring pixels are alike and the mean is not zero, as in photographs."""
    return scipy.ndimage.gaussian_filter(normal(count, 10, 10, 4, seed=seed), (0, 1.5, 1.5, 1)) * 5 + 0.5


@pytest.mark.parametrize(
    ("layer", "shape"),
    [
        (L.Dense(3), (5, 4)),
        (L.Conv1D(3, 3, padding="causal", dilation_rate=2), (9, 2)),
        (L.Conv2D(4, (3, 2), 2, "same", groups=2), (7, 6, 4)),
        (L.Conv2D(4, 3, data_format="channels_first"), (2, 6, 5)),
        (L.Conv3D(2, 2, padding="same"), (3, 4, 3, 2)),
        (L.DepthwiseConv2D(3, 2, "same", depth_multiplier=2), (6, 6, 3)),
    ],
    ids=lambda value: type(value).__name__,
)
def test_moments_predict_the_layers_output(layer, shape):
    x = normal(6, *shape) + 1
    y = np.asarray(layer(x))
    y = np.moveaxis(y, 1, -1) if getattr(layer, "data_format", "") == "channels_first" else y
    y = y.reshape(-1, y.shape[-1])
    moments, matrices = Moments(layer, 1000), as_matrices(layer, layer.kernel.numpy())
    moments.add(x)
    np.testing.assert_array_equal(as_kernel(layer, matrices), layer.kernel)
    np.testing.assert_allclose((moments.mean[:, None] @ matrices).ravel(), y.mean(0), atol=1e-5)
    np.testing.assert_allclose((matrices * (moments.second(True)[0] @ matrices)).sum(1).ravel(), y.var(0), atol=1e-4)


def test_compensation_agrees_with_the_papers_update_rule():
    x, weights = normal(500, 70) @ normal(70, 70, seed=1), normal(70, 5, seed=2).astype(float)
    x = x[:, np.argsort(-np.square(x).sum(0))].astype(float)
    hessian, expected = x.T @ x / 500 + np.eye(70), weights.copy()
    for index in range(70):
        inverse, rounded = np.linalg.inv(hessian[index:, index:]), np.clip(np.rint(expected[index] / 0.5), -8, 7) * 0.5
        expected[index:] -= np.outer(inverse[0] / inverse[0, 0], expected[index] - rounded)
    np.testing.assert_allclose(round_compensating(weights[None], hessian[None], 0.5, -8, 7)[0][0], expected, atol=1e-9)


@pytest.mark.parametrize("make", [lambda: L.Conv2D(8, 3), lambda: L.DepthwiseConv2D(3), lambda: L.Dense(8)])
def test_bias_correction_and_compensation_each_help_on_unseen_data(make):
    model = as_if_trained(keras.Sequential([keras.Input((10, 10, 4)), make(), L.BatchNormalization()]))
    recipes = (PLAIN, PLAIN.replace(correct_bias=True), PLAIN.replace(correct_bias=True, compensate=True))
    test = smooth_images(1)
    plain, corrected, compensated = (
        sqnr(model(test), tfquant.quantize(model, smooth_images(0), r)(test)) for r in recipes
    )
    assert plain + 0.5 < corrected < compensated - 0.5


@pytest.mark.parametrize("preset", ["int8", "ryzen-ai"])
@pytest.mark.filterwarnings("ignore:(?s).*its SQNR against")
def test_equalization_rescues_unequal_channels_and_keeps_the_function(preset):
    layers = [L.Conv2D(6, 1, name="first"), L.BatchNormalization(), L.ReLU(), L.DepthwiseConv2D(3), L.Flatten()]
    model, x = as_if_trained(keras.Sequential([keras.Input((10, 10, 4)), *layers])), smooth_images(0)
    skew = np.float32([1, 1, 1, 1, 1, 30])
    for variable, factor in ((layers[1].gamma, skew), (layers[1].beta, skew), (layers[3].kernel, 1 / skew[:, None])):
        variable.assign(variable * factor)
    layers[1].beta.assign(abs(layers[1].beta) + skew)

    equalized = tfquant.quantize(model, x, preset)
    unequal = tfquant.quantize(model, x, Recipe.preset(preset).replace(equalize=False))
    assert sqnr(model(x), equalized(x)) > sqnr(model(x), unequal(x)) + 8
    assert np.argmin(read_record(equalized).gains["first"]) == 5


def test_zeros_survive_compensation():
    model = as_if_trained(keras.Sequential([keras.Input((10, 10, 4)), L.Conv2D(8, 3, name="conv")]))
    kernel = model.layers[0].kernel
    kernel.assign(kernel * (normal(*kernel.shape) > 0))
    quantized = tfquant.quantize(model, smooth_images(0), PLAIN.replace(compensate=True))
    assert not quantized.get_layer("conv").layer.kernel.numpy()[kernel.numpy() == 0].any()


@pytest.mark.filterwarnings("ignore:(?s).*its SQNR against")
@pytest.mark.parametrize("seen", [4.0, 400.0])
def test_drift_is_corrected_only_where_that_helps(seen):
    """The input's range clips `seen`. A huge value makes the mean, and the ReLU removes it: nothing needs a shift."""
    model = keras.Sequential([keras.Input((100, 1)), L.Dense(1, "relu" if seen > 100 else None, name="dense")])
    model.set_weights([np.float32([[-1]]), np.float32([2])])
    x = np.full((32, 100, 1), 1, "float32")
    x[:, : 1 if seen > 100 else 45] = seen
    clipping = {"format": "uint8", "calibration": "percentile", "percentile": 51}
    quantized = tfquant.quantize(model, x, Recipe([Rule(weight="int8", input=clipping)], repair=False))
    (wrapper,) = (layer for layer in quantized.operations if isinstance(layer, tfquant.QuantizeWrapper))
    shift = wrapper.layer.bias.numpy() - 2
    np.testing.assert_allclose(shift, 0 if seen > 100 else -0.45 * 3, atol=0.05)
