"""Every result is finite and close to float on unseen data, or comes with a warning that says it is not."""

import re
import warnings

import numpy as np
import pytest

import tfquant
from tests.models import sqnr
from tests.random_graphs import random_graph


@pytest.mark.parametrize("seed", [pytest.param(seed, marks=[pytest.mark.slow] * (seed >= 3)) for seed in range(300)])
def test_close_to_float_or_warned(seed):
    model, inputs = random_graph(seed)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        quantized = tfquant.quantize(model, inputs(0))
    is_warned = any(re.search("causes|alone sets|unlike the training data", str(each.message)) for each in caught)
    expected, actual = model(inputs(1)), quantized(inputs(1))
    assert np.isfinite(expected).all()
    is_zero = np.abs([expected, actual]).max() < 1e-20  # A saturated sigmoid has no SQNR.
    # The check asks for 20 dB on the calibration data. On other data, a range may also clip.
    assert is_warned or is_zero or (np.isfinite(actual).all() and sqnr(expected, actual) > 12)
