"""How one tensor is quantized."""

import dataclasses
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import tensorflow as tf

from tfquant import formats
from tfquant.errors import TfquantError, check_choice
from tfquant.formats.base import is_whole
from tfquant.formats.block import WHOLE_AXIS
from tfquant.formats.shapes import BlockShape

FLOAT = "float32"
"""The format that switches quantization off."""

_CHOICES = {
    "scale": ("float", "power_of_two", "dynamic", "derived", "none"),
    "granularity": ("tensor", "channel", "group", "row", "token", "sample"),
    "rounding": formats.ROUNDINGS,
    "calibration": ("minmax", "percentile", "mse", "kl"),
    "update": ("auto", "fixed", "widened", "tracked", "learned"),
}


@dataclass(frozen=True)
class Precision:
    """Complete settings for one tensor. docs/recipes.md explains each."""

    format: formats.Format
    scale: str
    granularity: str
    zero_point: bool
    rounding: str = "nearest_even"
    calibration: str = "mse"
    percentile: float = 99.999
    update: str = "auto"
    group_size: int = 32

    @property
    def is_calibrated(self) -> bool:
        """Whether the tensor has a range that is found from data and stored."""
        return self.scale in ("float", "power_of_two")

    @property
    def is_integer(self) -> bool:
        return isinstance(self.format, formats.Integer) and self.scale != "none"

    @property
    def scaler(self) -> formats.Block | None:
        """What computes the scales in each call, if they are dynamic."""
        return self.format if isinstance(self.format, formats.Block) else None

    @property
    def element(self) -> formats.Format:
        """The format of the values, without their scales."""
        return self.scaler.element if self.scaler else self.format

    def absorbs(self, activation: str | None) -> bool:
        """Whether a calibrated range can do this ReLU by clipping. A power of two cannot end the range at 6."""
        return self.zero_point and (activation == "relu" or (activation == "relu6" and self.scale == "float"))

    def block_shape(self, shape: Sequence[int | None], channel_axes: Sequence[int] = ()) -> BlockShape:
        """Which values share a scale in a tensor of this shape."""
        if self.scaler:
            return self.scaler.block_shape(tf.TensorShape(shape))
        kept = [axis % len(shape) for axis in channel_axes]
        if self.granularity == "row" or (self.granularity == "group" and not kept):
            kept = list(range(len(shape) - 1))
        summed = summed_axis(shape, kept)
        if self.granularity == "group" and summed is not None and (shape[summed] or 0) > self.group_size:
            return tuple(self.group_size if axis == summed else 1 for axis in range(len(shape)))
        return tuple(1 if axis in kept else None for axis in range(len(shape))) if kept else ()

    def along(self, axis: int) -> "Precision":
        """With its blocks, if it has any and names no axis for them, along `axis`."""
        format = self.format
        return dataclasses.replace(self, format=format.along(axis)) if isinstance(format, formats.Block) else self

    def to_dict(self) -> dict[str, Any]:
        return {**vars(self), "format": self.format.name}


class Settings(Mapping[str, Any]):
    """Some of a `Precision`'s fields, checked and frozen. A format alone stands for `{"format": format}`."""

    def __init__(self, given: "SettingsLike") -> None:
        if isinstance(given, Precision):
            given = given.to_dict()
        values = dict(given) if isinstance(given, Mapping) else {"format": given}
        for key, value in values.items():
            check_choice("setting", key, (field.name for field in dataclasses.fields(Precision)))
            if key in _CHOICES:
                check_choice(key, value, _CHOICES[key])
        if values.get("format", FLOAT) != FLOAT:
            values["format"] = formats.get(values["format"]).name
        if not isinstance(values.get("zero_point", False), bool):
            raise TfquantError(f"zero_point must be true or false, not {values['zero_point']!r}.")
        percentile = values.get("percentile", 100)
        if not isinstance(percentile, int | float) or not 50 < percentile <= 100:
            raise TfquantError(f"percentile must be a number above 50 and at most 100, not {percentile!r}.")
        if not is_whole(size := values.get("group_size", 32), 2, WHOLE_AXIS):
            raise TfquantError(f"group_size must be a whole number from 2 up, such as 32, not {size!r}.")
        self._values = values

    def __getitem__(self, key: str) -> Any:
        return self._values[key]

    def __iter__(self) -> Iterator[str]:
        return iter(self._values)

    def __len__(self) -> int:
        return len(self._values)

    def __hash__(self) -> int:
        return hash(frozenset(self.items()))

    def __repr__(self) -> str:
        return repr(self.to_plain())

    def to_plain(self) -> str | dict[str, Any]:
        return self["format"] if set(self) == {"format"} else dict(self)


SettingsLike = str | formats.Format | Precision | Mapping[str, Any]


def complete(given: SettingsLike | None, role: str) -> Precision | None:
    """Fills in the defaults for the format and role. None means that the tensor stays float."""
    values = {} if given is None else dict(Settings(given))
    if values.get("format", FLOAT) == FLOAT:
        return None
    format = values["format"] = formats.get(values["format"])
    if role == "weight" and isinstance(format, formats.Ternary | formats.Binary) and "scale" not in values:
        # Weights lie far below 1. A stored scale would stop the gradient of the half that exceeds it.
        format = values["format"] = formats.Block(format)
    if values.get("scale") == "dynamic":
        format = _dynamic(format, values.pop("granularity", "row" if role == "weight" else "token"), values)
        values |= {"format": format, "scale": "none"}
    integer = isinstance(format, formats.Integer)
    scale = values.setdefault("scale", "none" if not integer else "derived" if format.bits == 32 else "float")
    values.setdefault("granularity", "channel" if role == "weight" else "tensor")
    values.setdefault("zero_point", integer and format.min == 0 and scale != "none")
    precision = Precision(**values)

    if role in ("gradient", "weight_gradient") and scale != "none":
        raise TfquantError(f"A {role} cannot be calibrated. Use a scale per call, such as 'dynamic_{format.name}'.")
    if scale == "derived" and role != "bias":
        raise TfquantError(f"{format.name} with a derived scale is for biases only. Give the {role} 2 to 16 bits.")
    if precision.zero_point and not (integer and precision.is_calibrated):
        raise TfquantError(f"{format.name} cannot have a zero point: only calibrated integers do. Remove zero_point.")
    if precision.granularity in ("token", "sample"):
        raise TfquantError(f"A scale per {precision.granularity} is computed at run time. Set scale to 'dynamic'.")
    if precision.granularity != "tensor" and role != "weight":
        raise TfquantError(
            f"Only weights have a stored scale per {precision.granularity}. Give the {role} granularity 'tensor'."
        )
    return precision


def summed_axis(shape: Sequence[int | None], channel_axes: Sequence[int]) -> int | None:
    """The axis along which a weight's groups lie. Hardware takes one scale out of a sum of products."""
    outputs = [axis % len(shape) for axis in channel_axes]
    return max((axis for axis, size in enumerate(shape) if axis not in outputs and size != 1), default=None)


def _dynamic(element: formats.Format, granularity: str, values: Mapping[str, Any]) -> formats.Block:
    """Scales that are computed in each call. A weight's blocks lie along its inputs, so its channels are its rows."""
    size = {"tensor": None, "group": values.get("group_size", 32)}.get(granularity, WHOLE_AXIS)
    return formats.Block(element, size, spatial=granularity == "sample")
