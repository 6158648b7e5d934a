"""Layers that bring onto a grid what is not an activation: a constant tensor, and an input of bytes."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from tfquant.layers.base import StoredLayer, serializable
from tfquant.registry import QuantizeConfig, register


@serializable
class WithConstant(StoredLayer):
    """`x + constant` or `x * constant`. The constant is a weight, so that it can have a grid."""

    def __init__(self, kind: str, shape: Sequence[int], **kwargs: Any) -> None:
        super().__init__(**{**kwargs, "trainable": False})
        self.kind = kind
        self.constant = self.add_weight(name="constant", shape=tuple(shape), initializer="zeros", trainable=False)
        self.built = True

    def call(self, x: tf.Tensor) -> tf.Tensor:
        return x + self.constant if self.kind == "Add" else x * self.constant

    def compute_output_shape(self, input_shape: Sequence[int | None]) -> Sequence[int | None]:
        return tuple(tf.broadcast_static_shape(tf.TensorShape(input_shape), tf.TensorShape(self.constant.shape)))

    def compute_mask(self, inputs: object, previous_mask: object) -> None:
        """It stands for a bare operation, which drops masks."""

    def get_config(self) -> dict[str, Any]:
        return {**super().get_config(), "kind": self.kind, "shape": list(self.constant.shape)}


@serializable
class FromBytes(StoredLayer):
    """Casts uint8 or int8 values to float. Their range is known, so an 8-bit grid holds them exactly."""

    def __init__(self, byte_type: str, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.byte_type = byte_type

    def call(self, x: tf.Tensor) -> tf.Tensor:
        return tf.cast(x, self.compute_dtype)

    def compute_output_shape(self, input_shape: Sequence[int | None]) -> Sequence[int | None]:
        return input_shape

    def get_config(self) -> dict[str, Any]:
        return {**super().get_config(), "byte_type": self.byte_type}


def _byte_config(layer: FromBytes) -> QuantizeConfig:
    limits = np.iinfo(layer.byte_type)
    return QuantizeConfig(output=(float(limits.min), limits.max + 1.0))


register(WithConstant, QuantizeConfig(weights={"constant": None}))
register(FromBytes, _byte_config)
