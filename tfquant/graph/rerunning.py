"""Running a quantized graph eagerly many times, without the work that would be the same each time."""

from typing import Any

import numpy as np
import tensorflow as tf

from tfquant import _internals
from tfquant.formats import Integer
from tfquant.graph import Node
from tfquant.layers import Grid, Quantizer, QuantizeWrapper
from tfquant.layers.quantizer import Interceptor

# Values that stay in the cache from one step of a rounding to the next.
_PIECE = 2**16
# Rounded weights that are kept, which is 128 MB. All of a large model's would be one more copy of it.
_KEPT_WEIGHTS = 2**25


class RoundedWeights:
    """Runs calls, and keeps the wrappers' folded and rounded weights for the next run."""

    def __init__(self) -> None:
        self._kept: dict[Node, tuple[list[tf.Tensor], tf.Tensor | None]] = {}
        self._room = _KEPT_WEIGHTS

    def run(self, node: Node, args: tuple, kwargs: dict[str, Any]) -> Any:
        if not isinstance(node.layer, QuantizeWrapper):
            return node.run(args, kwargs)
        weights = self._kept.get(node) or node.layer.quantized_weights(kwargs.get("input_scale"), False)
        size = sum(kernel.shape.num_elements() for kernel in weights[0])
        if node not in self._kept and size <= self._room:
            self._kept[node] = weights
            self._room -= size
        return node.run(args, {**kwargs, "deployed": lambda: weights})


class Rerunner:
    """A `Runner` that keeps the weights and grids. `activation` stands in for rounding an activation."""

    def __init__(self, activation: Interceptor) -> None:
        self._activation = activation
        self._weights = RoundedWeights()
        self._grids: dict[Node, Grid] = {}

    def __call__(self, node: Node, args: tuple, kwargs: dict[str, Any]) -> Any:
        layer = node.layer
        if not (isinstance(layer, Quantizer) and layer.precision and args[0].dtype is tf.float32):
            return self._weights.run(node, args, kwargs)
        if node not in self._grids:
            self._grids[node] = layer.grid()
        y = tf.identity(self._activation(layer, args[0], self._grids[node], kwargs.get("site", 0)))
        _internals.set_mask(y, _internals.get_mask(args[0]))
        return (y, self._grids[node].scale) if len(node.outputs) > 1 else y


def round_activation(quantizer: Quantizer, x: tf.Tensor, grid: Grid, site: int) -> tf.Tensor:
    """What the quantizer returns at inference. TensorFlow would allocate a new tensor for each of the four steps."""
    if not (quantizer.has_range and isinstance(grid.format, Integer)) or grid.block:
        return grid.round(quantizer.activate(x))
    values = np.asarray(x if quantizer.rounding_activates else quantizer.activate(x)).ravel()
    rounded, grid = np.empty_like(values), grid.as_arrays()
    for start in range(0, len(values), _PIECE):
        rounded[start : start + _PIECE] = grid.rounded(values[start : start + _PIECE])
    return tf.convert_to_tensor(rounded.reshape(x.shape))
