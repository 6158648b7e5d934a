import json

import keras
import numpy as np
import onnx
import onnxruntime
import onnxruntime_genai as genai
import pytest
from keras import layers as L

import tfquant
from tests.caching.decoders import WIDTH, WORDS, OneHead, decoder, tokens
from tests.decoding import decode
from tests.models import sqnr
from tfquant import TfquantError
from tfquant.caching.tables import Tables

DECODERS = {
    "keras": decoder,
    "one head": lambda: decoder(lambda x: OneHead()(x)),
    "zero is padding": lambda: decoder(mask_zero=True),
    "grouped": lambda: decoder(lambda x: L.GroupQueryAttention(8, 4, 2)(x, x, use_causal_mask=True)),
}


@pytest.mark.parametrize("target", ["onnxruntime", "onnxruntime-genai"])
@pytest.mark.parametrize("name", DECODERS)
def test_a_hand_written_model_decodes_as_it_reads(name, target, tmp_path):
    model, ids = DECODERS[name](), tokens(3, 20)
    report = tfquant.export(model, tmp_path / "m.onnx", tokens(4), cache=True, target=target)
    assert report.states["past_key_values.1.value"] == "present.1.value"
    has_own_operators = any(node.domain for node in onnx.load(report.path).graph.node)
    assert has_own_operators == (target == "onnxruntime-genai")
    expected = np.asarray(model(ids))
    for side in ["right"] if has_own_operators else ["right", "left"]:
        for row, found in enumerate(decode(report.path, ids, [6, 1, 4], side=side)):
            assert sqnr(expected[row, : len(found)], found) > 90


@pytest.mark.filterwarnings("ignore:Quantizing")
@pytest.mark.parametrize("preset", ["int8", "int8-dynamic"])
def test_rounded_activations_stay_on_their_grids(preset, tmp_path):
    quantized, ids = tfquant.quantize(decoder(tied=True), tokens(), preset), tokens(2)
    report = tfquant.export(quantized, tmp_path / "m.onnx", tokens(4), target="onnxruntime-genai")
    found = decode(report.path, ids, [5, 5])
    assert sqnr(quantized(ids), found) > sqnr(decoder(tied=True)(ids), quantized(ids)) + 6


@pytest.mark.parametrize(
    ("model", "message"),
    [
        (lambda: decoder(lambda x: L.MultiHeadAttention(2, 16)(x, x)), "is not causal"),
        (lambda: decoder(L.Conv1D(WIDTH, 3, padding="causal", name="mixer")), "mixer can have no key-value cache"),
        (lambda: decoder(lambda x: keras.ops.cumsum(x, 1)), "Cumsum mixes positions"),
        (lambda: decoder(L.Dense(WIDTH)), "no self-attention"),
        (lambda: decoder(length=12), r"Input\(\(None,\)\)"),
    ],
)
def test_what_can_have_no_cache_is_refused(model, message, tmp_path):
    with pytest.raises(TfquantError, match=message):
        tfquant.export(model(), tmp_path / "m.onnx", tokens(), cache=True)
    assert not list(tmp_path.iterdir())


def test_the_check_sees_wrong_positions(tmp_path, monkeypatch):
    start = Tables.__init__

    def shifted(self, sizes, sequences, total, positions):
        start(self, sizes, sequences, total, positions | {"query": 0 * positions["query"]})

    monkeypatch.setattr(Tables, "__init__", shifted)
    with pytest.raises(TfquantError, match="does not compute what the model does"):
        tfquant.export(decoder(), tmp_path / "m.onnx", tokens(), cache=True)


def test_a_model_that_cuts_its_input_off_still_does(tmp_path):
    inner, ids = decoder(), keras.Input((None,), dtype="int32")
    model = keras.Model(ids, inner(ids[:, -30:]))
    session = onnxruntime.InferenceSession(tfquant.export(model, tmp_path / "m.onnx", tokens()).path)
    for x in tokens(2, 5), tokens(2, 50):
        assert sqnr(model(x), session.run(None, {session.get_inputs()[0].name: x})[0]) > 90


@pytest.fixture
def tokenizer(tmp_path):
    letters = {letter: index for index, letter in enumerate(["<end>", *"abcdefghijklmnopqrstuvwxyz"])}
    end = {"id": 0, "content": "<end>", "special": True}
    files = {
        "tokenizer.json": {"added_tokens": [end], "model": {"type": "BPE", "vocab": letters, "merges": []}},
        "tokenizer_config.json": {"eos_token": "<end>", "tokenizer_class": "GPT2Tokenizer", "model_max_length": 64},
    }
    (folder := tmp_path / "tokenizer").mkdir()
    for name, content in files.items():
        (folder / name).write_text(json.dumps(content))
    (folder / "chat_template.jinja").write_text("{{ messages[0].content }}")
    return folder


@pytest.mark.parametrize("mix", [None, lambda x: L.MultiHeadAttention(2, 6)(x, x, use_causal_mask=True)])
def test_genai_writes_what_the_model_predicts(mix, tokenizer, tmp_path):
    model, folder = decoder(mix) if mix else decoder(), tmp_path / "tiny-1.5"
    report = tfquant.export(model, folder, tokens(), target="onnxruntime-genai", tokenizer=tokenizer)
    assert any("standard operators" in note.text for note in report.notes) == bool(mix)
    assert {path.name for path in folder.iterdir()} == {path.name for path in report.files}
    assert (folder / "chat_template.jinja").exists()

    loaded = genai.Model(str(folder))
    settings = genai.GeneratorParams(loaded)
    settings.set_search_options(max_length=20, min_length=20)
    generator = genai.Generator(loaded, settings)
    generator.append_tokens(genai.Tokenizer(loaded).encode("abc"))
    while not generator.is_done():
        generator.generate_next_token()
    written = np.int32(generator.get_sequence(0))
    assert written[:3].tolist() == [1, 2, 3] and len(written) == 20
    np.testing.assert_array_equal(written[3:], 1 + np.argmax(model(written[None])[0, 2:-1, 1:], -1))


def test_a_missing_or_foreign_tokenizer_is_named(tokenizer, tmp_path):
    def export(**options):
        tfquant.export(decoder(), tmp_path / "out", tokens(), target="onnxruntime-genai", **options)

    with pytest.raises(TfquantError, match="Pass tokenizer='hf://NAME', or a folder"):
        export()
    (tokenizer / "tokenizer.json").write_text(json.dumps({"model": {"vocab": dict.fromkeys(range(WORDS + 1), 0)}}))
    with pytest.raises(TfquantError, match="Pass the model's own"):
        export(tokenizer=tokenizer)
    (tokenizer / "tokenizer_config.json").unlink()
    with pytest.raises(TfquantError, match=r"has no tokenizer_config\.json"):
        export(tokenizer=tokenizer)
    assert not (tmp_path / "out").exists()
