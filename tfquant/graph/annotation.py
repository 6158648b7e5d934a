"""The annotated graph: which grid each tensor lies on, and what each call is to the user and to the runtime."""

from collections import defaultdict
from collections.abc import Callable, Mapping
from functools import cached_property
from typing import NamedTuple

from tfquant.graph.graph import Graph, Node, Tensor, is_float
from tfquant.layers import Quantizer, unwrapped
from tfquant.registry import activation_of


class Origin(NamedTuple):
    """One of the user's layers: its name and its class."""

    name: str
    kind: str


class Annotations:
    """Placement writes these call by call. For a finished graph, `annotate` derives them."""

    def __init__(self, graph: Graph) -> None:
        self.graph = graph
        self.rounders: dict[Tensor, list[Node]] = {}
        """For each tensor on a grid, the calls that rounded its values. They share one quantizer."""
        self.joins: dict[Node, Node] = {}
        """For each of those calls whose result is joined with another's on their common grid, the first to do so."""
        self.readers: dict[Node, list[Node]] = defaultdict(list)
        """For each of those calls, the calls that compute with its result."""

    def add_rounder(self, node: Node) -> None:
        self.rounders[node.outputs[0]] = [node]

    def add(self, node: Node) -> None:
        """A call that only moves values of one grid leaves them on it."""
        behind = list(dict.fromkeys(rounder for x in node.operands for rounder in self.rounders.get(x, ())))
        if node.config.output != "same" and not isinstance(node.layer, Quantizer):
            for rounder in behind:
                self.readers[rounder].append(node)
        elif self.rounders.keys() >= set(node.operands) and len({rounder.layer for rounder in behind}) == 1:
            self.rounders.update(dict.fromkeys(filter(is_float, node.outputs), behind))
            for rounder in behind if len(behind) > 1 else ():
                self.joins.setdefault(rounder, node)

    def quantizer(self, tensor: Tensor) -> Quantizer | None:
        """Whose grid the tensor is on. Every tensor with the same answer shares that grid."""
        return self.rounders[tensor][0].layer if tensor in self.rounders else None

    def result(self, node: Node) -> tuple[Quantizer | None, list[Node]]:
        """The grid that the call's result is on or goes to, and the activations that are applied on the way."""
        fused: list[Node] = []
        while node.outputs[0] not in self.rounders and (follower := self._followers.get(node)):
            if activation_of(follower.layer) in ("relu", "relu6") or follower in self.hosts:
                fused.append(follower)
            elif not isinstance(follower.layer, Quantizer):
                return None, []
            node = follower
        return self.quantizer(node.outputs[0]), fused

    def is_integer(self, node: Node) -> bool:
        """Whether the call reads and writes integers alone."""
        grids = [*map(self.quantizer, node.operands), self.result(node)[0]]
        return node.config.output != "float" and all(q and q.precision and q.precision.is_integer for q in grids)

    def origin(self, node: Node) -> Origin:
        """The user's layer that the call is, is a part of, or is fused into. A quantizer's is that of its tensor."""
        name = self.hosts.get(node, node.sources[0])
        layer = unwrapped(node.layer)
        return Origin(*self.graph.origins.get(name, (name, getattr(layer, "kind", type(layer).__name__))))

    @cached_property
    def hosts(self) -> Mapping[Node, str]:
        """For each activation that a runtime fuses although no rounding could replace it, the layer before it."""
        sources = {node: follower.sources for node, follower in self._followers.items() if rounds(follower)}
        return {node: names[0] for node, names in sources.items() if node.name in names[1:]}

    @cached_property
    def _followers(self) -> Mapping[Node, Node]:
        return self.graph.followers()


def rounds(node: Node) -> bool:
    """Whether the call is a quantizer's that rounds values, and not only gradients."""
    return isinstance(node.layer, Quantizer) and node.layer.precision is not None


def annotate(graph: Graph, is_rounder: Callable[[Node], bool] = rounds) -> Annotations:
    """Derives the annotations of a finished graph."""
    annotations = Annotations(graph)
    for node in graph.nodes:
        (annotations.add_rounder if is_rounder(node) else annotations.add)(node)
    return annotations
