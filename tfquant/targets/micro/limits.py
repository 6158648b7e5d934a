"""The forms that CMSIS-NN's kernels compute wrongly or abort on, and what the file has in their place.

The sources are those of CMSIS-NN at commit 4ab83cc, which TFLite Micro pins at its commit 90b983c.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

from ai_edge_litert import schema_py_generated as schema

from tfquant.errors import TfquantError
from tfquant.exporting.tflite.editor import Op, Operand, Subgraph
from tfquant.targets.micro import detours
from tfquant.targets.micro.shapes import MOST_AXES, is_row, is_scattered, padding_of

_LARGEST_INDEX = 2**16 - 1
_LANES = 8
"""Of the M55's gather, whose offsets have 16 bits."""


class Limit(NamedTuple):
    """One form of operator that a file must not have."""

    kinds: tuple[str, ...]
    form: str
    source: str
    is_broken_by: Callable[[Op], bool]
    detour: Callable[[Subgraph, Op], Operand | None] | None
    """Computes the same in a form that is safe, as `Subgraph.rewrite` asks. Without one, the model is refused."""


def _has_many_axes(op: Op) -> bool:
    return any(len(x.shape) > MOST_AXES for x in (*op.inputs, *op.outputs))


def _is_int8(op: Op) -> bool:
    return op.outputs[0].dtype == "int8"


def _has_channel_scales(op: Op) -> bool:
    return bool(op.inputs[1].grid) and op.inputs[1].fields.quantization.scale.size > 1


def _has_narrow_channel_scales(op: Op) -> bool:
    x, kernel = op.inputs[:2]
    return bool(x.grid) and _has_channel_scales(op) and (x.dtype, kernel.dtype) != ("int8", "int8")


def _is_dense_on_many_axes(op: Op) -> bool:
    rank, depth = len(op.outputs[0].shape), op.inputs[1].shape[-1]
    becomes_convolution = _is_int8(op) and rank > 2 and depth % 4 == 0
    return not 2 <= rank <= MOST_AXES or (becomes_convolution and not _has_channel_scales(op))


def _is_grouped(op: Op) -> bool:
    return op.inputs[0].shape[-1] != op.inputs[1].shape[-1]


def _is_padded_row(op: Op) -> bool:
    if not is_row(op):
        return False
    if op.inputs[1].dtype == "int4":
        return padding_of(op, axis=2) != 0
    return op.options.strideW > 1 and padding_of(op, axis=2) not in (0, 1)


