"""Keras's masks as ordinary tensors and back, at the edges of a block that computes with them."""

from typing import Any

import keras
import tensorflow as tf

from tfquant import _internals
from tfquant.layers.base import StoredLayer, serializable
from tfquant.registry import QuantizeConfig, register


@serializable
class TakeMask(StoredLayer):
    """Returns `x` without its mask, and the mask, which spans the first `rank` axes."""

    def __init__(self, rank: int, **kwargs: Any) -> None:
        super().__init__(**{**kwargs, "autocast": False})
        self.rank = rank

    def call(self, x: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        mask = _internals.get_mask(x)
        return tf.identity(x), tf.ones(tf.shape(x)[: self.rank], tf.bool) if mask is None else tf.cast(mask, tf.bool)

    def compute_output_spec(self, x: keras.KerasTensor) -> tuple[keras.KerasTensor, keras.KerasTensor]:
        return keras.KerasTensor(x.shape, x.dtype), keras.KerasTensor(x.shape[: self.rank], "bool")

    def compute_mask(self, inputs: object, previous_mask: object) -> None:
        """Neither output has one."""

    def get_config(self) -> dict[str, Any]:
        return {**super().get_config(), "rank": self.rank}


@serializable
class PutMask(StoredLayer):
    """Returns `x` with `visible` as its mask."""

    def __init__(self, **kwargs: Any) -> None:
        super().__init__(**{**kwargs, "autocast": False})

    def call(self, x: tf.Tensor, visible: tf.Tensor) -> tf.Tensor:
        y = tf.identity(x)
        _internals.set_mask(y, visible)
        return y

    def compute_output_spec(self, x: keras.KerasTensor, visible: keras.KerasTensor) -> keras.KerasTensor:
        return keras.KerasTensor(x.shape, x.dtype)

    def compute_mask(self, inputs: object, previous_mask: object) -> None:
        """`call` sets it."""


register(TakeMask, QuantizeConfig(output="same", inputs=1))
register(PutMask, QuantizeConfig(output="same", inputs=1))
