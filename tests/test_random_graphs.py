"""Every result is finite and close to float on unseen data, or comes with a warning that says it is not."""

import warnings

import numpy as np
import pytest

import tfquant
from tests.models import sqnr
from tests.random_graphs import random_graph


@pytest.mark.parametrize("seed", [pytest.param(seed, marks=[pytest.mark.slow] * (seed >= 5)) for seed in range(300)])
def test_close_to_float_or_warned(seed):
    model, inputs = random_graph(seed)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        quantized = tfquant.quantize(model, inputs(0))
    is_warned = any("causes" in str(each.message) or "alone sets" in str(each.message) for each in caught)
    expected, actual = model(inputs(1)), quantized(inputs(1))
    assert np.isfinite(expected).all()
    # The check asks for 20 dB on the calibration data. On other data, a range may also clip.
    assert is_warned or (np.isfinite(actual).all() and sqnr(expected, actual) > 12)
