"""How close a quantized model's outputs are to the float model's, and how close its bits should bring them."""

import math
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import keras
import numpy as np
import tensorflow as tf

from tfquant import _internals
from tfquant.formats import Integer
from tfquant.graph import Graph, is_float, quantizers_in
from tfquant.layers import TiedTable
from tfquant.metrics import Gap, are_logits, decibels, divergence

# A sample counts as at most this many typical ones, or one huge sample would hide the ruin of all others.
_HEAVIEST_SAMPLE = 16
# Tokenizers of words or their pieces have more entries than this.
_SMALLEST_VOCABULARY = 2048
# Masks fill with about -1e9, which stands for minus infinity.
_FILL = -1e8
# The error of an index that is wrong, so that one in ten counts as 20 dB.
_WRONG_INDEX = 0.1**0.5


class Error(NamedTuple):
    """One output's error, and the size that it is measured against."""

    signal: float
    noise: float
    tokens: int = 0
    """If there are any, `noise` sums their KL divergences, and `signal` the entropies of as many blind guesses."""

    @property
    def sqnr(self) -> float:
        """In dB. Where the float model gives only zeros, any error makes it minus infinity."""
        return decibels(self.signal, self.noise)

    @property
    def kl(self) -> float:
        """In nats for each token."""
        return self.noise / self.tokens


def summed(batches: Iterable[Sequence[Error]]) -> list[Error]:
    """Each output's error over several batches."""
    return [Error(*map(sum, zip(*errors, strict=True))) for errors in zip(*batches, strict=True)]


class Judge:
    """Says how usable outputs are for one batch, given the `references` that the float `graph` has for it."""

    def __init__(self, graph: Graph, references: Sequence[tf.Tensor]) -> None:
        arrays = map(np.asarray, references)
        self._measures = [_measure_for(y, is_scores) for y, is_scores in zip(arrays, scores_tokens(graph), strict=True)]

    def errors(self, outputs: Sequence[tf.Tensor]) -> list[Error]:
        """One for each output."""
        return [measure.error(measure.comparable(y)) for measure, y in zip(self._measures, outputs, strict=True)]

    def noise_by_sample(self, outputs: Sequence[tf.Tensor], count: int) -> np.ndarray:
        """For each of the `count` samples, its share of the noise of all outputs, each relative to its own signal."""
        total = np.zeros(count)
        for measure, y in zip(self._measures, outputs, strict=True):
            if measure.reference.shape[:1] == (count,):
                total += measure.shares(measure.comparable(y))
        return total

    def view(self, outputs: Sequence[tf.Tensor]) -> list[tf.Tensor]:
        """The outputs in a form whose squared error is their `noise`, as long as that is small."""
        return [measure.view(measure.comparable(y)) for measure, y in zip(self._measures, outputs, strict=True)]


class _Values:
    """Real numbers, judged by their squared error."""

    def __init__(self, reference: np.ndarray) -> None:
        self.reference = reference

    def comparable(self, y: tf.Tensor) -> tf.Tensor:
        """An output whose shape depends on the values may have nothing to compare."""
        return y if y.shape == self.reference.shape else tf.convert_to_tensor(self.reference)

    def view(self, y: tf.Tensor) -> tf.Tensor:
        counts = np.isfinite(self.reference) & (self.reference > _FILL)
        weights = _sample_weights(np.where(counts, self.reference, 0))
        return tf.where(counts, tf.cast(y, tf.float32), 0.0) * weights

    def error(self, y: tf.Tensor) -> Error:
        wanted = self.view(tf.convert_to_tensor(self.reference))
        return Error(_energy(wanted), _energy(self.view(y) - wanted))

    def shares(self, y: tf.Tensor) -> np.ndarray:
        """Each sample's noise, relative to the signal of all."""
        wanted = self.view(tf.convert_to_tensor(self.reference))
        squares = np.square(self.view(y) - wanted, dtype=np.float64)
        return squares.reshape(len(squares), -1).sum(1) / (_energy(wanted) or 1)


