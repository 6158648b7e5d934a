"""Shorthands for editing an `onnx_ir` graph. What an edit leaves unread is removed, so `uses()` stays true."""

from collections.abc import Collection, Iterator

import numpy as np
import onnx_ir as ir

Operand = ir.Value | np.ndarray | np.generic | list[int] | None
"""A tensor, or the values of a new constant."""

Q, DQ = "QuantizeLinear", "DequantizeLinear"
SIZES = "sizes"
RESHAPES = ("Reshape", "Transpose", "Squeeze", "Unsqueeze", "Flatten", "Identity")


def find(graph: ir.Graph, *op_types: str) -> Iterator[ir.Node]:
    """Skips the nodes that are added or removed meanwhile. New nodes come last until `graph.sort()`."""
    return (node for node in list(graph) if node.op_type in op_types and node.graph is graph)


def producer(x: ir.Value | None, *op_types: str) -> ir.Node | None:
    """The node that makes `x`, if it is of one of these types."""
    node = x.producer() if x else None
    return node if node and node.op_type in op_types else None


def readers(x: ir.Value | None) -> list[ir.Node | None]:
    """The nodes that need more of a tensor than its shape. None stands for the graph's output."""
    return [*(node for node, _ in x.uses() if node.op_type != "Shape"), *[None] * x.is_graph_output()] if x else []


def is_constant(x: ir.Value | None) -> bool:
    """Whether the file holds its values."""
    return x is not None and x.const_value is not None


def array(x: ir.Value | None) -> np.ndarray:
    """A constant's values. For any other tensor, an empty array."""
    return x.const_value.numpy() if x and x.const_value is not None else np.empty(0)


def sizes(x: ir.Value | None) -> list[int] | None:
    """A tensor's shape, with -1 for an open size. None if its rank is unknown, as for most that an edit has added."""
    return None if x is None else list(x.const_value.shape.numpy()) if x.const_value is not None else x.meta.get(SIZES)


def constant(graph: ir.Graph, values: Operand) -> ir.Value:
    """Adds an initializer."""
    x = ir.Value(const_value=ir.tensor(np.asarray(values)))
    x.name = f"constant_{id(x)}"
    graph.register_initializer(x)
    return x


def add(graph: ir.Graph, op_type: str, *inputs: Operand, name: str | None = "", **attributes: object) -> ir.Value:
    """Attributes that are None are left out."""
    node = ir.node(op_type, [], attributes, graph=graph, name=name)
    rewire(node, *inputs)
    return node.outputs[0]


def rewire(node: ir.Node, *inputs: Operand) -> None:
    """Gives a node other inputs."""
    assert node.graph is not None
    earlier = node.inputs
    node.resize_inputs(len(inputs))
    for index, x in enumerate(inputs):
        node.replace_input_with(index, x if isinstance(x, ir.Value | None) else constant(node.graph, x))
    _prune(*earlier)


def append(x: ir.Value, op_type: str, *inputs: Operand, name: str | None = "", **attributes: object) -> ir.Value:
    """Puts a node between a tensor and all that read it."""
    assert x.graph is not None
    uses = x.uses()
    y = add(x.graph, op_type, x, *inputs, name=name, **attributes)
    replace(x, y, uses)
    return y


def replace(old: ir.Value, new: ir.Value | None, uses: Collection[tuple[ir.Node, int]] | None = None) -> None:
    """What read `old` reads `new`, as a graph's output too."""
    for node, index in old.uses() if uses is None else uses:
        node.replace_input_with(index, new)
    if new and uses is None and new.meta.get(SIZES) is None:
        new.meta[SIZES] = sizes(old)
    if old.is_graph_output():
        replace_output(old, new)
    _prune(old)


def replace_output(old: ir.Value, new: ir.Value | None) -> None:
    """Gives `new` the place, name, type and shape of a graph's output."""
    graph = old.graph
    assert graph is not None
    if not new or not new.producer() or new.is_graph_output():
        new = add(graph, "Identity", new)
    graph.outputs[:] = [new if x is old else x for x in graph.outputs]
    new.name, old.name, new.type, new.shape = old.name, new.name, old.type, old.shape
    _prune(old)


def _prune(*tensors: ir.Value | None) -> None:
    pending = list(tensors)
    while pending:
        node = x.producer() if (x := pending.pop()) else None
        if node and node.graph is not None and not any(y.uses() or y.is_graph_output() for y in node.outputs):
            pending += node.inputs
            node.graph.remove(node, safe=True)
