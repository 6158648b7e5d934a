"""A look at the first samples, for the decisions that come before calibration."""

import itertools
from collections.abc import Iterator
from typing import Any, NamedTuple

import keras
import numpy as np
import tensorflow as tf

from tfquant.data import Batch
from tfquant.graph import Graph, Node, Tensor, is_float
from tfquant.graph.sites import is_untrained

_BATCHES = 2
# Ordinary changes of data set stay well within this factor of the deviation that a batch norm remembers.
_UNLIKE = 8


class Channels(NamedTuple):
    """Statistics along a tensor's last axis."""

    low: np.ndarray
    high: np.ndarray
    means: np.ndarray
    """A row for each sample."""
    energy: np.ndarray

    @classmethod
    def of(cls, tensor: tf.Tensor) -> "Channels":
        x = tf.cast(tensor, tf.float32)
        x = tf.reshape(x, (x.shape[0], -1, x.shape[-1]) if x.shape.rank > 1 else (-1, 1, 1))
        low, high, energy = tf.reduce_min(x, (0, 1)), tf.reduce_max(x, (0, 1)), tf.reduce_mean(tf.square(x), (0, 1))
        return cls(*map(np.asarray, (low, high, tf.reduce_mean(x, 1), energy)))

    def merged(self, other: "Channels") -> "Channels":
        """The statistics of two batches of one size, with the means of the first."""
        if self.low.shape != other.low.shape:
            return self
        extremes = np.minimum(self.low, other.low), np.maximum(self.high, other.high)
        return Channels(*extremes, self.means, (self.energy + other.energy) / 2)


class Preview(NamedTuple):
    """The first samples, and what the float graph's tensors were for them."""

    inputs: list[np.ndarray]
    channels: dict[Tensor, Channels]
    outputs: list[tf.Tensor]

    @property
    def extents(self) -> dict[Tensor, tuple[float, float]]:
        return {tensor: (float(seen.low.min()), float(seen.high.max())) for tensor, seen in self.channels.items()}


def take_preview(graph: Graph, stream: Iterator[Batch]) -> tuple[Preview, Iterator[Batch]]:
    """Returns the stream too, with the first batches put back."""
    first = list(itertools.islice(stream, 1 if graph.flat_inputs[0].shape[0] else _BATCHES))
    alike = [batch for batch in first if [x.shape[1:] for x in batch.inputs] == [x.shape[1:] for x in first[0].inputs]]
    inputs = [np.concatenate(arrays) for arrays in zip(*(batch.inputs for batch in alike), strict=True)]
    channels: dict[Tensor, Channels] = {}
    norms = (node for node in graph.nodes if isinstance((node.norm or node).layer, keras.layers.BatchNormalization))
    first_norm = next(norms, None)

    def look(tensors: list[Tensor], values: list[Any]) -> None:
        pairs = zip(tensors, values, strict=True)
        channels.update({tensor: Channels.of(x) for tensor, x in pairs if is_float(tensor) and all(x.shape)})

    def run(node: Node, args: tuple, kwargs: dict[str, Any]) -> Any:
        if node is first_norm:
            _check_familiar(graph, node.norm or node, node.layer(*args, **kwargs) if node.norm else args[0])
        outputs = node.run(args, kwargs)
        look(node.outputs, keras.tree.flatten(outputs))
        return outputs

    look(graph.flat_inputs, inputs)
    return Preview(inputs, channels, graph.run(inputs, run)), itertools.chain(first, stream)


def _check_familiar(graph: Graph, node: Node, inputs: tf.Tensor) -> None:
    """Compares what reaches the first batch norm with what reached it in training."""
    norm = node.layer
    rows = np.moveaxis(np.asarray(inputs, np.float32), norm.axis, -1).reshape(-1, norm.moving_mean.shape[0])
    if is_untrained(norm) or len(rows) < 8:
        return
    variance = norm.moving_variance.numpy()
    live = variance > 1e-3 * variance.mean()
    if not live.any():
        return
    spread = np.median(np.sqrt(rows.var(0)[live] / variance[live]))
    shift = np.median(np.abs(rows.mean(0) - norm.moving_mean.numpy())[live] / np.sqrt(variance[live]))
    if not 1 / _UNLIKE < spread < _UNLIKE or shift > _UNLIKE:
        graph.note(
            node.name,
            f"the data looks unlike the training data: it spreads {spread:.3g} times as widely here, and its mean is "
            f"{shift:.3g} deviations off. Check its preprocessing, such as 0–255 against 0–1",
        )
