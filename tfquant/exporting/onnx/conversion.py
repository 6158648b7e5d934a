"""From a frozen TensorFlow graph to ONNX, through tf2onnx.

Its optimizers copy and rescan the graph after each change, so the passes here take their place.
"""

from collections.abc import Mapping, Sequence

import numpy as np
import onnx
import onnx_ir as ir
import tensorflow as tf
from onnx_ir.passes import common

from tfquant.errors import TfquantError, summary
from tfquant.exporting.onnx.edits import DQ, SIZES, add, append, constant, find, producer, replace, rewire, sizes
from tfquant.exporting.onnx.folding import fix_reshapes, fold_constants
from tfquant.exporting.onnx.layout import cancel_transposes
from tfquant.exporting.onnx.substitutes import unpack_onnx_ops
from tfquant.quiet import native_logs_off

DEFAULT_OPSET = 17
"""Also the highest that tf2onnx is asked for, so that the passes meet each operator in one form."""

HIGHEST_OPSET = 23


def convert(
    graph_def: tf.compat.v1.GraphDef,
    inputs: Mapping[str, str],
    outputs: Mapping[str, str],
    opset: int,
    channels_first: Sequence[str] = (),
    weights: Mapping[str, np.ndarray] | None = None,
) -> ir.Model:
    """`inputs` and `outputs` map the graph's tensors to their names in the file. `weights` fill other placeholders."""
    try:
        model = _through_tf2onnx(graph_def, list(inputs), list(outputs), min(opset, DEFAULT_OPSET), channels_first)
    except Exception as error:  # tf2onnx raises whatever its handlers run into.
        raise TfquantError(f"tf2onnx cannot convert the model: {summary(error)}. Replace that operation.") from error
    graph, weights = model.graph, weights or {}
    unpack_onnx_ops(model)
    for node in graph.all_nodes():
        if node.op_type == "Identity":  # tf2onnx retypes some nodes, and leaves them their other inputs.
            node.resize_inputs(1)
    tidy(model)
    for x in graph.inputs:
        if x.name and x.name in weights:
            replace(x, constant(graph, weights[x.name]))
    graph.inputs[:] = [x for x in graph.inputs if x.name not in weights]
    for step in fold_constants, fix_reshapes, cancel_transposes, _pool_means, _mend_operators, _mend_for_openvino:
        step(graph)
    tidy(model)
    fold_constants(graph)
    common.DeduplicateInitializersPass()(model)

    ports = [*graph.inputs[: len(inputs)], *graph.outputs]
    for x, name in zip(ports, [*inputs.values(), *outputs.values()], strict=True):
        _label(x, name)
    _set_opset(model, opset)
    model.producer_name, model.producer_version, graph.doc_string = "tfquant", None, None
    return model


def tidy(model: ir.Model) -> None:
    """Sorts the nodes, and drops what has no effect."""
    model.graph.sort()
    for step in common.IdentityEliminationPass, common.RemoveUnusedNodesPass, common.RemoveUnusedOpsetsPass:
        step()(model)


def _through_tf2onnx(
    graph_def: tf.compat.v1.GraphDef, inputs: list[str], outputs: list[str], opset: int, channels_first: Sequence[str]
) -> ir.Model:
    """Each tensor keeps the shape that TensorFlow knows for it."""
    from tf2onnx import tf_loader, tfonnx
    from tf2onnx.optimizer.einsum_optimizer import EinsumOptimizer

    with tf.Graph().as_default() as graph:
        with native_logs_off():
            optimized = tf_loader.tf_optimize(inputs, outputs, graph_def)
        tf.import_graph_def(optimized, name="")
        converted = tfonnx.process_tf_graph(
            graph, True, opset=opset, input_names=inputs, output_names=outputs, inputs_as_nchw=list(channels_first)
        )
    if any(node.type == "Einsum" for node in converted.get_nodes()):
        converted = EinsumOptimizer().optimize(converted, 0)  # As matrix products, which have integer kernels.
    model = ir.from_proto(converted.make_model(""))
    for x in filter(lambda x: x.name, [*model.graph.inputs, *(y for node in model.graph for y in node.outputs)]):
        if (shape := converted.get_shape(x.name)) is not None:
            x.meta[SIZES] = [-1 if size is None else int(size) for size in shape]
    return model


def _label(x: ir.Value, name: str) -> None:
    x.name, x.shape = name, x.shape and x.shape.copy()
    for axis in range(len(x.shape or ())):
        if x.shape and x.shape.is_dynamic(axis):
            x.shape[axis] = "batch" if axis == 0 and x.is_graph_input() else f"{name}_{axis}"


