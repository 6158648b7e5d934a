"""The stages of `quantize`, which `inspect` and `search` take too."""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import keras

from tfquant import _internals
from tfquant.data import Batch
from tfquant.graph import Graph, place_quantizers, prepare
from tfquant.graph.passes.common import tied_layers
from tfquant.layers import QuantizeWrapper
from tfquant.progress import progress
from tfquant.ptq.equalization import equalize
from tfquant.ptq.moments import Moments, is_matrix_product
from tfquant.ptq.preview import Preview, take_preview
from tfquant.ptq.weights import calibrate_weights, optimize_weights
from tfquant.recipe import Recipe
from tfquant.registry import config_for

# How many inputs' rounding errors may offset each other, and how many rows of a batch to judge that by. At 8 bits
# more of either gain little, and cost time.
_EFFORT, _FEW_BITS_EFFORT = (576, 1024), (4608, 2048)

Reader = Callable[[Any], Iterator[Batch]]
"""Gives the batches for a graph's symbolic inputs."""


class Plan(NamedTuple):
    """A quantized model that has no ranges yet. Without data it has no preview, and no batches."""

    graph: Graph
    model: keras.Model
    preview: Preview | None
    batches: Iterator[Batch]


def plan(model: keras.Model, recipe: Recipe, example: Any = None, read: Reader | None = None) -> Plan:
    """Traces and rewrites a copy of the model, places its quantizers, and equalizes it."""
    graph = prepare(model, recipe, example)
    preview, stream = take_preview(graph, read(graph.inputs)) if read else (None, iter(()))
    place_quantizers(graph, recipe, preview.extents if preview else None)
    quantized = graph.to_model()
    if preview and recipe.equalize:
        equalize(graph, preview.channels)
    return Plan(graph, quantized, preview, stream)


def moments_for(graph: Graph) -> dict[QuantizeWrapper, Moments]:
    """Empty statistics for each layer that GPTQ can round."""
    tied, moments = tied_layers(graph), {}
    for wrapper in dict.fromkeys(node.layer for node in graph.nodes if isinstance(node.layer, QuantizeWrapper)):
        precision = wrapper.weight_precision
        if not (precision and precision.is_integer and precision.rounding == "nearest_even") or wrapper in tied:
            continue
        if is_matrix_product(wrapper.layer) and config_for(wrapper.layer).linear:
            moments[wrapper] = Moments(wrapper.layer, *(_FEW_BITS_EFFORT if precision.format.bits < 7 else _EFFORT))
    return moments


def round_weights(model: keras.Layer, moments: dict[QuantizeWrapper, Moments], recipe: Recipe) -> None:
    """Gives every weight its scales. Each layer's moments are dropped once used, since they are large."""
    wrappers = wrappers_in(model)
    for wrapper in progress(wrappers, "Rounding weights", len(wrappers)):
        if wrapper in moments:
            optimize_weights(wrapper, moments.pop(wrapper), recipe)
        else:
            calibrate_weights(wrapper)


def wrappers_in(model: keras.Layer) -> list[QuantizeWrapper]:
    return [layer for layer in _internals.all_layers(model) if isinstance(layer, QuantizeWrapper)]
