"""Keras has the channels last and ONNX has them first, so tf2onnx puts each convolution between two transposes.

One sweep moves each of those transposes down the graph, until it meets the next one and both vanish.
"""

from collections.abc import Sequence

import numpy as np
import onnx_ir as ir

from tfquant.exporting.onnx.edits import DQ, SIZES, Q, add, append, array, is_constant, producer, replace, rewire, sizes

_UNARY = {
    *("Abs", "Cast", "Ceil", "Clip", "Cos", "Elu", "Erf", "Exp", "Floor", "HardSigmoid", "HardSwish", "LeakyRelu"),
    *("Log", "Neg", "Not", "Reciprocal", "Relu", "Round", "Selu", "Sigmoid", "Sign", "Sin", "Softplus", "Softsign"),
    *("Sqrt", "Tanh", Q, DQ),
}
_BROADCASTING = {
    *("Add", "And", "Div", "Equal", "Greater", "GreaterOrEqual", "Less", "LessOrEqual", "Max", "Min", "Mul", "Or"),
    *("Pow", "PRelu", "Sub", "Sum", "Where"),
}
_REDUCTIONS = {"ReduceMax", "ReduceMean", "ReduceMin", "ReduceProd", "ReduceSum"}

Order = list[int]
"""The `perm` of a Transpose."""


def cancel_transposes(graph: ir.Graph) -> None:
    """Keeps tensors channels-first from one convolution to the next."""
    turned: dict[tuple[ir.Value | None, int], ir.Value] = {}

    def channels_first(x: ir.Value | None, order: Order) -> ir.Value | None:
        """An operand in the layout that `order` starts from."""
        if (transpose := producer(x, "Transpose")) and _order(transpose) == order:
            return transpose.inputs[0]
        shape = sizes(x) or []
        if set(shape) <= {1} and len(shape) < len(order):
            return x
        if (x, len(order)) not in turned:
            missing = list(range(len(order) - len(shape)))
            whole = add(graph, "Unsqueeze", x, missing) if missing else x
            turned[x, len(order)] = add(graph, "Transpose", whole, perm=np.argsort(order).tolist())
        return turned[x, len(order)]

    for node in list(graph):
        if node.graph is None:
            continue
        operands = node.inputs if node.op_type in (*_BROADCASTING, "Concat") else node.inputs[:1]
        orders = [_order(transpose) for x in operands if (transpose := producer(x, "Transpose"))]
        if orders and node.op_type == "Transpose":
            _merge(node, orders[0])
        elif order := next((order for order in orders if order == [0, *range(2, len(order)), 1]), None):
            fits = all((shape := sizes(x)) is not None and len(shape) <= len(order) for x in operands)
            if fits and (later := _adapt(node, order)) is not None:
                rewire(node, *(channels_first(x, order) for x in operands), *node.inputs[len(operands) :])
                for y in node.outputs if later != sorted(later) else ():
                    _transpose_after(y, later)


def _order(transpose: ir.Node) -> Order:
    return list(transpose.attributes.get_ints("perm", ()))


def _merge(second: ir.Node, first: Order) -> None:
    transpose = producer(second.inputs[0], "Transpose")
    if transpose and first and (order := [first[axis] for axis in _order(second)]):
        rewire(second, transpose.inputs[0])
        second.attributes.add(ir.AttrInt64s("perm", order))
        if order == sorted(order):
            replace(second.outputs[0], second.inputs[0])


def _transpose_after(y: ir.Value, order: Order) -> None:
    shape = append(y, "Transpose", perm=order).meta[SIZES] = sizes(y)
    y.meta[SIZES] = shape and [shape[axis] for axis in np.argsort(order)]


def _adapt(node: ir.Node, order: Order) -> Order | None:
    """Changes a node's axes to put it before a transpose. Returns the transpose to follow it, or None."""
    kind, back, arguments = node.op_type, np.argsort(order), [x for x in node.inputs[1:] if x]
    if kind in (Q, DQ) and array(arguments[0]).size != 1:
        return None
    if kind in _UNARY or kind in _BROADCASTING:
        return order
    if kind in ("Concat", "Split"):
        node.attributes.add(ir.AttrInt64("axis", order[node.attributes.get_int("axis", 0)]))
        return order
    if kind == "Shape":
        append(node.outputs[0], "Gather", order, name=node.name)
        return []
    if kind == "Slice" and len(arguments) > 2 and is_constant(arguments[2]):
        axes = array(arguments[2])
        rewire(node, *node.inputs[:3], np.array(order, axes.dtype)[axes], *node.inputs[4:])
        return order
    if arguments and not is_constant(arguments[0]):
        return None
    given = array(arguments[0]) if arguments else np.array(node.attributes.get_ints("axes", ()), int)
    if kind in ("Pad", "Tile") and len(arguments) < 3:
        rewire(node, node.inputs[0], given.reshape(-1, len(order))[:, back].ravel(), *node.inputs[2:])
        return order
    if kind == "Unsqueeze" and given.size == 1 and 0 < (axis := int(given[0]) % (len(order) + 1)) < len(order):
        rewire(node, node.inputs[0], [axis + 1])
        return [0, *range(2, len(order) + 1), 1]
    if kind in (*_REDUCTIONS, "Squeeze") and given.size:
        gone = sorted(order[axis] for axis in given)
        if arguments:
            rewire(node, node.inputs[0], gone)
        else:
            node.attributes.add(ir.AttrInt64s("axes", gone))
        keeps = node.attributes.get_int("keepdims", 1)
        return order if kind != "Squeeze" and keeps else _without(order, gone)
    return None


def _without(order: Order, axes: Sequence[int]) -> Order:
    kept = [axis for axis in order if axis not in axes]
    return [sorted(kept).index(axis) for axis in kept]
