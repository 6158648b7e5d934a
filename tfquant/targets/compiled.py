"""What the targets share that compile a QDQ ONNX file for a GPU or an NPU."""

import functools
from collections.abc import Callable, Collection, Mapping
from typing import ClassVar

import numpy as np
import onnx_ir as ir

from tfquant.exporting.job import Artifact, FloatOp, Options
from tfquant.exporting.onnx import write_onnx
from tfquant.exporting.onnx.activations import MOVES, spread_grids
from tfquant.exporting.onnx.artifact import float_nodes, layer_name
from tfquant.exporting.onnx.edits import DQ, Q, add, array, find, is_constant, producer, rewire
from tfquant.exporting.onnx.isolation import isolate_narrow_types
from tfquant.exporting.onnx.writer import Loading
from tfquant.graph.target import Target

SYMMETRIC = {"rules": [{"weight": "int8_narrow", "bias": "int32", "activation": "int8"}]}
RELUS = ("Relu", "Clip", "LeakyRelu")
_NO_INTEGER_KERNELS = "session.disable_quant_qdq"
"""Has onnxruntime compute each operator as ONNX defines it."""


class CompiledTarget(Target):
    """Its compiler looks for float operators that stand between a DequantizeLinear and a QuantizeLinear."""

    has_dynamic_scales = False
    has_gelu: ClassVar[bool] = False
    activation_type: ClassVar[type] = np.int8
    """How its files store 8-bit activations. Between signed and unsigned, only the zero point moves."""
    kernels: ClassVar[Collection[str] | None] = None
    """The operators that it has on integers, besides those that only move values. None stands for all."""

    @property
    def writers(self) -> Mapping[str, Callable[..., Artifact]]:
        return {".onnx": functools.partial(write_onnx, dialect=self)}

    def place_pairs(self, graph: ir.Graph) -> None:
        spread_grids(graph, for_cpu=False)

    def edit_onnx(self, graph: ir.Graph) -> None:
        _give_each_operator_a_pair(graph)
        _retype_activations(graph, self.activation_type)
        isolate_narrow_types(graph, for_cpu=False)

    def finish(self, graph: ir.Graph, options: Options, has_signed_activations: bool) -> Loading:
        return Loading(_NO_INTEGER_KERNELS)

    def check(self, graph: ir.Graph) -> None:
        """Nothing is known to be refused."""

    def is_fused(self, node: ir.Node) -> bool:
        """Whether the node counts as a part of the operator before it."""
        return node.op_type in RELUS

    def float_ops(self, graph: ir.Graph) -> list[FloatOp]:
        rounded = {node.inputs[0] for node in graph if node.op_type == Q}
        rounded |= {node.inputs[0] for node in graph if self.is_fused(node) and node.outputs[0] in rounded}

        def has_kernel(node: ir.Node) -> bool:
            has_float_operand = node.op_type in ("Add", "Sub", "Mul", "Div") and any(map(is_constant, node.inputs))
            is_known = self.kernels is None or node.op_type in (*self.kernels, *MOVES)
            return is_known and bool(producer(node.inputs[0], DQ)) and not has_float_operand

        return [
            FloatOp(layer_name(node), node.op_type)
            for node in float_nodes(graph)
            if node.outputs[0] not in rounded or not (has_kernel(node) or self.is_fused(node))
        ]


def _give_each_operator_a_pair(graph: ir.Graph) -> None:
    """An operator that works on the integers themselves gets floats, and its result is rounded to the same grid."""
    pending = list(find(graph, DQ))
    while pending:
        node = pending.pop()
        integers, *grid = node.inputs
        move = producer(integers, *MOVES, "Clip")
        if not move or len(move.outputs) > 1 or move.op_type == "Concat" or array(grid[0]).size != 1:
            continue
        x, rest = add(graph, DQ, move.inputs[0], *grid), move.inputs[1:]
        if move.op_type == "Clip":
            rest = [(array(limit).astype(np.float32) - array(grid[1])) * array(grid[0]) for limit in rest]
        y = add(graph, move.op_type, x, *rest, name=move.name, **move.attributes)
        rewire(node, add(graph, Q, y, *grid), *grid)
        pending += filter(None, [x.producer()])


def _retype_activations(graph: ir.Graph, dtype: type) -> None:
    for node in find(graph, Q):
        x, scale, *zero_point = node.inputs
        stored = array(zero_point[0] if zero_point else None)
        if stored.dtype in (np.int8, np.uint8) and stored.dtype != dtype:
            rewire(node, x, scale, (stored.view(np.uint8) ^ np.uint8(128)).view(dtype))
            for reader, _ in node.outputs[0].uses():
                rewire(reader, node.outputs[0], *node.inputs[1:])
