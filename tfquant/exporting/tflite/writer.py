"""A Keras model as a TFLite file."""

import numpy as np

from tfquant.errors import TfquantError, summary
from tfquant.exporting.job import Artifact, FloatOp, Options, type_for
from tfquant.exporting.session import Metadata
from tfquant.exporting.source import Source
from tfquant.exporting.tflite.conversion import convert, quiet
from tfquant.exporting.tflite.editor import Subgraph, write
from tfquant.exporting.tflite.fusion import fuse
from tfquant.exporting.tflite.kernels import RESHAPES
from tfquant.exporting.tflite.lowering import Lowering
from tfquant.exporting.tflite.runtime import RUNTIME, open_tflite
from tfquant.exporting.tflite.storage import check_format
from tfquant.graph import Note

_NO_ARITHMETIC = {*RESHAPES, "QUANTIZE", "DEQUANTIZE", "SHAPE", "CAST"}


def write_tflite(source: Source, options: Options) -> Artifact:
    options.allow_only(".tflite", "input_type", "output_type", "batch_size", "pack")
    for rounding in source.roundings.values():
        check_format(rounding)
    if batch_size := options.batch_size or source.graph.flat_inputs[0].shape[0]:
        return _write(source, options, batch_size)
    try:
        return _write(source, options, None)
    except TfquantError:
        # Recurrent loops, among others, need to know every size. Any other error comes again.
        artifact = _write(source, options, 1)
    text = "the batch size is fixed at 1, since TFLite cannot run this model with a free one; batch_size sets another"
    artifact.notes.append(Note(source.graph.name, text))
    return artifact


def _write(source: Source, options: Options, batch_size: int | None) -> Artifact:
    inputs, outputs = source.input_names, source.output_names
    subgraphs, markers = convert(source, batch_size)
    for subgraph in subgraphs:
        fuse(subgraph)
    main, *bodies = (Lowering(subgraph, markers, options.pack) for subgraph in subgraphs)
    input_types = {name: type_for(name, options.input_type) for name in inputs}
    main.run(input_types, {name: type_for(name, options.output_type) for name in outputs})
    for body in bodies:
        body.run({}, {})
    content = write(subgraphs, inputs, outputs, Metadata())
    interface = {name: port._asdict() for name, port in main.interface.items()}

    try:
        with quiet():
            run = open_tflite(content).run
            # Two samples show whether a free batch works.
            run([x[np.arange(batch_size or 2) % len(x)] for x in source.sample])
    except (RuntimeError, ValueError) as error:
        raise TfquantError(f"The file fails in {RUNTIME}: {summary(error)}. Nothing was written.") from error
    notes = [*(note for lowering in (main, *bodies) for note in lowering.notes), *_notes(source)]
    return Artifact(content, RUNTIME, run, inputs, outputs, _float_ops(subgraphs), notes, batch_size, interface)


def _float_ops(subgraphs: list[Subgraph]) -> list[FloatOp]:
    ops = [op for subgraph in subgraphs for op in subgraph.ops if op.kind not in _NO_ARITHMETIC]
    floats = [op for op in ops if any(tensor.is_float for tensor in op.inputs + op.outputs)]
    return [FloatOp(layer, op.kind) for op in floats for layer in op.layers]


def _notes(source: Source) -> list[Note]:
    weights = [rounding for rounding in source.roundings.values() if rounding.quantizer.role == "weight"]
    layers = dict.fromkeys(r.layer for r in weights if r.grid.integers(r.values).min() == -128)
    text = "a weight is -128, which TFLite's specification excludes and some ARM kernels overflow on"
    return [Note(", ".join(layers), text)] if layers else []
