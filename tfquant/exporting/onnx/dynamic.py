"""Activations whose scales are computed at run time, for each token or sample.

The file divides by the scale, rounds on a grid of whole numbers, and multiplies by the scale again. That last step
moves behind each product that follows, which then reads integers.
"""

from collections.abc import Callable
from dataclasses import replace as replace_fields

import keras
import numpy as np
import onnx_ir as ir
import tensorflow as tf

from tfquant.exporting.onnx.artifact import SCALING, names_of
from tfquant.exporting.onnx.edits import DQ, RESHAPES, add, array, find, producer, replace
from tfquant.exporting.source import Rounding, Source
from tfquant.formats import Integer, get
from tfquant.layers import Grid, QuantizeWrapper

_MIDDLE = 128


def as_stored(rounding: Rounding) -> Rounding:
    """For a dynamic grid that ONNX can compute, the grid of its whole numbers. Any other rounding stays as it is."""
    grid = rounding.grid
    is_symmetric = isinstance(grid.format, Integer) and grid.format.signed and grid.format.bits <= 8
    if rounding.weights is not None or not (grid.scaler and grid.scaler.scale == "float" and is_symmetric):
        return rounding
    if not set(_block(rounding)) <= {1, None}:
        return rounding
    return replace_fields(rounding, grid=Grid(get("uint8"), grid.rounding, np.float32(1), np.float32(_MIDDLE)))


def mark_scaled(rounding: Rounding, x: tf.Tensor, mark: Callable[[tf.Tensor], tf.Tensor]) -> tf.Tensor:
    """Traces a dynamic grid around `mark`, which rounds to whole numbers."""
    block = _block(rounding) or (None,) * x.shape.rank
    with tf.name_scope(SCALING):
        peak = tf.reduce_max(tf.abs(x), [axis for axis, size in enumerate(block) if size is None], keepdims=True)
        scale = tf.maximum(peak / rounding.grid.format.max, np.finfo(np.float32).tiny)
        return mark(x / scale) * scale


def scale_after_products(graph: ir.Graph, source: Source) -> None:
    """A product is linear, so it can take the whole numbers, and leave the scale to its result."""
    layers = _layers_that_keep_scales_apart(source)
    for node in find(graph, "Gemm", "Conv"):
        x, weights, *bias = node.inputs
        moves = []
        while move := producer(x, *RESHAPES, "Pad"):
            moves.append(move)
            x = move.inputs[0]
        scaling = producer(x, "Mul")
        if source.layer_of(*names_of(node)) not in layers or not scaling or not (kernel := producer(weights, DQ)):
            continue
        x, scale = scaling.inputs
        for move in reversed(moves):
            x = add(graph, move.op_type, x, *move.inputs[1:], name=move.name, **move.attributes)
        rank = len(array(kernel.inputs[0]).shape)
        y: ir.Value | None
        if node.op_type == "Gemm":
            y = add(graph, "Gemm", x, weights, name=node.name, **node.attributes)
        elif (y := _integer_convolution(graph, node, x, kernel)) is None:
            continue
        y = add(graph, "Mul", y, add(graph, "Reshape", scale, [-1, *[1] * (rank - 1)]), name=f"{node.name}{SCALING}")
        for term in bias:
            term = add(graph, "Reshape", term, [-1, *[1] * (rank - 2)])
            y = add(graph, "Add", y, term, name=f"{node.name}{SCALING}")
        replace(node.outputs[0], y)


def _block(rounding: Rounding) -> tuple[int | None, ...]:
    assert rounding.grid.scaler is not None
    return rounding.grid.scaler.block_shape(tf.TensorShape(rounding.node.inputs[0].shape))


def _layers_that_keep_scales_apart(source: Source) -> set[str]:
    """The products that read a dynamic grid and sum only values with one scale."""
    dynamic = {each.node.outputs[0]: each for each in source.roundings.values() if as_stored(each) is not each}
    found = set()
    for node in source.graph.nodes:
        if isinstance(node.layer, QuantizeWrapper) and (rounding := dynamic.get(node.inputs[0])):
            block = _block(rounding)
            kept = len(block) - 1 if isinstance(node.layer.layer, keras.layers.Dense) else 1
            if block in ((), (1,) * kept + (None,) * (len(block) - kept)):
                found.add(node.name)
    return found


def _integer_convolution(graph: ir.Graph, node: ir.Node, x: ir.Value | None, kernel: ir.Node) -> ir.Value | None:
    """onnxruntime fuses a Conv only with a stored scale for its output. ConvInteger is too slow for groups."""
    values, scale, zero_point = map(array, kernel.inputs)
    if values.dtype != np.int8 or zero_point.any() or node.attributes.get_int("group", 1) > 1:
        return None
    middle = np.uint8(_MIDDLE)
    steps = add(graph, "QuantizeLinear", x, np.float32(1), middle)
    unsigned = values.view(np.uint8) ^ middle
    sums = add(graph, "ConvInteger", steps, unsigned, middle, middle, name=node.name, **node.attributes)
    real = add(graph, "Cast", sums, to=ir.DataType.FLOAT)
    return add(graph, "Mul", real, scale.reshape(-1, *[1] * (values.ndim - 2)), name=f"{node.name}{SCALING}")
