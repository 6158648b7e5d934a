"""Inputs to check a file on, when the user gives none."""

from collections.abc import Iterator, Mapping

import keras
import numpy as np
import tensorflow as tf

from tfquant import _internals
from tfquant.data import generated_batch
from tfquant.graph import Graph, Node, Tensor
from tfquant.layers import Quantizer, TiedTable

# A wrong kernel shows on any input, so a few are enough.
GENERATED_SAMPLES = 8


def generated_inputs(graph: Graph) -> list[np.ndarray]:
    """They spread over each input's calibrated range, or over its whole vocabulary."""
    values = generated_batch(graph.flat_inputs, GENERATED_SAMPLES, unknown=96)
    readers, random = graph.consumers(), np.random.default_rng(0)
    for index, tensor in enumerate(graph.flat_inputs):
        x, layer = values[index], only.layer if len(readers[tensor]) == 1 and (only := readers[tensor][0]) else None
        if layer and hasattr(layer, "get_vocabulary"):
            values[index] = random.choice(layer.get_vocabulary(), x.shape).astype(x.dtype)
        elif count := max(_table_sizes(tensor, readers), default=0):
            # The model may shift the ids before it looks them up, or also use them in a smaller table.
            for limit in (count >> halvings for halvings in range(count.bit_length() - 1)):
                ids = random.permutation(np.linspace(0, limit - 1, x.size).round()).reshape(x.shape).astype(x.dtype)
                if _takes(graph, [*values[:index], ids, *values[index + 1 :]]):
                    values[index] = ids
                    break
        elif isinstance(layer, Quantizer) and layer.has_range:
            low, high = map(float, layer.grid().ends())
            values[index] = (low + x / 2 * (high - low)).astype(x.dtype)
        elif x.dtype == np.uint8:
            values[index] = random.integers(0, 256, x.shape, np.uint8)
    return values


def _table_sizes(tensor: Tensor, readers: Mapping[Tensor, list[Node | None]]) -> Iterator[int]:
    """The rows of the embeddings that a tensor reaches before any other weights."""
    pending, seen = [tensor], set[Node]()
    while pending:
        for node in set(filter(None, readers[pending.pop()])) - seen:
            seen.add(node)
            layers = _internals.all_layers(node.layer)
            yield from (layer.input_dim for layer in layers if isinstance(layer, keras.layers.Embedding | TiedTable))
            pending += [] if node.layer.weights else node.outputs


def _takes(graph: Graph, inputs: list[np.ndarray]) -> bool:
    try:
        with keras.StatelessScope():
            graph.run(inputs)
    except tf.errors.InvalidArgumentError:
        return False
    return True
