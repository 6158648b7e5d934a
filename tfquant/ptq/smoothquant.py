"""SmoothQuant (Xiao et al., 2023): where float values enter integer products, wide channels move into the weights."""

import math
from collections import Counter
from collections.abc import Iterator, Mapping

import keras
import numpy as np

from tfquant.formats import Integer
from tfquant.graph import Annotations, Graph, Node, Tensor, annotate
from tfquant.graph.annotation import rounds
from tfquant.graph.target import TARGETS
from tfquant.layers import Smoothing
from tfquant.ptq.equalization import Consumer, rescalable, step_of
from tfquant.ptq.preview import Channels
from tfquant.recipe import Precision, Recipe
from tfquant.registry import computes_as

# The paper's α: how much of a channel's range moves into the weights.
_STRENGTHS = (0.3, 0.4, 0.5, 0.6, 0.75, 1.0)
# Factors from one half of the data may widen the other half's range this much more than their own: three bits.
_SURPRISE = 8
# The gain in dB that pays for a multiplication. At the model's input it is a repair, since all else may be integer.
_WORTHWHILE, _WORTH_A_REPAIR = 1.0, 9.0


def smooth(graph: Graph, seen: Mapping[Tensor, Channels], recipe: Recipe) -> None:
    """Smooths each tensor that only products read, and that no integer kernel wrote, where that lowers the noise.

    Inside the model, a place that could need a `Smoothing` layer gets one whatever the data, so that checkpoints fit.
    """
    grids, readers, free = annotate(graph), graph.consumers(), rescalable(graph)
    producers = {y: node for node in graph.nodes for y in node.outputs}
    calls, exposed = Counter(node.layer for node in graph.nodes), graph.exposed()
    if not TARGETS[recipe.target].has_float:  # The factors may need a float multiplication.
        return

    def visit(node: Node) -> None:
        if not rounds(node) or len(node.layer.sources) != 1 or not isinstance(node.layer.precision.element, Integer):
            return
        x, products = node.inputs[0], readers[node.outputs[0]]
        producer, origins = producers.get(x), list(_origins(x, producers))
        is_static_input = not origins and not node.layer.precision.scaler
        if not free.issuperset(products) or any(_writes_integers(o, node, grids) for o in origins):
            return
        if node.outputs[0] in exposed or x.shape[-1] is None:
            return
        if node.layer.fixed_range or node.layer.activation or (is_static_input and not recipe.repair):
            return
        consumers: list[Consumer] = []
        gain, decibels = np.ones(x.shape[-1], np.float32), 0.0
        if x in seen and not any(product.is_untrained for product in products if product):
            consumers = [Consumer(product.layer, len(seen[x].low)) for product in products if product]
            gain, decibels = _best_gain(seen[x], consumers, node.layer.precision)
        pays = decibels >= (_WORTH_A_REPAIR if is_static_input else _WORTHWHILE)
        if is_static_input and not pays:
            return
        if is_static_input:
            text = f"repaired: its channels are rescaled in float before rounding, which gains {decibels:.0f} dB"
            graph.note(node.sources[-1], text)
        is_only_reader = readers[x] == [node] and x not in exposed
        if producer and is_only_reader and calls[producer.layer] == 1 and _takes_gain(producer):
            scaled = producer
        else:
            node.args = (graph.add(Smoothing(dtype=x.dtype), x, of=next(filter(None, products)), part="smoothing"),)
            scaled = graph.nodes[-1]
        if pays:
            for consumer in consumers:
                consumer.undo(gain)
            for variable in scaled.layer.weights:
                variable.assign(variable * gain)
            graph.gains[scaled.name] = gain.tolist()

    graph.rewrite(visit)


def _origins(x: Tensor, producers: Mapping[Tensor, Node]) -> Iterator[Node]:
    """The calls that computed a tensor's values. Whole numbers that are only converted count as inputs."""
    node = producers.get(x)
    if node and node.config.output == "same":
        yield from (origin for operand in node.operands for origin in _origins(operand, producers))
    elif node and (node.operands or node.layer.weights):
        yield node


def _writes_integers(node: Node, rounder: Node, grids: Annotations) -> bool:
    """Whether the rounding is a part of this call's integer kernel, so that nothing can come between them."""
    inputs = map(grids.quantizer, node.operands)
    reads_integers = all(each and each.precision and each.precision.is_integer for each in inputs)
    return (
        rounder.layer.precision.is_integer
        and node.config.output != "float"
        and reads_integers
        and node.name not in grids.graph.reasons
    )


def _takes_gain(node: Node) -> bool:
    layer = node.layer
    if not any(computes_as(layer, cls) for cls in (keras.layers.LayerNormalization, keras.layers.RMSNormalization)):
        return False
    on_last_axis = np.ravel(layer.axis).tolist() in ([-1], [node.inputs[0].ndim - 1])
    is_plain = not layer.activity_regularizer and not any(variable.constraint for variable in layer.weights)
    return on_last_axis and is_plain and getattr(layer, "gamma", True) is not None


def _best_gain(channels: Channels, consumers: list[Consumer], precision: Precision) -> tuple[np.ndarray, float]:
    """The gain for each channel that leaves the least noise in the products' outputs, and what it saves in dB."""
    peaks = _without_zeros(np.maximum(channels.high, -channels.low))
    weights = _without_zeros(np.max([consumer.peaks for consumer in consumers], 0))

    def noise(gain: np.ndarray) -> float:
        peak = (peaks * gain).max()
        if precision.scaler and not precision.scaler.spatial:  # A typical token is far narrower than the widest.
            peak = np.sqrt(np.square((channels.tokens * gain).max(1)).mean())
        step = step_of(precision, peak, bool(channels.low.min() >= 0))
        return sum(step**2 * each.passed_on(gain) + each.weight_noise(gain, channels.energy) for each in consumers)

    def gain_for(seen: np.ndarray, strength: float) -> np.ndarray:
        gain = weights ** (1 - strength) / _without_zeros(seen) ** strength
        return gain / np.median(gain)

    def holds_on_new_data(strength: float) -> bool:
        """Some layers have huge values in other channels for each input, which the factors would amplify."""
        for seen, unseen in channels.halves, channels.halves[::-1]:
            gain = gain_for(seen, strength)
            if (unseen * gain).max() * seen.max() > _SURPRISE * (seen * gain).max() * unseen.max():
                return False
        return True

    candidates = [gain_for(peaks, strength) for strength in filter(holds_on_new_data, _STRENGTHS)]
    gain = min(candidates or [np.ones_like(peaks)], key=noise).astype(np.float32)
    before, after = noise(np.ones_like(gain)), noise(gain)
    return gain, 10 * math.log10(before / after) if 0 < after < before < math.inf else 0.0


def _without_zeros(peaks: np.ndarray) -> np.ndarray:
    """A channel that was quiet in the first samples may not stay so, and must not be amplified without bound."""
    live = peaks[peaks > 0].astype(float)
    return np.maximum(peaks, np.quantile(live, 0.1, method="lower") if live.size else 1.0).astype(float)
