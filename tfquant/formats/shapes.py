"""Block shapes: which values of a tensor share a scale."""

from collections.abc import Callable, Sequence

import tensorflow as tf

BlockShape = tuple[int | None, ...]
"""For each axis, how many neighbours share a scale; None for all of them. `()` is one scale for the tensor.

For a kernel of shape (inputs, outputs), `(None, 1)` is per channel and `(32, 1)` per group. For activations of shape
(batch, tokens, features), `(1, 1, None)` is per token. The last block along an axis may be shorter.
"""


def is_grouped(block: BlockShape) -> bool:
    """Whether the scales need repeating before they broadcast against the tensor."""
    return any(size not in (1, None) for size in block)


def count_blocks(shape: Sequence[int | None], block: BlockShape) -> tuple[int, ...]:
    """The shape of the scales."""
    return tuple(-(-length // size) if length and size else 1 for length, size in zip(shape, block, strict=False))


def reduce_blocks(x: tf.Tensor, block: BlockShape, reduce: Callable[..., tf.Tensor]) -> tf.Tensor:
    """One value for each block, from a reduction such as `tf.reduce_max`. A short block is filled with zeros."""
    if not block:
        return reduce(x)
    for axis, size in enumerate(block):
        if size and size > 1:
            shape = _shape(tf.convert_to_tensor(x))
            x = tf.pad(x, [[0, -shape[axis] % size if index == axis else 0] for index in range(len(shape))])
            x = reduce(tf.reshape(x, [*shape[:axis], -(-shape[axis] // size), size, *shape[axis + 1 :]]), axis=axis + 1)
    return reduce(x, axis=[axis for axis, size in enumerate(block) if size is None], keepdims=True)


def expand_blocks(values: tf.Tensor, block: BlockShape, like: tf.Tensor) -> tf.Tensor:
    """One value for each block, repeated so that it broadcasts against `like`."""
    for axis, size in enumerate(block):
        if size and size > 1:
            shape, length = _shape(tf.convert_to_tensor(values)), _shape(tf.convert_to_tensor(like))[axis]
            before, after = shape[:axis], shape[axis + 1 :]
            values = tf.broadcast_to(tf.expand_dims(values, axis + 1), [*before, shape[axis], size, *after])
            values = tf.reshape(values, [*before, shape[axis] * size, *after])
            values = tf.slice(values, [0] * len(shape), [*before, length, *after])
    return values


def _shape(x: tf.Tensor) -> list[int | tf.Tensor]:
    return [tf.shape(x)[axis] if size is None else size for axis, size in enumerate(x.shape)]
