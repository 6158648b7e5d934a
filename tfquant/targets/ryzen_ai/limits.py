"""The limits of the Ryzen AI NPU's shifters, as an integer program over the tensors' positions.

A tensor with position `p` has the scale `2 ** -p`. Below, `i`, `w`, `b` and `o` are the quantizers of a layer's
input, weight, bias and output.
"""

import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import keras
import numpy as np

from tfquant.errors import TfquantError
from tfquant.graph import Graph, Node, annotate
from tfquant.layers import Quantizer, QuantizeWrapper
from tfquant.registry import computes_as, config_for
from tfquant.targets.ryzen_ai.layers import NpuHardSigmoid, is_npu_leaky_relu

# The cost of moving a position by one. A coarser step loses a bit; a finer one clips, which is far worse.
_COARSER = {"bias": 1, "weight": 2, "activation": 8}
_FINER = 100
_NEARLY_FREE = 0.01


class Limit(NamedTuple):
    """`low <= sum of the positions in plus - sum of those in minus <= high`."""

    plus: Sequence[Quantizer]
    minus: Sequence[Quantizer]
    low: float
    high: float

    @property
    def holds(self) -> bool:
        return self.low <= sum(map(position, self.plus)) - sum(map(position, self.minus)) <= self.high


def position(quantizer: Quantizer) -> int:
    """How many of the tensor's bits lie after the binary point."""
    return -round(math.log2(float(quantizer.grid().scale)))


def breaks_limits(graph: Graph) -> bool:
    """Whether any shift is beyond what the NPU can do."""
    return not all(limit.holds for _, limit in _limits(graph))


def meet_limits(graph: Graph) -> dict[str, float]:
    """Moves the scales of a quantized graph as little as makes every limit hold at once, and notes each move.

    Returns the activations' new scales, by layer.
    """
    limits = list(_limits(graph))
    broken = [node.name for node, limit in limits if not limit.holds]
    if not broken:
        return {}
    quantizers = list(dict.fromkeys(q for _, limit in limits for q in (*limit.plus, *limit.minus)))
    layers = {node.layer.bias_quantizer: node.layer for node, _ in limits if isinstance(node.layer, QuantizeWrapper)}
    zeros = {bias for bias, wrapper in layers.items() if bias and not np.any(wrapper.folded_weights()[1])}
    moves = _solve([limit for _, limit in limits], quantizers, zeros)
    if moves is None:
        raise TfquantError(f"No scales meet the NPU's limits at {broken[0]!r}. Leave that layer in float with a rule.")
    scales = {}
    for quantizer, move in zip(quantizers, moves, strict=True):
        if move:
            old = position(quantizer)
            quantizer.scale.assign(quantizer.scale * 2.0**-move)
            scales.update({names[-1]: 2.0 ** -(old + move) for names in quantizer.sources})
            owner = next(node for node, limit in limits if quantizer in (*limit.plus, *limit.minus))
            name = quantizer.sources[0][-1] if quantizer.sources else owner.name
            change = f"from 2^{-old} to 2^{-old - move}{', which may clip,' if move > 0 else ''}"
            if quantizer not in zeros:
                graph.note(name, f"its {quantizer.role} scale goes {change} to meet the NPU's shift limits")
    return scales


def _solve(limits: list[Limit], quantizers: list[Quantizer], zeros: set[Quantizer]) -> list[int] | None:
    """How far each position moves. The unknowns are its steps up and its steps down."""
    import scipy.optimize

    column = {quantizer: index for index, quantizer in enumerate(quantizers)}
    matrix = np.zeros((len(limits), len(quantizers)))
    for row, limit in zip(matrix, limits, strict=True):
        np.add.at(row, [column[q] for q in limit.plus], 1)
        for quantizer in limit.minus:
            row[column[quantizer]] -= 1
    now = matrix @ [position(quantizer) for quantizer in quantizers]
    low, high = np.transpose([(limit.low, limit.high) for limit in limits])
    costs = np.transpose([(_NEARLY_FREE,) * 2 if q in zeros else (_FINER, _COARSER[q.role]) for q in quantizers])
    result = scipy.optimize.milp(
        costs.ravel(),
        integrality=1,
        bounds=scipy.optimize.Bounds(0, [np.inf if quantizer.has_range else 0 for quantizer in quantizers] * 2),
        constraints=scipy.optimize.LinearConstraint(np.hstack([matrix, -matrix]), low - now, high - now),
    )
    return np.subtract(*np.rint(result.x).reshape(2, -1)).astype(int).tolist() if result.success else None


def _limits(graph: Graph) -> Iterator[tuple[Node, Limit]]:
    grids = annotate(graph)
    gates = {grids.result(node)[0] for node in graph.nodes if isinstance(node.layer, NpuHardSigmoid)}
    for node in graph.nodes:
        if isinstance(node.layer, Quantizer) or node.config.output == "float":
            continue
        inputs, (o, fused) = list(map(grids.quantizer, node.operands)), grids.result(node)
        leaky = any(is_npu_leaky_relu(each.layer) for each in fused)
        if o is None or not inputs or None in inputs:
            continue
        wrapper = node.layer if isinstance(node.layer, QuantizeWrapper) else None
        weights = [*wrapper.weight_quantizers, *filter(None, [wrapper.bias_quantizer])] if wrapper else []
        involved: list[Any] = [*inputs, o, *weights]
        if not all(quantizer.is_calibrated for quantizer in involved):
            continue
        if all(map(_has_position, involved)):
            yield from ((node, limit) for limit in _limits_of(node, inputs, weights, o, leaky, gates))
        elif wrapper:
            graph.note(node.name, "the NPU's limits are not applied: they are for 8 bits and one power-of-two scale")


def _limits_of(
    node: Node, inputs: list[Any], weights: list[Quantizer], o: Quantizer, leaky: bool, gates: set[keras.Layer]
) -> Iterator[Limit]:
    layer, config = node.layer, node.config
    is_sum = any(computes_as(layer, cls) for cls in (keras.layers.Add, keras.layers.Subtract))
    if weights and config_for(layer.layer).linear:
        (i,), (w, *biases) = inputs, weights
        yield Limit([w, i], [o], 0, 16)
        for b in biases:
            yield Limit([w, i], [b], 0 if leaky else -math.inf, 15)
            # The same as w + i - b >= (w + i - o) - 16.
            yield Limit([b], [o], -math.inf, 16)
    elif len(inputs) == 2 and (is_sum or getattr(layer, "kind", None) in ("Add", "Subtract")):
        coarse, fine = sorted(inputs, key=position)
        yield Limit([fine], [coarse], -7, 7)
        yield Limit([coarse], [o], -7, 25)
        yield Limit([fine], [o], -7, math.inf)
    elif len(inputs) == 2 and config.family == "multiply":
        yield Limit(inputs, [o], 0, 32 if gates.isdisjoint(inputs) else 15)
    elif isinstance(layer, NpuHardSigmoid):
        yield Limit(inputs, [], 0, 15)
        yield Limit([o], [], 7, math.inf)
        yield Limit([o], inputs, -math.inf, 14)
    elif config.output in ("same", "shared"):
        yield from (Limit([i], [o], 0, 0) for i in inputs if i is not o)


def _has_position(quantizer: Quantizer) -> bool:
    precision = quantizer.precision
    if not (precision and precision.is_integer and precision.format.bits <= 8):
        return False
    return precision.scale == "power_of_two" and precision.granularity == "tensor" and not precision.zero_point
