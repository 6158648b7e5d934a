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
# A convolution's windows overlap, and neighbours are alike.
_ALIKE_WINDOWS = 6
# A depthwise layer's rows are the longest to gather, and each of its products has only a few correlations to learn.
_DEPTHWISE_SHARE = 0.25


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
        self.layer = layer
        self.batch_rows = int(batch_rows * _DEPTHWISE_SHARE) if isinstance(layer, _DEPTHWISE) else batch_rows
        groups, size, _ = as_matrices(layer, np.empty(layer.kernel.shape, bool)).shape
        edges = np.linspace(0, size, math.ceil(size / block_size) + 1).astype(int)
        self.blocks = [slice(*pair) for pair in itertools.pairwise(edges)]
        self.rows = 0
        self.origin = np.zeros((groups, size), np.float32)
        """The first rows' mean. Sums are taken about it, since float32 would lose a small spread beside an offset."""
        self.table_gain: np.ndarray | None = None
        """If the kernel is a token table too: what that multiplies each of its rows by."""
        self._sum = np.zeros((groups, size))
        self._products: dict[int, np.ndarray] = {}
        self._random = np.random.default_rng(0)

    def add(self, inputs: tf.Tensor) -> None:
        """A batch of the layer's inputs."""
        (rows,), _ = self.sample_rows([np.asarray(inputs, np.float32)], self.batch_rows)
        self.add_rows(rows)

    @np.errstate(over="ignore", invalid="ignore")
    def add_rows(self, rows: np.ndarray) -> np.ndarray:
        """Takes what `sample_rows` gives, and returns it less the `origin`."""
        self.origin = self.origin if self.rows else rows.mean(1)
        rows = np.subtract(rows, self.origin[:, None], order="C")
        self.rows += rows.shape[1]
        self._sum += np.ones(rows.shape[1], np.float32) @ rows
        for index, block in enumerate(self.blocks):
            products = product(rows[..., block], rows[..., block], transposed=True)
            self._products[index] = np.add(products, self._products.get(index, 0))
        return rows

    @property
    def mean(self) -> np.ndarray:
        return (self.origin + self._sum / max(self.rows, 1)).astype(np.float32)

    @property
    def independent_rows(self) -> float:
        """About how many rows' worth of evidence there is."""
        return self.rows if isinstance(self.layer, keras.layers.Dense) else self.rows / _ALIKE_WINDOWS

    def second(self, centered: bool) -> list[np.ndarray]:
        """For each block, the mean of `x xᵀ`, or the covariance."""

        def outer(x: np.ndarray) -> np.ndarray:
            return x[:, :, None] * x[:, None]

        shift, mean = (self._sum / self.rows).astype(np.float32), self.mean
        with np.errstate(over="ignore", invalid="ignore"):
            return [
                total / self.rows - outer(shift[:, block]) + (0 if centered else outer(mean[:, block]))
                for total, block in zip(self._products.values(), self.blocks, strict=True)
            ]

    def sample_rows(self, arrays: list[np.ndarray], most: int) -> tuple[list[np.ndarray], tuple[np.ndarray, ...]]:
        """The same rows of each of some inputs, as (groups, rows, inputs), and their places in the layer's output."""
        layer = self.layer
        windows = [x[..., None] if isinstance(layer, keras.layers.Dense) else _windows(layer, x) for x in arrays]
        shape = windows[0].shape[: arrays[0].ndim - 1]
        count = math.prod(shape)
        chosen = np.sort(self._random.choice(count, min(count, most), replace=False))
        places = np.unravel_index(chosen, shape)
        return [each[places].reshape(len(chosen), *self._sum.shape).transpose(1, 0, 2) for each in windows], places


def product(a: np.ndarray, b: np.ndarray, transposed: bool = False) -> np.ndarray:
    """Many small products are quicker in NumPy, and one large one on TensorFlow's threads."""
    if a.shape[-1] < _LARGE:
        return (a.transpose(0, 2, 1) if transposed else a) @ b
    return np.asarray(tf.matmul(a, b, transpose_a=transposed))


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
