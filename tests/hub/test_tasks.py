"""A quantized task takes what the task takes."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras_hub import layers, models, samplers, tokenizers

import tfquant
from tests.hub.families import FAMILIES, inputs_for
from tests.models import as_if_trained, sqnr
from tfquant import Recipe, Rule, TfquantError
from tfquant.tasks.texts import read_texts

WORDS = ["the", "film", "was", "good", "bad", "not", "very"]
SIZES = {"num_layers": 1, "num_heads": 2, "hidden_dim": 32, "intermediate_dim": 64}
FINE = Recipe(rules=[Rule(weight="int16", activation="float32")])


def sentences(count=24):
    random = np.random.default_rng(0)
    return [" ".join(random.choice(WORDS, random.integers(2, 7))) for _ in range(count)]


def text_classifier():
    tokenizer = tokenizers.BertTokenizer(vocabulary=["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *WORDS])
    preprocessor = models.BertTextClassifierPreprocessor(tokenizer, sequence_length=10)
    return as_if_trained(models.BertTextClassifier(models.BertBackbone(12, **SIZES), 2, preprocessor)), sentences()


def image_classifier():
    converter = layers.ViTImageConverter(image_size=(16, 16), scale=1 / 127.5, offset=-1)
    task = FAMILIES["vit"]()
    task.preprocessor = models.ViTImageClassifierPreprocessor(converter)
    return as_if_trained(task), np.random.default_rng(0).integers(0, 256, (24, 20, 28, 3)).astype("uint8")


def lively(model):
    """Weights large enough for the next token to depend on those before it."""
    random = np.random.default_rng(0)
    for variable in model.weights:
        if variable.ndim > 1:
            variable.assign(random.normal(0, 0.5, variable.shape))
    return model


def language_model():
    vocabulary = {token: index for index, token in enumerate(["<|endoftext|>", *"abcdefgĠ", "ab"])}
    preprocessor = models.GPT2CausalLMPreprocessor(tokenizers.GPT2Tokenizer(vocabulary, ["a b"]), sequence_length=10)
    model = models.GPT2CausalLM(models.GPT2Backbone(len(vocabulary), **SIZES), preprocessor)
    model.compile(sampler="greedy")
    return lively(model)


@pytest.mark.parametrize(("encoding", "end"), [("utf-8", "\n"), ("utf-8-sig", "\r\n"), ("utf-8", "\n \n")])
def test_a_text_file_gives_the_same_lines_however_it_was_saved(encoding, end, tmp_path):
    task, lines = text_classifier()
    (tmp_path / "lines.TXT").write_bytes(end.join(lines).encode(encoding))
    assert read_texts(task, tmp_path / "lines.TXT") == lines


@pytest.mark.parametrize(("content", "cause"), [("abc".encode("utf-16"), "not UTF-8"), (b" \n", "has no text")])
def test_an_unusable_text_file_is_refused(content, cause, tmp_path):
    (tmp_path / "text.txt").write_bytes(content)
    with pytest.raises(TfquantError, match=cause):
        tfquant.quantize(language_model(), tmp_path / "text.txt")


@pytest.mark.parametrize("build", [pytest.param(text_classifier, marks=pytest.mark.slow), image_classifier])
def test_a_classifier_takes_raw_data_everywhere(build, tmp_path):
    task, raw = build()
    labels, expected = np.arange(24) % 2, task.predict(raw, verbose=0)
    quantized = tfquant.quantize(task, raw, "w8a16")
    assert sqnr(expected, quantized.predict(raw, verbose=0)) > 25
    assert quantized.evaluate(raw, labels, verbose=0)[0] == pytest.approx(
        task.evaluate(raw, labels, verbose=0)[0], 0.05
    )
    assert min(gap.sqnr for gap in tfquant.compare(task, quantized, raw).outputs.values()) > 25

    before = quantized.predict_on_batch(raw)
    assert set(quantized.fit(raw, labels, validation_split=0.25, verbose=0).history) >= {"loss", "val_loss"}
    trained = quantized.predict(raw, verbose=0)
    assert sqnr(trained, quantized.predict(tf.data.Dataset.from_tensor_slices(raw).batch(8), verbose=0)) > 35
    assert (trained != before).any()
    for name in ("task.keras", "task.h5"):
        quantized.save(tmp_path / name)
        np.testing.assert_array_equal(tfquant.load(tmp_path / name).predict(raw, verbose=0), trained)

    report = tfquant.export(tmp_path / "task.h5", tmp_path / "task.onnx", raw)
    assert type(task.preprocessor).__name__ in str(report)
    assert min(gap.sqnr for gap in report.gaps.values()) > 35


@pytest.mark.slow
def test_calibration_and_distillation_take_strings():
    task, raw = text_classifier()
    quantized = tfquant.quantize(task, recipe="w8a16")
    tfquant.calibrate(quantized, (batch for batch in (raw[:12], raw[12:])))
    assert sqnr(task.predict(raw, verbose=0), quantized.predict(np.array(raw), verbose=0)) > 25
    trainer = tfquant.distill(quantized, task)
    trainer.compile("sgd")
    assert 0 < trainer.fit(raw, verbose=0).history["loss"][0] < 1e-2


def test_tokens_pass_the_preprocessor_by_and_other_data_is_refused():
    task, raw = text_classifier()
    quantized = tfquant.quantize(task, task.preprocessor(raw), "w8a16")
    assert sqnr(task.predict(raw, verbose=0), quantized.predict(raw, verbose=0)) > 25
    with pytest.raises(TfquantError, match=r"preprocessor of .* cannot take this data"):
        quantized.predict(np.zeros((4, 3), "float32"))
    with pytest.raises(TfquantError, match="generates no text"):
        quantized.generate("the film")


@pytest.mark.slow
def test_fine_weights_generate_what_the_float_model_does(tmp_path):
    model, prompts = language_model(), ["ab c", "d", "e f g"]
    tfquant.quantize(model, prompts, FINE).save(tmp_path / "model.h5")
    quantized = tfquant.load(tmp_path / "model.h5")
    for options in ({}, {"strip_prompt": True, "stop_token_ids": [3]}):
        assert quantized.generate(prompts, 10, **options) == model.generate(prompts, 10, **options)
    for each in (model, quantized):
        each.compile(sampler=samplers.BeamSampler(3))
    assert quantized.generate("ab c", 9) == model.generate("ab c", 9)


def test_generation_uses_the_quantized_arithmetic():
    model = language_model()
    model.preprocessor = None
    quantized = tfquant.quantize(model, recipe=Recipe(rules=[Rule(weight="int2", activation="float32")]))
    prompts = {"token_ids": np.int32([[1, 2, 0, 0, 0, 0, 0, 0], [5, 6, 0, 0, 0, 0, 0, 0]])}
    prompts["padding_mask"] = prompts["token_ids"] > 0
    outputs = quantized.generate(prompts, stop_token_ids=None)
    np.testing.assert_array_equal(outputs["token_ids"][:, 2:], np.argmax(quantized(outputs), -1)[:, 1:-1])
    assert (outputs["token_ids"] != model.generate(prompts, stop_token_ids=None)["token_ids"]).any()


@pytest.mark.slow
def test_an_encoder_decoder_generates():
    model = lively(FAMILIES["bart"]())
    model.compile(sampler="greedy")
    prompts = inputs_for(model, 2)
    prompts["decoder_padding_mask"][:, 2:] = 0
    quantized = tfquant.quantize(model, recipe=FINE)
    keras.tree.map_structure(
        np.testing.assert_array_equal, *(m.generate(prompts, None, None) for m in (quantized, model))
    )
