"""Pretrained models by their name on Hugging Face."""

from typing import Any

import keras

from tfquant.errors import TfquantError, summary

_PREFIX = "hf://"


def is_hub_name(source: object) -> bool:
    """Whether it is such as "hf://distilbert/distilgpt2"."""
    return isinstance(source, str) and source.startswith(_PREFIX)


def repository_of(name: str) -> str:
    """As Hugging Face's client takes it."""
    return name.removeprefix(_PREFIX)


def open_from_hub(name: str) -> keras.Model:
    """KerasHub's causal language model if it has one for the model's family, and else its backbone."""
    try:
        import keras_hub
    except ImportError as error:
        raise TfquantError(f"{name} needs KerasHub: {summary(error)}. Install tfquant's hub extra.") from error
    try:
        family = type(keras_hub.models.Backbone.from_preset(name, load_weights=False, num_layers=1))
        classes: list[Any] = [each for each in vars(keras_hub.models).values() if isinstance(each, type)]
        generates = any(issubclass(each, keras_hub.models.CausalLM) and each.backbone_cls is family for each in classes)
        model = (keras_hub.models.CausalLM if generates else keras_hub.models.Backbone).from_preset(name)
    except Exception as error:  # KerasHub passes on whatever its downloads and converters raise.
        raise TfquantError(f"KerasHub cannot open {name}: {summary(error)}. Check the name.") from error
    model.hub_name = name
    return model
