"""A Keras model as a TFLite file."""

import contextlib
from collections.abc import Callable

import numpy as np

from tfquant.errors import TfquantError, summary
from tfquant.exporting.job import Artifact, FloatOp, Options
from tfquant.exporting.loops import has_loop
from tfquant.exporting.source import Source
from tfquant.exporting.tflite import app_metadata
from tfquant.exporting.tflite.conversion import convert
from tfquant.exporting.tflite.editor import Op, Subgraph
from tfquant.exporting.tflite.flatbuffer import write
from tfquant.exporting.tflite.fusion import fuse, merge_reshapes
from tfquant.exporting.tflite.hybrid import halve_weights
from tfquant.exporting.tflite.kernels import PRODUCTS, RESHAPES
from tfquant.exporting.tflite.lowering import Lowering
from tfquant.exporting.tflite.releases import needs_of, oldest_release
from tfquant.exporting.tflite.shapes import with_true_shapes
from tfquant.exporting.tflite.storage import check_format
from tfquant.graph import Note
from tfquant.runtimes.litert import RUNTIME, open_tflite
from tfquant.runtimes.session import METADATA_KEY, Metadata

Edit = Callable[[list[Subgraph]], None]

_FOR_APPS = ("input_range", "labels", "mean", "std")
_NO_ARITHMETIC = {*RESHAPES, "QUANTIZE", "DEQUANTIZE", "SHAPE", "CAST"}


def write_tflite(source: Source, options: Options, edit: Edit | None = None) -> Artifact:
    """`edit` is a target's last word on the lowered subgraphs."""
    options.allow_only(".tflite", "input_type", "output_type", "batch_size", "pack", "float16", *_FOR_APPS)
    options.refuse_float16_if(bool(source.roundings))
    if not isinstance(options.float16, bool):
        raise TfquantError("A .tflite file has float16 weights for all its operations or for none. Use float16=True.")
    for rounding in source.roundings.values():
        check_format(rounding)
    if batch_size := options.batch_size or source.target.batch_size or source.graph.flat_inputs[0].shape[0]:
        return _write(source, options, batch_size, edit)
    if not has_loop(source.graph):
        with contextlib.suppress(TfquantError):  # An error that is not about the batch comes again.
            return _write(source, options, None, edit)
    artifact = _write(source, options, 1, edit)
    text = "the batch size is fixed at 1, since TFLite cannot run this model with a free one; batch_size sets another"
    artifact.notes.append(Note(source.graph.name, text))
    return artifact


def _write(source: Source, options: Options, batch_size: int | None, edit: Edit | None) -> Artifact:
    inputs, outputs = source.input_names, source.output_names
    subgraphs, markers = convert(source, batch_size)
    lowerings = [Lowering(subgraph, markers, options.pack) for subgraph in subgraphs]
    for lowering in lowerings:
        fuse(lowering.graph)
        if lowering is lowerings[0]:
            lowering.run(inputs, outputs, options)
        else:
            lowering.run()
    if edit:
        edit(subgraphs)
    for subgraph in subgraphs:
        merge_reshapes(subgraph)
    float_ops, notes = _float_ops(subgraphs), _notes(source, lowerings)
    for subgraph in subgraphs if options.float16 else ():
        halve_weights(subgraph)
    release = oldest_release(subgraphs)
    entries = {
        METADATA_KEY: Metadata.of(source.graph).to_json().encode(),
        "min_runtime_version": release.tensorflow.encode().ljust(16, b"\0"),
    }
    if options.has_metadata:
        entries[app_metadata.NAME] = app_metadata.describe(source, options)
    content = write(subgraphs, inputs, outputs, entries)
    is_static = all(x.is_static for x in subgraphs[0].inputs)
    del subgraphs, lowerings, lowering, subgraph  # They hold a copy of the weights.

    try:
        if not is_static:
            content = with_true_shapes(content, [(batch_size or 1, *x.shape[1:]) for x in source.sample])
        if options.labels:
            content = app_metadata.with_label_files(content, options.labels)
        session = open_tflite(content)
        # Two samples show whether a free batch works.
        session.run([x[np.arange(batch_size or 2) % len(x)] for x in source.sample])
    except (RuntimeError, ValueError) as error:
        raise TfquantError(f"The file fails in {RUNTIME}: {summary(error)}. Nothing was written.") from error
    return Artifact(content, session, float_ops, notes, needs=needs_of(release))


def _float_ops(subgraphs: list[Subgraph]) -> list[FloatOp]:
    def is_float(op: Op) -> bool:
        has_integer_kernel = op.kind in PRODUCTS and not op.inputs[1].is_float
        return (
            op.kind not in _NO_ARITHMETIC and not has_integer_kernel and any(x.is_float for x in op.inputs + op.outputs)
        )

    return [
        FloatOp(layer, op.kind)
        for subgraph in subgraphs
        for op in filter(is_float, subgraph.ops)
        for layer in op.layers
    ]


def _notes(source: Source, lowerings: list[Lowering]) -> list[Note]:
    weights = [each for each in source.roundings.values() if each.quantizer.role == "weight"]
    groups = {
        "a weight is -128, which TFLite's specification excludes and some ARM kernels overflow on": [
            each.layer for each in weights if each.grid.format.min == -128 == each.grid.integers(each.values).min()
        ],
        "LiteRT's kernel rounds the input in its own way, so the file is not the model to the last bit": [
            layer for lowering in lowerings for layer in lowering.dynamic
        ],
    }
    notes = [Note(", ".join(dict.fromkeys(layers)), text) for text, layers in groups.items() if layers]
    return [*(note for lowering in lowerings for note in lowering.notes), *notes]
