"""Running a quantized graph eagerly many times, without the work that would be the same each time."""

from typing import Any

import numpy as np
import tensorflow as tf

from tfquant import _internals
from tfquant.graph import Node
from tfquant.layers import Grid, Quantizer, QuantizeWrapper
from tfquant.layers.quantizer import Interceptor

# Values that stay in the cache from one step of a rounding to the next.
_PIECE = 2**16


class Rerunner:
    """A `Runner` that folds and rounds each weight once. `activation` stands in for rounding an activation."""

    def __init__(self, activation: Interceptor) -> None:
        self._activation = activation
        self._weights: dict[Node, tuple[list[tf.Tensor], tf.Tensor | None]] = {}
        self._grids: dict[Node, Grid] = {}

    def __call__(self, node: Node, args: tuple, kwargs: dict[str, Any]) -> Any:
        layer = node.layer
        if isinstance(layer, QuantizeWrapper):
            if node not in self._weights:
                self._weights[node] = layer.quantized_weights(kwargs.get("input_scale"), False)
            return node.run(args, {**kwargs, "deployed": lambda: self._weights[node]})
        if not (isinstance(layer, Quantizer) and layer.precision and args[0].dtype is tf.float32):
            return node.run(args, kwargs)
        if node not in self._grids:
            self._grids[node] = layer.grid()
        y = tf.identity(self._activation(layer, args[0], self._grids[node], kwargs.get("site", 0)))
        _internals.set_mask(y, _internals.get_mask(args[0]))
        return (y, self._grids[node].scale) if len(node.outputs) > 1 else y


def round_activation(quantizer: Quantizer, x: tf.Tensor, grid: Grid, site: int) -> tf.Tensor:
    """What the quantizer returns at inference. TensorFlow would allocate a new tensor for each of the four steps."""
    precision = quantizer.precision
    if (
        not (precision and precision.is_integer and precision.rounding == "nearest_even")
        or x.shape.num_elements() < _PIECE
    ):
        return grid.round(quantizer.activate(x))
    scale, values = np.float32(grid.scale), np.asarray(x).ravel()
    low, high = np.rint(np.float32(quantizer.activate(tf.stack(grid.ends()))) / scale)
    rounded = np.empty_like(values)
    for start in range(0, len(values), _PIECE):
        piece = np.divide(values[start : start + _PIECE], scale, out=rounded[start : start + _PIECE])
        np.rint(piece, out=piece).clip(low, high, out=piece)
        piece *= scale
    return tf.convert_to_tensor(rounded.reshape(x.shape))
