"""Screening and running a GraphDef."""

import functools
import itertools
import re
from collections.abc import Callable, Mapping, Sequence
from typing import TypeAlias

import numpy as np
import tensorflow as tf

from tfquant.errors import TfquantError
from tfquant.loading.registered import tensor_function

GraphDef: TypeAlias = tf.compat.v1.GraphDef
NodeDef: TypeAlias = tf.compat.v1.NodeDef
Rewrites = Mapping[str, Callable[[tf.Operation], "tf.Tensor | None"]]
"""By op type, what builds a replacement for an op's result. It returns None to keep the op."""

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
    with tf.Graph().as_default() as graph:
        tf.import_graph_def(graph_def, name="")
    return graph


def session_for(graph: tf.Graph) -> tf.compat.v1.Session:
    """Runs the graph as it is written: TensorFlow's optimizer would divide by multiplying, which moves ties."""
    config = tf.compat.v1.ConfigProto()
    config.graph_options.rewrite_options.disable_meta_optimizer = True
    config.graph_options.optimizer_options.opt_level = tf.compat.v1.OptimizerOptions.L0
    return tf.compat.v1.Session(graph=graph, config=config)


def runner(graph_def: GraphDef, inputs: Sequence[str], outputs: Sequence[str]) -> Callable[[list], list[np.ndarray]]:
    """`inputs` and `outputs` are node names, or "node:1" for a later output."""
    feeds, fetches = ([tensor_name(name) for name in names] for names in (inputs, outputs))
    session = session_for(imported(graph_def))
    return lambda arrays: session.run(fetches, dict(zip(feeds, arrays, strict=True)))


def tensor_name(name: str) -> str:
    return name if ":" in name else f"{name}:0"


@functools.lru_cache(maxsize=1024)
def _is_pure(op: str) -> bool:
    try:
        return bool(_STRUCTURE.fullmatch(op) or tensor_function(f"tf.raw_ops.{op}"))
    except TfquantError:
        return False


def rewritten(graph_def: GraphDef, rewrites: Rewrites) -> GraphDef:
    """A node that gets a replacement keeps its name, and passes the replacement on."""
    if not any(node.op in rewrites for node in graph_def.node):
        return graph_def
    replacements = {}
    with imported(graph_def).as_default() as graph:
        for op in (op for op in graph.get_operations() if op.type in rewrites):
            with graph.name_scope(f"{op.name}/"):
                replacements[op.name] = rewrites[op.type](op)
    result = graph.as_graph_def()
    for node in result.node:
        if (y := replacements.get(node.name)) is not None:
            node.op, node.input[:] = "Identity", [y.name]
            node.ClearField("attr")
            node.attr["T"].type = y.dtype.as_datatype_enum
    return result
