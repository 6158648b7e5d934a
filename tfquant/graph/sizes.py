"""How many samples a graph can run at once, within a limit of memory."""

import math
from collections.abc import Iterable, Iterator

import numpy as np

from tfquant.data import Batch
from tfquant.graph.graph import Graph, Tensor

MOST_AT_ONCE = 2**23
"""Values in the largest tensor of one run. A language model's logits would take gigabytes for an ordinary batch."""


def in_parts(graph: Graph, stream: Iterable[Batch]) -> Iterator[Batch]:
    """The same samples, in batches that keep within `MOST_AT_ONCE`."""
    for batch in stream:
        size = samples_within(graph, batch.inputs, max(sizes_of(graph, batch.inputs)), MOST_AT_ONCE)
        for start in range(0, batch.size, size):
            labels = None if batch.labels is None else batch.labels[start : start + size]
            yield Batch([x[start : start + size] for x in batch.inputs], labels)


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
