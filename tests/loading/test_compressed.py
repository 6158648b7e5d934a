"""Models that another tool has pruned, clustered or quantized open as float models that compute the same."""

import sys

import keras
import numpy as np
import pytest
import tf_keras

import tfquant
from tests.models import normal, sqnr
from tfquant import TfquantWarning
from tfquant.loading import as_model
from tfquant.loading.tfmot.layers import tfmot_objects

tfmot_objects()  # imports tfmot without its effect on tf.keras
tfmot = sys.modules["tensorflow_model_optimization"]

X = normal(16, 6, 4)


def keras2_model(recurrent=True):
    tf_keras.utils.set_random_seed(0)
    L = tf_keras.layers
    stack = [L.Conv1D(8, 3, name="conv"), L.BatchNormalization(), L.ReLU(), L.GRU(8) if recurrent else L.Flatten()]
    return tf_keras.Sequential([tf_keras.Input((6, 4)), *stack, L.Dense(8, name="dense")])


@pytest.mark.parametrize("suffix", ["h5", "keras", None])
def test_a_pruned_model_keeps_its_zeros(tmp_path, suffix):
    old = tfmot.sparsity.keras.prune_low_magnitude(keras2_model(suffix != "h5"))  # tfmot cannot save that
    for layer in old.layers:
        for _, mask, _ in layer.pruning_vars:
            mask.assign(np.resize(np.float32([0, 1]), mask.shape))
    if suffix:
        old.save(tmp_path / f"pruned.{suffix}")
    with pytest.warns(TfquantWarning, match="pruned weights are zero") as caught:
        model = tfquant.load(tmp_path / f"pruned.{suffix}" if suffix else old)
    assert len(caught) == 1
    np.testing.assert_allclose(model(X), old(X), atol=1e-5)
    assert np.mean(model.get_layer("dense").kernel.numpy() == 0) == 0.5


@pytest.mark.parametrize("suffix", ["h5", None])
def test_a_clustered_model_has_its_clusters_values(tmp_path, suffix):
    start = tfmot.clustering.keras.CentroidInitialization.LINEAR
    old = tfmot.clustering.keras.cluster_weights(keras2_model(), 4, start)
    if suffix:
        old.save(tmp_path / "clustered.h5")
    with pytest.warns(TfquantWarning, match="clustering"):
        model = tfquant.load(tmp_path / "clustered.h5" if suffix else old)
    np.testing.assert_allclose(model(X), old(X), atol=1e-5)
    assert len(np.unique(model.get_layer("conv").kernel)) == 4


def test_names_stay_distinct_without_their_slashes():
    x = y = tf_keras.Input((6, 4), name="a/b/c")
    for name in ("a/b", "a_b", "a/b_c", "a_b/c", "a_b_1"):
        y = tf_keras.layers.Dense(2, name=name)(y)
    old = tf_keras.Model(x, y)
    model = tfquant.load(old)
    assert [layer.name for layer in model.layers] == ["a_b_c", "a_b_2", "a_b", "a_b_c_1", "a_b_c_2", "a_b_1"]
    np.testing.assert_allclose(model(X), old(X), atol=1e-5)


@pytest.mark.parametrize(("mode", "decibels"), [("int8", 30), ("int4", 10), ("float8", 100)])
def test_what_keras_has_quantized_becomes_float_again(tmp_path, mode, decibels):
    ids = keras.Input((5,), dtype="int32")
    x = keras.layers.Embedding(20, 8)(ids)
    x = keras.layers.MultiHeadAttention(2, 4)(x, x)
    model = keras.Model(ids, keras.layers.Dense(4, "tanh", bias_initializer="random_normal", name="head")(x))
    data = np.random.default_rng(0).integers(0, 20, (32, 5))
    original, kernel = model(data), model.get_layer("head").kernel.numpy()
    model.quantize(mode)

    with pytest.warns(TfquantWarning, match="model.quantize"):
        restored = as_model(model)
    assert sqnr(original, restored(data)) > decibels
    assert sqnr(kernel, restored.get_layer("head").kernel) > decibels + 5
    assert {weight.dtype for weight in restored.weights} == {"float32"}
    assert model.get_layer("head").quantization_mode == mode
