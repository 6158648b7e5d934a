"""Telling a kernel that was pruned from one that merely holds zeros."""

import numpy as np

from tfquant.registry import Weight


def keeps_zeros(weight: Weight, wish: bool | str) -> bool:
    """Whether training is to hold this weight's zeros, given the recipe's `keep_zeros`."""
    if wish is False:
        return False
    values = np.asarray(weight.variable.numpy(), np.float32)
    if values.all() or not values.any():  # A layer that starts at zero is meant to leave it.
        return False
    return wish is True or _is_pruned(values)


def _is_pruned(values: np.ndarray) -> bool:
    """Pruning scatters zeros among weights of many sizes, and makes zero more common than any other value.

    Initializers leave whole slices at zero, or give all other weights one value, as the identity does. Weights that
    were rounded before have as many of the next value as of zero.
    """
    for axis in range(values.ndim):
        others = tuple(other for other in range(values.ndim) if other != axis)
        values = values.compress(values.any(others), axis)
    magnitudes = np.abs(values)
    if np.ptp(magnitudes[magnitudes > 0]) == 0:
        return False
    # Each output channel may have had a grid of its own.
    channels = magnitudes.reshape(-1, values.shape[-1]).T
    most_common = sum(np.unique(channel[channel > 0], return_counts=True)[1].max() for channel in channels)
    return bool(np.count_nonzero(magnitudes == 0) > most_common)
