"""Activation functions, however a model spells them."""

from typing import Any

import keras

from tfquant.registry.config import QuantizeConfig, computes_as

# Fixed ranges are those of TFLite's specification, which suit other runtimes as well.
_CONFIGS = {
    "linear": QuantizeConfig(output="same"),
    "relu": QuantizeConfig(output="same"),
    "softmax": QuantizeConfig(output=(0.0, 1.0), inputs=1, family="softmax"),
    "sigmoid": QuantizeConfig(output=(0.0, 1.0), family="sigmoid"),
    "tanh": QuantizeConfig(output=(-1.0, 1.0), family="tanh"),
    "exponential": QuantizeConfig(output="float", reason="its output has no bounded range"),
    "log_softmax": QuantizeConfig(output="float", reason="its output has no bounded range"),
}


def function_name(function: Any) -> str | None:
    """The name of one of `keras.activations`. A user's function of the same name does not count."""
    name = getattr(function, "__name__", "")
    return name if getattr(keras.activations, name, None) is function else None


def activation_of(layer: keras.Layer) -> str | None:
    """Which of `keras.activations` the layer is, if it is nothing more."""
    if computes_as(layer, keras.layers.Activation):
        return function_name(layer.activation)
    if computes_as(layer, keras.layers.ReLU) and not layer.negative_slope and not layer.threshold:
        return {None: "relu", 6: "relu6"}.get(layer.max_value)
    return "softmax" if computes_as(layer, keras.layers.Softmax) else None


def activation_config(layer: keras.Layer) -> QuantizeConfig:
    """That of a layer which only applies an activation function."""
    return _CONFIGS.get(activation_of(layer) or "", QuantizeConfig())
