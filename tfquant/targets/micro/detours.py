"""Other ways to compute an operator, each with the very same integers. `limits` says when they are needed."""

import copy
import math
from collections.abc import Sequence

import numpy as np
from ai_edge_litert import schema_py_generated as schema

from tfquant.exporting.tflite.editor import Op, Operand, Subgraph, constant
from tfquant.exporting.tflite.kernels import PRODUCTS, version_for
from tfquant.exporting.tflite.storage import integers_of, with_integers
from tfquant.runtimes.session import to_integers
from tfquant.targets.micro.rewrites import concatenate
from tfquant.targets.micro.shapes import MOST_AXES, padding_of

_ACTIVATIONS = {
    schema.ActivationFunctionType.RELU: (0, np.inf),
    schema.ActivationFunctionType.RELU_N1_TO_1: (-1, 1),
    schema.ActivationFunctionType.RELU6: (0, 6),
}


def dense_as_convolution(graph: Subgraph, op: Op) -> Operand:
    """A 1×1 convolution over one row."""
    (x, kernel, bias), (y,) = op.inputs, op.outputs
    units, depth = kernel.shape
    rows = math.prod(x.shape) // depth
    filters = with_integers(kernel, integers_of(kernel).reshape(units, 1, 1, depth))
    options = schema.Conv2DOptionsT(schema.Padding.VALID, 1, 1, op.options.fusedActivationFunction)
    inputs = [graph.reshape(x, (1, 1, rows, depth)), filters, bias]
    return graph.reshape(_add(graph, "CONV_2D", inputs, y.reshaped((1, 1, rows, units)), options), y.shape)


