"""Running a layer whose batch size is fixed on several such batches at once."""

import functools
from typing import TypeVar

import keras
import tensorflow as tf

from tfquant import _internals

T = TypeVar("T")


def split_batches(call: tuple[tuple, dict], symbolic: tuple[tuple, dict]) -> list[tuple[tuple, dict]]:
    """The arguments of each batch, where tensors have several times the rows that their symbolic twins fix."""
    arguments = ([*args, *(kwargs.get(key) for key in symbolic[1])] for args, kwargs in (call, symbolic))
    counts = {
        id(x): x.shape[0] // spec.shape[0]
        for x, spec in zip(*map(keras.tree.flatten, arguments), strict=False)
        if isinstance(spec, keras.KerasTensor) and tf.is_tensor(x) and all(spec.shape[:1] or [0])
        if x.shape[0] > spec.shape[0] and not x.shape[0] % spec.shape[0]
    }
    if not counts:
        return [call]

    def part(x: tf.Tensor, step: int) -> tf.Tensor:
        if id(x) not in counts:
            return x
        size, mask = x.shape[0] // counts[id(x)], _internals.get_mask(x)
        rows = slice(step * size, (step + 1) * size)
        _internals.set_mask(y := x[rows], None if mask is None else mask[rows])
        return y

    return [keras.tree.map_structure(functools.partial(part, step=step), call) for step in range(max(counts.values()))]


def join_batches(results: list[T]) -> T:
    """The results of `split_batches`'s calls, as one."""

    def join(*parts: tf.Tensor) -> tf.Tensor:
        masks = list(map(_internals.get_mask, parts))
        y = tf.concat(parts, 0) if parts[0].shape.rank else tf.stack(parts)
        _internals.set_mask(y, None if masks[0] is None else tf.concat(masks, 0))
        return y

    return results[0] if len(results) == 1 else keras.tree.map_structure(join, *results)
