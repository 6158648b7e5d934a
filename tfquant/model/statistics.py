"""Estimating the statistics of live batch norms again (Nagel et al., 2022).

Weights of few bits flip between levels from step to step, so a moving average describes no network that will ship.
With more bits the moving average is as right as the float model's, and stays.
"""

import functools
from collections.abc import Callable, Iterator
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from tfquant import _internals
from tfquant.data import Batch, Data, batches, is_array
from tfquant.data.sampling import Sample
from tfquant.errors import TfquantError, warn
from tfquant.graph import Graph, Node
from tfquant.layers import QuantizeWrapper
from tfquant.model.hysteresis import has_few_bits
from tfquant.tracing import trace

# They leave each mean within a fortieth of a deviation. Memory bounds large samples to fewer.
_SAMPLES, _MOST_VALUES = 2048, 2**25
# Of a data set that is too large to read twice, or endless.
_MOST_BATCHES = 1000

Moments = dict[str, tuple[tf.Tensor, tf.Tensor]]
"""Each batch norm's mean and variance in one batch, by its wrapper's name."""


class Reestimation(keras.callbacks.Callback):
    """After each epoch and before its validation, runs a sample of the training data to find the statistics.

    Train on `data` in place of `x`: a generator can be read only once, so it is sampled on its way.
    """

    def __init__(self, network: keras.Model, x: Data, validation_split: float) -> None:
        super().__init__()
        self._network, self._x, self._validation_split = network, x, validation_split
        self._sample = Sample(_SAMPLES, _MOST_VALUES)
        self._is_due = self._has_failed = False
        self._is_needed = any(map(has_few_bits, _internals.flat_layers(network)))
        self._measure: Callable[[list[np.ndarray]], Moments] | None = None
        self._wrappers: list[QuantizeWrapper] = []
        self.data = self._tapped(x) if self._is_needed and isinstance(x, Iterator) else x

    def on_epoch_begin(self, epoch: int, logs: dict[str, float] | None = None) -> None:
        self._is_due = self._is_needed

    def on_test_begin(self, logs: dict[str, float] | None = None) -> None:
        self._estimate()

    def on_epoch_end(self, epoch: int, logs: dict[str, float] | None = None) -> None:
        self._estimate()

    def _estimate(self) -> None:
        is_due, self._is_due = self._is_due, False
        wrappers = [layer for layer in _internals.flat_layers(self._network) if _is_live(layer)]
        if not (is_due and wrappers):
            return
        if not self._sample.size and not isinstance(self._x, Iterator):
            self._add(_thinned(self._x, self._validation_split))
        if not self._sample.size:
            return
        if wrappers != self._wrappers or self._measure is None:
            self._wrappers, self._measure = wrappers, _traced(trace(self._network), wrappers)
        fixed_size = self._network.inputs[0].shape[0]
        sample = [batch for batch in self._sample.batches(fixed_size) if fixed_size in (None, batch.size)]
        found = [self._measure(batch.inputs) for batch in sample]
        for wrapper in wrappers:
            _assign(wrapper, np.array([each[wrapper.name] for each in found]), [batch.size for batch in sample])

    def _tapped(self, elements: Iterator[Data]) -> Iterator[Data]:
        for index, element in enumerate(elements):
            if index < _MOST_BATCHES:
                self._add(iter([element]))
            yield element

    def _add(self, data: Data) -> None:
        if self._has_failed:
            return
        try:
            for batch in batches(data, self._network.input, steps=_MOST_BATCHES):
                self._sample.add(Batch(batch.inputs))
        except TfquantError as error:  # Keras trains on more than the model's own inputs can take.
            self._has_failed = True
            if any(map(_is_live, _internals.flat_layers(self._network))):
                warn(f"The batch norms of {self._network.name!r} keep their moving averages. {error}")


def _is_live(layer: keras.Layer) -> bool:
    if not (isinstance(layer, QuantizeWrapper) and layer.is_live):
        return False
    return layer.live_steps is None and layer.norm.momentum < 1


def _thinned(x: Data, validation_split: float) -> Data:
    """Of arrays, a random part of the rows that training sees."""
    arrays = keras.tree.flatten(x)
    if not all(is_array(array) and hasattr(array, "__getitem__") and not hasattr(array, "iloc") for array in arrays):
        return x
    count = int(arrays[0].shape[0] * (1 - validation_split))
    rows = np.sort(np.random.default_rng(0).choice(count, min(count, _SAMPLES), replace=False))
    thinned = keras.tree.map_structure(lambda array: np.asarray(array)[rows], x)
    return list(thinned) if isinstance(thinned, tuple) else thinned


def _traced(graph: Graph, wrappers: list[QuantizeWrapper]) -> Callable[[list[np.ndarray]], Moments]:
    """Runs the graph for inference, except that these wrappers normalize by the batch."""

    def measure(inputs: list[tf.Tensor]) -> Moments:
        found: Moments = {}

        def normalize(wrapper: QuantizeWrapper, x: tf.Tensor) -> tf.Tensor:
            norm = wrapper.norm
            variables = norm.moving_mean, norm.moving_variance
            # From zero, the layer's own update gives the batch's statistics, with any mask taken into account.
            with keras.StatelessScope([(variable, tf.zeros(variable.shape)) for variable in variables]) as scope:
                y = norm(x, training=True)
            mean, variance = (scope.get_current_value(variable) / (1 - norm.momentum) for variable in variables)
            found[wrapper.name] = mean, variance
            return y

        def run(node: Node, args: tuple, kwargs: dict[str, Any]) -> Any:
            if node.layer in wrappers:
                kwargs = {**kwargs, "normalize": functools.partial(normalize, node.layer)}
            return node.run(args, kwargs)

        graph.run(inputs, run)
        return found

    signature = [tf.TensorSpec(x.shape, x.dtype) for x in graph.flat_inputs]
    return tf.function(measure, [signature], autograph=False).get_concrete_function()


def _assign(wrapper: QuantizeWrapper, moments: np.ndarray, sizes: list[int]) -> None:
    """`moments` has a mean and a variance for each batch. The kernel's grid moves along, so that its integers stay."""
    means, variances = moments[:, 0], moments[:, 1]
    mean = np.average(means, 0, sizes)
    variance = np.average(variances + np.square(means - mean), 0, sizes)
    wrapper.follow_weights()
    wrapper.norm.moving_mean.assign(mean)
    wrapper.norm.moving_variance.assign(variance)
    wrapper.follow_weights()
