"""Reducing a traced graph, which has no loops, to the nodes that inference needs."""

import numpy as np
import tensorflow as tf

from tfquant.graph.graph_def import GraphDef, NodeDef, imported, node_of, session_for, tensor_name
from tfquant.quiet import native_logs_off

_PASSES_ON = ("Identity", "StopGradient", "EnsureShape")


def simplify(graph_def: GraphDef, outputs: list[str]) -> list[str]:
    """Drops identities, assertions and unused nodes, in place. Returns the tensors that `outputs` now are."""
    sources = {node.name: node.input[0] for node in graph_def.node if node.op in _PASSES_ON}

    def source(tensor: str) -> str:
        while node_of(tensor) in sources:
            tensor = sources[node_of(tensor)]
        return tensor.removesuffix(":0")

    for node in graph_def.node:
        node.input[:] = [source(tensor) for tensor in node.input if not tensor.startswith("^")]
        node.ClearField("device")
        for key in [key for key in node.attr if key.startswith("_")]:
            del node.attr[key]
    outputs = [source(tensor) for tensor in outputs]
    _prune(graph_def, outputs)
    return outputs


def fold_constants(graph_def: GraphDef, outputs: list[str]) -> list[str]:
    """Replaces what does not depend on the inputs' values with constants, in place. Returns as `simplify` does."""
    graph = imported(graph_def)
    constant: set[tf.Operation] = set()
    shapes = {}
    for op in graph.get_operations():
        if op.type == "Shape" and op.inputs[0].shape.is_fully_defined():
            shapes[op.outputs[0]] = op.inputs[0].shape.as_list()
            constant.add(op)
        elif op.type != "Placeholder" and all(x.op in constant for x in op.inputs):
            constant.add(op)

    read = [x for op in graph.get_operations() if op not in constant for x in op.inputs]
    read += [graph.get_tensor_by_name(tensor_name(name)) for name in outputs]
    wanted = {x.name.removesuffix(":0"): x for x in read if x.op in constant and x.op.type != "Const"}
    with native_logs_off(), session_for(graph) as session:
        values = session.run(wanted, shapes)
    folded = {name: f"{name.replace(':', '_')}_folded" for name in values}
    for node in graph_def.node:
        node.input[:] = [folded.get(tensor, tensor) for tensor in node.input]
    for name, value in values.items():
        tensor, node = tf.make_tensor_proto(np.asarray(value)), graph_def.node.add(name=folded[name], op="Const")
        node.attr["dtype"].type = tensor.dtype
        node.attr["value"].tensor.CopyFrom(tensor)
    outputs = [folded.get(tensor, tensor) for tensor in outputs]
    _prune(graph_def, outputs)
    return outputs


def _prune(graph_def: GraphDef, outputs: list[str]) -> None:
    """Keeps the inputs and what the outputs depend on, each node after those that it reads."""
    nodes = {node.name: node for node in graph_def.node}
    ordered: dict[str, NodeDef] = {name: node for name, node in nodes.items() if node.op == "Placeholder"}
    pending = [node_of(tensor) for tensor in reversed(outputs)]
    while pending:
        node = nodes[pending[-1]]
        if waiting := [name for name in map(node_of, node.input) if name not in ordered]:
            pending += reversed(waiting)
        else:
            ordered[pending.pop()] = node
    graph_def.CopyFrom(GraphDef(node=ordered.values(), versions=graph_def.versions))
