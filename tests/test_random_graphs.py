"""Every result is finite and trains. It is close to float on unseen data, or as poor as a warning says."""

import re
import warnings

import keras
import numpy as np
import pytest

import tfquant
from tests.models import capped_sqnr, sqnr
from tests.random_graphs import random_graph


@pytest.mark.parametrize("seed", [pytest.param(seed, marks=[pytest.mark.slow] * (seed >= 6)) for seed in range(300)])
def test_close_to_float_or_warned(seed):
    model, inputs = random_graph(seed)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        quantized = tfquant.quantize(model, inputs(0))
    said = "\n".join(str(each.message) for each in caught)
    expected, actual = model(inputs(1)), quantized(inputs(1))
    assert np.isfinite(expected).all() and np.isfinite(actual).all()

    is_zero = np.abs([expected, actual]).max() < 1e-20  # A saturated sigmoid has no SQNR.
    if figure := re.search(r"its SQNR against the float model is (\S+) dB", said):
        assert float(figure[1]) == pytest.approx(capped_sqnr(model(inputs(0)), quantized(inputs(0))), abs=3)
    elif not is_zero:
        # The check asks for 20 dB on the calibration data. On other data, a range may also clip.
        assert capped_sqnr(model(inputs(0)), quantized(inputs(0))) > 19
        assert "alone sets" in said or sqnr(expected, actual) > 12

    quantized.compile(keras.optimizers.Adam(1e-5), "mse", run_eagerly=True)
    assert np.isfinite(quantized.train_on_batch(inputs(1), expected))
    assert all(np.isfinite(weight).all() for weight in quantized.get_weights())
    assert np.isfinite(quantized(inputs(1))).all()
