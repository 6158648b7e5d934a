"""Fake quantization: round to a format going forward, pass the gradient straight through going back."""

import math
from collections.abc import Callable
from typing import Any

import keras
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
    learn_scale: bool = False,
    passes: str = "inside",
    fused: bool = False,
) -> tf.Tensor:
    """`round_to_grid` with the clipped straight-through gradient, and with LSQ's gradient for a learned scale.

    The gradient `passes` "inside" the range, "everywhere", or as a "relu"'s does, if the range starts at zero.
    `fused` makes each direction one pass over `x`, at the price of a compilation for each shape.
    """
    forward, backward = (fuse(round_to_grid), fuse(_gradients)) if fused else (round_to_grid, _gradients)
    if not may_need_gradient():
        return forward(x, format, rounding, scale, zero_point, seed)

    @tf.custom_gradient
    def apply(x: tf.Tensor, *learned: tf.Tensor) -> tuple[tf.Tensor, Callable[..., Any]]:
        step = learned[0] if learned else scale
        # A fused function that a tape watches writes out its intermediate values as well.
        frozen_step = tf.stop_gradient(step) if learned else step
        y = forward(tf.stop_gradient(x), format, rounding, frozen_step, zero_point, seed)

        def gradient(upstream: Any) -> Any:
            if step is None or (passes == "everywhere" and not learned):
                return upstream
            return backward(tf.convert_to_tensor(upstream), x, y if learned else None, format, step, zero_point, passes)

        return y, gradient

    return apply(x, scale) if learn_scale else apply(x)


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
    if zero_point is None:
        return format.round(x / scale, rounding, seed) * scale
    # The zero point moves the limits and not the values, so that ties go the same way whatever it is.
    steps = round_to_integer(x / scale, rounding, seed)
    return tf.clip_by_value(steps, format.min - zero_point, format.max - zero_point) * scale


def _gradients(
    upstream: tf.Tensor,
    x: tf.Tensor,
    y: tf.Tensor | None,
    format: Format,
    scale: tf.Tensor,
    zero_point: tf.Tensor | None,
    passes: str,
) -> tf.Tensor | tuple[tf.Tensor, tf.Tensor]:
    offset = 0.0 if zero_point is None else zero_point
    low, high = (format.min - offset) * scale * _EDGE, (format.max - offset) * scale * _EDGE
    for_x = tf.where((x > low if passes == "relu" else x >= low) & (x < high), upstream, 0.0)
    if y is None:
        return for_x
    sizes = [1] * (x.shape.rank - scale.shape.rank) + scale.shape.as_list()
    shared_axes = [axis for axis, size in enumerate(sizes) if size == 1]
    return for_x, tf.reshape(tf.reduce_sum(upstream * y - for_x * x, shared_axes), scale.shape) / scale


def _is_large(shape: tf.TensorShape) -> bool:
    """Whether a tensor repays a compilation for its shape. An unknown size counts as a usual batch."""
    return shape.rank is not None and math.prod(32 if size is None else size for size in shape) >= 2**16
