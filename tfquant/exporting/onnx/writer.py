"""A Keras model as a QDQ ONNX file."""

import functools
import itertools
from collections.abc import Callable, Sequence
from typing import ClassVar, NamedTuple, Protocol

import numpy as np
import onnx_ir as ir
import tensorflow as tf

from tfquant.caching import Fuser
from tfquant.data import Batch
from tfquant.errors import TfquantError
from tfquant.exporting.freezing import Frozen, freeze
from tfquant.exporting.job import Artifact, FloatOp, Options
from tfquant.exporting.onnx import dynamic, groups
from tfquant.exporting.onnx.activations import ON_GRID, clip_to_formats, set_grids
from tfquant.exporting.onnx.artifact import SCALING, as_artifact, names_of
from tfquant.exporting.onnx.cached import add_cache, cached_artifact
from tfquant.exporting.onnx.constants import fill_constants
from tfquant.exporting.onnx.conversion import DEFAULT_OPSET, HIGHEST_OPSET, convert, tidy
from tfquant.exporting.onnx.edits import DQ, Q
from tfquant.exporting.onnx.float16 import as_float16
from tfquant.exporting.onnx.interface import set_interface
from tfquant.exporting.onnx.notes import notes_on
from tfquant.exporting.onnx.operators import GELU_OPSET, gelu_of, single_operator
from tfquant.exporting.onnx.recurrent import use_operators
from tfquant.exporting.onnx.storage import container_for
from tfquant.exporting.onnx.substitutes import ONNX_SUBSTITUTES
from tfquant.exporting.source import Rounding, Source
from tfquant.exporting.substitutes import SUBSTITUTES
from tfquant.memory import release_memory
from tfquant.runtimes.session import Metadata


class Loading(NamedTuple):
    """How onnxruntime is to load a finished file for its check."""

    setting: str | None
    """One that is on in that session."""
    slowed: Sequence[ir.Node] = ()
    """The products that had to take a slower kernel."""


class Dialect(Protocol):
    """The form of QDQ that a target wants. None of its edits changes what the file means by ONNX's own rules."""

    has_gelu: ClassVar[bool]

    def place_pairs(self, graph: ir.Graph) -> None:
        """Puts Q and DQ around the operators that are to run on integers, once the weights are in the file."""

    def edit_onnx(self, graph: ir.Graph) -> None:
        """Its edits once every format's limits are in the file."""

    def finish(self, graph: ir.Graph, options: Options, has_signed_activations: bool) -> Loading:
        """Its edits once the inputs and outputs have their types."""

    def check(self, graph: ir.Graph) -> None:
        """Raises if its parser would refuse the finished file."""

    def float_ops(self, graph: ir.Graph) -> list[FloatOp] | None:
        """What it would compute in float in the finished file. None leaves that to the session."""


