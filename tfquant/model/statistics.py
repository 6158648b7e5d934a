"""Estimating the statistics of live batch norms again (Nagel et al., 2022).

Weights of few bits flip between levels from step to step, so a moving average describes no network that will ship.
With more bits the moving average is as right as the float model's, and stays.
"""

import functools
from collections.abc import Callable
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from tfquant import _internals
from tfquant.data import Batch
from tfquant.graph import Graph, Node
from tfquant.layers import QuantizeWrapper

Moments = dict[str, tuple[tf.Tensor, tf.Tensor]]
"""Each batch norm's mean and variance in one batch, by its wrapper's name."""


class Reestimation:
    """Keeps its traced function from one epoch to the next."""

    def __init__(self) -> None:
        self._measure: Callable[[list[np.ndarray]], Moments] | None = None
        self._wrappers: list[QuantizeWrapper] = []

    def estimate(self, graph: Graph, wrappers: list[QuantizeWrapper], sample: list[Batch]) -> None:
        if wrappers != self._wrappers or self._measure is None:
            self._wrappers, self._measure = wrappers, _traced(graph, wrappers)
        found = [self._measure(batch.inputs) for batch in sample]
        for wrapper in wrappers:
            _assign(wrapper, np.array([each[wrapper.name] for each in found]), [batch.size for batch in sample])


def live_wrappers(network: keras.Model) -> list[QuantizeWrapper]:
    """Those whose batch norms follow the batches for all of the training."""
    live = (layer for layer in _internals.flat_layers(network) if isinstance(layer, QuantizeWrapper) and layer.is_live)
    return [wrapper for wrapper in live if wrapper.live_steps is None and wrapper.norm.momentum < 1]


def _traced(graph: Graph, wrappers: list[QuantizeWrapper]) -> Callable[[list[np.ndarray]], Moments]:
    """Runs the graph for inference, except that these wrappers normalize by the batch."""

    def measure(inputs: list[tf.Tensor]) -> Moments:
        found: Moments = {}

        def normalize(wrapper: QuantizeWrapper, x: tf.Tensor) -> tf.Tensor:
            norm = wrapper.norm
            variables = norm.moving_mean, norm.moving_variance
            # From zero, the layer's own update gives the batch's statistics, with any mask taken into account.
            with keras.StatelessScope([(variable, tf.zeros(variable.shape)) for variable in variables]) as scope:
                y = norm(x, training=True)
            mean, variance = (scope.get_current_value(variable) / (1 - norm.momentum) for variable in variables)
            found[wrapper.name] = mean, variance
            return y

        def run(node: Node, args: tuple, kwargs: dict[str, Any]) -> Any:
            if node.layer in wrappers:
                kwargs = {**kwargs, "normalize": functools.partial(normalize, node.layer)}
            return node.run(args, kwargs)

        graph.run(inputs, run)
        return found

    signature = [tf.TensorSpec(x.shape, x.dtype) for x in graph.flat_inputs]
    return tf.function(measure, [signature], autograph=False).get_concrete_function()


def _assign(wrapper: QuantizeWrapper, moments: np.ndarray, sizes: list[int]) -> None:
    """`moments` has a mean and a variance for each batch. The kernel's grid moves along, so that its integers stay."""
    means, variances = moments[:, 0], moments[:, 1]
    mean = np.average(means, 0, sizes)
    variance = np.average(variances + np.square(means - mean), 0, sizes)
    wrapper.follow_weights()
    wrapper.norm.moving_mean.assign(mean)
    wrapper.norm.moving_variance.assign(variance)
    wrapper.follow_weights()
