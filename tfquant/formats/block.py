"""Scales that are computed from the values in each call."""

import math
from dataclasses import KW_ONLY, dataclass, field, replace

import tensorflow as tf

from tfquant.errors import TfquantError, check_choice
from tfquant.formats.base import Format, is_whole
from tfquant.formats.floating import Float
from tfquant.formats.posit import Posit
from tfquant.formats.rounding import INFINITY
from tfquant.formats.shapes import BlockShape, expand_blocks, reduce_blocks
from tfquant.formats.sign import Binary, Ternary

_E4M3 = Float(4, 3, encoding="nan", saturate=True)
_SMALLEST_SCALE = 2.0**-126  # CPUs take anything smaller for zero

WHOLE_AXIS = 2**24
"""The size that gives each token, or row, one scale."""

STANDARD_NAMES = {
    "block32_pow2_float8_e4m3fn": "mxfp8",
    "block32_pow2_float8_e5m2": "mxfp8_e5m2",
    "block32_pow2_float6_e3m2fn": "mxfp6",
    "block32_pow2_float6_e2m3fn": "mxfp6_e2m3",
    "block32_pow2_float4_e2m1fn": "mxfp4",
    "block32_pow2_int8": "mxint8",
    "block16_e4m3_float4_e2m1fn": "nvfp4",
}


