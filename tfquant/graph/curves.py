"""Recognizing an activation function by its values, however it is spelled."""

import functools

import keras
import numpy as np
import tensorflow as tf

from tfquant import _internals

_MAGNITUDES = np.concatenate([np.linspace(0, 8, 65), np.logspace(1, 9, 17)])
PROBE = np.concatenate([-_MAGNITUDES, _MAGNITUDES]).astype(np.float32)

_ACTIVATIONS = [
    *(("Gelu", {"approximate": approximate}) for approximate in (False, True)),
    *((name, {}) for name in ("Relu", "Relu6", "Sigmoid", "Silu", "Tanh")),
]


def activation_with(curve: tf.Tensor) -> keras.Operation | None:
    """The operation of `keras.ops` that gives these values for `PROBE`."""
    for (name, options), known in zip(_ACTIVATIONS, _curves(), strict=True):
        if np.shape(curve) == known.shape and np.allclose(curve, known, rtol=1e-5, atol=1e-5):
            return _internals.operation_classes()[name](**options)
    return None


@functools.cache
def _curves() -> list[np.ndarray]:
    operations = (_internals.operation_classes()[name](**options) for name, options in _ACTIVATIONS)
    return [np.asarray(operation(tf.constant(PROBE))) for operation in operations]
