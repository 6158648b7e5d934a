"""A look at a fair sample of the data, for the decisions that come before calibration."""

import math
from collections.abc import Iterable
from typing import Any, NamedTuple

import keras
import numpy as np
import tensorflow as tf

from tfquant.data import Batch
from tfquant.graph import Graph, Node, Tensor, is_float
from tfquant.graph.sites import is_untrained
from tfquant.graph.sizes import samples_within, sizes_of, whole_batches
from tfquant.placement.ranges import Extent
from tfquant.ptq.reading import parts_of, sample_for
from tfquant.ptq.threads import one_blas_thread

# As many as two batches hold.
_MOST_SAMPLES, _MOST_INPUT_VALUES = 128, 2**22
# Samples of different shapes run apart, which is slow.
_MOST_SHAPES = 16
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
    halves: np.ndarray
    """The largest magnitudes in each half of the data, as two rows."""

    @classmethod
    def of(cls, tensor: tf.Tensor) -> "Channels":
        x = _by_channel(tensor)
        samples, positions, channels = x.shape
        # NumPy is quick along long rows, so as many positions share one as make it about 1,024 values long.
        wanted_per_row = 2 ** max(10 - channels.bit_length(), 0)
        positions_per_row = math.gcd(samples * positions, wanted_per_row)
        rows = x.reshape(-1, positions_per_row * channels)
        with np.errstate(over="ignore", invalid="ignore"):
            pair = rows[: (len(rows) + 1) // 2], rows[len(rows) // 2 :]
            lows = np.stack([half.min(0).reshape(-1, channels).min(0) for half in pair])
            highs = np.stack([half.max(0).reshape(-1, channels).max(0) for half in pair])
            squares = np.einsum("ij,ij->j", rows, rows).reshape(-1, channels)
            chosen = (_TOKENS * samples * positions).astype(int)
            tokens = np.abs(x.reshape(-1, channels)[chosen])
            return cls(
                lows.min(0), highs.max(0), means_of(x), squares.mean(0) / len(rows), tokens, np.maximum(highs, -lows)
            )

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
        return Channels(
            *extremes, self.means, (self.energy + other.energy) / 2, self.tokens, np.maximum(self.halves, other.halves)
        )


def means_of(tensor: tf.Tensor) -> np.ndarray:
    """Each channel's mean, with a row for each sample."""
    x = _by_channel(tensor)
    return np.full(x.shape[1], 1 / x.shape[1], np.float32) @ x


def _by_channel(tensor: tf.Tensor) -> np.ndarray:
    x = np.asarray(tensor, np.float32)
    return x.reshape((len(x), -1, x.shape[-1]) if x.ndim > 1 else (-1, 1, 1))


class Preview(NamedTuple):
    """A sample of the data, and what the float graph's tensors were for it."""

    parts: list[list[np.ndarray]]
    """Batches of inputs. The first is the largest, and the one whose `means` the channels have."""
    channels: dict[Tensor, Channels]
    outputs: list[list[tf.Tensor]]
    """For each part."""

    @property
    def extents(self) -> dict[Tensor, Extent]:
        return {tensor: seen.extent for tensor, seen in self.channels.items()}


@one_blas_thread()
def take_preview(model: keras.Model, graph: Graph, stream: Iterable[Batch]) -> Preview:
    """Reads the whole stream. `graph` is the float `model`'s."""
    sample = sample_for(model, _MOST_SAMPLES, _MOST_INPUT_VALUES)
    for batch in stream:
        sample.add(batch)
    parts = _affordable(graph, parts_of(sample, graph, _MOST_SAMPLES))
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

    outputs: list[list[tf.Tensor]] = []
    output_values = 0
    for part in parts:
        look(graph.flat_inputs, part)
        results = graph.run(part, run)
        output_values += sum(y.shape.num_elements() for y in results)
        if not outputs or output_values <= _MOST_VALUES:
            outputs.append(results)
    return Preview(parts[: len(outputs)], channels, outputs)


def _affordable(graph: Graph, batches: list[list[np.ndarray]]) -> list[list[np.ndarray]]:
    """As many of the samples as there is time for, in parts that there is memory for."""
    first = batches[0]
    affordable = _ALL_VALUES // max(sum(sizes_of(graph, first)), 1)
    room = min(max(affordable, _LEAST_SAMPLES), _MOST_SAMPLES)
    parts = []
    for inputs in batches[:_MOST_SHAPES]:
        count = whole_batches(graph, min(len(inputs[0]), room))
        size = samples_within(graph, inputs, max(sizes_of(graph, inputs)), _MOST_VALUES)
        parts += [[x[:count][start : start + size] for x in inputs] for start in range(0, count, size)]
        room -= count
        if room <= 0:
            break
    return parts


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
