import keras
import numpy as np

import tfquant
from tests.models import as_if_trained, sqnr


def with_huge_tokens(count, seed):
    """As in Whisper's encoder: one token of each sample is huge, in channels that differ from sample to sample."""
    random = np.random.default_rng(seed)
    x = random.normal(size=(count, 300, 64)).astype("float32")
    for sample in x:
        sample[7, random.choice(64, 6, replace=False)] = 1000
    return x


def test_channels_that_were_quiet_by_chance_are_not_amplified():
    keras.utils.set_random_seed(0)
    model = as_if_trained(keras.Sequential([keras.Input((300, 64)), keras.layers.Dense(16)]))
    new = with_huge_tokens(8, 1)
    plain = tfquant.quantize(model, recipe="int8-dynamic")
    calibrated = tfquant.quantize(
        model, with_huge_tokens(8, 0), tfquant.Recipe.preset("int8-dynamic").replace(compensate=False)
    )
    assert sqnr(model(new), calibrated(new)) > sqnr(model(new), plain(new)) - 1
