"""A look at the first samples, for the decisions that come before calibration."""

import itertools
import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import keras
import numpy as np
import tensorflow as tf

from tfquant.data import Batch
from tfquant.graph import Graph, Node, Tensor, is_float
from tfquant.graph.ranges import Extent
from tfquant.graph.sites import is_untrained
from tfquant.ptq.threads import one_blas_thread

_BATCHES = 2
# In the largest tensor, which for a language model is its logits.
_MOST_VALUES = 2**25
# In all tensors together, unless that leaves too few samples.
_ALL_VALUES, _LEAST_SAMPLES = 2**26, 32
# Ordinary changes of data set stay well within this factor of the deviation that a batch norm remembers.
_UNLIKE = 8
# Where to sample positions, as shares of their count. Steps of the golden ratio fall in step with no period.
_TOKENS = np.arange(64) * 0.618034 % 1


class Channels(NamedTuple):
    """Statistics along a tensor's last axis."""

    low: np.ndarray
    high: np.ndarray
    means: np.ndarray
    """A row for each sample."""
    energy: np.ndarray
    tokens: np.ndarray
    """The magnitudes at a few positions, each a row."""

    @classmethod
    def of(cls, tensor: tf.Tensor) -> "Channels":
        x = _by_channel(tensor)
        # NumPy is quick along long rows, so many positions share one.
        rows = x.reshape(
            -1, x.shape[-1] * math.gcd(x.shape[0] * x.shape[1], 2 ** max(10 - x.shape[-1].bit_length(), 0))
        )
        with np.errstate(over="ignore", invalid="ignore"):
            low, high, energy = (
                each.reshape(-1, x.shape[-1]) for each in (rows.min(0), rows.max(0), np.einsum("ij,ij->j", rows, rows))
            )
            tokens = x.reshape(-1, x.shape[-1])[(_TOKENS * x.shape[0] * x.shape[1]).astype(int)]
            return cls(low.min(0), high.max(0), means_of(x), energy.mean(0) / len(rows), np.abs(tokens))

    @property
    def extent(self) -> Extent:
        with np.errstate(invalid="ignore", over="ignore"):
            widths = self.high - self.low
            narrowest = widths[widths > 0].min() if (widths > 0).any() else 0
            return Extent(*map(float, (self.low.min(), self.high.max(), self.means.mean(), narrowest)))

    def merged(self, other: "Channels") -> "Channels":
        """The statistics of two batches of one size, with the means and tokens of the first."""
        if self.low.shape != other.low.shape:
            return self
        extremes = np.minimum(self.low, other.low), np.maximum(self.high, other.high)
        return Channels(*extremes, self.means, (self.energy + other.energy) / 2, self.tokens)


def means_of(tensor: tf.Tensor) -> np.ndarray:
    """Each channel's mean, with a row for each sample."""
    x = _by_channel(tensor)
    return np.full(x.shape[1], 1 / x.shape[1], np.float32) @ x


def _by_channel(tensor: tf.Tensor) -> np.ndarray:
    x = np.asarray(tensor, np.float32)
    return x.reshape((len(x), -1, x.shape[-1]) if x.ndim > 1 else (-1, 1, 1))


class Preview(NamedTuple):
    """The first samples, and what the float graph's tensors were for them."""

    inputs: list[np.ndarray]
    channels: dict[Tensor, Channels]
    outputs: list[tf.Tensor]

    @property
    def extents(self) -> dict[Tensor, Extent]:
        return {tensor: seen.extent for tensor, seen in self.channels.items()}


@one_blas_thread()
def take_preview(graph: Graph, stream: Iterator[Batch]) -> tuple[Preview, Iterator[Batch]]:
    """Returns the stream too, with the first batches put back."""
    first = list(itertools.islice(stream, 1 if graph.flat_inputs[0].shape[0] else _BATCHES))
    alike = [batch for batch in first if [x.shape[1:] for x in batch.inputs] == [x.shape[1:] for x in first[0].inputs]]
    inputs = [np.concatenate(arrays) for arrays in zip(*(batch.inputs for batch in alike), strict=True)]
    sizes = sizes_of(graph, inputs)
    inputs = [x[: max(samples_within(graph, inputs, sum(sizes), _ALL_VALUES), _LEAST_SAMPLES)] for x in inputs]
    size = samples_within(graph, inputs, max(sizes), _MOST_VALUES)
    parts = [[x[start : start + size] for x in inputs] for start in range(0, len(inputs[0]), size)]
    channels: dict[Tensor, Channels] = {}
    norms = (node for node in graph.nodes if isinstance((node.norm or node).layer, keras.layers.BatchNormalization))
    first_norm = next(norms, None)

    def look(tensors: list[Tensor], values: list[Any]) -> None:
        pairs = zip(tensors, values, strict=True)
        for tensor, seen in ((tensor, Channels.of(x)) for tensor, x in pairs if is_float(tensor) and all(x.shape)):
            channels[tensor] = channels[tensor].merged(seen) if tensor in channels else seen

    def run(node: Node, args: tuple, kwargs: dict[str, Any]) -> Any:
        if node is first_norm and node.outputs[0] not in channels:
            _check_familiar(graph, node.norm or node, node.layer(*args, **kwargs) if node.norm else args[0])
        outputs = node.run(args, kwargs)
        look(node.outputs, keras.tree.flatten(outputs))
        return outputs

    outputs: list[tf.Tensor] = []
    for part in parts:
        look(graph.flat_inputs, part)
        results = graph.run(part, run)
        outputs = outputs or results
    return Preview(parts[0], channels, outputs), itertools.chain(first, stream)


def sizes_of(graph: Graph, inputs: list[np.ndarray]) -> list[int]:
    """About how many values each tensor has for one sample. An open length is taken to be the first input's."""
    length = (*inputs[0].shape[1:], 1)[0]
    tensors = [*graph.flat_inputs, *(y for node in graph.nodes for y in node.outputs)]
    return [math.prod(size or length for size in tensor.shape[1:]) for tensor in tensors]


def samples_within(graph: Graph, inputs: list[np.ndarray], values_each: int, limit: int) -> int:
    """How many of the samples to run at once, so that they have about `limit` values at most."""
    most = len(inputs[0]) if graph.flat_inputs[0].shape[0] else max(limit // max(values_each, 1), 2)
    return min(most, len(inputs[0]))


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
