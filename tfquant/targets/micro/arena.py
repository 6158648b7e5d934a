"""The arena that TFLite Micro needs with CMSIS-NN's kernels on a 32-bit core, worked out as its allocator does it.

The fixed sizes were measured in QEMU, at the commits that `limits` names.
"""

import math
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from tfquant.exporting.tflite.editor import Op, Operand, Subgraph
from tfquant.targets.micro.scratch import kernel_sums, scratch_buffers

CORES = {"cortex-m4": False, "cortex-m55": True}
"""Whether each has Helium, for which CMSIS-NN has other kernels."""

_ALIGNMENT = 16
_FOR_THE_INTERPRETER = 256
_FOR_A_PORT, _FOR_A_TENSOR, _FOR_AN_OPERATOR, _FOR_A_SCRATCH_BUFFER = 64, 12, 32, 4
# While the file loads, these take the place of the tensors.
_TO_LIST, _TO_PLAN, _TO_REQUEST, _SPARE_REQUESTS, _TO_PREPARE = 24, 40, 12, 12, 64

# An operator's parsed options and what its kernel keeps, apart from what grows with its shapes.
_KEPT = {
    **dict.fromkeys(("MAXIMUM", "MINIMUM", "SLICE", "TRANSPOSE"), 0),
    **dict.fromkeys(("LOGISTIC", "PACK", "SPLIT", "SPLIT_V", "TANH", "UNPACK", "ethos-u"), 16),
    **dict.fromkeys(("DEQUANTIZE", "HARD_SWISH", "PRELU", "QUANTIZE", "RELU"), 32),
    **dict.fromkeys(("CONCATENATION", "GATHER", "LEAKY_RELU", "RESHAPE"), 48),
    **dict.fromkeys(("MEAN", "MUL", "PAD", "REDUCE_MAX", "SUM"), 64),
    **dict.fromkeys(("ADD", "SOFTMAX", "SUB"), 80),
    **dict.fromkeys(("AVERAGE_POOL_2D", "CONV_2D", "DEPTHWISE_CONV_2D", "FULLY_CONNECTED", "MAX_POOL_2D"), 96),
    "ELU": 256,
}
_KEPT_BY_OTHERS = 128
"""No other that was measured keeps more."""
_SOFTMAX_TABLES = 2080
"""For 16-bit inputs."""


class Buffer(NamedTuple):
    """Bytes that are in use from one operator to another, counted from 1."""

    size: int
    first: int
    last: int
    layer: str


def arena_size(subgraphs: list[Subgraph], core: str, planned: int | None = None) -> int:
    """`planned` is the room for the tensors of a file that Vela has laid out already."""
    has_helium = CORES[core]
    ops = [op for graph in subgraphs for op in graph.ops]
    tensors = {x for graph in subgraphs for x in _tensors(graph)}
    scratch = [scratch_buffers(op, has_helium) for op in ops]
    scratch_count = sum(map(len, scratch))
    buffers = [buffers_of(graph, core) for graph in subgraphs]

    kept = _FOR_THE_INTERPRETER + _FOR_A_PORT * (len(subgraphs[0].inputs) + len(subgraphs[0].outputs))
    kept += _FOR_A_TENSOR * len(tensors) + _FOR_A_SCRATCH_BUFFER * scratch_count
    kept += sum(_FOR_AN_OPERATOR + _kept_by(op, has_helium) for op in ops)

    if planned is None:
        running = sum(map(_packed_size, buffers))
    else:
        running = planned + max((sum(map(_aligned, sizes)) for sizes in scratch), default=0)
    requests = _TO_REQUEST * (scratch_count + _SPARE_REQUESTS)
    planning = _TO_LIST * (len(tensors) + scratch_count) + _TO_PLAN * sum(map(len, buffers))
    preparing = max(map(_to_prepare, ops), default=0)
    return _aligned(kept) + _aligned(max(running, requests + planning, requests + preparing))


