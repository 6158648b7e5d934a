"""Batch norm, `Rescaling` and `Normalization` as parts of linear layers."""

import functools
from collections import defaultdict
from typing import Any

import keras
import numpy as np

from tfquant.graph.graph import Graph, Node, Tensor, is_float, substitute
from tfquant.graph.members import BeforeNorm, Port
from tfquant.layers import ChannelScale
from tfquant.registry import computes_as

# Raw features share one range only if that costs the narrowest of them less than three bits.
WIDEST_SPREAD = 8


def fold_batch_norms(graph: Graph) -> None:
    """Attaches each batch norm to the linear layer before it. `QuantizeWrapper` does the arithmetic."""
    for_losses = graph.read_by_losses()
    followers = {node: after for node, after in graph.followers().items() if node.outputs[0] not in for_losses}
    calls = defaultdict(list)
    for node in graph.nodes:
        calls[node.layer].append(node)

    folded = set()
    for nodes in calls.values():
        norms = [followers[node] for node in nodes if _can_fold(node, followers.get(node))]
        # Shared layers fold only if they always come as a pair.
        if len(norms) == len(nodes) and set(calls[norms[0].layer]) == set(norms):
            for node, norm in zip(nodes, norms, strict=True):
                node.norm, node.site = norm, node.site | norm.site
            folded.update(norms)
    unfolded = {node.outputs[0]: BeforeNorm(node) for node in graph.nodes if node.norm in folded}
    graph.ports = {member: Port(*substitute(list(port), unfolded)) for member, port in graph.ports.items()}
    graph.rewrite(lambda node: node.inputs[0] if node in folded else None)


def scale_channels(graph: Graph) -> None:
    """Gives each remaining scale and shift a `ChannelScale`, so that it runs on integers."""
    raw = set(graph.flat_inputs)

    @functools.cache
    def scaler(layer: keras.Layer, use_bias: bool) -> ChannelScale:
        return ChannelScale(use_bias, dtype=layer.dtype_policy)

    def replace(node: Node) -> Any:
        layer, x = node.layer, node.inputs[0]
        reads_raw = x in raw
        if reads_raw and node.config.output == "same":
            raw.update(node.outputs)
        affine = _scale_and_shift(layer, x)
        if affine is None or layer.activity_regularizer:
            return None
        if reads_raw and not _channels_are_alike(*affine):
            node.stays_float = "its input's channels differ too much to share one range"
            return None
        if isinstance(layer, keras.layers.BatchNormalization):
            if len(node.inputs) == 1 and not node.kwargs.get("training"):
                node.args = (graph.add(scaler(layer, False), x, of=node, part="scale"),)
            return None
        y = graph.add(scaler(layer, True), x, of=node)
        scaler(layer, True).set_weights([affine[0].reshape(1, 1, -1, 1), affine[1]])
        return y

    graph.rewrite(replace)


def _can_fold(node: Node, norm: Node | None) -> bool:
    if (
        norm is None
        or node.norm
        or not node.config.linear
        or not computes_as(norm.layer, keras.layers.BatchNormalization)
    ):
        return False
    rank = node.outputs[0].ndim
    channels = 1 if getattr(node.layer, "data_format", None) == "channels_first" else rank - 1
    is_plain = len(norm.inputs) == 1 and not norm.kwargs.get("training")
    regularized = node.layer.activity_regularizer or norm.layer.activity_regularizer
    return is_plain and not regularized and norm.layer.axis % rank == channels


def _scale_and_shift(layer: keras.Layer, x: Tensor) -> tuple[np.ndarray, np.ndarray] | None:
    """For a layer that standardizes the last axis: `a` and `b` in `a * x + b`."""
    channels = x.shape[-1]
    if channels is None or x.ndim < 2 or not is_float(x):
        return None
    if computes_as(layer, keras.layers.BatchNormalization) and layer.axis % x.ndim == x.ndim - 1:
        scale = 1 / np.sqrt(layer.moving_variance.numpy() + layer.epsilon)
        shift = -layer.moving_mean.numpy() * scale
    elif computes_as(layer, keras.layers.Rescaling) and keras.config.image_data_format() == "channels_last":
        scale, shift = np.asarray(layer.scale), np.asarray(layer.offset)
    elif computes_as(layer, keras.layers.Normalization):
        mean, deviation = np.asarray(layer.mean), np.maximum(np.sqrt(layer.variance), keras.config.epsilon())
        scale, shift = (deviation, mean) if layer.invert else (1 / deviation, -mean / deviation)
    else:
        return None
    if any(part.ndim and part.size != part.shape[-1] for part in (scale, shift)):
        return None
    scale, shift = (np.broadcast_to(np.ravel(part), channels).astype(np.float32) for part in (scale, shift))
    return scale, shift


def _channels_are_alike(scale: np.ndarray, shift: np.ndarray) -> bool:
    """Judges by the inputs that the layer maps to ±3."""
    with np.errstate(divide="ignore", invalid="ignore"):
        edges = np.stack([(-3 - shift) / scale, (3 - shift) / scale])
        return bool(max(edges.max(), 0) - min(edges.min(), 0) < WIDEST_SPREAD * np.ptp(edges, axis=0).min())
