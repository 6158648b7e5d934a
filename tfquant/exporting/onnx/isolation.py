"""Float8 and 4-bit activations exist only between a QuantizeLinear and its DequantizeLinear.

onnxruntime puts slices and pools there too, and fuses the pairs into kernels, as it does for bytes. Few operations
take these types, so the file would not load.
"""

import onnx_ir as ir

from tfquant.exporting.onnx.activations import MOVES
from tfquant.exporting.onnx.edits import (
    DQ,
    Q,
    add,
    append,
    array,
    find,
    is_constant,
    producer,
    readers,
    rewire,
)


def isolate_narrow_types(graph: ir.Graph, *, for_cpu: bool) -> None:
    """A Sum of one term keeps onnxruntime from moving or fusing the pairs."""
    for node in _narrow_nodes(graph, Q):
        # It merges a Clip or a Relu into any Q without a look at the type.
        if producer(node.inputs[0], *MOVES, "Clip", "Relu") or _would_fuse(node):
            rewire(node, add(graph, "Sum", node.inputs[0]), *node.inputs[1:])
    for node in _narrow_nodes(graph, DQ):
        is_moved = any(reader and reader.op_type in MOVES for reader in readers(node.outputs[0]))
        # Before version 1.32, it gives a product of float8 tensors an integer kernel.
        is_fused = for_cpu and "float8" in _type(node) and not is_constant(node.inputs[0])
        is_fused &= any(reader and reader.op_type != Q for reader in readers(node.outputs[0]))
        if (is_moved or is_fused) and not _is_packed_weight(node):
            append(node.outputs[0], "Sum")


def _type(node: ir.Node) -> str:
    return array(node.inputs[2]).dtype.name if len(node.inputs) == 3 else ""


def _narrow_nodes(graph: ir.Graph, op_type: str) -> list[ir.Node]:
    return [node for node in find(graph, op_type) if any(kind in _type(node) for kind in ("float8", "int4"))]


def _would_fuse(node: ir.Node) -> bool:
    """onnxruntime would give the operation before a 4-bit Q an 8-bit kernel, unless its weights are 4-bit too."""
    operation = node.inputs[0] and node.inputs[0].producer()
    if not operation or "int4" not in _type(node):
        return False
    return not any(_is_packed_weight(producer(x, DQ)) for x in operation.inputs)


def _is_packed_weight(node: ir.Node | None) -> bool:
    return node is not None and is_constant(node.inputs[0]) and "int4" in _type(node)
