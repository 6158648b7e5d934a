"""Noticing during training that a tensor has left its range, and the grid that follows from that.

Each tensor would add some eighty tiny operations to a step. Fused, they cost little to trace and to run.
"""

import functools
import math
from typing import NamedTuple

import numpy as np
import tensorflow as tf

from tfquant.formats.fusing import fuse
from tfquant.formats.rounding import power_of_two
from tfquant.formats.shapes import reduce_blocks
from tfquant.layers.grid import Grid, grid_for_range
from tfquant.recipe import Precision

_PLACES = np.sort(np.random.default_rng(0).random(1024))
# A calibrated range leaves clipping less error than rounding, which is a twelfth of a squared step.
_TOLERATED_ERROR = 16 / 12
_TOLERATED_SHARE = 0.01
# A range this many times wider than all its values wastes four bits.
_WASTE = 16


class Adaptation(NamedTuple):
    """Each field has the shape of the scales, and `range` a first axis for its two ends."""

    widens: tf.Tensor
    scale: tf.Tensor
    zero_point: tf.Tensor | None
    range: tf.Tensor


def measure_weights(x: tf.Tensor, grid: Grid) -> tf.Tensor:
    """For each block: the mean squared error of clipping, the share that is clipped, both extremes, and the peak."""
    errors = tf.math.squared_difference(x, tf.clip_by_value(x, *grid.expanded(x).ends()))
    error = reduce_blocks(errors, grid.block, tf.reduce_mean)
    low, high = (reduce_blocks(x, grid.block, end) for end in (tf.reduce_min, tf.reduce_max))
    # Unlike an outlier among activations, a single weight counts.
    return tf.stack([error, tf.ones_like(error), low, high, tf.maximum(high, -low)])


def measure_activations(x: tf.Tensor, grid: Grid, precision: Precision, activation: str | None) -> tf.Tensor:
    """The same, from a sample. A few outliers do not count, since calibration clips those on purpose."""
    measure = fuse(_measure_sample, any_size=True, compile=False)
    return over_replicas(measure(tf.reshape(x, [-1]), grid.scale, grid.zero_point, precision, activation))


def adapt(seen: tf.Tensor, grid: Grid, stored_scale: tf.Tensor, precision: Precision, may_narrow: bool) -> Adaptation:
    """Widens a range at once if it clips much, and halves one that is far too wide."""
    return fuse(_adapt, any_size=True)(seen, grid.scale, grid.zero_point, stored_scale, precision, may_narrow)


def over_replicas(x: tf.Tensor) -> tf.Tensor:
    """With one value on every replica, plain assignments keep the copies identical."""
    return tf.distribute.get_replica_context().all_reduce("MEAN", x) if tf.distribute.has_strategy() else x


def activate(x: tf.Tensor, activation: str | None) -> tf.Tensor:
    return x if activation is None else getattr(tf.nn, activation)(x)


def _measure_sample(
    x: tf.Tensor, scale: tf.Tensor, zero_point: tf.Tensor | None, precision: Precision, activation: str | None
) -> tf.Tensor:
    size = tf.size(x, tf.int64)
    places = tf.cast(_PLACES * tf.cast(size, tf.float64), tf.int64)[: tf.sign(size) * len(_PLACES)]
    seen, is_loose = fuse(_summarize)(tf.gather(x, places), scale, zero_point, precision, activation)

    def with_true_peak() -> tf.Tensor:
        return tf.concat([seen[:-1], [tf.reduce_max(tf.abs(activate(x, activation)))]], 0)

    # The sample may miss the values that need the range, so all are read before it narrows.
    return tf.cond(is_loose, with_true_peak, functools.partial(tf.identity, seen))


def _summarize(
    x: tf.Tensor, scale: tf.Tensor, zero_point: tf.Tensor | None, precision: Precision, activation: str | None
) -> tuple[tf.Tensor, tf.Tensor]:
    values, grid = activate(x, activation), Grid(precision.format, precision.rounding, scale, zero_point)
    errors = tf.square(values - tf.clip_by_value(values, *grid.ends()))
    share = tf.math.divide_no_nan(*(tf.reduce_sum(tf.sign(each)) for each in (errors, tf.abs(values))))
    low, high = tf.reduce_min(values), tf.reduce_max(values)
    peak = tf.maximum(high, -low)
    return tf.stack([tf.reduce_mean(errors), share, low, high, peak]), _is_loose(peak, grid)


def _adapt(
    seen: tf.Tensor,
    scale: tf.Tensor,
    zero_point: tf.Tensor | None,
    stored_scale: tf.Tensor,
    precision: Precision,
    may_narrow: bool,
) -> Adaptation:
    grid = Grid(precision.format, precision.rounding, scale, zero_point)
    error, share, low, high, peak = tf.unstack(seen, 5)
    widens = (error > _TOLERATED_ERROR * tf.square(scale)) & (share > _TOLERATED_SHARE) & tf.math.is_finite(high - low)
    ends = tf.minimum(grid.ends()[0], low), tf.maximum(grid.ends()[1], high)
    wider = grid_for_range(precision, *ends)
    growth = wider.scale / scale
    if precision.scale == "power_of_two":  # XLA's division is not exact on every CPU.
        growth = power_of_two(tf.math.rint(tf.math.log(growth) / math.log(2)))
    stored_scale *= tf.where(widens, growth, tf.where(_is_loose(peak, grid) & may_narrow, 0.5, 1.0))
    zero_point = None if zero_point is None else tf.where(widens, wider.zero_point, zero_point)
    return Adaptation(widens, stored_scale, zero_point, tf.stack(ends) * stored_scale / wider.scale)


def _is_loose(peak: tf.Tensor, grid: Grid) -> tf.Tensor:
    low, high = grid.ends()
    return (peak > 0) & (peak * _WASTE < tf.maximum(high, -low))