@dataclass(frozen=True)
class Block(Format):
    """Values of the format `element`, times a scale for each block that is computed in each call.

    A block is `size` neighbours along `axis`, or without a size the whole tensor. With `spatial` it also spans every
    other axis but the first. If `size` does not divide the axis, the last block is shorter; without `partial`, the
    whole axis is then one block.

    `scale` is "float" (any float32), "pow2" (a shared exponent, as in OCP MX) or "e4m3" (an 8-bit float times one
    float32 for the tensor, as in NVFP4). Elements saturate. Infinity and NaN stay, and do not affect the scale.
    """

    element: Format
    size: int | None = None
    _: KW_ONLY
    axis: int = -1
    spatial: bool = False
    partial: bool = True
    scale: str = "float"
    bits: int = field(init=False, repr=False, compare=False)

    def __post_init__(self) -> None:
        check_choice("block scale", self.scale, ("float", "pow2", "e4m3"))
        if not isinstance(self.element, Format) or isinstance(self.element, Block):
            raise TfquantError(f"A block cannot hold {str(self.element)!r}: pass a format such as formats.get('int8').")
        if self.size is None and (self.axis, self.spatial, self.partial) != (-1, False, True):
            raise TfquantError(f"{self.name} has one scale for the tensor: axis, spatial and partial need a size.")
        if self.size is not None and not (is_whole(self.size, 1, WHOLE_AXIS) and is_whole(self.axis, -9, 9)):
            raise TfquantError(f"{self.name} is not supported: a block's size is 1 to 2**24 and its axis -9 to 9.")
        object.__setattr__(self, "bits", self.element.bits)

    @property
    def name(self) -> str:
        parts = [
            {None: "dynamic", WHOLE_AXIS: "token"}.get(self.size, f"block{self.size}"),
            f"axis{self.axis}" if self.axis != -1 else "",
            "spatial" if self.spatial else "",
            "" if self.partial else "nopartial",
            self.scale if self.scale != "float" else "",
            self.element.name,
        ]
        name = "_".join(filter(None, parts))
        return STANDARD_NAMES.get(name, name)

    @property
    def max(self) -> float:
        """Float32's, since the scale follows the values."""
        return float(tf.float32.max)

    @property
    def scale_bytes(self) -> int:
        """Stored for each block: its scale, and for unsigned elements a float32 offset."""
        return (4 if self.scale == "float" else 1) + 4 * (self.element.min == 0)

    def along(self, axis: int) -> "Block":
        """The format for a tensor whose channels lie along `axis`, unless this one names an axis itself."""
        return replace(self, axis=axis) if self.size and self.axis == -1 else self

    def block_shape(self, shape: tf.TensorShape) -> BlockShape:
        """Which values share a scale in a tensor of this shape."""
        if self.size is None or shape.rank == 0:
            return ()
        if shape.rank != 1 and (shape.rank is None or not -shape.rank <= self.axis < shape.rank):
            raise TfquantError(f"{self.name} groups along axis {self.axis}, which a tensor of shape {shape} lacks.")
        axis = self.axis % shape.rank  # a bias has only channels, wherever its layer keeps them
        channels = shape[axis] or WHOLE_AXIS
        size = None if channels <= self.size or (channels % self.size and not self.partial) else self.size
        return tuple(size if index == axis else None if self.spatial and index else 1 for index in range(shape.rank))

    def scales(self, x: tf.Tensor, block: BlockShape) -> tuple[tf.Tensor, tf.Tensor | None]:
        """For finite values: each block's scale, and for unsigned elements the real value of its element 0."""
        reference, offset = self._reference(x, block)
        return self._scale(reference), offset

    def round(self, x: tf.Tensor, rounding: str = "nearest_even", seed: tf.Tensor | None = None) -> tf.Tensor:
        x = tf.convert_to_tensor(x)
        block = self.block_shape(x.shape)
        if not self.partial and x.shape.rank and x.shape[axis := self.axis % x.shape.rank] is None:
            whole, even = replace(self, size=WHOLE_AXIS, partial=True), replace(self, partial=True)
            fits = tf.shape(x)[axis] % self.size == 0
            return tf.where(fits, even.round(x, rounding, seed), whole.round(x, rounding, seed))
        is_finite, element = tf.math.is_finite(x), self.element
        values = tf.where(is_finite, x, 0.0)
        reference, offset = self._reference(values, block)
        scale, reference = (expand_blocks(each, block, x) for each in (self._scale(reference), reference))
        if offset is not None:
            values -= (offset := expand_blocks(offset, block, x))
        steps = values / scale
        if self.scale == "float" and not self._is_by_mean and rounding in ("truncate", "floor"):
            # The division may leave the largest value a hair off the top, which would cost it a whole step.
            is_top = (tf.abs(values) >= reference) & (scale > _SMALLEST_SCALE)
            steps = tf.where(is_top, tf.sign(values) * element.max, steps)
        steps = element.round(tf.clip_by_value(steps, float(element.min), float(element.max)), rounding, seed)
        y = steps * tf.where(reference > 0, scale, 0.0)
        return tf.ensure_shape(tf.where(is_finite, y if offset is None else y + offset, x), x.shape)

    @property
    def _is_by_mean(self) -> bool:
        """Signs and posits serve a typical value best at 1. The others are best with the largest at their top."""
        return isinstance(self.element, Binary | Ternary | Posit)

    def _reference(self, x: tf.Tensor, block: BlockShape) -> tuple[tf.Tensor, tf.Tensor | None]:
        """The magnitude that sets each block's scale, and its offset."""
        if self.element.min == 0:  # unsigned elements span the least to the greatest value, and zero
            offset = tf.minimum(reduce_blocks(x, block, tf.reduce_min), 0.0)
            return tf.maximum(reduce_blocks(x, block, tf.reduce_max), 0.0) - offset, offset
        if not self._is_by_mean:
            return reduce_blocks(tf.abs(x), block, tf.reduce_max), None
        mean = _mean(tf.abs(x), tf.ones_like(x), block)
        if isinstance(self.element, Ternary):  # the mean of the values that will not be zero, as in Li and Liu's TWN
            mean = _mean(tf.abs(x), tf.cast(tf.abs(x) > 0.7 * expand_blocks(mean, block, x), tf.float32), block)
        return mean, None

    def _scale(self, reference: tf.Tensor) -> tf.Tensor:
        """The scale that takes each block's `reference` to its place, as nearly as the scale's type allows."""
        target = 1.0 if self._is_by_mean else self.element.max
        if self.scale == "pow2":
            reference = tf.bitcast(tf.bitcast(reference, tf.int32) & INFINITY, tf.float32)
            target = 2.0 ** math.floor(math.log2(target))
        scale = _divide(reference, target)
        if self.scale == "e4m3":
            shared = tf.maximum(_divide(tf.reduce_max(reference), _E4M3.max * target), _SMALLEST_SCALE)
            scale = shared * tf.maximum(_E4M3.round(scale / shared), 2.0**-9)
        return tf.maximum(scale, _SMALLEST_SCALE)


def _mean(x: tf.Tensor, weights: tf.Tensor, block: BlockShape) -> tf.Tensor:
    count = tf.maximum(reduce_blocks(weights, block, tf.reduce_sum), 1.0)
    return reduce_blocks(x * weights, block, tf.reduce_sum) / count


def _divide(x: tf.Tensor, divisor: float) -> tf.Tensor:
    """Compilers multiply by a constant's reciprocal. In float64 that still gives the float32 quotient."""
    return tf.cast(tf.cast(x, tf.float64) / divisor, tf.float32)
