"""Every causal family decodes the same with and without a cache."""

import keras
import numpy as np
import onnx
import pytest

import tfquant
from tests.decoding import decode, open_exact
from tests.hub.families import CAUSAL, inputs_for
from tests.models import sqnr

# With float activations, nothing but the cache can make a difference.
WEIGHTS_ONLY = tfquant.Recipe([tfquant.Rule(layer="dense", weight={"format": "uint4", "granularity": "group"})])
UNFUSED = {"bloom", "falcon", "t5"}  # Their scores have a bias.
FAMILIES = [family if family == "llama" else pytest.param(family, marks=pytest.mark.slow) for family in CAUSAL]


def attentive(family):
    """With weights so large that attention is far from an average."""
    keras.utils.set_random_seed(0)
    model, random = CAUSAL[family](), np.random.default_rng(0)
    for variable in (variable for variable in model.trainable_weights if variable.ndim > 1):
        variable.assign(random.normal(0, 0.2, variable.shape))
    return model


@pytest.mark.filterwarnings("ignore::tfquant.TfquantWarning")
@pytest.mark.parametrize("target", ["onnxruntime", "onnxruntime-genai"])
@pytest.mark.parametrize("family", FAMILIES)
def test_a_padded_batch_decodes_as_the_model_reads_it(family, target, tmp_path):
    model = attentive(family)
    quantized = tfquant.quantize(model, None, WEIGHTS_ONLY)
    report = tfquant.export(quantized, tmp_path / "m.onnx", inputs_for(model, 4), cache=True, target=target)

    prefix = "decoder_" if "decoder_token_ids" in model.input else ""
    data = inputs_for(model, 3, 20)
    data[f"{prefix}padding_mask"][:] = 1
    others = dict(data)
    if prefix:
        encoder = open_exact(tmp_path / "m_encoder.onnx")
        results = encoder.run(None, {x.name: data[x.name] for x in encoder.get_inputs()})
        others |= {y.name: result for y, result in zip(encoder.get_outputs(), results, strict=True)}
    expected = np.asarray(quantized(data))
    domains = {node.domain for node in onnx.load(report.path).graph.node}
    is_fused = target == "onnxruntime-genai" and family not in UNFUSED
    assert domains == ({"", "com.microsoft"} if is_fused else {""})
    for side in ["right"] if is_fused else ["right", "left"]:
        for row, found in enumerate(decode(report.path, data[f"{prefix}token_ids"], [7, 2, 5], others, side)):
            assert sqnr(expected[row, : len(found)], found) > 70


@pytest.mark.filterwarnings("error:.*reads the whole text", "ignore:Quantizing")
@pytest.mark.parametrize(
    "family",
    [case for case, name in zip(FAMILIES, CAUSAL, strict=True) if name not in ("falcon", "mixtral", "t5", "whisper")],
)
def test_generate_writes_what_the_whole_model_predicts(family):
    model = attentive(family)
    quantized = tfquant.quantize(model, None, "int8-dynamic")
    quantized.compile(sampler="greedy")
    prefix = "decoder_" if "decoder_token_ids" in model.input else ""
    data = inputs_for(model, 2, 14)
    data[f"{prefix}padding_mask"][:] = np.arange(14) < np.array([[3], [6]])
    tokens = quantized.generate(data, stop_token_ids=None)[f"{prefix}token_ids"]

    whole = {**data, f"{prefix}token_ids": tokens, f"{prefix}padding_mask": np.ones_like(tokens)}
    predicted, is_new = np.argmax(quantized(whole), -1)[:, :-1], data[f"{prefix}padding_mask"][:, 1:] == 0
    np.testing.assert_array_equal(tokens[:, 1:][is_new], predicted[is_new])
