"""A quantized task keeps its steps, its backbone, LoRA and its tokenizer."""

import keras
import numpy as np
import onnx
import pytest
from keras_hub import layers, models

import tfquant
from tests.hub.families import FAMILIES, inputs_for
from tests.models import as_if_trained, sqnr
from tfquant import Recipe

PLAIN = Recipe.preset("w8a16").replace(compensate=False, equalize=False, correct_bias=False, repair=False)
SHAPE = (32, 32, 3)
IMAGES = np.random.default_rng(0).uniform(0, 255, (2, *SHAPE)).astype("float32")
SIZES = {"num_layers": 1, "hidden_dim": 32, "intermediate_dim": 64, "num_query_heads": 2, "num_key_value_heads": 1}


def encoder():
    return models.ResNetBackbone([64], [3], [64, 8, 8, 8], [1] * 4, [1, 2, 2, 2], "basic_block", image_shape=SHAPE)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:Quantizing:tfquant.TfquantWarning")  # Of its random weights.
def test_a_detector_predicts_boxes_and_trains_on_them(tmp_path):
    backbone = models.RetinaNetBackbone(encoder(), min_level=3, max_level=4, use_p5=False, image_shape=SHAPE)
    converter = layers.RetinaNetImageConverter(image_size=SHAPE[:2], scale=1 / 255)
    preprocessor = models.RetinaNetObjectDetectorPreprocessor(image_converter=converter)
    task = models.RetinaNetObjectDetector(backbone, 3, "yxyx", preprocessor=preprocessor)
    tfquant.quantize(task, IMAGES, PLAIN).save(tmp_path / "detector.keras")
    quantized = tfquant.load(tmp_path / "detector.keras")
    shapes = [keras.tree.map_structure(np.shape, each.predict(IMAGES, verbose=0)) for each in (task, quantized)]
    assert shapes[0] == shapes[1] and "boxes" in shapes[1]

    truth = {"boxes": np.tile(np.float32([[[4, 4, 28, 28]]]), (2, 1, 1)), "labels": np.ones((2, 1), "float32")}
    losses = [np.ravel(each.evaluate(IMAGES, truth, verbose=0))[0] for each in (task, quantized)]
    assert losses[1] == pytest.approx(losses[0], rel=0.1)
    first, last = quantized.fit(IMAGES, truth, epochs=2, verbose=0).history["loss"]
    assert np.isfinite(last) and last != first


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:Quantizing:tfquant.TfquantWarning")  # Of its random weights.
def test_a_segmenter_predicts_and_trains():
    backbone = models.DeepLabV3Backbone(encoder(), "P4", 4, [1], "P2", 4, SHAPE)
    converter = layers.DeepLabV3ImageConverter(image_size=SHAPE[:2], scale=1 / 255)
    preprocessor = models.DeepLabV3ImageSegmenterPreprocessor(image_converter=converter)
    task = as_if_trained(models.DeepLabV3ImageSegmenter(backbone, 3, "softmax", preprocessor))
    quantized = tfquant.quantize(task, IMAGES, PLAIN)
    assert sqnr(task.predict(IMAGES, verbose=0), quantized.predict(IMAGES, verbose=0)) > 25
    masks = np.eye(3, dtype="float32")[np.ones((2, *SHAPE[:2]), int)]
    losses = quantized.fit(IMAGES, masks, epochs=3, verbose=0).history["loss"]
    assert losses[-1] < losses[0]


@pytest.mark.parametrize("when", ["before", "after"])
def test_lora_trains_the_adapters_of_the_layers_that_keras_hub_picks(when, tmp_path):
    task = models.LlamaCausalLM(models.LlamaBackbone(48, **SIZES))
    ids = np.random.default_rng(0).integers(1, 48, (16, 8), "int32")
    x = {"token_ids": ids, "padding_mask": np.ones_like(ids)}
    quantized = tfquant.quantize(task, x, "int4-groups")
    task.backbone.enable_lora(2)
    if when == "before":
        quantized = tfquant.quantize(task, x, "int4-groups")
    else:
        quantized.backbone.enable_lora(2)
    assert sorted(w.name for w in quantized.trainable_weights) == sorted(w.name for w in task.trainable_weights)
    assert sqnr(task.backbone(x), quantized.backbone(x)) > 15

    quantized.compile(keras.optimizers.Adam(0.02), keras.losses.SparseCategoricalCrossentropy(from_logits=True))
    losses = quantized.fit(x, ids, epochs=5, verbose=0).history["loss"]
    assert losses[-1] < losses[0]
    stored = onnx.load(tfquant.export(quantized, tmp_path / "model.onnx", x).path).graph.initializer
    assert not [x.dims for x in stored if x.data_type == onnx.TensorProto.FLOAT and np.prod(x.dims) >= 32 * 16]


def test_a_mixture_of_experts_keeps_its_loss():
    model = FAMILIES["mixtral"]()
    x = inputs_for(model)
    totals = []
    for each in model, tfquant.quantize(model, x, "int8-dynamic"):
        each(x, training=True)
        totals.append(float(sum(each.losses)))
    assert totals[0] > 0 and totals[1] == pytest.approx(totals[0], rel=0.05)


@pytest.mark.parametrize("name", ["model.keras", "model.h5"])
def test_special_tokens_survive_saving(name, tmp_path):
    vocabulary = {word: index for index, word in enumerate(["!", "<|im_start|>", "<|im_end|>", "a", "b", "ab", "Ġ"])}
    tokenizer = models.Llama3Tokenizer(vocabulary, ["a b"], "<|im_start|>", "<|im_end|>", set())
    preprocessor = models.Llama3CausalLMPreprocessor(tokenizer, sequence_length=8)
    quantized = tfquant.quantize(
        models.Llama3CausalLM(models.Llama3Backbone(7, **SIZES), preprocessor), None, "int8-dynamic"
    )
    quantized.compile(sampler="greedy")
    quantized.save(tmp_path / name)
    loaded = tfquant.load(tmp_path / name)
    assert loaded.preprocessor.tokenizer.end_token_id == 2
    assert loaded.generate("ab", max_length=5) == quantized.generate("ab", max_length=5)
