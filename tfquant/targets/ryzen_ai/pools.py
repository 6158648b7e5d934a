"""The one range of an NPU average pool's input and output."""

import numpy as np
import tensorflow as tf

from tfquant.graph import Graph, Node
from tfquant.graph.target import Observer
from tfquant.layers import Grid, Quantizer
from tfquant.targets.ryzen_ai.layers import NpuAveragePool

# Of each pool's input, which is 16 MB.
_KEPT_VALUES = 2**22
_FACTORS = 2.0 ** np.arange(-1, 4)


class PoolInputs(Observer):
    """Samples of the tensors that only a pool reads. What counts for those is the error that is left after it."""

    def __init__(self, graph: Graph) -> None:
        self._pools = {
            node.layer: pool
            for node, pool in graph.followers().items()
            if isinstance(pool.layer, NpuAveragePool)
            and isinstance(node.layer, Quantizer)
            and node.layer.has_range
            and node.layer.precision
            and node.layer.precision.calibration == "mse"
            and len(node.layer.sources) == 2
        }
        self._samples: dict[Node, list[np.ndarray]] = {pool: [] for pool in self._pools.values()}

    def add(self, node: Node, x: tf.Tensor) -> None:
        if node in self._samples and sum(batch.size for batch in self._samples[node]) < _KEPT_VALUES:
            self._samples[node].append(np.asarray(x, np.float32))

    def refine(self, quantizer: Quantizer, grid: Grid) -> Grid:
        """Averages are smaller than their inputs and lose the inputs' rounding error, so a finer grid often wins."""
        if quantizer not in self._pools:
            return grid
        node = self._pools[quantizer]

        def error(grid: Grid) -> float:
            pairs = ((grid.round(node.layer(grid.round(x))), node.layer(x)) for x in self._samples[node])
            return sum(np.square(rounded - np.asarray(exact, np.float32)).sum() for rounded, exact in pairs)

        return min((grid._replace(scale=grid.scale / factor) for factor in _FACTORS), key=error)
