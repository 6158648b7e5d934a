"""The quantizer of a tensor that a recurrent cell computes anew in each step."""

import tensorflow as tf

from tfquant.layers.grid import Grid, grid_for_range
from tfquant.layers.quantizer import Quantizer
from tfquant.layers.updating import WARMUP_STEPS

# A stream runs for longer than the data that calibrated it, and a state that is clipped stays wrong.
_HEADROOM = 4


class StepQuantizer(Quantizer):
    """Above 8 bits, its grid is four times as wide as its range. Training widens the range and never narrows it.

    A moving average would follow the last few steps, and clip the others.
    """

    def grid(self) -> Grid:
        grid = super().grid()
        return grid._replace(scale=grid.scale * _HEADROOM) if self.has_range and grid.format.bits > 8 else grid

    def _prepare_step(self, x: tf.Tensor, site: int) -> None:
        if not self.trainable and self.is_calibrated:
            return
        low, high = tf.unstack(tf.convert_to_tensor(self.extremes[0]))
        seen = tf.stack([tf.minimum(low, tf.reduce_min(x)), tf.maximum(high, tf.reduce_max(x))])
        seen = tf.where(tf.math.is_finite(seen), seen, [low, high])
        grid = grid_for_range(self._settings, seen[0], seen[1])
        self.extremes[0].assign(seen)
        self.steps.assign(WARMUP_STEPS)
        self._assign_scales(grid.scale, grid.zero_point)
