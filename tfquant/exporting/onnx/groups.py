"""Weights with a scale for each group or row."""

from collections.abc import Mapping

import keras
import numpy as np
import onnx_ir as ir

from tfquant.exporting.onnx.artifact import SCALING
from tfquant.exporting.onnx.edits import DQ, add, array, find, is_constant, producer, replace
from tfquant.exporting.onnx.storage import container_for, scale_of, stored_values, zero_point_of
from tfquant.exporting.source import Rounding, Source
from tfquant.layers import QuantizeWrapper


def fill_groups(graph: ir.Graph, source: Source, roundings: Mapping[str, Rounding], pack: bool) -> None:
    """Stores the weights that have groups as they are. onnxruntime runs a MatMul with those as MatMulNBits.

    The other kernels of such a model that read floats, such as its head, are written for that kernel too.
    """
    precisions = (rounding.quantizer.precision for rounding in roundings.values())
    if not any(precision and precision.granularity == "group" for precision in precisions):
        return
    for x in list(graph.inputs):
        rounding = roundings.get(x.name or "")
        if rounding and (rounding.grid.is_grouped or _reads_floats(rounding, source)):
            replace(x, _dequantized(graph, rounding, pack))
            graph.inputs.remove(x)


def gather_integers(graph: ir.Graph) -> None:
    """Looks up a table's rows and their scales first, so that only those rows become floats."""
    for node in find(graph, "Gather"):
        table, indices = producer(node.inputs[0], DQ), node.inputs[1]
        if not table or not is_constant(table.inputs[0]) or node.attributes.get_int("axis", 0) != 0:
            continue
        values, scale, zero_point = map(array, table.inputs)
        size, axis = table.attributes.get_int("block_size"), table.attributes.get_int("axis")
        if values.ndim != 2 or not scale.ndim or (axis, bool(size)) not in ((0, False), (1, True)):
            continue
        name = f"{node.name}{SCALING}"
        byte = np.dtype(values.dtype.name.replace("4", "8"))
        # Gather takes no 4-bit type. onnxruntime casts the table once, as it loads the file.
        stored = table.inputs[0] if byte == values.dtype else add(graph, "Cast", table.inputs[0], to=_type(byte))
        rows = add(graph, "Gather", stored, indices, name=name)
        scales = add(graph, "Gather", scale.reshape(len(values), -1), indices, name=name)
        offsets = [add(graph, "Gather", zero_point.astype(byte).reshape(len(values), -1), indices)] * bool(
            zero_point.any()
        )
        if size:
            y = add(graph, DQ, rows, scales, *offsets, axis=-1, block_size=size)
        else:
            y, *offsets = (add(graph, "Cast", x, to=ir.DataType.FLOAT) for x in (rows, *offsets))
            y = add(graph, "Mul", add(graph, "Sub", y, *offsets, name=name) if offsets else y, scales, name=name)
        replace(node.outputs[0], y)


def _reads_floats(rounding: Rounding, source: Source) -> bool:
    node = rounding.node
    is_dense = isinstance(node.layer, QuantizeWrapper) and isinstance(node.layer.layer, keras.layers.Dense)
    is_kernel = is_dense and rounding.quantizer.role == "weight"
    return is_kernel and source.annotations.quantizer(node.inputs[0]) is None


def _dequantized(graph: ir.Graph, rounding: Rounding, pack: bool) -> ir.Value:
    container, block = container_for(rounding, pack), rounding.grid.block
    values, parameters = stored_values(rounding, container), [scale_of(rounding), zero_point_of(rounding, container)]
    if not rounding.grid.is_grouped:
        return add(graph, DQ, values, *map(np.squeeze, parameters), axis=1)
    axis, size = next((axis, size) for axis, size in enumerate(block) if size not in (1, None))
    shape = (*values.shape[:axis], parameters[0].shape[axis], *values.shape[axis + 1 :])
    return add(graph, DQ, values, *(np.broadcast_to(x, shape).copy() for x in parameters), axis=axis, block_size=size)


def _type(dtype: np.dtype) -> ir.DataType:
    return ir.DataType.from_numpy(dtype)
