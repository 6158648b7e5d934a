"""A frozen graph's file as the source of an ONNX file."""

import itertools
from pathlib import Path
from typing import Any

import keras
import tensorflow as tf

from tfquant.data import Batch, batches, generated_batch
from tfquant.errors import TfquantError, summary
from tfquant.exporting.generating import GENERATED_SAMPLES
from tfquant.exporting.job import Artifact, Options
from tfquant.exporting.onnx.artifact import as_artifact
from tfquant.exporting.onnx.conversion import DEFAULT_OPSET, HIGHEST_OPSET, convert
from tfquant.exporting.onnx.float16 import as_float16
from tfquant.exporting.onnx.frozen_grids import convertible, runnable
from tfquant.exporting.onnx.writer import rename
from tfquant.exporting.verification import Reference
from tfquant.graph.graph_def import GraphDef, tensor_name
from tfquant.loading.frozen import frozen_inputs, frozen_outputs, read_frozen
from tfquant.loading.graph_def import QUANTIZER_SCOPE
from tfquant.runtimes.session import Metadata
from tfquant.runtimes.tensorflow import open_graph

_LOWEST_OPSET = 13


def convert_frozen(path: Path, options: Options, data: Any, steps: int | None) -> tuple[Artifact, Reference]:
    """The ONNX file, and the graph's own outputs to check it against."""
    options.allow_only("frozen .pb", "batch_size", "layout", "opset", "float16")
    opset = options.opset or DEFAULT_OPSET
    if not _LOWEST_OPSET <= opset <= HIGHEST_OPSET:
        raise TfquantError(f"A frozen graph needs an opset from {_LOWEST_OPSET} to {HIGHEST_OPSET}, not {opset}.")
    graph_def = read_frozen(path)
    has_grids = any(node.op.startswith(("FakeQuant", "QuantizeAndDequantize")) for node in graph_def.node)
    rounds_in_float = any(QUANTIZER_SCOPE in node.name for node in graph_def.node)
    options.refuse_float16_if(has_grids or rounds_in_float)
    inputs = frozen_inputs(graph_def, options.batch_size)
    outputs = frozen_outputs(path, graph_def)
    names = [x.name for x in inputs]
    channels_first = _channels_first(graph_def, inputs) if options.layout == "NCHW" else []
    frozen = open_graph(runnable(graph_def), inputs, outputs, Metadata())

    generated = Batch(generated_batch(inputs, GENERATED_SAMPLES, unknown=96))
    stream = iter([generated]) if data is None else batches(data, inputs, steps=steps)
    first = next(stream)

    def reference(arrays: list[Any]) -> list[Any]:
        try:
            return frozen.run(arrays)
        except tf.errors.OpError as error:
            raise TfquantError(f"{path} fails in TensorFlow: {summary(error)}. Pass data that it takes.") from error

    tensors = [{tensor_name(name): name for name in side} for side in (names, outputs)]
    graph_def, notes = convertible(graph_def)
    model = convert(graph_def, tensors[0], tensors[1], opset, [tensor_name(name) for name in channels_first])
    rename(model, path.stem, lambda name, *_: name.rpartition("/")[0] or None)
    metadata = Metadata(channels_first=channels_first)
    artifact = as_float16(model, options.float16, first, metadata) if options.float16 else as_artifact(model, metadata)
    artifact.notes += notes
    if not has_grids:
        rounded = "the graph rounds in float32; for integer kernels, export the Keras model"
        artifact.all_float = rounded if rounds_in_float else "the graph is not quantized"
    return artifact, Reference(reference, itertools.chain([first], stream))


def _channels_first(graph_def: GraphDef, inputs: list[keras.KerasTensor]) -> list[str]:
    names = [x.name for x in inputs if x.ndim == 4]
    formats = {node.attr["data_format"].s for node in graph_def.node if "data_format" in node.attr}
    if not names or b"NCHW" in formats:
        raise TfquantError("layout='NCHW' needs a channels-last input with four axes, and this graph has none.")
    return names
