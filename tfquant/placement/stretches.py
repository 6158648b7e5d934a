"""The stretches of a graph that stay float, so that a tensor is rounded only where an integer kernel needs it.

A weighted product runs on integers wherever it is. The operations between products have a choice: they stay float
where 8 linear bits would ruin their values, and where integers would only add a rounding to a float stretch.
"""

import math
from collections.abc import Collection, Iterator, Mapping

import numpy as np

from tfquant.graph.graph import Graph, Node, Tensor, is_float
from tfquant.graph.target import Target
from tfquant.layers import ChannelScale, Operation
from tfquant.passes.normalization import WIDEST_SPREAD
from tfquant.placement.ranges import Extent
from tfquant.registry import weights_of

# A constant this large stands for minus infinity. BERT's mask has -1e4.
_FILL = 1e4
# An additive mask is zero where it lets through, and at least this far below elsewhere. Swin's is -100.
_MASK = 50
# A softmax's grid has 256 steps, of which the average class must get two. Events are rare below one in 32.
_MOST_CLASSES, _RARE = 128, 1 / 32
# These take a tensor's shape or order, and not its values.
_INDIFFERENT = ("Shape", "Size", "ZerosLike", "OnesLike", "Argmax", "Argmin")


def float_stretches(
    graph: Graph,
    target: Target,
    free: Collection[Node],
    unrounded: Collection[Node],
    extents: Mapping[Tensor, Extent],
) -> dict[Node, str]:
    """The calls that stay float, each with the reason.

    `free` are those on whose integers the recipe does not insist, and `unrounded` those whose output it makes float.
    """
    search = _Search(graph, target, {*free, *unrounded}, extents)
    search.keep_fills()
    search.keep_raw_features()
    if target.has_float:
        search.keep_small_probabilities()
    search.spread_backward()
    if target.has_float:
        search.spread_forward(unrounded)
        search.spread_backward()
    return search.reasons


