"""Screening a GraphDef."""

import functools
import itertools
import re

from tfquant.errors import TfquantError
from tfquant.graph.graph_def import GraphDef, NodeDef
from tfquant.loading.registered import tensor_function

QUANTIZER_SCOPE = "tfquant_quantizer"
"""In the name of every node that rounds a tensor or holds a rounded weight."""

# Not tensor functions, but they only steer values. The functions that they call are screened too.
_STRUCTURE = re.compile(
    r"NoOp|Assert|Switch|Merge|Enter|Exit|NextIteration|LoopCond|(Stateless)?(While|If|Case)|(Stateful)?PartitionedCall"
    r"|(Empty)?Tensor(List|Array)\w*"
)


def impure_nodes(graph_def: GraphDef) -> list[NodeDef]:
    """The nodes that may do more than compute tensors. An op that is not known to be harmless counts."""
    functions = graph_def.library.function
    nodes = itertools.chain(graph_def.node, *(function.node_def for function in functions))
    return [node for node in nodes if not _is_pure(node.op)]


@functools.lru_cache(maxsize=1024)
def _is_pure(op: str) -> bool:
    try:
        return bool(_STRUCTURE.fullmatch(op) or tensor_function(f"tf.raw_ops.{op}"))
    except TfquantError:
        return False