def buffers_of(graph: Subgraph, core: str) -> list[Buffer]:
    """The tensors that are computed, and then the kernels' scratch buffers."""
    first, last = dict.fromkeys(graph.inputs, 0), dict.fromkeys(graph.inputs, 0)
    for step, op in enumerate(graph.ops, 1):
        first.update(dict.fromkeys(op.outputs, step))
        last.update(dict.fromkeys([*op.inputs, *op.outputs], step))
    last.update(dict.fromkeys(graph.outputs, len(graph.ops)))
    buffers = [Buffer(_aligned(size_of(x)), first[x], last[x], x.layer) for x in first]
    for step, op in enumerate(graph.ops, 1):
        sizes = scratch_buffers(op, CORES[core])
        buffers += [Buffer(_aligned(size), step, step, op.outputs[0].layer) for size in sizes]
    return buffers


def peak_by_layer(graph: Subgraph, core: str) -> dict[str, int]:
    """The bytes of each layer's tensors at the operator that needs the most."""
    buffers = buffers_of(graph, core)
    steps = ([each for each in buffers if each.first <= step <= each.last] for step in range(len(graph.ops) + 1))
    sizes: dict[str, int] = {}
    for buffer in max(steps, key=lambda used: sum(each.size for each in used)):
        sizes[buffer.layer] = sizes.get(buffer.layer, 0) + buffer.size
    return sizes


def size_of(x: Operand) -> int:
    """In bytes."""
    return math.prod(x.shape) * np.dtype(x.dtype).itemsize


def _packed_size(buffers: list[Buffer]) -> int:
    """The largest buffer goes first, and each into the lowest gap among those that are in use with it."""
    placed: list[tuple[int, Buffer]] = []
    for buffer in reversed(sorted(buffers, key=lambda each: each.size)):  # noqa: C413  # The later of equals first.
        offset = 0
        for start, other in sorted(each for each in placed if _overlap(each[1], buffer)):
            if start - offset >= buffer.size:
                break
            offset = max(offset, start + other.size)
        placed.append((offset, buffer))
    return max((offset + buffer.size for offset, buffer in placed), default=0)


def _overlap(a: Buffer, b: Buffer) -> bool:
    return a.first <= b.last and b.first <= a.last


def _kept_by(op: Op, has_helium: bool) -> int:
    size = _KEPT.get(op.kind, _KEPT_BY_OTHERS)
    if op.kind == "SOFTMAX" and op.inputs[0].dtype == "int16":
        size += _SOFTMAX_TABLES
    if op.kind == "BATCH_MATMUL":  # It keeps room to transpose an operand in.
        transposed = [op.inputs[0]] * op.options.adjX + [op.inputs[1]] * (not op.options.adjY)
        size += sum(_aligned(size_of(x)) + _FOR_A_PORT for x in transposed)
    is_product = op.kind.endswith(("CONV", "CONV_2D")) or (op.kind == "FULLY_CONNECTED" and _scales(op.inputs[1]) != 1)
    if is_product and (not op.outputs[0].is_float or op.kind == "TRANSPOSE_CONV"):
        size += 2 * _aligned(4 * op.outputs[0].shape[-1])  # A multiplier and a shift for each channel.
    return size + _aligned(kernel_sums(op, has_helium))


def _to_prepare(op: Op) -> int:
    """A kernel gets a copy of each tensor's zero points. A convolution asks twice."""
    copies = 2 if "CONV" in op.kind else 1
    return copies * sum(_TO_PREPARE + 4 * _scales(x) for x in (*op.inputs, *op.outputs))


def _scales(x: Operand) -> int:
    """A file that was read back does not say, so the most is assumed."""
    if x.grid:
        return x.fields.quantization.scale.size
    return max(x.shape, default=1) if x.data is not None and x.dtype == "int8" and len(x.shape) > 1 else 0


def _tensors(graph: Subgraph) -> Iterable[object]:
    """Equal small constants, such as shapes, are one tensor in the file."""
    for x in (*graph.inputs, *(x for op in graph.ops for x in (*op.inputs, *op.outputs))):
        yield (x.shape, x.data.tobytes()) if x.data is not None and x.dtype == "int32" and not x.grid else x


def _aligned(size: int) -> int:
    return math.ceil(size / _ALIGNMENT) * _ALIGNMENT
