"""Rewrites of the float graph into the operations that integer runtimes have."""

from typing import Any

import keras

from tfquant.errors import TfquantError
from tfquant.graph import quantizers_in
from tfquant.graph.graph import Graph
from tfquant.graph.target import TARGETS
from tfquant.passes.activations import split_activations
from tfquant.passes.attention import expand_attention
from tfquant.passes.einsum import einsum_to_dense, einsum_to_matmul
from tfquant.passes.heads import split_reversible_embeddings
from tfquant.passes.merges import averages_to_sums, chain_merges, split_directions
from tfquant.passes.normalization import fold_batch_norms, scale_channels
from tfquant.passes.pixels import cast_bytes
from tfquant.passes.pooling import globalize_pools
from tfquant.passes.separable import split_separable
from tfquant.recipe import Recipe
from tfquant.tracing import Copier, trace


def prepare(model: keras.Model, recipe: Recipe, example: Any = None) -> Graph:
    """A copy of a float model as a graph that is ready for `place_quantizers`. The same inputs give the same names."""
    if quantizers_in(model):
        raise TfquantError(
            f"Model {model.name!r} is already quantized. Pass the float model, or renew the ranges with calibrate."
        )
    graph = trace(model, example, copier=Copier(merge_lora=True))
    graph.hub_name = getattr(model, "hub_name", None)
    run_passes(graph, recipe)
    return graph


def run_passes(graph: Graph, recipe: Recipe) -> None:
    """Rewrites the graph in place. It computes the same afterwards, unless a note says otherwise."""
    cast_bytes(graph)
    split_reversible_embeddings(graph)
    einsum_to_matmul(graph)
    expand_attention(graph)
    split_activations(graph)
    split_separable(graph)
    einsum_to_dense(graph)
    split_directions(graph, recipe)
    averages_to_sums(graph)
    chain_merges(graph)
    globalize_pools(graph)
    if recipe.batch_norm != "separate":
        fold_batch_norms(graph)
        scale_channels(graph)
        fold_batch_norms(graph)
    TARGETS[recipe.target].rewrite(graph, recipe)
