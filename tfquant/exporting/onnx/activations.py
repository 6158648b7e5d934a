"""Activations' grids in the file, placed so that a runtime can fuse them into integer kernels.

Only `set_grids` and `clip_to_formats` change what the graph computes. The rest rounds values that are on
their grid already.
"""

from collections.abc import Sequence

import numpy as np
import onnx_ir as ir

from tfquant.exporting.onnx.edits import (
    DQ,
    RESHAPES,
    Q,
    add,
    append,
    array,
    constant,
    find,
    is_constant,
    producer,
    readers,
    rewire,
)
from tfquant.exporting.onnx.storage import container_for, scale_of, zero_point_of
from tfquant.exporting.source import Rounding

Parameters = Sequence[ir.Value | None]
"""The scale and zero point of a Q or DQ. Equal grids share the same two constants."""

MOVES = (
    *RESHAPES,
    *("MaxPool", "GlobalMaxPool", "ReduceMax", "ReduceMin", "Slice", "Gather", "GatherElements", "Split", "Tile"),
    *("Expand", "DepthToSpace", "SpaceToDepth", "Pad", "Resize", "Concat"),
)
_JOINS = ("Concat", "Max", "Min")
_BYTES = (np.int8, np.uint8)


def set_grids(graph: ir.Graph, marked: Sequence[Rounding], pack: bool) -> dict[ir.Node, Rounding]:
    """Gives the stock rewriter's nodes their real scale, zero point and type. Their scale is an index into `marked`.

    Returns each QuantizeLinear's rounding.
    """
    parameters: dict[object, Parameters] = {}
    quantizing = {}
    for node in find(graph, Q, DQ):
        rounding = marked[round(float(array(node.inputs[1]))) - 1]
        scale, zero_point = scale_of(rounding), zero_point_of(rounding, container_for(rounding, pack))
        key = (float(scale), float(zero_point), rounding.grid.format)
        if key not in parameters:
            parameters[key] = constant(graph, scale), constant(graph, zero_point)
        rewire(node, node.inputs[0], *parameters[key])
        node.attributes.clear()
        if node.op_type == Q:
            quantizing[node] = rounding
            if not getattr(rounding.grid.format, "saturate", True):
                node.attributes.add(ir.AttrInt64("saturate", 0))
    return quantizing


def spread_grids(graph: ir.Graph, *, for_cpu: bool) -> None:
    """Puts a Q/DQ pair on both sides of each operation that only moves values.

    `for_cpu` also does what onnxruntime needs to stay on integers, and an accelerator's compiler does not expect.
    """
    _spread_backward(graph, (*RESHAPES, "Relu", "Clip", "Pad") if for_cpu else RESHAPES)
    _spread_forward(graph, for_cpu)
    if for_cpu:
        _clip_integers(graph)
        _quantize_scalars(graph)
    for node in find(graph, "Shape"):
        if source := producer(node.inputs[0], DQ):
            rewire(node, source.inputs[0])


def clip_to_formats(graph: ir.Graph, quantizing: dict[ir.Node, Rounding], pack: bool) -> None:
    """Limits the formats that are narrower than the type which holds them."""
    for node, rounding in quantizing.items():
        container, grid = container_for(rounding, pack), rounding.grid
        if not container.clips or node.graph is None:
            continue
        ends = np.array([grid.format.min, grid.format.max])
        if container.dtype in _BYTES:
            # After the rounding, where it does not come between a product and its QuantizeLinear.
            append(node.outputs[0], "Clip", *ends.astype(container.dtype))
        else:
            limits = ((ends - (grid.zero_point or 0)) * grid.scale).astype(np.float32)
            rewire(node, add(graph, "Clip", node.inputs[0], *limits), *node.inputs[1:])


