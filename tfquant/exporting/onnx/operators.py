"""Layers that ONNX has as one operator, where TensorFlow has a formula."""

import keras
import numpy as np
import tensorflow as tf

from tfquant.exporting.onnx.substitutes import onnx_op
from tfquant.graph import Node
from tfquant.layers import Operation
from tfquant.registry import activation_of, computes_as

LAYER_NORM_OPSET, GELU_OPSET = 17, 20


def single_operator(node: Node, args: tuple, opset: int) -> tf.Tensor | None:
    """The call's result, if the opset has an operator for it."""
    layer, x = node.layer, keras.tree.flatten(args)[0]
    if opset >= GELU_OPSET and (approximation := gelu_of(layer)):
        return onnx_op("Gelu", [x], tf.TensorSpec.from_tensor(x), approximate=approximation)[0]
    if opset < LAYER_NORM_OPSET or not computes_as(layer, keras.layers.LayerNormalization) or layer.rms_scaling:
        return None
    axes = sorted(np.ravel(layer.axis) % x.shape.rank)
    if axes != list(range(axes[0], x.shape.rank)) or x.dtype != tf.float32:
        return None
    gamma = tf.ones(x.shape[axes[0] :]) if layer.gamma is None else layer.gamma
    inputs = [x, gamma] if layer.beta is None else [x, gamma, layer.beta]
    options = {"axis": int(axes[0]) - x.shape.rank, "epsilon": float(layer.epsilon)}
    return onnx_op("LayerNormalization", inputs, tf.TensorSpec.from_tensor(x), **options)[0]


def gelu_of(layer: keras.Layer) -> str | None:
    """If the layer is a GELU, ONNX's name for its approximation."""
    if isinstance(layer, Operation) and layer.kind == "Gelu":
        return "tanh" if layer.operation.approximate else "none"
    return "none" if activation_of(layer) == "gelu" else None
