"""Rewrites of the float graph into operations that round once, where the model does."""

import numpy as np
from ai_edge_litert import schema_py_generated as schema

from tfquant.exporting.tflite.editor import ABSENT, Layout, Op, Operand, Subgraph, constant
from tfquant.exporting.tflite.kernels import PRODUCTS, RESHAPES


def fuse(graph: Subgraph) -> None:
    """Does for the trained constants what the converter does for those that it can see."""
    graph.rewrite(_fold_layout)
    for op in graph.ops:
        _matmul_to_dense(op)
    _reverse_stacks(graph)
    _fuse_prelus(graph)
    _fuse_channels(graph)


def rearranged(x: Operand, layout: Layout) -> Operand:
    """A constant in another layout. It stays the weight that it was."""
    y = constant(layout(np.asarray(x.data)), x.fields.name)
    y.rounding, y.layout = x.rounding, lambda array: layout(x.layout(array))
    return y


def _fold_layout(op: Op) -> Operand | None:
    if op.kind not in (*RESHAPES, "SLICE") or any(x.data is None for x in op.inputs):
        return None
    if op.kind == "SLICE":
        starts = np.asarray(op.inputs[1].data)
        index = tuple(map(slice, starts, starts + op.outputs[0].shape))
        return rearranged(op.inputs[0], lambda array: array[index])
    if op.kind == "TRANSPOSE":
        return rearranged(op.inputs[0], lambda array: array.transpose(op.inputs[1].data))
    return rearranged(op.inputs[0], lambda array: array.reshape(op.outputs[0].shape))


def _matmul_to_dense(op: Op) -> None:
    if (
        op.kind == "BATCH_MATMUL"
        and op.inputs[1].values is not None
        and len(op.inputs[1].shape) == 2
        and not op.options.adjX
    ):
        kernel = op.inputs[1] if op.options.adjY else rearranged(op.inputs[1], np.transpose)
        keeps = len(op.inputs[0].shape) > 2
        options = schema.FullyConnectedOptionsT(keepNumDims=keeps)
        op.become("FULLY_CONNECTED", [op.inputs[0], kernel, ABSENT], options, 5 if keeps else 1)


def _reverse_stacks(graph: Subgraph) -> None:
    """The backward half of a `Bidirectional` stacks its steps and reverses them, which an NPU may not do."""
    producers = graph.producers()
    for op in graph.ops:
        stack = producers.get(op.inputs[0]) if op.kind == "REVERSE_V2" else None
        if stack and stack.kind == "PACK" and np.array_equal(np.asarray(op.inputs[1].data), [stack.options.axis]):
            op.become("PACK", stack.inputs[::-1], stack.options)


def _fuse_prelus(graph: Subgraph) -> None:
    """Keras writes `relu(x) + -alpha * relu(-x)`."""
    producers = graph.producers()

    def source(y: Operand, *kinds: str) -> Operand:
        for kind in kinds:
            y = producers[y].inputs[0] if y in producers and producers[y].kind == kind else ABSENT
        return y

    for op in graph.ops:
        if op.kind == "ADD" and (alpha := source(op.inputs[1], "MUL", "NEG")).rounding:
            x, negated = source(op.inputs[0], "RELU"), source(producers[op.inputs[1]].inputs[1], "RELU", "NEG")
            if x is negated is not ABSENT and not op.options.fusedActivationFunction:
                op.become("PRELU", [x, alpha])
    graph.prune()


def _fuse_channels(graph: Subgraph) -> None:
    """Moves each bias into its product, also from behind a reshape. A float kernel takes a batch norm's factors too."""
    readers, producers = graph.readers(), graph.producers()

    def product_behind(y: Operand, passes: tuple[str, ...]) -> Op | None:
        while (op := producers.get(y)) and len(readers[y]) == 1:
            if op.kind not in passes:
                return op if op.kind in PRODUCTS and not op.options.fusedActivationFunction else None
            y = op.inputs[0]
        return None

    def fuse_one(op: Op) -> Operand | None:
        if op.kind not in ("ADD", "MUL") or (values := op.inputs[1].values) is None:
            return None
        result, operand = op.inputs
        role = operand.rounding and operand.rounding.quantizer.role
        # Any constant but a trained bias is one for each channel only while the channels stay on the last axis.
        passes = RESHAPES if role == "bias" else ("RESHAPE", "SQUEEZE")
        if role == "weight" or not (product := product_behind(result, (*passes, "BATCH_TO_SPACE_ND"))):
            return None
        where, kernel = PRODUCTS[product.kind], product.inputs[1]
        bias, channels = next(iter(product.inputs[where.bias :]), ABSENT), kernel.shape[where.axis]
        is_last = operand.shape[-1:] == result.shape[-1:] == (channels,) and result.shape == op.outputs[0].shape
        if values.size != channels or not (role or is_last) or bias.data is None:
            return None
        values, old = values.ravel(), np.zeros(channels, np.float32) if bias is ABSENT else bias.data
        if op.kind == "MUL":
            if kernel.rounding or kernel.values is None:
                return None
            factors = values.reshape(-1, *[1] * (len(kernel.shape) - where.axis - 1))
            product.inputs[1] = constant(np.multiply(kernel.values, factors, order="C"), kernel.fields.name)
        new = old * values if op.kind == "MUL" else old + values
        product.inputs[where.bias :] = [constant(new, operand.fields.name)]
        product.options.fusedActivationFunction = op.options.fusedActivationFunction
        readers[result] = readers[op.outputs[0]]
        return result

    graph.rewrite(fuse_one)


def merge_reshapes(graph: Subgraph) -> None:
    """Markers keep the converter from this. Each reshape copies its tensor on a microcontroller."""
    producers = graph.producers()

    def merge(op: Op) -> Operand | None:
        if op.kind != "RESHAPE":
            return None
        if (before := producers.get(op.inputs[0])) and before.kind == "RESHAPE":
            op.inputs[0] = before.inputs[0]
        x, y = op.inputs[0], op.outputs[0]
        return x if x.is_static and x.shape == y.signature and y not in graph.outputs else None

    graph.rewrite(merge)
    graph.prune()


def pool_to_convolution(op: Op) -> None:
    """Makes an average pool without padding a depthwise convolution, whose output may have a grid of its own."""
    pool = op.options
    ones = np.ones((1, pool.filterHeight, pool.filterWidth, op.inputs[0].shape[-1]), np.int8)
    kernel = constant(ones, f"{op.layers[0]}/kernel").quantize("int8", 1 / (pool.filterHeight * pool.filterWidth))
    options = schema.DepthwiseConv2DOptionsT(pool.padding, pool.strideW, pool.strideH, 1, pool.fusedActivationFunction)
    op.become("DEPTHWISE_CONV_2D", [op.inputs[0], kernel], options)
