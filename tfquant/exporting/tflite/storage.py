"""The trained grids in TFLite's types."""

import math
from typing import NamedTuple

import numpy as np

from tfquant.errors import TfquantError
from tfquant.exporting.source import Rounding
from tfquant.exporting.tflite.editor import Operand, QuantizedType, constant
from tfquant.formats import Block, Integer
from tfquant.formats.block import WHOLE_AXIS
from tfquant.layers.operands import WithConstant


def activation_type(rounding: Rounding) -> QuantizedType:
    """An activation's grid in TFLite's signed types."""
    grid = rounding.grid
    own = QuantizedType(grid.format.name, float(grid.scale), int(grid.zero_point or 0))
    return own.shifted("int8") if own.dtype == "uint8" else own


def check_format(rounding: Rounding) -> None:
    """Refuses a grid that TFLite's kernels cannot compute on."""
    grid, format, role = rounding.grid, rounding.grid.format, rounding.quantizer.role
    is_integer, is_symmetric = isinstance(format, Integer) and grid.scale is not None, not np.any(grid.zero_point)
    if role == "activation" and grid.scaler:
        plain = (Block(format, WHOLE_AXIS, spatial=spatial) for spatial in (False, True))
        is_integer = fits = format.name == "int8_narrow" and grid.scaler in plain
        has = "scales at run time are for int8_narrow, one for each token or sample"
    elif role == "activation":
        fits = format.name in ("int8", "uint8") or (format.name == "int16" and is_symmetric)
        has = "activations are int8, uint8, or int16 without a zero point, with a stored scale"
    elif role == "weight":
        is_operand = isinstance(getattr(rounding.node.layer, "layer", None), WithConstant)
        is_kernel = format.bits <= 8 and (grid.is_grouped or (is_symmetric and format.min < 0))
        fits = is_kernel or (is_operand and format.name in ("uint8", "int16_narrow"))
        has = "weights are signed integers of at most 8 bits, with a stored scale and, but for groups, no zero point"
    else:
        fits, has = True, "biases are integers"
    if not (is_integer and fits):
        raise TfquantError(
            f"{rounding.layer} has its {role} in {grid.name}, which TFLite cannot hold: its {has}. "
            "Quantize with 'int8', 'w4a8' or 'w8a16', or export to ONNX."
        )
    if role == "activation" and grid.rounding in ("floor", "truncate"):
        raise TfquantError(
            f"{rounding.layer} rounds its output by {grid.rounding}, and TFLite rounds to the nearest. "
            "Quantize with rounding 'nearest_even' to export."
        )


class Weight(NamedTuple):
    """A trained weight as its operator takes it: `(integers - zero_point) * scale`."""

    name: str
    bits: int
    integers: np.ndarray
    scale: np.ndarray
    """Along each axis it has one value, one for each index, or one for each of some equal groups."""
    zero_point: np.ndarray

    @property
    def axes(self) -> list[int]:
        """Those along which the grid varies."""
        return [axis for axis, size in enumerate(self.scale.shape) if size > 1]

    def along(self, axis: int | None) -> "Weight | None":
        """With a scale for each index of this axis or one for all, and no zero point, if the grid is such."""
        if self.zero_point.any() or not set(self.axes) <= {axis}:
            return None
        if axis is None or not self.axes:
            return self
        return self._replace(scale=self.scale.repeat(self.integers.shape[axis] // self.scale.size, axis))

    def stored(self, dtype: str = "int8", *, scaled: bool = True) -> Operand:
        """As a constant. "int4" is for the weights that fit it. Unless it is `scaled`, it holds plain integers."""
        x = constant(self.integers.astype(np.int16) if dtype == "int16" else self.integers, self.name)
        if dtype == "int4" and self.bits <= 4:
            x.data = _packed(self.integers)
        else:
            dtype = x.dtype
        if not scaled:
            return x.quantize(dtype, 1)
        return x.quantize(dtype, self.scale, int(self.zero_point.flat[0]), axis=sum(self.axes))


def weight_of(x: Operand) -> Weight | None:
    """The trained integers behind a float constant. None if it is no quantized weight."""
    if not (rounding := x.rounding) or rounding.weights is None or rounding.quantizer.role != "weight":
        return None
    grid, shape = rounding.grid.expanded(rounding.weights), tuple(rounding.weights.shape)
    # TFLite's integers are signed.
    shift = 0 if grid.format.min else (grid.format.max + 1) // 2
    parts = grid.scale, np.asarray(0 if grid.zero_point is None else grid.zero_point, np.float32) - shift
    scale, zero_point = (x.layout(np.broadcast_to(part, shape)) for part in parts)
    integers = np.rint(x.data / scale + zero_point).astype(np.int8 if grid.format.bits <= 8 else np.int16, order="C")
    runs = tuple(slice(None, None, _run_length([scale, zero_point], axis)) for axis in range(scale.ndim))
    return Weight(x.fields.name, grid.format.bits, integers, np.array(scale[runs]), np.array(zero_point[runs]))


def integers_of(kernel: Operand) -> np.ndarray:
    """Those of a stored kernel, in its shape."""
    data = np.asarray(kernel.data)
    if kernel.dtype != "int4":
        return data
    nibbles = np.stack([data << 4, data], -1).view(np.int8) >> 4
    return nibbles.ravel()[: math.prod(kernel.shape)].reshape(kernel.shape)


def with_integers(kernel: Operand, integers: np.ndarray, dtype: str | None = None) -> Operand:
    """A kernel with the same scales, and by default the same type."""
    grid, dtype = kernel.fields.quantization, dtype or kernel.dtype
    x = constant(np.ascontiguousarray(integers), kernel.fields.name)
    x.data = _packed(integers) if dtype == "int4" else x.data
    return x.quantize(dtype, grid.scale, int(grid.zeroPoint[0]), grid.quantizedDimension)


def _packed(integers: np.ndarray) -> np.ndarray:
    nibbles = np.append(integers, np.zeros(integers.size % 2, np.int8)).view(np.uint8) & 15
    return nibbles[::2] | nibbles[1::2] << 4


def _run_length(arrays: list[np.ndarray], axis: int) -> int:
    """The size of the largest equal groups along the axis in which no array changes."""
    others = tuple(each for each in range(arrays[0].ndim) if each != axis)
    changes = [np.flatnonzero(np.diff(x, axis=axis).any(others)) + 1 for x in arrays if x.strides[axis]]
    return int(np.gcd.reduce(np.concatenate([[arrays[0].shape[axis]], *changes])))
