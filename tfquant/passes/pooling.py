"""Average pools that cover the whole image."""

from collections import Counter
from typing import Any

import keras

from tfquant.graph.graph import Graph, Node
from tfquant.registry import computes_as


def globalize_pools(graph: Graph) -> None:
    """Makes them global pools. Those may have a finer range than their input in TFLite too, and need one."""
    calls = Counter(node.layer for node in graph.nodes)

    def replace(node: Node) -> Any:
        layer = node.layer
        if not computes_as(layer, keras.layers.AveragePooling2D) or calls[layer] > 1:
            return None
        (x,) = node.inputs
        size = x.shape[1:-1] if layer.data_format == "channels_last" else x.shape[2:]
        if layer.padding != "valid" or tuple(layer.pool_size) != size:
            return None
        options = {"activity_regularizer": layer.activity_regularizer, "dtype": layer.dtype_policy}
        return graph.add(keras.layers.GlobalAveragePooling2D(layer.data_format, keepdims=True, **options), x, of=node)

    graph.rewrite(replace)
