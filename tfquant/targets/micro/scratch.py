"""The scratch buffers that each kernel asks for. CMSIS-NN's are those of its `get_buffer_size` functions."""

import math

from tfquant.exporting.tflite.editor import Op
from tfquant.targets.micro.shapes import is_pointwise, is_row, is_scattered, padding_of

_HELIUM_CHANNELS = 124
"""CH_IN_BLOCK_MVE: how many channels the depthwise kernel takes at once."""


def scratch_buffers(op: Op, has_helium: bool) -> list[int]:
    """The size of each, in bytes."""
    x = op.inputs[0]
    if op.kind in ("MEAN", "SUM"):
        sums = [4 * math.prod(op.outputs[0].shape)] * (not x.is_float)
        return [*sums, 4 * len(x.shape), 4 * math.prod(op.inputs[1].shape)]
    if op.kind in ("REDUCE_MAX", "REDUCE_MIN", "REDUCE_ALL", "MIRROR_PAD"):
        return [4 * len(x.shape)] * 2
    if op.kind == "ADD_N":
        return [4 * len(op.inputs)]
    if not op.is_builtin:  # The Ethos-U's driver is given each tensor's address and size.
        return [8 * len(op.inputs + op.outputs), 4 * len(op.inputs + op.outputs)]
    if op.outputs[0].is_float:
        return []
    if op.kind == "TRANSPOSE_CONV":
        return _transposed(op, has_helium)
    size = 0
    if op.kind == "CONV_2D":
        size = _convolution(op, has_helium)
    elif op.kind == "DEPTHWISE_CONV_2D":
        size = _depthwise(op, has_helium)
    elif op.kind == "AVERAGE_POOL_2D" and not has_helium:
        size = 4 * x.shape[-1]
    elif op.kind == "BATCH_MATMUL" and has_helium and x.dtype == "int8":
        size = 4 * op.outputs[0].shape[-1]
    return [size] if size else []


def kernel_sums(op: Op, has_helium: bool) -> int:
    """The bytes in which a dense layer keeps the sum of each row of its kernel."""
    if op.kind != "FULLY_CONNECTED" or not has_helium or op.inputs[1].dtype != "int8" or op.inputs[0].dtype != "int8":
        return 0
    is_convolution = len(op.outputs[0].shape) > 2 and op.inputs[1].shape[-1] % 4 == 0
    return 0 if is_convolution else 4 * op.outputs[0].shape[-1]


def _columns(window: int, has_helium: bool) -> int:
    """Two windows of 16-bit values, or with Helium four of bytes."""
    return 4 * _multiple(window, 16) if has_helium else 4 * _multiple(window, 4)


def _convolution(op: Op, has_helium: bool) -> int:
    x, kernel = op.inputs[:2]
    window = kernel.shape[1] * kernel.shape[2] * x.shape[-1]
    if x.dtype == "int16":
        return 8 * _multiple(window, 8) if has_helium else 4 * window
    if is_pointwise(op):
        return 0
    if has_helium and is_row(op):
        padding, stride = max(padding_of(op, axis=2), 0), op.options.strideW
        left, right = padding // 2, padding - padding // 2
        if math.ceil(left / stride) + math.ceil(right / stride) <= op.outputs[0].shape[2]:
            return window + left * x.shape[-1]
    return _columns(window, has_helium)


def _depthwise(op: Op, has_helium: bool) -> int:
    (x, kernel), (y,) = op.inputs[:2], op.outputs
    is_dilated = op.options.dilationHFactor * op.options.dilationWFactor > 1
    if x.dtype != "int8" or x.shape[0] > 1 or x.shape[-1] != y.shape[-1] or is_dilated:
        return 0
    positions = kernel.shape[1] * kernel.shape[2]
    if has_helium:
        return 4 * _HELIUM_CHANNELS * positions
    return 0 if kernel.shape[1:3] == (3, 3) else 2 * x.shape[-1] * positions


def _transposed(op: Op, has_helium: bool) -> list[int]:
    kernel, x, y = op.inputs[1].shape, op.inputs[2].shape, op.outputs[0].shape
    if op.outputs[0].dtype == "int16":
        return [8 * math.prod(y)]
    if not is_scattered(op):
        return [_columns(math.prod(kernel[1:]), has_helium), math.prod(kernel)]
    width = (x[2] - 1) * op.options.strideW + max(kernel[2], op.options.strideH)
    return [4 * width * y[3] * max(kernel[1], op.options.strideH), 0]


def _multiple(size: int, of: int) -> int:
    return math.ceil(size / of) * of
