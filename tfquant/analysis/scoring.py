"""The task's own metric, for the float and the quantized model."""

from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import keras
import numpy as np

from tfquant.data import Batch
from tfquant.errors import TfquantError, summary


class Score(NamedTuple):
    """One metric's value for both models."""

    name: str
    reference: float
    quantized: float


class Scorer:
    """Sums a metric over batches, for the float and the quantized model."""

    def __init__(self, metric: Any) -> None:
        # As in `compile`, "accuracy" is whichever kind fits the labels.
        self._metric = None if metric in ("accuracy", "acc") else metric
        self._is_wanted = metric is not None
        self._copies: list[keras.metrics.Metric] = []

    def add(self, labels: np.ndarray, reference: Any, actual: Any) -> None:
        try:
            if not self._copies:
                metric = _usual_metric(labels, np.asarray(reference)) if self._metric is None else self._metric
                self._copies = [_fresh(metric), _fresh(metric)]
            for copy, outputs in zip(self._copies, (reference, actual), strict=True):
                copy.update_state(labels, outputs)
        except TfquantError:
            raise
        except Exception as error:
            raise TfquantError(f"The metric failed: {summary(error)}. Check the labels and metric=.") from error

    def finish(self) -> Score | None:
        if self._is_wanted and not self._copies:
            raise TfquantError("A metric needs labels. Pass labels=, or data that has them.")
        values = [float(np.mean(copy.result())) for copy in self._copies]
        return Score(self._copies[0].name, *values) if values else None


def drop_of(metric: Any, results: Iterable[tuple[np.ndarray | None, Any, Any]]) -> float:
    """How much worse the metric is for the quantized model, given each batch's labels and both models' outputs.

    Which way is worse shows when the float outputs are shuffled.
    """
    scorer, shuffled, random = Scorer(metric or "accuracy"), Scorer(metric), np.random.default_rng(0)
    for labels, reference, actual in results:
        if labels is not None:
            scorer.add(labels, reference, actual)
            shuffled.add(labels, reference, random.permutation(np.ravel(reference)).reshape(np.shape(reference)))
    score, chance = scorer.finish(), shuffled.finish()
    assert score and chance
    return (score.reference - score.quantized) * (1 if chance.quantized <= chance.reference else -1)


def with_labels(stream: Iterable[Batch], labels: Any, uses_all: bool) -> Iterator[Batch]:
    """Gives each batch its share of `labels`."""
    labels, start = np.atleast_1d(np.asarray(labels)), 0
    for batch in stream:
        start += batch.size
        if start > len(labels):
            raise TfquantError(f"There are more samples than the {len(labels):,} labels. Give one label for each.")
        yield Batch(batch.inputs, labels[start - batch.size : start])
    if uses_all and start < len(labels):
        raise TfquantError(f"There are {len(labels):,} labels for {start:,} samples. Give one label for each.")


def _usual_metric(labels: np.ndarray, outputs: np.ndarray) -> Any:
    is_binary = np.isin(labels, (0, 1)).all()
    if labels.size == outputs.size:
        if not is_binary:
            return keras.metrics.MeanSquaredError(name="mean squared error")
        if outputs.ndim > 1 and outputs.shape[-1] > 1 and (labels.sum(-1) == 1).all():
            return keras.metrics.CategoricalAccuracy(name="accuracy")
        are_probabilities = outputs.min() >= 0 and outputs.max() <= 1
        return keras.metrics.BinaryAccuracy(name="accuracy", threshold=0.5 if are_probabilities else 1e-30)
    if labels.size * outputs.shape[-1] == outputs.size and (labels % 1 == 0).all():
        return keras.metrics.SparseCategoricalAccuracy(name="accuracy")
    raise TfquantError(
        f"Labels of shape {labels.shape[1:]} do not fit outputs of {outputs.shape[1:]}. Check them, or pass metric=."
    )


def _fresh(metric: Any) -> keras.metrics.Metric:
    metric = keras.metrics.get(metric)
    if isinstance(metric, keras.metrics.Metric):
        return type(metric).from_config(metric.get_config())
    return keras.metrics.MeanMetricWrapper(metric, name=getattr(metric, "__name__", "metric"))