def write_onnx(source: Source, options: Options, dialect: Dialect, fuse: Fuser | None = None) -> Artifact:
    """Converts the model, fills in its grids and integers, and loads the file. `fuse` is for a cache."""
    use_operators(source.graph)
    batch_size = options.batch_size or source.target.batch_size or source.graph.flat_inputs[0].shape[0]
    roundings = list(map(dynamic.as_stored, source.roundings.values()))
    options.refuse_float16_if(bool(roundings))
    images = zip(source.input_names, source.graph.flat_inputs, strict=True)
    channels_first = [name for name, x in images if x.ndim == 4 and options.layout == "NCHW"]
    if options.layout == "NCHW" and not channels_first:
        raise TfquantError("layout='NCHW' needs an input with four axes, and this model has none. Leave it out.")

    opset = _opset(source, options, dialect)
    frozen = _freeze(source, options, opset, batch_size)
    inputs = dict(zip(frozen.inputs, source.input_names, strict=True))
    outputs = dict(zip(frozen.outputs, source.output_names, strict=True))
    cached = add_cache(source, options, frozen.graph_def, inputs, outputs, fuse) if options.cache else None
    graph_def, inputs, outputs = cached[:3] if cached else (frozen.graph_def, inputs, outputs)
    nchw = [tensor for tensor, name in inputs.items() if name in channels_first]
    floats = {name: weight for name, weight in frozen.weights.items() if isinstance(weight, np.ndarray)}
    constants = {name: weight for name, weight in frozen.weights.items() if isinstance(weight, Rounding)}
    weights = sum(each.weights.shape.num_elements() for each in constants.values() if each.weights is not None)
    release_memory(weights)
    model = convert(graph_def, inputs, outputs, opset, nchw, floats)
    release_memory(weights)
    graph = model.graph
    quantizing = set_grids(graph, roundings, options.pack)
    groups.fill_groups(graph, source, constants, options.pack)
    fill_constants(graph, constants, options.pack, options.float_bias)
    groups.gather_integers(graph)
    dynamic.scale_after_products(graph, source)
    dialect.place_pairs(graph)
    clip_to_formats(graph, quantizing, options.pack)
    dialect.edit_onnx(graph)
    interface = set_interface(graph, options)
    has_signed_activations = any(rounding.grid.format.min < 0 for rounding in quantizing.values())
    loading = dialect.finish(graph, options, has_signed_activations)
    rename(model, source.graph.name, source.layer_of)
    dialect.check(graph)
    metadata = Metadata.of(source.graph, interface, channels_first)
    if options.float16:
        return as_float16(model, options.float16, Batch(source.sample), metadata)

    if cached:
        artifact = cached_artifact(source, model, cached, loading.setting, options.stem)
    else:
        artifact = as_artifact(model, metadata, loading.setting, options.stem)
    if (float_ops := dialect.float_ops(graph)) is not None:
        artifact.float_ops = float_ops
    artifact.notes += notes_on(source, artifact, options, loading.slowed)
    return artifact


def _freeze(source: Source, options: Options, opset: int, batch_size: int | None) -> Frozen:
    """The graph with numbered markers for the grids."""
    numbers = {rounding: number for number, rounding in enumerate(source.roundings.values(), 1)}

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
    return freeze(
        source, batch_size, mark, remark=remark, stand_in=stand_in, substitutes=SUBSTITUTES | ONNX_SUBSTITUTES
    )


def _opset(source: Source, options: Options, dialect: Dialect) -> int:
    roundings = map(dynamic.as_stored, source.roundings.values())
    needed = max((container_for(rounding, options.pack).opset for rounding in roundings), default=13)
    if options.opset and not needed <= options.opset <= HIGHEST_OPSET:
        raise TfquantError(f"This model needs an opset from {needed} to {HIGHEST_OPSET}, not {options.opset}.")
    has_gelu = dialect.has_gelu and any(gelu_of(node.layer) for node in source.graph.nodes)
    return options.opset or max(needed, GELU_OPSET if has_gelu else DEFAULT_OPSET)


def rename(model: ir.Model, title: str, layer_of: Callable[..., str | None]) -> None:
    """Names nodes after their Keras layer, and tensors briefly: names are much of a small file."""
    tidy(model)
    graph = model.graph
    layers: dict[ir.Value | None, str] = {}
    for index, node in enumerate(graph):
        inherited = next((layers[x] for x in node.inputs if x in layers), "")
        # tf2onnx gives a resize a name of its own, but the call's result is still the layer's.
        layer = layer_of(*names_of(node)) or (node.op_type == "Resize" and _layer_after(node, layer_of)) or inherited
        layers.update(dict.fromkeys(node.outputs, layer))
        job = SCALING if SCALING in (node.name or "") else node.op_type
        node.name = "" if node.op_type in (Q, DQ) else f"{layer or graph.inputs[0].name}/{job}_{index}"

    kept = {x.name for x in (*graph.inputs, *graph.outputs)}
    free = (name for number in itertools.count() if (name := f"t{number}") not in kept)
    for x in (*graph.initializers.values(), *(y for node in graph for y in node.outputs)):
        if x.name and not x.is_graph_output():
            x.name = next(free)
    graph.name = title


def _layer_after(node: ir.Node, layer_of: Callable[..., str | None]) -> str | None:
    """That of the next node which has one."""
    reader = next(iter(node.successors()), None)
    if reader is None:
        return None
    return layer_of(*names_of(reader)) or _layer_after(reader, layer_of)
