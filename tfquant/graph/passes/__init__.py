"""Rewrites of the float graph into the operations that integer runtimes have."""

from tfquant.graph.graph import Graph
from tfquant.graph.passes.activations import split_activations
from tfquant.graph.passes.attention import expand_attention
from tfquant.graph.passes.einsum import einsum_to_dense, einsum_to_matmul
from tfquant.graph.passes.heads import split_reversible_embeddings
from tfquant.graph.passes.merges import chain_merges
from tfquant.graph.passes.normalization import fold_batch_norms, scale_channels
from tfquant.graph.passes.pixels import cast_bytes
from tfquant.graph.passes.pooling import globalize_pools
from tfquant.graph.passes.separable import split_separable
from tfquant.graph.recurrent import split_merges
from tfquant.graph.target import TARGETS
from tfquant.recipe import Recipe


def run_passes(graph: Graph, recipe: Recipe) -> None:
    """Rewrites the graph in place. It computes the same afterwards, unless a note says otherwise."""
    cast_bytes(graph)
    split_reversible_embeddings(graph)
    einsum_to_matmul(graph)
    for rewrite in (expand_attention, split_activations, split_separable, einsum_to_dense, chain_merges):
        rewrite(graph)
    globalize_pools(graph)
    split_merges(graph, recipe)
    if recipe.batch_norm != "separate":
        fold_batch_norms(graph)
        scale_channels(graph)
        fold_batch_norms(graph)
    TARGETS[recipe.target].rewrite(graph, recipe)
