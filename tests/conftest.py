import gc

import keras
import pytest


def pytest_collection_finish():
    gc.freeze()  # Or each full collection would walk through all of TensorFlow's modules.
    gc.set_threshold(50_000)  # Tracing makes many objects, and few of them are garbage.


@pytest.fixture(autouse=True)
def seeded():
    keras.utils.set_random_seed(0)
