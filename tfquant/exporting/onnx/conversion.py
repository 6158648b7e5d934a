"""From a frozen TensorFlow graph to ONNX, through tf2onnx."""

import contextlib
import itertools
import logging
from collections.abc import Iterator, Mapping, Sequence

import numpy as np
import onnx
import onnx_ir as ir
import tensorflow as tf
from onnx_ir.passes import common

from tfquant.errors import TfquantError, summary
from tfquant.exporting.onnx.edits import DQ, add, find, producer, replace

DEFAULT_OPSET = 17
"""Also the highest that tf2onnx is asked for: at 18 it leaves global pools as means, which have no integer kernel."""

HIGHEST_OPSET = 23


def convert(
    graph_def: tf.compat.v1.GraphDef,
    inputs: Mapping[str, str],
    outputs: Mapping[str, str],
    opset: int,
    channels_first: Sequence[str] = (),
) -> ir.Model:
    """`inputs` and `outputs` map the graph's tensors to their names in the file."""
    import tf2onnx

    try:
        with _quiet():
            proto, _ = tf2onnx.convert.from_graph_def(
                graph_def,
                input_names=list(inputs),
                output_names=list(outputs),
                opset=min(opset, DEFAULT_OPSET),
                inputs_as_nchw=list(channels_first) or None,
                tensors_to_rename={**inputs, **outputs},
            )
        model = ir.from_proto(proto)
        _replace_erfc(model.graph)
        _pool_means(model)
        tidy(model)
        if opset > DEFAULT_OPSET:
            model = ir.from_proto(onnx.version_converter.convert_version(ir.to_proto(model), opset))
    except Exception as error:  # tf2onnx raises whatever its handlers run into.
        raise TfquantError(f"tf2onnx cannot convert the model: {summary(error)}. Replace that operation.") from error
    model.ir_version = onnx.helper.find_min_ir_version_for([onnx.helper.make_opsetid("", opset)])
    model.producer_name, model.producer_version, model.graph.doc_string = "tfquant", None, None
    for x in (*model.graph.inputs, *model.graph.outputs):
        names = ("batch" if axis == 0 and x.is_graph_input() else f"{x.name}_{axis}" for axis in itertools.count())
        x.shape = x.shape and ir.Shape(
            size if isinstance(size, int) else name for size, name in zip(x.shape, names, strict=False)
        )
    return model


def tidy(model: ir.Model) -> None:
    """Sorts the nodes, and drops what has no effect."""
    model.graph.sort()
    for step in common.IdentityEliminationPass, common.RemoveUnusedNodesPass, common.RemoveUnusedOpsetsPass:
        step()(model)


def _replace_erfc(graph: ir.Graph) -> None:
    """Exact GELU uses Erfc, which ONNX lacks and tf2onnx copies over as it is."""
    for node in find(graph, "Erfc"):
        erf = add(graph, "Erf", node.inputs[0], name=node.name)
        replace(node.outputs[0], add(graph, "Sub", np.float32(1), erf, name=f"{node.name}_complement"))


def _pool_means(model: ir.Model) -> None:
    """Makes a mean over the axes between batch and channels a global pool, which has an integer kernel."""
    graph = model.graph
    means = [node for node in find(graph, "ReduceMean") if producer(node.inputs[0], DQ)]
    if means:
        graph.sort()
        common.ShapeInferencePass(check_type=False, strict_mode=False)(model)
    for node in means:
        rank = len((node.inputs[0] and node.inputs[0].shape) or ())
        inner = tuple(range(1, rank - 1))
        if inner and node.attributes.get_ints("axes") == inner:
            x = add(graph, "Transpose", node.inputs[0], perm=[0, rank - 1, *inner])
            pooled = add(graph, "GlobalAveragePool", x, name=node.name)
            if node.attributes.get_int("keepdims", 1):
                replace(node.outputs[0], add(graph, "Transpose", pooled, perm=[0, *range(2, rank), 1]))
            else:
                replace(node.outputs[0], add(graph, "Flatten", pooled))


@contextlib.contextmanager
def _quiet() -> Iterator[None]:
    """tf2onnx logs its failures and goes on. The file is checked afterwards, which says more."""
    levels = {logger: logger.level for logger in map(logging.getLogger, ("tf2onnx", "tensorflow"))}
    for logger in levels:
        logger.setLevel(logging.CRITICAL)
    try:
        yield
    finally:
        for logger, level in levels.items():
            logger.setLevel(level)
