"""Small layers that the rewrite passes build larger ones from."""

from collections.abc import Sequence
from typing import Any

import keras
import tensorflow as tf

from tfquant import _internals
from tfquant.layers.base import StoredLayer, serializable
from tfquant.registry import QuantizeConfig, register


@serializable
class ChannelScale(StoredLayer):
    """`x * kernel + bias` along the last axis, with constant weights.

    It is computed as a 1×1 depthwise convolution, for which every runtime has an integer kernel.
    """

    def __init__(self, use_bias: bool = False, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.use_bias = use_bias

    def build(self, input_shape: Sequence[int | None]) -> None:
        channels = input_shape[-1]
        self.kernel = self.add_weight(name="kernel", shape=(1, 1, channels, 1), initializer="ones", trainable=False)
        if self.use_bias:
            self.bias = self.add_weight(name="bias", shape=(channels,), initializer="zeros", trainable=False)

    def call(self, x: tf.Tensor) -> tf.Tensor:
        image = x if len(x.shape) == 4 else tf.reshape(x, [tf.shape(x)[0], -1, 1, x.shape[-1]])
        y = tf.nn.depthwise_conv2d(image, self.kernel, (1, 1, 1, 1), "VALID")
        y = y if len(x.shape) == 4 else keras.ops.reshape(y, keras.ops.shape(x))
        return tf.nn.bias_add(y, self.bias) if self.use_bias else y

    def compute_output_shape(self, input_shape: Sequence[int | None]) -> Sequence[int | None]:
        return input_shape

    def get_config(self) -> dict[str, Any]:
        return {**super().get_config(), "use_bias": self.use_bias}


@serializable
class Regroup(StoredLayer):
    """Reshapes `x` to the first `leading` dimensions of `like`, then `trailing`. The mask is that of `like`."""

    def __init__(self, leading: int, trailing: Sequence[int], keep_mask: bool = False, **kwargs: Any) -> None:
        super().__init__(**{**kwargs, "autocast": False})
        self.leading = leading
        self.trailing = tuple(trailing)
        self.keep_mask = keep_mask

    def call(self, x: tf.Tensor, like: tf.Tensor) -> tf.Tensor:
        leading = list(keras.ops.shape(like)[: self.leading])
        if leading and None not in tuple(like.shape)[1 : self.leading]:
            leading[0] = -1
        y = tf.reshape(x, [*leading, *self.trailing])
        if self.keep_mask:
            _internals.set_mask(y, _internals.get_mask(like))
        return y

    def compute_output_spec(self, x: keras.KerasTensor, like: keras.KerasTensor) -> keras.KerasTensor:
        return keras.KerasTensor(
            (*like.shape[: self.leading], *(n if n >= 0 else None for n in self.trailing)), x.dtype
        )

    def compute_mask(self, inputs: object, previous_mask: object) -> None:
        """`call` sets it, since it belongs to the second argument."""

    def get_config(self) -> dict[str, Any]:
        own = {"leading": self.leading, "trailing": list(self.trailing), "keep_mask": self.keep_mask}
        return {**super().get_config(), **own}


@serializable
class AttentionSoftmax(StoredLayer):
    """The softmax of `MultiHeadAttention`, over scores of shape (batch, heads, queries, keys), with its masks.

    Args:
        causal: Whether a query sees only the keys up to its own position.
        window: If set, a query sees only the keys that are closer than this.
        zero_masked: Whether a query that sees no key gets zeros, and not equal weights. Keras does either.
    """

    def __init__(self, causal: bool, window: int | None, zero_masked: bool, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.causal = causal
        self.window = window
        self.zero_masked = zero_masked

    def call(
        self,
        scores: tf.Tensor,
        query: tf.Tensor,
        value: tf.Tensor,
        key: tf.Tensor,
        query_mask: tf.Tensor | None = None,
        value_mask: tf.Tensor | None = None,
        key_mask: tf.Tensor | None = None,
        attention_mask: tf.Tensor | None = None,
    ) -> tf.Tensor:
        """`query`, `value` and `key` are passed so that Keras fills in their masks."""
        masks = [tf.expand_dims(tf.expand_dims(mask, 1), 1) for mask in (value_mask, key_mask) if mask is not None]
        if query_mask is not None:
            masks.append(tf.expand_dims(tf.expand_dims(query_mask, 1), -1))
        if attention_mask is not None:
            masks.append(tf.expand_dims(attention_mask, -3) if len(attention_mask.shape) < 4 else attention_mask)
        if self.causal or self.window:
            queries, keys = keras.ops.shape(scores)[2:]
            distance = tf.range(queries)[:, None] - tf.range(keys)
            masks += [distance >= 0] if self.causal else []
            masks += [tf.abs(distance) < self.window] if self.window else []
        if not masks:
            return tf.nn.softmax(scores)
        visible = tf.cast(masks[0], tf.bool)
        for mask in masks[1:]:
            visible &= tf.cast(mask, tf.bool)
        weights = tf.nn.softmax(tf.where(visible, scores, tf.cast(-3e4, scores.dtype)))
        return weights * tf.cast(visible, weights.dtype) if self.zero_masked else weights

    def compute_output_spec(self, scores: keras.KerasTensor, *_: object, **__: object) -> keras.KerasTensor:
        return keras.KerasTensor(scores.shape, scores.dtype)

    def compute_mask(self, inputs: object, previous_mask: object) -> None:
        """The weights carry no mask."""

    def get_config(self) -> dict[str, Any]:
        return {**super().get_config(), "causal": self.causal, "window": self.window, "zero_masked": self.zero_masked}


@serializable
class AttentionOutput(StoredLayer):
    """Returns `y` with the query's mask, and takes the masks off the inputs, as `MultiHeadAttention` does."""

    def call(self, y: tf.Tensor, query: tf.Tensor, value: tf.Tensor, key: tf.Tensor) -> tf.Tensor:
        y = tf.identity(y)
        _internals.set_mask(y, _internals.get_mask(query))
        for x in (query, value, key):
            _internals.set_mask(x, None)
        return y

    def compute_output_spec(self, y: keras.KerasTensor, *_: object) -> keras.KerasTensor:
        return keras.KerasTensor(y.shape, y.dtype)

    def compute_mask(self, inputs: object, previous_mask: object) -> None:
        """`call` sets it."""


register(AttentionOutput, QuantizeConfig(output="same", inputs=1))
register(ChannelScale, QuantizeConfig(weights={"kernel": (-2, -1)}, bias="bias", linear=True))
register(Regroup, QuantizeConfig(output="same", inputs=1))
register(AttentionSoftmax, QuantizeConfig(output=(0.0, 1.0), inputs=1, family="softmax"))
