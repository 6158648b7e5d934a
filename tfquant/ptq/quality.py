"""How close a quantized model's outputs are to the float model's, and how close its bits should bring them."""

import math
from collections.abc import Sequence

import numpy as np
import tensorflow as tf

from tfquant.formats import Integer
from tfquant.graph import Graph, quantizers_in
from tfquant.metrics import Gap

# A sample counts as at most this many typical ones, or one huge sample would hide the ruin of all others.
_HEAVIEST_SAMPLE = 16
_VOCABULARY = 2048
_FILL = -1e8
# The error of an index that is wrong, so that one in ten counts as 20 dB.
_WRONG_INDEX = 0.1**0.5


class Judge:
    """Shows outputs so that their plain SQNR says how usable they are. `references` are the float model's."""

    def __init__(self, references: Sequence[tf.Tensor]) -> None:
        self._references = [np.asarray(y) for y in references]
        self._weights = [_sample_weights(self._view(y, y)) for y in self._references]

    def view(self, outputs: Sequence[tf.Tensor]) -> list[tf.Tensor]:
        """`outputs` may be those of the first samples alone."""
        views = []
        for y, reference, weights in zip(outputs, self._references, self._weights, strict=True):
            rows = slice(y.shape[0]) if y.shape else ()
            if y.shape != reference[rows].shape:  # Its shape depends on the values.
                y = tf.convert_to_tensor(reference[rows])
            views.append(self._view(y, reference[rows]) * weights[rows])
        return views

    def sqnrs(self, outputs: Sequence[tf.Tensor]) -> list[float]:
        """In dB, for each output. An output that is zero in float gives nothing to judge by."""
        figures = []
        for reference, y in zip(self.view(self._references), self.view(outputs), strict=True):
            signal, noise = (
                float(tf.reduce_sum(tf.square(tf.cast(x, tf.float64)))) for x in (reference, y - reference)
            )
            figures.append(Gap(signal=signal, noise=noise).sqnr if signal or not math.isfinite(noise) else math.inf)
        return figures

    @staticmethod
    def _view(y: tf.Tensor, reference: np.ndarray) -> tf.Tensor:
        if reference.dtype.kind in "iubO":
            return 1 - _WRONG_INDEX * tf.cast(tf.not_equal(y, reference), tf.float32)
        counts = np.isfinite(reference) & (reference > _FILL)
        return centered(tf.where(counts, tf.cast(y, tf.float32), 0.0))


def centered(y: tf.Tensor) -> tf.Tensor:
    """A language model's logits without their mean, which is most of their energy and changes no prediction."""
    is_logits = y.dtype.is_floating and y.shape.rank == 3 and y.shape[-1] >= _VOCABULARY
    return y - tf.reduce_mean(y, -1, keepdims=True) if is_logits else y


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


def _sample_weights(y: tf.Tensor) -> np.ndarray:
    energy = np.square(np.asarray(y, np.float64)).sum(tuple(range(1, y.shape.rank)), keepdims=True)
    limit = _HEAVIEST_SAMPLE * np.median(energy[energy > 0]) if np.any(energy > 0) else 1.0
    return np.asarray(np.sqrt(limit / np.maximum(energy, limit)), np.float32)
