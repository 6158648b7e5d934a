"""What a file for the Ryzen AI NPU needs beyond QDQ form."""

import numpy as np
import onnx_ir as ir

from tfquant.exporting.job import FloatOp
from tfquant.exporting.onnx.edits import (
    DQ,
    RESHAPES,
    Q,
    add,
    append,
    array,
    find,
    is_constant,
    producer,
    replace,
    rewire,
)
from tfquant.exporting.onnx.runtime import float_nodes, layer_name
from tfquant.targets.ryzen_ai.layers import SIXTH

POOLS = ("AveragePool", "GlobalAveragePool")


def fuse_hard_sigmoids(graph: ir.Graph) -> None:
    """Writes `NpuHardSigmoid` as a HardSigmoid and a correcting factor, which is how AMD's quantizer writes it."""
    for node in find(graph, "Mul"):
        x, factor = sorted(node.inputs, key=is_constant)
        if (clip := producer(x, "Clip")) and (shift := producer(clip.inputs[0], "Add")):
            x, offset = sorted(shift.inputs, key=is_constant)
            values = [array(each).ravel().tolist() for each in (offset, *clip.inputs[1:], factor)]
            if values == [[3], [0], [6], [SIXTH]]:
                rewire(node, add(graph, "HardSigmoid", x, name=node.name, alpha=1 / 6), np.float32(6 * SIXTH))


def join_pool_factors(graph: ir.Graph) -> None:
    """Moves the factor of each `NpuAveragePool` ahead of any change of shape, so that it directly follows its pool."""
    for node in find(graph, "Mul"):
        x, factor = sorted(node.inputs, key=is_constant)
        while reshape := producer(x, *RESHAPES):
            x = reshape.inputs[0]
        if is_constant(factor) and (pool := producer(x, *POOLS)):
            append(pool.outputs[0], "Mul", array(factor).reshape(()), name=node.name)
            replace(node.outputs[0], min(node.inputs, key=is_constant))


def unquantized_ops(graph: ir.Graph) -> list[FloatOp]:
    """The float operations that are not between DequantizeLinear and QuantizeLinear, as an NPU needs them."""

    def is_fused(node: ir.Node) -> bool:
        """An activation, or the factor that makes the operation before it the NPU's version."""
        is_factor = node.op_type == "Mul" and producer(node.inputs[0], *POOLS, "HardSigmoid")
        return bool(is_factor) or node.op_type in ("Relu", "Clip", "LeakyRelu")

    def reads_grids(node: ir.Node) -> bool:
        has_float_operand = node.op_type in ("Add", "Sub", "Mul", "Div") and any(map(is_constant, node.inputs))
        return bool(producer(node.inputs[0], DQ)) and not has_float_operand

    rounded = {node.inputs[0] for node in graph if node.op_type == Q}
    rounded |= {node.inputs[0] for node in graph if is_fused(node) and node.outputs[0] in rounded}
    return [
        FloatOp(layer_name(node), node.op_type)
        for node in float_nodes(graph)
        if node.outputs[0] not in rounded or not (reads_grids(node) or is_fused(node))
    ]
