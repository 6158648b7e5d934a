"""How well a tensor's values fit their grid."""

import numpy as np
import tensorflow as tf

from tfquant.formats import Integer
from tfquant.layers.grid import Grid, Values
from tfquant.metrics import Gap


class Usage:
    """What rounding does to one tensor, summed over batches."""

    def __init__(self, grid: Grid) -> None:
        self.grid = grid
        self.gap = Gap()
        self.clipping_noise = 0.0
        self._count = self._clipped = 0
        has_levels = isinstance(grid.format, Integer) and grid.scale is not None and grid.format.bits <= 16
        self._levels = np.zeros(int(grid.format.max - grid.format.min) + 1, bool) if has_levels else None

    def add(self, x: Values) -> tf.Tensor:
        """Returns `x`, rounded."""
        x, format = tf.cast(x, tf.float32), self.grid.format
        rounded = self.grid.round(x)
        self.gap.add_energies(x, rounded)
        if self.grid.scale is None:
            return rounded
        values, kept, grid = x.numpy(), rounded.numpy(), self.grid.expanded(x)
        scale, low, high = map(np.asarray, (grid.scale, *grid.ends()))
        # Within half a step of its ends, a grid rounds as well as anywhere.
        margin = 0.5 * scale * isinstance(format, Integer)
        outside = (values < low - margin) | (values > high + margin)
        self._count += values.size
        self._clipped += int(np.count_nonzero(outside))
        self.clipping_noise += float(np.square(values[outside] - kept[outside]).sum())
        if self._levels is not None:
            levels = np.rint((kept - low) / scale)
            self._levels[np.nan_to_num(levels, copy=False).astype(np.uint16)] = True
        return rounded

    @property
    def range(self) -> tuple[float, float] | None:
        """The grid's ends. None, like the shares below, if it has no stored scale."""
        return None if self.grid.scale is None else (float(np.min(self.grid.ends())), float(np.max(self.grid.ends())))

    @property
    def clipped(self) -> float | None:
        """The share of values beyond the range."""
        return self._clipped / self._count if self._count else None

    @property
    def grid_used(self) -> float | None:
        """The share of an integer grid's levels that some value was rounded to."""
        return None if self._levels is None else float(self._levels.mean())
