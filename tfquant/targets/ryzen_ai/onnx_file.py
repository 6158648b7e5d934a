"""What a file for the Ryzen AI NPU needs beyond QDQ form."""

import numpy as np
import onnx_ir as ir

from tfquant.exporting.onnx.edits import DQ, RESHAPES, add, append, array, find, is_constant, producer, replace, rewire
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


def add_zero_biases(graph: ir.Graph) -> None:
    """An 8-bit bias keeps onnxruntime's CPU provider from the kernels that saturate, so the file is right there too."""
    for node in find(graph, "Conv", "Gemm"):
        x, kernel, *bias = (producer(each, DQ) for each in node.inputs)
        if x and kernel and not bias and is_constant(kernel.inputs[0]) and array(kernel.inputs[1]).size == 1:
            zeros, scale = np.zeros(len(array(kernel.inputs[0])), np.int8), array(x.inputs[1]) * array(kernel.inputs[1])
            rewire(node, *node.inputs, add(graph, DQ, zeros, scale, np.int8(0)))


def is_factor(node: ir.Node) -> bool:
    """Whether the node is the factor that makes the operator before it the NPU's version."""
    return node.op_type == "Mul" and bool(producer(node.inputs[0], *POOLS, "HardSigmoid"))
