"""What quantizing a few calls, and nothing else, does to the float model's outputs."""

from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from functools import cached_property
from typing import Any, NamedTuple

import keras
import numpy as np
import tensorflow as tf

from tfquant.diagnosis.errors import Error, Judge, summed
from tfquant.diagnosis.twins import Twins
from tfquant.graph import Graph, Node
from tfquant.graph.graph import Runner
from tfquant.graph.sizes import samples_within, sizes_of
from tfquant.graph.walking import Walk, aliases
from tfquant.metrics import noise_of
from tfquant.progress import progress

Changes = Mapping[Node, Runner]

# Rerunning the graph after each layer takes time quadratic in the depth. Beyond this many whole runs, it is estimated.
_MOST_RUNS = 24
# The largest estimates decide the advice, so they are made exact.
_MEASURED_AGAIN = 6
# Each costs a backward pass. With many samples, a few rank the layers well.
_DIRECTIONS = 4
# In all tensors together. Each is held once more for every direction.
_MOST_VALUES = 2**25


class _Call(NamedTuple):
    args: tuple
    kwargs: dict[str, Any]
    output: tf.Tensor
    gradients: list[list[tf.Tensor | None]]
    """For each of the model's outputs, one for each random direction."""


class Probe:
    """Measures on a sample held in memory."""

    def __init__(self, twins: Twins, sample: list[list[np.ndarray]]) -> None:
        self._twins, self._graph, self._sample = twins, twins.graph, sample
        self._order = {node: index for index, node in enumerate(self._graph.nodes)}
        self._walk = Walk(self._graph, sample)

    def can_rerun(self, causes: Sequence[Collection[Node]]) -> bool:
        """Whether a `noise` for each of these takes little enough time."""
        return sum(1 - self._start(nodes) / len(self._order) for nodes in causes) <= _MOST_RUNS

    def noises(self, causes: Sequence[Collection[Node]]) -> np.ndarray:
        """Of each group of calls as the quantized model makes them. In a deep graph only the largest are exact."""
        changes = [dict.fromkeys(nodes, self._twins.alone) for nodes in causes]
        noises, exact = np.zeros(len(changes)), range(len(changes))
        if not self.can_rerun(causes):
            noises = np.array([self.estimate(each) for each in changes])
            exact = np.argsort(-noises)[:_MEASURED_AGAIN].tolist()
        for index in progress(sorted(exact, key=lambda i: self._start(causes[i])), "Measuring sensitivity", len(exact)):
            noises[index] = self.noise(changes[index])
        return noises

    def noise(self, changes: Changes) -> float:
        """The worst output's noise as a share of its signal, with each of these calls made by its runner.

        The tensors that are live before the first change are kept, so this is quickest when asked in running order.
        """
        start = self._start(changes)
        if start < self._walk.position:
            self._walk = Walk(self._graph, self._sample)
        self._walk.advance(start, self._twins.exact)
        rest = Graph("rest", self._walk.live, self._graph.outputs, nodes=self._graph.nodes[start:])
        errors = []
        for values, judge in zip(self._walk.values, self._judges, strict=True):
            outputs = rest.run(aliases(values), lambda node, *call: changes.get(node, self._twins.exact)(node, *call))
            errors.append(judge.errors(outputs))
        return noise_of(min(error.sqnr for error in summed(errors)))

    def estimate(self, changes: Changes) -> float:
        """`noise` to first order, without a run of the graph.

        For a random direction v of ±1, the mean square of vᵀ J e is that of the output's error J e (Hutchinson).
        """
        calls, signals = self._linearized
        errors = {
            node: keras.tree.flatten(run(node, *aliases(calls[node][:2])))[0] - calls[node].output
            for node, run in changes.items()
        }
        worst = 0.0
        for index, (signal, shape) in enumerate(signals):
            noise = 0.0
            for direction in range(_DIRECTIONS):
                pairs = [(error, calls[node].gradients[index][direction]) for node, error in errors.items()]
                terms = [_summed(error * gradient, shape) for error, gradient in pairs if gradient is not None]
                noise += sum(float(tf.reduce_sum(tf.square(term))) for term in terms) / _DIRECTIONS
            worst = max(worst, noise_of(Error(signal, noise).sqnr))
        return worst

    @cached_property
    def _judges(self) -> list[Judge]:
        return [Judge(self._graph, self._graph.run(inputs, self._twins.exact)) for inputs in self._sample]

    @cached_property
    def _linearized(self) -> tuple[dict[Node, _Call], list[tuple[float, tf.TensorShape]]]:
        """Each call that can be quantized, with its gradients; and the energy and shape of each output."""
        first, calls = self._sample[0], dict[Node, _Call]()
        inputs = [
            x[: samples_within(self._graph, first, sum(sizes_of(self._graph, first)), _MOST_VALUES)] for x in first
        ]

        def run(node: Node, args: tuple, kwargs: dict[str, Any]) -> Any:
            given, outputs = aliases((args, kwargs)), keras.tree.flatten(self._twins.exact(node, args, kwargs))
            if self._twins.differs(node):
                outputs[0] = aliases(outputs[0])
                tape.watch(outputs[0])
                calls[node] = _Call(given[0], given[1], outputs[0], [])
            return outputs

        with tf.GradientTape(persistent=True, watch_accessed_variables=False) as tape:
            references = self._graph.run(inputs, run)
            judge = Judge(self._graph, references)
            outputs = judge.view(references)
        random, sources = np.random.default_rng(0), {node: call.output for node, call in calls.items()}
        for y in outputs:
            found = defaultdict(list)
            for _ in range(_DIRECTIONS):
                direction = tf.cast(2 * random.integers(0, 2, y.shape, np.int8) - 1, y.dtype)
                for node, gradient in zip(sources, tape.gradient(y, list(sources.values()), direction), strict=True):
                    found[node].append(None if gradient is None else tf.convert_to_tensor(gradient))
            for node, call in calls.items():
                call.gradients.append(found[node])
        return calls, [(error.signal, y.shape) for error, y in zip(judge.errors(references), outputs, strict=True)]

    def _start(self, nodes: Collection[Node]) -> int:
        return min(self._order[node] for node in nodes)


def _summed(x: tf.Tensor, output: tf.TensorShape) -> tf.Tensor:
    """Over each sample, or each token if the output has tokens too. More terms make the estimate steadier."""
    kept = 2 if x.shape.rank == output.rank == 3 and x.shape[:2] == output[:2] else 1
    return tf.reduce_sum(tf.cast(x, tf.float32), list(range(kept, x.shape.rank)))
