"""The Ryzen AI NPU's versions of operators that divide. It multiplies by an integer and shifts instead."""

import math
from collections.abc import Sequence
from typing import Any

import keras
import tensorflow as tf

from tfquant.layers.base import StoredLayer, serializable
from tfquant.registry import QuantizeConfig, computes_as, register

SIXTH = 2731 / 2**14

_RECIPROCALS = {(3, 3): 7 / 64, (5, 5): 10 / 256, (6, 6): 7 / 256, (7, 7): 21 / 1024, (14, 14): 21 / 4096}
_LONGEST_SIDE = 255


def pool_factor(height: int, width: int) -> float:
    """What the NPU's average is, relative to the true one. AMD's quantizer rescales only square pools."""
    size = height * width
    if height != width or height > _LONGEST_SIDE:
        return 1.0
    denominator = 2 ** (6 + math.ceil(math.log2(size)))
    return size * _RECIPROCALS.get((height, width), round(denominator / size) / denominator)


@serializable
class NpuAveragePool(StoredLayer):
    """`pool(x) * factor`, on the range of `x`."""

    def __init__(self, pool: keras.Layer, factor: float, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.pool = pool
        self.factor = factor

    def call(self, x: tf.Tensor) -> tf.Tensor:
        return self.pool(x) if self.factor == 1 else self.pool(x) * self.factor

    def compute_output_shape(self, input_shape: Sequence[int | None]) -> Sequence[int | None]:
        return self.pool.compute_output_shape(input_shape)

    def get_config(self) -> dict[str, Any]:
        return {**super().get_config(), "pool": keras.saving.serialize_keras_object(self.pool), "factor": self.factor}

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> Any:
        return super().from_config({**config, "pool": keras.layers.deserialize(config["pool"])})


@serializable
class NpuHardSigmoid(StoredLayer):
    """`relu6(x + 3) * 2731 / 16384`."""

    def call(self, x: tf.Tensor) -> tf.Tensor:
        return tf.nn.relu6(x + 3) * SIXTH

    def compute_output_shape(self, input_shape: Sequence[int | None]) -> Sequence[int | None]:
        return input_shape


def leaky_slope(slope: float) -> float:
    """The nearest slope that the NPU has."""
    return round(slope * 256) / 256


def is_npu_leaky_relu(layer: keras.Layer) -> bool:
    """Whether it is a leaky ReLU with one of the NPU's slopes."""
    return computes_as(layer, keras.layers.LeakyReLU) and layer.negative_slope == leaky_slope(layer.negative_slope)


register(NpuAveragePool, QuantizeConfig(output="shared"))
register(NpuHardSigmoid, QuantizeConfig(output=(0.0, 1.0), family="hard_sigmoid"))
