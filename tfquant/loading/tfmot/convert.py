"""A model that tfmot quantized, as one that tfquant quantized: the same weights on the same grids."""

import glob
from collections.abc import Collection
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from tfquant import _internals
from tfquant.errors import TfquantError
from tfquant.formats.shapes import reduce_blocks
from tfquant.graph import Graph, Node, Tensor, annotate, is_float, write_record
from tfquant.graph.graph import like
from tfquant.graph.replaying import to_model
from tfquant.layers import Quantizer, QuantizeWrapper, grid_for_range
from tfquant.loading.keras2.convert import Conversion
from tfquant.loading.tfmot.check import check_against_tfmot
from tfquant.loading.tfmot.layers import Mark
from tfquant.loading.tfmot.ranges import FakeQuant
from tfquant.model import QuantizedModel
from tfquant.passes import prepare
from tfquant.placement import place_quantizers
from tfquant.recipe import Recipe, Rule, Site
from tfquant.registry import activation_of, weights_of

# Whatever no rule names stays float, and the weights stay as tfmot trained them.
_BASE = Recipe(equalize=False, compensate=False, correct_bias=False)
_DEFAULT_WEIGHT = {"format": "int8_narrow", "calibration": "minmax", "update": "tracked"}


def is_quantized_by_tfmot(old: Any) -> bool:
    """Whether a Keras 2 model holds tfmot's wrappers or quantizing layers."""
    kinds = (type(layer) for layer in old.submodules)
    return any(
        kind.__module__.startswith("tensorflow_model_optimization.")
        and kind.__name__.startswith(("QuantizeWrapper", "QuantizeLayer"))
        for kind in kinds
    )


def convert_tfmot(old: Any, objects: dict[str, Any]) -> keras.Model:
    """The quantized Keras 3 model, checked against the original."""
    conversion = Conversion(objects)
    marked = conversion.run(old).new
    graph = prepare(marked, _BASE)
    graph.output_names = list(map(conversion.name, getattr(old, "output_names", None) or graph.output_names))
    kernels = _weight_ranges(marked, graph)
    _mark_joined_tensors(graph)
    marks = {node: node.layer for node in graph.nodes if isinstance(node.layer, Mark)}
    unranged, bounded = _unranged_kernels(graph, kernels), _bounded_outputs(graph)
    _note_differences(graph, kernels, unranged, bounded)

    for node in graph.nodes:
        # A nested model's layer also answers to its first name, which another layer may have.
        node.site = Site(frozenset([node.name]))
    recipe = _BASE.with_rules(
        *(_rule(node, weight=_weight_settings(node, range), bias="int32") for node, range in kernels.items()),
        *(_rule(node, weight=_DEFAULT_WEIGHT, bias="int32") for node in unranged),
        *(_rule(node, activation=mark.range.settings()) for node, mark in marks.items()),
        *(_rule(node, activation="uint8") for node in bounded),
    )
    _name_after_producers(graph)
    place_quantizers(graph, recipe, {})
    quantizers: dict[Quantizer, Mark] = {
        reader.layer: marks[node] for node, reader in graph.followers().items() if node in marks
    }
    graph.rewrite(lambda node: node.inputs[0] if node in marks else None)
    quantized = to_model(graph, QuantizedModel)

    for quantizer, mark in quantizers.items():
        quantizer.set_grid(mark.range.scale.item(), mark.range.zero_point.item())
    for node, range in kernels.items():
        _set_weight_grid(node.layer, range)
    for node in unranged:
        for quantizer, value in zip(node.layer.weight_quantizers, node.layer.folded_kernels(), strict=True):
            peak = reduce_blocks(abs(value), quantizer.block, tf.reduce_max)
            quantizer.set_grid(grid_for_range(quantizer.precision, -peak, peak).scale)
    write_record(graph, recipe)
    check_against_tfmot(old, quantized, quantizers, {node.layer.weight_quantizers[0] for node in kernels})
    graph.warn_of_notes(f"Opening tfmot's {old.name!r}")
    return quantized


def _rule(node: Node, **roles: Any) -> Rule:
    return Rule(name=glob.escape(node.name), optional=True, **roles)


def _weight_ranges(marked: keras.Model, graph: Graph) -> dict[Node, FakeQuant]:
    """The range of each kernel. tfmot's own configs round one weight in a layer."""
    kernels = {}
    left = {layer.tfmot_ranges for layer in _internals.all_layers(marked) if hasattr(layer, "tfmot_ranges")}
    for node in graph.nodes:
        if (found := getattr(node.layer, "tfmot_ranges", None)) and len(weights := weights_of(node.layer)) == 1:
            (name, range), *others = found.ranges.items()
            if not others and name.endswith(weights[0].name):
                kernels[node] = range
                left.discard(found)
    for found in left:
        raise TfquantError(
            f"tfmot quantizes {', '.join(found.ranges)} in layer {found.layer!r}, and only the range of a layer's one "
            "kernel can be kept. Quantize the float model with a recipe instead."
        )
    return kernels


def _weight_settings(node: Node, range: FakeQuant) -> dict[str, Any]:
    """tfmot rounds `w` before the batch norm scales it, so each channel of the folded `w * s` has its own scale."""
    per_channel = node.norm is not None or range.low.size > 1
    settings = range.settings(granularity="channel" if per_channel else "tensor", update="tracked")
    if node.norm and not range.narrow and node.norm.layer.scale and (node.norm.layer.gamma.numpy() < 0).any():
        settings["zero_point"] = True  # a mirrored -128…127 is -127…128
    return settings


