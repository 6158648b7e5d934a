"""A grid: the values that one tensor may take, `scale * (q - zero_point)`."""

import math
from types import SimpleNamespace
from typing import Any, Literal, NamedTuple, TypeAlias

import numpy as np
import tensorflow as tf
from numpy.typing import DTypeLike

from tfquant.formats import Block, Format, Integer
from tfquant.formats.fake import round_to_grid
from tfquant.formats.rounding import power_of_two
from tfquant.formats.shapes import BlockShape, expand_blocks, is_grouped
from tfquant.recipe import Precision

# Never zero, and the product of two such scales, which a bias has, is still a normal float32.
_SMALLEST_SCALE = 2.0**-40

Values: TypeAlias = tf.types.experimental.TensorLike
"""A tensor, an array or a number."""

# NumPy's names for TensorFlow's functions. On a few values, an eager operation takes far longer than NumPy's.
_TENSORFLOW = SimpleNamespace(
    minimum=tf.minimum,
    maximum=tf.maximum,
    where=tf.where,
    rint=tf.math.rint,
    clip=tf.clip_by_value,
    float32=lambda x: tf.cast(x, tf.float32),
)


class Grid(NamedTuple):
    """A format, which values share a scale, and where the scales come from."""

    format: Format
    rounding: str
    scale: Values = None
    """One for each block. None if the format needs none, or if a dynamic grid has not been `fitted`."""
    zero_point: Values = None
    block: BlockShape = ()
    source: Literal["stored", "fixed", "derived", "dynamic", "none"] = "stored"
    scaler: Block | None = None
    """What computes a dynamic grid's scales."""

    @property
    def name(self) -> str:
        return (self.scaler or self.format).name

    @property
    def is_grouped(self) -> bool:
        return is_grouped(self.block)

    def fitted(self, x: Values) -> "Grid":
        """With the scales that a dynamic grid has for `x`. Its zero points need not be whole numbers."""
        if self.scaler is None:
            return self
        x = tf.cast(x, tf.float32)
        scale, offset = self.scaler.scales(x, block := self.scaler.block_shape(x.shape))
        return self._replace(scale=scale, zero_point=None if offset is None else -offset / scale, block=block)

    def expanded(self, like: Values) -> "Grid":
        """With a scale and zero point that broadcast against `like`."""
        scale, zero_point = (x if x is None else expand_blocks(x, self.block, like) for x in self[2:4])
        return self._replace(scale=scale, zero_point=zero_point, block=())

    def as_arrays(self) -> "Grid":
        """With its scale and zero point in NumPy."""
        scale, zero_point = (x if x is None else np.asarray(x) for x in self[2:4])
        return self._replace(scale=scale, zero_point=zero_point)

    def round(self, x: Values) -> tf.Tensor:
        """The grid's values for `x`, with no gradient. Stochastic rounding is taken as rounding to nearest."""
        x, rounding = tf.cast(x, tf.float32), "nearest_even" if self.rounding == "stochastic" else self.rounding
        if self.scaler:
            return self.scaler.round(x, rounding)
        return round_to_grid(x, self.format, rounding, *self.expanded(x)[2:4])

    def rounded(self, x: Values) -> np.ndarray:
        """`round`, as an array. It is the same bit for bit, and for plain integers several times quicker."""
        if self.scaler or self.is_grouped or self.rounding != "nearest_even" or not isinstance(self.format, Integer):
            return np.asarray(self.round(x))
        offset = np.asarray(0 if self.zero_point is None else self.zero_point, np.float32)
        scale = np.asarray(1 if self.scale is None else self.scale, np.float32)
        with np.errstate(over="ignore", invalid="ignore"):
            steps = np.asarray(np.asarray(x, np.float32) / scale)
            np.rint(steps, out=steps)
            steps.clip(np.float32(self.format.min) - offset, np.float32(self.format.max) - offset, out=steps)
            steps *= scale
        return steps

    def integers(self, rounded: Values, dtype: DTypeLike = np.int64) -> np.ndarray:
        """The whole numbers that stand for values already on the grid."""
        scale, zero_point = self.expanded(rounded)[2:4]
        # One array in the narrowest float that is exact, since a table may take gigabytes.
        steps: np.ndarray = np.array(rounded, np.float32 if self.format.bits <= 16 else np.float64)
        steps /= np.asarray(scale)
        steps += 0 if zero_point is None else np.asarray(zero_point)
        return np.rint(steps, out=steps).clip(self.format.min, self.format.max, out=steps).astype(dtype)

    def ends(self) -> tuple[Values, Values]:
        """Each block's least and greatest value."""
        offset = 0.0 if self.zero_point is None else self.zero_point
        return (self.format.min - offset) * self.scale, (self.format.max - offset) * self.scale


@np.errstate(over="ignore", invalid="ignore")
def grid_for_range(precision: Precision, low: Values, high: Values) -> Grid:
    """The finest grid that covers `low` to `high` and holds zero exactly. Tensors give tensors, and arrays arrays."""
    ops: Any = _TENSORFLOW if tf.is_tensor(low) or tf.is_tensor(high) else np
    format = precision.format
    zero, one, least, most = np.array([0, 1, format.min, format.max], np.float32)
    low, high = ops.minimum(ops.float32(low), zero), ops.maximum(ops.float32(high), zero)
    # A tensor of zeros fits any grid; a unit range keeps the biases derived from it sensible.
    high = ops.where(high > low, high, one)
    if precision.zero_point:
        scale = (high - low) / (most - least)
    else:
        scale = ops.maximum(high / most, low / least) if least else high / most
    scale = ops.maximum(scale, np.float32(_SMALLEST_SCALE))
    if precision.scale == "power_of_two":
        # The margin keeps an exact power of two from rounding up.
        scale = ops.float32(power_of_two(tf.math.ceil(tf.math.log(scale) / math.log(2) - 1e-5)))
    if not precision.zero_point:
        return Grid(format, precision.rounding, scale)
    zero_point = ops.clip(ops.rint(-low / scale + least), least, most)
    return Grid(format, precision.rounding, scale, zero_point)


def grid_for_fixed_range(precision: Precision, low: float, high: float) -> Grid:
    """For softmax, sigmoid and tanh: the top value is given up, so that the scale is a power of two."""
    levels = precision.format.max - (precision.format.min if precision.zero_point else 0) + 1
    step = ((high - low) if precision.zero_point else max(high, -low)) / levels
    zero_point = tf.constant(precision.format.min - round(low / step), tf.float32) if precision.zero_point else None
    return Grid(precision.format, precision.rounding, tf.constant(step, tf.float32), zero_point, source="fixed")
