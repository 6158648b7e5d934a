"""Noticing during training that a tensor has left its range, at a cost that does not grow with the tensor."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import tensorflow as tf

from tfquant.formats.shapes import reduce_blocks
from tfquant.layers.grid import Grid

_PLACES = np.sort(np.random.default_rng(0).random(1024))
# A calibrated range leaves clipping less error than rounding, which is a twelfth of a squared step.
_TOLERATED_ERROR = 16 / 12
_TOLERATED_SHARE = 0.01
# A range this many times wider than all its values wastes four bits.
_WASTE = 16


class Fit(NamedTuple):
    """How a tensor fits its grid. Each field has the shape of the scales."""

    clips: tf.Tensor
    is_loose: tf.Tensor
    low: tf.Tensor
    high: tf.Tensor


def fit_of_weights(x: tf.Tensor, grid: Grid) -> Fit:
    errors = tf.square(x - tf.clip_by_value(x, *grid.expanded(x).ends()))
    error = reduce_blocks(errors, grid.block, tf.reduce_mean)
    low, high = (reduce_blocks(x, grid.block, end) for end in (tf.reduce_min, tf.reduce_max))
    return Fit(error > _TOLERATED_ERROR * tf.square(grid.scale), _is_loose(tf.maximum(high, -low), grid), low, high)


def fit_of_activations(x: tf.Tensor, grid: Grid, activate: Callable[[tf.Tensor], tf.Tensor]) -> Fit:
    """Judges by a sample. A few outliers do not count, since calibration clips those on purpose."""
    size = tf.size(x, tf.int64)
    places = tf.cast(_PLACES * tf.cast(size, tf.float64), tf.int64)[: tf.sign(size) * len(_PLACES)]
    values = activate(tf.gather(tf.reshape(x, [-1]), places))
    errors = tf.square(values - tf.clip_by_value(values, *grid.ends()))
    share = tf.math.divide_no_nan(*(tf.reduce_sum(tf.sign(each)) for each in (errors, tf.abs(values))))
    low, high = tf.reduce_min(values), tf.reduce_max(values)
    peak = tf.maximum(high, -low)
    # The sample may miss the values that need the range, so all are read before it narrows.
    peak = tf.cond(_is_loose(peak, grid), lambda: tf.reduce_max(tf.abs(activate(x))), lambda: peak)
    seen = tf.stack([tf.reduce_mean(errors), share, low, high, peak])
    error, share, low, high, peak = tf.unstack(over_replicas(seen))
    clips = (error > _TOLERATED_ERROR * tf.square(grid.scale)) & (share > _TOLERATED_SHARE)
    return Fit(clips, _is_loose(peak, grid), low, high)


def over_replicas(x: tf.Tensor) -> tf.Tensor:
    """With one value on every replica, plain assignments keep the copies identical."""
    return tf.distribute.get_replica_context().all_reduce("MEAN", x) if tf.distribute.has_strategy() else x


def _is_loose(peak: tf.Tensor, grid: Grid) -> tf.Tensor:
    low, high = grid.ends()
    return (peak > 0) & (peak * _WASTE < tf.maximum(high, -low))
