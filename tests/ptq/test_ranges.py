import tracemalloc

import keras
import numpy as np
import pytest
from keras import layers as L

import tfquant
from tests.models import as_if_trained, normal, small_cnn
from tfquant.ptq.clipping import choose_grid
from tfquant.ptq.histogram import Histogram
from tfquant.recipe import complete

HEAVY_TAILED = np.random.default_rng(0).laplace(size=200_000).astype("float32")


def grid_for(values, format="uint8", **settings):
    histogram = Histogram()
    for part in np.array_split(values[np.argsort(np.abs(values))], 10):  # The limit has to grow again and again.
        histogram.add(part)
    return choose_grid(histogram, complete({"format": format, **settings}, "activation"))


def ends(grid):
    return grid.round(np.float32([-1e9, 1e9])).numpy()


def test_minmax():
    grid = grid_for(np.float32([-1, 0.2, 4.1]), calibration="minmax")
    assert (float(grid.scale), int(grid.zero_point)) == (pytest.approx(5.1 / 255), 50)


def test_percentile_agrees_with_numpy():
    grid = grid_for(HEAVY_TAILED, calibration="percentile", percentile=99.9)
    np.testing.assert_allclose(ends(grid), np.percentile(HEAVY_TAILED, [0.1, 99.9]), atol=float(grid.scale))


@pytest.mark.parametrize("format", ["int4", "uint4", "int8"])
def test_least_squared_error_agrees_with_brute_force(format):
    def error(grid):
        return np.mean(np.square(grid.round(HEAVY_TAILED) - HEAVY_TAILED))

    chosen = grid_for(HEAVY_TAILED, format)
    best = min(error(chosen._replace(scale=chosen.scale * factor)) for factor in np.geomspace(0.3, 3, 60))
    assert error(chosen) < 1.02 * best


def test_kl_clips_an_outlier_but_not_the_bulk():
    values = np.append(normal(200_000), np.float32(40))
    assert 3 < ends(grid_for(values, "int8", calibration="kl"))[1] < 8


def test_pixels_stay_exact():
    pixels = np.random.default_rng(0).binomial(255, 0.3, 100_000).astype("float32")
    pixels[0] = 255
    np.testing.assert_array_equal(grid_for(pixels).round(pixels), pixels)


@pytest.mark.parametrize("calibration", ["minmax", "percentile", "mse", "kl"])
def test_dead_relus_and_zero_channels_get_usable_scales(calibration, tmp_path):
    model = keras.Sequential([keras.Input((4,)), L.Dense(3, "relu"), L.Dense(2)])
    model.set_weights([np.zeros((4, 3)), -np.ones(3), np.float32([[1, 0]] * 3), np.float32([0.5, -0.25])])
    recipe = tfquant.Recipe.preset("int8").with_rules(tfquant.Rule(activation={"calibration": calibration}))
    np.testing.assert_allclose(
        tfquant.quantize(model, normal(16, 4), recipe)(normal(2, 4)), [[0.5, -0.25]] * 2, atol=0.01
    )


def test_calibrate_renews_ranges_in_place_and_returns_statistics():
    images = normal(32, 8, 8, 1)
    quantized = tfquant.quantize(small_cnn(), images)
    before = float(quantized.get_layer("image_quantizer").scale.numpy())
    statistics = tfquant.calibrate(quantized, images * 4)
    assert list(statistics) == ["image", "relu1", "depthwise_relu", "pool", "classifier"]
    assert statistics["image"][:3] == pytest.approx((4 * images.min(), 4 * images.max(), 4 * images.mean()), abs=1e-5)
    assert statistics["image"].scale == float(quantized.get_layer("image_quantizer").scale.numpy())
    assert statistics["image"].scale == pytest.approx(4 * before)


def test_nan_inside_the_model_is_named():
    x = keras.Input((4,))
    model = keras.Model(x, L.Dense(2)(L.Lambda(keras.ops.log, name="log")(x)))
    with pytest.raises(tfquant.TfquantError, match="gives NaN or infinity"):
        tfquant.quantize(model, normal(8, 4))


def test_memory_does_not_grow_with_streamed_data():
    model = as_if_trained(keras.Sequential([keras.Input((32, 32, 3)), L.Conv2D(4, 3), L.GlobalMaxPooling2D()]))

    def peak(batches):
        tracemalloc.start()
        tfquant.quantize(model, (normal(64, 32, 32, 3, seed=seed) for seed in range(batches)))
        result = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        return result

    more_data = 36 * normal(64, 32, 32, 3).nbytes
    assert peak(40) - peak(4) < 0.1 * more_data
