"""A Keras model as a QDQ ONNX file."""

import functools
import itertools
from collections.abc import Callable

import onnx_ir as ir
import tensorflow as tf

from tfquant import _internals
from tfquant.data import Batch
from tfquant.errors import TfquantError, warn
from tfquant.exporting.job import Artifact, Options
from tfquant.exporting.onnx.activations import clip_to_formats, set_grids, spread_grids
from tfquant.exporting.onnx.constants import fill_constants
from tfquant.exporting.onnx.conversion import DEFAULT_OPSET, HIGHEST_OPSET, convert, tidy
from tfquant.exporting.onnx.edits import DQ, Q
from tfquant.exporting.onnx.float16 import as_float16
from tfquant.exporting.onnx.interface import set_interface
from tfquant.exporting.onnx.isolation import isolate_narrow_types
from tfquant.exporting.onnx.runtime import EXACT_PRODUCTS, SIGNED_KERNELS, as_artifact, names_of
from tfquant.exporting.onnx.storage import container_for
from tfquant.exporting.source import Rounding, Source
from tfquant.exporting.verification import run_in_parts, verify
from tfquant.graph import Note


def write_onnx(source: Source, options: Options) -> Artifact:
    target = source.target
    batch_size = options.batch_size or target.batch_size or source.graph.flat_inputs[0].shape[0]
    roundings = list(source.roundings.values())
    options.refuse_float16_if(bool(roundings))
    constants = {
        f"tfquant_constant_{i}": rounding for i, rounding in enumerate(roundings) if rounding.values is not None
    }
    images = zip(source.input_names, source.graph.flat_inputs, strict=True)
    channels_first = [name for name, x in images if x.ndim == 4 and options.layout == "NCHW"]
    if options.layout == "NCHW" and not channels_first:
        raise TfquantError("layout='NCHW' needs an input with four axes, and this model has none. Leave it out.")

    model = _convert(source, constants, batch_size, _opset(roundings, options), channels_first)
    graph = model.graph
    quantizing = set_grids(graph, roundings, options.pack)
    fill_constants(graph, constants, options.pack, options.float_bias)
    target.edit_onnx(graph)
    spread_grids(graph, for_cpu=target.is_cpu)
    clip_to_formats(graph, quantizing, options.pack)
    isolate_narrow_types(graph)
    interface = set_interface(graph, options.input_type, options.output_type)
    rename(model, source.graph.name, source.layer_of)
    if options.float16:
        sample = Batch(source.sample)
        return as_float16(model, options.float16, sample, channels_first=channels_first, batch_size=batch_size)

    load = functools.partial(
        as_artifact, model, channels_first=channels_first, interface=interface, batch_size=batch_size
    )
    activation_types = {container_for(rounding, options.pack).dtype.name for rounding in quantizing.values()}
    artifact = load(settings=[SIGNED_KERNELS if "int8" in activation_types else EXACT_PRODUCTS])
    if (float_ops := target.float_ops(graph)) is not None:
        artifact.float_ops = float_ops
    elif "int8" in activation_types:
        text = f"on x86, onnxruntime needs the session option {SIGNED_KERNELS}=1 to stay on integers"
        artifact.notes.append(Note(source.graph.name, text))
    elif "uint8" in activation_types:
        artifact.notes += _saturation(artifact, load(settings=[]), Batch(source.sample))
    artifact.notes += _notes(source, artifact, options)
    return artifact


