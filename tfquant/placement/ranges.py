"""Activation ranges while they are being planned, and how they become `Quantizer` layers."""

import math
from dataclasses import dataclass, field
from typing import NamedTuple

import keras
import numpy as np

from tfquant.graph.graph import Graph, Node, Tensor, like, scope_name
from tfquant.layers import Quantizer
from tfquant.recipe import Precision
from tfquant.registry import activation_of

# Sharing a range may cost the narrowest tensor two bits.
_STARVING_RATIO = 4


class Extent(NamedTuple):
    """Roughly, a tensor's values on the first samples."""

    low: float
    high: float
    mean: float
    narrowest: float
    """The least width of a channel that is not constant."""

    @property
    def width(self) -> float:
        """Of the range that holds the values and zero."""
        return max(self.high, 0) - min(self.low, 0)

    @property
    def waste(self) -> float:
        """How many times wider than its narrowest channel that range is."""
        return self.width / self.narrowest if self.narrowest else math.inf


@dataclass(eq=False)
class Use:
    """One tensor that is rounded to a range."""

    node: Node
    """The call of the quantizer-to-be. Its layer is the `Range`, and its outputs the rounded tensor and the scale."""
    names: list[str]
    extent: Extent | None = None
    relu: Node | None = None


@dataclass(eq=False)
class Range:
    """What will be one `Quantizer`."""

    precision: Precision
    fixed: tuple[float, float] | None = None
    trainable: bool = True
    requested: bool = False
    uses: list[Use] = field(default_factory=list)

    def request(self, precision: Precision) -> None:
        """A reader's `input` role overrides the producer's `activation`; among readers the most bits win."""
        if not self.requested or precision.format.bits > self.precision.format.bits:
            self.precision, self.requested = precision, True

    def absorb(self, other: "Range") -> None:
        if other is self:
            return
        if other.requested:
            self.request(other.precision)
        self.trainable |= other.trainable
        for use in other.uses:
            use.node.layer = self
        self.uses += other.uses


def add_use(graph: Graph, x: Tensor, range: Range, names: list[str], extent: Extent | None) -> Use:
    """Appends the call that will round `x` to the range."""
    graph.nodes.append(Node(range, names[-1], (x,), {}, [like(x), keras.KerasTensor((), "float32")]))
    range.uses.append(Use(graph.nodes[-1], names, extent))
    return range.uses[-1]


def starved_by_sharing(ranges: list[Range]) -> list[str]:
    """The names of the tensors that would use too little of one common range."""
    extents = {use.names[-1]: use.extent for range in ranges for use in range.uses if use.extent}
    common = np.ptp([0, *(end for extent in extents.values() for end in (extent.low, extent.high))])
    return [name for name, extent in extents.items() if 0 < extent.width * _STARVING_RATIO < common]


def make_quantizers(graph: Graph) -> None:
    """Gives each planned call its layer, and drops the ReLUs that the rounding does anyway."""
    read = graph.consumers()
    order = {node: index for index, node in enumerate(graph.nodes)}
    absorbed = set()
    for range in dict.fromkeys(node.layer for node in graph.nodes if isinstance(node.layer, Range)):
        range.uses.sort(key=lambda use: order[use.node])
        precision, activation = range.precision, _absorbed_activation(range)
        quantizer = Quantizer(
            precision,
            activation=activation,
            fixed_range=range.fixed if precision.is_integer else None,
            sources=[use.names for use in range.uses],
            trainable=range.trainable,
        )
        name = graph.claim(quantizer, scope_name(f"{range.uses[0].names[-1]}_quantizer"))
        # Keras takes every call of a layer to have as many outputs as its first.
        return_scale = any(read[use.node.outputs[1]] for use in range.uses)
        for site, use in enumerate(range.uses):
            options = {"site": site, "return_scale": return_scale}
            use.node.layer, use.node.name = quantizer, name
            use.node.kwargs = {key: value for key, value in options.items() if value}
            use.node.outputs = use.node.outputs[: 1 + return_scale]
            absorbed.add(use.relu if activation else None)
    graph.rewrite(lambda node: node.inputs[0] if node in absorbed else None)


def _absorbed_activation(range: Range) -> str | None:
    kinds = {activation_of(use.relu.layer) if use.relu else None for use in range.uses}
    kind = kinds.pop()
    return kind if not kinds and range.precision.absorbs(kind) else None
