"""The distribution of a tensor's values, in memory that does not grow with the data."""

import math

import numpy as np
import tensorflow as tf

BINS = 2**14
_SAMPLES_PER_BATCH = 2**18
# Steps through a large tensor are prime, so that they do not keep landing on one channel or column.
_STRIDES = (1, 11, 17, 23, 37, 53, 101, 211, 503, 1009)


class Histogram:
    """Equal bins over `-limit…limit`. When values outgrow the limit, it doubles and neighbouring bins merge.

    Each bin keeps its values' mean, so that discrete values, such as pixels, stay exact. So do the extremes.
    """

    def __init__(self) -> None:
        self.min, self.max = math.inf, -math.inf
        self.limit = 2.0**-60
        self.counts, self._sums = np.zeros(BINS), np.zeros(BINS)

    def add(self, tensor: tf.Tensor) -> None:
        values = np.asarray(tensor, np.float32).ravel()
        if not values.size:
            return
        low, high = float(values.min()), float(values.max())
        if not math.isfinite(high - low):
            raise FloatingPointError
        self.min, self.max = min(self.min, low), max(self.max, high)
        while max(-low, high) >= self.limit:
            self.limit *= 2
            if self.counts.any():
                self.counts, self._sums = (np.pad(x[::2] + x[1::2], BINS // 4) for x in (self.counts, self._sums))

        stride = next((step for step in _STRIDES if values.size <= step * _SAMPLES_PER_BATCH), _STRIDES[-1])
        values = values[::stride].astype(np.float64)
        bins = np.floor(values * (BINS / 2 / self.limit)).astype(np.intp) + BINS // 2
        self.counts += np.bincount(bins, minlength=BINS) * stride
        self._sums += np.bincount(bins, values, minlength=BINS) * stride

    def points(self) -> tuple[np.ndarray, np.ndarray]:
        """The mean and the count of each bin that is not empty, in rising order."""
        filled = self.counts > 0
        return self._sums[filled] / self.counts[filled], self.counts[filled]
