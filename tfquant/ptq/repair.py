"""Finding the few tensors that ruin a quantized model, and the rules that mend them."""

import glob
import itertools
import math
from collections import defaultdict
from collections.abc import Iterator
from typing import NamedTuple

from tfquant.diagnosis import advice
from tfquant.diagnosis.sensitivity import Probe
from tfquant.graph import Annotations, Graph, Node
from tfquant.graph.annotation import rounds
from tfquant.graph.sites import input_site, sites_of
from tfquant.graph.target import TARGETS, Target
from tfquant.layers import QuantizeWrapper
from tfquant.metrics import noise_of
from tfquant.recipe import FLOAT, Recipe, Rule, SettingsLike, Site
from tfquant.recipe.rule import ROLES

# A repair aims this many dB above the least acceptable figure.
MARGIN = 12
# In dB. It stands in for an infinite figure.
_EXACT = 99
# Costly repairs take weights off their bits, or a product off integers. So they are few, and must win a bit together.
_MOST_COSTLY, _WORTH_THE_COST = 4, 4


class Cause(NamedTuple):
    """A tensor's rounding, and its remedy."""

    layer: str
    noise: float
    """At the output, as a share of the signal."""
    remedy: str
    rules: list[Rule]
    needs_float: bool
    is_costly: bool
    quadruples: bool = False
    """Whether a kernel would be stored in float."""

    def contradicts(self, recipe: Recipe, sites: list[Site]) -> bool:
        """Whether the user, or `search`, chose this tensor's rounding by its layer's name. That choice stands."""
        rivals = [
            (own, rule)
            for own, rule in itertools.product(self.rules, recipe.rules)
            if rule.name and any(getattr(own, role) and getattr(rule, role) for role in ROLES)
        ]
        return any(own.selects(site) and rule.selects(site) for own, rule in rivals for site in sites)


def find_causes(probe: Probe, grids: Annotations, target: Target) -> list[Cause]:
    """Every tensor that is rounded, the worst first."""
    groups: dict[object, list[Node]] = defaultdict(list)
    for node in grids.graph.nodes:
        if rounds(node) or (isinstance(node.layer, QuantizeWrapper) and node.layer.weight_precision):
            groups[node.layer].append(node)
    named = {node.name: node for node in grids.graph.nodes}
    noises = probe.noises(list(groups.values())).tolist()
    causes = []
    for nodes, noise in zip(groups.values(), noises, strict=True):
        if rounds(nodes[0]):
            causes.append(_of_activation(nodes, noise, grids, named, target))
        else:
            causes.append(_of_weights(nodes[0], noise, target))
    return sorted(causes, key=lambda cause: -cause.noise)


def choose_repairs(causes: list[Cause], least_sqnr: float, recipe: Recipe, graph: Graph) -> list[Cause]:
    """As few as bring the noise well below what is acceptable, or near what the others leave."""
    goal = noise_of(least_sqnr + MARGIN)
    sites = [*sites_of(graph).values(), *map(input_site, graph.flat_inputs)]
    has_float = TARGETS[recipe.target].has_float
    # A cause 30 dB below the goal is not worth a rule.
    allowed = [cause for cause in causes if cause.noise > goal / 1000 and (has_float or not cause.needs_float)]
    allowed = [cause for cause in allowed if not cause.contradicts(recipe, sites)]
    cheap = [cause for cause in allowed if not cause.is_costly]
    cheap_noise = sum(cause.noise for cause in cheap)
    other_noise = sum(cause.noise for cause in causes if cause not in cheap)

    # A costly repair is only for a cause that is within a bit of the goal by itself.
    candidates = [cause for cause in allowed if cause.is_costly and cause.noise > noise_of(least_sqnr + MARGIN + 6)]
    # And four times a layer's size is only for one that is within a bit of ruining the model by itself.
    candidates = [cause for cause in candidates if not cause.quadruples or cause.noise > noise_of(least_sqnr + 6)]
    costly = list(_until(candidates[:_MOST_COSTLY], other_noise, goal))
    left = other_noise - sum(cause.noise for cause in costly)
    if left * _WORTH_THE_COST > other_noise:
        costly, left = [], other_noise

    # A fiftieth of what is left anyway is under a tenth of a decibel.
    goal_for_cheap = max(goal - left, left / 50)
    chosen = [*costly, *_until(cheap, cheap_noise, goal_for_cheap)]
    return sorted(chosen, key=lambda cause: -cause.noise)


def rules_of(repairs: list[Cause]) -> list[Rule]:
    """A rule that keeps a product's input on integers yields to one that takes that input off them."""
    return sorted((rule for cause in repairs for rule in cause.rules), key=lambda rule: rule.activation is None)


def gain_of(repair: Cause, reached: float) -> float:
    """In dB, what the repaired model would lose without this repair."""
    return 10 * math.log10(1 + repair.noise / noise_of(min(reached, _EXACT)))


def _until(causes: list[Cause], noise: float, goal: float) -> Iterator[Cause]:
    for cause in causes:
        if noise <= goal:
            return
        noise -= cause.noise
        yield cause


def _of_weights(node: Node, noise: float, target: Target) -> Cause:
    remedy = advice.for_weights(node.layer.weight_precision, node.config.family, target)
    return Cause(
        node.name,
        noise,
        remedy.text,
        [_rule(node, weight=remedy.settings)],
        remedy.leaves_bytes,
        True,
        remedy.settings == FLOAT,
    )


def _of_activation(
    calls: list[Node], noise: float, grids: Annotations, named: dict[str, Node], target: Target
) -> Cause:
    readers = list(dict.fromkeys(reader for call in calls for reader in grids.readers[call]))
    products = [node for node in readers if isinstance(node.layer, QuantizeWrapper)]
    remedy = advice.for_activation(calls[0].layer.precision, target)
    settings, widens = remedy.settings, not remedy.leaves_bytes
    rules, is_costly = [], widens or bool(products)
    for call in calls:
        writer = named.get(call.sources[0])
        if writer is None:
            rules.append(
                Rule(name=glob.escape(call.sources[0]), layer="InputLayer", activation=settings, optional=True)
            )
        elif not widens or writer.name not in grids.graph.reasons:
            # Runtimes have integer kernels with float results for dense layers, and not for convolutions.
            source = grids.quantizer(writer.operands[0]) if writer.config.family == "dense" and not widens else None
            is_costly |= writer.config.family == "convolution"
            rules.append(_rule(writer, activation=settings, input=source and source.precision))
    rules += [_rule(node, input=settings) for node in (readers if widens else products)]
    return Cause(grids.joins.get(calls[0], calls[0]).sources[0], noise, remedy.text, rules, not widens, is_costly)


def _rule(node: Node, **roles: SettingsLike | None) -> Rule:
    """The family keeps the rule from the other parts of the same layer."""
    return Rule(name=glob.escape(node.name), layer=node.config.family, optional=True, **roles)  # type: ignore[arg-type]
