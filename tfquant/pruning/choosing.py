"""Which channels go: those that matter least for the bytes that they free."""

import math
from collections import Counter
from collections.abc import Callable

import keras
import numpy as np
import scipy.sparse

from tfquant.analysis.budgets import SCALE_BYTES
from tfquant.graph import Graph, Node, Tensor
from tfquant.graph.sizes import size_of
from tfquant.pruning.channels import DEPTHWISE, Channels
from tfquant.pruning.importance import Importance
from tfquant.registry import activation_of

_BIAS_BYTES = 4
# A kernel keeps a multiplier and a shift for each channel in the arena.
_KEPT_BYTES = 8


class Chooser:
    """Estimates the bytes from the float graph, at one for each weight and value. The caller measures the real ones."""

    def __init__(self, graph: Graph, channels: Channels, importance: Importance, sample: list[np.ndarray]) -> None:
        self._channels, self._importance = channels, importance
        self.is_kept = np.ones(len(channels.is_free), bool)
        self._made = self._counts([{node.outputs[0]: 1} for node in channels.products])
        self._read = self._counts([{node.inputs[0]: 1} for node in channels.products])
        self._per_pair = np.array([_weights_per_pair(node) for node in channels.products])
        self._own_bytes = self._counts([_own_bytes(node) for node in channels.followed]).sum(0)
        with_kernels = [*channels.products, *(node for node in channels.followed if isinstance(node.layer, DEPTHWISE))]
        self._kept_bytes = self._counts([{node.outputs[0]: _KEPT_BYTES} for node in with_kernels]).sum(0)
        positions = {x: size_of(x, sample) / max(len(numbers), 1) for x, numbers in channels.of.items()}
        self._live = self._counts([{x: positions[x] for x in tensors} for tensors in _live_tensors(graph)])

    def flash(self) -> float:
        pairs = (self._read @ self.is_kept) * (self._made @ self.is_kept)
        return float(pairs @ self._per_pair + self._own_bytes @ self.is_kept)

    def ram(self) -> float:
        return float((self._live @ self.is_kept).max() + self._kept_bytes @ self.is_kept)

    def cut_flash(self, goal: float) -> bool:
        """Until the estimate is down to `goal`. Returns whether anything could go."""

        def savings() -> np.ndarray:
            as_input = (self._per_pair * (self._made @ self.is_kept)) @ self._read
            as_output = (self._per_pair * (self._read @ self.is_kept)) @ self._made
            return as_input + as_output + self._own_bytes

        return self._cut(lambda: self.flash() > goal, savings)

    def cut_ram(self, goal: float) -> bool:
        """The same, with only the channels that are held at the peak."""

        def savings() -> np.ndarray:
            return self._live[[np.argmax(self._live @ self.is_kept)]].toarray()[0]

        return self._cut(lambda: self.ram() > goal, savings)

    def cut_to_share(self, share: float) -> None:
        """Of the channels of each layer that can go."""
        for made in self._made.toarray() > 0:
            own = made & self._channels.is_free
            count = math.ceil(round(share * own.sum(), 6))
            self._cut_among(own, count)

    def _cut_among(self, own: np.ndarray, count: int) -> None:
        self._cut(lambda: (own & self.is_kept).sum() > count, lambda: own)

    def _cut(self, is_over: Callable[[], bool], savings: Callable[[], np.ndarray]) -> bool:
        before = self.is_kept.sum()
        while is_over():
            is_last = ((self._made @ self.is_kept) <= 1) @ self._made > 0
            saved = savings() * (self.is_kept & self._channels.is_free & ~is_last)
            candidates = np.flatnonzero(saved)
            if not len(candidates):
                break
            number = candidates[np.argmin(self._importance.scores()[candidates] / saved[candidates])]
            self.is_kept[number] = False
            self._importance.remove(number)
        return bool(self.is_kept.sum() < before)

    def _counts(self, rows: list[dict[Tensor, float]]) -> scipy.sparse.csr_array:
        """For each row and channel, the sum of the amounts of the tensors, as often as they have that channel."""
        table = scipy.sparse.dok_array((len(rows), len(self.is_kept)))
        for row, amounts in enumerate(rows):
            totals: Counter[int] = Counter()
            for tensor, amount in amounts.items():
                numbers, counts = np.unique(self._channels.of[tensor], return_counts=True)
                totals.update(dict(zip(numbers.tolist(), counts * amount, strict=True)))
            for number, total in totals.items():
                table[row, number] = total
        return table.tocsr()


def _weights_per_pair(node: Node) -> int:
    """Between one input channel and one output channel."""
    layer = node.layer
    return layer.depth_multiplier if hasattr(layer, "pointwise_kernel") else math.prod(layer.kernel.shape[:-2])


def _own_bytes(node: Node) -> dict[Tensor, float]:
    """For each channel, whatever the others."""
    layer, for_grids = node.layer, _BIAS_BYTES + SCALE_BYTES
    if isinstance(layer, DEPTHWISE):
        return {node.outputs[0]: math.prod(layer.kernel_size) + for_grids}
    if hasattr(layer, "pointwise_kernel"):
        depthwise = (math.prod(layer.kernel_size) + for_grids) * layer.depth_multiplier
        return {node.inputs[0]: depthwise, node.outputs[0]: for_grids}
    return {node.outputs[0]: for_grids} if hasattr(layer, "kernel") else {}


def _live_tensors(graph: Graph) -> list[set[Tensor]]:
    """During each call that a file has. A batch norm, a ReLU or a dropout is a part of the call before it."""
    last_reader = {tensor: readers[-1] for tensor, readers in graph.consumers().items() if readers}
    live, steps = set(graph.flat_inputs), []
    for node in graph.nodes:
        live |= set(node.outputs)
        is_fused = isinstance(node.layer, keras.layers.BatchNormalization | keras.layers.Dropout)
        if not is_fused and activation_of(node.layer) not in ("relu", "relu6", "linear"):
            steps.append(set(live))
        live = {tensor for tensor in live if last_reader.get(tensor, node) is not node}
    return steps or [live]
