"""tfmot's two functions that change the ranges of a quantized model's inputs and outputs."""

from collections.abc import Iterable

import keras

from tfquant.compat.tfmot_configs import FixedQuantizer, range_for
from tfquant.errors import TfquantError, warn
from tfquant.graph import Graph, Node, annotate, quantizers_in
from tfquant.graph.replaying import to_model
from tfquant.layers import Quantizer
from tfquant.loading import as_model
from tfquant.loading.types import ModelLike
from tfquant.model import QuantizedModel
from tfquant.tracing import Copier, trace


def fix_input_output_range(
    model: ModelLike,
    num_bits: int = 8,
    input_min: float = 0.0,
    input_max: float = 1.0,
    output_min: float = 0.0,
    output_max: float = 1.0,
    narrow_range: bool = False,
) -> keras.Model:
    """A copy of a quantized model whose inputs and outputs have these ranges, which training does not move."""
    graph = _copy_of(model)
    outputs = list(map(annotate(graph).quantizer, graph.flat_outputs))
    for name in (name for name, quantizer in zip(graph.output_names, outputs, strict=True) if not quantizer):
        warn(f"The output {name!r} is not quantized, so it has no range to fix.")
    _fix(
        graph,
        (node.layer for node in _input_rounders(graph)),
        FixedQuantizer(num_bits, input_min, input_max, narrow_range),
    )
    _fix(graph, filter(None, outputs), FixedQuantizer(num_bits, output_min, output_max, narrow_range))
    return to_model(graph, QuantizedModel)


def remove_input_range(model: ModelLike) -> keras.Model:
    """A copy of a quantized model that does not round its inputs. The layers that read them then run in float."""
    graph = _copy_of(model)
    rounders = _input_rounders(graph)
    scales = {scale for node in rounders for scale in node.outputs[1:]}
    for node in graph.nodes:
        if node.kwargs.get("input_scale") in scales:
            del node.kwargs["input_scale"]
    graph.rewrite(lambda node: [node.inputs[0]] * len(node.outputs) if node in rounders else None)
    return to_model(_keeping_record(graph, [node.layer for node in rounders]), QuantizedModel)


def _copy_of(model: ModelLike) -> Graph:
    model = as_model(model)
    if not quantizers_in(model):
        raise TfquantError(
            f"Model {model.name!r} is not quantized. Pass what quantize_model or quantize_apply returns."
        )
    return trace(model, copier=Copier())


def _input_rounders(graph: Graph) -> list[Node]:
    inputs = set(graph.flat_inputs)
    return [node for node in graph.nodes if isinstance(node.layer, Quantizer) and node.inputs[0] in inputs]


def _fix(graph: Graph, quantizers: Iterable[Quantizer], wanted: FixedQuantizer) -> None:
    range = range_for(wanted)
    for old in set(quantizers):
        changes = {"precision": range.settings(), "fixed_range": None}
        new = Quantizer.from_config(old.get_config() | changes)
        new.build(())
        new.set_grid(range.scale.item(), range.zero_point.item())
        for node in graph.nodes:
            node.layer = new if node.layer is old else node.layer


def _keeping_record(graph: Graph, removed: list[Quantizer]) -> Graph:
    """The first quantizer holds the recipe and the notes of the whole model."""
    heir = next((node.layer for node in graph.nodes if hasattr(node.layer, "record")), None)
    for quantizer in removed:
        if heir and quantizer.record:
            heir.record = quantizer.record
    return graph
