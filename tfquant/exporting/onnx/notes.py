"""What the user should know about an ONNX file."""

from collections.abc import Sequence

import onnx_ir as ir

from tfquant.errors import listed
from tfquant.exporting.job import Artifact, Options
from tfquant.exporting.onnx import dynamic
from tfquant.exporting.onnx.artifact import layer_name
from tfquant.exporting.onnx.storage import container_for
from tfquant.exporting.source import Rounding, Source
from tfquant.graph import Note


def notes_on(source: Source, artifact: Artifact, options: Options, slowed: Sequence[ir.Node]) -> list[Note]:
    """`slowed` are the products that had to take a slower kernel."""
    roundings, name, notes = list(map(dynamic.as_stored, source.roundings.values())), source.graph.name, []
    activations = [rounding for rounding in roundings if rounding.weights is None]
    if names := list(dict.fromkeys(map(layer_name, slowed))):
        text = (
            "the weights could saturate on x86 without VNNI, so they are stored as uint8, which is slower. For full "
            "speed, use 7 bits as the int8 preset does, or export with vnni=True if no such CPU is to run the file"
        )
        notes.append(Note(", ".join(names[:3]) + f" and {len(names) - 3} more" * (len(names) > 3), text))
    if any("half" in rounding.grid.rounding for rounding in activations):
        notes.append(Note(name, "ONNX rounds ties to even and the model does not, so they differ at ties"))
    if artifact.float_ops and any("int4" in container_for(each, options.pack).dtype.name for each in activations):
        notes.append(Note(name, "onnxruntime computes 4-bit activations in float; pack=False keeps integer kernels"))
    elif stored := {rounding.layer for rounding in roundings if _is_kernel(rounding)}:
        products = (op.layer for op in artifact.float_ops if op.layer in stored and op.op not in ("Add", "Split"))
        layers = listed(dict.fromkeys(products))
        if layers:
            notes.append(Note(layers, "the weights are stored quantized, but no integer kernel computes with them"))
    return notes


def _is_kernel(rounding: Rounding) -> bool:
    return rounding.quantizer.role == "weight" and rounding.node.config.family != "embedding"
