"""Giving a freshly quantized model what the float model has beyond its graph."""

import keras

from tfquant import _internals
from tfquant.graph.replaying import Replay
from tfquant.model.model import QuantizedModel
from tfquant.model.outline import outline_of
from tfquant.model.task import QuantizedTask
from tfquant.registry import with_lora
from tfquant.tasks import preprocessor_of
from tfquant.tracing import Copier


def class_for(model: keras.Model) -> type[QuantizedModel]:
    """The class of its quantized form."""
    is_task = hasattr(model, "preprocess_samples") and hasattr(model, "preprocessor")
    return QuantizedTask if is_task else QuantizedModel


def hand_over(original: keras.Model, replayed: Replay) -> keras.Model:
    """The replayed model, with the original's names, class, attributes, adapters and compile settings."""
    quantized, members = replayed.model, replayed.graph.members
    outline = outline_of(replayed)
    if isinstance(quantized, QuantizedTask):
        quantized.preprocessor = preprocessor_of(original)
        if (sampler := getattr(original, "sampler", None)) is not None:
            quantized.sampler = type(sampler).from_config(sampler.get_config())
    quantized.adopt(outline)
    for layer in with_lora(original):
        # What the adapters have learned is in the kernel that was rounded. Training goes on with new ones.
        if (body := members[id(layer)].body) is not None:
            body.enable_lora(layer.lora_rank, layer.lora_alpha)
    compile_like(original, quantized)
    return quantized


def compile_like(original: keras.Model, quantized: keras.Model) -> None:
    """With the same losses, and with an optimizer and metrics that start afresh."""
    if original.compiled:
        keras.Model.compile(quantized, **Copier()(_internals.compile_arguments(original)))
