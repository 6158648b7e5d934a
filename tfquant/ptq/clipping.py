"""Choosing an activation's range: by extremes, percentile, least squared error or KL divergence."""

from collections.abc import Callable

import numpy as np
import scipy.special

from tfquant.layers import Grid, grid_for_range
from tfquant.ptq.histogram import BINS, Histogram
from tfquant.recipe import Precision

# The shares of each extreme that are tried, widest first so that it wins a tie.
_SHARES = np.geomspace(1, 1 / 32, 64)
_NUDGES = np.append(1, np.geomspace(_SHARES[1], 1 / _SHARES[1], 16))
# The number that entropy calibration was published with (Migacz, 2017).
_KL_BINS = 2048

Cost = Callable[[np.ndarray, np.ndarray], np.ndarray]
"""The cost of each candidate range, given their low and high ends."""


def choose_grid(histogram: Histogram, precision: Precision, logits: np.ndarray | None = None) -> Grid:
    """`logits` are rows of a tensor that only a softmax reads; the error is then measured after that softmax."""
    low, high = min(histogram.min, 0.0), max(histogram.max, 0.0)
    if precision.calibration == "percentile":
        low, high = _percentiles(histogram, precision.percentile)
    elif precision.calibration == "kl":
        low, high = _search(_divergence(histogram, precision), low, high, precision)
    elif precision.calibration == "mse":
        cost = _squared_error(histogram, precision) if logits is None else _softmax_error(logits, precision)
        low, high = _search(cost, low, high, precision)
    return grid_for_range(precision, low, high)


def _percentiles(histogram: Histogram, percentile: float) -> tuple[float, float]:
    """Leaves out `100 - percentile` percent of the values at each end."""
    if percentile == 100:
        return histogram.min, histogram.max
    values, counts = histogram.points()
    shares = np.cumsum(counts) / counts.sum()
    low, high = values[np.searchsorted(shares, [1 - percentile / 100, percentile / 100]).clip(max=len(values) - 1)]
    return low, high


def _search(cost: Cost, low: float, high: float, precision: Precision) -> tuple[float, float]:
    """Shrinks both ends together, then each on its own where they are independent, then both in finer steps."""

    def best(lows: np.ndarray, highs: np.ndarray) -> tuple[float, float]:
        lows, highs = np.broadcast_arrays(lows, highs)
        index = np.argmin(cost(lows, highs))
        return lows[index], highs[index]

    lows, highs = low * _SHARES, high * _SHARES
    low, high = best(lows, highs)
    if precision.zero_point and low < 0 < high:
        low, high = best(lows, np.array(high))
        low, high = best(np.array(low), highs)
    return best(np.maximum(low * _NUDGES, lows[0]), np.minimum(high * _NUDGES, highs[0]))


def _squared_error(histogram: Histogram, precision: Precision) -> Cost:
    values, counts = histogram.points()
    # Sampling may have missed the extremes.
    values = np.append(values, [histogram.min, histogram.max]).astype(np.float32)
    counts = np.append(counts, [1, 1]).astype(np.float32)

    def cost(lows: np.ndarray, highs: np.ndarray) -> np.ndarray:
        errors = grid_for_range(precision, lows[:, None], highs[:, None]).rounded(values) - values
        return np.square(errors, out=errors) @ counts

    return cost


def _softmax_error(logits: np.ndarray, precision: Precision) -> Cost:
    exact = scipy.special.softmax(logits, -1)

    def cost(lows: np.ndarray, highs: np.ndarray) -> np.ndarray:
        rounded = grid_for_range(precision, lows[:, None, None], highs[:, None, None]).rounded(logits)
        return np.square(scipy.special.softmax(rounded, -1) - exact).sum((1, 2))

    return cost


def _divergence(histogram: Histogram, precision: Precision) -> Cost:
    """Between the clipped distribution and what the grid keeps of it, with each level spread over its bins."""
    counts = histogram.counts.copy()
    # Zero is on every grid, and a ReLU's spike there would drown all else.
    counts[BINS // 2] = counts[BINS // 2 + 1]
    counts = counts.reshape(2 * _KL_BINS, -1).sum(1)
    centers = (np.arange(len(counts)) + 0.5 - _KL_BINS) * histogram.limit / _KL_BINS
    centers, counts = centers[counts > 0], counts[counts > 0]
    margin = histogram.limit / _KL_BINS / 2

    def divergence(low: float, high: float, rounded: np.ndarray) -> float:
        inside = (centers >= low - margin) & (centers <= high + margin)
        # With fewer bins than levels nothing is lost, however much is clipped.
        if inside.sum() < min(2**precision.format.bits, len(counts)) or not inside.any():
            return np.inf
        clipped = counts[inside].copy()
        clipped[0] += counts[centers < low - margin].sum()
        clipped[-1] += counts[centers > high + margin].sum()
        level = np.unique(rounded[inside], return_inverse=True)[1]
        kept = (np.bincount(level, counts[inside]) / np.bincount(level))[level]
        return scipy.special.rel_entr(clipped / clipped.sum(), kept / kept.sum()).sum()

    def cost(lows: np.ndarray, highs: np.ndarray) -> np.ndarray:
        grids = grid_for_range(precision, lows[:, None], highs[:, None])
        ends = grids.rounded([-np.inf, np.inf])
        return np.array(list(map(divergence, ends[:, 0], ends[:, 1], grids.rounded(centers))))

    return cost
