"""Ops that MIGraphX's TensorFlow parser accepts and computes wrongly, each written with ops that it gets right."""

import numpy as np
import tensorflow as tf


def _strided_slice(op: tf.Operation) -> tf.Tensor | None:
    """The parser ignores strides, an ellipsis and new axes."""
    x, *bounds = op.inputs
    begin, end, strides = map(tf.get_static_value, bounds)
    if not x.shape.is_fully_defined() or begin is None or end is None or strides is None:
        return None

    def has(mask: str, position: int) -> bool:
        return bool(op.get_attr(f"{mask}_mask") >> position & 1)

    slices: list[slice] = []
    ellipsis = None
    for i, (first, last, step) in enumerate(zip(begin, end, strides, strict=True)):
        if has("ellipsis", i):
            ellipsis = len(slices)
        elif has("shrink_axis", i):
            slices.append(slice(first, first + 1 or None))
        elif not has("new_axis", i):
            slices.append(slice(None if has("begin", i) else first, None if has("end", i) else last, step))
    gap = len(slices) if ellipsis is None else ellipsis
    slices[gap:gap] = [slice(None)] * (x.shape.rank - len(slices))

    kept = [range(size)[part] for size, part in zip(x.shape, slices, strict=True)]
    for axis, indices in enumerate(kept):
        if indices.step != 1:
            x = tf.gather(x, np.array(indices, np.int32), axis=axis)
    x = tf.slice(x, [indices.start if indices.step == 1 else 0 for indices in kept], list(map(len, kept)))
    return tf.reshape(x, op.outputs[0].shape)


def _grouped_convolution(op: tf.Operation) -> tf.Tensor | None:
    """The parser ignores groups."""
    x, kernel = op.inputs
    if _is_channels_first(op) or (groups := x.shape[-1] // kernel.shape[-2]) == 1:
        return None
    parts = zip(tf.split(x, groups, 3), tf.split(kernel, groups, 3), strict=True)
    return tf.concat([tf.raw_ops.Conv2D(input=x, filter=kernel, **_geometry(op)) for x, kernel in parts], 3)


def _depth_multiplier(op: tf.Operation) -> tf.Tensor | None:
    """The parser puts the kernels in another order, so each input channel is repeated and gets one kernel."""
    x, kernel = op.inputs
    *window, channels, multiplier = kernel.shape
    if _is_channels_first(op) or multiplier == 1:
        return None
    repeated = tf.gather(x, np.arange(channels, dtype=np.int32).repeat(multiplier), axis=3)
    single = tf.reshape(kernel, [*window, -1, 1])
    return tf.raw_ops.DepthwiseConv2dNative(input=repeated, filter=single, **_geometry(op))


def _bias_add(op: tf.Operation) -> tf.Tensor | None:
    """The parser adds along axis 1. That is where it has the channels only of a tensor with two or four axes."""
    x, bias = op.inputs
    return None if x.shape.rank in (2, 4) or _is_channels_first(op) else x + bias


def _is_channels_first(op: tf.Operation) -> bool:
    return op.get_attr("data_format") == b"NCHW"


def _geometry(op: tf.Operation) -> dict[str, object]:
    return {key: op.get_attr(key) for key in ("strides", "padding", "explicit_paddings", "dilations")}


REWRITES = {
    "BiasAdd": _bias_add,
    "Conv2D": _grouped_convolution,
    "DepthwiseConv2dNative": _depth_multiplier,
    "StridedSlice": _strided_slice,
}
