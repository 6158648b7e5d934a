"""`compare`'s findings: why a layer causes much of the error, and its remedy as a rule."""

from typing import NamedTuple

import numpy as np

from tfquant.analysis.measuring import Activation, Measurements
from tfquant.analysis.results import Finding
from tfquant.analysis.units import Unit
from tfquant.diagnosis import advice
from tfquant.graph import Graph, Node, Record
from tfquant.graph.sites import sites_of
from tfquant.graph.target import Target
from tfquant.recipe import Rule, SettingsLike, resolve
from tfquant.registry import activation_of

# A range chosen for the least error leaves about half of that error to clipping.
_MOSTLY_CLIPPING = 0.8
# Channels that get this small a part of the range have lost three bits.
_STARVED = 1 / 8
# More would not be read.
_MOST_FINDINGS = 5
# A cause is worth a rule if it is at least this large, relative to the largest.
_WORTH_A_RULE = 0.2

Noises = dict[tuple[Unit, str], float]
"""By layer and role, the noise that it alone causes at the output."""


class _Answer(NamedTuple):
    """`rule` is None if no rule would help."""

    reason: str
    rule: Rule | None


def findings_of(noises: Noises, measured: Measurements, record: Record) -> list[Finding]:
    """The largest causes, the worst first."""
    findings = []
    for (unit, role), noise in sorted(noises.items(), key=lambda item: -item[1])[:_MOST_FINDINGS]:
        if noise <= _WORTH_A_RULE * max(noises.values()):
            break
        if role == "activation" and (activation := measured.worst_activation(unit)):
            reason, rule = _for_activations(unit, activation, record, measured.twins.float_graph)
        else:
            reason, rule = _for_weights(unit, record)
        findings.append(Finding(unit.name, role, noise / sum(noises.values()), reason, rule))
    return findings


def _for_weights(unit: Unit, record: Record) -> _Answer:
    precision = next(filter(None, (precision for _, precision in unit.weights)), None)
    if precision is None or record.recipe is None:
        return _Answer("its weights are too coarse", None)
    family = next((node.config.family for node in unit.wrapped), None)
    settings = advice.for_weights(precision, family, record.target).settings
    needs_scales = isinstance(settings, dict) and "granularity" in settings
    reason = (
        "all its channels share one scale" if needs_scales else f"{precision.format.name} is too coarse for its weights"
    )
    return _Answer(reason, Rule(name=unit.name, weight=settings))


def _for_activations(unit: Unit, activation: Activation, record: Record, float_graph: Graph | None) -> _Answer:
    reason, settings = _diagnose(unit, activation, record.target)
    if settings is None or record.recipe is None or float_graph is None:
        return _Answer(reason, None)
    sites = {node.name: (node, resolve(record.recipe, site)) for node, site in sites_of(float_graph).items()}
    readers = [node.name for node in unit.readers if node.name in sites]
    own = [sites[node.name] for node in unit.nodes if node.name in sites]
    # Where a reader asks for the format, or integer work resumes after float, the producer has no say.
    decides = not own or any(
        roles.get("activation") and node.config.output != "float" and (node.config.output != "same" or _joins(node))
        for node, roles in own
    )
    if readers and (not decides or any(sites[name][1].get("input") for name in readers)):
        return _Answer(reason, Rule(name=list(dict.fromkeys(readers)), input=settings))
    return _Answer(reason, Rule(name=unit.name, activation=settings))


def _joins(node: Node) -> bool:
    return len(node.operands) > 1


def _diagnose(unit: Unit, activation: Activation, target: Target) -> tuple[str, SettingsLike | None]:
    quantizer, usage = activation.node.layer, activation.usage
    precision = quantizer.precision
    # Calibration clips low logits on purpose: a softmax does not feel it.
    are_logits = any(activation_of(node.layer) == "softmax" for node in unit.readers)
    if quantizer.has_range and not are_logits and usage.clipping_noise > _MOSTLY_CLIPPING * usage.gap.noise:
        reason = f"its range clips {usage.clipped:.2%} of the values; check that the calibration data is like this data"
        can_widen = precision.calibration != "minmax" and len(quantizer.sources) == 1
        return reason, {"calibration": "minmax"} if can_widen else None

    reason = f"{precision.format.name} is too coarse for its output"
    if precision.is_integer and activation.channels and usage.range and not quantizer.fixed_range:
        spans = activation.channels.high - activation.channels.low
        share = np.percentile(spans[spans > 0], 25) / np.ptp(usage.range) if spans.any() else 1
        if share < _STARVED:
            levels = int(precision.format.max - precision.format.min) + 1
            few = f"under {int(share * levels) + 1} of {levels} levels"
            reason = f"its widest channels set the range, and a quarter of the channels span {few}"
    return reason, advice.for_activation(precision, target).settings
