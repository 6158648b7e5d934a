"""Layers that merge tensors, as the sums and products of two that integer kernels have."""

from typing import Any

import keras

from tfquant.graph import Tensor
from tfquant.graph.graph import Graph, Node, like
from tfquant.graph.roles import cell_precision
from tfquant.graph.sites import inner_sites, sites_of
from tfquant.layers.loops import with_options
from tfquant.recipe import Recipe
from tfquant.registry import computes_as

_MERGES = {"sum": keras.layers.Add, "mul": keras.layers.Multiply, "ave": keras.layers.Average}


def split_directions(graph: Graph, recipe: Recipe) -> None:
    """Where a `Bidirectional` gets integer cells, the arithmetic that merges its directions needs a range too."""
    if not any(computes_as(node.layer, keras.layers.Bidirectional) for node in graph.nodes):
        return
    sites, unmerged = sites_of(graph), {}

    def split(node: Node) -> list[Tensor] | None:
        layer = node.layer
        if not computes_as(layer, keras.layers.Bidirectional) or layer.merge_mode not in _MERGES:
            return None
        if not cell_precision(recipe, node, inner_sites(node, sites[node])["cell"]):
            return None
        if layer not in unmerged:
            unmerged[layer] = graph.names[node.name] = with_options(layer)
            unmerged[layer].merge_mode = None
        merged, *states = node.outputs
        directions = [like(merged), like(merged)]
        node.layer, node.outputs = unmerged[layer], [*directions, *states]
        graph.nodes.append(node)
        merge = _MERGES[layer.merge_mode](dtype=layer.dtype_policy)
        return [graph.add(merge, directions, of=node, part=layer.merge_mode), *states]

    graph.rewrite(split)


def averages_to_sums(graph: Graph) -> None:
    """No integer kernel takes an average, so it becomes a sum and a factor."""

    def replace(node: Node) -> Tensor | None:
        layer = node.layer
        if not computes_as(layer, keras.layers.Average) or layer.activity_regularizer or len(node.inputs) < 2:
            return None
        total = graph.add(keras.layers.Add(dtype=layer.dtype_policy), node.inputs, of=node, part="sum")
        factor = keras.layers.Rescaling(1 / len(node.inputs), dtype=layer.dtype_policy)
        return graph.add(factor, total, of=node)

    graph.rewrite(replace)


def chain_merges(graph: Graph) -> None:
    """Integer kernels take two operands, so each partial result needs a range."""

    def chain(node: Node) -> Any:
        cls = next((cls for cls in (keras.layers.Add, keras.layers.Multiply) if computes_as(node.layer, cls)), None)
        if cls is None or len(node.inputs) <= 2:
            return None
        total, *middle, last = node.inputs
        for operand in middle:
            total = graph.add(cls(dtype=node.layer.dtype_policy), [total, operand], of=node, part="partial")
        node.args, node.kwargs = ([total, last],), {}
        return None

    graph.rewrite(chain)
