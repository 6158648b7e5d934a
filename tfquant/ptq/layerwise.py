"""Fitting the layers in their order, each from what the changed layers before it give to what the float model has."""

import math
from collections import Counter
from collections.abc import Collection, Iterable, Mapping
from typing import Any

import numpy as np
import tensorflow as tf

from tfquant.data import Batch, Sample
from tfquant.graph import Graph, Node, Tensor
from tfquant.graph.rerunning import Rerunner, round_activation
from tfquant.graph.sizes import samples_within, sizes_of
from tfquant.graph.walking import Walk, most_held
from tfquant.layers import Quantizer, QuantizeWrapper, intercept
from tfquant.progress import progress
from tfquant.ptq.editing import assign_folded_kernel, shift_outputs
from tfquant.ptq.moments import Moments, as_kernel, as_matrices
from tfquant.ptq.regression import HELD_OUT_ONE_IN, Part, refit
from tfquant.ptq.threads import one_blas_thread
from tfquant.ptq.weights import FEW_BITS, corrects_bias, optimize_weights
from tfquant.recipe import Recipe
from tfquant.streaming.carry import state_variables

# A walk holds up to the first number of values. It may hold the second if that leaves it too few samples.
_HELD_VALUES, _MOST_HELD_VALUES = 2**24, 2**26
_LEAST_SAMPLES, _MOST_SAMPLES = 256, 4096
# In the largest tensor of one part.
_PART_VALUES = 2**21


def layers_to_walk(graph: Graph, moments: Mapping[QuantizeWrapper, Moments]) -> list[Node]:
    """The calls to fit in order. With 7 bits or more, the inputs' errors are too small to repay a second pass."""
    has_state = any(state_variables(node.layer) for node in graph.nodes)
    has_few_bits = any(
        wrapper.weight_precision and wrapper.weight_precision.element.bits < FEW_BITS for wrapper in moments
    )
    if has_state or graph.flat_inputs[0].shape[0] or not has_few_bits:
        return []
    calls = Counter(node.layer for node in graph.nodes)
    return [node for node in graph.nodes if node.layer in moments and calls[node.layer] == 1]


def sample_to_walk(graph: Graph, stops: Collection[Node], stream: Iterable[Batch]) -> list[list[np.ndarray]]:
    """A fair sample of as much as there is memory for, in parts."""
    sample = None
    for batch in stream:
        if sample is None:
            held = max(most_held(graph, set(stops), batch.inputs), 1)
            count = max(_HELD_VALUES // held, min(_LEAST_SAMPLES, _MOST_HELD_VALUES // held), 2)
            sample = Sample(min(count, _MOST_SAMPLES), _MOST_HELD_VALUES)
        sample.add(batch)
    assert sample
    parts = []
    for inputs, _ in sample.batches(_MOST_SAMPLES):
        largest = max(sizes_of(graph, inputs))
        size = min(samples_within(graph, inputs, largest, _PART_VALUES), math.ceil(len(inputs[0]) / HELD_OUT_ONE_IN))
        size = graph.flat_inputs[0].shape[0] or size
        parts += [[x[start : start + size] for x in inputs] for start in range(0, len(inputs[0]), size)]
    return parts


@one_blas_thread()
def fit_in_order(
    graph: Graph,
    stops: list[Node],
    moments: dict[QuantizeWrapper, Moments],
    parts: list[list[np.ndarray]],
    recipe: Recipe,
) -> None:
    """Rounds the layers of `stops`. All others are rounded already. Each layer's moments are dropped once used."""
    exact, actual = Walk(graph, parts), Walk(graph, parts)
    positions = {node: index for index, node in enumerate(graph.nodes)}
    followers = graph.followers()
    float_weights: dict[Node, tuple] = {}

    def in_float(node: Node, args: tuple, kwargs: dict[str, Any]) -> Any:
        if node in float_weights:
            return node.run(args, {**kwargs, "deployed": lambda: float_weights[node]})
        return unrounded(node, args, kwargs)

    for node in progress(stops, "Fitting layers", len(stops)):
        unrounded = Rerunner(_unrounded)
        with intercept(_unrounded):
            exact.advance(positions[node], in_float)
        actual.advance(positions[node], Rerunner(round_activation))
        wrapper = node.layer
        float_weights = {node: wrapper.folded_weights()}
        sides = [actual.values_of(node.inputs[0]), exact.values_of(node.inputs[0])]
        other = _other_term(node, followers)
        if other in set(actual.live):  # The branch makes up for the error of what it is added to.
            sides.append(list(map(np.subtract, exact.values_of(other), actual.values_of(other))))
        seen = moments.pop(wrapper)
        if seen.table_gain is not None:  # Its kernel must stay the table.
            for inputs in sides[0]:
                seen.add(inputs)
        else:
            _refit(wrapper, seen, list(map(Part, *sides)), corrects_bias(wrapper, recipe))
        del sides  # Or the walk could not free them as it goes on.
        optimize_weights(wrapper, seen, recipe)


def _other_term(node: Node, followers: Mapping[Node, Node]) -> Tensor | None:
    """If the result goes only into a residual sum, the other term of that."""
    last = node
    while (follower := followers.get(last)) and isinstance(follower.layer, Quantizer) and not follower.layer.activation:
        last = follower
    if not follower or getattr(follower.layer, "kind", type(follower.layer).__name__) != "Add":
        return None
    others = [x for x in follower.inputs if x is not last.outputs[0]]
    is_channels_last = getattr(node.layer.layer, "data_format", None) != "channels_first"
    is_alike = [x.shape for x in others] == [node.outputs[0].shape]
    return others[0] if is_channels_last and is_alike else None


def _refit(wrapper: QuantizeWrapper, moments: Moments, parts: list[Part], corrects: bool) -> None:
    """A weight that is zero stays so."""
    kernel = as_matrices(wrapper.layer, wrapper.folded_kernels()[0].numpy())
    change, shift = refit(moments, kernel, parts, centered=corrects)
    assign_folded_kernel(wrapper, as_kernel(wrapper.layer, kernel + change * (kernel != 0)))
    if corrects:
        shift_outputs(wrapper, shift + (moments.mean[:, None] @ (change * (kernel == 0))).ravel())


def _unrounded(quantizer: Quantizer, x: tf.Tensor, *_: object) -> tf.Tensor:
    return quantizer.activate(x)
