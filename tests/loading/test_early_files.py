"""Files as early releases of Keras 2 and Keras 3 wrote them."""

import json
import zipfile

import h5py
import keras
import numpy as np
import pytest
import tf_keras

import tfquant
from tests.models import normal


@pytest.mark.filterwarnings("ignore:You are saving your model")
@pytest.mark.parametrize("is_nested", [False, True])
def test_a_sequential_model_whose_config_is_a_bare_list(is_nested, tmp_path):
    layers = tf_keras.layers
    model = tf_keras.Sequential([layers.Conv1D(2, 3, input_shape=(5, 3)), layers.LSTM(2, activation="hard_sigmoid")])
    if is_nested:
        model = tf_keras.Model(x := tf_keras.Input((5, 3)), layers.Dense(2)(model(x)))
    model.save(tmp_path / "old.h5")
    with h5py.File(tmp_path / "old.h5", "r+") as file:
        config = json.loads(file.attrs["model_config"])
        sequential = config["config"]["layers"][1] if is_nested else config
        sequential["config"] = sequential["config"]["layers"][1:]
        file.attrs.update(model_config=np.bytes_(json.dumps(config)), keras_version=np.bytes_("2.0.8"))
    np.testing.assert_allclose(tfquant.load(tmp_path / "old.h5")(x := normal(4, 5, 3)), model(x), atol=1e-6)


def test_recurrent_layers_as_keras_3_3_named_their_initializer(tmp_path):
    layers = [keras.layers.Bidirectional(keras.layers.GRU(2, return_sequences=True)), keras.layers.SimpleRNN(2)]
    model = keras.Sequential([keras.Input((5, 3)), *layers])
    model.save(tmp_path / "new.keras")
    with zipfile.ZipFile(tmp_path / "new.keras") as new, zipfile.ZipFile(tmp_path / "old.keras", "w") as old:
        for name in new.namelist():
            old.writestr(name, new.read(name).replace(b'"Orthogonal"', b'"OrthogonalInitializer"'))
    np.testing.assert_array_equal(tfquant.load(tmp_path / "old.keras")(x := normal(4, 5, 3)), model(x))
