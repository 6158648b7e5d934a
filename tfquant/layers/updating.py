"""How training moves a range: with the weights that it holds, or by the gradient that comes back through it.

These functions run in every step for every tensor. Callers `fuse` them, so that they cost little to trace and to run.
"""

import math
from dataclasses import replace
from typing import NamedTuple

import tensorflow as tf

from tfquant.formats import Format
from tfquant.formats.rounding import power_of_two
from tfquant.layers.grid import grid_for_range
from tfquant.recipe import Precision

WARMUP_STEPS = 32
"""Batches that set a range which was not calibrated. A tracked range also averages over about this many."""

# When all of the gradient pulls at clipped values, a range doubles in three steps, and ends at most this much too wide.
_WIDENING = 0.25
# Sums over this many values are steady. Reading all of a large tensor would add a tenth to the step.
_ENOUGH_VALUES = 2**16


class Pressure(NamedTuple):
    """What the loss wants of an activation's range in one step. Each field is a sum over the tensor's values."""

    at_low: tf.Tensor
    at_high: tf.Tensor
    """The gradient's energy on the values that are clipped at each end. It is positive where it pulls outwards."""
    energy: tf.Tensor
    """The energy of the whole gradient."""
    for_logarithm: tf.Tensor
    """The gradient of the scale's logarithm, as in LSQ."""

    @property
    def is_mostly_clipping(self) -> tf.Tensor:
        return self.at_low + self.at_high > self.energy / 2


def following(
    scale: tf.Tensor, zero_point: tf.Tensor | None, before: tf.Tensor, now: tf.Tensor, precision: Precision
) -> list[tf.Tensor]:
    """The extremes, scale and any zero point of weights whose extremes have moved from `before` to `now`.

    Each block keeps the share of its extremes that it covers, so weights that have not moved keep their grid exactly.
    """
    old, new = (grid_for_range(replace(precision, scale="float"), *tf.unstack(ends, 2)) for ends in (before, now))
    factor, extremes = new.scale / old.scale, now
    if precision.scale == "power_of_two":
        # It moves in whole octaves, so its extremes keep the rest of the way for a later step.
        # When it does move, it covers no less than it did.
        octaves = tf.math.log(factor) / math.log(2)
        factor = power_of_two(tf.where(tf.abs(octaves) > 0.5, tf.math.ceil(octaves), 0.0))
        extremes = before * factor
    moved = [extremes, scale * factor]
    if zero_point is not None:
        shifted = zero_point + new.zero_point - old.zero_point
        moved.append(tf.clip_by_value(shifted, precision.format.min, precision.format.max))

    # Zeros fit any grid, so they have no share to keep.
    fresh = grid_for_range(precision, *tf.unstack(now, 2))
    was_zero, is_zero = (tf.reduce_all(ends == 0, 0) for ends in (before, now))
    stays = is_zero | ~tf.reduce_all(tf.math.is_finite(now), 0)
    choices = zip([before, scale, zero_point], [now, fresh.scale, fresh.zero_point], moved, strict=False)
    return [tf.where(stays, kept, tf.where(was_zero, first, later)) for kept, first, later in choices]


def scale_gradient(
    upstream: tf.Tensor, x: tf.Tensor, y: tf.Tensor, scale: tf.Tensor, low: tf.Tensor, high: tf.Tensor
) -> tf.Tensor:
    """LSQ's gradient for the logarithm of each scale, whose grid has rounded `x` to `y`."""
    sizes = [1] * (x.shape.rank - scale.shape.rank) + scale.shape.as_list()
    shared_axes = [axis for axis, size in enumerate(sizes) if size == 1]
    return tf.reshape(tf.reduce_sum(_parts_of_gradient(upstream, x, y, low, high), shared_axes), scale.shape)


def pressure_on(
    upstream: tf.Tensor, x: tf.Tensor, y: tf.Tensor, low: tf.Tensor, high: tf.Tensor, is_relu: bool
) -> tf.Tensor:
    """The fields of `Pressure`, stacked. Of a large batch only some samples are read, at even distances."""
    stride = 1
    if x.shape.rank:
        stride = tf.maximum(tf.minimum(tf.size(x) // _ENOUGH_VALUES, tf.shape(x)[0]), 1)
        upstream, x, y = upstream[::stride], x[::stride], y[::stride]
    pull = upstream * tf.abs(upstream)
    at_low = 0.0 if is_relu else tf.reduce_sum(tf.where(x < low, pull, 0.0))
    at_high = tf.reduce_sum(tf.where(x > high, -pull, 0.0))
    parts = _parts_of_gradient(upstream, x, y, low, high)
    sums = Pressure(at_low, at_high, tf.reduce_sum(tf.abs(pull)), tf.reduce_sum(parts))
    return tf.stack(sums) * tf.cast(stride, tf.float32)


def widening(zero_point: tf.Tensor | None, sums: tf.Tensor, format: Format) -> list[tf.Tensor]:
    """The factor on the scale, and any new zero point, that move each end out as far as the loss pulls at it.

    Shares of the gradient do not depend on the size of the loss or on the learning rate. And one row, however large,
    can do no more than one step's worth.
    """
    pressure = Pressure(*tf.unstack(sums, len(Pressure._fields)))
    # The last level may hold as much as any other. So a grid of few bits goes on clipping what it was calibrated to.
    tolerated = 2.0**-format.bits
    below = _WIDENING * _excess(pressure.at_low / pressure.energy, tolerated)
    above = _WIDENING * _excess(pressure.at_high / pressure.energy, tolerated)
    growth = 1 + below + above
    if zero_point is None:
        return [growth]
    levels_below_zero = (zero_point - format.min + below * (format.max - format.min)) / growth
    return [growth, format.min + tf.math.rint(levels_below_zero)]


def over_replicas(x: tf.Tensor) -> tf.Tensor:
    """With one value on every replica, plain assignments keep the copies identical."""
    return tf.distribute.get_replica_context().all_reduce("MEAN", x) if tf.distribute.has_strategy() else x


def nearest_power_of_two(logarithm: tf.Tensor) -> tf.Tensor:
    """The power of two that is nearest to `exp(logarithm)`."""
    return power_of_two(tf.math.rint(logarithm / math.log(2)))


def _parts_of_gradient(upstream: tf.Tensor, x: tf.Tensor, y: tf.Tensor, low: tf.Tensor, high: tf.Tensor) -> tf.Tensor:
    """A clipped value moves with the scale. Of any other, only its rounding error does."""
    return upstream * tf.where((x < low) | (x > high), y, y - x)


def _excess(share: tf.Tensor, tolerated: float) -> tf.Tensor:
    """Zero in a step whose gradient is zero or has overflowed."""
    return tf.where(tf.math.is_finite(share), tf.maximum(share - tolerated, 0.0), 0.0)
