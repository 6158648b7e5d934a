"""Having each layer do without the channels that go, by the regression that fits quantized layers too."""

import functools
from collections import Counter
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from tfquant.graph import Graph, Node, Tensor
from tfquant.graph.walking import Walk, with_mask
from tfquant.progress import progress
from tfquant.pruning.channels import Channels
from tfquant.ptq.moments import Moments, as_kernel, as_matrices, is_matrix_product
from tfquant.ptq.regression import Part, refit
from tfquant.ptq.threads import one_blas_thread
from tfquant.tracing import Copier

# The most inputs that are refitted together, which bounds memory and time.
_BLOCK_SIZE = 4608


@one_blas_thread()
def refit_readers(
    graph: Graph, copier: Copier, channels: Channels, is_kept: np.ndarray, parts: list[list[np.ndarray]]
) -> None:
    """Changes the graph's layers, which the `copier` made. They keep their shapes, and get zeros for what goes."""
    masks = {node: is_kept[channels.of[node.inputs[0]]] for node in channels.products}
    calls, followers = Counter(node.layer for node in graph.nodes), graph.followers()
    changed = _after_any_cut(graph, masks)
    stops = [node for node in channels.products if node.outputs[0] in changed and calls[node.layer] == 1]

    def as_it_was(node: Node, args: tuple, kwargs: dict[str, Any]) -> Any:
        is_edited = node in edited
        return (
            copier.original(node.layer)(*args, **{"training": False, **kwargs}) if is_edited else node.run(args, kwargs)
        )

    def masked(node: Node, args: tuple, kwargs: dict[str, Any]) -> Any:
        return node.run((_times(args[0], masks[node]), *args[1:]) if node in masks else args, kwargs)

    exact, actual, edited = Walk(graph, parts), Walk(graph, parts), set[Node]()
    for node in progress(stops, "Refitting layers", len(stops)):
        exact.advance(graph.nodes.index(node), as_it_was)
        actual.advance(graph.nodes.index(node), masked)
        inputs = [_times(x, masks[node]) for x in actual.values_of(node.inputs[0])]
        norm = _norm_after(node, followers, calls)
        _refit(node.layer, norm.layer if norm else None, inputs, exact.values_of(node.inputs[0]))
        edited |= {node, norm or node}


def _refit(layer: keras.Layer, norm: keras.Layer | None, inputs: list[tf.Tensor], exact: list[tf.Tensor]) -> None:
    """The mean goes into the bias, or else into the batch norm that follows."""
    product = layer
    if hasattr(layer, "pointwise_kernel"):
        depthwise = functools.partial(_depthwise, layer)
        product, inputs, exact = _pointwise(layer), list(map(depthwise, inputs)), list(map(depthwise, exact))
    if not is_matrix_product(product):
        return
    variable = getattr(layer, "pointwise_kernel", product.kernel)
    kernel = as_matrices(product, np.asarray(product.kernel, np.float32))
    has_offset = layer.use_bias or norm is not None
    change, shift = refit(Moments(product, _BLOCK_SIZE), kernel, list(map(Part, inputs, exact)), centered=has_offset)
    variable.assign(as_kernel(product, kernel + change).reshape(variable.shape))
    if layer.use_bias:
        layer.bias.assign_add(shift)
    elif norm is not None:
        norm.moving_mean.assign_sub(shift)


def _depthwise(layer: keras.Layer, x: tf.Tensor) -> tf.Tensor:
    kernel = tf.cast(layer.depthwise_kernel, x.dtype)
    return keras.ops.depthwise_conv(x, kernel, layer.strides, layer.padding, dilation_rate=layer.dilation_rate)


def _pointwise(layer: keras.Layer) -> keras.Layer:
    """The second half of a separable convolution, as a dense layer."""
    *_, depth, units = layer.pointwise_kernel.shape
    dense = keras.layers.Dense(units, kernel_initializer="zeros", name=layer.name)
    dense.build((None, depth))
    dense.kernel.assign(np.reshape(layer.pointwise_kernel, (depth, units)))
    return dense


def _norm_after(node: Node, followers: dict[Node, Node], calls: Counter[keras.Layer]) -> Node | None:
    follower = followers.get(node)
    if not follower or not isinstance(follower.layer, keras.layers.BatchNormalization) or calls[follower.layer] > 1:
        return None
    is_linear = node.layer.activation in (None, keras.activations.linear)
    return follower if is_linear and follower.layer.axis in (-1, node.outputs[0].ndim - 1) else None


def _after_any_cut(graph: Graph, masks: dict[Node, np.ndarray]) -> set[Tensor]:
    changed: set[Tensor] = set()
    for node in graph.nodes:
        if not np.all(masks.get(node, True)) or not changed.isdisjoint(node.inputs):
            changed.update(node.outputs)
    return changed


def _times(x: tf.Tensor, mask: np.ndarray) -> tf.Tensor:
    return with_mask(x * tf.cast(mask, x.dtype), x)
