"""Tiny random models of KerasHub's families, and inputs for them."""

import keras
import numpy as np
from keras_hub import models

from tests.models import as_if_trained

VOCABULARY = 50
_SIZES = {"num_layers": 1, "hidden_dim": 32, "intermediate_dim": 64}
_TEXT = {**_SIZES, "vocabulary_size": VOCABULARY, "num_heads": 4}
_GROUPED = {**_SIZES, "vocabulary_size": VOCABULARY, "num_query_heads": 4, "num_key_value_heads": 2}
_IMAGE = {"image_shape": (16, 16, 3), "num_layers": 1, "hidden_dim": 32, "num_heads": 4}

FAMILIES = {
    "bert": lambda: models.BertTextClassifier(models.BertBackbone(**_TEXT), 3),
    "distilbert": lambda: models.DistilBertBackbone(**_TEXT),
    "roberta": lambda: models.RobertaBackbone(**_TEXT),
    "albert": lambda: models.AlbertBackbone(**{**_TEXT, "num_layers": 2}, embedding_dim=16),
    "deberta": lambda: models.DebertaV3Backbone(**_TEXT, max_sequence_length=32, bucket_size=8),
    "esm": lambda: models.ESMBackbone(**_TEXT),
    "gpt2": lambda: models.GPT2CausalLM(models.GPT2Backbone(**_TEXT)),
    "opt": lambda: models.OPTCausalLM(models.OPTBackbone(**_TEXT)),
    "bloom": lambda: models.BloomCausalLM(models.BloomBackbone(**_TEXT)),
    "neox": lambda: models.GPTNeoXCausalLM(models.GPTNeoXBackbone(**_TEXT)),
    "falcon": lambda: models.FalconBackbone(VOCABULARY, num_attention_heads=4, **_SIZES),
    "llama": lambda: models.LlamaCausalLM(models.LlamaBackbone(**_GROUPED)),
    "mistral": lambda: models.MistralCausalLM(models.MistralBackbone(**_GROUPED, sliding_window=4)),
    "mixtral": lambda: models.MixtralBackbone(**_GROUPED, num_experts=3),
    "qwen3": lambda: models.Qwen3CausalLM(models.Qwen3Backbone(**_GROUPED, head_dim=8)),
    "gemma": lambda: models.GemmaCausalLM(models.GemmaBackbone(**_GROUPED, head_dim=8, final_logit_soft_cap=30)),
    "phi3": lambda: models.Phi3CausalLM(models.Phi3Backbone(**_GROUPED)),
    "bart": lambda: models.BartSeq2SeqLM(models.BartBackbone(**_TEXT)),
    "t5": lambda: models.T5Backbone(**_TEXT),
    "whisper": lambda: models.WhisperBackbone(**_TEXT, num_mels=8, max_encoder_sequence_length=24),
    "vit": lambda: models.ViTImageClassifier(models.ViTBackbone(**_IMAGE, patch_size=4, mlp_dim=64), 3),
    "deit": lambda: models.DeiTBackbone(**_IMAGE, patch_size=4, intermediate_dim=64),
    "dinov2": lambda: models.DINOV2Backbone(
        **_IMAGE, patch_size=4, intermediate_dim=64, position_embedding_shape=(16, 16), num_register_tokens=2
    ),
}

_TWO = {"num_layers": 2}
_WIDE = {**_GROUPED, **_TWO, "hidden_dim": 64}
CAUSAL = {
    "gpt2": lambda: models.GPT2CausalLM(models.GPT2Backbone(**_TEXT | _TWO)),
    "opt": FAMILIES["opt"],
    "bloom": FAMILIES["bloom"],
    "neox": lambda: models.GPTNeoXCausalLM(models.GPTNeoXBackbone(**_TEXT | _TWO, rotary_percentage=0.5)),
    "falcon": FAMILIES["falcon"],
    "llama": lambda: models.LlamaCausalLM(models.LlamaBackbone(**_WIDE, tie_word_embeddings=True)),
    "mistral": lambda: models.MistralCausalLM(models.MistralBackbone(**_WIDE, sliding_window=4)),
    "mixtral": FAMILIES["mixtral"],
    "qwen3": lambda: models.Qwen3CausalLM(models.Qwen3Backbone(**_WIDE, head_dim=16)),
    "gemma": lambda: models.GemmaCausalLM(
        models.GemmaBackbone(
            **_WIDE, head_dim=16, attention_logit_soft_cap=5, use_sliding_window_attention=True, sliding_window_size=5
        )
    ),
    "phi3": FAMILIES["phi3"],
    "bart": FAMILIES["bart"],
    "t5": lambda: decoder_output(FAMILIES["t5"]()),
    "whisper": lambda: decoder_output(FAMILIES["whisper"]()),
}


def decoder_output(backbone):
    return keras.Model(backbone.input, backbone.output["decoder_sequence_output"])


def build(family):
    return as_if_trained(FAMILIES[family]())


def inputs_for(model, count=16, length=12):
    """Random tokens, of which the last are padding in every other sample, or random features."""
    random = np.random.default_rng(0)

    def values(spec):
        shape = (count, *(size or length for size in spec.shape[1:]))
        if "float" in spec.dtype and "mask" not in spec.name:
            return random.normal(size=shape).astype(spec.dtype)
        if "mask" not in spec.name:
            return random.integers(0, 2 if "segment" in spec.name else VOCABULARY, shape).astype(spec.dtype)
        mask = np.ones(shape, spec.dtype)
        mask[::2, -3:] = 0
        return mask

    return keras.tree.map_structure(values, model.input)
