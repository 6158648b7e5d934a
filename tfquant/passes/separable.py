"""Separable convolutions as their two halves."""

import functools
from typing import Any

import keras

from tfquant.graph.graph import Graph, Node
from tfquant.graph.rewriting import copy_weights, inherited, tied_layers, training_options
from tfquant.registry import computes_as


def split_separable(graph: Graph) -> None:
    """Gives the tensor between the depthwise and the pointwise convolution a place, and so a range."""
    tied = tied_layers(graph)
    halves = functools.cache(_halves)

    def split(node: Node) -> Any:
        classes = (keras.layers.SeparableConv1D, keras.layers.SeparableConv2D)
        if node.layer in tied or not any(computes_as(node.layer, cls) for cls in classes):
            return None
        depthwise, pointwise = halves(node.layer)
        y = graph.add(pointwise, graph.add(depthwise, node.inputs[0], of=node, part="depthwise"), of=node)
        copy_weights(depthwise, [node.layer.depthwise_kernel])
        copy_weights(pointwise, [node.layer.pointwise_kernel, node.layer.bias])
        return y

    graph.rewrite(split)


def _halves(layer: keras.Layer) -> tuple[keras.Layer, keras.Layer]:
    shared = {"data_format": layer.data_format, **inherited(layer)}
    depthwise = getattr(keras.layers, f"DepthwiseConv{layer.rank}D")(
        **{key: getattr(layer, key) for key in ("kernel_size", "strides", "padding", "dilation_rate")},
        depth_multiplier=layer.depth_multiplier,
        use_bias=False,
        **training_options(layer.depthwise_kernel, "depthwise"),
        **shared,
    )
    pointwise = getattr(keras.layers, f"Conv{layer.rank}D")(
        layer.filters,
        1,
        use_bias=layer.use_bias,
        activity_regularizer=layer.activity_regularizer,
        **training_options(layer.pointwise_kernel, "kernel"),
        **training_options(layer.bias, "bias"),
        **shared,
    )
    return depthwise, pointwise
