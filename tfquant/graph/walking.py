"""Taking a sample through a graph one stretch at a time, so that only the tensors that are still needed are held."""

from collections.abc import Collection
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from tfquant import _internals
from tfquant.graph.graph import Graph, Node, Runner, Tensor
from tfquant.graph.sizes import size_of


class Walk:
    """Stands before one of the graph's calls, with the live tensors of each part of a sample."""

    def __init__(self, graph: Graph, parts: list[list[np.ndarray]]) -> None:
        self._graph = graph
        self.position = 0
        self.live: list[Tensor] = graph.flat_inputs
        self.values: list[list[Any]] = [list(map(tf.convert_to_tensor, part)) for part in parts]

    def advance(self, position: int, runner: Runner) -> None:
        """Makes the calls before `position`."""
        live = live_before(self._graph, position)
        stretch = Graph("stretch", self.live, live, nodes=self._graph.nodes[self.position : position])
        for index, values in enumerate(self.values):  # Each part's earlier tensors go as soon as it has moved on.
            self.values[index] = stretch.run(values, runner)
        self.position, self.live = position, live

    def values_of(self, tensor: Tensor) -> list[tf.Tensor]:
        """One for each part."""
        index = next(index for index, each in enumerate(self.live) if each is tensor)
        return [values[index] for values in self.values]


def live_before(graph: Graph, position: int) -> list[Tensor]:
    """The tensors that exist before this call, and that it or a later one reads."""
    needed = {*graph.flat_outputs, *(x for node in graph.nodes[position:] for x in node.inputs)}
    made = (*graph.flat_inputs, *(y for node in graph.nodes[:position] for y in node.outputs))
    return [tensor for tensor in made if tensor in needed]


def most_held(graph: Graph, stops: Collection[Node], inputs: list[np.ndarray]) -> int:
    """About the most values that a walk holds for one sample, if it stands before each of the `stops`."""
    last_reader = {tensor: readers[-1] for tensor, readers in graph.consumers().items() if readers}
    held = {x: size_of(x, inputs) for x in graph.flat_inputs}
    most = sum(held.values())
    for node in graph.nodes:
        if node in stops:
            most = max(most, sum(held.values()))
        held |= {y: size_of(y, inputs) for y in node.outputs}
        held = {x: size for x, size in held.items() if last_reader.get(x, node) is not node}
    return most


def aliases(structure: Any) -> Any:
    """New handles on the same tensors, for a second run: some layers take the masks off their inputs."""
    return keras.tree.map_structure(lambda x: with_mask(tf.identity(x), x) if tf.is_tensor(x) else x, structure)


def with_mask(y: tf.Tensor, source: tf.Tensor) -> Any:
    """`y`, which now has the other tensor's Keras mask."""
    _internals.set_mask(y, _internals.get_mask(source))
    return y
