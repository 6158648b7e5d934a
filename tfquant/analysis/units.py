"""A quantized graph, regrouped into the layers that the user knows."""

import math
from dataclasses import dataclass, field

import keras
import tensorflow as tf

from tfquant import _internals
from tfquant.formats.shapes import count_blocks
from tfquant.graph import Annotations, Node, Tensor
from tfquant.graph.annotation import rounds
from tfquant.layers import Quantizer, QuantizeWrapper
from tfquant.recipe import Precision
from tfquant.registry import bias_of, weights_of


@dataclass(eq=False)
class Unit:
    """One of the user's layers, with the parts it was split into and the layers that were merged into it."""

    name: str
    kind: str
    output: Tensor
    nodes: list[Node] = field(default_factory=list)
    rounders: list[Node] = field(default_factory=list)
    """The calls of the quantizers that this layer answers for. A concatenation answers for a range that it shares."""
    readers: list[Node] = field(default_factory=list)
    """The calls that compute with what those have rounded."""
    fused: list[str] = field(default_factory=list)
    precision: Precision | None = None
    """Of the output."""
    weights: list[tuple[int, Precision | None]] = field(default_factory=list)
    """The size and precision of each weight that can be quantized."""
    other_bytes: int = 0
    """For biases, scales, zero points and all other variables."""

    @property
    def wrapped(self) -> list[Node]:
        return [node for node in self.nodes if isinstance(node.layer, QuantizeWrapper)]

    @property
    def bytes(self) -> int:
        return self.other_bytes + sum(math.ceil(size * bits_of(precision) / 8) for size, precision in self.weights)


def bits_of(precision: Precision | None) -> int:
    """Of one value. None is float32."""
    return precision.format.bits if precision else 32


def bytes_of(variables: list[keras.Variable]) -> int:
    """Their size in their own types."""
    return sum(math.prod(variable.shape) * tf.as_dtype(variable.dtype).size for variable in variables)


def units_of(grids: Annotations) -> list[Unit]:
    """In running order. A model's input is among them if it is rounded."""
    graph = grids.graph
    units = {x.name: Unit(x.name, "InputLayer", x) for x in graph.flat_inputs}
    for node in graph.nodes:
        if isinstance(node.layer, Quantizer) and not rounds(node):
            continue
        origin, quantizer = grids.origin(node), grids.quantizer(node.outputs[0])
        unit = units.setdefault(origin.name, Unit(*origin, node.outputs[0]))
        unit.output, unit.precision = node.outputs[0], quantizer.precision if quantizer else None
        if rounds(node):
            parts = (name.removeprefix(f"{unit.name}_") if name in graph.origins else name for name in node.sources[1:])
            unit.fused += [name for name in parts if name not in (*unit.fused, unit.name, *folded_into(unit))]
        else:
            unit.nodes.append(node)
    for node in filter(rounds, graph.nodes):
        unit = units[grids.origin(grids.joins.get(node, node)).name]
        unit.rounders.append(node)
        unit.readers += grids.readers[node]

    counted: set[int] = set()
    for unit in units.values():
        for layer in dict.fromkeys(node.layer for node in (*unit.nodes, *unit.rounders)):
            _count_storage(unit, layer, counted)
    return [unit for unit in units.values() if unit.nodes or unit.precision]


def folded_into(unit: Unit) -> list[str]:
    """The names of the batch norms that are folded into the layer."""
    norms = (node.layer.norm.name for node in unit.wrapped if node.layer.norm)
    return [name for name in dict.fromkeys(norms) if name != unit.name]


def _count_storage(unit: Unit, layer: keras.Layer, counted: set[int]) -> None:
    """Adds what a deployed model holds for this layer. `counted` keeps shared variables from counting twice."""

    def is_new(item: object) -> bool:
        known = id(item) in counted
        counted.add(id(item))
        return not known

    for inner in _internals.all_layers(layer):
        if isinstance(inner, QuantizeWrapper) and is_new(inner):
            weights = [weight.variable for weight in weights_of(inner.layer)]
            unit.weights += [(math.prod(w.shape), inner.weight_precision) for w in weights if is_new(w)]
            for quantizer, weight in zip(inner.weight_quantizers, weights, strict=True):
                if quantizer.precision and (scaler := quantizer.precision.scaler):
                    unit.other_bytes += math.prod(count_blocks(weight.shape, quantizer.block)) * scaler.scale_bytes
            bias = inner.norm.moving_mean if inner.norm else bias_of(inner.layer)
            if bias is not None:
                unit.other_bytes += math.ceil(math.prod(bias.shape) * bits_of(inner.bias_precision) / 8)
            counted.update(map(id, [bias_of(inner.layer), *(inner.norm.weights if inner.norm else ())]))
        elif isinstance(inner, Quantizer) and is_new(inner):
            counted.update(map(id, inner.weights))
            if inner.has_range:
                zero_point = 0 if inner.zero_point is None else math.ceil(bits_of(inner.precision) / 8)
                unit.other_bytes += math.prod(inner.scale.shape) * (4 + zero_point)
    unit.weights += [(math.prod(w.variable.shape), None) for w in weights_of(layer) if is_new(w.variable)]
    unit.other_bytes += bytes_of(list(filter(is_new, layer.weights)))
