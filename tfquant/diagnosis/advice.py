"""What would help a tensor whose rounding causes much of the error. Repairs and `compare` give the same answer."""

from typing import NamedTuple

from tfquant.graph.target import Target
from tfquant.recipe import FLOAT, Precision, SettingsLike

# As good as eight for a weight, and onnxruntime's products cannot saturate on them.
_ENOUGH_WEIGHT_BITS = 7


class Remedy(NamedTuple):
    """The settings to give a tensor, and what they do, in words."""

    settings: SettingsLike
    text: str
    leaves_bytes: bool = False
    """Whether the tensor gets more than 8 bits, which costs its layer the integer kernel."""


def for_weights(precision: Precision, family: str | None, target: Target) -> Remedy:
    """The cheapest step: more scales, then more bits, then float."""
    has_one_scale = precision.is_calibrated and precision.granularity == "tensor"
    if has_one_scale and target.has_channel_scales and family in ("convolution", "dense"):
        return Remedy({"granularity": "channel"}, "each of its channels gets a scale")
    if precision.is_integer and precision.format.bits < _ENOUGH_WEIGHT_BITS:
        return Remedy({"format": "int7_narrow", "zero_point": False}, "its weights get 7 bits")
    if precision.is_integer and family == "embedding" and precision.granularity != "row":
        return Remedy({"granularity": "row"}, "each row of its table gets a scale", leaves_bytes=True)
    return Remedy(FLOAT, "its weights stay float", leaves_bytes=True)


def for_activation(precision: Precision, target: Target) -> Remedy:
    """The cheapest step: 8 bits, then float, or 16 bits where float is costly."""
    if precision.is_integer and precision.format.bits < 8:
        return Remedy("uint8" if precision.zero_point else "int8", "its output gets 8 bits")
    if precision.is_integer and precision.format.bits < 16 and not target.has_float:
        return Remedy("int16", "its output gets 16 bits", leaves_bytes=True)
    return Remedy(FLOAT, "its output stays float", leaves_bytes=True)