def _spread_backward(graph: ir.Graph, through: tuple[str, ...]) -> None:
    for node in find(graph, Q):
        x, *grid = node.inputs
        while _is_integer(grid) and len(readers(x)) == 1 and (move := producer(x, *through)):
            x = move.inputs[0]
            if producer(x, DQ) or is_constant(x):
                break
            if not producer(x, *through) or len(readers(x)) > 1:
                rewire(move, add(graph, DQ, add(graph, Q, x, *grid), *grid), *move.inputs[1:])


def _spread_forward(graph: ir.Graph, for_cpu: bool) -> None:
    graph.sort()
    for node in find(graph, *MOVES, *_JOINS, "Relu"):
        if not (source := _on_grid(node)):
            continue
        integers, *grid = source.inputs
        dtype, rest = array(grid[1]).dtype, list(node.inputs[1:])
        is_table = node.op_type == "Gather" and is_constant(integers)
        # Signed activations are for GPU runtimes, which want nothing between Q and DQ.
        is_slow = for_cpu and node.op_type in ("Relu", "Pad") and dtype == np.uint8
        if is_slow or (is_table and dtype in _BYTES):
            # onnxruntime would do these in float, so they work on the integers themselves.
            if node.op_type == "Relu":
                node.op_type, rest = "Clip", [grid[1]]
            elif node.op_type == "Pad":
                rest[1:2] = [grid[1]]
            rewire(node, integers, *rest)
            append(node.outputs[0], DQ, *grid)
        elif not is_constant(integers):
            for y in node.outputs:
                if not all(reader and reader.op_type == Q for reader in readers(y)):
                    append(append(y, Q, *grid), DQ, *grid)


def _clip_integers(graph: ir.Graph) -> None:
    """A ReLU6 that its grid does not absorb clips the integers, between the steps that its limits round to."""
    for node in find(graph, "Clip"):
        if not (source := _on_grid(node)) or not all(map(is_constant, node.inputs[1:])):
            continue
        grid = source.inputs[1:]
        scale, zero_point = map(array, grid)
        is_rounded = all(each and each.op_type == Q and each.inputs[1:] == grid for each in readers(node.outputs[0]))
        if is_rounded and zero_point.dtype == np.uint8:
            steps = (np.clip(np.rint(array(x) / scale) + zero_point, 0, 255).astype(np.uint8) for x in node.inputs[1:])
            rewire(node, source.inputs[0], *steps)
            append(node.outputs[0], DQ, *grid)


def _on_grid(node: ir.Node) -> ir.Node | None:
    """The DequantizeLinear before an operation, if the operation's output is on that grid too."""
    if node.op_type == "Resize" and node.attributes.get_string("mode", "nearest") != "nearest":
        return None
    if node.op_type == "Pad" and any(x and array(x).tolist() != 0 for x in node.inputs[2:3]):
        return None
    first, *others = (producer(x, DQ) for x in (node.inputs if node.op_type in _JOINS else node.inputs[:1]))
    is_shared = first and all(other and other.inputs[1:] == first.inputs[1:] for other in others)
    return first if first and is_shared and _is_integer(first.inputs[1:]) else None


def _quantize_scalars(graph: ir.Graph) -> None:
    """An integer Add or Mul needs two quantized operands, and any scalar is one step of its own scale."""
    for node in find(graph, "Add", "Mul"):
        x, scalar = sorted(node.inputs, key=is_constant)
        value, source = array(scalar), producer(x, DQ)
        if value.size != 1 or not value.item() or not source or len(source.inputs) < 3:
            continue
        if (dtype := array(source.inputs[2]).dtype) in _BYTES:
            steps, zero_point = (1, 0) if value.item() > 0 else (0, 1)
            parts = np.full(value.shape, steps, dtype), np.float32(abs(value.item())), np.array(zero_point, dtype)
            rewire(node, x, add(graph, DQ, *parts))


def _is_integer(grid: Parameters) -> bool:
    return len(grid) == 2 and array(grid[1]).ndim == 0 and array(grid[1]).dtype in (*_BYTES, np.int16, np.uint16)
