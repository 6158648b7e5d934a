"""Integer inputs and outputs."""

from collections.abc import Iterable
from typing import Any

import numpy as np
import onnx_ir as ir

from tfquant.errors import TfquantError
from tfquant.exporting.job import InterfaceTypes, Options, type_for
from tfquant.exporting.onnx.activations import Parameters
from tfquant.exporting.onnx.artifact import SCALING
from tfquant.exporting.onnx.edits import DQ, Q, add, array, constant, producer, readers, replace, replace_output, rewire


def set_interface(graph: ir.Graph, options: Options) -> dict[str, dict[str, Any]]:
    """Moves the first and last rounding out of the file. Returns each such tensor's type, scale and zero point."""
    ports = {}
    for x, input_type in _retyped(graph.inputs, options.input_type):
        if raw := options.input_grid(str(x.name)):
            ports[str(x.name)] = _raw_port(graph, x, input_type, *raw)
            continue
        grids = {node.inputs[1:] if node and node.op_type == Q else () for node in readers(x)}
        grid = grids.pop() if len(grids) == 1 else ()
        ports[str(x.name)], own = _port(graph, x, grid, input_type)
        for node in filter(None, readers(x)):
            if own == grid:
                replace(node.outputs[0], x)
            else:
                rewire(node, add(graph, DQ, x, *own), *grid)
    for y, output_type in _retyped(graph.outputs, options.output_type):
        source = producer(identity.inputs[0] if (identity := producer(y, "Identity")) else y, DQ)
        grid = source.inputs[1:] if source else ()
        ports[str(y.name)], own = _port(graph, y, grid, output_type)
        replace_output(y, source.inputs[0] if source and own == grid else add(graph, Q, y, *own))
    return ports


def _raw_port(graph: ir.Graph, x: ir.Value, dtype: str, scale: float, zero_point: int) -> dict[str, Any]:
    """An input with a grid of its own. Plain arithmetic takes any type, where DequantizeLinear may not."""
    uses = list(x.uses())
    x.type = ir.TensorType(ir.DataType.from_numpy(np.dtype(dtype)))
    real = add(graph, "Cast", x, to=ir.DataType.FLOAT)
    if zero_point:
        real = add(graph, "Sub", real, np.float32(zero_point), name=SCALING)
    if scale != 1:
        real = add(graph, "Mul", real, np.float32(scale), name=SCALING)
    for node, index in uses:
        node.replace_input_with(index, real)
    return {"dtype": dtype, "scale": float(np.float32(scale)), "zero_point": zero_point}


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
