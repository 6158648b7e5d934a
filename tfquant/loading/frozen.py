"""Reading a frozen TensorFlow graph."""

import os
from pathlib import Path

import keras
import tensorflow as tf
from google.protobuf.message import DecodeError

from tfquant.errors import TfquantError, summary
from tfquant.files import as_path
from tfquant.graph.graph_def import GraphDef, NodeDef, imported, node_of
from tfquant.loading.graph_def import impure_nodes

# The most that one protobuf message holds.
_MAX_BYTES = 2**31 - 1
_VARIABLES = ("Variable", "VariableV2", "VarHandleOp", "ReadVariableOp")


def is_frozen_graph(model: object) -> bool:
    """Whether it is the path of a `.pb` file."""
    return isinstance(model, str | os.PathLike) and Path(model).suffix.lower() == ".pb" and not as_path(model).is_dir()


def read_frozen(path: Path) -> GraphDef:
    """The file's graph, once it is known to be whole and to do nothing but compute."""
    if path.name in ("saved_model.pb", "keras_metadata.pb"):
        raise TfquantError(f"{path} is one part of a SavedModel, not a frozen graph. Give its folder.")
    try:
        if path.stat().st_size > _MAX_BYTES:
            raise TfquantError(f"{path} is over 2 GB, which no GraphDef is. Check the path.")
        graph_def = GraphDef.FromString(path.read_bytes())
    except OSError as error:
        raise TfquantError(f"Cannot read {path}: {error.strerror}. Check the path.") from error
    except DecodeError:
        graph_def = GraphDef()
    if not graph_def.node or not all(node.op for node in graph_def.node):
        raise TfquantError(f"{path} is not a binary GraphDef, or is truncated. Give a frozen graph or a Keras model.")

    impure = impure_nodes(graph_def)
    if variables := [node for node in impure if node.op in _VARIABLES]:
        raise TfquantError(f"{path} is not frozen: {variables[0].name[:100]!r} is a variable. Freeze the graph first.")
    if impure:
        ops = ", ".join(sorted({node.op[:50] for node in impure})[:12])
        raise TfquantError(
            f"{path} holds {ops}, first at {impure[0].name[:100]!r}. Only ops that are known to run no code and touch "
            "no file are accepted, so nothing was run. Remove those nodes from the graph."
        )
    for node in graph_def.node:
        node.ClearField("device")
        if node.op == "PlaceholderWithDefault":  # such as Keras 2's learning phase
            node.op = "Identity"
            node.attr["T"].type = node.attr["dtype"].type
            node.attr.pop("dtype")
            node.attr.pop("shape", None)
    try:
        imported(graph_def)
    except (ValueError, tf.errors.OpError) as error:
        raise TfquantError(f"{path} is not a valid graph: {summary(error)}. Freeze the model again.") from error
    return graph_def


def frozen_inputs(graph_def: GraphDef, batch_size: int | None = None) -> list[keras.KerasTensor]:
    """Also fixes the placeholders' batch size, if one is given."""
    return [_input(node, batch_size) for node in graph_def.node if node.op == "Placeholder"]


def _input(placeholder: NodeDef, batch_size: int | None) -> keras.KerasTensor:
    name, dimensions = placeholder.name, placeholder.attr["shape"].shape.dim
    if not dimensions:
        raise TfquantError(
            f"The input {name!r} is a scalar or of unknown rank. Give it a shape, or make it a constant."
        )
    if batch_size:
        if dimensions[0].size not in (-1, batch_size):
            raise TfquantError(f"The graph fixes the batch size at {dimensions[0].size}. Leave batch_size out.")
        dimensions[0].size = batch_size
    shape = [None if dimension.size < 0 else dimension.size for dimension in dimensions]
    return keras.KerasTensor(shape, tf.as_dtype(placeholder.attr["dtype"].type).name, name=name)


def frozen_outputs(path: Path, graph_def: GraphDef) -> list[str]:
    """The results that depend on an input, of the nodes that nothing reads."""
    graph = imported(graph_def)
    reached: set[tf.Operation] = set()
    pending = [op for op in graph.get_operations() if op.type == "Placeholder"]
    while pending:
        readers = {reader for y in pending.pop().outputs for reader in y.consumers()} - reached
        reached |= readers
        pending += readers
    read = {node_of(tensor) for node in graph_def.node for tensor in node.input if not tensor.startswith("^")}
    outputs = []
    for op in (graph.get_operation_by_name(node.name) for node in graph_def.node if node.name not in read):
        # Loops and branches leave loose ends, and a batch norm's later results are for training.
        is_loose = op.type == "Exit" or any(x.op.type == "Switch" for x in op.inputs)
        if op in reached and not is_loose:
            results = op.outputs[:1] if op.type.startswith(("FusedBatchNorm", "Merge")) else op.outputs
            outputs += [y.name.removesuffix(":0") for y in results]
    if not outputs:
        raise TfquantError(f"{path} computes nothing from a Placeholder. Freeze the model with its inputs and outputs.")
    return outputs
