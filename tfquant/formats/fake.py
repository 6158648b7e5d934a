"""Fake quantization: round to a format going forward, pass the gradient straight through going back."""

import math
from collections.abc import Callable
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from tfquant._internals import may_need_gradient
from tfquant.errors import check_choice
from tfquant.formats.base import Format
from tfquant.formats.fusing import fuse
from tfquant.formats.integer import Integer
from tfquant.formats.names import get
from tfquant.formats.noise import draw_seed
from tfquant.formats.rounding import ROUNDINGS, round_to_integer
from tfquant.formats.sign import Binary, Ternary
from tfquant.memory import LARGE_TENSOR

# A value that set the range may land a rounding error outside it, and must keep its gradient.
_EDGE = 1 + 1e-6


@tf.autograph.experimental.do_not_convert
def fake_quantize(
    x: Any,
    format: Format | str,
    rounding: str = "nearest_even",
    *,
    scale: Any = None,
    seed: int | keras.random.SeedGenerator | None = None,
) -> tf.Tensor:
    """Rounds `x` to the values of `format`, times `scale` if given: `scale * round(x / scale)`.

    The gradient is the identity, and zero where `x` is outside the range of an integer, ternary, binary or
    scaled format. Stochastic rounding draws afresh in each call, unless `seed` is an integer.

    >>> fake_quantize([0.5, 1.5, 300.0], "int8").numpy().tolist()
    [0.0, 2.0, 127.0]
    """
    check_choice("rounding", rounding, ROUNDINGS)
    format = get(format)
    x = tf.convert_to_tensor(x, dtype_hint=tf.float32)
    if scale is None and isinstance(format, Integer | Ternary | Binary):
        scale = 1.0
    y = straight_through(
        x if x.dtype is tf.float32 else tf.cast(x, tf.float32),
        format,
        rounding,
        scale=None if scale is None else tf.cast(tf.convert_to_tensor(scale, dtype_hint=tf.float32), tf.float32),
        seed=draw_seed(seed) if rounding == "stochastic" else None,
        fused=_is_large(x.shape),
    )
    return tf.cast(y, x.dtype) if x.dtype is not tf.float32 and x.dtype.is_floating else y


@tf.autograph.experimental.do_not_convert
def straight_through(
    x: tf.Tensor,
    format: Format,
    rounding: str,
    *,
    scale: tf.Tensor | None = None,
    zero_point: tf.Tensor | None = None,
    seed: tf.Tensor | None = None,
    passes: str = "inside",
    fused: bool = False,
) -> tf.Tensor:
    """`round_to_grid` with the clipped straight-through gradient. The scale gets none.

    The gradient `passes` "inside" the range; up to "half a step" beyond it; "everywhere"; as a "relu"'s does, if
    the range starts at zero; or "inwards", which is inside and wherever it draws a clipped value back.
    `fused` makes each direction one pass over `x`, at the price of a compilation for each shape.
    """
    forward = fuse(round_to_grid) if fused else round_to_grid
    backward = fuse(_clipped_gradient) if fused else _clipped_gradient
    if not may_need_gradient():
        return forward(x, format, rounding, scale, zero_point, seed)

    # A fused function that a tape watches writes out its intermediate values as well.
    step = None if scale is None else tf.stop_gradient(scale)

    def gradient(x: tf.Tensor, upstream: tf.Tensor) -> tf.Tensor:
        if step is None or passes == "everywhere":
            return upstream
        return backward(tf.convert_to_tensor(upstream), x, format, step, zero_point, passes)

    @tf.custom_gradient
    def apply(x: tf.Tensor) -> tuple[tf.Tensor, Callable[[tf.Tensor], tf.Tensor]]:
        y = forward(tf.stop_gradient(x), format, rounding, step, zero_point, seed)
        return y, lambda upstream: gradient(x, upstream)

    return apply(x)


@tf.autograph.experimental.do_not_convert
def round_gradient(
    x: tf.Tensor, format: Format, rounding: str, *, seed: tf.Tensor | None = None, fused: bool = False
) -> tf.Tensor:
    """Returns `x`; the gradient that comes back for it is rounded to `format`."""
    backward = fuse(round_to_grid) if fused else round_to_grid

    @tf.custom_gradient
    def apply(x: tf.Tensor) -> tuple[tf.Tensor, Callable[..., Any]]:
        return tf.identity(x), lambda dy: backward(tf.convert_to_tensor(dy), format, rounding, None, None, seed)

    return apply(x)


def round_to_grid(
    x: tf.Tensor,
    format: Format,
    rounding: str,
    scale: tf.Tensor | None = None,
    zero_point: tf.Tensor | None = None,
    seed: tf.Tensor | None = None,
) -> tf.Tensor:
    """ONNX's QuantizeLinear, then DequantizeLinear."""
    if scale is None:
        return format.round(x, rounding, seed)
    is_matrix = tf.executing_eagerly() and seed is None and len(x.shape) == 2
    if is_matrix and x.shape[0] > (step := max(LARGE_TENSOR // max(x.shape[1], 1), 1)):
        pieces = []
        for rows in (slice(start, start + step) for start in range(0, x.shape[0], step)):
            own = [part if part is None or _is_for_all_rows(part) else part[rows] for part in (scale, zero_point)]
            pieces.append(round_to_grid(x[rows], format, rounding, *own))
        return tf.concat(pieces, 0)
    if zero_point is None:
        return format.round(x / scale, rounding, seed) * scale
    # The zero point moves the limits and not the values, so that ties go the same way whatever it is.
    steps = round_to_integer(x / scale, rounding, seed)
    return tf.clip_by_value(steps, format.min - zero_point, format.max - zero_point) * scale


def _is_for_all_rows(part: tf.Tensor) -> bool:
    return len(np.shape(part)) < 2 or part.shape[0] == 1


def unclipped(
    format: Format, scale: tf.Tensor, zero_point: tf.Tensor | None, passes: str
) -> tuple[tf.Tensor, tf.Tensor]:
    """The least and the greatest value that count as inside the range, for the gradient."""
    offset = 0.0 if zero_point is None else zero_point
    margin = 0.5 if passes == "half a step" else 0.0
    return (format.min - offset - margin) * scale * _EDGE, (format.max - offset + margin) * scale * _EDGE


def _clipped_gradient(
    upstream: tf.Tensor, x: tf.Tensor, format: Format, scale: tf.Tensor, zero_point: tf.Tensor | None, passes: str
) -> tf.Tensor:
    low, high = unclipped(format, scale, zero_point, passes)
    is_above_low = x > low if passes == "relu" else x >= low
    is_below_high = x <= high
    if passes == "inwards":
        is_above_low |= upstream < 0
        is_below_high |= upstream > 0
    return tf.where(is_above_low & is_below_high, upstream, 0.0)


def _is_large(shape: tf.TensorShape) -> bool:
    """Whether a tensor repays a compilation for its shape. An unknown size counts as a usual batch."""
    return shape.rank is not None and math.prod(32 if size is None else size for size in shape) >= 2**16
