"""The rule to try for a layer that causes much of the error."""

from typing import NamedTuple

import numpy as np

from tfquant.analysis.measuring import Activation
from tfquant.analysis.units import Unit
from tfquant.graph import Graph, Node, Record
from tfquant.graph.sites import sites_of
from tfquant.recipe import FLOAT, Rule, SettingsLike, resolve
from tfquant.registry import activation_of

# A range chosen for the least error leaves about half of that error to clipping.
_MOSTLY_CLIPPING = 0.8
# Channels that get this small a part of the range have lost three bits.
_STARVED = 1 / 8


class Advice(NamedTuple):
    """`rule` is None if no rule would help."""

    reason: str
    rule: Rule | None


def for_weights(unit: Unit, record: Record) -> Advice:
    precision = next(filter(None, (precision for _, precision in unit.weights)), None)
    if precision is None or record.recipe is None:
        return Advice("its weights are too coarse", None)
    has_one_scale = precision.is_calibrated and precision.granularity == "tensor"
    if has_one_scale and not record.target.name and unit.kind != "Embedding":
        return Advice("all its channels share one scale", Rule(name=unit.name, weight={"granularity": "channel"}))
    wider = "int8_narrow" if precision.is_integer and precision.format.bits < 8 else FLOAT
    return Advice(f"{precision.format.name} is too coarse for its weights", Rule(name=unit.name, weight=wider))


def for_activations(unit: Unit, activation: Activation, record: Record, float_graph: Graph | None) -> Advice:
    reason, settings = _diagnose(unit, activation)
    if settings is None or record.recipe is None or float_graph is None:
        return Advice(reason, None)
    sites = {node.name: (node, resolve(record.recipe, site)) for node, site in sites_of(float_graph).items()}
    readers = [node.name for node in unit.readers if node.name in sites]
    own = [sites[node.name] for node in unit.nodes if node.name in sites]
    # Where a reader asks for the format, or integer work resumes after float, the producer has no say.
    decides = not own or any(
        roles.get("activation") and node.config.output != "float" and (node.config.output != "same" or _joins(node))
        for node, roles in own
    )
    if readers and (not decides or any(sites[name][1].get("input") for name in readers)):
        return Advice(reason, Rule(name=list(dict.fromkeys(readers)), input=settings))
    return Advice(reason, Rule(name=unit.name, activation=settings))


def _joins(node: Node) -> bool:
    return len(node.operands) > 1


def _diagnose(unit: Unit, activation: Activation) -> tuple[str, SettingsLike | None]:
    quantizer, usage = activation.node.layer, activation.usage
    precision = quantizer.precision
    # Calibration clips low logits on purpose: a softmax does not feel it.
    are_logits = any(activation_of(node.layer) == "softmax" for node in unit.readers)
    if quantizer.has_range and not are_logits and usage.clipping_noise > _MOSTLY_CLIPPING * usage.gap.noise:
        reason = f"its range clips {usage.clipped:.2%} of the values; check that the calibration data is like this data"
        can_widen = precision.calibration != "minmax" and len(quantizer.sources) == 1
        return reason, {"calibration": "minmax"} if can_widen else None

    reason = f"{precision.format.name} is too coarse for its output"
    if not precision.is_integer:
        return reason, FLOAT
    if activation.channels and usage.range and not quantizer.fixed_range:
        spans = activation.channels.high - activation.channels.low
        share = np.percentile(spans[spans > 0], 25) / np.ptp(usage.range) if spans.any() else 1
        if share < _STARVED:
            levels = int(precision.format.max - precision.format.min) + 1
            few = f"under {int(share * levels) + 1} of {levels} levels"
            reason = f"its widest channels set the range, and a quarter of the channels span {few}"
    if precision.format.bits < 8:
        return reason, "int8" if precision.format.signed else "uint8"
    return reason, "int16" if precision.format.bits < 16 else None
