"""Which of CMSIS-NN's kernels an operator's shapes pick."""

from tfquant.exporting.tflite.editor import Op

MOST_AXES = 4

_MOST_SCATTERED_CHANNELS = 16
"""CMSIS-NN's REVERSE_TCOL_EFFICIENT_THRESHOLD."""


def padding_of(op: Op, axis: int) -> int:
    """What a convolution's windows cover beyond both ends together. It is negative if they leave inputs over."""
    stride = op.options.strideH if axis == 1 else op.options.strideW
    kernel = op.inputs[1].shape[axis]
    if op.kind == "TRANSPOSE_CONV":
        return (op.inputs[2].shape[axis] - 1) * stride + kernel - op.outputs[0].shape[axis]
    return (op.outputs[0].shape[axis] - 1) * stride + kernel - op.inputs[0].shape[axis]


def is_pointwise(op: Op) -> bool:
    """Whether a CONV_2D is a plain matrix product."""
    is_dilated = op.options.dilationHFactor * op.options.dilationWFactor > 1
    return op.inputs[1].shape[1:] == (1, 1, op.inputs[0].shape[-1]) and not is_dilated


def is_row(op: Op) -> bool:
    """Whether a CONV_2D takes the kernel for a single row."""
    x, kernel = op.inputs[:2]
    is_flat = x.shape[1] == kernel.shape[1] == op.options.dilationWFactor == 1
    is_aligned = op.options.strideW * x.shape[-1] % 4 == 0
    return x.dtype == "int8" and is_flat and is_aligned and x.shape[-1] == kernel.shape[-1] and not is_pointwise(op)


def is_scattered(op: Op) -> bool:
    """Whether a TRANSPOSE_CONV adds each input to its outputs. Otherwise it is a convolution with a reversed kernel."""
    x = op.inputs[2]
    has_long_stride = max(op.options.strideH, op.options.strideW) > 2
    return x.dtype == "int8" and (has_long_stride or x.shape[-1] <= _MOST_SCATTERED_CHANNELS)
