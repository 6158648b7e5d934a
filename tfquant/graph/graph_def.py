"""Importing, editing and running a TensorFlow GraphDef."""

from collections.abc import Iterable, Sequence
from typing import TypeAlias

import tensorflow as tf

GraphDef: TypeAlias = tf.compat.v1.GraphDef
NodeDef: TypeAlias = tf.compat.v1.NodeDef


def node_of(tensor: str) -> str:
    """The node behind an input such as "conv:1" or "^init"."""
    return tensor.lstrip("^").partition(":")[0]


def tensor_name(name: str) -> str:
    """A node's first output, unless the name gives another."""
    return name if ":" in name else f"{name}:0"


def imported(graph_def: GraphDef) -> tf.Graph:
    """The graph, with its nodes' names as they are."""
    with tf.Graph().as_default() as graph:
        tf.import_graph_def(graph_def, name="")
    return graph


def session_for(graph: tf.Graph) -> tf.compat.v1.Session:
    """Runs the graph as it is written: TensorFlow's optimizer would divide by multiplying, which moves ties."""
    config = tf.compat.v1.ConfigProto()
    config.graph_options.rewrite_options.disable_meta_optimizer = True
    config.graph_options.optimizer_options.opt_level = tf.compat.v1.OptimizerOptions.L0
    return tf.compat.v1.Session(graph=graph, config=config)


def pruned(graph_def: GraphDef, tensors: Iterable[str]) -> GraphDef:
    """Keeps the nodes whose values the tensors depend on. That leaves out assertions."""
    nodes = {node.name: node for node in graph_def.node}
    pending, kept = list(tensors), set()
    while pending:
        if (name := node_of(pending.pop())) not in kept:
            kept.add(name)
            nodes[name].input[:] = [x for x in nodes[name].input if not x.startswith("^")]
            pending += nodes[name].input
    for node in (*graph_def.node, *(node for function in graph_def.library.function for node in function.node_def)):
        if "_lower_using_switch_merge" in node.attr:  # Converters want loops and branches as single nodes.
            node.attr["_lower_using_switch_merge"].b = False
    ordered = (node for node in graph_def.node if node.name in kept)
    return tf.compat.v1.GraphDef(node=ordered, versions=graph_def.versions, library=graph_def.library)


def repeated(op: tf.Operation, inputs: Sequence[tf.Tensor]) -> list[tf.Tensor]:
    """The outputs of a copy of the operation, on other inputs."""
    return op.graph.create_op(op.type, list(inputs), attrs=dict(op.node_def.attr), name=op.name).outputs


class Rewiring:
    """TensorFlow's operations cannot change their inputs. So the changes are noted, and made to a GraphDef."""

    def __init__(self, graph_def: GraphDef) -> None:
        self.graph = imported(graph_def)
        self.ops: list[tf.Operation] = self.graph.get_operations()
        """The original ones, in running order. Only they are rewired."""
        self._tensors: dict[str, str] = {}
        self._edges: dict[tuple[str, int], str] = {}

    def replace(self, old: tf.Tensor, new: tf.Tensor) -> None:
        """What read `old` reads `new`."""
        self._tensors[old.name] = self.current(new)

    def feed(self, op: tf.Operation, index: int, new: tf.Tensor) -> None:
        """Replaces one input of one operation."""
        self._edges[op.name, index] = new.name

    def current(self, x: tf.Tensor) -> str:
        """The name of what stands for the tensor."""
        return self._tensors.get(x.name, x.name)

    def read_by(self, op: tf.Operation) -> list[str]:
        """The names of what the operation now reads."""
        return [self._edges.get((op.name, index), self.current(x)) for index, x in enumerate(op.inputs)]

    def finished(self, kept: Iterable[str]) -> GraphDef:
        """With only what the `kept` tensors need."""
        graph_def = self.graph.as_graph_def()
        nodes = {node.name: node for node in graph_def.node}
        for op in self.ops:
            nodes[op.name].input[:] = [name.removesuffix(":0") for name in self.read_by(op)]
        return pruned(graph_def, kept)