def _convert(
    source: Source, constants: dict[str, Rounding], batch_size: int | None, opset: int, channels_first: list[str]
) -> ir.Model:
    numbers = {rounding: number for number, rounding in enumerate(source.roundings.values(), 1)}
    looped: list[str] = []

    def function(inputs: list[tf.Tensor], weights: list[tf.Tensor]) -> list[tf.Tensor]:
        given = dict(zip(constants.values(), weights, strict=True))

        def mark(rounding: Rounding, x: tf.Tensor) -> tf.Tensor:
            if rounding in given:
                return given[rounding]
            if x.graph is not inputs[0].graph:
                looped.append(rounding.layer)
            # tf2onnx's rewriter turns this into Q and DQ whose scale is the number; `set_grids` does the rest.
            number = float(numbers[rounding])
            return tf.quantization.quantize_and_dequantize_v2(x, -128 * number, 127 * number, range_given=True)

        return source.call(inputs, mark)

    specs = [tf.TensorSpec(rounding.values.shape) for rounding in constants.values()]  # type: ignore[union-attr]
    traced = tf.function(function, autograph=False).get_concrete_function(source.signature(batch_size), specs)
    if looped:
        raise TfquantError(
            f"{looped[0]} has a quantizer inside a recurrent loop, which cannot be exported. Build the layer with "
            "unroll=True, or quantize its weights alone with Rule(layer='recurrent', input='float32')."
        )
    graph_def, inputs, outputs = _internals.frozen_graph(traced)
    names = dict(zip(inputs, [*source.input_names, *constants], strict=True))
    nchw = [tensor for tensor, name in names.items() if name in channels_first]
    return convert(graph_def, names, dict(zip(outputs, source.output_names, strict=True)), opset, nchw)


def _opset(roundings: list[Rounding], options: Options) -> int:
    needed = max((container_for(rounding, options.pack).opset for rounding in roundings), default=13)
    if options.opset and not needed <= options.opset <= HIGHEST_OPSET:
        raise TfquantError(f"This model needs an opset from {needed} to {HIGHEST_OPSET}, not {options.opset}.")
    return options.opset or max(needed, DEFAULT_OPSET)


def rename(model: ir.Model, title: str, layer_of: Callable[..., str | None]) -> None:
    """Names nodes after their Keras layer, and tensors briefly: names are much of a small file."""
    tidy(model)
    graph = model.graph
    layers: dict[ir.Value | None, str] = {}
    for index, node in enumerate(graph):
        layer = layer_of(*names_of(node)) or next((layers[x] for x in node.inputs if x in layers), "")
        layers.update(dict.fromkeys(node.outputs, layer))
        node.name = "" if node.op_type in (Q, DQ) else f"{layer or graph.inputs[0].name}/{node.op_type}_{index}"

    kept = {x.name for x in (*graph.inputs, *graph.outputs)}
    free = (name for number in itertools.count() if (name := f"t{number}") not in kept)
    for x in (*graph.initializers.values(), *(y for node in graph for y in node.outputs)):
        if x.name and not x.is_graph_output():
            x.name = next(free)
    graph.name = title


def _saturation(exact: Artifact, plain: Artifact, sample: Batch) -> list[Note]:
    """The check judges the file, so it turns saturation off. A user's own session on this machine would not."""
    gaps = verify(plain, lambda inputs: run_in_parts(exact, Batch(inputs)), [sample])
    name, gap = min(gaps.items(), key=lambda item: item[1].sqnr)
    if not gap.noise:
        return []
    note = Note(
        name,
        f"this CPU has no VNNI, so onnxruntime's 8-bit products saturate (SQNR {gap.sqnr:.1f} dB). To run on such "
        f"CPUs, set the session option {EXACT_PRODUCTS}=1, as this check did, or quantize with the w7a8 preset",
    )
    warn(str(note))
    return [note]


def _notes(source: Source, artifact: Artifact, options: Options) -> list[Note]:
    roundings, name, notes = source.roundings.values(), source.graph.name, []
    if any(rounding.values is None and "half" in rounding.grid.rounding for rounding in roundings):
        notes.append(Note(name, "ONNX rounds ties to even and the model does not, so they differ at ties"))
    if artifact.float_ops and any("int4" in container_for(rounding, options.pack).dtype.name for rounding in roundings):
        notes.append(Note(name, "onnxruntime computes packed 4-bit tensors in float; pack=False keeps integer kernels"))
    elif stored := {rounding.layer for rounding in roundings if rounding.quantizer.role == "weight"}:
        layers = ", ".join(dict.fromkeys(op.layer for op in artifact.float_ops if op.layer in stored))
        if layers:
            notes.append(Note(layers, "the weights are stored quantized, but no integer kernel computes with them"))
    return notes
