"""What rules select each node by, and which nodes have yet to be trained."""

from collections.abc import Iterable

import keras
import numpy as np

from tfquant import _internals
from tfquant.graph.graph import Graph, Node, Tensor
from tfquant.layers import ChannelScale
from tfquant.layers.cells import CELL_FAMILIES, operations_in
from tfquant.recipe import Site
from tfquant.registry import weights_of


def sites_of(graph: Graph) -> dict[Node, Site]:
    """Each node's names and classes, with its family and position added."""
    weighted = {node for node in graph.nodes if weights_of(node.layer) and not isinstance(node.layer, ChannelScale)}
    behind = downstream(graph.nodes, weighted)
    first = {node for node in weighted if behind.isdisjoint(node.inputs)}
    ahead: set[Tensor] = set()
    for node in reversed(graph.nodes):
        if node in weighted or not ahead.isdisjoint(node.outputs):
            ahead.update(node.inputs)

    def site(node: Node) -> Site:
        is_last = ahead.isdisjoint(node.outputs) and not behind.isdisjoint(node.outputs)
        positions = [name for name, holds in (("first", node in first), ("last", is_last)) if holds]
        return node.site | Site(kinds=frozenset(filter(None, [node.config.family])), positions=frozenset(positions))

    return {node: site(node) for node in graph.nodes}


def input_site(tensor: Tensor) -> Site:
    """What rules select a model's input by."""
    return Site(frozenset([tensor.name]), frozenset(["InputLayer"]))


def downstream(nodes: Iterable[Node], sources: set[Node]) -> set[Tensor]:
    """The outputs of `sources`, and every tensor that depends on them."""
    reached: set[Tensor] = set()
    for node in nodes:
        if node in sources or not reached.isdisjoint(node.inputs):
            reached.update(node.outputs)
    return reached


def untrained_nodes(graph: Graph) -> set[Node]:
    """The nodes whose biases and batch norms still hold the zeros and ones that they start with."""
    layers = {node: (node.norm or node).layer for node in graph.nodes}
    verdicts = {node: is_untrained(layer) for node, layer in layers.items() if layer.trainable_weights}
    # A layer without such vectors, an embedding say, is taken to be like all the others.
    default = set(verdicts.values()) - {None} == {True}
    untrained = {node for node, verdict in verdicts.items() if (default if verdict is None else verdict)}
    # Weights that are all zero show no range at all.
    return untrained | {node for node in verdicts if any(not w.variable.numpy().any() for w in weights_of(node.layer))}


def is_untrained(layer: keras.Layer) -> bool | None:
    """None if the layer gives no sign either way."""
    vectors = [variable for variable in layer.weights if variable.ndim == 1]
    return all(np.isin(vector.numpy(), (0, 1)).all() for vector in vectors) if vectors else None


def inner_sites(node: Node, site: Site) -> dict[str, Site]:
    """For a recurrent layer, what rules select its cells by, and each family of their operations."""
    if node.config.family != "recurrent":
        return {}
    found = {family for layer in _internals.all_layers(node.layer) for family in operations_in(layer).values()}
    families = [family for family in CELL_FAMILIES if family in found or not found]
    return {family: site | Site(kinds=frozenset([family])) for family in (*families, "cell")}
