"""What each bit width of a layer's weights costs at the model's output."""

import dataclasses
import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any

import keras
import numpy as np

from tfquant.analysis.measuring import sensitivity_sample
from tfquant.analysis.units import Unit, units_of
from tfquant.data import Batch
from tfquant.data.sampling import ranks_of
from tfquant.diagnosis.sensitivity import Changes, Probe
from tfquant.diagnosis.twins import Twins
from tfquant.formats import Integer
from tfquant.graph import Node, annotate
from tfquant.graph.graph import Runner
from tfquant.layers import QuantizeWrapper
from tfquant.progress import progress
from tfquant.ptq.moments import Moments
from tfquant.ptq.reading import Reader, parts_of
from tfquant.ptq.stages import moments_for, plan, round_weights
from tfquant.recipe import Precision, Recipe
from tfquant.streaming.carry import Carry, state_variables

# From here on each further bit quarters the noise, so wider formats need no measuring.
_WIDEST_MEASURED = 5
# Most of the data is still needed for the moments.
_HELD_OUT_ONE_IN = 4


def weight_format(bits: int, like: Precision) -> str:
    """As in the presets: groups keep their zero points, 8-bit weights are narrow, and fewer bits need every level."""
    signed = like.format.min < 0
    return Integer(bits, signed, narrow=signed and bits >= 8).name


def measure_widths(
    model: keras.Model, recipe: Recipe, example: Any, read: Reader, names: list[str], bits: Sequence[int]
) -> np.ndarray:
    """For each named layer and each width, the output noise when only those weights are quantized.

    Each layer is equalized and rounded as `quantize` does it. `bits` rise.
    """
    graph = plan(model, recipe, example, read).graph
    twins, moments = Twins(graph, recipe, model, example), moments_for(graph)
    probe = Probe(twins, _gather(model, twins, read, moments))

    measured = [width for width in bits if width <= _WIDEST_MEASURED] or [bits[0]]
    noise = {}
    units = [unit for unit in units_of(annotate(graph)) if unit.name in names]
    noise_of = probe.noise if probe.can_rerun([unit.wrapped for unit in units]) else probe.estimate
    for unit in progress(units, "Trying bit widths", len(units)):
        row = [_noise_at(width, unit, noise_of, twins, moments, recipe) for width in measured]
        noise[unit.name] = row + [row[-1] / 4 ** (width - measured[-1]) for width in bits[len(measured) :]]
        for node in unit.wrapped:
            moments.pop(node.layer, None)
    return np.array([noise[name] for name in names])


def _gather(
    model: keras.Model, twins: Twins, read: Reader, moments: dict[QuantizeWrapper, Moments]
) -> list[list[np.ndarray]]:
    """Feeds the moments, and returns samples that they have not seen, if there is more than one batch.

    Rounding is fitted to the moments, so on their own samples the largest layers would look far too robust.
    """

    def run(node: Node, args: tuple, kwargs: dict[str, Any]) -> Any:
        if node.layer in moments:
            moments[node.layer].add(twins.scaled(node.inputs[0], args[0]))
        return twins.exact(node, args, kwargs)

    graph = twins.graph
    step = Carry(functools.partial(graph.run, runner=run))
    held_out, seen = sensitivity_sample(model), sensitivity_sample(model)
    stream = read(graph.inputs)
    first = list(itertools.islice(stream, 2))
    can_part = len(first) > 1 and not graph.flat_inputs[0].shape[0] and not state_variables(model)
    for batch in progress(itertools.chain(first, stream), "Calibrating"):
        is_held = (ranks_of(batch) % _HELD_OUT_ONE_IN == 0) & can_part
        held_out.add(Batch([x[is_held] for x in batch.inputs]))
        if not is_held.all():
            seen.add(rest := Batch([x[~is_held] for x in batch.inputs]))
            step(rest.inputs)
    sample = parts_of(held_out if held_out.size else seen, graph)
    if not seen.size:
        graph.run(sample[0], run)
    return sample


def _noise_at(
    bits: int,
    unit: Unit,
    noise_of: Callable[[Changes], float],
    twins: Twins,
    moments: dict[QuantizeWrapper, Moments],
    recipe: Recipe,
) -> float:
    wrappers = [wrapper for wrapper in dict.fromkeys(node.layer for node in unit.wrapped) if wrapper.weight_precision]
    saved = [(variable, variable.numpy()) for wrapper in wrappers for variable in wrapper.weights]
    trials = {}
    for wrapper in wrappers:
        weight = {**wrapper.weight_precision.to_dict(), "format": weight_format(bits, wrapper.weight_precision)}
        trial = trials[wrapper] = QuantizeWrapper(wrapper.layer, weight, bias=None, norm=wrapper.norm)
        trial.build()
        round_weights(trial, {trial: moments[wrapper]} if wrapper in moments else {}, recipe)

    def run(node: Node, args: tuple, kwargs: dict[str, Any]) -> Any:
        return twins.alone(dataclasses.replace(node, layer=trials[node.layer]), args, kwargs)

    changes: dict[Node, Runner] = {node: run for node in unit.wrapped if node.layer in trials}
    noise = noise_of(changes)
    # Rounding has moved the float weights, and the next width must start from the same ones.
    for variable, value in saved:
        variable.assign(value)
    return noise