class _Search:
    def __init__(self, graph: Graph, target: Target, free: Collection[Node], extents: Mapping[Tensor, Extent]) -> None:
        self.graph, self.extents, self.consumers = graph, extents, graph.consumers()
        self.operands = {node: node.operands for node in graph.nodes}
        configs = {node: node.config for node in graph.nodes}
        self.moves = {node for node in graph.nodes if configs[node].output == "same" and len(self.operands[node]) == 1}
        computing = [node for node in graph.nodes if node not in self.moves and configs[node].output != "float"]
        self.reasons = {
            node: "no integer kernel computes it" for node in computing if node in free and not target.has_kernel(node)
        }
        self.strict = {node for node in graph.nodes if configs[node].output == "float"} | self.reasons.keys()
        """The float calls that must get their inputs unrounded."""
        self.products = {node for node in computing if node not in self.strict and _is_product(node)}
        self.optional = [node for node in computing if node in free and node not in self.strict | self.products]
        self.raw = set(graph.flat_inputs)
        """The tensors that no weights have touched."""
        for node in graph.nodes:
            if node not in self.products and self.raw.issuperset(self.operands[node]):
                self.raw.update(node.outputs)

    def keep(self, node: Node, reason: str) -> None:
        self.reasons.setdefault(node, reason)
        self.strict.add(node)

    def keep_fills(self) -> None:
        """Up to the softmax, or the like, that turns a fill value into a zero."""
        optional, filled = set(self.optional), set[Tensor]()
        for node in self.graph.nodes:
            if node in self.products:
                continue
            has_fill = any(map(_is_fill, _constants(node))) or self._adds_mask(node)
            if has_fill or not filled.isdisjoint(self.operands[node]):
                if node in optional:
                    self.keep(node, "it handles a mask or a fill value")
                filled.update(() if isinstance(node.config.output, tuple) else node.outputs)

    def _adds_mask(self, node: Node) -> bool:
        raw = [x for x in self.operands[node] if x in self.raw]
        seen = [self.extents[x] for x in raw if x in self.extents and len(raw) < len(self.operands[node])]
        return any(extent.low <= -_MASK and extent.high <= 0 for extent in seen)

    def keep_raw_features(self) -> None:
        """Up to the scaling that makes them alike. Without data, a constant for each feature shows such a scaling."""
        optional, least_waste = set(self.optional), {x: self.extents[x].waste for x in self.raw if x in self.extents}
        for node in reversed(self.graph.nodes):
            if not self.raw.issuperset(node.outputs):
                continue
            later = min((least_waste.get(y, math.inf) for y in node.outputs), default=math.inf)
            wastes = [self.extents[x].waste for x in (*self.operands[node], *node.outputs) if x in self.extents]
            scales_features = isinstance(node.layer, Operation) and any(x.size > 1 for x in _constants(node))
            if node in optional and (max(wastes) > WIDEST_SPREAD * later / 2 if wastes else scales_features):
                self.keep(node, "its features differ too much to share one range")
            for x in self.operands[node]:
                least_waste[x] = min(least_waste.get(x, math.inf), later)

    def keep_small_probabilities(self) -> None:
        for node in self.optional:
            y = node.outputs[0]
            if node.config.family == "softmax":
                sizes = [y.shape[axis] or math.inf for axis in np.ravel(getattr(node.layer, "axis", -1))]
                is_small = math.prod(sizes) > _MOST_CLASSES
            else:
                is_rare = node.config.family == "sigmoid" and y in self.extents and self.extents[y].mean < _RARE
                is_small = is_rare and None in self._readers(y)
            if is_small:
                self.reasons.setdefault(node, "its small probabilities would round to zero")

    def spread_backward(self) -> None:
        """A call whose result no integer kernel reads has no reason to round it, and an index must be exact."""
        optional, indices = set(self.optional), set[Tensor]()
        for node in reversed(self.graph.nodes):
            leads_to_index = not indices.isdisjoint(node.outputs)
            if node in optional and leads_to_index:
                self.keep(node, "its result leads to an index")
            elif node in optional:
                readers = [reader for y in node.outputs for reader in self._readers(y) if reader]
                if not self.strict.isdisjoint(readers) or (readers and self.reasons.keys() >= set(readers)):
                    self.reasons.setdefault(node, "only a float operation needs its result")
            passes_index = leads_to_index and node not in self.products
            if passes_index or node.config.family == "embedding" or _makes_index(node):
                indices.update(filter(is_float, node.inputs if node.config.inputs == 0 else self.operands[node]))

    def spread_forward(self, given: Collection[Node]) -> None:
        """A float stretch ends at the next product, which rounds its input anyway."""
        optional, floats = set(self.optional), set[Tensor]()
        for node in self.graph.nodes:
            unrounded = floats.intersection(self.operands[node])
            if node in optional and any(self.products.isdisjoint(self._readers(x)) for x in unrounded):
                self.reasons.setdefault(node, "its input comes from a float operation")
            # What is made from whole numbers, such as pixels, counts as an input.
            stays_float = self.operands[node] and (node in self.strict or node in self.reasons)
            if node in given or (unrounded if node in self.moves else stays_float):
                floats.update(node.outputs)

    def _readers(self, tensor: Tensor) -> Iterator[Node | None]:
        """The calls that compute with a tensor's values, perhaps after they are moved. None is the model's output."""
        for node in self.consumers[tensor]:
            if node is None:
                yield None
            elif tensor not in self.operands[node] or getattr(node.layer, "kind", None) in _INDIFFERENT:
                continue
            elif node in self.moves:
                yield from (reader for y in node.outputs for reader in self._readers(y))
            else:
                yield node


def _is_product(node: Node) -> bool:
    """Whether it has weights, other than a scale for each channel."""
    is_elementwise = isinstance(node.layer, ChannelScale) or node.config.family == "multiply"
    return not is_elementwise and bool(weights_of(node.layer))


def _makes_index(node: Node) -> bool:
    is_whole = all("int" in y.dtype for y in node.outputs) or getattr(node.layer, "kind", None) in ("Floor", "Round")
    return is_whole and node.config.output == "float" and getattr(node.layer, "kind", None) not in _INDIFFERENT


def _constants(node: Node) -> list[np.ndarray]:
    return node.layer.constants if isinstance(node.layer, Operation) else []


def _is_fill(constant: np.ndarray) -> bool:
    sizes = np.unique(np.abs(constant))
    return bool(sizes.max(initial=0) >= _FILL or (len(sizes) == 2 and sizes[0] == 0 and sizes[1] >= _MASK))
