"""A Keras model as a QDQ ONNX file."""

import functools
import itertools
from collections.abc import Callable

import numpy as np
import onnx_ir as ir
import tensorflow as tf

from tfquant.data import Batch
from tfquant.errors import TfquantError
from tfquant.exporting.freezing import freeze
from tfquant.exporting.job import Artifact, Options
from tfquant.exporting.onnx import dynamic, groups, kernels
from tfquant.exporting.onnx.activations import ON_GRID, clip_to_formats, set_grids, spread_grids
from tfquant.exporting.onnx.constants import fill_constants
from tfquant.exporting.onnx.conversion import DEFAULT_OPSET, HIGHEST_OPSET, convert, tidy
from tfquant.exporting.onnx.edits import DQ, Q
from tfquant.exporting.onnx.float16 import as_float16
from tfquant.exporting.onnx.interface import set_interface
from tfquant.exporting.onnx.isolation import isolate_narrow_types
from tfquant.exporting.onnx.operators import GELU_OPSET, gelu_of, single_operator
from tfquant.exporting.onnx.recurrent import dequantize_on_loading, use_operators
from tfquant.exporting.onnx.runtime import (
    EXACT_PRODUCTS,
    NO_INTEGER_KERNELS,
    SCALING,
    as_artifact,
    layer_name,
    names_of,
)
from tfquant.exporting.onnx.storage import container_for
from tfquant.exporting.onnx.substitutes import ONNX_SUBSTITUTES
from tfquant.exporting.session import Metadata
from tfquant.exporting.source import Rounding, Source
from tfquant.exporting.substitutes import SUBSTITUTES
from tfquant.graph import Note


def write_onnx(source: Source, options: Options) -> Artifact:
    target = source.target
    use_operators(source.graph)
    batch_size = options.batch_size or target.batch_size or source.graph.flat_inputs[0].shape[0]
    roundings = list(map(dynamic.as_stored, source.roundings.values()))
    options.refuse_float16_if(bool(roundings))
    images = zip(source.input_names, source.graph.flat_inputs, strict=True)
    channels_first = [name for name, x in images if x.ndim == 4 and options.layout == "NCHW"]
    if options.layout == "NCHW" and not channels_first:
        raise TfquantError("layout='NCHW' needs an input with four axes, and this model has none. Leave it out.")

    model, constants = _convert(source, options, batch_size, channels_first)
    graph = model.graph
    quantizing = set_grids(graph, roundings, options.pack)
    groups.fill_groups(graph, source, constants, options.pack)
    fill_constants(graph, constants, options.pack, options.float_bias)
    groups.gather_integers(graph)
    dynamic.scale_after_products(graph, source)
    if target.is_cpu:
        kernels.unpack_on_loading(graph)
        dequantize_on_loading(graph)
    spread_grids(graph, for_cpu=target.is_cpu)
    if target.is_cpu:
        kernels.match_constants(graph)
    clip_to_formats(graph, quantizing, options.pack)
    target.edit_onnx(graph)
    isolate_narrow_types(graph, for_cpu=target.is_cpu)
    interface = set_interface(graph, options.input_type, options.output_type)
    # A float bias is for GPU runtimes, where signed activations need signed weights.
    is_signed = options.float_bias and any(rounding.grid.format.min < 0 for rounding in quantizing.values())
    setting = NO_INTEGER_KERNELS if not target.is_cpu else EXACT_PRODUCTS if options.vnni or is_signed else None
    if target.is_cpu:
        kernels.keep_as_written(graph)
    slowed = [] if setting else kernels.avoid_saturation(graph)
    rename(model, source.graph.name, source.layer_of)
    metadata = Metadata.of(source.graph, interface, channels_first)
    if options.float16:
        sample = Batch(source.sample)
        return as_float16(model, options.float16, sample, metadata=metadata, batch_size=batch_size)

    artifact = as_artifact(model, metadata=metadata, batch_size=batch_size, setting=setting)
    if (float_ops := target.float_ops(graph)) is not None:
        artifact.float_ops = float_ops
    artifact.notes += _notes(source, artifact, options, slowed)
    return artifact


