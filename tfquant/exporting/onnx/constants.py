"""Weights and biases as integers in the file.

They pass through tf2onnx as inputs, so that it neither folds nor copies them, and are filled in here.
"""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from tfquant.exporting.onnx import edits
from tfquant.exporting.onnx.edits import DQ, RESHAPES, add, find, producer, readers, replace, rewire
from tfquant.exporting.onnx.folding import fix_reshapes, reshaped
from tfquant.exporting.onnx.storage import container_for, scale_of, stored_values, zero_point_of
from tfquant.exporting.source import Rounding


class _Constant(NamedTuple):
    rounding: Rounding
    values: np.ndarray
    channels: np.ndarray
    """For each value, which scale is its own. It goes through every change of layout with the values."""


_Constants = dict[ir.Value | None, _Constant]


def fill_constants(graph: ir.Graph, roundings: Mapping[str, Rounding], pack: bool, float_bias: bool) -> None:
    """Replaces the inputs that `roundings` names by a DequantizeLinear of integers, in their final layout."""
    constants: _Constants = {}
    for x in graph.inputs:
        if rounding := roundings.get(x.name or ""):
            values, scale = stored_values(rounding, container_for(rounding, pack)), scale_of(rounding)
            channels = np.arange(scale.size, dtype=np.int32).reshape(scale.shape)
            constants[x] = _Constant(rounding, values, np.broadcast_to(channels, values.shape))
    graph.inputs[:] = [x for x in graph.inputs if x not in constants]

    for node in find(graph, *RESHAPES, "Gather"):
        if node.inputs[0] in constants and all(map(edits.is_constant, node.inputs[1:])):
            rounding, *arrays = constants[node.inputs[0]]
            constants[node.outputs[0]] = _Constant(rounding, *(reshaped(node, each) for each in arrays))
    _use_gemm(graph, constants)
    _fuse_biases(graph, constants)
    fix_reshapes(graph)
    for tensor, constant in reversed(constants.items()):  # The last layout first, which frees the earlier ones.
        if not tensor or not (tensor.uses() or tensor.is_graph_output()):
            continue
        if float_bias and constant.rounding.quantizer.role == "bias":
            real = constant.values.astype(np.float32) * scale_of(constant.rounding).ravel()[constant.channels]
            replace(tensor, edits.constant(graph, real))
        else:
            replace(tensor, _dequantized(graph, constant, pack))


def _use_gemm(graph: ir.Graph, constants: _Constants) -> None:
    """Makes each product with a kernel a Gemm, which takes a bias, but only matrices.

    The kernel is stored transposed. Otherwise onnxruntime may pick a kernel that rounds the input to 8 bits.
    """
    for node in find(graph, "MatMul", "Gemm"):
        x, kernel, *bias = node.inputs
        is_transposed = any(node.attributes.get_int(key) for key in ("transA", "transB"))
        if kernel not in constants or constants[kernel].values.ndim != 2 or is_transposed:
            continue
        rounding, values, channels = constants[kernel]
        (rows, columns), weights = values.shape, ir.Value()
        constants[weights] = _Constant(rounding, values.T, channels.T)
        if node.op_type == "Gemm" or (rounding.node.inputs[0].ndim, rounding.node.outputs[0].ndim) == (2, 2):
            y = add(graph, "Gemm", x, weights, *bias, name=node.name, transB=1)
        else:
            y = add(graph, "Gemm", add(graph, "Reshape", x, [-1, rows]), weights, name=node.name, transB=1)
            leading = add(graph, "Slice", add(graph, "Shape", x), [0], [-1])
            y = add(graph, "Reshape", y, add(graph, "Concat", leading, [columns], axis=0))
        replace(node.outputs[0], y)


def _fuse_biases(graph: ir.Graph, constants: _Constants) -> None:
    """Moves each bias into its layer's product, since integer kernels add it before they round."""
    for node in find(graph, "Add"):
        result, bias = sorted(node.inputs, key=constants.__contains__)
        if bias not in constants or constants[bias].rounding.quantizer.role != "bias":
            continue
        source = result
        while len(readers(source)) == 1 and (reshape := producer(source, *RESHAPES)):
            source = reshape.inputs[0]
        product = producer(source, "Conv", "ConvTranspose", "Gemm")
        kernel = constants.get(product.inputs[1]) if product and len(product.inputs) == 2 else None
        rounding, values, channels = constants[bias]
        if product and kernel and kernel.rounding.node is rounding.node and len(readers(source)) == 1:
            rewire(product, *product.inputs, ir.Value())
            constants[product.inputs[2]] = _Constant(rounding, values.ravel(), channels.ravel())
            replace(node.outputs[0], result)


def _dequantized(graph: ir.Graph, constant: _Constant, pack: bool) -> ir.Value:
    rounding, values, channels = constant
    varying = [axis for axis in range(values.ndim) if np.diff(channels, axis=axis).any()]
    if len(varying) > 1:  # A depthwise kernel's channels span two axes, and ONNX allows one.
        merged = (*values.shape[: varying[0]], -1, *values.shape[varying[-1] + 1 :])
        inner = _dequantized(graph, _Constant(rounding, values.reshape(merged), channels.reshape(merged)), pack)
        return add(graph, "Reshape", inner, list(values.shape))
    own = channels[tuple(slice(None) if axis in varying else 0 for axis in range(values.ndim))]
    inputs = [values, scale_of(rounding).ravel()[own]]
    if values.dtype != np.int32:
        inputs.append(zero_point_of(rounding, container_for(rounding, pack)).ravel()[own])
    return add(graph, DQ, *inputs, axis=varying[0] if varying else None)
