import keras
import numpy as np
import onnx
import pytest

import tfquant
from tests.caching.decoders import WIDTH, WORDS, decoder, tokens
from tests.models import sqnr
from tfquant import Recipe, Rule, TfquantWarning


def tables_in(model):
    return [variable for variable in model.weights if sorted(variable.shape) == [WIDTH, WORDS]]


def skewed():
    """One channel reaches the head far larger than the others, so that SmoothQuant rescales its kernel."""
    model = decoder(tied=True)
    norm = [layer for layer in model.layers if isinstance(layer, keras.layers.LayerNormalization)][-1]
    norm.gamma.assign(np.float32([40] + [1] * (WIDTH - 1)))
    return model


@pytest.mark.parametrize("suffix", [".keras", ".h5"])
def test_a_table_stays_tied_through_saving_and_training(suffix, tmp_path):
    model, ids = skewed(), tokens()
    tfquant.quantize(model, ids, "int8-dynamic").save(tmp_path / f"q{suffix}")
    quantized = tfquant.load(tmp_path / f"q{suffix}")
    assert len(tables_in(quantized)) == 1
    assert sqnr(model(ids), quantized(ids)) > 25
    before = np.asarray(quantized.get_layer("words").embeddings)
    assert sqnr(model.get_layer("words").embeddings, before) > 25

    # The token 0 is in no input, so only the head can move its row.
    quantized.compile(keras.optimizers.Adam(1e-2), keras.losses.SparseCategoricalCrossentropy(from_logits=True))
    quantized.train_on_batch(ids, 0 * ids)
    assert np.all(quantized.get_layer("words").get_weights()[0][0] != before[0])

    report = tfquant.export(quantized, tmp_path / "m.onnx", ids)
    assert [sorted(each.dims) for each in onnx.load(report.path).graph.initializer].count([WIDTH, WORDS]) == 1
    assert min(gap.sqnr for gap in report.gaps.values()) > 35


@pytest.mark.filterwarnings("ignore:Quantizing")
@pytest.mark.parametrize("preset", ["int8-dynamic", "w8a8"])
def test_tflite_reads_the_tied_table(preset, tmp_path):
    quantized = tfquant.quantize(decoder(length=12, tied=True), tokens(), preset)
    tfquant.export(quantized, tmp_path / "m.tflite", tokens())
    assert sqnr(quantized(tokens()), tfquant.run(tmp_path / "m.tflite", tokens())) > 20


def test_a_head_that_only_starts_as_a_copy_stays_apart():
    model = decoder()
    model.get_layer("head").kernel.assign(np.transpose(model.get_layer("words").embeddings))
    assert len(tables_in(tfquant.quantize(model, None, "int8-dynamic"))) == 2


def test_a_table_with_a_rule_of_its_own_is_untied_with_a_warning():
    recipe = Recipe([Rule(layer="dense", weight="int8"), Rule(name="words", weight="int4")])
    with pytest.warns(TfquantWarning, match="words: it is no longer tied"):
        assert len(tables_in(tfquant.quantize(decoder(tied=True), None, recipe))) == 2


def test_a_table_with_lora_is_untied_with_a_warning():
    model = decoder(tied=True)
    model.get_layer("words").enable_lora(2)
    with pytest.warns(TfquantWarning, match="words: it is no longer tied to .* LoRA"):
        quantized = tfquant.quantize(model, None, "int8-dynamic")
    assert sqnr(model(tokens()), quantized(tokens())) > 25
