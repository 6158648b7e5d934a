"""A reversible embedding as a table and a `Dense` head."""

import functools
from dataclasses import replace

import keras

from tfquant.graph.graph import Graph, Node, Tensor, site_of
from tfquant.graph.rewriting import add_operation, inherited, training_options
from tfquant.registry import computes_as


def split_reversible_embeddings(graph: Graph) -> None:
    """The head gets a copy of a tied table, so that it is a dense layer like any other. Placement ties them again."""

    @functools.cache
    def table_for(layer: keras.Layer) -> keras.Layer:
        options = training_options(layer.embeddings, "embeddings") | inherited(layer)
        table = keras.layers.Embedding(layer.input_dim, layer.output_dim, "zeros", mask_zero=layer.mask_zero, **options)
        table.build()
        table.embeddings.assign(layer.embeddings.value)  # They share their memory.
        return table

    @functools.cache
    def head_for(layer: keras.Layer) -> keras.Layer:
        options = inherited(layer) | ({"dtype": layer.reverse_dtype} if layer.reverse_dtype else {})
        head = keras.layers.Dense(layer.input_dim, use_bias=False, kernel_initializer="zeros", **options)
        head.build((None, layer.output_dim))
        head.kernel.assign(
            keras.ops.transpose(layer.embeddings) if layer.tie_weights else layer.reverse_embeddings.value
        )
        return head

    def split(node: Node) -> Tensor | None:
        layer = node.layer
        if not computes_as(layer, keras.layers.ReversibleEmbedding) or not node.config.weights:
            return None
        if not node.kwargs.get("reverse"):
            return graph.add(table_for(layer), node.inputs[0], of=node)
        # Rules for tables must not select the head.
        node.site = replace(node.site, kinds=node.site.kinds - site_of(layer).kinds)
        y = graph.add(head_for(layer), node.inputs[0], of=node, part="head")
        if (cap := layer.logit_soft_cap) is not None:
            y = add_operation(graph, "Multiply", y, 1 / cap, of=node, part="scaled")
            y = graph.add(keras.layers.Activation("tanh", autocast=False), y, of=node, part="tanh")
            y = add_operation(graph, "Multiply", y, cap, of=node, part="capped")
        return y

    graph.rewrite(split)
