"""Screening and importing a GraphDef."""

import functools
import itertools
import re
from typing import TypeAlias

import tensorflow as tf

from tfquant.errors import TfquantError
from tfquant.loading.registered import tensor_function

GraphDef: TypeAlias = tf.compat.v1.GraphDef
NodeDef: TypeAlias = tf.compat.v1.NodeDef
QUANTIZER_SCOPE = "tfquant_quantizer"
"""In the name of every node that rounds a tensor or holds a rounded weight."""

# Not tensor functions, but they only steer values. The functions that they call are screened too.
_STRUCTURE = re.compile(
    r"NoOp|Assert|Switch|Merge|Enter|Exit|NextIteration|LoopCond|(Stateless)?(While|If|Case)|(Stateful)?PartitionedCall"
    r"|(Empty)?Tensor(List|Array)\w*"
)


def node_of(tensor: str) -> str:
    """The node behind an input such as "conv:1" or "^init"."""
    return tensor.lstrip("^").partition(":")[0]


def impure_nodes(graph_def: GraphDef) -> list[NodeDef]:
    """The nodes that may do more than compute tensors. An op that is not known to be harmless counts."""
    functions = graph_def.library.function
    nodes = itertools.chain(graph_def.node, *(function.node_def for function in functions))
    return [node for node in nodes if not _is_pure(node.op)]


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


def tensor_name(name: str) -> str:
    """A node's first output, unless the name gives another."""
    return name if ":" in name else f"{name}:0"


@functools.lru_cache(maxsize=1024)
def _is_pure(op: str) -> bool:
    try:
        return bool(_STRUCTURE.fullmatch(op) or tensor_function(f"tf.raw_ops.{op}"))
    except TfquantError:
        return False
