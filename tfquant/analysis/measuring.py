"""One pass over the data that runs the float and the quantized model side by side."""

from collections import defaultdict
from dataclasses import dataclass
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from tfquant.analysis.units import Unit
from tfquant.data import Sample
from tfquant.diagnosis.twins import Twins
from tfquant.errors import TfquantError
from tfquant.graph import Node, is_float, quantizers_in
from tfquant.graph.walking import aliases
from tfquant.layers.usage import Usage
from tfquant.metrics import Gap
from tfquant.ptq.histogram import Histogram
from tfquant.ptq.preview import Channels
from tfquant.ptq.reading import sample_for


@dataclass
class _Pair:
    exact: tf.Tensor
    actual: tf.Tensor


class Activation:
    """The float values that reach one quantizer."""

    def __init__(self, node: Node) -> None:
        self.node, self.usage, self.histogram = node, Usage(node.layer.grid()), Histogram()
        self.channels: Channels | None = None

    def add(self, x: tf.Tensor) -> None:
        try:
            self.histogram.add(x)
        except FloatingPointError:
            raise TfquantError(
                f"The float model gives NaN or infinity at {self.node.name!r}. Check the data."
            ) from None
        self.usage.add(x)
        if np.size(x):
            channels = Channels.of(x)
            self.channels = (self.channels or channels).merged(channels)


class Measurements:
    """Sums over batches, so memory does not grow with the data."""

    def __init__(self, twins: Twins, units: list[Unit]) -> None:
        self.twins = twins
        self.accumulated = {unit.output: Gap() for unit in units if is_float(unit.output)}
        self.weights: dict[Node, Gap] = defaultdict(Gap)
        self.activations = {node: Activation(node) for unit in units for node in unit.rounders}
        self._weighted = {node for unit in units for node in weighted_nodes(unit)}

    def add(self, inputs: list[np.ndarray]) -> list[Any]:
        """Returns the quantized model's outputs."""
        pairs = [_Pair(x, x) for x in map(tf.convert_to_tensor, inputs)]
        return [pair.actual for pair in self.twins.graph.run(pairs, self._run)]

    def weight_sqnr(self, unit: Unit) -> float | None:
        return min((self.weights[node].sqnr for node in weighted_nodes(unit)), default=None)

    def worst_activation(self, unit: Unit) -> Activation | None:
        activations = (self.activations[node] for node in unit.rounders)
        return min(activations, key=lambda activation: activation.usage.gap.sqnr, default=None)

    def _run(self, node: Node, args: tuple, kwargs: dict[str, Any]) -> list[_Pair]:
        twins, output = self.twins, node.outputs[0]
        exact_call = _side((args, kwargs), "exact")
        alone = twins.alone(node, *aliases(exact_call)) if node in self._weighted else None
        exact = keras.tree.flatten(twins.exact(node, *exact_call))
        actual = keras.tree.flatten(node.run(*_side((args, kwargs), "actual")))
        if alone is not None:
            self.weights[node].add_energies(exact[0], keras.tree.flatten(alone)[0])
        if node in self.activations:
            self.activations[node].add(twins.scaled(output, exact[0]))
        if output in self.accumulated:
            self.accumulated[output].add_energies(exact[0], twins.unscaled(output, actual[0]))
        return list(map(_Pair, exact, actual))


def weighted_nodes(unit: Unit) -> list[Node]:
    """The layer's calls that round anything inside them."""
    return [node for node in unit.nodes if any(quantizer.precision for quantizer in quantizers_in(node.layer))]


def sensitivity_sample(model: keras.Model) -> Sample:
    """An empty one, with room for enough to measure sensitivity on. Large inputs need, and allow, fewer samples."""
    return sample_for(model, 256, 2**21)


def _side(structure: Any, side: str) -> Any:
    return keras.tree.map_structure(lambda x: getattr(x, side) if isinstance(x, _Pair) else x, structure)
