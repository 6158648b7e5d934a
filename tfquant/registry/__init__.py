"""What each layer class is: its weights, their channel axes, and the kind of range its output needs."""

from tfquant.registry.activations import activation_of, function_name
from tfquant.registry.builtin import OWN, SAME, register_builtins
from tfquant.registry.config import (
    QuantizeConfig,
    Weight,
    bias_of,
    computes_as,
    config_for,
    register,
    registered_class,
    values_of,
    weights_of,
    with_lora,
)

register_builtins()
