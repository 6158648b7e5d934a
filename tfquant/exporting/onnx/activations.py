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
    Operand,
    Q,
    add,
    append,
    array,
    constant,
    find,
    is_constant,
    producer,
    readers,
    replace,
    rewire,
)
from tfquant.exporting.onnx.storage import container_for, scale_of, zero_point_of
from tfquant.exporting.source import Rounding

Parameters = Sequence[ir.Value | None]
"""The scale and zero point of a Q or DQ. Equal grids share the same two constants."""

MOVES = (
    *RESHAPES,
    *("MaxPool", "GlobalMaxPool", "ReduceMax", "ReduceMin", "Slice", "Gather", "GatherElements", "GatherND"),
    *("Split", "Tile", "Expand", "DepthToSpace", "SpaceToDepth", "Pad", "Resize", "Concat"),
)
ON_GRID = 0.5
"""Added to a marker's number where the annotations say that the tensor is on that grid already."""

_JOINS = ("Concat", "Max", "Min")
_BYTES = (np.int8, np.uint8)


def set_grids(graph: ir.Graph, marked: Sequence[Rounding], pack: bool) -> dict[ir.Node, Rounding]:
    """Gives the stock rewriter's nodes their real scale, zero point and type. Their scale is an index into `marked`.

    Returns each QuantizeLinear's rounding.
    """
    parameters: dict[object, Parameters] = {}
    quantizing = {}
    for node in find(graph, Q, DQ):
        number = float(array(node.inputs[1]))
        rounding = marked[int(number) - 1]
        scale, zero_point = scale_of(rounding), zero_point_of(rounding, container_for(rounding, pack))
        key = (float(scale), float(zero_point), rounding.grid.format)
        if key not in parameters:
            parameters[key] = constant(graph, scale), constant(graph, zero_point)
        rewire(node, node.inputs[0], *parameters[key])
        node.attributes.clear()
        if node.op_type == Q and number % 1 != ON_GRID:
            quantizing[node] = rounding
            if not getattr(rounding.grid.format, "saturate", True):
                node.attributes.add(ir.AttrInt64("saturate", 0))
    return quantizing


def spread_grids(graph: ir.Graph, *, for_cpu: bool) -> None:
    """Puts a Q/DQ pair on both sides of each move inside a layer, such as a transpose before a product.

    `for_cpu` also does what onnxruntime needs to stay on integers, and an accelerator's compiler does not expect.
    """
    _spread_backward(graph, (*RESHAPES, "Relu", "Clip", "Pad") if for_cpu else RESHAPES)
    _fold_pads(graph)
    _spread_forward(graph)
    if for_cpu:
        _move_integers(graph)
        for node in find(graph, "Shape", "ArgMax", "ArgMin"):
            source = producer(node.inputs[0], DQ)
            if source and _type(source.inputs[1:]) in _BYTES:
                rewire(node, source.inputs[0])
    for node in find(graph, Q):
        if (source := producer(node.inputs[0], DQ)) and source.inputs[1:] == node.inputs[1:]:
            replace(node.outputs[0], source.inputs[0])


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
        while _type(grid) and len(readers(x)) == 1 and (move := producer(x, *through)):
            x = move.inputs[0]
            if producer(x, DQ) or is_constant(x) or not _keeps_grid(move):
                break
            if not producer(x, *through) or len(readers(x)) > 1:
                rewire(move, add(graph, DQ, add(graph, Q, x, *grid), *grid), *move.inputs[1:])


def _spread_forward(graph: ir.Graph) -> None:
    graph.sort()
    for node in find(graph, *MOVES, "Relu"):
        if not (source := _on_grid(node)):
            continue
        integers, *grid = source.inputs
        if node.op_type == "Gather" and _is_stored(integers) and _type(grid) in _BYTES:
            _before(source, node, *node.inputs[1:])  # Only the rows that are looked up get dequantized.
        elif not _is_stored(integers):
            for y in node.outputs:
                if not _is_rounded(y, grid):
                    append(append(y, Q, *grid), DQ, *grid)