def dense_on_rows(graph: Subgraph, op: Op) -> Operand:
    """The kernel takes an input of any shape as rows, so only its result is reshaped."""
    (y,), units = op.outputs, op.inputs[1].shape[0]
    op.options.keepNumDims = False
    rows = graph.add(op.kind, op.inputs, y.reshaped((math.prod(y.shape) // units, units)), op.options, op.version)
    return graph.reshape(rows, y.shape)


def depthwise_as_convolution(graph: Subgraph, op: Op) -> Operand:
    """With one input channel, the two are the same."""
    x, kernel, bias = op.inputs
    filters = with_integers(kernel, integers_of(kernel).transpose(3, 1, 2, 0))
    filters.fields.quantization.quantizedDimension = 0
    options = schema.Conv2DOptionsT()
    for name in vars(options).keys() & vars(op.options).keys():
        setattr(options, name, getattr(op.options, name))
    return _add(graph, "CONV_2D", [x, filters, bias], op.outputs[0], options)


def with_byte_weights(graph: Subgraph, op: Op) -> Operand:
    """The same integers, unpacked."""
    x, kernel, bias = op.inputs
    return _add(
        graph, op.kind, [x, with_integers(kernel, integers_of(kernel), "int8"), bias], op.outputs[0], op.options
    )


def one_convolution_for_each_group(graph: Subgraph, op: Op) -> Operand:
    """Between a slice of the channels and a concatenation."""
    (x, kernel, bias), (y,) = op.inputs, op.outputs
    depth = kernel.shape[-1]
    units = y.shape[-1] * depth // x.shape[-1]
    results = []
    for group in range(x.shape[-1] // depth):
        part = _slice(graph, x, (0, 0, 0, group * depth), (*x.shape[:-1], depth))
        weights = [_some_channels(each, slice(group * units, (group + 1) * units)) for each in (kernel, bias)]
        results.append(_add(graph, op.kind, [part, *weights], y.reshaped((*y.shape[:-1], units)), op.options))
    return concatenate(graph, results, 3)


def row_as_column(graph: Subgraph, op: Op) -> Operand:
    """Time runs along the height, which moves no value."""
    (x, kernel, bias), (y,) = op.inputs, op.outputs

    def upright(shape: Sequence[int]) -> tuple[int, ...]:
        return shape[0], shape[2], 1, shape[3]

    options = copy.copy(op.options)
    options.strideH, options.strideW, options.dilationHFactor = options.strideW, 1, 1
    filters = with_integers(kernel, integers_of(kernel).reshape(upright(kernel.shape)))
    inputs = [graph.reshape(x, upright(x.shape)), filters, bias]
    return graph.reshape(_add(graph, op.kind, inputs, y.reshaped(upright(y.shape)), options), y.shape)


def with_separate_activation(graph: Subgraph, op: Op) -> Operand:
    """A limit that the grid does not set by itself becomes an operator."""
    (y,), limits = op.outputs, _ACTIVATIONS[op.options.fusedActivationFunction]
    grid, ends = y.grid, np.iinfo(y.dtype)
    assert grid
    op.options.fusedActivationFunction = schema.ActivationFunctionType.NONE
    result = graph.add(op.kind, op.inputs, y, op.options, op.version)
    bounds = to_integers(np.array(limits, np.float32), grid._asdict())
    for kind, bound, end in zip(("MAXIMUM", "MINIMUM"), bounds, (ends.min, ends.max), strict=True):
        if bound != end:
            limit = constant(np.array([bound]), f"{y.layer}/limit").quantize(*grid)
            result = _add(graph, kind, [result, limit], y.reshaped(y.shape))
    return result


def transposed_then_cropped(graph: Subgraph, op: Op) -> Operand:
    """The whole result without padding, from a kernel that zeros make large enough."""
    (_, kernel, x, bias), (y,) = op.inputs, op.outputs
    strides = np.array([op.options.strideH, op.options.strideW])
    starts = [max(padding_of(op, axis), 0) // 2 for axis in (1, 2)]
    last_window = (np.array(x.shape[1:3]) - 1) * strides
    reach = np.add(starts, y.shape[1:3]) - last_window
    sizes = np.maximum(np.maximum(kernel.shape[1:3], strides), reach)
    zeros = [(0, 0), *((0, extra) for extra in sizes - kernel.shape[1:3]), (0, 0)]
    filters = with_integers(kernel, np.pad(integers_of(kernel), zeros))
    shape = (y.shape[0], *(last_window + sizes).tolist(), y.shape[3])
    op.options.padding = schema.Padding.VALID
    whole = _add(graph, op.kind, [_indices(shape, y), filters, x, bias], y.reshaped(shape), op.options)
    return whole if shape == y.shape else _slice(graph, whole, (0, *starts, 0), y.shape)


def one_axis_at_a_time(graph: Subgraph, op: Op) -> Operand:
    """Each step moves one axis ahead of others, which is a transposition of four."""
    x, shape = op.inputs[0], op.inputs[0].shape
    order = list(range(len(shape)))
    for place, axis in enumerate(np.asarray(op.inputs[1].data) % len(shape)):
        now = order.index(axis)
        parts = order[:place], order[place:now], [axis], order[now + 1 :]
        done, passed, moved, rest = (math.prod(shape[each] for each in part) for part in parts)
        if passed > 1 and moved > 1:
            inputs = [graph.reshape(x, (done, passed, moved, rest)), _indices((0, 2, 1, 3), x)]
            x = _add(graph, op.kind, inputs, x.reshaped((done, moved, passed, rest)))
        order.insert(place, order.pop(now))
    return graph.reshape(x, op.outputs[0].shape)


def pad_each_axis(graph: Subgraph, op: Op) -> Operand:
    """Each step sees the axes before and after its own as one."""
    x, amounts, *value = op.inputs
    shape = list(x.shape)
    for axis, (before, after) in enumerate(np.asarray(amounts.data).tolist()):
        if before or after:
            outer, inner = math.prod(shape[:axis]), math.prod(shape[axis + 1 :])
            inputs = [graph.reshape(x, (outer, shape[axis], inner)), _indices([(0, 0), (before, after), (0, 0)], x)]
            shape[axis] += before + after
            x = _add(graph, op.kind, [*inputs, *value], x.reshaped((outer, shape[axis], inner)))
    return graph.reshape(x, shape)


def with_leading_axes_merged(graph: Subgraph, op: Op) -> Operand | None:
    """None if an operand is broadcast along only some of them."""
    (y,) = op.outputs
    inner = MOST_AXES - 1
    leading = y.shape[:-inner]
    if any(math.prod(x.shape[:-inner]) not in (1, math.prod(leading)) for x in op.inputs):
        return None

    def merged(shape: Sequence[int]) -> tuple[int, ...]:
        return math.prod(shape[:-inner]), *shape[-inner:]

    inputs = [graph.reshape(x, merged(x.shape)) if len(x.shape) > MOST_AXES else x for x in op.inputs]
    return graph.reshape(graph.add(op.kind, inputs, y.reshaped(merged(y.shape)), op.options, op.version), y.shape)


def _add(graph: Subgraph, kind: str, inputs: list[Operand], y: Operand, options: object = None) -> Operand:
    is_packed = kind in PRODUCTS and inputs[1].dtype == "int4"
    return graph.add(kind, inputs, y, options, PRODUCTS[kind].int4_version if is_packed else version_for(kind, y.dtype))


def _slice(graph: Subgraph, x: Operand, start: Sequence[int], shape: Sequence[int]) -> Operand:
    return _add(graph, "SLICE", [x, _indices(start, x), _indices(shape, x)], x.reshaped(shape))


def _indices(values: Sequence, beside: Operand) -> Operand:
    return constant(np.array(values, np.int32), f"{beside.layer}/indices")


def _some_channels(weight: Operand, channels: slice) -> Operand:
    scale = weight.fields.quantization.scale
    part = constant(np.asarray(weight.data)[channels], weight.fields.name)
    return part.quantize(weight.dtype, scale[channels] if scale.size > 1 else scale)
