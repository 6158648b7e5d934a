"""Edits that spare onnxruntime calls. For one token at a time, each costs as much as a small product."""

from collections import defaultdict

import numpy as np
import onnx_ir as ir

from tfquant.exporting.onnx.edits import DQ, SIZES, add, array, find, is_constant, producer, replace, rewire, sizes


def drop_reshapes(graph: ir.Graph) -> None:
    """TensorFlow flattens the tokens for each product, and restores them after it. MatMul needs neither."""
    for node in find(graph, "Reshape"):
        copies_sizes = is_constant(node.inputs[1]) and not array(node.inputs[1]).all()
        if (earlier := producer(node.inputs[0], "Reshape")) and not copies_sizes:
            rewire(node, earlier.inputs[0], node.inputs[1])
    for node in find(graph, "MatMul"):
        flat = producer(node.inputs[0], "Reshape")
        is_kernel = producer(node.inputs[1], DQ) and len(sizes(node.inputs[0]) or ()) == 2
        is_restored = all(use.node.op_type == "Reshape" for use in node.outputs[0].uses())
        if flat and is_kernel and is_restored and _width(flat.inputs[0]) == (sizes(node.inputs[0]) or [])[-1]:
            rewire(node, flat.inputs[0], node.inputs[1])
            node.outputs[0].meta[SIZES] = [-1, *(sizes(node.outputs[0]) or ())]
    for node in find(graph, "Reshape"):
        if _width(node.inputs[0]) and _width(node.inputs[0]) == _width(node.outputs[0]):
            replace(node.outputs[0], node.inputs[0])


def join_products(graph: ir.Graph) -> None:
    """Kernels in groups that read one input, such as those for queries, keys and values, become one."""
    siblings = defaultdict(list)
    for node in find(graph, "MatMul"):
        kernel = producer(node.inputs[1], DQ)
        if kernel and all(map(is_constant, kernel.inputs)) and (size := kernel.attributes.get_int("block_size")):
            siblings[node.inputs[0], size, array(kernel.inputs[0]).dtype].append((node, kernel))
    for (x, size, _), pairs in siblings.items():
        if len(pairs) < 2 or any(kernel.attributes.get_int("axis") != 0 for _, kernel in pairs):
            continue
        parts = [list(map(array, kernel.inputs)) for _, kernel in pairs]
        joined = add(
            graph, DQ, *(np.concatenate(each, 1) for each in zip(*parts, strict=True)), axis=0, block_size=size
        )
        name = pairs[0][0].name
        y = add(graph, "MatMul", x, joined, name=name)
        split = ir.node("Split", [], {"axis": -1}, num_outputs=len(pairs), graph=graph, name=name)
        rewire(split, y, [values.shape[1] for values, *_ in parts])
        for (node, _), part in zip(pairs, split.outputs, strict=True):
            replace(node.outputs[0], part)


def spell_rms_norms(graph: ir.Graph) -> None:
    """onnxruntime has one kernel for `x / sqrt(mean(x²) + ε) * gain`, if it is written in just that way."""
    for node in find(graph, "Reciprocal"):
        root = producer(node.inputs[0], "Sqrt")
        first = _only_product(node)
        second = first and _only_product(first)
        if not (root and first and second):
            continue
        factors = [x for x in (*first.inputs, *second.inputs) if x not in (node.outputs[0], first.outputs[0])]
        x, gain = sorted(factors, key=is_constant)
        if is_constant(gain) and array(gain).ndim == 1:
            normalized = add(graph, "Div", x, root.outputs[0], name=first.name)
            replace(second.outputs[0], add(graph, "Mul", normalized, gain, name=second.name))


def _only_product(node: ir.Node) -> ir.Node | None:
    uses = node.outputs[0].uses()
    return next((use.node for use in uses if len(uses) == 1 and use.node.op_type == "Mul"), None)


def _width(x: ir.Value | None) -> int | None:
    """That of a tensor with a row for each token of each sample."""
    shape = sizes(x) or []
    return shape[2] if len(shape) == 3 and shape[:2] == [-1, -1] and shape[2] > 0 else None
