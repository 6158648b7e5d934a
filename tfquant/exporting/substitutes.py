"""TensorFlow operations that converters lack or convert badly, each written with others.

A model gets them while it is traced, and a graph that is frozen already from `substituted`.
"""

from collections.abc import Callable, Mapping

import numpy as np
import tensorflow as tf

from tfquant.graph.graph_def import GraphDef, imported

Substitute = Callable[[tf.Operation], tf.Tensor | None]
"""Returns what stands for the operation's one result, or None to keep it."""


def substituted(graph_def: GraphDef, substitutes: Mapping[str, Substitute]) -> GraphDef:
    """A node that gets a replacement keeps its name, and passes the replacement on."""
    if not any(node.op in substitutes for node in graph_def.node):
        return graph_def
    replacements = {}
    with imported(graph_def).as_default() as graph:
        for op in (op for op in graph.get_operations() if op.type in substitutes):
            with graph.name_scope(f"{op.name}/"):
                replacements[op.name] = substitutes[op.type](op)
    result = graph.as_graph_def()
    for node in result.node:
        if (y := replacements.get(node.name)) is not None:
            node.op, node.input[:] = "Identity", [y.name]
            node.ClearField("attr")
            node.attr["T"].type = y.dtype.as_datatype_enum
    return result


def made_by(x: tf.Tensor, *op_types: str) -> tf.Operation | None:
    """The operation that makes `x`, if it is of one of these types."""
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
    masked = made_by(op.inputs[0], "BitwiseAnd")
    bits = masked and made_by(masked.inputs[0], "Bitcast")
    if not masked or not bits or [tf.get_static_value(each.inputs[1]) for each in (masked, op)] != [tf.int32.min, 0]:
        return None
    return (bits.inputs[0] < 0) | (1 / bits.inputs[0] < 0)


def _without_negative_zero(op: tf.Operation) -> tf.Tensor | None:
    """Before an argmax, Keras turns -0.0 into a tiny negative number. Integers have only one zero."""
    both, tiny = made_by(op.inputs[0], "LogicalAnd"), tf.get_static_value(op.inputs[1])
    is_zero = both and made_by(both.inputs[0], "Equal")
    is_tiny = np.ndim(tiny) == 0 and tiny == -np.finfo(np.float32).tiny
    return op.inputs[2] if is_zero and is_tiny and is_zero.inputs[0] is op.inputs[2] else None


def _roll(op: tf.Operation) -> tf.Tensor | None:
    x, shifts, axes = op.inputs[0], *map(tf.get_static_value, op.inputs[1:])
    if shifts is None or axes is None or not all(x.shape[axis] for axis in np.ravel(axes)):
        return None
    for shift, axis in zip(np.ravel(shifts).tolist(), np.ravel(axes).tolist(), strict=True):
        if shift := shift % x.shape[axis]:
            x = tf.concat(tf.split(x, [x.shape[axis] - shift, shift], axis)[::-1], axis)
    return x


def _diagonal(op: tf.Operation) -> tf.Tensor | None:
    x, (rows, columns) = op.inputs[0], op.inputs[0].shape[-2:]
    if not rows or not columns or np.any(tf.get_static_value(op.inputs[1]) != 0):
        return None
    flat = tf.reshape(x, tf.concat([tf.shape(x)[:-2], [rows * columns]], 0))
    return tf.gather(flat, np.arange(min(rows, columns)) * (columns + 1), axis=x.shape.rank - 2)


def _bucket(op: tf.Operation) -> tf.Tensor:
    x = tf.cast(op.inputs[0], tf.float32)
    return tf.reduce_sum(tf.cast(x[..., None] >= op.get_attr("boundaries"), tf.int32), -1)


SUBSTITUTES: dict[str, Substitute] = {
    "BatchToSpaceND": _dilated_convolution,
    "Bucketize": _bucket,
    "Expm1": lambda op: tf.exp(op.inputs[0]) - 1,
    "Log1p": lambda op: tf.math.log(op.inputs[0] + 1),
    "MatrixDiagPartV3": _diagonal,
    "Roll": _roll,
    "Less": _sign_bit,
    "SelectV2": _without_negative_zero,
}
