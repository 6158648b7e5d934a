"""The distribution of a tensor's values, in memory that does not grow with the data."""

import itertools
import math

import numpy as np
import tensorflow as tf

# Even if the values fill only half of one side, each step of an 8-bit grid has 16 bins.
BINS = 2**14
# Binning costs more than the layer itself, so a larger tensor is sampled. Its extremes stay exact.
_SAMPLES_PER_BATCH = 2**18
_STRIDES = (11, 17, 23, 37, 53, 101, 211, 503, 1009)


class Histogram:
    """Equal bins over `-limit…limit`. When values outgrow the limit, it doubles and neighbouring bins merge.

    Each bin keeps its values' mean, so that discrete values, such as pixels, stay exact. So do the extremes.
    """

    def __init__(self) -> None:
        self.min, self.max = math.inf, -math.inf
        self.limit = 2.0**-60
        self._batches = 0
        self.counts, self._sums = np.zeros(BINS), np.zeros(BINS)

    def add(self, tensor: tf.Tensor) -> np.ndarray:
        """Returns the largest magnitude in each row, which for a batch is each sample."""
        rows = np.atleast_1d(np.asarray(tensor, np.float32))
        if not rows.size:
            return np.zeros(len(rows))
        rows = rows.reshape(len(rows), -1)
        lows, highs = rows.min(1), rows.max(1)
        low, high = float(lows.min()), float(highs.max())
        if not math.isfinite(high - low):
            raise FloatingPointError
        self.min, self.max = min(self.min, low), max(self.max, high)
        while max(-low, high) >= self.limit:
            self.limit *= 2
            if self.counts.any():
                self.counts, self._sums = (np.pad(x[::2] + x[1::2], BINS // 4) for x in (self.counts, self._sums))

        stride = _stride_for(rows.size)
        values = rows.ravel()[self._batches % stride :: stride].astype(np.float64)
        self._batches += 1
        bins = np.floor(values * (BINS / 2 / self.limit)).astype(np.intp) + BINS // 2
        self.counts += np.bincount(bins, minlength=BINS) * stride
        self._sums += np.bincount(bins, values, minlength=BINS) * stride
        return np.maximum(highs, -lows)

    def points(self) -> tuple[np.ndarray, np.ndarray]:
        """The mean and the count of each bin that is not empty, in rising order."""
        filled = self.counts > 0
        return self._sums[filled] / self.counts[filled], self.counts[filled]


def _stride_for(size: int) -> int:
    """A step through a large tensor that divides none of its axes, so that it visits every channel alike."""
    if size <= _SAMPLES_PER_BATCH:
        return 1
    least = next((step for step in _STRIDES if size <= step * _SAMPLES_PER_BATCH), _STRIDES[-1])
    return next(step for step in itertools.count(least) if math.gcd(step, size) == 1)
