"""The substitutes for TensorFlow operations that only TFLite needs, and the marker that its converter leaves alone."""

import re

import numpy as np
import tensorflow as tf

from tfquant.exporting.substitutes import Substitute, made_by

MARKER = "Print"
"""Stands for an activation's quantizer. It has a side effect, so the converter neither moves nor folds it."""

_MOST_AXES = 5
"""Of TFLite's matrix product."""


def marker(x: tf.Tensor, number: int, *others: tf.Tensor) -> tf.Tensor:
    """Number 0 rounds nothing."""
    return tf.raw_ops.Print(input=x, data=others or [x], message=str(number))


def _dense(op: tf.Operation) -> tf.Tensor | None:
    """Keras multiplies a sequence by a matrix between two reshapes, which a free batch fills with arithmetic."""
    product = made_by(op.inputs[0], "MatMul") if re.search(r"Tensordot(_\d+)?$", op.name) else None
    rows = product and made_by(product.inputs[0], "Reshape")
    if not product or not rows:
        return None
    x, kernel = rows.inputs[0], product.inputs[1]
    if (moved := made_by(x, "Transpose")) and np.array_equal(tf.get_static_value(moved.inputs[1]), range(x.shape.rank)):
        x = moved.inputs[0]
    if x.shape.rank != op.outputs[0].shape.rank or x.shape[-1] != kernel.shape[0]:
        return None
    if x.shape.rank > _MOST_AXES:  # The converter would drop the reshapes all the same, and then fail.
        return tf.reshape(marker(product.outputs[0], 0), op.inputs[1])
    return tf.raw_ops.BatchMatMulV2(x=x, y=kernel)


def _new_axes(op: tf.Operation) -> tf.Tensor | None:
    """The converter writes a slice's new axes as a reshape, which can have only one open size."""
    x, *limits = op.inputs
    masks = {name: op.get_attr(f"{name}_mask") for name in ("begin", "end", "ellipsis", "shrink_axis", "new_axis")}
    if not masks["new_axis"] or x.shape.rank is None or x.shape.as_list().count(None) < 2:
        return None
    entries = [{name for name, mask in masks.items() if mask >> index & 1} for index in range(limits[0].shape[0])]
    kept = [index for index, entry in enumerate(entries) if "new_axis" not in entry]
    options = {f"{name}_mask": sum((name in entries[old]) << new for new, old in enumerate(kept)) for name in masks}
    y = tf.strided_slice(x, *(tf.gather(each, kept) for each in limits), **options) if kept else x
    axis = 0
    for entry in entries:
        if "new_axis" in entry:
            y = tf.expand_dims(y, axis)
        if "ellipsis" in entry:
            axis += x.shape.rank - len(kept) + 1
        elif "shrink_axis" not in entry:
            axis += 1
    return y


def _pool_3d(op: tf.Operation) -> tf.Tensor | None:
    """Over height and width, and then over depth."""
    x, pool = op.inputs[0], tf.nn.max_pool2d if op.type == "MaxPool3D" else tf.nn.avg_pool2d
    if op.get_attr("data_format") != b"NDHWC" or not x.shape[1:].is_fully_defined():
        return None
    sizes, strides, padding = op.get_attr("ksize"), op.get_attr("strides"), op.get_attr("padding").decode()
    result = op.outputs[0].shape[1:]
    planes = pool(tf.reshape(x, [-1, *x.shape[2:]]), sizes[2:4], strides[2:4], padding)
    columns = tf.reshape(planes, [-1, x.shape[1], result[1] * result[2], result[3]])
    return tf.reshape(pool(columns, [sizes[1], 1], [strides[1], 1], padding), [-1, *result])


def _phase(op: tf.Operation) -> tf.Tensor:
    """TFLite's spectrum has negative zeros, which would turn a phase of π into -π."""
    parts = tf.math.imag(op.inputs[0]), tf.math.real(op.inputs[0])
    return tf.atan2(*(tf.where(tf.equal(part, 0), 0.0, part) for part in parts))


TFLITE_SUBSTITUTES: dict[str, Substitute] = {
    "Angle": _phase,
    "AvgPool3D": _pool_3d,
    "MaxPool3D": _pool_3d,
    "Reshape": _dense,
    "StridedSlice": _new_axes,
}
