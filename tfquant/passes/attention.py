"""Attention as separate products, so that each gets its own ranges."""

import inspect
import math
from typing import Any

import keras

from tfquant import _internals
from tfquant.graph.graph import Graph, Node
from tfquant.graph.rewriting import add_operation
from tfquant.layers import AttentionOutput, AttentionSoftmax
from tfquant.registry import computes_as


def expand_attention(graph: Graph) -> None:
    """Replaces `MultiHeadAttention` by its projections, its two products and its softmax."""

    def expand(node: Node) -> Any:
        layer = node.layer
        if not computes_as(layer, keras.layers.MultiHeadAttention):
            return None
        given = inspect.signature(layer.call).bind(*node.args, **node.kwargs).arguments
        query, value = given["query"], given["value"]
        key = given.get("key", value)
        settings = _internals.attention_settings(layer)
        if query.ndim != 3 or settings["attention_axes"] != (1,) or settings.get("use_gate"):
            graph.note(node.name, "its scores stay float, since it is gated or attends over other axes than time")
            return None
        policy = {"dtype": layer.dtype_policy}

        def heads(projection: keras.Layer, x: Any, part: str, axes: tuple[int, ...]) -> Any:
            projected = graph.add(projection, x, of=node, part=part)
            # Keras leaves the length open here, and the softmax is placed by it.
            graph.nodes[-1].outputs = [
                projected := keras.KerasTensor((*x.shape[:2], *projected.shape[2:]), projected.dtype)
            ]
            return add_operation(graph, "Transpose", projected, axes=axes, of=node, part=f"{part}_heads")

        queries = heads(layer.query_dense, query, "query", (0, 2, 1, 3))
        keys = heads(layer.key_dense, key, "key", (0, 2, 3, 1))
        values = heads(layer.value_dense, value, "value", (0, 2, 1, 3))
        scores = add_operation(graph, "Matmul", queries, keys, of=node, part="scores")
        scores = add_operation(graph, "Multiply", scores, 1 / math.sqrt(layer.key_dim), of=node, part="scaled_scores")

        returns_scores = given.get("return_attention_scores", False)
        softmax = AttentionSoftmax(
            bool(given.get("use_causal_mask")),
            settings.get("sliding_window"),
            zero_masked=bool(layer.dropout or returns_scores),
            **policy,
        )
        masks = {name: given[name] for name in given if name.endswith("_mask") and name != "use_causal_mask"}
        weights = mixed = graph.add(softmax, scores, query, value, key, of=node, part="softmax", **masks)
        if layer.dropout:
            dropout = keras.layers.Dropout(layer.dropout, seed=settings.get("seed"), **policy)
            training = {"training": given["training"]} if "training" in given else {}
            mixed = graph.add(dropout, weights, of=node, part="dropout", **training)
        mixed = add_operation(graph, "Matmul", mixed, values, of=node, part="context")
        mixed = add_operation(graph, "Transpose", mixed, axes=(0, 2, 1, 3), of=node, part="merged_heads")
        y = graph.add(layer.output_dense, mixed, of=node, part="output")
        last = AttentionOutput(activity_regularizer=layer.activity_regularizer, autocast=False)
        y = graph.add(last, y, query, value, key, of=node)
        return [y, weights] if returns_scores else y

    graph.rewrite(expand)
