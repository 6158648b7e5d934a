"""Integer inputs and outputs."""

from collections.abc import Iterable
from typing import Any

import numpy as np
import onnx_ir as ir

from tfquant.errors import TfquantError
from tfquant.exporting.job import InterfaceTypes, type_for
from tfquant.exporting.onnx.activations import Parameters
from tfquant.exporting.onnx.edits import DQ, Q, add, array, constant, producer, readers, replace, replace_output, rewire


def set_interface(
    graph: ir.Graph, input_types: InterfaceTypes, output_types: InterfaceTypes
) -> dict[str, dict[str, Any]]:
    """Moves the first and last rounding out of the file. Returns each such tensor's type, scale and zero point."""
    ports = {}
    for x, input_type in _retyped(graph.inputs, input_types):
        grids = {node.inputs[1:] if node and node.op_type == Q else () for node in readers(x)}
        grid = grids.pop() if len(grids) == 1 else ()
        ports[str(x.name)], own = _port(graph, x, grid, input_type)
        for node in filter(None, readers(x)):
            if own == grid:
                replace(node.outputs[0], x)
            else:
                rewire(node, add(graph, DQ, x, *own), *grid)
    for y, output_type in _retyped(graph.outputs, output_types):
        source = producer(identity.inputs[0] if (identity := producer(y, "Identity")) else y, DQ)
        grid = source.inputs[1:] if source else ()
        ports[str(y.name)], own = _port(graph, y, grid, output_type)
        replace_output(y, source.inputs[0] if source and own == grid else add(graph, Q, y, *own))
    return ports


def _port(graph: ir.Graph, x: ir.Value, grid: Parameters, wanted: str) -> tuple[dict[str, Any], Parameters]:
    """Retypes one input or output. Returns its description, and its scale and zero point."""
    if not grid:
        raise TfquantError(f"{x.name!r} is not quantized, so it cannot be {wanted}. Use float32 for it.")
    scale, zero_point = map(array, grid)
    if zero_point.dtype.kind not in "iu" or zero_point.dtype.itemsize != np.dtype(wanted).itemsize:
        raise TfquantError(
            f"{x.name!r} was trained as {zero_point.dtype}, and {wanted} has another width. Use its own."
        )
    # Between signed and unsigned, only the zero point moves.
    shifted = int(zero_point) - int(np.iinfo(zero_point.dtype).min) + int(np.iinfo(wanted).min)
    x.type = ir.TensorType(ir.DataType.from_numpy(np.dtype(wanted)))
    own = grid if zero_point.dtype == wanted else (grid[0], constant(graph, np.array(shifted, wanted)))
    return {"dtype": wanted, "scale": float(scale), "zero_point": shifted}, own


def _retyped(tensors: Iterable[ir.Value], types: InterfaceTypes) -> list[tuple[ir.Value, str]]:
    wanted = [(x, type_for(str(x.name), types)) for x in tensors if x.dtype == ir.DataType.FLOAT]
    return [(x, dtype) for x, dtype in wanted if dtype != "float32"]
