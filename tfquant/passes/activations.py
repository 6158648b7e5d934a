"""Activations as layers of their own."""

from typing import Any

import keras
import tensorflow as tf

from tfquant.graph.curves import PROBE, activation_with
from tfquant.graph.graph import Graph, Node, Tensor
from tfquant.graph.rewriting import tied_layers
from tfquant.layers import Operation
from tfquant.registry import activation_of, computes_as, function_name, registered_class


def split_activations(graph: Graph) -> None:
    """Takes the activation out of `Dense(activation=...)` and its like, and writes swish as `x * sigmoid(x)`."""
    tied = tied_layers(graph)
    detached: dict[keras.Layer, tuple[Any, Any]] = {}

    def split(node: Node) -> Any:
        layer = node.layer
        if layer not in detached:
            if layer in tied or not _has_activation(node):
                return None
            detached[layer] = layer.activation, layer.activity_regularizer
            layer.activation, layer.activity_regularizer = keras.activations.linear, None
        graph.nodes.append(node)
        function, regularizer = detached[layer]
        activation = keras.layers.Activation(function, activity_regularizer=regularizer, dtype=layer.dtype_policy)
        return graph.add(activation, node.outputs[0], of=node, part=function_name(function) or "activation")

    def name_gelu(node: Node) -> Tensor | None:
        """Libraries wrap GELU in functions of their own, which a file could only hold by name."""
        layer = node.layer
        if not computes_as(layer, keras.layers.Activation) or activation_of(layer) or layer.activity_regularizer:
            return None
        try:
            operation = activation_with(layer.activation(tf.constant(PROBE)))
        except Exception:  # The user's function may need another shape.
            return None
        if type(operation).__name__ != "Gelu":
            return None
        return graph.add(*Operation.lift(operation, node.args, {}), of=node)

    def expand_swish(node: Node) -> Any:
        if activation_of(node.layer) != "silu":
            return None
        x, policy = node.inputs[0], node.layer.dtype_policy
        gate = graph.add(keras.layers.Activation("sigmoid", dtype=policy), x, of=node, part="sigmoid")
        product = keras.layers.Multiply(activity_regularizer=node.layer.activity_regularizer, dtype=policy)
        return graph.add(product, [x, gate], of=node)

    graph.rewrite(split)
    graph.rewrite(name_gelu)
    graph.rewrite(expand_swish)


def _has_activation(node: Node) -> bool:
    cls = registered_class(node.layer)
    if node.config.family not in ("convolution", "dense") or not computes_as(node.layer, cls):
        return False
    function = getattr(node.layer, "activation", None)
    is_builtin = getattr(keras.layers, cls.__name__, None) is cls  # type: ignore[union-attr]
    return is_builtin and function is not None and function_name(function) != "linear"
