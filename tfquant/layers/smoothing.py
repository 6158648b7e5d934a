"""SmoothQuant's multiplication, where no layer before it can take it in."""

from collections.abc import Sequence

import tensorflow as tf

from tfquant.layers.base import StoredLayer, serializable
from tfquant.registry import QuantizeConfig, register


@serializable
class Smoothing(StoredLayer):
    """`x * gain` along the last axis, in float. The weights that read the result are divided by `gain`."""

    def build(self, input_shape: Sequence[int | None]) -> None:
        self.gain = self.add_weight(name="gain", shape=input_shape[-1:], initializer="ones", trainable=False)

    @property
    def is_idle(self) -> bool:
        """An idle one only keeps the place for a checkpoint's factors. Analysis and files leave it out."""
        return bool((self.gain.numpy() == 1).all())

    def call(self, x: tf.Tensor) -> tf.Tensor:
        return x * self.gain

    def compute_output_shape(self, input_shape: Sequence[int | None]) -> Sequence[int | None]:
        return input_shape


register(Smoothing, QuantizeConfig(output="float", reason="it evens out channels before they are rounded"))