def _move_integers(graph: ir.Graph) -> None:
    """onnxruntime would do these in float between their pairs, so they work on the integers themselves."""
    graph.sort()
    for node in find(graph, "Relu", "Clip", "Pad", "GatherND", "SpaceToDepth", "Max", "Min", "Concat"):
        source = _on_grid(node)
        if not source or _type(grid := source.inputs[1:]) != np.uint8:  # Signed files keep their pairs, for GPUs.
            continue
        if node.op_type == "Relu":
            node.op_type = "Clip"
            _before(source, node, grid[1])
        elif node.op_type == "Pad":
            _before(source, node, node.inputs[1], grid[1], *node.inputs[3:])
        elif node.op_type in _JOINS:
            _before(source, node, *(each.inputs[0] for x in node.inputs[1:] if (each := producer(x, DQ))))
        elif node.op_type != "Clip":
            _before(source, node, *node.inputs[1:])
        elif _is_rounded(node.outputs[0], grid):
            # A ReLU6 that its grid does not absorb clips between the steps that its limits round to.
            scale, zero_point = map(array, grid)
            steps = (np.clip(np.rint(array(x) / scale) + zero_point, 0, 255).astype(np.uint8) for x in node.inputs[1:])
            _before(source, node, *steps)


def _before(source: ir.Node, node: ir.Node, *arguments: Operand) -> None:
    """Swaps a DequantizeLinear and the operation after it."""
    integers, *grid = source.inputs
    rewire(node, integers, *arguments)
    append(node.outputs[0], DQ, *grid)


def _fold_pads(graph: ir.Graph) -> None:
    """A convolution pads with zeros by itself."""
    for node in find(graph, "Conv"):
        x, grid = node.inputs[0], None
        if (after := producer(x, DQ)) and (rounding := producer(after.inputs[0], Q)):
            x, grid = rounding.inputs[0], after.inputs[1:]
        pad = producer(x, "Pad")
        if not pad or pad.attributes.get_string("mode", "constant") != "constant" or not _keeps_grid(pad):
            continue
        source, widths = _on_grid(pad), array(pad.inputs[1]).reshape(2, -1)
        is_explicit = node.attributes.get_string("auto_pad", "NOTSET") == "NOTSET"
        is_spatial = widths.size and widths.min() >= 0 and not widths[:, :2].any()
        if is_explicit and is_spatial and (grid is None or (source and source.inputs[1:] == grid)):
            pads = widths[:, 2:].ravel() + node.attributes.get_ints("pads", 0)
            node.attributes.add(ir.AttrInt64s("pads", pads.tolist()))
            rewire(node, pad.inputs[0], *node.inputs[1:])


def _keeps_grid(node: ir.Node) -> bool:
    if node.op_type == "Resize":
        return node.attributes.get_string("mode", "nearest") == "nearest"
    if node.op_type == "Clip":
        return all(map(is_constant, node.inputs[1:]))
    return node.op_type != "Pad" or not any(x and array(x).tolist() != 0 for x in node.inputs[2:3])


def _on_grid(node: ir.Node) -> ir.Node | None:
    """The DequantizeLinear before a move, if the move's output is on that grid too."""
    first, *others = (producer(x, DQ) for x in (node.inputs if node.op_type in _JOINS else node.inputs[:1]))
    is_shared = first and all(other and other.inputs[1:] == first.inputs[1:] for other in others)
    return first if first and is_shared and _keeps_grid(node) and _type(first.inputs[1:]) else None


def _is_rounded(x: ir.Value, grid: Parameters) -> bool:
    return all(reader and reader.op_type == Q and reader.inputs[1:] == tuple(grid) for reader in readers(x))


def _is_stored(x: ir.Value | None) -> bool:
    return is_constant(cast.inputs[0] if (cast := producer(x, "Cast")) else x)


def _type(grid: Parameters) -> type | None:
    """The type of the integers, if the grid has one scale and runtimes can move that type."""
    if len(grid) < 2 or array(grid[1]).ndim:
        return None
    return next((dtype for dtype in (*_BYTES, np.int16, np.uint16) if array(grid[1]).dtype == dtype), None)
