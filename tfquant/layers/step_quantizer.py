"""The quantizer of a tensor that a recurrent cell computes anew in each step."""

import tensorflow as tf

from tfquant.layers.grid import Grid, grid_for_range
from tfquant.layers.quantizer import WARMUP_STEPS, Quantizer
from tfquant.recipe import Precision

# A stream runs for longer than the data that calibrated it, and a state that is clipped stays wrong.
_HEADROOM = 4


class StepQuantizer(Quantizer):
    """Above 8 bits, its grid is four times as wide as its range. Training widens the range and never narrows it.

    A moving average would follow the last few steps, and clip the others.
    """

    def grid(self) -> Grid:
        grid = super().grid()
        return grid._replace(scale=grid.scale * _HEADROOM) if self.has_range and grid.format.bits > 8 else grid

    def _adapt(self, x: tf.Tensor, site: int, precision: Precision) -> None:
        """`_observe` widens the range already."""

    def _observe(self, x: tf.Tensor, site: int, precision: Precision) -> None:
        x, (low, high) = tf.stop_gradient(x), tf.unstack(tf.convert_to_tensor(self.ranges[0]))
        seen = tf.stack([tf.minimum(low, tf.reduce_min(x)), tf.maximum(high, tf.reduce_max(x))])
        seen = tf.where(tf.math.is_finite(seen), seen, [low, high])
        grid = grid_for_range(precision, seen[0], seen[1])
        self.ranges[0].assign(seen)
        self.scale.assign(grid.scale)
        self.steps.assign(WARMUP_STEPS)
        if self.zero_point is not None:
            self.zero_point.assign(grid.zero_point)
