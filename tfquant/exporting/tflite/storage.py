"""The trained grids in TFLite's types."""

import numpy as np

from tfquant.errors import TfquantError
from tfquant.exporting.source import Rounding
from tfquant.exporting.tflite.editor import Operand, QuantizedType, constant
from tfquant.formats import Integer


def activation_type(rounding: Rounding) -> QuantizedType:
    grid = rounding.grid
    own = QuantizedType(grid.format.name, float(grid.scale), int(grid.zero_point or 0))
    return own.shifted("int8") if own.dtype == "uint8" else own


def check_format(rounding: Rounding) -> None:
    """Refuses a grid that TFLite's kernels cannot compute on."""
    grid, format, role = rounding.grid, rounding.grid.format, rounding.quantizer.role
    is_integer, is_symmetric = isinstance(format, Integer) and grid.scale is not None, not np.any(grid.zero_point)
    if role == "activation":
        fits = format.name in ("int8", "uint8") or (format.name == "int16" and is_symmetric)
        has = "activations are int8, uint8, or int16 without a zero point"
    elif role == "weight":
        fits = is_symmetric and format.min < 0 and format.bits <= 8
        has = "weights are signed integers of at most 8 bits, without a zero point"
    else:
        fits, has = True, "biases are integers"
    if not (is_integer and fits):
        raise TfquantError(
            f"{rounding.layer} has its {role} in {format.name}, which TFLite cannot hold: its {has}, with a stored "
            "scale. Quantize with 'int8', 'w4a8' or 'w8a16', or export to ONNX."
        )
    if role == "activation" and grid.rounding in ("floor", "truncate"):
        raise TfquantError(
            f"{rounding.layer} rounds its output by {grid.rounding}, and TFLite rounds to the nearest. "
            "Quantize with rounding 'nearest_even' to export."
        )


def stored_weight(x: Operand, dtype: str, axes: tuple[int, ...] = ()) -> Operand | None:
    """`x` as its trained integers, if it is a weight whose scale varies along one of `axes` or not at all.

    "int4" is for the weights that fit it; the others get "int8".
    """
    if not (rounding := x.rounding) or rounding.values is None or rounding.quantizer.role != "weight":
        return None
    scale = x.layout(np.broadcast_to(rounding.grid.scale, rounding.values.shape))
    varies = [axis for axis in range(scale.ndim) if (scale != scale.take([0], axis)).any()]
    if len(varies) > 1 or not set(varies) <= set(axes):
        return None
    whole = np.rint(x.data / scale).astype(np.int16 if dtype == "int16" else np.int8)
    stored = constant(whole, x.fields.name)
    if dtype == "int4" and rounding.grid.format.bits <= 4:
        nibbles = np.append(whole, np.zeros(scale.size % 2, np.int8)).view(np.uint8) & 15
        stored.data = nibbles[::2] | nibbles[1::2] << 4
    else:
        dtype = stored.dtype
    scales = scale[tuple(slice(None) if axis in varies else 0 for axis in range(scale.ndim))]
    return stored.quantize(dtype, scales, axis=sum(varies))