def _set_weight_grid(wrapper: QuantizeWrapper, range: FakeQuant) -> None:
    (quantizer,) = wrapper.weight_quantizers
    factor = wrapper.fold_factor().numpy() if wrapper.norm else np.float32(1)
    scale = range.scale * np.where(factor == 0, 1, np.abs(factor))
    zero_point = np.where(factor < 0, range.format.min + range.format.max - range.zero_point, range.zero_point)
    if range.low.size > 1 and quantizer.scale.shape[-1:] != range.low.shape:
        raise TfquantError(
            f"Layer {wrapper.name!r} has a range for each input channel, which no integer kernel can use. "
            "Give it per_axis=False in tfmot."
        )
    quantizer.set_grid(_single(scale), _single(zero_point))


def _single(values: np.ndarray) -> Any:
    return values.item() if values.size == 1 else values


def _mark_joined_tensors(graph: Graph) -> None:
    """tfmot rounds a concatenation and not its inputs. Rounding them to its grid first changes no value."""
    readers, producers = graph.consumers(), {y: node for node in graph.nodes for y in node.outputs}
    rounded = _on_grids(graph)
    wanted: dict[Tensor, FakeQuant] = {}

    def follow(node: Node, range: FakeQuant) -> None:
        for x in filter(is_float, node.inputs):
            if x in rounded or len(readers[x]) > 1 or x not in producers:
                continue
            if _only_moves(producers[x], producers):
                follow(producers[x], range)
            elif not isinstance(node.layer, Mark):
                wanted[x] = range

    def add_mark(node: Node) -> Any:
        if node.outputs[0] not in wanted:
            return None
        x, mark = node.outputs[0], Mark(wanted[node.outputs[0]], derived=True)
        node.outputs = [like(x)]
        name = graph.claim(mark, f"{node.name}_range")
        graph.nodes += [node, Node(mark, name, (node.outputs[0],), {}, [like(x)])]
        return graph.nodes[-1].outputs

    for node in graph.nodes:
        if isinstance(node.layer, Mark):
            follow(node, node.layer.range)
    graph.rewrite(add_mark)


def _only_moves(node: Node, producers: dict[Tensor, Node]) -> bool:
    """A ReLU after a layer that computes is a part of that layer."""
    source = producers.get(node.inputs[0])
    is_fused = activation_of(node.layer) == "relu" and source is not None and source.config.output == "own"
    return node.config.output == "same" and not is_fused


def _on_grids(graph: Graph) -> Collection[Tensor]:
    return annotate(graph, lambda node: isinstance(node.layer, Mark)).rounders


def _bounded_outputs(graph: Graph) -> list[Node]:
    """Softmax, sigmoid and tanh: tfmot leaves their ranges to the runtime, whose integer kernels fix them."""
    rounded, followers = _on_grids(graph), graph.followers()
    return [
        node
        for node in graph.nodes
        if isinstance(node.config.output, tuple)
        and node.inputs[0] in rounded
        and not (node in followers and isinstance(followers[node].layer, Mark))
    ]


def _unranged_kernels(graph: Graph, kernels: dict[Node, FakeQuant]) -> list[Node]:
    """Layers between two roundings whose weights tfmot left out, as it does for every one before a ReLU layer."""
    rounded, followers = _on_grids(graph), graph.followers()
    return [
        node
        for node in graph.nodes
        if weights_of(node.layer) and node not in kernels and node.inputs[0] in rounded and _is_marked(node, followers)
    ]


def _is_marked(node: Node, followers: dict[Node, Node]) -> bool:
    """Whether tfmot rounds the node's output, at once or after a ReLU."""
    follower = followers.get(node)
    if follower and activation_of(follower.layer) in ("relu", "relu6"):
        follower = followers.get(follower)
    return follower is not None and isinstance(follower.layer, Mark)


def _note_differences(graph: Graph, kernels: dict[Node, FakeQuant], unranged: list[Node], bounded: list[Node]) -> None:
    followers = graph.followers()
    computing = [node for node in graph.nodes if node.config.output not in ("same", "shared", "float")]
    weighted = [node for node in graph.nodes if weights_of(node.layer)]
    groups = {
        "tfmot has no range for the output, which gets the fixed 8-bit range of integer kernels": bounded,
        "tfmot did not round the weights; they get 8 bits, scaled to each channel's largest": unranged,
        "tfmot has no range for the output, so it stays float": [
            node for node in computing if node not in bounded and not _is_marked(node, followers)
        ],
        "the weights stay float": [node for node in weighted if node not in kernels and node not in unranged],
        "the range is still tfmot's initial ±6; train the model, or call tfquant.calibrate with weights=True": [
            node for node, range in kernels.items() if range.is_initial
        ],
    }
    for text, nodes in groups.items():
        if nodes:
            graph.note(", ".join(dict.fromkeys(node.name for node in nodes)), text)


def _name_after_producers(graph: Graph) -> None:
    """A quantizer takes its name from the node before it, and the marks will be gone."""
    names = {x: x.name for x in graph.flat_inputs}
    for node in graph.nodes:
        if isinstance(node.layer, Mark):
            node.name = names[node.inputs[0]]
        names.update(dict.fromkeys(node.outputs, node.names[-1]))
