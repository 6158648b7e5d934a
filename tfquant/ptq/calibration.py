"""One pass over the data, and the ranges that follow from it."""

import functools
from collections import defaultdict
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

import keras
import numpy as np
import tensorflow as tf

from tfquant.data import Batch
from tfquant.errors import TfquantError
from tfquant.graph import Graph, Node, Tensor, quantizers_in
from tfquant.graph.annotation import rounds
from tfquant.graph.rerunning import Rerunner
from tfquant.graph.sites import is_untrained
from tfquant.graph.sizes import in_parts
from tfquant.graph.target import Target
from tfquant.layers import Grid, Quantizer, QuantizeWrapper, intercept
from tfquant.progress import progress
from tfquant.ptq.clipping import choose_grid
from tfquant.ptq.histogram import Histogram
from tfquant.ptq.moments import Moments
from tfquant.ptq.outliers import Outliers
from tfquant.ptq.threads import in_background, one_blas_thread
from tfquant.registry import activation_of
from tfquant.streaming.carry import Carry

# Each candidate range runs a softmax over this many logits.
_LOGIT_VALUES = 2**16
# With fewer rows, a range that is fitted to the softmax's output would be fitted to chance.
_LOGIT_ROWS = 100


class TensorStatistics(NamedTuple):
    """What calibration saw in one tensor, and the grid that it chose."""

    min: float
    max: float
    mean: float
    scale: float
    zero_point: int


@one_blas_thread()
def calibrate_activations(
    graph: Graph, batches: Iterable[Batch], moments: Mapping[QuantizeWrapper, Moments], target: Target
) -> dict[str, TensorStatistics]:
    """Runs the graph without rounding, then sets each activation's range. Feeds `moments` on the way."""
    histograms: dict[Quantizer, Histogram] = defaultdict(Histogram)
    extremes: dict[tuple[Quantizer, int], Histogram] = defaultdict(Histogram)
    logits: dict[Quantizer, list[np.ndarray]] = {quantizer: [] for quantizer in _softmax_inputs(graph)}
    observer, outliers = target.observer(graph), Outliers()

    def observe(quantizer: Quantizer, x: tf.Tensor, grid: Grid, site: int) -> tf.Tensor:
        x = quantizer.activate(x)
        if quantizer.role == "activation" and grid.scale is not None:
            later(count, quantizer, np.asarray(x), site)
        return x

    def count(quantizer: Quantizer, x: np.ndarray, site: int) -> None:
        try:
            outliers.add(tensor_name(quantizer, site), histograms[quantizer].add(x), quantizer)
            if len(quantizer.sources) > 1:
                extremes[quantizer, site].add(x)
        except FloatingPointError:
            name = tensor_name(quantizer, site)
            raise TfquantError(
                f"{name!r} gives NaN or infinity on this data. Check the data and the weights."
            ) from None
        if quantizer in logits and (room := _LOGIT_VALUES - sum(rows.size for rows in logits[quantizer])) > 0:
            logits[quantizer].append(np.reshape(x, (-1, x.shape[-1]))[: room // x.shape[-1] + 1].copy())

    def run(node: Node, args: tuple, kwargs: dict[str, Any]) -> Any:
        if node.layer in moments:
            later(moments[node.layer].add, args[0])
        observer.add(node, args[0])
        return rerun(node, args, kwargs)

    rerun = Rerunner(observe)
    has_stored_scales = any(rounds(node) and node.layer.grid().scale is not None for node in graph.nodes)
    has_inner_ranges = any(
        each.role == "activation"
        for node in graph.nodes
        for each in quantizers_in(node.layer)
        if each is not node.layer
    )
    if not (has_stored_scales or has_inner_ranges or moments):  # There is nothing to see.
        return {}
    step = Carry(functools.partial(graph.run, runner=run))
    # NumPy takes the statistics while Python is busy with the next layer.
    with in_background() as later:
        for batch in progress(in_parts(graph, batches), "Calibrating"):
            later(outliers.next_batch, batch.size)
            with intercept(observe):
                step(batch.inputs)

    statistics = {}
    for quantizer, histogram in histograms.items():
        if quantizer.has_range and histogram.min == histogram.max == 0:
            quantizer.set_empty()
        elif quantizer.has_range and quantizer.precision:
            rows = np.concatenate(logits[quantizer]) if quantizer in logits else ()
            grid = choose_grid(histogram, quantizer.precision, np.asarray(rows) if len(rows) >= _LOGIT_ROWS else None)
            grid = observer.refine(quantizer, grid)
            quantizer.set_grid(grid.scale, grid.zero_point)
        grid = quantizer.grid()
        for site in range(len(quantizer.sources) or 1):
            seen = extremes.get((quantizer, site), histogram)
            values, counts = seen.points()
            zero_point = 0 if grid.zero_point is None else int(grid.zero_point)
            mean = float(np.average(values, weights=counts))
            statistics[tensor_name(quantizer, site)] = TensorStatistics(
                seen.min, seen.max, mean, float(grid.scale), zero_point
            )
    _warm_up_after_new_norms(graph)
    outliers.note(graph)
    return statistics


def tensor_name(quantizer: Quantizer, site: int) -> str:
    """The Keras name of the layer whose output this is."""
    return quantizer.sources[site][-1] if quantizer.sources else quantizer.name


def _warm_up_after_new_norms(graph: Graph) -> None:
    """A batch norm that has no statistics yet will give far other values once it normalizes by the batch."""
    changing: set[Tensor] = set()
    for node in graph.nodes:
        layer = node.layer
        norm = layer.norm if isinstance(layer, QuantizeWrapper) and layer.is_live else layer
        is_new = isinstance(norm, keras.layers.BatchNormalization) and norm.trainable and is_untrained(norm)
        if not is_new and changing.isdisjoint(node.inputs):
            continue
        changing.update(node.outputs)
        if isinstance(layer, Quantizer) and layer.trainable and layer.update not in (None, "fixed"):
            layer.warm_up_again()


def _softmax_inputs(graph: Graph) -> list[Quantizer]:
    return [
        node.layer
        for node, follower in graph.followers().items()
        if isinstance(node.layer, Quantizer)
        and len(node.layer.sources) == 1
        and activation_of(follower.layer) == "softmax"
        and getattr(follower.layer, "axis", -1) == -1
        and follower.name not in graph.reasons  # A softmax that stays float is to keep its small probabilities.
    ]
