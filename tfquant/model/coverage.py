"""Widening 8-bit ranges to what inference sees, where training does not see that.

A live batch norm gives a batch of one class a spread of one, however far that class is from the others. And the first
batches, which set a range that was not calibrated, may lack a class.
"""

from collections import defaultdict

import keras
import numpy as np
import tensorflow as tf

from tfquant.data import Batch
from tfquant.graph import Graph
from tfquant.graph.rerunning import Rerunner
from tfquant.graph.sizes import in_parts
from tfquant.layers import Grid, Quantizer, grid_for_range

# The share of samples that may be clipped at each end, so that a few faulty rows set no range.
_CLIPPED = 0.01


def may_widen(layer: keras.Layer) -> bool:
    """With fewer bits, or a power of two for a scale, clipping is meant."""
    if not (isinstance(layer, Quantizer) and layer.precision and layer.trainable):
        return False
    is_fine = layer.precision.is_integer and layer.precision.format.bits >= 8 and layer.precision.scale == "float"
    return is_fine and layer.update in ("learned", "widened")


def cover(graph: Graph, sample: list[Batch]) -> None:
    """Runs the graph without rounding its activations, and widens each range that would clip more."""
    peaks: dict[tuple[Quantizer, int], list[np.ndarray]] = defaultdict(list)

    def observe(quantizer: Quantizer, x: tf.Tensor, grid: Grid, site: int) -> tf.Tensor:
        x = quantizer.activate(x)
        if may_widen(quantizer) and not quantizer.is_warming_up and x.shape.num_elements():
            rows = np.atleast_1d(x)
            rows = rows.reshape(len(rows), -1)
            peaks[quantizer, site].append(np.stack([-rows.min(1), rows.max(1)]))
        return x

    rerun = Rerunner(observe)
    for batch in in_parts(graph, sample):
        graph.run(batch.inputs, rerun)
    for (quantizer, _), seen in peaks.items():
        below, above = np.quantile(np.hstack(seen), 1 - _CLIPPED, axis=1, method="lower")
        low, high = quantizer.grid().as_arrays().ends()
        if quantizer.precision and np.isfinite([below, above]).all() and (-below < low or above > high):
            grid = grid_for_range(quantizer.precision, min(low, -below), max(high, above))
            quantizer.set_grid(grid.scale, grid.zero_point)
