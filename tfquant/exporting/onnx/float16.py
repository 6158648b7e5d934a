"""Chosen operations of a float ONNX file in float16, with float32 around them."""

from collections.abc import Sequence

import numpy as np
import onnx
import onnx_ir as ir
from onnx_ir.passes.common import ShapeInferencePass

from tfquant.data import Batch
from tfquant.errors import TfquantError, suggestion, warn
from tfquant.exporting.job import Artifact
from tfquant.exporting.onnx.artifact import as_artifact
from tfquant.exporting.onnx.edits import add, append, array, constant, is_constant
from tfquant.graph import Note
from tfquant.runtimes.session import Metadata

_LARGEST = float(np.finfo(np.float16).max)

# GPU compilers' names for operators, where they differ from ONNX's by more than case and underscores.
_ALIASES = {
    "convolution": ("Conv",),
    "convolutionbackwards": ("ConvTranspose",),
    "deconvolution": ("ConvTranspose",),
    "dot": ("MatMul", "Gemm"),
    "pooling": ("MaxPool", "AveragePool", "GlobalMaxPool", "GlobalAveragePool"),
    "batchnorminference": ("BatchNormalization",),
}


def as_float16(model: ir.Model, ops: bool | Sequence[str], sample: Batch, metadata: Metadata) -> Artifact:
    """Converts the model in place and loads it."""
    graph = ShapeInferencePass(check_type=False, strict_mode=False)(model).model.graph
    slots = [(node, *_convertible(node, model.opset_imports[""])) for node in graph]
    chosen = _choose(ops, {node.op_type for node, inputs, _ in slots if inputs})
    notes = [
        Note(_layer(node), f"its {node.op_type} stays float32, with all that is inside it")
        for node in graph
        if _has_body(node)
    ]
    slots = [slot for slot in slots if slot[1] and slot[0].op_type in chosen]
    held = {node.inputs[index]: _layer(node) for node, inputs, _ in slots for index in inputs}
    held |= {y: _layer(node) for node, _, outputs in slots for y in outputs}
    for x in list(filter(is_constant, held)):
        notes += _check_constant(array(x), held.pop(x))
    notes += _check_activations(model, held, sample, metadata)

    halves: dict[ir.Value | None, ir.Value] = {}
    for node, inputs, outputs in slots:
        for index in inputs:
            if (x := node.inputs[index]) not in halves:
                halves[x] = (
                    constant(graph, array(x).astype(np.float16))
                    if is_constant(x)
                    else add(graph, "Cast", x, to=ir.DataType.FLOAT16)
                )
            node.replace_input_with(index, halves[x])
        for y in outputs:
            halves[append(y, "Cast", to=ir.DataType.FLOAT)] = y  # Dropped in the end if every reader takes the half.
    artifact = as_artifact(model, metadata)
    artifact.notes += dict.fromkeys(notes)
    return artifact


def _has_body(node: ir.Node) -> bool:
    return any(attribute.type == ir.AttributeType.GRAPH for attribute in node.attributes.values())


def _convertible(node: ir.Node, opset: int) -> tuple[list[int], list[ir.Value]]:
    """Which float32 inputs ONNX allows in float16, and which outputs then follow."""
    if node.op_type == "Cast" or node.domain or _has_body(node) or not onnx.defs.has(node.op_type):
        return [], []
    schema = onnx.defs.get_schema(node.op_type, opset)
    allowed = {kind.type_param_str for kind in schema.type_constraints if "tensor(float16)" in kind.allowed_type_strs}

    def kind(index: int, formals: Sequence[onnx.defs.OpSchema.FormalParameter]) -> str:
        """The last formal parameter stands for any number."""
        return formals[min(index, len(formals) - 1)].type_str

    values = enumerate(node.inputs[:1] if node.op_type == "Resize" else node.inputs)
    inputs = [i for i, x in values if x and x.dtype == ir.DataType.FLOAT and kind(i, schema.inputs) in allowed]
    kinds = {kind(i, schema.inputs) for i in inputs}
    return inputs, [y for i, y in enumerate(node.outputs) if y.name and kind(i, schema.outputs) in kinds]


def _choose(ops: bool | Sequence[str], present: set[str]) -> set[str]:
    if isinstance(ops, bool):
        return present
    by_name = {"all": present} | {op.lower(): {op} for op in sorted(present)}
    by_name |= {alias: found for alias, types in _ALIASES.items() if (found := present.intersection(types))}
    chosen = set()
    for name in [ops] if isinstance(ops, str) else ops:
        if (key := name.lower().replace("_", "")) not in by_name:
            raise TfquantError(f"float16 names {name[:100]!r}, and the file has no such op. {suggestion(key, by_name)}")
        chosen |= by_name[key]
    return chosen


def _check_constant(value: np.ndarray, layer: str) -> list[Note]:
    peak = np.abs(value[np.isfinite(value)]).max(initial=0)
    if peak > _LARGEST:
        raise TfquantError(
            f"{layer} has a weight or constant of size {peak:.3g}, and float16 ends at {_LARGEST:.0f}. "
            "List the other ops in float16=[...], or rescale that layer."
        )
    if peak and not np.float16(peak):
        return [Note(layer, f"a constant of size {peak:.3g} becomes zero in float16")]
    return []


def _check_activations(
    model: ir.Model, layers: dict[ir.Value | None, str], sample: Batch, metadata: Metadata
) -> list[Note]:
    """On a CPU, onnxruntime computes most float16 ops in float32, so running the file would not show an overflow."""
    graph, count = model.graph, len(model.graph.outputs)
    for x in layers:
        graph.outputs.append(add(graph, "ReduceMax", add(graph, "Abs", x), keepdims=0))
        graph.outputs[-1].dtype, graph.outputs[-1].shape = ir.DataType.FLOAT, ir.Shape([])
    session = as_artifact(model, metadata).session
    rows = np.arange(session.batch_size or sample.size) % sample.size
    peaks = session.run([x[rows] for x in sample.inputs])[count:]
    graph.outputs[:] = graph.outputs[:count]
    for layer, peak in zip(layers.values(), peaks, strict=True):
        if peak > _LARGEST:
            note = Note(layer, f"its values reach {peak:.3g}, which overflows where float16 is really computed")
            warn(str(note))
            return [note]
    return []


def _layer(node: ir.Node) -> str:
    return (node.name or "").rpartition("/")[0]