def _pool_means(graph: ir.Graph) -> None:
    """Makes a mean over all positions a global pool, which has an integer kernel."""
    for node in find(graph, "ReduceMean"):
        x, axes = node.inputs[0], list(node.attributes.get_ints("axes", ()))
        rank, keeps = len(sizes(x) or ()), node.attributes.get_int("keepdims", 1)
        is_last = axes == list(range(1, rank - 1)) and producer(x, DQ)
        if not axes or not (is_last or (axes == list(range(2, rank)) and (rank > 3 or producer(x, DQ)))):
            continue
        x = add(graph, "Transpose", x, perm=[0, rank - 1, *axes]) if is_last else x
        y = add(graph, "GlobalAveragePool", x, name=node.name)
        if keeps and is_last:
            y = add(graph, "Transpose", y, perm=[0, *range(2, rank), 1])
        replace(node.outputs[0], y if keeps else add(graph, "Flatten", y))


def _mend_operators(graph: ir.Graph) -> None:
    for node in find(graph, "Erfc"):  # Exact GELU uses it. ONNX lacks it, and tf2onnx copies it over as it is.
        erf = add(graph, "Erf", node.inputs[0], name=node.name)
        replace(node.outputs[0], add(graph, "Sub", np.float32(1), erf, name=f"{node.name}_complement"))
    for node in find(graph, "EyeLike"):  # onnxruntime has it for few types.
        if "dtype" in node.attributes:
            append(node.outputs[0], "Cast", to=node.attributes.pop("dtype").as_int())
    for node in find(graph, "Conv"):  # onnxruntime has no automatic padding with dilation, whose stride is always 1.
        rates = np.array(node.attributes.get_ints("dilations", (1,)))
        if node.attributes.get_string("auto_pad") == "SAME_UPPER" and rates.max() > 1:
            widths = rates * (np.array(node.attributes.get_ints("kernel_shape")) - 1)
            node.attributes.add(ir.AttrInt64s("pads", np.concatenate([widths // 2, widths - widths // 2]).tolist()))
            del node.attributes["auto_pad"]
    for node in find(graph, "ConvTranspose"):  # tf2onnx writes an output padding as negative pads.
        pads = np.reshape(node.attributes.get_ints("pads", ()), (2, -1))
        if (pads < 0).any():
            node.attributes.add(ir.AttrInt64s("output_padding", np.maximum(-pads.sum(0), 0).tolist()))
            node.attributes.add(ir.AttrInt64s("pads", np.maximum(pads, 0).ravel().tolist()))


def _mend_for_openvino(graph: ir.Graph) -> None:
    for node in find(graph, "Loop"):  # It refuses a body that returns one of its inputs as it is.
        body = node.attributes["body"].as_graph()
        body.outputs[:] = [add(body, "Identity", x) if x.is_graph_input() else x for x in body.outputs]
    # It would fuse the factors into the reduction, along the wrong axis.
    for node in find(graph, "ReduceMean", "ReduceMax"):
        y, axes = node.outputs[0], node.attributes.get_ints("axes", ())
        if len(sizes(y) or ()) == 2 and axes and 0 not in axes and any(use.node.op_type == "Mul" for use in y.uses()):
            node.attributes.add(ir.AttrInt64("keepdims", 1))
            append(y, "Flatten")


def _set_opset(model: ir.Model, opset: int) -> None:
    """Mends the operators whose form has changed since `DEFAULT_OPSET`. ONNX's own converter copies every weight."""
    for node in model.graph.all_nodes():
        graph, attributes = node.graph, node.attributes
        assert graph is not None
        if opset >= 18 and node.op_type.startswith("Reduce") and "axes" in attributes:
            rewire(node, node.inputs[0], np.array(attributes.pop("axes").as_ints(), np.int64))
        elif opset >= 18 and node.op_type == "Split" and len(node.inputs) == 1:
            attributes.add(ir.AttrInt64("num_outputs", len(node.outputs)))
        elif opset >= 20 and node.op_type == "DFT":
            rewire(node, node.inputs[0], None, np.int64(attributes.pop("axis").as_int()))
        if node.domain:
            model.opset_imports.setdefault(node.domain, 2 if node.domain == "ai.onnx.ml" else 1)
    model.opset_imports[""] = opset
    model.ir_version = onnx.helper.find_min_ir_version_for([onnx.helper.make_opsetid("", opset)])
