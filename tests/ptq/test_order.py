"""The check and the repairs do not depend on the order of the data, and their figures stay true."""

import warnings

import keras
import numpy as np
import pytest
from keras import layers as L

import tfquant
from tests.layer_cases import slow
from tests.models import as_if_trained, normal, small_cnn, sqnr
from tests.random_graphs import random_graph
from tfquant import Recipe, TfquantWarning
from tfquant.data import Batch, Sample
from tfquant.graph import read_record


def test_a_sample_is_the_same_in_any_order_and_fair():
    rows = np.arange(4000, dtype="float32")[:, None]
    drawn = []
    for order, size in (rows, 64), (rows[::-1], 7):
        sample = Sample(200, 10**6)
        for start in range(0, len(order), size):
            sample.add(Batch([order[start : start + size]]))
        drawn.append(np.concatenate([batch.inputs[0] for batch in sample.batches()]))
    np.testing.assert_array_equal(*drawn)
    assert len(np.unique(drawn[0])) == 200 and abs(drawn[0].mean() - 2000) < 3 * rows.std() / 200**0.5


@pytest.mark.parametrize("seed", [*range(3), *map(slow, range(3, 40))])
def test_shuffling_changes_no_repair_and_hardly_the_figure(seed):
    model, inputs = random_graph(seed)
    data = [np.concatenate(parts) for parts in zip(*map(inputs, range(3)), strict=True)]
    records = []
    for order in np.argsort(np.abs(data[0]).max((1, 2))), np.random.default_rng(0).permutation(384):
        with warnings.catch_warnings(record=True):
            warnings.simplefilter("always")
            records.append(read_record(tfquant.quantize(model, [x[order] for x in data])))
    assert sorted(map(str, records[0].repairs)) == sorted(map(str, records[1].repairs))
    assert records[0].check.sqnrs == pytest.approx(records[1].check.sqnrs, abs=2)


@pytest.mark.parametrize("kind", ["array", "generator", "fixed batch", "open length"])
def test_what_comes_late_is_checked_too(kind):
    shape = {"fixed batch": (3, 2, 4), "open length": (None, None, 4)}.get(kind, (None, 2, 4))
    model = keras.Sequential([keras.Input(batch_shape=shape, name="x"), L.Dense(2)])
    units = np.float32([1000, 1, 1, 1])
    model.layers[0].kernel.assign(model.layers[0].kernel / units[:, None])
    x = normal(600, 2, 4) * units
    x[:200, :, 0] = 0
    data = {"generator": iter(x), "open length": [*x[:200, :1], *x[200:]]}.get(kind, x)
    with pytest.warns(TfquantWarning, match="x: repaired"):
        quantized = tfquant.quantize(model, data)
    (said,) = read_record(quantized).check.sqnrs.values()
    assert 25 < said == pytest.approx(sqnr(model(x[-3:]), quantized(x[-3:])), abs=6)


@pytest.mark.parametrize("change", ["fit", "calibrate", "assign"])
def test_a_figure_is_shown_only_while_it_is_true(change, tmp_path):
    x = normal(64, 8, 8, 1)
    tfquant.quantize(small_cnn(), x).save(tmp_path / "model.h5")
    quantized = tfquant.load(tmp_path / "model.h5")
    assert "against float" in str(tfquant.export(quantized, tmp_path / "model.onnx"))
    if change == "fit":
        quantized.compile("adam", "mse")
        quantized.train_on_batch(x, normal(64, 10))
    elif change == "calibrate":
        tfquant.calibrate(quantized, x / 2)
    else:
        quantized.trainable_weights[1].assign(quantized.trainable_weights[1] / 2)
    report = tfquant.export(quantized, tmp_path / "model.onnx")
    assert report.model_sqnrs == {} and "against float" not in str(report)


def language_model(vocabulary, table):
    """Its logits have a large part that is the same for every token, and so flatters their SQNR."""
    x = keras.Input((6,), dtype="int32") if table else keras.Input((6, 16))
    head = L.Dense(vocabulary, name="head")
    model = as_if_trained(keras.Model(x, head(L.Embedding(vocabulary, 16)(x) if table else x)))
    head.set_weights([normal(16, vocabulary) * (30 if table else 1), np.full(vocabulary, 1000.0)])
    return model, np.random.default_rng(0).integers(0, vocabulary, (32, 6)) if table else normal(32, 6, 16)


@pytest.mark.parametrize(("vocabulary", "table"), [(65, True), (3000, False)])
def test_token_logits_are_judged_by_their_kl_divergence(vocabulary, table, tmp_path):
    model, x = language_model(vocabulary, table)
    with pytest.warns(TfquantWarning, match="its KL divergence from the float model is"):
        quantized = tfquant.quantize(model, x, Recipe.preset("int8").replace(repair=False))
    p, q = (keras.ops.log_softmax(each(x)) for each in (model, quantized))
    expected = np.sum(np.exp(p) * (p - q), -1).mean()
    assert sqnr(model(x), quantized(x)) > 40
    assert tfquant.export(quantized, tmp_path / "model.onnx").model_kls["head"] == pytest.approx(expected, rel=0.02)
    assert tfquant.compare(model, quantized, x).kl == pytest.approx(expected, rel=0.02)


def test_wide_hidden_states_are_no_logits():
    layers = [L.Embedding(10, 2048), L.Dense(2100), L.Dense(2048)]
    model, x = keras.Sequential([keras.Input((2,), dtype="int32"), *layers]), np.arange(20).reshape(10, 2) % 10
    assert read_record(tfquant.quantize(model, x, Recipe.preset("int8").replace(compensate=False))).check.kls == {}
