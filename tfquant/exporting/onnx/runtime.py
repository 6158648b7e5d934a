"""Loading a file in onnxruntime, and seeing what really runs in float there."""

import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir

from tfquant.errors import TfquantError, summary
from tfquant.exporting.job import Artifact, FloatOp, from_integers, to_integers
from tfquant.exporting.onnx.conversion import tidy
from tfquant.exporting.onnx.edits import DQ, RESHAPES, Q

# Session settings for x86, which do not work together. Without VNNI, uint8 × int8 products saturate unless the
# first is on. Without the second, some operations on int8 activations run in float.
EXACT_PRODUCTS, SIGNED_KERNELS = "session.x64quantprecision", "session.qdqisint8allowed"

_NO_ARITHMETIC = {Q, DQ, *RESHAPES, "Shape", "Size", "Cast"}
_INTEGER_RESULTS = {Q, "Shape", "Size", "ArgMax", "ArgMin", "Equal", "Less", "LessOrEqual", "Greater", "GreaterOrEqual"}


def as_artifact(
    model: ir.Model,
    *,
    channels_first: Sequence[str] = (),
    interface: dict[str, dict[str, Any]] | None = None,
    batch_size: int | None = None,
    settings: Sequence[str] = (EXACT_PRODUCTS,),
) -> Artifact:
    """Checks the file and loads it, with the session `settings` on. Nodes are to be named "layer/operation"."""
    import onnxruntime

    ports = interface or {}
    tidy(model)
    proto = ir.to_proto(model)
    proto.graph.ClearField("value_info")  # Edits do not keep the types and shapes of inner tensors up to date.
    for node in model.graph.all_nodes():
        if not node.domain and not onnx.defs.has(node.op_type):
            raise TfquantError(f"{layer_name(node)} uses {node.op_type}, which ONNX does not have. Replace that layer.")
    options = onnxruntime.SessionOptions()
    options.log_severity_level = 4
    # The higher level only changes layouts, for this machine.
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_EXTENDED
    for setting in settings:
        options.add_session_config_entry(setting, "1")
    with tempfile.TemporaryDirectory() as folder:
        options.optimized_model_filepath = str(Path(folder, "optimized.onnx"))
        try:
            content = proto.SerializeToString()
            onnx.checker.check_model(content)
            session = onnxruntime.InferenceSession(content, options, providers=["CPUExecutionProvider"])
        except Exception as error:  # onnxruntime's errors share no base class.
            raise TfquantError(f"The ONNX file does not load: {summary(error)}. Nothing was written.") from error
        optimized = ir.load(options.optimized_model_filepath)
    inputs, outputs = ([str(x.name) for x in side] for side in (model.graph.inputs, model.graph.outputs))

    def run(arrays: list[np.ndarray]) -> list[np.ndarray]:
        feed = {}
        for name, x in zip(inputs, arrays, strict=True):
            x = np.moveaxis(x, -1, 1) if name in channels_first else x
            feed[name] = to_integers(x, ports[name]) if name in ports else x
        results = zip(outputs, session.run(outputs, feed), strict=True)
        return [from_integers(y, ports[name]) if name in ports else y for name, y in results]

    layers = {name: layer_name(node) for node in model.graph if "/" in str(node.name) for name in names_of(node)}

    def layer_of(node: ir.Node) -> str:
        """Fused nodes get new names, which hold the old ones."""
        exact = next((layers[name] for name in names_of(node) if name in layers), None)
        within = (name for name in layers if "/" in name and name in str(node.name))
        return exact or layers.get(max(within, key=len, default=""), layer_name(node))

    float_ops = [FloatOp(layer_of(node), node.op_type) for node in float_nodes(optimized.graph)]
    runtime = f"onnxruntime {onnxruntime.__version__}"
    return Artifact(content, runtime, run, inputs, outputs, float_ops, [], batch_size, ports)


def names_of(node: ir.Node) -> list[str]:
    return [node.name or "", *(y.name or "" for y in node.outputs)]


def float_nodes(graph: ir.Graph) -> list[ir.Node]:
    """Follows float values through the graph, since shape inference does not know onnxruntime's own operators."""
    kinds = (ir.DataType.FLOAT, ir.DataType.FLOAT16, ir.DataType.DOUBLE)
    floats = {x for x in (*graph.inputs, *graph.initializers.values()) if (x.const_value or x).dtype in kinds}
    found = []
    for node in graph:
        if node.op_type.startswith(("QLinear", "QGemm")):
            # QGemm gives floats when it has no output scale.
            floats.update(node.outputs if node.op_type == "QGemm" and len(node.inputs) < 8 else ())
            continue
        values = node.inputs[:1] if node.op_type == "Resize" else node.inputs
        is_float = node.attributes.get_int("to") in kinds if node.op_type == "Cast" else not floats.isdisjoint(values)
        if is_float and node.op_type not in _INTEGER_RESULTS:
            floats.update(node.outputs)
            if node.op_type not in _NO_ARITHMETIC and "Integer" not in node.op_type:
                found.append(node)
    return found


def layer_name(node: ir.Node) -> str:
    return (node.name or "").rpartition("/")[0] or node.name or node.op_type
