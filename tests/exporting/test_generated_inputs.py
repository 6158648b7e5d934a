"""Without data, the check still reaches every row of a table."""

import keras
import numpy as np
import pytest
from keras import layers as L

from tfquant.exporting.generating import generated_inputs
from tfquant.tracing import trace


def generated(body, dtype="int32"):
    x = keras.Input((16,), dtype=dtype)
    return set(generated_inputs(trace(keras.Model(x, body(x))))[0].ravel().tolist())


@pytest.mark.parametrize("dtype", ["int32", "float32"])
def test_ids_reach_both_ends_of_the_vocabulary(dtype):
    assert generated(L.Embedding(100, 2), dtype) == set(range(100))
    ids = generated(lambda x: L.Embedding(30_000, 2)(L.Reshape((4, 4))(x)), dtype)
    assert (min(ids), max(ids), len(ids)) == (0, 29_999, 128)


def test_ids_that_the_model_shifts_stay_valid():
    assert 20 < max(generated(lambda x: L.Embedding(100, 2)(x + 10))) < 90


def test_lookups_get_their_words_and_pixels_all_their_values():
    assert generated(L.IntegerLookup(vocabulary=[10, 700])) == {-1, 10, 700}
    assert generated(L.StringLookup(vocabulary=["a", "long word"]), "string") == {"[UNK]", "a", "long word"}
    assert np.ptp(list(generated(L.Rescaling(0.5), "uint8"))) > 240
