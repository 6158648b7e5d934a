"""TensorFlow operations that converters lack or convert badly, each written with others while the model is traced."""

from collections.abc import Callable

import numpy as np
import tensorflow as tf

Substitute = Callable[[tf.Operation], tf.Tensor | None]
"""Returns what stands for the operation's one result, or None to keep it."""


def made_by(x: tf.Tensor, *op_types: str) -> tf.Operation | None:
    return x.op if x.op.type in op_types else None


def _dilated_convolution(op: tf.Operation) -> tf.Tensor | None:
    """TensorFlow dilates by moving positions into the batch, with a padding that depends on the input's size."""
    squeeze = made_by(op.inputs[0], "Squeeze")
    product = made_by((squeeze or op).inputs[0], "Conv2D", "Conv3D", "DepthwiseConv2dNative")
    spread = product and made_by((product.inputs[0].op if squeeze else product).inputs[0], "SpaceToBatchND")
    if not product or not spread or product.get_attr("data_format").startswith(b"NC"):
        return None
    x, rates, paddings = spread.inputs
    y = getattr(tf.raw_ops, product.type)(
        input=tf.expand_dims(x, 1) if squeeze else x,
        filter=product.inputs[1],
        strides=product.get_attr("strides"),
        padding="SAME" if _pads_ahead(paddings) else "VALID",
        dilations=[1, *[1] * bool(squeeze), *tf.get_static_value(rates).tolist(), 1],
    )
    return tf.squeeze(y, 1) if squeeze else y


def _pads_ahead(paddings: tf.Tensor) -> bool:
    """The padding is the convolution's own, which is a constant table, plus some at the end to fit the rate."""
    if paddings.op.type == "Const":
        return paddings.shape.rank == 2 and bool(tf.get_static_value(paddings)[:, 0].any())
    return paddings.op.type != "Shape" and any(map(_pads_ahead, paddings.op.inputs))


def _sign_bit(op: tf.Operation) -> tf.Tensor | None:
    if not (bits := made_by(op.inputs[0], "Bitcast")) or tf.get_static_value(op.inputs[1]) != 0:
        return None
    return (bits.inputs[0] < 0) | (1 / bits.inputs[0] < 0)


def _without_negative_zero(op: tf.Operation) -> tf.Tensor | None:
    """Before an argmax, Keras turns -0.0 into a tiny negative number. Integers have only one zero."""
    both, tiny = made_by(op.inputs[0], "LogicalAnd"), tf.get_static_value(op.inputs[1])
    is_zero = both and made_by(both.inputs[0], "Equal")
    is_tiny = np.ndim(tiny) == 0 and tiny == -np.finfo(np.float32).tiny
    return op.inputs[2] if is_zero and is_tiny and is_zero.inputs[0] is op.inputs[2] else None


SUBSTITUTES: dict[str, Substitute] = {
    "BatchToSpaceND": _dilated_convolution,
    "Less": _sign_bit,
    "SelectV2": _without_negative_zero,
}
