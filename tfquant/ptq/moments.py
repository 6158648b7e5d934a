"""Convolutions and dense layers as matrix products, and the statistics of what they multiply."""

import itertools
import math

import keras
import numpy as np
import tensorflow as tf

from tfquant.registry import computes_as

_DEPTHWISE = (keras.layers.DepthwiseConv1D, keras.layers.DepthwiseConv2D)
_PRODUCTS = (keras.layers.Dense, keras.layers.Conv1D, keras.layers.Conv2D, keras.layers.Conv3D, *_DEPTHWISE)
# From this width, a product repays the use of TensorFlow's threads.
_LARGE = 512


def is_matrix_product(layer: keras.Layer) -> bool:
    """Whether `as_matrices` covers the layer."""
    return any(computes_as(layer, cls) for cls in _PRODUCTS)


def groups_of(layer: keras.Layer) -> int:
    """How many separate products the layer computes."""
    return layer.kernel.shape[-2] if isinstance(layer, _DEPTHWISE) else getattr(layer, "groups", 1)


def as_matrices(layer: keras.Layer, kernel: np.ndarray) -> np.ndarray:
    """The kernel as (groups, inputs, outputs). Inputs run over channels, and within each over kernel positions."""
    positions, groups = math.prod(kernel.shape[:-2]), groups_of(layer)
    channels = 1 if isinstance(layer, _DEPTHWISE) else kernel.shape[-2]
    return (
        kernel.reshape(positions, channels, groups, -1).transpose(2, 1, 0, 3).reshape(groups, channels * positions, -1)
    )


def as_kernel(layer: keras.Layer, matrices: np.ndarray) -> np.ndarray:
    """Undoes `as_matrices`."""
    groups, _, outputs = matrices.shape
    positions = math.prod(layer.kernel.shape[:-2])
    return matrices.reshape(groups, -1, positions, outputs).transpose(2, 1, 0, 3).reshape(layer.kernel.shape)


class Moments:
    """The mean and second moments of the rows that a layer multiplies by `as_matrices` of its kernel.

    Second moments are kept in diagonal blocks of at most `block_size`, and of each batch at most `batch_rows` rows
    count. That bounds memory and time.
    """

    def __init__(self, layer: keras.Layer, block_size: int, batch_rows: int = 2048) -> None:
        self.layer, self.batch_rows = layer, batch_rows
        groups, size, _ = as_matrices(layer, np.empty(layer.kernel.shape, bool)).shape
        edges = np.linspace(0, size, math.ceil(size / block_size) + 1).astype(int)
        self.blocks = [slice(*pair) for pair in itertools.pairwise(edges)]
        self.rows = 0
        self._sum, self._origin = np.zeros((groups, size)), np.zeros((groups, size), np.float32)
        self._products = [np.zeros((groups, b.stop - b.start, b.stop - b.start), np.float32) for b in self.blocks]
        self._random = np.random.default_rng(0)

    @np.errstate(over="ignore", invalid="ignore")
    def add(self, inputs: tf.Tensor) -> None:
        rows = self._sample_rows(np.asarray(inputs, np.float32))
        rows = rows.reshape(len(rows), *self._sum.shape)
        # About the first rows' mean, since float32 would lose a small spread beside a large offset.
        self._origin = self._origin if self.rows else rows.mean(0)
        rows -= self._origin
        self.rows += len(rows)
        self._sum += rows.sum(0)
        rows = np.ascontiguousarray(rows.transpose(1, 0, 2))
        for block, total in zip(self.blocks, self._products, strict=True):
            part = rows[..., block]
            # Many small products are quicker in NumPy, and one large one on TensorFlow's threads.
            total += (
                part.transpose(0, 2, 1) @ part
                if part.shape[-1] < _LARGE
                else tf.matmul(part, part, transpose_a=True).numpy()
            )

    @property
    def mean(self) -> np.ndarray:
        return (self._origin + self._sum / self.rows).astype(np.float32)

    def second(self, centered: bool) -> list[np.ndarray]:
        """For each block, the mean of `x xᵀ`, or the covariance."""

        def outer(x: np.ndarray) -> np.ndarray:
            return x[:, :, None] * x[:, None]

        shift, mean = (self._sum / self.rows).astype(np.float32), self.mean
        with np.errstate(over="ignore", invalid="ignore"):
            return [
                total / self.rows - outer(shift[:, block]) + (0 if centered else outer(mean[:, block]))
                for total, block in zip(self._products, self.blocks, strict=True)
            ]

    def _sample_rows(self, x: np.ndarray) -> np.ndarray:
        layer = self.layer
        windows = x[..., None] if isinstance(layer, keras.layers.Dense) else _windows(layer, x)
        places = windows.shape[: x.ndim - 1]
        count = math.prod(places)
        chosen = np.sort(self._random.choice(count, min(count, self.batch_rows), replace=False))
        return windows[np.unravel_index(chosen, places)]


def _windows(layer: keras.Layer, x: np.ndarray) -> np.ndarray:
    """A view of shape (batch, output positions..., channels, kernel positions...)."""
    if layer.data_format == "channels_first":
        x = np.moveaxis(x, 1, -1)
    spans = [(size - 1) * rate + 1 for size, rate in zip(layer.kernel_size, layer.dilation_rate, strict=True)]
    padding = []
    for length, span, stride in zip(x.shape[1:-1], spans, layer.strides, strict=True):
        total = max((math.ceil(length / stride) - 1) * stride + span - length, 0)
        padding.append(
            {"valid": (0, 0), "causal": (span - 1, 0), "same": (total // 2, total - total // 2)}[layer.padding]
        )
    if np.any(padding):
        x = np.pad(x, [(0, 0), *padding, (0, 0)])
    view = np.lib.stride_tricks.sliding_window_view(x, spans, tuple(range(1, x.ndim - 1)))
    return view[tuple(slice(None, None, step) for step in (1, *layer.strides, 1, *layer.dilation_rate))]
