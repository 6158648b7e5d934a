"""Which ONNX type holds each format."""

from typing import NamedTuple

import numpy as np
from onnx_ir import DataType

from tfquant.errors import TfquantError
from tfquant.exporting.source import Rounding
from tfquant.formats import Integer

_FLOAT8 = {"float8_e4m3fn": DataType.FLOAT8E4M3FN, "float8_e5m2": DataType.FLOAT8E5M2}


class Container(NamedTuple):
    """The ONNX type that holds a format's values."""

    dtype: np.dtype
    opset: int
    """The first opset in which this type works."""
    clips: bool
    """Whether the type has more values than the format."""
    offset: int = 0
    """Added to the integers and the zero point alike."""


def container_for(rounding: Rounding, pack: bool) -> Container:
    """The narrowest that fits. Raises for a format that ONNX cannot hold."""
    format, quantizer = rounding.grid.format, rounding.quantizer
    if isinstance(format, Integer) and rounding.grid.scale is not None:
        # onnxruntime has no integer kernels for 4-bit types, and a bias gains nothing from one.
        widths = (4, 8, 16, 32) if pack and quantizer.role != "bias" else (8, 16, 32)
        width = next(width for width in widths if width >= format.bits)
        # Signed activations have no kernel for unsigned weights, and every kind has one for signed weights.
        offset = -(2 ** (format.bits - 1)) if width == 8 and quantizer.role == "weight" and not format.signed else 0
        dtype = DataType[f"{'' if format.signed or offset else 'U'}INT{width}"].numpy()
        opset = 21 if width in (4, 16) or rounding.grid.is_grouped else 13
        container = Container(dtype, opset, format.bits < width or format.narrow, offset)
    elif rounding.grid.name.removesuffix("_sat") in _FLOAT8:
        # Opset 19 has these types, but onnxruntime moves them through a Transpose, which needs 21.
        container = Container(_FLOAT8[format.name.removesuffix("_sat")].numpy(), 21, False)
    else:
        raise TfquantError(
            f"The {quantizer.role} of {rounding.layer} is in {rounding.grid.name}, which QuantizeLinear cannot hold: "
            "ONNX has integers and float8_e4m3fn or float8_e5m2, with stored scales. Quantize to one of those."
        )
    if rounding.weights is None and rounding.grid.rounding in ("floor", "truncate"):
        raise TfquantError(
            f"{rounding.layer} rounds its output by {rounding.grid.rounding}, and ONNX rounds to the nearest. "
            "Quantize with rounding 'nearest_even' to export."
        )
    return container


def stored_values(rounding: Rounding, container: Container) -> np.ndarray:
    """A weight or bias as the file holds it."""
    grid = rounding.grid
    if isinstance(grid.format, Integer):
        wide = np.int16 if grid.format.bits < 16 else np.int32
        return (grid.integers(rounding.values, wide) + container.offset).astype(container.dtype)
    return (rounding.values / scale_of(rounding)).astype(container.dtype)


def scale_of(rounding: Rounding) -> np.ndarray:
    """As QuantizeLinear takes it."""
    return np.asarray(1 if rounding.grid.scale is None else rounding.grid.scale, np.float32)


def zero_point_of(rounding: Rounding, container: Container) -> np.ndarray:
    """As QuantizeLinear takes it, in the container's type."""
    zero_point = rounding.grid.zero_point
    steps = np.zeros_like(scale_of(rounding)) if zero_point is None else zero_point
    return np.asarray(steps + container.offset).astype(container.dtype)