def _convert(
    source: Source, options: Options, batch_size: int | None, channels_first: list[str]
) -> tuple[ir.Model, dict[str, Rounding]]:
    """The graph with numbered markers for the grids, and what its extra inputs stand for."""
    numbers = {rounding: number for number, rounding in enumerate(source.roundings.values(), 1)}
    opset = _opset(source, options)

    def mark(rounding: Rounding, x: tf.Tensor, offset: float = 0.0) -> tf.Tensor:
        if x.graph.outer_graph.building_function:
            raise TfquantError(
                f"{rounding.layer} has a quantizer inside a recurrent loop, which cannot be exported. Build the layer "
                "with unroll=True, or quantize its weights alone with Rule(layer='recurrent', input='float32')."
            )
        # tf2onnx's rewriter turns this into Q and DQ whose scale is the number; `set_grids` does the rest.
        number = numbers[rounding] + offset
        limits = {"input_min": -128 * number, "input_max": 127 * number, "range_given": True}
        marker = functools.partial(tf.quantization.quantize_and_dequantize_v2, **limits)
        return dynamic.mark_scaled(rounding, x, marker) if rounding.grid.scaler else marker(x)

    def remark(rounding: Rounding, x: tf.Tensor) -> tf.Tensor:
        is_stored = not rounding.grid.scaler and container_for(rounding, options.pack).dtype.kind in "iu"
        return mark(rounding, x, ON_GRID) if is_stored and x.dtype == tf.float32 else x

    stand_in = functools.partial(single_operator, opset=opset)
    frozen = freeze(
        source, batch_size, mark, remark=remark, stand_in=stand_in, substitutes=SUBSTITUTES | ONNX_SUBSTITUTES
    )
    inputs = dict(zip(frozen.inputs, source.input_names, strict=True))
    outputs = dict(zip(frozen.outputs, source.output_names, strict=True))
    nchw = [tensor for tensor, name in inputs.items() if name in channels_first]
    floats = {name: weight for name, weight in frozen.weights.items() if isinstance(weight, np.ndarray)}
    constants = {name: weight for name, weight in frozen.weights.items() if isinstance(weight, Rounding)}
    return convert(frozen.graph_def, inputs, outputs, opset, nchw, floats), constants


def _opset(source: Source, options: Options) -> int:
    roundings = map(dynamic.as_stored, source.roundings.values())
    needed = max((container_for(rounding, options.pack).opset for rounding in roundings), default=13)
    if options.opset and not needed <= options.opset <= HIGHEST_OPSET:
        raise TfquantError(f"This model needs an opset from {needed} to {HIGHEST_OPSET}, not {options.opset}.")
    has_gelu = source.target.is_cpu and any(gelu_of(node.layer) for node in source.graph.nodes)
    return options.opset or max(needed, GELU_OPSET if has_gelu else DEFAULT_OPSET)


def rename(model: ir.Model, title: str, layer_of: Callable[..., str | None]) -> None:
    """Names nodes after their Keras layer, and tensors briefly: names are much of a small file."""
    tidy(model)
    graph = model.graph
    layers: dict[ir.Value | None, str] = {}
    for index, node in enumerate(graph):
        layer = layer_of(*names_of(node)) or next((layers[x] for x in node.inputs if x in layers), "")
        layers.update(dict.fromkeys(node.outputs, layer))
        job = SCALING if SCALING in (node.name or "") else node.op_type
        node.name = "" if node.op_type in (Q, DQ) else f"{layer or graph.inputs[0].name}/{job}_{index}"

    kept = {x.name for x in (*graph.inputs, *graph.outputs)}
    free = (name for number in itertools.count() if (name := f"t{number}") not in kept)
    for x in (*graph.initializers.values(), *(y for node in graph for y in node.outputs)):
        if x.name and not x.is_graph_output():
            x.name = next(free)
    graph.name = title


def _notes(source: Source, artifact: Artifact, options: Options, slowed: list[ir.Node]) -> list[Note]:
    roundings, name, notes = list(map(dynamic.as_stored, source.roundings.values())), source.graph.name, []
    activations = [rounding for rounding in roundings if rounding.values is None]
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
        products = (op.layer for op in artifact.float_ops if op.layer in stored and op.op != "Add")
        layers = ", ".join(dict.fromkeys(products))
        if layers:
            notes.append(Note(layers, "the weights are stored quantized, but no integer kernel computes with them"))
    return notes


def _is_kernel(rounding: Rounding) -> bool:
    return rounding.quantizer.role == "weight" and rounding.node.config.family != "embedding"
