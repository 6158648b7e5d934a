"""A token table that has no values of its own."""

from collections.abc import Sequence
from typing import Any

import keras
import tensorflow as tf

from tfquant import _internals
from tfquant.layers.base import StoredLayer, serializable
from tfquant.layers.wrapper import QuantizeWrapper, unwrapped
from tfquant.registry import QuantizeConfig, register


@serializable
class TiedTable(StoredLayer):
    """Looks each token up in the rounded kernel of `head`, the dense layer that scores the tokens.

    SmoothQuant may have divided that kernel by a factor for each channel. `gain` undoes that.
    """

    def __init__(self, head: keras.Layer, mask_zero: bool = False, rows_dtype: str = "float32", **kwargs: Any) -> None:
        # Under a 16-bit policy, Keras would round the head's scales as they are read.
        super().__init__(**{**kwargs, "dtype": "float32", "autocast": False})
        self.rows_policy = keras.DTypePolicy(rows_dtype)
        self.head, self.mask_zero = head, mask_zero
        self.supports_masking = mask_zero

    @property
    def dense(self) -> keras.layers.Dense:
        return unwrapped(self.head)

    @property
    def input_dim(self) -> int:
        return self.dense.kernel.shape[1]

    @property
    def output_dim(self) -> int:
        return self.dense.kernel.shape[0]

    @property
    def embeddings(self) -> tf.Tensor:
        """The float table's values."""
        return tf.transpose(self.dense.kernel) * tf.cast(self.gain, self.dense.kernel.dtype)

    def build(self, input_shape: Sequence[int | None] | None = None) -> None:
        if not self.head.built:
            self.head.build()
        self.gain = self.add_weight(name="gain", shape=(self.output_dim,), initializer="ones", trainable=False)

    def call(self, ids: tf.Tensor, training: bool | None = None) -> tf.Tensor:
        is_rounded = isinstance(self.head, QuantizeWrapper)
        kernel = self.head.rounded_kernel(training) if is_rounded else tf.convert_to_tensor(self.head.kernel)
        ids = ids if ids.dtype in (tf.int32, tf.int64) else tf.cast(ids, tf.int32)
        rows = tf.cast(keras.ops.take(tf.transpose(kernel), ids, axis=0), self.rows_policy.compute_dtype)
        is_idle = (_internals.current_value(self.gain) == 1).all()
        return rows if is_idle else rows * tf.cast(self.gain, rows.dtype)

    def compute_mask(self, ids: tf.Tensor, previous_mask: object = None) -> tf.Tensor | None:
        return keras.ops.not_equal(ids, 0) if self.mask_zero else None

    def compute_output_spec(self, ids: keras.KerasTensor, **_: Any) -> keras.KerasTensor:
        return keras.KerasTensor((*ids.shape, self.output_dim), self.rows_policy.compute_dtype)

    def get_config(self) -> dict[str, Any]:
        own = {"mask_zero": self.mask_zero, "rows_dtype": self.rows_policy.compute_dtype}
        return {**super().get_config(), "head": _internals.serialize_shared(self.head), **own}

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> "TiedTable":
        return super().from_config({**config, "head": keras.layers.deserialize(config["head"])})


def rejoin_tables(layers: Sequence[keras.Layer]) -> None:
    """An `.h5` file shares no layer, so each table that is read from one gets a head of its own at first."""
    by_name = {layer.name: layer for layer in layers}
    for table in (layer for layer in layers if isinstance(layer, TiedTable)):
        _internals.replace_sublayer(table, "head", by_name.get(table.head.name, table.head))


register(TiedTable, QuantizeConfig(inputs=0, family="embedding"))