class _Indices(_Values):
    """Whole numbers or text, judged by how many agree."""

    def view(self, y: tf.Tensor) -> tf.Tensor:
        return 1 - _WRONG_INDEX * tf.cast(tf.not_equal(y, self.reference), tf.float32)


class _TokenLogits(_Values):
    """Judged by the KL divergence of their predictions. Most of their squared error is on tokens that never come."""

    def view(self, y: tf.Tensor) -> tf.Tensor:
        # A small divergence is half the variance of the logits' errors, under the reference's probabilities.
        probabilities = tf.nn.softmax(tf.cast(self.reference, tf.float32))
        y = tf.where(probabilities > 0, tf.cast(y, tf.float32), 0.0)
        centered = y - tf.reduce_sum(probabilities * y, -1, keepdims=True)
        return tf.sqrt(probabilities / 2) * centered

    def error(self, y: tf.Tensor) -> Error:
        *positions, vocabulary = self.reference.shape
        tokens = math.prod(positions)
        return Error(tokens * math.log(vocabulary), divergence(self.reference, np.asarray(y)), tokens)

    def shares(self, y: tf.Tensor) -> np.ndarray:
        *positions, vocabulary = self.reference.shape
        noises = list(map(divergence, self.reference, np.asarray(y)))
        return np.array(noises) / (math.prod(positions) * math.log(vocabulary))


def _measure_for(reference: np.ndarray, scores_tokens: bool) -> _Values:
    if reference.dtype.kind in "iubO":
        return _Indices(reference)
    return _TokenLogits(reference) if scores_tokens and are_logits(reference) else _Values(reference)


def scores_tokens(graph: Graph) -> list[bool]:
    """For each output, whether it has a score for every token of a vocabulary, as a language model's has."""
    layers = [layer for node in graph.nodes for layer in _internals.all_layers(node.layer)]
    tables = [layer for layer in layers if isinstance(layer, keras.layers.Embedding | TiedTable)]
    # A table of positions may have as many rows as the model is wide.
    table_sizes = {table.input_dim for table in tables} - {table.output_dim for table in tables}
    widest = max((y.shape[-1] or 0 for node in graph.nodes for y in node.outputs if y.ndim > 1), default=0)

    def is_scores(y: keras.KerasTensor) -> bool:
        if not is_float(y) or y.ndim not in (2, 3):
            return False
        size = y.shape[-1] or 0
        if size < _SMALLEST_VOCABULARY:
            return y.ndim == 3 and size in table_sizes
        # A head may be padded, or read no table of Keras's. Hidden states are never wider than all before them.
        return size in table_sizes or (y.ndim == 3 and size == widest)

    return list(map(is_scores, graph.flat_outputs))


def gaps_for(graph: Graph) -> list[Gap]:
    """An empty one for each output."""
    return [Gap(divergence=0.0 if is_scores else None) for is_scores in scores_tokens(graph)]


def least_sqnr(graph: Graph) -> float:
    """The SQNR below which the graph's fewest bits cannot be the whole cause: 20 dB for 8 bits.

    Other formats than integers are chosen for study, and only have to stay finite.
    """
    floors = [20.0]
    for quantizer in (each for node in graph.nodes for each in quantizers_in(node.layer)):
        if quantizer.precision is None or quantizer.role == "bias":
            continue
        format = quantizer.precision.element
        if not isinstance(format, Integer):
            return -math.inf
        # Seven-bit weights do about as well as eight; and GPTQ makes up for much that weights lack.
        floors.append(4 * format.bits - 8 if quantizer.role == "weight" else 4.5 * format.bits - 16)
    return min(floors)


def _energy(x: tf.Tensor) -> float:
    return float(tf.reduce_sum(tf.square(tf.cast(x, tf.float64))))


def _sample_weights(y: np.ndarray) -> np.ndarray:
    energy = np.square(y, dtype=np.float64).sum(tuple(range(1, y.ndim)), keepdims=True)
    limit = _HEAVIEST_SAMPLE * np.median(energy[energy > 0]) if np.any(energy > 0) else 1.0
    return np.asarray(np.sqrt(limit / np.maximum(energy, limit)), np.float32)
