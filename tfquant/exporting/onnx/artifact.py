"""Loading a file in onnxruntime, and seeing what really runs in float there."""

import hashlib
import re
from pathlib import Path

import numpy as np
import onnx
import onnx_ir as ir

from tfquant.errors import TfquantError, summary
from tfquant.exporting.job import MAX_FILE_BYTES, Artifact, FloatOp
from tfquant.exporting.onnx.conversion import tidy
from tfquant.exporting.onnx.edits import DQ, RESHAPES, Q, array
from tfquant.exporting.onnx.releases import oldest_release
from tfquant.files import scratch_folder
from tfquant.memory import release_memory
from tfquant.runtimes.onnxruntime import open_onnx
from tfquant.runtimes.session import METADATA_KEY, Metadata

SCALING = "Scaling"
"""In the name of a node that only computes or applies a scale, which an integer kernel would hide."""

_NO_ARITHMETIC = {Q, DQ, *RESHAPES, "Shape", "Size", "Cast", "ReorderInput", "ReorderOutput"}
_INTEGER_RESULTS = {Q, "Shape", "Size", "ArgMax", "ArgMin", "Equal", "Less", "LessOrEqual", "Greater", "GreaterOrEqual"}
# Far more than the nodes of any graph take.
_ROOM_FOR_NODES = 2**26
# In bytes. Shape inference reads such tensors, so they stay in the graph's file.
_SMALL_TENSOR = 1024
_KEY = re.compile(r"/[A-Za-z0-9]+_\d+|(?<![A-Za-z0-9])t\d+")


def as_artifact(model: ir.Model, metadata: Metadata, setting: str | None = None, stem: str = "model") -> Artifact:
    """Loads the file in a default session, or with one `setting` on. Nodes are to be named "layer/operation".

    Weights that the file cannot hold go into a second one, which is named after its `stem`.
    """
    import onnxruntime

    model.metadata_props[METADATA_KEY] = metadata.to_json()
    tidy(model)
    for node in model.graph.all_nodes():
        if not node.domain and not onnx.defs.has(node.op_type, model.opset_imports[""]):
            raise TfquantError(
                f"{layer_name(node)} uses {node.op_type}, which ONNX does not have at this opset or for these inputs. "
                "Move it out of the model, or write it with other operations."
            )
    layers = {name: layer_name(node) for node in model.graph for name in _keys(node) if "/" in str(node.name)}
    options = onnxruntime.SessionOptions()
    with scratch_folder() as folder:
        path = written = folder / f"{stem}.onnx"
        if setting:  # The one that imitates VNNI fails on a kernel with two readers, so it gets a copy for each.
            options.add_session_config_entry(setting, "1")
            _save(model, path := folder / f"{stem}.unshared")
        _share_equal_weights(model)
        data = _save(model, written)
        release_memory(written.stat().st_size)
        # These options only have the session write down what it made of the graph.
        options.optimized_model_filepath = str(folder / f"{stem}.optimized")
        options.add_session_config_entry("session.optimized_model_external_initializers_file_name", f"{stem}.weights")
        try:
            session = open_onnx(path, options)
        except Exception as error:  # onnxruntime's errors share no base class.
            layer = next((layers[key] for key in _KEY.findall(str(error)) if key in layers), "that operation")
            raise TfquantError(f"The ONNX file does not load: {summary(error)}. Replace {layer}.") from error
        optimized = ir.load(options.optimized_model_filepath, "protobuf")
        content, others = written.read_bytes(), {data.name: data.read_bytes()} if data else {}
    float_ops = [
        FloatOp(next((layers[key] for key in _keys(node) if key in layers), layer_name(node)), node.op_type)
        for node in float_nodes(optimized.graph)
    ]
    return Artifact(content, session, float_ops, others=others, needs={"onnxruntime": oldest_release(model)})


def names_of(node: ir.Node) -> list[str]:
    """The node's own name and those of its outputs."""
    return [node.name or "", *(y.name or "" for y in node.outputs)]


def _keys(node: ir.Node) -> list[str]:
    """Fused nodes get new names, which hold an old node's or tensor's."""
    return [key for name in names_of(node) for key in (name, *_KEY.findall(name))]


def _share_equal_weights(model: ir.Model) -> None:
    """Stores a kernel once, also if its layer is called several times."""
    first: dict[tuple, ir.Value] = {}
    for name, x in list(model.graph.initializers.items()):
        values = array(x)
        if values.ndim < 2 or x.is_graph_output() or _needs_own_copy(x):
            continue
        key = values.dtype, values.shape, hashlib.sha256(values.ravel().view(np.uint8).data).digest()
        if first.setdefault(key, x) is not x:
            x.replace_all_uses_with(first[key])
            del model.graph.initializers[name]


def _needs_own_copy(x: ir.Value) -> bool:
    """onnxruntime gives a MatMul its kernel for groups only if nothing else reads the weights."""
    products = (reader for node in x.consumers() if node.op_type == DQ for reader in node.successors())
    return any(product.op_type == "MatMul" for product in products)


def _save(model: ir.Model, path: Path) -> Path | None:
    """Returns the file of external data, if it needs one."""
    weights, data = model.graph.initializers.values(), None
    tensors = {x: x.const_value for x in weights if x.const_value is not None}
    if sum(tensor.nbytes for tensor in tensors.values()) > MAX_FILE_BYTES - _ROOM_FOR_NODES:
        data = path.with_name(f"{path.name}.data")
        ir.external_data.unload_from_model(model, path.parent, data.name, size_threshold_bytes=_SMALL_TENSOR)
    proto = ir.to_proto(model)
    for x, tensor in tensors.items():
        x.const_value = tensor
    proto.graph.ClearField("value_info")  # Edits do not keep the types and shapes of inner tensors up to date.
    path.write_bytes(proto.SerializeToString())
    return data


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
            is_fence = node.op_type == "Sum" and len(node.inputs) == 1
            is_integer = "Integer" in node.op_type or node.op_type == "MatMulNBits" or f"/{SCALING}_" in str(node.name)
            if node.op_type not in _NO_ARITHMETIC and not is_integer and not is_fence:
                found.append(node)
    return found


def layer_name(node: ir.Node) -> str:
    """The Keras layer that the node came from."""
    return (node.name or "").rpartition("/")[0] or node.name or node.op_type
