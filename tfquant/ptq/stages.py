"""The stages of `quantize`, which `inspect` and `search` take too."""

from collections.abc import Container
from typing import Any, NamedTuple

import keras
import numpy as np
import tensorflow as tf

from tfquant import _internals
from tfquant.formats import Float, Integer
from tfquant.graph import Graph, Note
from tfquant.graph.replaying import Replay, replay
from tfquant.graph.rerunning import Rerunner, round_activation
from tfquant.graph.rewriting import tied_layers
from tfquant.graph.target import TARGETS
from tfquant.layers import QuantizeWrapper, TiedTable
from tfquant.memory import release_memory
from tfquant.model import class_for
from tfquant.passes import prepare
from tfquant.placement import place_quantizers
from tfquant.placement.tables import find_ties, tie_tables
from tfquant.progress import progress
from tfquant.ptq.bias_correction import correct_biases
from tfquant.ptq.calibration import calibrate_activations
from tfquant.ptq.equalization import equalize
from tfquant.ptq.layerwise import fit_in_order, layers_to_walk, sample_to_walk
from tfquant.ptq.moments import Moments, is_matrix_product
from tfquant.ptq.preview import Preview, take_preview
from tfquant.ptq.reading import Reader
from tfquant.ptq.smoothquant import smooth
from tfquant.ptq.weights import FEW_BITS, calibrate_weights, optimize_weights
from tfquant.recipe import Precision, Recipe
from tfquant.registry import config_for

# How many inputs' rounding errors may offset each other, and how many rows of a batch to judge that by. At 8 bits
# more of either gain little, and cost time.
_EFFORT, _FEW_BITS_EFFORT = (576, 1024), (4608, 2048)
# A dense layer's rows need no gathering, and a transformer has few batches of many tokens.
_DENSE_EFFORT = (1024, 8192)


class Plan(NamedTuple):
    """A quantized model that has no ranges yet. Without data it has no preview."""

    graph: Graph
    replayed: Replay
    preview: Preview | None


class Attempt(NamedTuple):
    """A calibrated model, and its outputs for each part of the preview."""

    graph: Graph
    replayed: Replay
    preview: Preview
    outputs: list[list[tf.Tensor]]
    data_notes: list[Note]
    """What calibration had to say about the data, which holds whatever is repaired."""


def plan(model: keras.Model, recipe: Recipe, example: Any = None, read: Reader | None = None) -> Plan:
    """Traces and rewrites a copy of the model, places its quantizers, and equalizes it."""
    graph = prepare(model, recipe, example)
    preview = take_preview(model, graph, read(graph.inputs)) if read else None
    ties = find_ties(graph, model)
    place_quantizers(graph, recipe, preview.extents if preview else None)
    if recipe.equalize:
        smooth(graph, preview.channels if preview else {}, recipe)
    if preview and recipe.equalize:
        equalize(graph, preview.channels)
    tie_tables(graph, ties, recipe)
    if preview:  # Only bias correction has yet to read the channels, and needs none of these.
        preview.channels.update({x: seen._replace(tokens=np.empty(0)) for x, seen in preview.channels.items()})
    replayed = replay(graph, class_for(model))
    graph.drop_idle_layers()
    return Plan(graph, replayed, preview)


def calibrated(model: keras.Model, example: Any, read: Reader, recipe: Recipe) -> Attempt:
    """All the stages, from the float model to one that is ready but for its check."""
    graph, replayed, preview = plan(model, recipe, example, read)
    assert preview
    moments, target = moments_for(graph), TARGETS[recipe.target]
    stops = layers_to_walk(graph, moments) if recipe.compensate else []
    walked = {node.layer: moments.pop(node.layer) for node in stops}
    earlier = len(graph.notes)
    calibrate_activations(graph, read(graph.inputs), moments, target)
    data_notes = graph.notes[earlier:]
    round_weights(replayed.model, moments, recipe, later=walked)
    if stops:
        fit_in_order(graph, stops, walked, sample_to_walk(graph, stops, read(graph.inputs)), recipe)

    release_memory(replayed.model.count_params())
    outputs = correct_biases(graph, preview) if recipe.correct_bias and not stops else None
    if target.breaks_limits(graph):
        target.meet_limits(graph)
        outputs = None
    rerun = Rerunner(round_activation)
    first = outputs or graph.run(preview.parts[0], rerun)
    others = [graph.run(part, rerun) for part in preview.parts[1:]]
    return Attempt(graph, replayed, preview, [first, *others], data_notes)


def moments_for(graph: Graph) -> dict[QuantizeWrapper, Moments]:
    """Empty statistics for each layer that GPTQ can round."""
    tied, moments = tied_layers(graph), {}
    for wrapper in dict.fromkeys(node.layer for node in graph.nodes if isinstance(node.layer, QuantizeWrapper)):
        precision = wrapper.weight_precision
        if not (precision and precision.rounding == "nearest_even" and _suits_gptq(precision)) or wrapper in tied:
            continue
        if is_matrix_product(wrapper.layer) and config_for(wrapper.layer).linear:
            block_size, rows = _FEW_BITS_EFFORT if precision.format.bits < FEW_BITS else _EFFORT
            if wrapper.layer.kernel.ndim == 2:
                block_size, rows = max(block_size, _DENSE_EFFORT[0]), max(rows, _DENSE_EFFORT[1])
            moments[wrapper] = Moments(wrapper.layer, block_size, rows)
    for table in (node.layer for node in graph.nodes if isinstance(node.layer, TiedTable)):
        if table.head in moments:
            moments[table.head].table_gain = np.asarray(table.gain.numpy(), np.float32)
    return moments


def _suits_gptq(precision: Precision) -> bool:
    """Integers with stored scales, or blocks whose largest magnitude sets theirs."""
    element = precision.element
    return precision.is_integer or bool(precision.scaler and isinstance(element, Integer | Float) and element.min < 0)


def round_weights(
    model: keras.Layer, moments: dict[QuantizeWrapper, Moments], recipe: Recipe, later: Container[keras.Layer] = ()
) -> None:
    """Gives every weight its scales, but for those of `later`. Moments are dropped once used, since they are large."""
    wrappers = [wrapper for wrapper in wrappers_in(model) if wrapper not in later]
    for wrapper in progress(wrappers, "Rounding weights", len(wrappers)):
        if wrapper in moments:
            optimize_weights(wrapper, moments.pop(wrapper), recipe)
        else:
            calibrate_weights(wrapper)


def wrappers_in(model: keras.Layer) -> list[QuantizeWrapper]:
    """Every wrapper in a model or layer, at any depth."""
    return [layer for layer in _internals.all_layers(model) if isinstance(layer, QuantizeWrapper)]