def _is_partly_scattered(op: Op) -> bool:
    """The kernel writes whole blocks of rows from a buffer that is as wide as the uncropped result."""
    if not is_scattered(op):
        return False
    kernel, x, y = op.inputs[1].shape, op.inputs[2].shape, op.outputs[0].shape
    stride_h, stride_w = op.options.strideH, op.options.strideW
    if kernel[2] < stride_w:
        return True
    top, left = (max(padding_of(op, axis), 0) // 2 for axis in (1, 2))
    height = (x[1] - 1) * stride_h + max(kernel[1], stride_h)
    width = (x[2] - 1) * stride_w + kernel[2]
    skips_whole_rows = top % stride_h == 0 and top < x[1] * stride_h
    ends_in_reach = x[1] * stride_h <= top + y[1] <= height and left + y[2] <= width
    return not (skips_whole_rows and ends_in_reach)


def _is_large_transposition(op: Op) -> bool:
    shape = op.inputs[0].shape
    return _is_int8(op) and (len(shape) > MOST_AXES or (_LANES - 1) * shape[-1] > _LARGEST_INDEX or _is_long(op))


def _is_long(op: Op) -> bool:
    return bool(op.outputs[0].grid) and max(*op.inputs[0].shape, *op.outputs[0].shape) > _LARGEST_INDEX


def _pads_many_axes(op: Op) -> bool:
    return _is_int8(op) and math.prod(op.outputs[0].shape[:-MOST_AXES]) > 1


# A detour may write a form that a later entry mends.
LIMITS = (
    Limit(
        ("FULLY_CONNECTED",),
        "a scale for each channel beside 4-bit weights or 16-bit inputs",
        "Prepare in TFLite Micro's cmsis_nn/fully_connected.cc refuses it",
        _has_narrow_channel_scales,
        detours.dense_as_convolution,
    ),
    Limit(
        ("FULLY_CONNECTED",),
        "more than four axes, or more than two with one weight scale",
        "assertions in TFLite Micro's cmsis_nn/fully_connected.cc",
        _is_dense_on_many_axes,
        detours.dense_on_rows,
    ),
    Limit(
        ("DEPTHWISE_CONV_2D",),
        "one input channel and several filters",
        "on an M55, arm_depthwise_conv_wrapper_s8 sizes its buffer by strides that Prepare has not set",
        lambda op: _is_int8(op) and op.inputs[0].shape[-1] == 1 < op.outputs[0].shape[-1],
        detours.depthwise_as_convolution,
    ),
    Limit(
        ("DEPTHWISE_CONV_2D",),
        "packed 4-bit weights",
        "arm_depthwise_conv_wrapper_s4 gave wrong values in QEMU: often on an M55, and with odd channels on an M4",
        lambda op: op.inputs[1].dtype == "int4",
        detours.with_byte_weights,
    ),
    Limit(
        ("CONV_2D",),
        "groups with packed 4-bit weights",
        "arm_convolve_s4 ignores groups",
        lambda op: _is_grouped(op) and op.inputs[1].dtype == "int4",
        detours.with_byte_weights,
    ),
    Limit(
        ("CONV_2D",),
        "groups with 16-bit inputs",
        "arm_convolve_s16 ignores groups",
        lambda op: _is_grouped(op) and op.inputs[0].dtype == "int16",
        detours.one_convolution_for_each_group,
    ),
    Limit(
        ("CONV_2D",),
        "a single row with a stride or 4-bit weights, whose windows do not end where it does",
        "on an M55, arm_convolve_1_x_n_s8 and arm_convolve_1_x_n_s4 misplace the padding",
        _is_padded_row,
        detours.row_as_column,
    ),
    Limit(
        ("TRANSPOSE_CONV",),
        "a fused activation",
        "TFLite Micro's cmsis_nn/transpose_conv.cc passes kTfLiteActNone",
        lambda op: (
            bool(op.outputs[0].grid) and op.options.fusedActivationFunction != schema.ActivationFunctionType.NONE
        ),
        detours.with_separate_activation,
    ),
    Limit(
        ("TRANSPOSE_CONV",),
        "a result that is cropped or extended by a part of a stride, or a kernel narrower than its stride",
        "arm_transpose_conv_s8 skips and writes whole strides, and its buffer's width is sized by the other stride",
        _is_partly_scattered,
        detours.transposed_then_cropped,
    ),
    Limit(
        ("TRANSPOSE",),
        "more than four axes, or very long ones",
        "TFLite Micro's cmsis_nn/transpose.cc drops the error, and arm_transpose_s8_nhcw counts in 16 bits",
        _is_large_transposition,
        detours.one_axis_at_a_time,
    ),
    Limit(
        ("PAD", "PADV2"),
        "more than four axes",
        "TFLite Micro's cmsis_nn/pad.cc reads the last four alone",
        _pads_many_axes,
        detours.pad_each_axis,
    ),
    Limit(
        ("MAXIMUM", "MINIMUM", "BATCH_MATMUL"),
        "more than four axes",
        "assertions in TFLite Micro's cmsis_nn/maximum_minimum.cc and cmsis_nn/batch_matmul.cc",
        _has_many_axes,
        detours.with_leading_axes_merged,
    ),
    Limit(
        ("CONV_2D", "DEPTHWISE_CONV_2D"),
        f"an axis longer than {_LARGEST_INDEX:,}",
        "arm_convolve_s8 and arm_depthwise_conv_s8 hold sizes in 16 bits",
        _is_long,
        None,
    ),
)


def meet_limits(graph: Subgraph) -> None:
    """Takes each detour that is needed, in place. Raises, naming the layer, where there is none."""
    for limit in LIMITS:
        _take_detours(graph, limit)
    graph.prune()
    for limit in LIMITS:
        for op in graph.ops:
            if op.kind in limit.kinds and limit.is_broken_by(op):
                raise TfquantError(
                    f"{op.layers[0]} uses {op.kind} with {limit.form}, which CMSIS-NN does not compute. "
                    "Reshape that layer's inputs, or replace it."
                )


def _take_detours(graph: Subgraph, limit: Limit) -> None:
    def detour(op: Op) -> Operand | None:
        is_needed = op.kind in limit.kinds and limit.is_broken_by(op)
        return limit.detour(graph, op) if is_needed and limit.detour else None

    graph.rewrite(detour)
