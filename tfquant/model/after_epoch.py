"""What `fit` mends after each epoch, by running a sample of the training data."""

from collections.abc import Iterator
from functools import cached_property

import keras
import numpy as np

from tfquant import _internals
from tfquant.data import Batch, Data, batches, is_array
from tfquant.data.sampling import Sample
from tfquant.errors import TfquantError, warn
from tfquant.graph import Graph
from tfquant.layers import QuantizeWrapper
from tfquant.model.coverage import cover, may_widen
from tfquant.model.hysteresis import has_few_bits
from tfquant.model.statistics import Reestimation, live_wrappers
from tfquant.tracing import trace

# They leave each mean within a fortieth of a deviation. Memory bounds large samples to fewer.
_SAMPLES, _MOST_VALUES = 2048, 2**25
# Of a data set that is too large to read twice, or endless.
_MOST_BATCHES = 1000


class AfterEpoch(keras.callbacks.Callback):
    """Before each epoch's validation, finds the statistics of live batch norms, and widens ranges that clip.

    Train on `data` in place of `x`: a generator can be read only once, so it is sampled on its way.
    """

    def __init__(self, network: keras.Model, x: Data, validation_split: float) -> None:
        super().__init__()
        self._network, self._x, self._validation_split = network, x, validation_split
        self._sample, self._reestimation = Sample(_SAMPLES, _MOST_VALUES), Reestimation()
        self._is_due = self._has_warned = False
        self._failure: TfquantError | None = None
        layers = _internals.flat_layers(network)
        self._has_few_bits = any(map(has_few_bits, layers))
        self._began_uncalibrated = any(may_widen(layer) and layer.is_warming_up for layer in layers)
        may_be_live = any(isinstance(layer, QuantizeWrapper) and layer.norm and layer.live for layer in layers)
        is_tapped = isinstance(x, Iterator) and (may_be_live or self._began_uncalibrated)
        self.data = self._tapped(x) if is_tapped else x

    def on_epoch_begin(self, epoch: int, logs: dict[str, float] | None = None) -> None:
        self._is_due = True

    def on_test_begin(self, logs: dict[str, float] | None = None) -> None:
        self._mend()

    def on_epoch_end(self, epoch: int, logs: dict[str, float] | None = None) -> None:
        self._mend()

    def _mend(self) -> None:
        if not self._is_due:
            return
        self._is_due = False
        live, layers = live_wrappers(self._network), _internals.flat_layers(self._network)
        estimates = bool(live and self._has_few_bits)
        may_clip = any(may_widen(layer) and not layer.is_warming_up for layer in layers)
        widens = may_clip and bool(live or self._began_uncalibrated)
        if not (estimates or widens):
            return
        sample = self._batches()
        if sample and estimates:
            self._reestimation.estimate(self._graph, live, sample)
        if sample and widens:
            cover(self._graph, sample)
        if not sample and self._failure and not self._has_warned:
            self._has_warned = True
            name = self._network.name
            kept = (
                f"batch norms of {name!r} keep their moving averages" if estimates else f"ranges of {name!r} may clip"
            )
            warn(f"The {kept}, since the training data could not be sampled. {self._failure}")

    @cached_property
    def _graph(self) -> Graph:
        return trace(self._network)

    def _batches(self) -> list[Batch]:
        if not self._sample.size and not isinstance(self._x, Iterator):
            self._add(_thinned(self._x, self._validation_split))
        fixed_size = self._network.inputs[0].shape[0]
        sample = self._sample.batches(fixed_size) if self._sample.size else []
        return [batch for batch in sample if fixed_size in (None, batch.size)]

    def _tapped(self, elements: Iterator[Data]) -> Iterator[Data]:
        for index, element in enumerate(elements):
            if index < _MOST_BATCHES:
                self._add(iter([element]))
            yield element

    def _add(self, data: Data) -> None:
        if self._failure:
            return
        try:
            for batch in batches(data, self._network.input, steps=_MOST_BATCHES):
                self._sample.add(Batch(batch.inputs))
        except TfquantError as error:  # Keras trains on more than the model's own inputs can take.
            self._failure = error


def _thinned(x: Data, validation_split: float) -> Data:
    """Of arrays, a random part of the rows that training sees."""
    arrays = keras.tree.flatten(x)
    if not all(is_array(array) and hasattr(array, "__getitem__") and not hasattr(array, "iloc") for array in arrays):
        return x
    count = int(arrays[0].shape[0] * (1 - validation_split))
    rows = np.sort(np.random.default_rng(0).choice(count, min(count, _SAMPLES), replace=False))
    thinned = keras.tree.map_structure(lambda array: np.asarray(array)[rows], x)
    return list(thinned) if isinstance(thinned, tuple) else thinned
