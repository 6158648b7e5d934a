"""How many samples a graph can run at once, within a limit of memory."""

import math

import numpy as np

from tfquant.graph.graph import Graph, Tensor


def sizes_of(graph: Graph, inputs: list[np.ndarray]) -> list[int]:
    """The `size_of` each of its tensors."""
    tensors = [*graph.flat_inputs, *(y for node in graph.nodes for y in node.outputs)]
    return [size_of(tensor, inputs) for tensor in tensors]


def size_of(tensor: Tensor, inputs: list[np.ndarray]) -> int:
    """About how many values it has for one sample. An open length is taken to be the first input's."""
    length = (*inputs[0].shape[1:], 1)[0]
    return math.prod(size or length for size in tensor.shape[1:])


def samples_within(graph: Graph, inputs: list[np.ndarray], values_each: int, limit: int) -> int:
    """How many of the samples to run at once, so that they have about `limit` values at most."""
    most = max(limit // max(values_each, 1), 2)
    return whole_batches(graph, min(most, len(inputs[0])))


def whole_batches(graph: Graph, count: int) -> int:
    """At most `count` samples, except that a fixed batch stays whole."""
    fixed_size = graph.flat_inputs[0].shape[0] or 1
    return max(count // fixed_size, 1) * fixed_size
