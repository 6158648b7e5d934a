"""Each axis of each tensor as a multiple of the batch size and the sequence's length."""

import itertools
import math
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import tensorflow as tf

from tfquant.graph.graph_def import GraphDef, imported, node_of

# TensorFlow infers the shapes for two batch sizes and lengths, and runs nothing. Long ones show whether a model cuts
# its sequences off. A table of positions may only allow short ones.
_BATCHES = (7, 3)
_LENGTHS = ((10007, 10009), (1009, 1013), (251, 241), (61, 59), (13, 11))

KEEPS_SHAPE = "keeps_shape"
"""The name for a stand-in that TensorFlow knows nothing of, and whose result is like its first input."""


class Size(NamedTuple):
    """`factor`, times the batch size to the power `batch`, times the length to the power `length`."""

    factor: int
    batch: int = 0
    length: int = 0

    @property
    def is_open(self) -> bool:
        return bool(self.batch or self.length)


BATCH, LENGTH = Size(1, batch=1), Size(1, length=1)


class Sizes:
    """Those of a graph, where the `sequences` among its `inputs` have the same length."""

    def __init__(self, graph_def: GraphDef, inputs: Sequence[str], sequences: Sequence[str]) -> None:
        self._graphs: list[tf.Graph] = []
        for self._lengths in _LENGTHS:
            try:
                trials = zip(_BATCHES, self._lengths, strict=True)
                self._graphs = [imported(_with_sizes(graph_def, inputs, sequences, *trial)) for trial in trials]
                break
            except ValueError:  # The model cannot take such a length.
                continue
        self._known: dict[str, list[Size | None]] = {}

    def axes(self, name: str) -> list[Size | None]:
        """None for an axis that follows no such rule, and for a tensor whose rank is unknown."""
        if name not in self._known:
            shapes = [graph.get_tensor_by_name(name).shape for graph in self._graphs]
            has_rank = shapes and all(shape.rank is not None for shape in shapes)
            self._known[name] = list(map(self._rule_for, *shapes)) if has_rank else [None]
        return self._known[name]

    def of(self, x: tf.Tensor) -> list[Size] | None:
        """Only if every axis is known."""
        known = [size for size in self.axes(x.name) if size]
        return known if len(known) == len(self.axes(x.name)) else None

    def length_axes(self, x: tf.Tensor) -> list[int]:
        """An axis is listed as often as the length is a factor of it."""
        return [axis for axis, size in enumerate(self.axes(x.name)) if size for _ in range(size.length)]

    def _rule_for(self, *found: int | None) -> Size | None:
        if None in found:
            return None
        for batch, length in itertools.product(range(2), range(3)):
            units = [b**batch * n**length for b, n in zip(_BATCHES, self._lengths, strict=True)]
            factor = (found[0] or 0) // units[0]
            if [factor * unit for unit in units] == list(found):
                return Size(factor, batch, length)
        return None


def as_shape(sizes: Iterable[Size], batch: tf.Tensor | int, lengths: Iterable[tf.Tensor]) -> tf.Tensor:
    """A shape's values. `lengths` has one for each time that the length is a factor, in their order."""
    remaining, values = iter(lengths), []
    for size in sizes:
        factors = [*[batch] * size.batch, *itertools.islice(remaining, size.length)]
        factors += [size.factor] * (size.factor != 1 or not factors)
        values.append(math.prod(factors[1:], start=factors[0]))
    return tf.convert_to_tensor(values, tf.int32)


def sequences_first(graph: tf.Graph, names: dict[str, str]) -> list[str]:
    """The inputs that have an open length and are no masks, a decoder's first. `names` are the model's, by tensor."""
    shapes = {tensor: graph.get_tensor_by_name(tensor).shape for tensor in names}
    found = [x for x, shape in shapes.items() if shape.rank > 1 and shape[1] is None and "mask" not in names[x].lower()]
    return sorted(found, key=lambda x: "decoder" not in names[x].lower())


def _with_sizes(graph_def: GraphDef, inputs: Sequence[str], sequences: Sequence[str], *sizes: int) -> GraphDef:
    sized = tf.compat.v1.GraphDef()
    sized.CopyFrom(graph_def)
    nodes = {node.name: node for node in sized.node}
    for name in inputs:
        axes = nodes[node_of(name)].attr["shape"].shape.dim
        for axis, size in zip(axes, sizes if name in sequences else sizes[:1], strict=False):
            axis.size = size if axis.size < 0 else axis.size
    for node in sized.node:
        node.attr.pop("_output_shapes", None)
        if node.name.rpartition("/")[2].startswith(KEEPS_SHAPE):
            dtype = node.attr["Tout"].list.type[0]
            node.op, node.input[:] = "Identity", node.input[:1]
            node.ClearField("attr")
            node.attr["T"].type = dtype
    return sized
